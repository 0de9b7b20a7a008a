"""What happens while a prefill worker is still working."""

import asyncio

from tests.prefill.phases import BODY, PREFILLED, TEXT, via
from tests.support import wire
from tests.support.streams import request_body
from tests.support.waiting import within
from tests.worker.stalls import CANARY, asked, states, unavailable


async def begin_prefill(tailrace, prefiller, request_id="first"):
    prefiller.script = None
    client = await tailrace.send(via(prefiller, headers=[("X-Request-Id", request_id)]))
    return client, await prefiller.next_call()


async def test_the_slot_is_taken_before_the_prefill(split, prefiller):
    tailrace = await split(MAX_INFLIGHT=1)
    first, call = await begin_prefill(tailrace, prefiller)
    assert await tailrace.metric("tailrace_body_bytes") == len(BODY) + len(call.body)
    second = await tailrace.send(via(prefiller))
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    assert len(prefiller.connections) == 1
    prefiller.script = PREFILLED
    call.send(PREFILLED)
    assert [(await client.read_response()).body for client in (first, second)] == [TEXT, TEXT]


async def test_a_disconnect_closes_the_connection_of_its_phase(split, prefiller, worker):
    tailrace = await split(PREFILL_ON_FAILURE="local")
    worker.script = None
    for count, (leave, decoding) in enumerate([("fin", 0), ("reset", 0), ("fin", 1), ("reset", 1)], 1):
        client, call = await begin_prefill(tailrace, prefiller)
        if decoding:
            call.send(PREFILLED)
            call = await worker.next_call()
        getattr(client, leave)()
        assert await within(0.1, lambda call=call: call.closed)
        line = await tailrace.request_line(count, reason="client_closed")
        assert line["prefill"] == ("handed_off" if decoding else "unfinished")
    assert len(worker.calls) == 2


async def test_an_operator_can_cancel_a_prefill(split, prefiller, worker):
    tailrace = await split(PREFILL_ON_FAILURE="local")
    client, call = await begin_prefill(tailrace, prefiller)
    assert (await tailrace.admin("/status")).json()["requests"][0]["waiting_for"] == "prefill"
    operator = await tailrace.connect(tailrace.admin_address)
    assert (await operator.ask(wire.post("/requests/first/cancel"))).status == 200
    assert (await client.read_response()).status == 502
    await call.wait_closed()
    assert await tailrace.verdict() == (502, "cancelled", "operator")
    assert not worker.calls


async def test_a_drain_waits_for_a_prefill_until_it_is_hurried(split, prefiller):
    tailrace = await split(DRAIN_DELAY=0)
    first, call = await begin_prefill(tailrace, prefiller)
    second, stuck = await begin_prefill(tailrace, prefiller, "second")
    tailrace.request_stop()
    await tailrace.wait_log(event="draining")
    call.send(PREFILLED)
    assert (await first.read_response()).body == TEXT
    tailrace.request_stop()
    assert (await second.read_response()).status == 503
    await stuck.wait_closed()
    await tailrace.task


async def test_a_slow_prefill_counts_in_ttft_and_not_against_our_worker(split, prefiller, worker):
    tailrace = await split(WORKER_STALL_TIMEOUT="200ms", IDLE_TIMEOUT="200ms")
    worker.probes[CANARY] = unavailable("probe_timeout")
    canaries = len(asked(worker, CANARY))
    client, call = await begin_prefill(tailrace, prefiller)
    await asyncio.sleep(0.6)  # longer than both timeouts
    call.send(PREFILLED)
    assert (await client.read_response()).body == TEXT
    line = await tailrace.request_line(outcome="completed")
    assert line["ttft_s"] >= line["prefill_s"] > 0.55
    assert (len(asked(worker, CANARY)), states(tailrace)[-1]) == (canaries, "ready")


async def test_a_client_that_does_not_read_a_4xx_loses_its_slot(split, prefiller):
    tailrace = await split(CLIENT_STALL_TIMEOUT="100ms")
    prefiller.script = wire.response(b"x" * 2**20, status="400 Bad Request")
    await tailrace.send(via(prefiller), receive_buffer=4096)
    await tailrace.request_line(reason="client_stall")
    await tailrace.wait_idle()


async def test_no_prefill_starts_without_room_for_its_copy_of_the_body(split, prefiller):
    tailrace = await split(MAX_BODY="64KiB", BODY_BUDGET="96KiB")
    assert (await tailrace.fetch(via(prefiller, request_body(prompt="x" * 60_000)))).status == 503
    assert not prefiller.connections
    await tailrace.wait_idle()
