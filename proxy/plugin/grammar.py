"""The one part that runs in the engine: it moves a resumed request's grammar past the tokens that it has."""

import copy
import pkgutil
from concurrent.futures import Future
from typing import Any

_MANAGER = "vllm.v1.structured_output:StructuredOutputManager"
NEEDED = (f"{_MANAGER}.grammar_init", f"{_MANAGER}.accept_tokens")
_MADE = "tailrace_made"


def note_made(params: Any, count: int) -> None:
    """As bytes, which no client's `vllm_xargs` can be, since JSON has none."""
    if params.structured_outputs and count:
        params.extra_args[_MADE] = b"%d" % count


def install() -> None:
    kind = pkgutil.resolve_name(_MANAGER)
    original = kind.grammar_init

    def grammar_init(manager: Any, request: Any) -> None:
        original(manager, request)
        made = (getattr(request.sampling_params, "extra_args", None) or {}).get(_MADE)
        if isinstance(made, bytes):
            # Waiting here would hold up every other new request. The scheduler waits for a grammar that is a
            # future, and fails only this request if that ends in an exception.
            structured = request.structured_output_request
            structured.grammar = manager.executor.submit(
                _advanced, manager, request, structured._grammar, int(made)
            )

    kind.grammar_init = grammar_init


def _advanced(manager: Any, request: Any, compiling: Any, made: int) -> Any:
    """The compilation went into the same executor first, so it never waits for this."""
    grammar = compiling.result() if isinstance(compiling, Future) else compiling
    # The request as it was at first, since whether the reasoning has ended is judged from its prompt.
    ids, earlier = list(request.prompt_token_ids), copy.copy(request)
    earlier.prompt_token_ids = ids[:-made]
    structured = earlier.structured_output_request = copy.copy(request.structured_output_request)
    structured.grammar = grammar
    if not manager.accept_tokens(earlier, ids[-made:]):
        raise ValueError("The tokens to go on from do not fit the grammar.")
    request.structured_output_request.reasoning_ended = structured.reasoning_ended
    return grammar
