"""Disconnect, timeout, worker exit and cancel, in every order and phase. There are no sockets."""

import asyncio
import itertools
import time
from unittest import mock

import pytest

from proxy.exchange import CLIENT_CLOSED, NOT_ACCEPTED, OPERATOR, Exchange
from proxy.gate.admission import Admission
from proxy.gate.bodies import BodyBudget
from proxy.observe.observer import Policy
from proxy.relay.body import WorkerRequest
from proxy.relay.response import ResponseOptions
from proxy.relay.serve import Relay, Reporters
from proxy.runtime.tasks import Changes
from proxy.settings import load_settings
from proxy.worker.attached import AttachedWorker
from proxy.worker.launch import Launch
from proxy.worker.lifecycle import Failure
from proxy.worker.quarantine import Quarantine
from proxy.worker.table import Workers
from tests.support import streams, wire
from tests.support.waiting import until

EVENTS = streams.chat_events()
FAR_FUTURE = 1e12


class Client:
    """A sink that notes how the response ended."""

    http10 = gone = False
    outlet = None

    def __init__(self):
        self.endings = []
        self.has_read_all = asyncio.Event()

    def start(self, head): ...

    def write(self, payload): ...

    def end(self, trailers):
        self.endings.append("whole")

    def fail(self, ending, between_events):
        self.endings.append(ending.reason)

    async def flushed(self):
        await self.has_read_all.wait()


class WorkerSocket(asyncio.Transport):
    closed = False

    def is_closing(self):
        return self.closed

    def abort(self):
        self.closed = True

    def get_write_buffer_size(self):
        return 0

    def get_protocol(self):
        return self.protocol

    def set_protocol(self, protocol):
        self.protocol = protocol

    def ignore(self, *_): ...

    writelines = set_write_buffer_limits = pause_reading = resume_reading = ignore


class Scene:
    """One request, which the test leads from phase to phase."""

    def __init__(self):
        settings = load_settings({"TAILRACE_WORKER_URL": "127.0.0.1:1"})
        self.admission, self.budget, self.reports = Admission(settings), BodyBudget(settings), []
        options = ResponseOptions.of(settings, Policy(), lambda: 0)
        self.workers = Workers(
            lambda saved: AttachedWorker(saved, settings, None, options.lost_s, None),
            Launch.of(settings, {}, None),
            lambda: None,
        )
        reporters = Reporters(self.reports.append)
        self.relay = Relay(
            settings,
            self.workers,
            self.admission,
            self.budget,
            options,
            reporters,
            str,
            Quarantine(3600, lambda: None),
            Changes(),
        )
        self.client, self.socket = Client(), WorkerSocket()
        self._accepts = asyncio.Event()
        self.request = self.attempt = None

    async def _receive(self, request):
        self.request = request
        request.body.add(streams.request_body())
        return WorkerRequest("POST", streams.CHAT.encode(), [], True, True, True)

    async def connect(self, address, connection):
        self.attempt = connection.attempt
        await self._accepts.wait()
        if self.socket.closed:
            return NOT_ACCEPTED
        self.socket.set_protocol(connection)
        return connection.connection_made(self.socket)

    async def reach(self, stage):
        self.admission.set_ready(True)
        exchange = Exchange("id", 0, route=streams.CHAT)
        self.task = asyncio.create_task(self.relay.serve(exchange, self.client, self._receive, {}))
        with mock.patch("proxy.relay.pool.connect", self.connect):
            await until(lambda: self.attempt, "the attempt")
        if stage == "connecting":
            return
        self._accepts.set()
        await until(lambda: self.request.phase == "waiting", "the request to be sent")
        if stage != "waiting":
            for data in [wire.STREAM_HEAD, *map(wire.chunk, EVENTS[:2] if stage == "relaying" else EVENTS)]:
                self.attempt.data_received(data)
        if stage == "flushing":
            self.attempt.data_received(wire.LAST_CHUNK)

    async def disconnect(self):
        self.request.end(CLIENT_CLOSED)

    async def cancel(self):
        self.request.end(OPERATOR)

    async def deadline(self):
        self.request.sweep(FAR_FUTURE)

    async def hang(self):
        await self.relay.live.end_all(self.workers.serving.id, Failure("hung", ""))

    async def exit(self):
        self.socket.closed = True
        self.attempt.connection_lost(ConnectionResetError())
        if not self._accepts.is_set():
            self._accepts.set()
            await asyncio.wait([self.task])


CAUSES = ("disconnect", "cancel", "deadline", "hang", "exit")
CLOSED, CANCELLED, COMPLETED = "cancelled client_closed", "cancelled operator", "completed None"
# In the order of CAUSES. None is for a cause that does nothing there, so the next one decides.
TABLE = {
    "connecting": (CLOSED, CANCELLED, None, *["rejected not_ready"] * 2),
    "waiting": (
        *(CLOSED, CANCELLED, "timed_out worker_silent"),
        *("timed_out worker_hung", "failed upstream_closed"),
    ),
    "relaying": (
        *(CLOSED, CANCELLED, "timed_out worker_silent"),
        *("timed_out worker_hung", "truncated upstream_closed"),
    ),
    "after the terminal event": (COMPLETED,) * 5,
    "flushing": (COMPLETED, COMPLETED, None, None, None),
}


@pytest.mark.parametrize("stage", TABLE)
async def test_the_first_cause_decides_and_the_request_is_reported_once(stage):
    results = dict(zip(CAUSES, TABLE[stage], strict=True))
    for order in itertools.permutations(CAUSES, 3):
        scene = Scene()
        await scene.reach(stage)
        for cause in order:
            await getattr(scene, cause)()
        scene.client.has_read_all.set()
        await scene.task
        expected = next(filter(None, map(results.get, order)), COMPLETED)
        assert [f"{done.outcome} {done.reason}" for done in scene.reports] == [expected], order
        assert scene.client.endings == ["whole" if expected == COMPLETED else expected.split()[1]], order
        scene.relay.live.close()
        assert scene.socket.closed or stage == "connecting", order
        assert (len(scene.relay.live), scene.admission.slots.inflight, scene.budget.held_bytes) == (
            0,
            0,
            0,
        ), order


@pytest.mark.parametrize("loses_worker", [False, True])
async def test_an_answer_that_a_stalled_client_never_took_is_not_completed(loses_worker):
    scene = Scene()
    await scene.reach("flushing")
    scene.request.set_client_reading(False)
    if loses_worker:
        await scene.hang()
    await scene.disconnect()
    await scene.task
    assert scene.reports[0].reason == "client_closed"


async def test_a_search_for_silent_streams_leaves_a_lively_ones_batch_unread():
    scene, began_at = Scene(), time.monotonic()
    await scene.reach("relaying")
    live, worker_id, feed = scene.relay.live, scene.workers.serving.id, scene.request.response.feed
    scene.attempt.data_received(wire.chunk(EVENTS[1]))
    assert (live.silences(worker_id, began_at), bool(feed.payloads)) == ({}, True)
    assert live.silences(worker_id, FAR_FUTURE) == {"stream": feed.last_event_at}
    await scene.disconnect()
    await scene.task


async def test_a_cancelled_task_finishes_its_request_and_stays_cancelled():
    scene = Scene()
    await scene.reach("relaying")
    scene.task.cancel()
    await asyncio.wait([scene.task])
    assert (scene.task.cancelled(), scene.socket.closed) == (True, True)
    assert scene.reports[0].reason == "client_closed"


async def test_a_stream_whose_client_has_paused_goes_back_to_bounded_reads():
    scene = Scene()
    await scene.reach("relaying")
    for _ in range(50):
        scene.attempt.data_received(wire.chunk(EVENTS[1]))
    assert not isinstance(scene.socket.protocol, asyncio.BufferedProtocol)
    scene.request.set_client_reading(False)
    scene.request.set_client_reading(True)
    scene.attempt.data_received(wire.chunk(EVENTS[2]))
    assert isinstance(scene.socket.protocol, asyncio.BufferedProtocol)
    await scene.disconnect()
    await scene.task
