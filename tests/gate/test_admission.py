"""Slots, and the bounded first-come queue in front of them."""

import asyncio

import pytest

from tests.support import wire
from tests.support.refusals import refusal_message

OK = wire.response()


async def enqueue(tailrace, request):
    queued = await tailrace.metric("tailrace_requests_queued")
    client = await tailrace.send(request)
    await tailrace.wait_metric("tailrace_requests_queued", queued + 1)
    return client


async def test_waiting_requests_go_in_one_for_one_in_the_order_they_came(start, worker):
    tailrace = await start(MAX_INFLIGHT=2)
    await tailrace.begin_stream()
    _, call = await tailrace.begin()
    for number in range(4):
        await enqueue(tailrace, wire.post(f"/v1/{number}"))
    assert await tailrace.metric("tailrace_requests_inflight") == 2

    for number in range(6):
        assert len(worker.calls) == 2 + number
        call.send(OK)
        # A newcomer at the moment that a slot is freed must not overtake those who wait.
        await tailrace.send(wire.post(f"/v1/{number + 4}"))
        call = await worker.next_call()
        assert call.target == f"/v1/{number}"
        await tailrace.wait_metric("tailrace_requests_queued", 4)


@pytest.mark.parametrize("places", [0, 2])
async def test_a_full_queue_refuses_at_once(start, worker, places):
    tailrace = await start(MAX_INFLIGHT=1, MAX_QUEUE=places)
    await tailrace.begin()
    for _ in range(places):
        await enqueue(tailrace, wire.post())

    response = await tailrace.fetch(wire.post("/v1/extra"))
    assert "TAILRACE_MAX_" in await refusal_message(tailrace, response, 503, "overloaded")
    assert not worker.saw(b"/v1/extra")


async def test_a_request_that_waits_too_long_gets_a_503_and_frees_its_place(start, worker):
    tailrace = await start(MAX_INFLIGHT=1, MAX_QUEUE=1, QUEUE_TIMEOUT="100ms")
    _, call = await tailrace.begin()
    for _ in range(2):
        await refusal_message(tailrace, await tailrace.fetch(wire.post("/v1/late")), 503, "queue_timeout")
    call.send(OK)
    await tailrace.wait_idle()

    assert (await tailrace.request_line(path="/v1/late"))["queue_s"] >= 0.09
    assert not worker.saw(b"/v1/late")


async def test_time_in_the_queue_is_logged_and_is_not_a_slow_body(start, worker):
    tailrace = await start(MAX_INFLIGHT=1, BODY_TIMEOUT="100ms")
    _, call = await tailrace.begin()
    client = await enqueue(tailrace, wire.post("/v1/waiter"))
    await asyncio.sleep(0.2)  # longer than BODY_TIMEOUT
    worker.script = OK
    call.send(OK)

    assert (await client.read_response()).status == 200
    line = await tailrace.request_line(path="/v1/waiter")
    assert 0.19 <= line["queue_s"] <= line["duration_s"]


async def test_plain_gets_and_probes_pass_a_full_gate_but_a_streaming_get_does_not(start, worker):
    tailrace = await start(MAX_INFLIGHT=1, MAX_QUEUE=0)
    await tailrace.begin()
    worker.script = OK
    for path in ("/v1/models", "/version", "/metrics", "/health", "/v1/responses/r?stream=false"):
        assert (await tailrace.fetch(wire.get(path))).status == 200, path
    for path in ("/v1/completions?stream=true", "/v1/responses/r?after=1&stream=True", "/v1/other?stream=1"):
        await refusal_message(tailrace, await tailrace.fetch(wire.get(path)), 503, "overloaded")


async def test_an_unfinished_upload_holds_no_slot(start):
    tailrace = await start(MAX_INFLIGHT=1, MAX_QUEUE=0)
    await tailrace.send(wire.post(body=b"[1]")[:-1])
    await tailrace.wait_metric("tailrace_body_bytes", 2)
    assert (await tailrace.relay(wire.post(), OK))[1].status == 200


async def test_a_burst_never_puts_more_than_the_limit_on_the_worker(start, worker):
    tailrace = await start(MAX_INFLIGHT=3)
    working, most = set(), 0

    async def script(call):
        nonlocal most
        working.add(call)
        most = max(most, len(working))
        await asyncio.sleep(0.005)  # work, during which one request too many could arrive
        working.remove(call)
        call.send(OK)

    worker.script = script
    responses = await asyncio.gather(*(tailrace.fetch(wire.post()) for _ in range(60)))
    assert ({response.status for response in responses}, most) == ({200}, 3)


async def test_nothing_goes_in_before_the_worker_is_ready(start, worker):
    worker.probes["/health"] = wire.response(status="503 Loading")
    tailrace = await start(ready=False)

    await refusal_message(tailrace, await tailrace.fetch(wire.post()), 503, "not_ready")
    assert (await tailrace.fetch(wire.get("/health"))).status == 503
    assert (await tailrace.admin("/readyz")).status == 503
    assert (await tailrace.admin("/livez")).status == 200
    assert not worker.calls
