"""A reload changes CLIENTS, and caps and priorities hold while two relays overlap."""

from tests.callers.test_sharing import OK, by
from tests.gate.test_admission import enqueue
from tests.keeper.rig import attached


async def test_a_reload_caps_a_flood_that_is_already_waiting(worker):
    async with attached(
        worker, CLIENT_HEADER="X-Caller", MAX_INFLIGHT=3, MAX_QUEUE=3, CLIENTS="gone"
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
        for _ in range(3):
            await enqueue(tailrace, by("evals"))
        await tailrace.reload()
        await enqueue(tailrace, by("evals"))
        assert (await tailrace.fetch(by("evals"))).status == 503
        for _ in range(2):
            await enqueue(tailrace, by("chat"))
