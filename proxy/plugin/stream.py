"""One stream that tailrace has asked about: the lines that report it, and the checks before it is resumed."""

import hashlib
import logging
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from .protocol import ABORTED, COMMENT, VERSION, ChoiceOutput, ObstacleError, Prompt
from .resuming import resume

log = logging.getLogger("vllm.tailrace")

# Replicas may differ in anything else, as they do on cards of two sizes.
_WEIGHTS = (
    "model",
    "revision",
    "code_revision",
    "quantization",
    "tokenizer",
    "tokenizer_revision",
    "hf_overrides",
)
_PER_TOKEN = ("logprobs", "prompt_logprobs", "logprob_token_ids", "prompt_logprob_token_ids")


def _digest(llm: Any, prompt: dict[str, Any], adapter: Any) -> str:
    """A template that prints the date gives another prompt after midnight, and an image's URL can change."""
    weights = [getattr(llm.model_config, name, None) for name in _WEIGHTS]
    facts = (VERSION, weights, adapter and adapter.lora_path, prompt.get("mm_hashes"))
    return hashlib.sha256(ascii(facts).encode() + array("q", prompt["prompt_token_ids"])).hexdigest()


def _check_form(prompt: Any, params: Any) -> None:
    if any(getattr(params, name, None) is not None for name in _PER_TOKEN):
        raise ObstacleError("logprobs")
    is_tokens = isinstance(prompt, dict) and prompt.get("type") in ("token", "multimodal")
    if not is_tokens or params.output_kind.name != "DELTA" or getattr(params, "trace_decode_token_ids", None):
        raise ObstacleError("form")


class Stream:
    def __init__(
        self, saved: list[str] | None = None, try_grammar: Callable[[Any], Awaitable[None]] | None = None
    ) -> None:
        self._saved, self._try_grammar = saved, try_grammar
        self._calls = 0
        self._is_reporting = True
        self.unsent: list[str] = []
        self.is_resumed = False
        self.refusal: str | None = None
        """The obstacle, if it was to be resumed and is not."""

    def take_unsent(self) -> bytes:
        lines, self.unsent = self.unsent, []
        return "".join([f"{COMMENT}{line}\n" for line in lines]).encode()

    def follow(
        self, outputs: Any, llm: Any, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> AsyncIterator[Any]:
        """Stands in for `outputs`, which `generate` has returned for these arguments and has not begun."""
        self._calls += 1
        digest, is_to_resume = "", self._saved is not None and self._calls == 1
        try:
            if self._calls > 1:
                raise ObstacleError("prompts")
            _check_form(*arguments[:2])
            digest = _digest(llm, arguments[0], named.get("lora_request"))
        except Exception as error:  # noqa: BLE001  # no fault of ours may reach the request
            self._stop_reporting(error)
        if is_to_resume:
            outputs = self._resumed(llm, arguments, named, digest)
        return self._reported(outputs, digest)

    async def _reported(self, outputs: AsyncGenerator[Any, None], digest: str) -> AsyncIterator[Any]:
        # Closing it is what takes the request out of the engine.
        async with aclosing(outputs):
            async for result in outputs:
                try:
                    if digest and self._is_reporting:
                        cached = (
                            result.num_cached_tokens or 0,
                            getattr(result, "num_cache_creation_tokens", 0) or 0,
                        )
                        self.unsent.append(Prompt(len(result.prompt_token_ids), *cached, digest).line())
                        digest = ""
                    for output in result.outputs:
                        self._report(output)
                except Exception as error:  # noqa: BLE001  # as above
                    self._stop_reporting(error)
                yield result

    def _report(self, output: Any) -> None:
        ids, finish, stop = output.token_ids, output.finish_reason, output.stop_reason
        if finish is None and len(ids) == 1 and self._is_reporting:
            self.unsent.append(
                f"{output.index}:{ids[0]},"
            )  # nearly every output, without a `ChoiceOutput`'s cost
        elif finish in ("abort", "error"):
            self.unsent.append(ABORTED)
            self._is_reporting = False
        elif self._is_reporting and (ids or finish):
            # A stop string is found in the text, and will be again. The engine did not know of it.
            ending = () if finish == "stop" and isinstance(stop, str) else (finish, stop)
            self.unsent.append(ChoiceOutput(output.index, ids, *ending).line())

    def _stop_reporting(self, error: Exception) -> None:
        if self._is_reporting:
            self._is_reporting = False
            self.unsent.append(f"unable {_obstacle_of(error)}")

    async def _resumed(
        self, llm: Any, arguments: tuple[Any, ...], named: dict[str, Any], digest: str
    ) -> AsyncGenerator[Any, None]:
        try:
            before, saved = self._read_saved(llm, arguments[0], arguments[1], digest)
            if arguments[1].structured_outputs and self._try_grammar:
                await self._try_grammar(llm)
        except Exception as error:
            self.refusal = _obstacle_of(error)
            raise
        async with aclosing(resume(llm, saved, *arguments, **named)) as results:
            async for result in results:
                # The usage tells of the client's own prompt, as it was first found in the cache.
                result.num_cached_tokens = min(before.cached_tokens, len(result.prompt_token_ids))
                result.num_cache_creation_tokens = min(
                    before.cache_creation_tokens, len(result.prompt_token_ids) - result.num_cached_tokens
                )
                self.is_resumed = True
                yield result

    def _read_saved(
        self, llm: Any, prompt: Any, params: Any, digest: str
    ) -> tuple[Prompt, list[ChoiceOutput]]:
        """The lines may be anybody's, and an id or a length that is out of range can kill the engine."""
        lines, self._saved = self._saved or [""], None
        _check_form(prompt, params)
        if (before := Prompt.read(lines[0])).digest != digest:
            raise ObstacleError("changed")
        room = llm.model_config.max_model_len - len(prompt["prompt_token_ids"])
        left = [min(room, params.max_tokens or room)] * params.n
        vocabulary, saved, finished = llm.model_config.get_vocab_size(), [], set()
        for output in map(ChoiceOutput.read, lines[1:]):
            if (
                output.choice >= params.n
                or output.choice in finished
                or max(output.ids, default=0) >= vocabulary
            ):
                raise ObstacleError("ids")
            left[output.choice] -= len(output.ids)
            if left[output.choice] < 0:
                raise ObstacleError("ids")
            # The engine refuses a request with no token left to make.
            if not (output.finish_reason or left[output.choice]):
                output = output._replace(finish_reason="length")
            if output.finish_reason:
                finished.add(output.choice)
            saved.append(output)
        return before, saved


CURRENT: ContextVar[Stream | None] = ContextVar("tailrace's stream", default=None)


def _obstacle_of(error: Exception) -> str:
    if isinstance(error, ObstacleError):
        return str(error)
    log.error("tailrace's plugin failed on a request.", exc_info=error)
    return "fault"
