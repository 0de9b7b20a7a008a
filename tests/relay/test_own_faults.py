"""A bug of tailrace's own is named as such, and costs no more than it must."""

import asyncio
import os
import time
from pathlib import Path

import pytest

from proxy.gate.routes import Screen
from proxy.handover.all_requests import AllRequests
from proxy.http.sink import HttpSink
from proxy.observe.observer import Observer
from proxy.relay.body import WorkerRequest
from proxy.relay.feed import Feed
from proxy.relay.framing import ResponseReader
from proxy.report.metrics import Metrics
from proxy.runtime.ticker import LoopLag, Ticker
from proxy.worker.evidence import Evidence
from tests.support import alterations, streams, wire
from tests.support.process import managed
from tests.support.waiting import until

CHAT = wire.post(streams.CHAT, streams.request_body())
EVENTS = streams.chat_events()


def bug(*_, **__):
    raise ZeroDivisionError("a prompt")


async def logged_bug(tailrace):
    """Takes the line out of the log, where it would fail the test at its end."""
    line = await tailrace.wait_log(event="internal_error")
    tailrace.log.lines.remove(line)
    assert line["error"] == "ZeroDivisionError"
    assert line["where"][-1].startswith("test_own_faults.py:")
    assert "a prompt" not in str(line)
    return line


async def still_serves(tailrace):
    tailrace.worker.skip_calls()
    _, response = await tailrace.relay(wire.post(), wire.response())
    return response.status == 200 and not tailrace.log.find(event="worker_state", state="stopping")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: time.no_such_thing, "module 'time' has no attribute 'no_such_thing'"),
        (lambda: __import__("no_such_module"), "No module named 'no_such_module'"),
        (lambda: Path("/a prompt").read_text(), "No such file or directory"),
        (lambda: {}["a prompt"], None),
        (lambda: int("a prompt"), None),
    ],
    ids=["attribute", "import", "system", "key", "value"],
)
async def test_a_fault_gives_its_message_if_that_can_hold_no_clients_text(
    tailrace, monkeypatch, fault, message
):
    with monkeypatch.context() as patch:
        patch.setattr(Screen, "check_route", lambda *_: fault())
        await tailrace.fetch(CHAT)
    line = await tailrace.wait_log(event="internal_error")
    tailrace.log.lines.remove(line)
    assert line.get("message") == message


def test_a_fault_at_the_start_gives_its_message(socket_dir):
    with managed(socket_dir, alter_relay=alterations.broken_library) as tailrace:
        assert tailrace.wait() == os.EX_SOFTWARE
    assert "takes 0 positional arguments" in tailrace.log.find(event="internal_error")[0]["message"]


@pytest.mark.parametrize("place", [(Screen, "check_route"), (WorkerRequest, "head")], ids=["gate", "send"])
async def test_a_fault_before_the_head_is_a_500(tailrace, monkeypatch, place):
    with monkeypatch.context() as patch:
        patch.setattr(*place, bug)
        response = await tailrace.fetch(CHAT)
    assert (response.status, response.json()["error"]["code"]) == (500, "internal_error")
    assert await tailrace.verdict() == (500, "failed", "internal_error")
    assert (await logged_bug(tailrace))["request_id"]
    assert await still_serves(tailrace)


@pytest.mark.parametrize(
    "place",
    [(ResponseReader, "feed"), (HttpSink, "end"), (Feed, "observe_older_than"), (Observer, "verdict")],
    ids=["read", "end", "sweep", "finish"],
)
async def test_a_fault_in_a_stream_is_not_blamed_on_the_worker(tailrace, monkeypatch, place):
    client, call, response = await tailrace.begin_stream(CHAT)
    with monkeypatch.context() as patch:
        patch.setattr(*place, bug)
        call.send(wire.chunk(EVENTS[0]) + wire.chunk(EVENTS[1]))
        if place[0] is Observer:
            call.close()
        elif place[0] is HttpSink:
            call.send(wire.chunked(EVENTS[2:-1]))
        assert await tailrace.verdict() == (200, "failed", "internal_error")
    await call.wait_closed()
    await logged_bug(tailrace)
    await response.read_to_end()
    assert response.ending != "complete"
    client.close()
    assert await still_serves(tailrace)


@pytest.mark.parametrize(
    "place",
    [(Metrics, "fold"), (AllRequests, "on_healthy"), (Evidence, "take_abandoned")],
    ids=["ticker", "health", "hang"],
)
async def test_a_failing_job_is_logged_with_its_place_and_stops_nothing(start, monkeypatch, place):
    with monkeypatch.context() as patch:
        patch.setattr(*place, bug)
        tailrace = await start(IDLE_TIMEOUT=0.2, WORKER_STALL_TIMEOUT=10)
        assert (await logged_bug(tailrace))["job"]
        await tailrace.begin_stream(CHAT)
        assert await tailrace.verdict() == (200, "timed_out", "worker_silent")
        assert await still_serves(tailrace)


async def test_a_job_that_always_fails_is_logged_once(start, monkeypatch):
    runs = []
    monkeypatch.setattr(Metrics, "fold", lambda _: bug(runs.append(1)))
    tailrace = await start(IDLE_TIMEOUT=0.1)
    await until(lambda: len(runs) > 5, "the job to run again")
    await logged_bug(tailrace)


async def test_ticks_such_as_the_watchdog_ping_do_not_wait_for_a_sweep():
    swept, swept_at_tick = [], []

    class Slow:
        def sweep(self, now):
            swept.append(time.sleep(0.0002))

    ticker = Ticker(LoopLag(0.001, lambda _: None), sweep_period_s=0.001)
    ticker.swept.append([Slow()] * 2000)
    ticker.each_tick.append(lambda _: swept_at_tick.append(len(swept)))
    task = asyncio.create_task(ticker.run())
    await until(lambda: len(swept) >= 2000, "a whole sweep")
    task.cancel()
    await asyncio.wait([task])
    assert len({count for count in swept_at_tick if 0 < count < 2000}) > 3
