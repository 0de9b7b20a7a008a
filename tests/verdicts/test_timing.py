"""Times in the log line, and the rules that read them. Each sleep here is a time to be measured."""

import asyncio

import pytest

from tests.support import wire
from tests.support.streams import DONE
from tests.verdicts.answers import FINISH, ROLE, SMALL_BUFFER, TEXT, ask, deliver, flood_with_text, text_event


async def timed_delivery(call, response, events):
    """The earliest and the latest time at which tailrace can have read these events."""
    now = asyncio.get_running_loop().time
    earliest = now()
    await deliver(call, response, events)
    return earliest, now()


async def test_the_first_token_and_the_longest_gap_are_timed_when_they_arrive(tailrace):
    asked_at = asyncio.get_running_loop().time()
    _, call, response = await tailrace.begin_stream(ask())
    await deliver(call, response, [ROLE, b": a comment\n\n"])
    await asyncio.sleep(0.05)
    first = await timed_delivery(call, response, TEXT[:1])
    await asyncio.sleep(0.05)
    second = await timed_delivery(call, response, TEXT[1:2])
    await asyncio.sleep(0.1)
    call.send(wire.chunked([FINISH, DONE]))

    line = await tailrace.request_line()
    # The loop's clock counts whole milliseconds.
    tick = 0.003
    assert line["ttft_s"] >= 0.05 - tick
    assert line["ttft_s"] <= first[1] - asked_at + tick
    assert second[0] - first[1] - tick <= line["max_gap_s"] <= second[1] - first[0] + tick


async def test_the_silence_before_a_cut_is_a_gap(start):
    tailrace = await start(IDLE_TIMEOUT="200ms")
    _, call, response = await tailrace.begin_stream(ask())
    await deliver(call, response, [ROLE, *TEXT])

    line = await tailrace.request_line()
    assert line["reason"] == "worker_silent"
    assert 0.19 < line["max_gap_s"] <= line["duration_s"]


async def test_a_client_stall_is_not_a_gap_of_the_worker(tailrace):
    _, call, response = await tailrace.begin_stream(ask(), **SMALL_BUFFER)
    await deliver(call, response, [ROLE])
    sent = await flood_with_text(call)
    await asyncio.sleep(0.3)
    call.send(wire.chunked([FINISH, DONE]))
    await response.read_to_end()

    line = await tailrace.request_line()
    assert response.body == ROLE + sent + FINISH + DONE
    assert line["client_stall_s"] > 0.29
    assert line["max_gap_s"] < line["duration_s"] - 0.29
    assert await tailrace.metric("tailrace_inter_event_seconds_sum") < line["duration_s"] - 0.29
    stall_s = await tailrace.metric("tailrace_client_stall_seconds_sum")
    assert stall_s == pytest.approx(line["client_stall_s"], abs=0.002)


async def test_a_burst_after_a_long_wait_is_found_but_not_its_look_alikes(tailrace):
    async def begin(name, **options):
        request = ask().replace(b"\r\n", b"\r\nX-Request-Id: %b\r\n" % name, 1)
        _, call, response = await tailrace.begin_stream(request, **options)
        await deliver(call, response, [ROLE])
        return call, response

    async def findings(name, call, response, events):
        call.send(wire.chunked([*events, FINISH, DONE]))
        await response.read_to_end()
        return (await tailrace.request_line(request_id=name))["findings"]

    burst = [text_event("word")] * 200
    paused = await begin(b"paused", **SMALL_BUFFER)
    await paused[0].flood(frame=lambda _: wire.chunk(b": %b\n\n" % (b"x" * 8000)))
    buffered, short, steady = [await begin(name) for name in (b"buffered", b"short", b"steady")]
    await deliver(*steady, burst[:1])
    await asyncio.sleep(1.05)

    assert await findings("buffered", *buffered, burst) == ["burst_delivery"]
    assert await findings("short", *short, burst[:19]) == []
    assert await findings("steady", *steady, burst) == []
    assert await findings("paused", *paused, burst) == []
