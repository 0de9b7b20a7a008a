"""While relays overlap there is one queue, with the newest limits and CLIENTS."""

import random
from collections import Counter

import pytest

from proxy.keeper.program import MAX_OLD_RELAYS
from tests.callers.test_sharing import OK, by
from tests.gate.test_admission import enqueue
from tests.support import wire
from tests.support.process import attached, until_gone


async def test_a_reload_caps_a_flood_that_is_already_waiting(worker):
    async with attached(
        worker, CLIENT_HEADER="X-Caller", MAX_INFLIGHT=3, MAX_QUEUE=5, CLIENTS="gone"
    ) as tailrace:
        running = [(await tailrace.begin(by("evals")))[1] for _ in range(3)]
        for _ in range(3):
            await enqueue(tailrace, by("evals", [("X-Relay", "old")]))
        await tailrace.reload("CLIENTS=chat:priority=0 evals:priority=10,max_inflight=2")
        await enqueue(tailrace, by("chat"))
        await enqueue(tailrace, by("evals"))

        running.pop().send(OK)
        chat = await worker.next_call()
        assert chat.header("X-Caller") == "chat"
        chat.send(OK)
        # The free slot is not for the capped caller, in either relay.
        _, chat = await tailrace.begin(by("chat"))
        assert chat.header("X-Caller") == "chat"
        assert await tailrace.metric("tailrace_client_requests_inflight", client="evals") == 2
        assert await tailrace.metric("tailrace_client_requests_queued", client="evals") == 4

        running.pop().send(OK)
        assert (await worker.next_call()).header("X-Relay") == "old"
        assert await tailrace.metric("tailrace_client_requests_total", client="evals") == 2
        assert {sample.labels["client"] for sample in await tailrace.samples("tailrace_client_requests")} == {
            "chat",
            "evals",
            "other",
        }


async def test_a_flood_that_waits_in_the_old_relay_does_not_lock_chat_out(worker):
    settings = {"CLIENT_HEADER": "X-Caller", "CLIENTS": "chat evals:priority=10"}
    async with attached(worker, MAX_INFLIGHT=1, MAX_QUEUE=3, **settings) as tailrace:
        await tailrace.begin(by("evals"))
        flood = [await enqueue(tailrace, by("evals")) for _ in range(3)]
        await tailrace.reload()
        assert (await tailrace.fetch(by("evals"))).status == 503
        for _ in range(2):
            await tailrace.send(by("chat"))
            assert (await flood.pop().read_response()).json()["error"]["code"] == "overloaded"
        assert await tailrace.metric("tailrace_client_requests_queued", client="chat") == 2
        assert await tailrace.metric("tailrace_requests_queued") == 3


async def test_a_caller_gets_its_share_beside_an_equal_one_that_waits_in_the_old_relay(worker):
    async with attached(worker, CLIENT_HEADER="X-Caller", CLIENTS="chat evals", MAX_INFLIGHT=2) as tailrace:
        running = [(await tailrace.begin(by("evals")))[1] for _ in range(2)]
        for _ in range(54):
            await tailrace.send(by("evals"))
        await tailrace.wait_metric("tailrace_requests_queued", 54)
        await tailrace.reload()
        await enqueue(tailrace, by("chat"))
        running.pop().send(OK)
        assert (await worker.next_call()).header("X-Caller") == "chat"


async def test_no_caller_is_charged_for_anothers_requests_in_the_old_relay(worker):
    async with attached(
        worker, CLIENT_HEADER="X-Caller", CLIENTS="*:max_inflight=1", MAX_QUEUE=0
    ) as tailrace:
        chance = random.Random(0)
        names = [chance.randbytes(6).hex() for _ in range(400)]
        for name in names[:200]:
            await tailrace.begin(by(name))
        await tailrace.reload()
        worker.script = OK
        assert Counter([(await tailrace.fetch(by(name))).status for name in names[200:]]) == {200: 200}
        assert (await tailrace.fetch(by(names[0]))).status == 503


async def serve_in_turn(worker, call, callers):
    """With one slot, each goes in only when the one before it is done."""
    for caller in callers:
        calls = len(worker.calls)
        call.send(OK)
        call = await worker.next_call()
        assert (call.header("X-Caller"), len(worker.calls)) == (caller, calls + 1)
    return call


@pytest.mark.timeout(300)
async def test_waiters_of_eight_old_relays_keep_their_order_when_the_leader_is_killed(worker):
    async with attached(worker, MAX_INFLIGHT=1, QUEUE_TIMEOUT=300) as tailrace:
        _, call = await tailrace.begin(by("running"))
        callers = [str(number) for number in range(MAX_OLD_RELAYS)]
        for caller in callers:
            await enqueue(tailrace, by(caller))
            await tailrace.reload()
        call = await serve_in_turn(worker, call, callers[:2])
        (await tailrace.leader()).kill()
        await tailrace.wait_log(event="relay_restarted")
        await enqueue(tailrace, by("last"))
        assert (await tailrace.metric("tailrace_requests_inflight"), len(worker.calls)) == (1, 3)
        await serve_in_turn(worker, call, [*callers[2:], "last"])


async def test_a_waiter_keeps_its_place_and_its_timeout_when_a_reload_takes_both_away(worker):
    async with attached(worker, MAX_INFLIGHT=1) as tailrace:
        _, call = await tailrace.begin(by("running"))
        for caller in "ab":
            await enqueue(tailrace, by(caller))
        await tailrace.reload("MAX_QUEUE=1", "QUEUE_TIMEOUT=100ms")
        assert (await tailrace.fetch(by("new"))).json()["error"]["code"] == "overloaded"
        await tailrace.reload("MAX_QUEUE=3")
        assert (await tailrace.fetch(by("new"))).json()["error"]["code"] == "queue_timeout"
        await serve_in_turn(worker, call, "ab")


async def test_a_request_that_reaches_an_old_relay_meets_the_new_limits(worker):
    async with attached(worker, MAX_INFLIGHT=5) as tailrace:
        uploads = [await tailrace.send(by("late")[:-1]) for _ in range(3)]
        await tailrace.wait_metric("tailrace_body_bytes", 3)
        await tailrace.reload("MAX_INFLIGHT=1", "MAX_QUEUE=1")
        await uploads[0].send(b"}")
        await worker.next_call()
        await uploads[1].send(b"}")
        await tailrace.wait_metric("tailrace_requests_queued", 1)
        await uploads[2].send(b"}")
        assert (await uploads[2].read_response()).json()["error"]["code"] == "overloaded"
        tailrace.close_clients()
        await tailrace.wait_idle()


async def test_a_killed_old_relay_frees_its_slot_and_its_places(worker):
    async with attached(worker, MAX_INFLIGHT=1) as tailrace:
        await tailrace.begin(by("running"))
        await enqueue(tailrace, by("waiting"))
        old = await tailrace.reload()
        await enqueue(tailrace, by("new"))
        old.kill()
        await until_gone(old)
        assert (await worker.next_call()).header("X-Caller") == "new"
        assert await tailrace.metric("tailrace_requests_queued") == 0


async def test_a_frozen_old_relay_is_passed_over_and_then_gets_its_place_back(worker):
    settings = {"CLIENT_HEADER": "X-Caller", "CLIENTS": "frozen:max_inflight=1", "MAX_INFLIGHT": 2}
    async with attached(worker, **settings) as tailrace:
        await tailrace.begin(by("frozen"))
        await enqueue(tailrace, by("frozen"))
        old = await tailrace.reload()
        _, call = await tailrace.begin(by("running"))
        await tailrace.reload("CLIENTS=")
        for caller in "ab":
            await enqueue(tailrace, by(caller))
        old.suspend()
        await tailrace.wait_metric("tailrace_requests_queued", 2)
        call = await serve_in_turn(worker, call, "a")
        old.resume()
        await tailrace.wait_metric("tailrace_requests_queued", 2)
        await serve_in_turn(worker, call, ["frozen", "b"])


async def test_a_slot_that_a_failure_frees_in_an_old_relay_waits_for_a_probe_that_passes(worker):
    async with attached(worker, MAX_INFLIGHT=1) as tailrace:
        _, call = await tailrace.begin(by("running"))
        await tailrace.reload()
        await enqueue(tailrace, by("waiting"))
        worker.probes["/health"] = wire.response(status="503 Service Unavailable")
        call.send(wire.response(status="500 Internal Server Error"))
        await tailrace.wait_log(event="worker_state", state="suspect")
        assert len(worker.calls) == 1
        worker.probes["/health"] = OK
        assert (await worker.next_call()).header("X-Caller") == "waiting"
