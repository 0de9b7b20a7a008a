"""Goes on from saved outputs.

The saved outputs go through vLLM's own output processor, which rebuilds the text, the stop strings' state and
the usage. The engine then gets an ordinary request, whose prompt ends with their ids. Giving them to it as
its own output would keep the penalties exact, but a mistake there kills it.
"""

import asyncio
import copy
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from . import grammar
from .protocol import ChoiceOutput

_OUTPUTS_IN_A_TURN = 64
_HELD: ContextVar[list[Any] | None] = ContextVar("requests held back from the engine", default=None)


class _Gate:
    """Stands in for the engine's `add_request_async`, through which every choice of a request goes."""

    def __init__(self, send: Any) -> None:
        self.send = send

    async def __call__(self, request: Any) -> None:
        if (held := _HELD.get()) is None:
            await self.send(request)
        else:
            held.append(request)


async def resume(
    llm: Any,
    saved: list[ChoiceOutput],
    on_sent: Callable[[], Awaitable[None]],
    prompt: Any,
    params: Any,
    request_id: str,
    **named: Any,
) -> AsyncGenerator[Any, None]:
    """As `AsyncLLM.generate`. The caller has checked `saved` against the request's limits."""
    if not isinstance(llm.engine_core.add_request_async, _Gate):
        llm.engine_core.add_request_async = _Gate(llm.engine_core.add_request_async)
    choices: list[Any] = []
    mark = _HELD.set(choices)
    try:
        results = await llm.add_request(request_id, prompt, params, **named)
    finally:
        _HELD.reset(mark)
    made: list[list[int]] = [[] for _ in choices]
    is_finished = False
    try:
        for count, output in enumerate(saved, 1):
            made[output.choice] += output.ids
            _process(llm.output_processor, choices[output.choice].request_id, output)
            # Each is taken at once, or the next would be merged into it.
            if result := results.get_nowait():
                is_finished = result.finished
                yield result
            if not count % _OUTPUTS_IN_A_TURN:
                await asyncio.sleep(0)
        for request, ids in zip(choices, made, strict=True):
            if state := llm.output_processor.request_states.get(request.request_id):
                state.is_prefilling = True  # or vLLM's metrics would miss the prompt
                await llm.engine_core.add_request_async(_for_the_rest(request, ids))
        await on_sent()
        while not is_finished:
            result = results.get_nowait() or await results.get()
            is_finished = result.finished
            yield result
    finally:
        if not is_finished:
            await llm.abort(results.request_id, internal=True)


def _process(processor: Any, request_id: str, output: ChoiceOutput) -> None:
    from vllm.v1.engine import EngineCoreOutput, FinishReason

    finish = FinishReason[output.finish_reason.upper()] if output.finish_reason else None
    again = EngineCoreOutput(
        request_id, list(output.ids), finish_reason=finish, stop_reason=output.stop_reason
    )
    # A trace needs the times of an engine's step.
    traces, processor.tracing_enabled = processor.tracing_enabled, False
    try:
        processor.process_outputs([again])
    finally:
        processor.tracing_enabled = traces


def _for_the_rest(request: Any, made: list[int]) -> Any:
    longer, params = copy.copy(request), copy.copy(request.sampling_params)
    longer.prompt_token_ids, longer.sampling_params = [*request.prompt_token_ids, *made], params
    params.max_tokens -= len(made)
    params.min_tokens = max(0, params.min_tokens - len(made))
    params.prompt_logprobs = None  # chat's `echo` asks for them, but no stream shows them
    # A prefill worker's blocks are for the shorter prompt, and have been freed by now.
    params.extra_args = {
        name: value for name, value in (params.extra_args or {}).items() if name != "kv_transfer_params"
    }
    grammar.note_made(params, len(made))
    return longer
