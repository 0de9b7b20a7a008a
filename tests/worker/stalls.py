"""Makes a FakeWorker's engine look busy, asleep or hung, and counts what tailrace asks it."""

import asyncio
import contextlib
import itertools
import json

from proxy.worker.probes import USER_AGENT
from tests.support import wire
from tests.support.streams import CHAT, chat_events, request_body
from tests.support.waiting import until

STALL_S = 0.3
CANARY = "/health_generate"
COMPLETION = "/v1/completions"
OK = wire.response()
NOT_FOUND = wire.response(status="404 Not Found")
UNAVAILABLE = wire.response(status="503 Service Unavailable")
STREAM = wire.post(CHAT, request_body())
ROLE, TOKEN, *REST = chat_events()


def unavailable(cause):
    return wire.response(b'{"status": "%b"}' % cause.encode(), status="503 Service Unavailable")


def rank_timeout(rank):
    body = {"status": "not_ready", "reason": "probe_timeout", "engine_ranks": [rank]}
    return wire.response(json.dumps(body).encode(), status="503 Service Unavailable")


async def silent(call):
    """A script that never answers."""


def series(tokens=7, awake=1):
    text = (
        f'vllm:generation_tokens_total{{engine="0"}} {tokens}.0\n'
        f'vllm:engine_sleep_state{{engine="0",sleep_state="awake"}} {awake}.0\n'
    )
    return wire.response(text.encode(), ())


def moving_series():
    tokens = itertools.count()

    async def script(call):
        call.send(series(next(tokens)))

    return script


def asked(worker, path):
    probes = [call for call in worker.connections if call.header("User-Agent") == USER_AGENT]
    return [call for call in probes if call.target.partition("?")[0] == path]


async def wait_asked(worker, path, more):
    """Waits for `more` further probes of `path`."""
    total = len(asked(worker, path)) + more
    await until(lambda: len(asked(worker, path)) >= total, f"{more} more probes of {path}", timeout=15)


def states(tailrace):
    return [line["state"] for line in tailrace.log.find(event="worker_state")]


async def assert_kept(tailrace):
    status = (await tailrace.admin("/status")).json()
    assert {change["state"] for change in status["worker"]["history"]} <= {"starting", "ready", "suspect"}
    assert (await tailrace.admin("/readyz")).status == 200
    assert (await tailrace.admin("/workerz")).status == 200


async def assert_finishes(call, response):
    call.send(wire.chunked([TOKEN, *REST]))
    assert (await response.read_to_end()).ending == "complete"


async def hang(tailrace):
    """Hangs the engine under an open stream, and returns the log line of the verdict."""
    tailrace.worker.probes[CANARY] = unavailable("probe_timeout")
    await tailrace.begin_stream(STREAM)
    return await tailrace.wait_log(event="worker_state", state="stopping", reason="hung")


async def wait_status(tailrace, path, status):
    async def reached():
        return (await tailrace.admin(path)).status == status

    await until(reached, f"{path} to answer {status}")


@contextlib.asynccontextmanager
async def repeating(step, pause_s=0.01):
    """Runs the coroutine function `step` over and over, for the length of the block."""
    stop = asyncio.Event()

    async def repeat():
        while not stop.is_set():
            await step()
            await asyncio.sleep(pause_s)

    task = asyncio.create_task(repeat())
    try:
        yield
    finally:
        stop.set()
        await task


def sending(call, data):
    async def step():
        call.send(wire.chunk(data))

    return repeating(step)
