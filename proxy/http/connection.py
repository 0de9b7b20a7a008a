"""One client's connection: writing to it, noticing that it stalls or leaves, and closing it."""

import asyncio
import os
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import cast

from aiohttp import StreamReader

from proxy.exchange import CLIENT_CLOSED, CLIENT_STALL, Ending, refusal
from proxy.http.parsing import RequestHead, RequestReader, Server, discard
from proxy.relay.request import Request
from proxy.runtime import sockets

LINGER_S = 10
_BACKLOG_CHECKS = 20  # in one stall timeout

Answer = Callable[["Connection", RequestHead | Ending, StreamReader], Awaitable[bool]]
"""Answers a request, or refuses what is none. It returns whether the connection may be used again."""


class Connection(RequestReader):
    """The writing half of a client's connection, and its deadlines."""

    def __init__(self, server: Server, answer: Answer) -> None:
        super().__init__(server)
        self._answer = answer
        self.request: Request | None = None
        """The one being served, once it has passed the checks of its head."""
        self.peer: str | None = None
        self._lingering = False
        self._stalled_at: float | None = None
        self._stalled_bytes = 0
        self._backlog_due_at = 0.0
        self._flushed: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """aiohttp's own would also set socket options and a timer, which the server and the sweep see to."""
        self.transport = self.wire = cast(asyncio.Transport, transport)
        self._task_handler = self._loop.create_task(self.start(), name="client connection")
        # Any byte that the kernel refuses pauses the worker, so at most one read waits here.
        self.wire.set_write_buffer_limits(0)
        self._socket: socket.socket = transport.get_extra_info("socket")
        self.descriptor = self._socket.fileno()
        name = transport.get_extra_info("peername")
        self.peer = name[0] if isinstance(name, tuple) else "unix" if name is not None else None
        self._server.take_in(self)

    async def start(self) -> None:
        """The connection's task. aiohttp's own would make a request, a writer and a task for each head."""
        keep_alive = True
        try:
            while keep_alive and not (self._close or self._force_close or self._lost_input):
                keep_alive = await self._answer(self, *await self.next_request()) and not self.gone
        except Exception:
            self.wire.abort()
            self.logger.exception("The handler failed")
        finally:
            self._task_handler = self._upload = None
            self.wire.close()

    def close_soon(self) -> asyncio.Task[None] | None:
        """Closes now if idle, or else after the answer. Returns the task to wait for."""
        if self._upload is None or self._lingering:
            self.force_close()
        else:
            self.close()
        return self._task_handler

    def eof_received(self) -> bool:  # type: ignore[override]  # asyncio reads the result; aiohttp gives none
        self.gone = True
        if self.request and self.request.tunnel:
            self.request.note_tunnel_closed(has_all_input=True)
        elif self.request or self._lingering or self._is_idle():
            self.drop(CLIENT_CLOSED)
        # Otherwise a request is about to be served, and a refusal can still reach a half-closed client.
        return True

    def connection_lost(self, exc: BaseException | None) -> None:
        self._server.forget(self)
        self._stalled_at = None
        if self.request:
            self.request.end(CLIENT_CLOSED)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        self._stalled_at, self._stalled_bytes = time.monotonic(), self._backlog_bytes()
        if self.request:
            self.request.set_client_reading(False)

    def resume_writing(self) -> None:
        self._stalled_at = None
        if self._flushed and not self._flushed.done():
            self._flushed.set_result(None)
        if self.request:
            self.request.set_client_reading(True)

    def write(self, data: bytes) -> None:
        # This check must come first: a closed transport's descriptor may already be another client's.
        if self.wire.is_closing():
            return
        if self._stalled_at is None:
            # The transport holds nothing, and its own `write` costs a tenth of relaying an event.
            try:
                sent = os.write(self.descriptor, data)
            except OSError:
                sent = 0  # the transport meets the same error, and deals with it
            if sent == len(data):
                return
            data = data[sent:]
        self.wire.write(data)

    async def flushed(self) -> None:
        """The sweep bounds this wait: it drops a stalled connection, which cancels its task."""
        if self._stalled_at is not None:
            self._flushed = asyncio.get_running_loop().create_future()
            await self._flushed

    def drop(self, ending: Ending) -> None:
        if self.request:
            self.request.end(ending)
        # Not `close`, which waits for ever on a client that does not read.
        self.wire.abort()

    def set_reset_on_close(self, reset: bool) -> None:
        if not self.wire.is_closing():
            sockets.set_reset_on_close(self._socket, reset)

    async def delivered(self) -> None:
        """A reset discards what the kernel still holds, so give that time to arrive first."""
        await self.flushed()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._server.stall_timeout_s):
                while not self.wire.is_closing() and self._backlog_bytes():  # noqa: ASYNC110  # no event
                    await asyncio.sleep(0.01)

    async def linger(self) -> None:
        """Closing on unread bytes resets the connection, and a client still sending loses our answer."""
        if self.gone or self.wire.is_closing():
            return
        self._lingering = True
        self.divert(discard)
        self._server.note_idle(self)
        if self._upload is not None and not self._upload.exception():
            self._upload.read_nowait()  # frees what was read ahead, which no budget counts
        self.wire.write_eof()
        await asyncio.sleep(LINGER_S)

    def turn_away(self) -> None:
        """Makes room for another connection. A client that may be waiting for an answer gets one."""
        if not self.may_await_answer:
            self.wire.abort()
            return
        message = "Too many connections are open. Retry shortly, or raise tailrace's limit on open files."
        self.refuse_head(refusal(503, "overloaded", message))

    def sweep(self, now: float) -> None:
        if self._stalled_at is not None:
            self._watch_stall(self._stalled_at, now)
        if self._head_due_at is not None:
            if now >= self._head_due_at and not self.wire.is_closing():
                self._give_up_on_head()
        elif self._upgraded and self.request and not self.wire.is_closing() and not self.wire.is_reading():
            self._look_for_hang_up(self.request)

    def _look_for_hang_up(self, request: Request) -> None:
        """Reading stops while the worker takes nothing from a tunnel, and that hides the close."""
        hang_up = sockets.hang_up(self._socket)
        if hang_up == "fin" and request.tunnel:
            request.note_tunnel_closed(has_all_input=self.gone)
        elif hang_up:
            self.drop(CLIENT_CLOSED)

    def _watch_stall(self, stalled_at: float, now: float) -> None:
        if now < self._backlog_due_at:
            return
        # A system call for each stalled client in every sweep would delay the other streams.
        self._backlog_due_at = now + self._server.stall_timeout_s / _BACKLOG_CHECKS
        if (backlog := self._backlog_bytes()) != self._stalled_bytes:
            self._stalled_at, self._stalled_bytes = now, backlog
        elif now - stalled_at >= self._server.stall_timeout_s:
            self.set_reset_on_close(True)
            self.drop(CLIENT_STALL)

    def _give_up_on_head(self) -> None:
        self._head_due_at = None
        if not self._head_bytes:
            self.force_close()
            return
        message = "The request head took too long. End it with a blank line, within TAILRACE_BODY_TIMEOUT."
        self.refuse_head(refusal(408, "body_timeout", message))

    def _backlog_bytes(self) -> int:
        return self.wire.get_write_buffer_size() + sockets.undelivered_bytes(self._socket)
