"""MAX_BODY, BODY_BUDGET and BODY_TIMEOUT."""

import asyncio
import functools

import pytest

from tests.support import wire
from tests.support.refusals import refusal_message
from tests.support.waiting import until, within

MIB = 2**20
CHUNKED_POST = wire.request_head("POST", "/v1/other", [wire.JSON, wire.CHUNKED])


def announce(size, *headers, path="/v1/other"):
    return wire.request_head("POST", path, [wire.JSON, ("Content-Length", size), *headers])


def with_length(size):
    return wire.post(body=b" " * size)


def in_chunks(size):
    return CHUNKED_POST + wire.chunked([b" " * (size - 1), b" "])


@pytest.mark.parametrize("upload", [with_length, in_chunks])
async def test_max_body_is_exact(start, worker, upload):
    tailrace = await start(MAX_BODY="1KiB")
    message = await refusal_message(tailrace, await tailrace.fetch(upload(1025)), 413, "body_too_large")
    assert "TAILRACE_MAX_BODY" in message
    assert not worker.calls

    call, _ = await tailrace.relay(upload(1024), wire.response())
    assert len(call.body) == 1024


@pytest.mark.parametrize(
    "beginning", [announce(10**15), CHUNKED_POST + wire.chunk(b" " * 2000)], ids=["length", "chunks"]
)
async def test_a_body_that_is_too_large_is_refused_without_waiting_for_its_end(start, beginning):
    tailrace = await start(MAX_BODY="1KiB")
    await refusal_message(tailrace, await tailrace.fetch(beginning), 413, "body_too_large")


@pytest.mark.parametrize("upload", [with_length, in_chunks])
async def test_a_client_that_reads_only_after_sending_everything_still_gets_its_413(start, upload):
    tailrace = await start(MAX_BODY="1KiB")
    await refusal_message(tailrace, await tailrace.fetch(upload(12 * MIB)), 413, "body_too_large")


async def test_a_request_that_will_be_refused_is_not_told_to_continue(start):
    tailrace = await start(MAX_BODY="1KiB")
    expect = ("Expect", "100-continue")
    untyped = wire.request_head("POST", "/v1/completions", [("Content-Length", 2), expect])
    for request, status in (
        (announce(2000, expect), 413),
        (announce(2, expect, path="/x"), 404),
        (untyped, 415),
    ):
        response = await tailrace.fetch(request)
        assert (response.interim, response.status) == ([], status)


async def test_the_budget_is_charged_as_bytes_arrive_not_as_they_are_announced(start):
    tailrace = await start(MAX_BODY="1MiB", BODY_BUDGET="2MiB")
    for _ in range(8):
        await tailrace.send(announce(MIB) + b" " * 10)
    await tailrace.wait_metric("tailrace_body_bytes", 80)
    assert (await tailrace.relay(with_length(MIB), wire.response()))[1].status == 200


async def test_past_the_budget_large_bodies_get_a_503_while_small_ones_still_pass(start, worker):
    tailrace = await start(MAX_BODY="1MiB", BODY_BUDGET="4MiB")
    worker.script = wire.response()
    holders, held, refused = [], 0, []

    async def settled(client, total):
        return client.has_input() or await tailrace.metric("tailrace_body_bytes") == total

    # Ever smaller uploads that never finish, until large bodies have taken all that they may.
    for size in (MIB, MIB, MIB, MIB, MIB, MIB // 2, MIB // 2):
        client = await tailrace.send(with_length(size)[:-1])
        await until(functools.partial(settled, client, held + size - 1), "an upload to be held or refused")
        if client.has_input():
            refused.append(await client.read_response())
        else:
            holders.append(client)
            held += size - 1

    assert 2 * MIB <= held <= 4 * MIB
    assert refused
    for response in refused:
        assert "TAILRACE_BODY_BUDGET" in await refusal_message(tailrace, response, 503, "overloaded")
    assert not worker.calls
    assert (await tailrace.fetch(with_length(2000))).status == 200

    for client in holders:
        client.close()
    await tailrace.wait_idle()
    assert (await tailrace.fetch(with_length(MIB))).status == 200


async def test_a_body_is_charged_while_queued_and_let_go_once_it_is_sent(start):
    tailrace = await start(MAX_INFLIGHT=1)
    await tailrace.begin_stream(with_length(MIB))
    await tailrace.wait_metric("tailrace_body_bytes", 0)
    await tailrace.send(with_length(5000))
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    assert await tailrace.metric("tailrace_body_bytes") == 5000


@pytest.mark.parametrize(
    "beginning",
    [announce(10), announce(10) + b"12345", CHUNKED_POST + b"5\r\n12"],
    ids=["none", "half", "chunks"],
)
async def test_a_silent_body_gets_a_408(start, worker, beginning):
    tailrace = await start(BODY_TIMEOUT="100ms")
    response = await tailrace.fetch(beginning)
    assert "TAILRACE_BODY_TIMEOUT" in await refusal_message(tailrace, response, 408, "body_timeout")
    assert not worker.calls


@pytest.mark.parametrize(
    "beginning", [announce(10_000), b"POST /v1/other HTTP/1.1\r\nX-Slow: "], ids=["body", "head"]
)
async def test_a_trickle_does_not_keep_a_request_alive(start, beginning):
    tailrace = await start(BODY_TIMEOUT="100ms")
    client = await tailrace.send(beginning)
    for _ in range(100):
        if await within(0.02, client.has_input):
            break
        await client.send(b"x")
    assert client.has_input()
    await refusal_message(tailrace, await client.read_response(), 408, "body_timeout")


async def test_a_steady_upload_may_take_longer_than_the_timeout(start, worker):
    tailrace = await start(BODY_TIMEOUT="200ms")
    worker.script = wire.response()
    client = await tailrace.send(announce(20 * 2**16))
    for _ in range(20):
        await asyncio.sleep(0.02)  # the upload's pace
        await client.send(b" " * 2**16)
    assert (await client.read_response()).status == 200


async def test_half_a_head_times_out_on_a_reused_connection_too(start, worker):
    tailrace = await start(BODY_TIMEOUT="100ms")
    worker.script = wire.response()
    client = await tailrace.connect()
    await client.ask(wire.get())
    await refusal_message(tailrace, await client.ask(b"GET /v1/oth"), 408, "body_timeout")


async def test_a_connection_that_never_speaks_is_closed(start):
    tailrace = await start(BODY_TIMEOUT="100ms")
    client = await tailrace.connect()
    while not await client.is_closed_by_peer():
        pass
    assert not client.received or client.received.startswith(b"HTTP/1.1 408")


async def test_half_a_head_that_came_behind_another_request_times_out(start, worker):
    tailrace = await start(BODY_TIMEOUT="100ms")
    worker.script = wire.response()
    client = await tailrace.connect()
    await client.ask(wire.get() + b"GET /v1/oth")
    assert await within(1, client.has_input)


async def test_an_idle_keep_alive_connection_gets_no_408_that_it_could_take_for_an_answer(start, worker):
    tailrace = await start(BODY_TIMEOUT="50ms")
    worker.script = wire.response()
    client = await tailrace.connect()
    await client.ask(wire.post())
    # RFC 9112 section 2.2: some clients send a blank line after a body.
    await client.send(b"\r\n")
    if await within(0.15, client.has_input):
        assert await client.is_closed_by_peer()
    assert len(tailrace.log.find(event="request")) == 1


async def test_a_connection_that_is_kept_after_a_refusal_serves_the_next_request(tailrace, worker):
    worker.script = wire.response()
    for size in (2, 150_000):
        client = await tailrace.connect()
        response = await client.ask(wire.post("/tokenize", b" " * size))
        if response.header("Connection") == "close":
            assert await client.is_closed_by_peer()
        else:
            assert (await client.ask(wire.post())).status == 200
