"""A slow client costs a bounded amount, and only a stalled one is cut."""

import asyncio
import tracemalloc

import pytest

from tests.support import wire
from tests.support.fake_worker import flood_event
from tests.support.waiting import within

SMALL = {"receive_buffer": 2**14}
STALLED = (200, "timed_out", "client_stall")


@pytest.mark.parametrize("worker", ["unix", "tcp"], indirect=True)
@pytest.mark.parametrize("version", ["1.1", "1.0"])
async def test_a_client_that_stops_reading_pauses_the_worker_and_loses_nothing(tailrace, version):
    _, call, response = await tailrace.begin_stream(wire.post(version=version), **SMALL)
    sent = await call.flood()
    assert not call.closed
    await response.read_body(len(sent))
    sent += await call.flood()
    call.send(wire.LAST_CHUNK)
    await response.read_to_end()

    assert (response.ending, len(response.body)) == ("complete", len(sent))
    assert response.body == sent
    line = await tailrace.request_line(outcome="completed")
    assert 0.05 < line["client_stall_s"] <= line["duration_s"]


async def test_a_stalled_client_holds_under_256_kib_of_our_memory(tailrace):
    # Built beforehand and shared, so that all that is traced is tailrace's.
    backlog = b"".join(wire.chunk(flood_event(number)) for number in range(400))
    calls = [(await tailrace.begin_stream(**SMALL))[1] for _ in range(8)]
    tracemalloc.start()
    try:
        for call in calls:
            call.send(backlog)
        await asyncio.gather(*(call.flood() for call in calls))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < held / len(calls) < 256 * 1024


async def test_a_stalled_client_does_not_pin_megabytes_in_the_kernel(tailrace):
    _, call, _ = await tailrace.begin_stream(**SMALL)
    assert len(await call.flood()) < 2**20


async def test_a_stalled_client_delays_nobody_else_and_keeps_its_own_bytes(tailrace):
    _, stalled_call, stalled = await tailrace.begin_stream(**SMALL)
    sent = await stalled_call.flood()
    _, call, response = await tailrace.begin_stream()
    event = b"data: " + b"y" * 60_000 + b"\n\n"
    for count in range(1, 6):
        call.send(wire.chunk(event))
        assert await response.read_body(count * len(event)) == count * event

    assert await stalled.read_body(len(sent)) == sent


@pytest.mark.parametrize("version", ["1.1", "1.0"])
async def test_a_stalled_client_is_cut_after_the_stall_timeout(start, version):
    tailrace = await start(CLIENT_STALL_TIMEOUT="200ms")
    _, call, response = await tailrace.begin_stream(wire.post(version=version), **SMALL)
    await call.flood()
    await call.wait_closed()

    assert await tailrace.verdict() == STALLED
    assert (await tailrace.request_line())["client_stall_s"] >= 0.19
    await tailrace.wait_idle()
    assert (await response.read_to_end()).ending in ("closed", "reset")


@pytest.mark.parametrize("size", [100_000, 130_000, 160_000])
async def test_a_client_that_stalls_on_the_tail_of_an_answer_is_cut_or_given_all_of_it(start, size):
    """The worker is done, so nothing is left to pause; the verdict must still match what the client gets."""
    tailrace = await start(CLIENT_STALL_TIMEOUT="100ms")
    client, call = await tailrace.begin(wire.post(version="1.0"), receive_buffer=2**12)
    call.send(wire.response_head([wire.CHUNKED]), wire.chunked([b"x" * size]))
    verdict = await tailrace.verdict()
    response = await client.read_response()

    whole = len(response.body) == size
    assert (verdict, response.ending) == (
        ((200, "completed", None), "complete") if whole else (STALLED, "reset")
    )


@pytest.mark.parametrize("listen", ["tcp", "unix"])
async def test_a_slow_client_that_keeps_reading_is_not_cut(start, socket_dir, listen):
    address = f"unix:{socket_dir}/in.sock" if listen == "unix" else "127.0.0.1:0"
    tailrace = await start(CLIENT_STALL_TIMEOUT="300ms", LISTEN=address)
    events = [flood_event(number) for number in range(150)]
    _, call, response = await tailrace.begin_stream(**SMALL)
    call.send(wire.chunked(events))
    while not response.ending:
        await response.read_body(len(response.body) + 2**14, read_size=2**14)
        await asyncio.sleep(0.01)  # the client's pace

    assert response.ending == "complete"
    assert response.body == b"".join(events)
    assert (await tailrace.request_line(outcome="completed"))["duration_s"] > 0.3


async def test_a_silent_worker_is_not_a_stalled_client(start):
    tailrace = await start(CLIENT_STALL_TIMEOUT="200ms", BODY_TIMEOUT="200ms", QUEUE_TIMEOUT="200ms")
    _, call, response = await tailrace.begin_stream(**SMALL)
    sent = await call.flood()
    await response.read_body(len(sent))
    assert not await within(0.35, lambda: call.closed)
    call.send(wire.LAST_CHUNK)
    assert (await response.read_to_end()).ending == "complete"


async def test_a_client_too_slow_to_take_one_whole_read_in_the_timeout_is_not_cut(start):
    tailrace = await start(CLIENT_STALL_TIMEOUT="200ms")
    body = b"x" * 300_000
    _, call, response = await tailrace.begin_stream(receive_buffer=2**11)
    call.send(wire.chunked([body]))
    for _ in range(50):
        await response.read_body(len(response.body) + 1, read_size=2**10)
        await asyncio.sleep(0.01)  # the client's pace
    assert not tailrace.log.find(event="request")

    await response.read_to_end()
    assert (response.ending, len(response.body)) == ("complete", len(body))
