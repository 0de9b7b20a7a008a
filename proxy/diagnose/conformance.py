"""Small requests that show whether an endpoint honours the parameters that it accepts."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import msgspec

from proxy.diagnose.endpoint import CHAT, COMPLETIONS, ApiClient, Observed, UnreachableError

PROMPT = "Write a long story about a river and the mill that it turns."
_SUFFIX = " and that was the very end of it."
_RUNNING = re.compile(rb"^(?:vllm:num_requests_running|sglang:num_running_reqs)\S* (\S+)", re.MULTILINE)
_DATA = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
_SETTLE_POLLS = 30


@dataclass(frozen=True)
class Check:
    """The result of one conformance check."""

    name: str
    result: Literal["passed", "failed", "refused", "skipped"]
    detail: str = ""


def prompt_for(route: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": PROMPT}]} if route == CHAT else {"prompt": PROMPT}


def text_of(observed: Observed) -> str:
    pieces = []
    for data in _DATA.findall(observed.body):
        with suppress(
            msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError
        ):
            choice = msgspec.json.decode(data)["choices"][0]
            pieces.append((choice.get("delta") or {}).get("content") or choice.get("text"))
    return "".join(piece for piece in pieces if isinstance(piece, str))


def _judge(name: str, observed: Observed, *faults: str) -> Check:
    verdict = observed.verdict
    if verdict.reason == "inband_4xx":
        return Check(name, "refused", "The server refused it in an error event, which is no fault.")
    if 400 <= observed.status < 500 or observed.status == 501:
        return Check(name, "refused", f"The server answered {observed.status}, which is no fault.")
    if found := [finding for finding in verdict.findings if finding.rule.name in faults]:
        return Check(name, "failed", f"{found[0].rule.name}: {found[0].message}")
    if verdict.outcome != "completed" or observed.status >= 300:
        return Check(
            name, "failed", f"The answer was {verdict.outcome} ({verdict.reason or observed.status})."
        )
    return Check(name, "passed")


class Conformance:
    """Checks whether an endpoint honours the parameters of a request."""

    def __init__(
        self, endpoint: ApiClient, route: str, sample: Observed, metrics_at: Sequence[ApiClient]
    ) -> None:
        """`sample` is an answer to PROMPT at temperature 0."""
        self._endpoint = endpoint
        self._route = route
        self._sample = sample
        self._metrics_at = metrics_at

    async def run(self, begin: Callable[[str], None]) -> AsyncIterator[Check]:
        """`begin` is told what each check does, before it starts."""
        checks = {
            "usage": (self._usage, "asking for a token count"),
            "n": (self._n, "asking for two choices"),
            "stop": (self._stop, "asking it to end at a given word"),
            "echo": (self._echo, "asking for the prompt back"),
            "echo_max_tokens_0": (self._echo_alone, "asking for the prompt alone"),
            "suffix": (self._suffix, "asking it to fill in the middle"),
            "logprobs": (self._logprobs, "asking for token probabilities"),
            "missing_content_type": (self._content_type, "asking without a Content-Type"),
            "disconnect": (self._disconnect, "leaving a long generation, to see whether the worker ends it"),
        }
        for number, (name, (check, doing)) in enumerate(checks.items(), 1):
            begin(f"check {number} of {len(checks)}, {doing}")
            try:
                yield await check(name)
            except UnreachableError as error:
                yield Check(name, "failed", str(error))
            except (aiohttp.ClientError, TimeoutError):
                yield Check(name, "failed", "The connection broke.")

    async def _ask(self, route: str | None = None, *, typed: bool = True, **fields: Any) -> Observed:
        route = route or self._route
        return await self._endpoint.ask(
            route, prompt_for(route) | {"max_tokens": 4, "temperature": 0} | fields, typed=typed
        )

    async def _usage(self, name: str) -> Check:
        observed = await self._ask(stream_options={"include_usage": True})
        return _judge(name, observed, "usage_missing", "usage_inconsistent")

    async def _n(self, name: str) -> Check:
        # vLLM refuses n above 1 at temperature 0.
        return _judge(
            name, await self._ask(n=2, temperature=1), "choice_missing", "choice_index", "finish_duplicate"
        )

    async def _stop(self, name: str) -> Check:
        words = re.findall(r"(?<= )\w+", text_of(self._sample))
        if not words:
            return Check(name, "skipped", "The sample answer had no word to stop at.")
        observed = await self._ask(stop=[words[min(2, len(words) - 1)]], max_tokens=32)
        check = _judge(name, observed, "stop_leaked")
        if check.result == "passed" and observed.verdict.finish_reasons != ["stop"]:
            return Check(name, "skipped", "The model did not write the stop string again.")
        return check

    async def _echo(self, name: str) -> Check:
        return _judge(name, await self._ask(COMPLETIONS, echo=True), "echo_missing")

    async def _echo_alone(self, name: str) -> Check:
        return _judge(name, await self._ask(COMPLETIONS, echo=True, max_tokens=0), "echo_missing")

    async def _suffix(self, name: str) -> Check:
        usage = {"include_usage": True}
        observed = await self._ask(COMPLETIONS, suffix=_SUFFIX, stream_options=usage)
        if (check := _judge(name, observed)).result != "passed":
            return check
        if text_of(observed).endswith(_SUFFIX):
            return Check(
                name, "failed", "It was appended to the text. It is context for filling in the middle."
            )
        with_it = observed.verdict.input_tokens
        if with_it is None:
            return Check(name, "skipped", "It was accepted, but without usage its effect cannot be seen.")
        if with_it == (await self._ask(COMPLETIONS, stream_options=usage)).verdict.input_tokens:
            return Check(
                name, "failed", "It was accepted and ignored: the prompt has no more tokens with it."
            )
        return check

    async def _logprobs(self, name: str) -> Check:
        return _judge(name, await self._ask(logprobs=True if self._route == CHAT else 1), "logprobs_missing")

    async def _content_type(self, name: str) -> Check:
        return _judge(name, await self._ask(typed=False), "stream_mode_mismatch")

    async def _disconnect(self, name: str) -> Check:
        for source in self._metrics_at:
            if (before := await _running(source)) is not None:
                break
        else:
            return Check(name, "skipped", "The worker's /metrics cannot be reached. Add its URL to the list.")
        fields = prompt_for(self._route) | {"max_tokens": 1500, "ignore_eos": True}
        async with self._endpoint.open_stream(self._route, fields) as response:
            if response.status >= 500:
                return Check(name, "failed", f"The server answered {response.status}.")
            if response.status != 200:
                return Check(name, "refused", f"The server answered {response.status}, which is no fault.")
            started = await _settles(source, above=before, rising=True)
            finished = response.content.is_eof()
            response.close()
        if not started or finished:
            return Check(name, "skipped", "The generation was over before it could be left.")
        if await _settles(source, above=before, rising=False):
            return Check(name, "passed")
        if before:
            return Check(name, "skipped", "Other requests were running, so the count proves nothing.")
        return Check(name, "failed", "The worker was still generating 3 s after the client had left.")


async def _running(source: ApiClient) -> float | None:
    with suppress(UnreachableError, ValueError):
        status, body = await source.get("/metrics")
        if status == 200 and (counts := _RUNNING.findall(body)):
            return sum(map(float, counts))
    return None


async def _settles(source: ApiClient, *, above: float, rising: bool) -> bool:
    for _ in range(_SETTLE_POLLS):
        if (running := await _running(source)) is not None and (running > above) == rising:
            return True
        await asyncio.sleep(0.1)
    return False
