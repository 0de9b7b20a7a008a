"""A request that the worker never saw is not lost with it."""

import asyncio

import pytest

from tests.support import wire
from tests.support.blocking import launched
from tests.support.client import Client, fetch
from tests.support.process import managed
from tests.support.refusals import error_message, refusal_message
from tests.support.streams import DONE, event
from tests.support.waiting import until
from tests.worker.stalls import OK, STREAM, UNAVAILABLE, wait_asked


def numbered(number):
    return wire.post(headers=[("X-Request-Id", f"r{number}")])


async def test_a_queue_of_40_outlives_kill_9_of_the_worker(socket_dir):
    endless = wire.post("/v1/completions", b'{"prompt": "a", "max_tokens": 9999, "pace": 1, "stream": true}')
    with managed(socket_dir, HOLD_TIMEOUT=30, MAX_INFLIGHT=4) as tailrace:
        await asyncio.to_thread(tailrace.wait_ready)
        clients = [await Client.connect(tailrace.address) for _ in range(44)]
        try:
            for client in clients[:4]:
                await client.send(endless)
                await client.read_head()
            for client in clients[4:]:
                await client.send(wire.post("/v1/completions", b'{"prompt": "a"}'))

            async def all_queued():
                return (await fetch(tailrace.admin_address, wire.get("/status"))).json()["live"] == 44

            await until(all_queued, "the queue to fill")
            launched(tailrace).kill()
            await asyncio.to_thread(tailrace.wait_ready, count=2)
            assert [(await client.read_response()).status for client in clients[4:]] == [200] * 40
        finally:
            for client in clients:
                client.close()


async def test_refused_requests_wait_again_in_their_order_and_reach_the_worker_once(start, worker):
    tailrace = await start(HOLD_TIMEOUT=30, MAX_INFLIGHT=2)
    first = [await tailrace.begin() for _ in range(2)]
    queued = []
    for number in range(5):
        queued.append(await tailrace.send(numbered(number)))
        await tailrace.wait_metric("tailrace_requests_queued", number + 1)
    worker.stop_listening()
    for _, call in first:
        call.send(OK)
    await tailrace.wait_log(2, event="worker_state", state="starting")
    worker.script = OK
    await worker.listen()
    assert [(await client.read_response()).status for client in queued] == [200] * 5
    assert [call.header("X-Request-Id") for call in worker.calls[2:]] == [f"r{n}" for n in range(5)]


async def test_a_refused_request_waits_no_longer_than_the_hold_timeout(start, worker):
    tailrace = await start(HOLD_TIMEOUT="1500ms")
    worker.stop_listening()
    message = await refusal_message(tailrace, await tailrace.fetch(STREAM), 503, "not_ready")
    assert "starting" in message
    assert (await tailrace.request_line())["queue_s"] >= 1.49


@pytest.mark.parametrize(
    "answer",
    [
        wire.response(status="500 Internal Server Error"),
        wire.STREAM_HEAD + wire.chunked([event({"error": {"code": 500}}), DONE]),
        b"garbage\r\n\r\n",
    ],
    ids=["500", "error event", "broken"],
)
async def test_a_slot_that_a_failure_frees_waits_for_a_probe_that_passes(start, worker, answer):
    tailrace = await start(MAX_INFLIGHT=1)
    _, call = await tailrace.begin(STREAM)
    queued = await tailrace.send(wire.post())
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    worker.probes["/health"] = UNAVAILABLE
    call.send(answer)
    await wait_asked(worker, "/health", 1)
    await tailrace.wait_log(event="worker_state", state="suspect")
    assert len(worker.calls) == 1
    worker.script = worker.probes["/health"] = OK
    assert (await queued.read_response()).status == 200


async def test_an_operators_cancel_tells_the_sdks_not_to_retry(tailrace):
    client, _ = await tailrace.begin(numbered(1))
    await tailrace.post("/cancel?id=r1")
    response = await client.read_response()
    error_message(response, 502, "operator")
    assert response.header("x-should-retry") == "false"
    assert (await tailrace.fetch(wire.get("/nowhere"))).header("x-should-retry") is None


async def test_a_429_withholds_no_slot(start, worker):
    tailrace = await start(MAX_INFLIGHT=1)
    _, call = await tailrace.begin()
    await tailrace.send(wire.post())
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    worker.probes["/health"] = b""
    call.send(wire.response(status="429 Too Many Requests"))
    await worker.next_call()


async def test_a_refused_request_is_held_past_the_queue_timeout(start, worker, monkeypatch):
    tailrace = await start(HOLD_TIMEOUT="400ms", QUEUE_TIMEOUT="50ms")
    # As a managed worker does, it still counts as ready while it refuses.
    monkeypatch.setattr("proxy.worker.probes.Probes.health", lambda *_: asyncio.Event().wait())
    worker.stop_listening()
    await refusal_message(tailrace, await tailrace.fetch(STREAM), 503, "not_ready")
