"""A pause of tailrace itself is nobody else's slowness."""

import asyncio
import contextlib
import signal
import socket
import time

import pytest

from proxy.relay import attempt
from proxy.runtime.address import TcpAddress
from proxy.runtime.deadline import Deadline
from tests.prefill.phases import ANSWER, BODY, PREFILLED, TEXT, address_of, via
from tests.support import wire
from tests.support.client import Client
from tests.support.process import TailraceProcess
from tests.support.streams import CHAT

TIMEOUT_S = 0.8


async def test_an_upload_and_a_hand_off_outlive_a_pause_longer_than_their_timeouts(worker, prefiller):
    worker.script, prefiller.script = ANSWER, None
    settings = {"BODY_TIMEOUT": TIMEOUT_S, "PREFILL_TIMEOUT": TIMEOUT_S, "DRAIN_DELAY": 0}
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(
            TailraceProcess(WORKER_URL=worker.url, PREFILL_ALLOW=address_of(prefiller), **settings)
        )
        await asyncio.to_thread(process.wait_ready)
        uploading, silent, handing_off = clients = [await Client.connect(process.address) for _ in range(3)]
        for client in clients:
            stack.callback(client.close)
        for client in (uploading, silent):
            await client.send(wire.post(CHAT, BODY)[:-1])
        await handing_off.send(via(prefiller))
        call = await prefiller.next_call()
        process.relay.send_signal(signal.SIGSTOP)
        try:
            await uploading.send(BODY[-1:])
            call.send(PREFILLED)
            await asyncio.sleep(1.25 * TIMEOUT_S)  # the pause itself
        finally:
            process.relay.send_signal(signal.SIGCONT)
        assert [(await client.read_response()).body for client in (uploading, handing_off)] == [TEXT, TEXT]
        assert (await silent.read_response()).status == 408


async def test_connecting_to_a_prefill_worker_does_not_count_lost_time(monkeypatch):
    monkeypatch.setattr(attempt, "CONNECT_TIMEOUT_S", 0.01)
    # All time is lost, and the listener's backlog is full.
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        fetching = attempt.fetch_whole(TcpAddress(*full.getsockname()), b"", b"", time.monotonic)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(fetching, 0.1)


async def test_a_deadline_passes_on_a_cancellation_from_outside():
    with pytest.raises(asyncio.CancelledError):  # noqa: PT012  # the block is the subject
        async with Deadline(60, lambda: 0):
            asyncio.current_task().cancel()
            await asyncio.sleep(0)
    asyncio.current_task().uncancel()
