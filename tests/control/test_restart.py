"""POST /restart, and requests that are held across it."""

from tests.support import wire
from tests.support.refusals import refusal_message
from tests.worker.stalls import OK, STREAM, UNAVAILABLE, assert_finishes

COMMAND = {"WORKER_RESTART_COMMAND": "echo replaced"}
RAN = {"event": "worker_restart_command_output", "line": "replaced"}


async def test_a_restart_drains_first_and_can_wait_for_the_new_worker(start):
    tailrace = await start(**COMMAND)
    _, call, response = await tailrace.begin_stream(STREAM)
    operator = await tailrace.begin_post("/restart?wait")
    await tailrace.wait_status(draining=["restart"])
    await refusal_message(tailrace, await tailrace.fetch(STREAM), 503, "draining")
    assert not tailrace.log.find(**RAN)
    await assert_finishes(call, response)

    assert (await operator.read_response()).json() == {"status": "restarted"}
    assert (await tailrace.admin("/readyz")).status == 200
    await tailrace.wait_log(**RAN)
    assert await tailrace.metric("tailrace_worker_restarts_total", reason="operator") == 1


async def test_requests_that_arrive_during_a_restart_are_held_and_then_succeed(start, worker):
    tailrace = await start(HOLD_TIMEOUT=30, **COMMAND)
    _, call, response = await tailrace.begin_stream(STREAM)
    await tailrace.post("/restart")
    held = [await tailrace.send(wire.post())]
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    await assert_finishes(call, response)
    worker.probes["/health"] = UNAVAILABLE
    await tailrace.wait_log(2, event="worker_state", state="starting")
    held.append(await tailrace.send(wire.get()))
    await tailrace.wait_metric("tailrace_requests_queued", 2)
    assert len(worker.calls) == 1

    worker.script = worker.probes["/health"] = OK
    assert [(await client.read_response()).status for client in held] == [200, 200]


async def test_a_held_request_gets_a_503_when_the_worker_takes_too_long(start, worker):
    worker.probes["/health"] = UNAVAILABLE
    tailrace = await start(ready=False, HOLD_TIMEOUT="100ms")
    await refusal_message(tailrace, await tailrace.fetch(STREAM), 503, "not_ready")
    assert (await tailrace.request_line())["queue_s"] >= 0.09


async def test_a_signal_during_a_restart_refuses_the_held_and_tells_the_operator(start):
    tailrace = await start(HOLD_TIMEOUT=30, **COMMAND)
    _, call, response = await tailrace.begin_stream(STREAM)
    operator = await tailrace.begin_post("/restart?wait")
    await tailrace.wait_status(draining=["restart"])
    held = await tailrace.send(STREAM)
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    tailrace.request_stop()

    await refusal_message(tailrace, await held.read_response(), 503, "draining")
    assert (await operator.read_response()).status == 409
    await assert_finishes(call, response)
    await tailrace.task
    assert not tailrace.log.find(**RAN)


async def test_a_restart_leaves_an_operators_drain_in_place(start):
    tailrace = await start(**COMMAND)
    await tailrace.post("/drain")
    assert (await tailrace.post("/restart?wait")).status == 200
    assert (await tailrace.status())["draining"] == ["operator"]


async def test_a_restart_whose_command_fails_is_not_called_a_success(start):
    tailrace = await start(WORKER_RESTART_COMMAND="false")
    response = await tailrace.post("/restart?wait")
    assert response.status == 409
    assert "exited with status 1" in response.json()["error"]["message"]


async def test_an_attached_worker_cannot_be_restarted_without_a_command(tailrace):
    response = await tailrace.post("/restart")
    assert response.status == 409
    assert "TAILRACE_WORKER_RESTART_COMMAND" in response.json()["error"]["message"]
    assert (await tailrace.admin("/readyz")).status == 200
