"""What clients see while tailrace stops."""

import asyncio

import pytest

from tests.support import wire
from tests.support.refusals import error_message, refusal_message
from tests.support.streams import only_event
from tests.support.waiting import PATIENCE_S, until

EVENT = b"data: 1\n\n"


async def begin_drain(tailrace):
    async def unready():
        return (await tailrace.admin("/readyz")).status == 503

    tailrace.request_stop()
    await until(unready, "readiness to go off")


async def test_a_drain_finishes_open_streams_and_turns_new_and_queued_requests_away(start, worker):
    tailrace = await start(MAX_INFLIGHT=1)
    _, call, response = await tailrace.begin_stream()
    queued = await tailrace.send(wire.post("/v1/late"))
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    await begin_drain(tailrace)

    await refusal_message(tailrace, await queued.read_response(), 503, "draining")
    await refusal_message(tailrace, await tailrace.fetch(wire.post("/v1/late")), 503, "draining")
    assert (await tailrace.fetch(wire.get("/health"))).status == 503
    assert (await tailrace.relay(wire.get("/metrics"), wire.response(b"up 1\n")))[1].body == b"up 1\n"
    call.send(wire.chunked([EVENT]))
    await response.read_to_end()

    assert (response.body, response.ending) == (EVENT, "complete")
    assert await asyncio.wait_for(tailrace.task, PATIENCE_S) == 0
    assert not worker.saw(b"/v1/late")


@pytest.mark.parametrize(("version", "ending"), [("1.1", "closed"), ("1.0", "reset")])
async def test_a_stream_that_outlasts_the_drain_gets_an_error_event_and_no_clean_end(start, version, ending):
    tailrace = await start(DRAIN_TIMEOUT="50ms")
    _, call, response = await tailrace.begin_stream(wire.post(version=version))
    tailrace.request_stop()
    await response.read_to_end()

    assert response.ending == ending
    assert only_event(response.body)[1]["error"]["code"] == "shutdown"
    assert await tailrace.verdict() == (200, "cancelled", "shutdown")
    await call.wait_closed()
    assert await asyncio.wait_for(tailrace.task, PATIENCE_S) == 0


async def test_a_request_that_the_worker_has_seen_gets_a_head_that_nginx_will_not_retry(start):
    tailrace = await start(DRAIN_TIMEOUT="50ms")
    client, _ = await tailrace.begin()
    tailrace.request_stop()
    response = await client.read_response()

    assert response.status in (502, 504)
    error_message(response, response.status, "shutdown")
    assert await asyncio.wait_for(tailrace.task, PATIENCE_S) == 0


async def test_stalled_idle_and_half_spoken_clients_do_not_hold_up_the_stop(start):
    tailrace = await start(DRAIN_TIMEOUT="50ms")
    await tailrace.connect()
    await tailrace.send(b"POST /v1/oth")
    await tailrace.send(wire.post()[:-1])
    _, call, _ = await tailrace.begin_stream(receive_buffer=2**14)
    await call.flood()
    tailrace.request_stop()
    assert await asyncio.wait_for(tailrace.task, PATIENCE_S) == 0
