"""Orderings that the random faults hit only now and then. Each test brings one about every time."""

import asyncio

from proxy.console.reload import reload
from proxy.handover.all_requests import AllRequests
from proxy.runtime.address import parse_address
from proxy.worker.table import Worker
from tests.support import wire
from tests.worker.stalls import OK, STREAM, UNAVAILABLE, assert_finishes


async def test_request_held_in_an_old_relay_waits_for_the_worker_that_a_restart_brings(
    start, worker, monkeypatch
):
    async def end_all_late(requests, *arguments, end_all=AllRequests.end_all):
        # Each answer shows that the old relay has dealt with all that was sent to it before.
        for _ in range(5):
            await requests.refresh()
        await end_all(requests, *arguments)

    monkeypatch.setattr(AllRequests, "end_all", end_all_late)
    tailrace = await start(MAX_INFLIGHT=1, HOLD_TIMEOUT=30, WORKER_RESTART_COMMAND="true")
    _, call, response = await tailrace.begin_stream(STREAM)
    held = await tailrace.send(wire.post())
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    await reload(parse_address(tailrace.admin_address), None, None, {})
    await tailrace.post("/restart")
    # The old relay lists its requests for this only after it has heard of the drain.
    assert (await tailrace.status())["drain_phase"] == "closed"
    await assert_finishes(call, response)

    await tailrace.wait_log(2, event="worker_state", state="ready")
    (await worker.next_call()).send(OK)
    assert ((await held.read_response()).status, len(worker.calls)) == (200, 2)


async def test_worker_that_is_to_be_restarted_as_it_becomes_ready_gets_no_held_request(
    start, worker, monkeypatch
):
    async def until_ready_then_restart(starting, until_ready=Worker.until_ready):
        failure, loop = await until_ready(starting), asyncio.get_running_loop()
        if starting.id == 1:
            # By then the start has won its race, and the supervisor has not yet heard.
            loop.call_soon(loop.call_soon, tailrace.service.wiring.supervisor.restart)
        return failure

    monkeypatch.setattr(Worker, "until_ready", until_ready_then_restart)
    worker.probes["/health"], worker.script = UNAVAILABLE, OK
    tailrace = await start(ready=False, HOLD_TIMEOUT=30)
    held = await tailrace.send(wire.post())
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    worker.probes["/health"] = OK

    assert (await held.read_response()).status == 200
    assert (await tailrace.wait_log(event="worker_state", state="stopping"))["previous"] == "starting"
