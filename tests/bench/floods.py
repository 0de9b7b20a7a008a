"""The scenario in which one neighbour does its worst, and the other clients should hardly notice."""

import asyncio
import dataclasses
import http.client
import json
import multiprocessing
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import uvloop

from tests.bench import loads, shapes
from tests.bench.generator import BenchError
from tests.bench.report import Report, Spread
from tests.bench.rig import NEIGHBOUR, Lane, Rig

STREAMS = 64
AT_ONCE = 400
CHOICES = 4096
CALLERS = " ".join(f"team{number}" for number in range(5000))
PAUSE, WAIT = "Others' longest delay, ms", "A new connection's longest wait, ms"


def _request(target: str, body: bytes = b"") -> bytes:
    start = f"{'POST' if body else 'GET'} {target} HTTP/1.1\r\nhost: a\r\nuser-agent: {NEIGHBOUR}\r\n"
    fields = f"connection: close\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    return (start + fields).encode() + body


def _chat(answer: str, **fields: object) -> bytes:
    body = {"model": shapes.MODEL, "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
    return _request(f"/v1/chat/completions?{answer}", json.dumps(body | fields).encode())


def _prompt(size: int) -> bytes:
    return _chat("short", messages=[{"role": "user", "content": 'A "line", über.\n' * (size // 24)}])


def _awkward() -> bytes:
    return _chat("short", extra=[float("nan"), "\ud800"] * 26_000)


def _stream(*events: dict) -> bytes:
    lines = [b"data: %b\n\n" % json.dumps(event).encode() for event in events] + [b"data: [DONE]\n\n"]
    return shapes.STREAM_HEAD + b"".join(b"%x\r\n%b\r\n" % (len(line), line) for line in lines) + b"0\r\n\r\n"


def _event(index: int = 0, reason: str | None = None, **fields: object) -> dict:
    return {"choices": [{"index": index, "delta": {"content": "word "}, "finish_reason": reason}], **fields}


def _answers() -> dict[bytes, bytes]:
    logprobs = [{"7": {"logprob": -1.5, "rank": 1, "decoded_token": "水"}}] * 230_000 + [float("nan")]
    reasons = (None, None, None, "stop")
    answers = {
        b"short": _stream(_event(reason="stop")),
        b"large": _stream(_event(prompt_logprobs=logprobs), _event(reason="stop")),
        b"wide": _stream(*(_event(index, reason) for reason in reasons for index in range(CHOICES))),
    }
    return {b"POST /v1/chat/completions?%b " % name: answer for name, answer in answers.items()}


async def _send_together(port: int, request: bytes, clients: int) -> None:
    """Each client keeps its last byte back until all the others have sent the rest."""
    together = asyncio.Barrier(clients)

    async def send() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            writer.write(memoryview(request)[:-1])
            await writer.drain()
            await together.wait()
            writer.write(request[-1:])
            if not (answer := await reader.read()).startswith(b"HTTP/1.1 200"):
                raise BenchError(f"the neighbour got {answer[:300]!r}")

    await asyncio.gather(*(send() for _ in range(clients)))


@dataclasses.dataclass(frozen=True)
class Flood:
    request: Callable[[], bytes]
    clients: int = 1
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_for_admin_port: bool = False
    window_s: float = 4
    """It must hold the whole flood."""


FLOODS = {
    "400 bodies of 390 KB with NaN and lone surrogates": Flood(_awkward, AT_ONCE, window_s=20),
    "400 prompts of 1 MB": Flood(partial(_prompt, 1_000_000), AT_ONCE, window_s=10),
    "an event of 15 MB": Flood(partial(_chat, "large")),
    "a scrape with 5,000 callers": Flood(
        partial(_request, "/metrics"),
        1,
        {"TAILRACE_CLIENT_HEADER": "X-Team", "TAILRACE_CLIENTS": CALLERS},
        True,
    ),
    "4,096 choices under STOP_LOOPS": Flood(
        partial(_chat, "wide", n=CHOICES), 1, {"TAILRACE_STOP_LOOPS": "true"}
    ),
}


def _be_neighbour(send: Callable[[], Awaitable[None]], delay_s: float) -> None:
    os.nice(10)  # it shares a core with the generator, whose own delay would be put down to tailrace
    time.sleep(delay_s)
    uvloop.run(send())


def _wait_s(port: int) -> float:
    began = time.monotonic()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/health")
        connection.getresponse().read()
    return time.monotonic() - began


def _run(lane: Lane, flood: Flood) -> tuple[float, float]:
    admin_port = int(lane.peer.environment["TAILRACE_ADMIN_LISTEN"].rpartition(":")[2])
    send = partial(
        _send_together,
        admin_port if flood.is_for_admin_port else lane.peer.port,
        flood.request(),
        flood.clients,
    )
    neighbour = multiprocessing.get_context("fork").Process(
        target=_be_neighbour, args=(send, lane.plans[0].window_start_s + 0.2), daemon=True
    )
    neighbour.start()
    with ThreadPoolExecutor(1) as pool:
        running, waits = pool.submit(lane.run), []
        while not running.done():
            waits.append(_wait_s(lane.peer.port))
            time.sleep(0.02)
    status = neighbour.exitcode
    neighbour.kill()
    neighbour.join()
    reading = running.result()
    if status != 0:
        raise BenchError("the neighbour failed" if status else "the flood outlasted the window")
    return reading.event_delay.max_ns / 1e6, max(waits) * 1e3


def floods(rig: Rig, report: Report) -> None:
    report.load = f"one neighbour's flood, beside {STREAMS} chat streams"
    answers = _answers()
    for number, (name, flood) in enumerate(FLOODS.items()):
        plan = loads.steady(shapes.chat, flood.window_s, STREAMS)
        plan = dataclasses.replace(plan, routes=answers | plan.routes)
        with rig.lane("tailrace", [plan], f"flood-{number}", **flood.settings) as lane:
            pauses, waits = zip(*(_run(lane, flood) for _ in range(min(rig.rounds, 3))), strict=True)
        report.rows[name] = {PAUSE: Spread.of(pauses), WAIT: Spread.of(waits)}
        report.judge(f"{name}: the others never pause for over 100 ms", max(pauses), 100)
