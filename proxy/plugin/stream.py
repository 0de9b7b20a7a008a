"""One stream that tailrace has asked about: the lines that report it, and the checks before it is resumed."""

import asyncio
import hashlib
import logging
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from contextvars import ContextVar
from typing import Any, Protocol

from .protocol import ABORTED, COMMENT, FAILED, VERSION, ChoiceOutput, ObstacleError, Prompt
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
_PER_TOKEN = ("logprobs", "logprob_token_ids", "prompt_logprob_token_ids")
_MAX_UNSENT_LINES = 8
_BETWEEN_LINES = f"\n{COMMENT}"
_CHARACTERS_IN_A_TURN = 4096
# Only the first request with an image carries it to the engine, so no later one may get there sooner.
_IMAGES_IN_ORDER = asyncio.Lock()


class _Trial(Protocol):
    def begin(self, llm: Any) -> None:
        """Raises ObstacleError if it failed the last time."""

    async def passed(self, llm: Any) -> None: ...


def _check_form(prompt: Any, params: Any) -> None:
    if any(getattr(params, name, None) is not None for name in _PER_TOKEN):
        raise ObstacleError("logprobs")
    is_tokens = isinstance(prompt, dict) and prompt.get("type") in ("token", "multimodal")
    if not is_tokens or params.output_kind.name != "DELTA" or getattr(params, "trace_decode_token_ids", None):
        raise ObstacleError("form")


class Stream:
    def __init__(
        self, fingerprint: object = None, trial: _Trial | None = None, saved: list[str] | None = None
    ) -> None:
        """`trial` is for a request with a grammar, and `saved` has the lines to go on from."""
        self._fingerprint, self._trial, self._saved = fingerprint, trial, saved
        self._digest = ""
        self._calls = 0
        self._is_reporting = True
        self.unsent: list[str] = []
        self.flush: Callable[[], Awaitable[None]] | None = None
        """Sends those lines without waiting for an event."""
        self.is_resumed = False
        self.refusal: str | None = None
        """The obstacle, if it was to be resumed and is not."""

    def take_unsent(self) -> bytes:
        lines, self.unsent = self.unsent, []
        return f"{COMMENT}{_BETWEEN_LINES.join(lines)}\n".encode()

    def follow(
        self, outputs: Any, llm: Any, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> AsyncIterator[Any]:
        """Stands in for `outputs`, which `generate` has returned for these arguments and has not begun."""
        self._calls += 1
        try:
            if self._calls > 1:
                raise ObstacleError("prompts")
            _check_form(*arguments[:2])
            self._digest = self._digest_of(llm, arguments[0], named.get("lora_request"))
        except Exception as error:  # noqa: BLE001  # no fault of ours may reach the request
            self._stop_reporting(error)
        if self._saved is not None and self._calls == 1:
            outputs = self._resumed(llm, arguments, named)
        return self._reported(outputs, llm, arguments)

    def _digest_of(self, llm: Any, prompt: dict[str, Any], adapter: Any) -> str:
        """A template that prints the date gives another prompt after midnight, and an image can change."""
        named = [getattr(llm.model_config, name, None) for name in _WEIGHTS]
        # A hub's `main` carries the commit that it stood for.
        weights = [getattr(value, "resolved", value) for value in named], self._fingerprint
        facts = (VERSION, weights, adapter and adapter.lora_path, prompt.get("mm_hashes"))
        return hashlib.sha256(ascii(facts).encode() + array("q", prompt["prompt_token_ids"])).hexdigest()

    # Reporting.

    async def _reported(
        self, outputs: AsyncGenerator[Any, None], llm: Any, arguments: tuple[Any, ...]
    ) -> AsyncIterator[Any]:
        is_first = True
        # Closing it is what takes the request out of the engine.
        async with aclosing(outputs):
            try:
                async for result in outputs:
                    try:
                        if is_first and self._is_reporting:
                            is_first = False
                            self._report_start(result, llm, arguments[1])
                        for output in result.outputs:
                            ids = output.token_ids
                            # Nearly every output, without the cost of a call and a `ChoiceOutput`.
                            if output.finish_reason is None and len(ids) == 1 and self._is_reporting:
                                self.unsent.append(f"{output.index}:{ids[0]},")
                            else:
                                self._report(output)
                        # Hidden reasoning makes no event, and nor may a call that the server is about to run.
                        if (result.finished or len(self.unsent) > _MAX_UNSENT_LINES) and self.flush:
                            await self.flush()
                    except Exception as error:  # noqa: BLE001  # as above
                        self._stop_reporting(error)
                    yield result
            except Exception:
                # Messages closes its open block before it tells of the error.
                self.unsent.append(FAILED)
                raise

    def _report_start(self, result: Any, llm: Any, params: Any) -> None:
        if params.structured_outputs and self._trial:
            self._trial.begin(llm)
        cached = result.num_cached_tokens or 0, getattr(result, "num_cache_creation_tokens", 0) or 0
        self.unsent.append(Prompt(len(result.prompt_token_ids), *cached, self._digest).line())

    def _report(self, output: Any) -> None:
        ids, finish, stop = output.token_ids, output.finish_reason, output.stop_reason
        if finish in ("abort", "error"):
            self.unsent.append(ABORTED if finish == "abort" else FAILED)
            self._is_reporting = False
        elif self._is_reporting and (ids or finish):
            # A stop string is found in the text, and will be again. The engine did not know of it.
            ending = () if finish == "stop" and isinstance(stop, str) else (finish, stop)
            self.unsent.append(ChoiceOutput(output.index, ids, *ending).line())

    def _stop_reporting(self, error: Exception) -> None:
        if self._is_reporting:
            self._is_reporting = False
            self.unsent.append(f"unable {_obstacle_of(error)}")

    # Resuming.

    async def _resumed(
        self, llm: Any, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> AsyncGenerator[Any, None]:
        async with AsyncExitStack() as until_sent:
            try:
                prompt, params = arguments[:2]
                _check_form(prompt, params)
                if prompt["type"] == "multimodal":
                    await until_sent.enter_async_context(_IMAGES_IN_ORDER)
                before, saved = await self._read_saved(llm, prompt, params)
                if params.structured_outputs and self._trial:
                    await self._trial.passed(llm)
            except Exception as error:
                self.refusal = _obstacle_of(error)
                raise
            async with aclosing(resume(llm, saved, until_sent.aclose, *arguments, **named)) as results:
                async for result in results:
                    # The usage tells of the client's own prompt, as it was first found in the cache.
                    size = len(result.prompt_token_ids)
                    result.num_cached_tokens = min(before.cached_tokens, size)
                    result.num_cache_creation_tokens = min(
                        before.cache_creation_tokens, size - result.num_cached_tokens
                    )
                    self.is_resumed = True
                    yield result

    async def _read_saved(self, llm: Any, prompt: Any, params: Any) -> tuple[Prompt, list[ChoiceOutput]]:
        """The lines may be anybody's, and an id or a length that is out of range can kill the engine."""
        lines, self._saved = self._saved or [""], None
        if (before := Prompt.read(lines[0])).digest != self._digest:
            raise ObstacleError("changed")
        room = llm.model_config.max_model_len - len(prompt["prompt_token_ids"])
        limit = min(room, params.max_tokens or room)
        vocabulary, left, finished = llm.model_config.get_vocab_size(), [limit] * params.n, set()
        saved, characters = [], 0
        for line in lines[1:]:
            if (characters := characters + len(line)) > _CHARACTERS_IN_A_TURN:
                characters = 0
                await asyncio.sleep(0)
            if line.count(",") > limit:
                raise ObstacleError("ids")
            output = ChoiceOutput.read(line)
            is_open = output.choice < params.n and output.choice not in finished
            if not is_open or len(output.ids) > left[output.choice] or max([0, *output.ids]) >= vocabulary:
                raise ObstacleError("ids")
            left[output.choice] -= len(output.ids)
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
