"""Examines live endpoints, given from the outside in, and names the layer at fault."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field

import aiohttp

from proxy.diagnose import delivery
from proxy.diagnose.conformance import Check, Conformance, prompt_for
from proxy.diagnose.endpoint import CHAT, COMPLETIONS, ApiClient, Observed, UnreachableError
from proxy.diagnose.explain import ignored_in
from proxy.observe.findings import Finding
from proxy.observe.rules import BURST_DELIVERY
from proxy.worker.plugin import Ability

REMIND_EVERY_S: float = 10
# About 24 kB of vLLM's events: several of nginx's buffers, and a few seconds even on a CPU.
_SAMPLE_TOKENS = 96


class Steps:
    """Names each step as it begins, and again while it lasts: one request may take two minutes."""

    def __init__(self, url: str, say: Callable[[str], None]) -> None:
        self._url = url
        self._say = say
        self._reminder: asyncio.TimerHandle | None = None

    def begin(self, step: str, waited_s: float = 0) -> None:
        self.close()
        self._say(f"{self._url}: {step}" + (f" (still waiting after {waited_s:g} s)" if waited_s else ""))
        loop = asyncio.get_running_loop()
        self._reminder = loop.call_later(REMIND_EVERY_S, self.begin, step, waited_s + REMIND_EVERY_S)

    def close(self) -> None:
        if self._reminder:
            self._reminder.cancel()


@dataclass(eq=False)
class Target:
    """One URL given to `doctor`, and all that was learned about it."""

    url: str
    model: str | None = None
    error: str | None = None
    sample: Observed | None = None
    delivery: "delivery.Delivery | None" = None
    checks: list[Check] = field(default_factory=list)
    recovery: Ability | None = None

    @property
    def compressed(self) -> bool:
        return self.sample is not None and "compressed_stream" in self.sample.findings

    @property
    def buffered(self) -> bool:
        return self.delivery is not None and self.delivery.buffered

    @property
    def exit_status(self) -> int:
        if self.sample is None:
            return 2
        sound = self.sample.verdict.outcome == "completed" and not self.sample.verdict.findings
        return (
            0
            if sound and self.sample.status < 300 and all(check.result != "failed" for check in self.checks)
            else 1
        )


@dataclass(frozen=True)
class Culprit:
    """The layer that `doctor` blames, with the fault and its cure."""

    url: str
    fault: str
    cure: str


async def examine(
    urls: Sequence[str], model: str | None, key: str | None, say: Callable[[str], None]
) -> list[Target]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        targets = [Target(f"URL {number}") for number in range(1, len(urls) + 1)]
        endpoints: dict[int, ApiClient] = {}
        for position, url in enumerate(urls):
            try:
                endpoints[position] = ApiClient(session, url, key)
                # A URL is shown as it was given, unless that would show a secret.
                targets[position].url = endpoints[position].root if set(url) & set("@?#") else url
            except UnreachableError as error:
                targets[position].error = str(error)
        for position, endpoint in endpoints.items():
            try:
                with closing(Steps(targets[position].url, say)) as steps:
                    others = [*reversed(endpoints.values())]
                    await _examine(targets[position], endpoint, model, others, steps.begin)
            except UnreachableError as error:
                targets[position].error = str(error)
        return targets


def leave_out(targets: Sequence[Target], environ: Mapping[str, str]) -> None:
    """Applies TAILRACE_IGNORE_FINDINGS, which some findings advise, but not to what doctor is run for."""
    ignored = ignored_in(environ) - {"burst_delivery", "compressed_stream"}
    for target in targets:
        if target.sample:
            findings = target.sample.verdict.findings
            findings[:] = [finding for finding in findings if finding.rule.name not in ignored]


async def _examine(
    target: Target,
    endpoint: ApiClient,
    model: str | None,
    others: list[ApiClient],
    begin: Callable[[str], None],
) -> None:
    if not model:
        begin("asking for its models")
        model = await endpoint.find_model()
    target.model = endpoint.model = model
    begin("asking for one token")
    route = CHAT
    first = await endpoint.ask(route, prompt_for(route) | {"max_tokens": 1})
    endpoint.check_key(first.status)
    # A base model has no chat template.
    if first.status in (400, 404, 405):
        instead = await endpoint.ask(COMPLETIONS, prompt_for(COMPLETIONS) | {"max_tokens": 1})
        route, first = (COMPLETIONS, instead) if instead.status == 200 else (route, first)
    if first.status >= 300:
        target.sample = first
        return

    begin(f"timing a stream of {_SAMPLE_TOKENS} tokens")
    fields = prompt_for(route) | {"temperature": 0}
    sample = target.sample = await endpoint.ask(route, fields | {"max_tokens": _SAMPLE_TOKENS})
    # The first request warmed the worker up, so this one is the fair measure of a single token.
    single = await endpoint.ask(route, fields | {"max_tokens": 1})
    one_token_s = single.arrivals[-1].at_s if single.arrivals and single.status == 200 else None
    single_inside = delivery.inner_timing(single.body)
    timed = target.delivery = delivery.judge(
        sample.arrivals,
        one_token_s,
        delivery.inner_timing(sample.body),
        burst="burst_delivery" in sample.findings,
        path_s=max(0, one_token_s - single_inside.first_output_s) if one_token_s and single_inside else 0,
    )
    if timed.buffered and "burst_delivery" not in sample.findings:
        how = "in one lump" if timed.pattern == "one_lump" else "in lumps"
        sample.verdict.findings.append(Finding(BURST_DELIVERY, 1, 0, f"{timed.outputs} events came {how}."))

    target.checks = [check async for check in Conformance(endpoint, route, sample, others).run(begin)]
    begin("asking what it could recover")
    with suppress(UnreachableError):
        target.recovery = await endpoint.ability()


def _cure(target: Target, *, is_worker: bool) -> str:
    is_nginx = target.sample is not None and any(
        name in target.sample.server.lower() for name in ("nginx", "openresty")
    )
    if is_worker:
        if target.compressed:
            return "Remove the worker's gzip middleware, or exclude text/event-stream from it."
        return (
            "The worker sends it that way. It probably generates inside its event loop, so nothing is "
            "written until it yields: move generation to a thread, and flush after each event."
        )
    if target.compressed:
        return (
            "Set `gzip off;` in nginx's location, or take text/event-stream out of gzip_types."
            if is_nginx
            else "Exclude text/event-stream from this layer's compression."
        )
    if is_nginx:
        return "Set `proxy_buffering off;` and `proxy_http_version 1.1;` in nginx's location."
    return "Turn off response buffering in this layer, or have it flush each write of text/event-stream."


def find_culprit(targets: Sequence[Target]) -> Culprit | None:
    """Lumps show in every layer outside the one that makes them, so the innermost bad one is at fault."""
    # Too short a stream cannot clear a layer.
    timed = [
        target
        for target in targets
        if target.compressed or (target.delivery and target.delivery.pattern != "too_short")
    ]
    bad = [target for target in timed if target.compressed or target.buffered]
    if not bad:
        return None
    target = bad[-1]
    verb = "compresses" if target.compressed else "buffers"
    held_by = target.delivery.held_by if target.delivery else None
    server = target.sample.server.lower() if target.sample else ""
    if target is not timed[-1]:
        inner = timed[timed.index(target) + 1]
        fault = f"{target.url} {verb} the stream, which is still sound at {inner.url}."
        return Culprit(target.url, fault, _cure(target, is_worker=False))
    if held_by == "between":
        fault = (
            f"The worker streamed to tailrace on time. Something between tailrace and {target.url} {verb} it."
        )
        return Culprit(target.url, fault, _cure(target, is_worker=False))
    if held_by == "worker" and not target.compressed:
        return Culprit(
            target.url,
            "The worker sent it late: it reached tailrace in lumps.",
            _cure(target, is_worker=True),
        )
    # Of several URLs, the last is the worker's unless it says otherwise.
    is_proxy = any(
        name in server for name in ("nginx", "openresty", "envoy", "cloudflare", "caddy", "apache")
    )
    is_worker = not is_proxy and ((len(targets) > 1 and target is targets[-1]) or "uvicorn" in server)
    fault = f"{target.url}, or something behind it, {verb} the stream."
    if not is_worker:
        fault += " Add the URLs behind it to find which."
    return Culprit(target.url, fault, _cure(target, is_worker=is_worker))
