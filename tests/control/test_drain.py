"""Draining for a signal or an operator. tests/relay/test_shutdown.py has the bytes that clients see."""

import asyncio
import signal

import pytest

from tests.support import wire
from tests.support.client import Client, fetch
from tests.support.process import TailraceProcess
from tests.support.refusals import refusal_message
from tests.support.streams import only_event
from tests.support.waiting import PATIENCE_S
from tests.worker.stalls import OK, STREAM, assert_finishes


async def test_during_the_delay_readiness_is_off_but_requests_are_served(start):
    tailrace = await start(DRAIN_DELAY=60)
    tailrace.request_stop()
    ready = await tailrace.admin("/readyz")
    assert (ready.status, ready.json()["status"]) == (503, "draining")
    assert (await tailrace.admin("/workerz")).status == 200
    _, response = await tailrace.relay(wire.post(), OK)
    assert (response.status, response.header("Connection")) == (200, "close")
    for route in ("/resume", "/restart"):
        assert (await tailrace.post(route)).status == 409
    assert not tailrace.task.done()


async def test_after_the_delay_the_queue_is_refused_then_streams_finish_then_the_worker_is_let_go(start):
    tailrace = await start(DRAIN_DELAY="100ms", MAX_INFLIGHT=1)
    _, call, response = await tailrace.begin_stream(STREAM)
    queued = await tailrace.send(STREAM)
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    tailrace.request_stop()
    await refusal_message(tailrace, await queued.read_response(), 503, "draining")
    await assert_finishes(call, response)
    await tailrace.wait_log(event="worker_state", state="stopped")

    steps = [line.get("outcome") or line.get("state") or line["event"] for line in tailrace.log.lines]
    assert steps[steps.index("draining") :] == [
        "draining",
        "rejected",
        "completed",
        "drained",
        "stopping",
        "stopped",
    ]
    assert await asyncio.wait_for(tailrace.task, PATIENCE_S) == 0


async def test_a_second_signal_skips_both_waits(worker):
    with TailraceProcess(WORKER_URL=worker.url, DRAIN_DELAY=60, DRAIN_TIMEOUT=60) as process:
        await asyncio.to_thread(process.wait_ready)
        client = await Client.connect(process.address)
        try:
            await client.send(STREAM)
            (await worker.next_call()).send(wire.STREAM_HEAD)
            response = await client.read_head()
            process.send_signal(signal.SIGTERM)
            await asyncio.to_thread(process.wait_log, event="draining")
            assert (await fetch(process.admin_address, wire.get("/readyz"))).status == 503
            assert not client.has_input()
            process.send_signal(signal.SIGINT)
            await response.read_to_end()
        finally:
            client.close()
        assert (response.ending, only_event(response.body)[1]["error"]["code"]) == ("closed", "shutdown")
        assert await asyncio.to_thread(process.wait) == 0


@pytest.mark.parametrize("query", ["?wait", "?wait=true"])
async def test_drain_can_wait_for_the_last_stream_and_resume_undoes_it(tailrace, query):
    _, call, response = await tailrace.begin_stream(STREAM)
    operator = await tailrace.begin_post(f"/drain{query}")
    await tailrace.wait_status(draining=["operator"], ready=False)
    await refusal_message(tailrace, await tailrace.fetch(STREAM), 503, "draining")
    assert not operator.has_input()
    await assert_finishes(call, response)
    assert (await operator.read_response()).json() == {"status": "drained"}

    assert (await tailrace.post("/resume")).status == 200
    assert (await tailrace.admin("/readyz")).status == 200
    assert (await tailrace.relay(wire.post(), OK))[1].status == 200


async def test_an_operators_drain_cuts_what_outlasts_it_and_does_not_exit(start):
    tailrace = await start(DRAIN_TIMEOUT="50ms")
    _, _, response = await tailrace.begin_stream(STREAM)
    assert (await tailrace.post("/drain?wait")).status == 200
    await response.read_to_end()
    assert (response.ending, only_event(response.body)[1]["error"]["code"]) == ("closed", "shutdown")
    assert (await tailrace.status())["worker"]["state"] == "ready"


async def test_a_resume_tells_whoever_waits_that_the_drain_is_off(tailrace):
    _, call, response = await tailrace.begin_stream(STREAM)
    assert (await tailrace.post("/drain?wait=0")).json() == {"status": "draining"}
    await tailrace.post("/resume")
    operator = await tailrace.begin_post("/drain?wait")
    await tailrace.wait_status(draining=["operator"])
    await tailrace.post("/resume")
    assert (await operator.read_response()).status == 409
    await assert_finishes(call, response)


async def test_a_signal_after_an_operators_drain_exits(start):
    tailrace = await start()
    await tailrace.post("/drain?wait")
    tailrace.request_stop()
    assert await asyncio.wait_for(tailrace.task, PATIENCE_S) == 0
