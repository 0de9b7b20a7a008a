"""Client connections. Every use of aiohttp's undocumented parts is in this file."""

import asyncio
import resource
import socket
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol, cast

from aiohttp import web
from aiohttp.http_parser import RawRequestMessage
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader
from aiohttp.web_protocol import _ErrInfo

from proxy.exchange import CLIENT_CLOSED, CLIENT_STALL, EndedError, Ending, refusal
from proxy.http import client_socket
from proxy.http.malformed import MAX_HEAD_BYTES, MAX_HEADERS, explain, head_too_large
from proxy.settings import Settings

MAX_AHEAD_BYTES = 128 * 1024
LINGER_S = 10
_BACKLOG_CHECKS = 20  # in one stall timeout
_UPLOAD_BUFFER_BYTES = 64 * 1024
_FULL_READ_BYTES = 256_000  # uvloop's buffer
# Descriptors that clients cannot take: for the admin port, probes, and telling the others so.
RESERVED_DESCRIPTORS = 96
_MAX_TURNED_AWAY = 24
MAX_IDLE_ADMIN_CONNECTIONS = 32


class Occupant(Protocol):
    """The request that a connection is serving."""

    def end(self, ending: Ending) -> None: ...

    def set_client_reading(self, reading: bool) -> None: ...


class Front(Protocol):
    """Each method answers on the connection itself, and returns whether it may be used again."""

    async def serve(self, connection: "Connection", request: web.BaseRequest) -> bool: ...

    async def refuse(self, connection: "Connection", ending: Ending) -> bool: ...


class _AlreadySent(web.StreamResponse):
    """Stands for an answer that we wrote ourselves, since aiohttp would add headers of its own."""

    def __init__(self, *, keep_alive: bool) -> None:
        super().__init__()
        self._keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


_SENT = {keep_alive: _AlreadySent(keep_alive=keep_alive) for keep_alive in (False, True)}


class Connection(web.RequestHandler):
    def __init__(self, listener: "Listener") -> None:
        super().__init__(
            listener,
            loop=asyncio.get_running_loop(),
            access_log=cast(Any, None),
            auto_decompress=False,
            lingering_time=0,
            max_line_size=MAX_HEAD_BYTES,
            max_field_size=MAX_HEAD_BYTES,
            max_headers=MAX_HEADERS,
            read_bufsize=_UPLOAD_BUFFER_BYTES,
        )
        self._listener = listener
        self.occupant: Occupant | None = None
        self.peer: str | None = None
        self.gone = False
        """The client has closed, or half closed, its side."""
        self.body: StreamReader | None = None
        """That of the request being served."""
        self._divert: Callable[[bytes], object] | None = None
        self._head_due_at: float | None = time.monotonic() + listener.head_timeout_s
        self._head_bytes = 0
        self._ahead = bytearray()
        self._lost_input = False
        self._stalled_at: float | None = None
        self._stalled_bytes = 0
        self._backlog_due_at = 0.0
        self._flushed: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # aiohttp forgets `transport` as soon as it asks it to close, which a stalled client can put off.
        self.wire = cast(asyncio.Transport, transport)
        self.socket = cast(socket.socket, transport.get_extra_info("socket"))
        # Any byte that the kernel refuses pauses the worker, so at most one read waits here.
        self.wire.set_write_buffer_limits(high=0)
        client_socket.limit_unsent_bytes(self.socket)
        name = transport.get_extra_info("peername")
        self.peer = name[0] if isinstance(name, tuple) else "unix" if name is not None else None
        self._listener.take_in(self)

    def data_received(self, data: bytes) -> None:
        if len(data) >= _FULL_READ_BYTES and self._throws_away(data):
            # No buffer fills to stop libuv, which would read this socket 32 times running.
            self.wire.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_again)
        if self._divert or not data:
            self._take(data)
            return
        # The parser does not say whether it stopped inside a further head. Fed apart, the end shows it.
        last = max(0, len(data.rstrip(b"\r\n")) - 1)
        self._take(data[:last])
        self._take(data[last:])

    def _throws_away(self, data: bytes) -> bool:
        return self._divert in (_discard, _linger) or (self._is_idle() and not data.strip(b"\r\n"))

    def _read_again(self) -> None:
        if not self.gone and not self.wire.is_closing():
            self.wire.resume_reading()

    def _take(self, data: bytes) -> None:
        if self._divert:
            self._divert(data)
        elif data and (self._ahead or self._has_whole_request()):
            self._keep_ahead(data)
        else:
            self._parse(data)

    def eof_received(self) -> bool:  # type: ignore[override]  # asyncio reads the result; aiohttp gives none
        self.gone = True
        if self.occupant or self._divert is _linger or self._is_idle():
            self.drop(CLIENT_CLOSED)
        # Otherwise a request is about to be served, and a refusal can still reach a half-closed client.
        return True

    def connection_lost(self, exc: BaseException | None) -> None:
        self._listener.forget(self)
        self.gone = True
        self._divert = self._stalled_at = self.body = None
        if self.occupant:
            self.occupant.end(CLIENT_CLOSED)
        super().connection_lost(exc)
        self._messages.clear()

    def pause_writing(self) -> None:
        self._stalled_at, self._stalled_bytes = time.monotonic(), self._backlog_bytes()
        if self.occupant:
            self.occupant.set_client_reading(False)

    def resume_writing(self) -> None:
        self._stalled_at = None
        if self._flushed and not self._flushed.done():
            self._flushed.set_result(None)
        if self.occupant:
            self.occupant.set_client_reading(True)

    def write(self, data: bytes) -> None:
        if not self.wire.is_closing():
            self.wire.write(data)

    async def flushed(self) -> None:
        """The sweep bounds this wait: it drops a stalled connection, which cancels the handler."""
        if self._stalled_at is not None:
            self._flushed = asyncio.get_running_loop().create_future()
            await self._flushed

    def drop(self, ending: Ending) -> None:
        if self.occupant:
            self.occupant.end(ending)
        # Not `close`, which waits for ever on a client that does not read.
        self.wire.abort()

    def set_reset_on_close(self, reset: bool) -> None:
        if not self.wire.is_closing():
            client_socket.set_reset_on_close(self.socket, reset)

    async def delivered(self) -> None:
        """A reset discards what the kernel still holds, so give that time to arrive first."""
        await self.flushed()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._listener.stall_timeout_s):
                while not self.wire.is_closing() and self._backlog_bytes():  # noqa: ASYNC110  # no event
                    await asyncio.sleep(0.01)

    async def linger(self) -> None:
        """Closing on unread bytes resets the connection, and a client still sending loses our answer."""
        if self.gone or self.wire.is_closing():
            return
        self._divert = _linger
        self._listener.note_idle(self)
        if self.body is not None and not self.body.exception():
            self.body.read_nowait()  # frees what was read ahead, which no budget counts
        self.wire.resume_reading()
        self.wire.write_eof()
        await asyncio.sleep(LINGER_S)

    def turn_away(self) -> None:
        """Makes room for another connection. A client that may be waiting for an answer gets one."""
        if self._divert or (self._request_count and not self._head_bytes):
            self.wire.abort()
            return
        message = "Too many connections are open. Retry shortly, or raise tailrace's limit on open files."
        self._refuse_head(refusal(503, "overloaded", message))

    def open_tunnel(self, to_worker: Callable[[bytes], object]) -> None:
        early, self._message_tail = self._message_tail, b""
        early, self._ahead = early + self._ahead, bytearray()
        self._divert = to_worker
        self.wire.resume_reading()
        if early:
            to_worker(early)

    def sweep(self, now: float) -> None:
        if self.wire.is_closing() and self._stalled_at is None:
            return
        if self._stalled_at is not None and now >= self._backlog_due_at:
            # A system call for each stalled client in every sweep would delay the other streams.
            self._backlog_due_at = now + self._listener.stall_timeout_s / _BACKLOG_CHECKS
            if (backlog := self._backlog_bytes()) != self._stalled_bytes:
                self._stalled_at, self._stalled_bytes = now, backlog
            elif now - self._stalled_at >= self._listener.stall_timeout_s:
                self.set_reset_on_close(True)
                self.drop(CLIENT_STALL)
                return
        if self._head_due_at is not None and now >= self._head_due_at:
            self._head_due_at = None
            if not self._head_bytes:
                self.force_close()
                return
            message = (
                "The request head took too long. End it with a blank line, within TAILRACE_BODY_TIMEOUT."
            )
            self._refuse_head(refusal(408, "body_timeout", message))
        elif self.occupant and not self.wire.is_reading() and client_socket.has_hung_up(self.socket):
            # Reading stops while the worker takes nothing from a tunnel, and that hides the close.
            self.drop(CLIENT_CLOSED)

    async def serve(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._messages:
            await asyncio.sleep(0)  # a pipeline of requests that we answer ourselves would hold the loop
        if not request.content.is_eof():
            self._parse_ahead()
        elif not self.gone:
            self.wire.resume_reading()
        answer = await self._answer(self._listener.front.serve(self, request))
        self.body = None
        if answer.keep_alive and not self._messages:
            self._parse_ahead()
            if not self._messages:
                self._listener.note_idle(self)
        return answer

    async def _answer(self, answering: Awaitable[bool]) -> web.StreamResponse:
        try:
            keep_alive = await answering
        except Exception:  # aiohttp would write a 500 page into whatever has been sent
            self.wire.abort()
            self.logger.exception("The handler failed")
            keep_alive = False
        return _SENT[keep_alive and not self.gone and not self._lost_input]

    def _make_error_handler(
        self, err_info: _ErrInfo
    ) -> Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]:
        ending = explain(err_info.exc).ending
        return lambda _: self._answer(self._listener.front.refuse(self, ending))

    def _is_idle(self) -> bool:
        return self.body is None and not self._messages

    def _has_whole_request(self) -> bool:
        if self.body is not None:
            return self.body.is_eof()
        return bool(self._messages) and self._messages[0][1].is_eof()

    def _keep_ahead(self, data: bytes) -> None:
        """Pipelined bytes wait here unparsed. Reading must go on, or the client's FIN would never arrive."""
        self._ahead += data
        if len(self._ahead) <= MAX_AHEAD_BYTES:
            return
        if self._upgraded:
            self.wire.pause_reading()  # these are a tunnel's bytes, and none may be lost
        else:
            # RFC 9112 section 9.3.2: a client that pipelines sends again what a close left unanswered.
            self._ahead, self._divert, self._lost_input = bytearray(), _discard, True

    def _parse_ahead(self) -> None:
        if self._ahead and not self._divert:
            data, self._ahead = bytes(self._ahead), bytearray()
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        in_head = self._is_idle()
        super().data_received(data)
        if self._messages:
            self._head_due_at, self._head_bytes = None, 0
            self._listener.note_busy(self)
            if isinstance(last := self._messages[-1][0], _ErrInfo):
                self._stop_parsing(last.exc)
        # Blank lines between requests begin nothing (RFC 9112 section 2.2).
        elif in_head and data and (self._head_bytes or data.strip(b"\r\n")):
            self._head_bytes += len(data)
            self._head_due_at = self._head_due_at or time.monotonic() + self._listener.head_timeout_s
            if self._head_bytes > MAX_HEAD_BYTES:
                self._refuse_head(head_too_large())
        if self._has_whole_request() and not self.gone:
            self.wire.resume_reading()

    def _refuse_head(self, error: EndedError) -> None:
        self._request_count += 1
        self._messages.append((_ErrInfo(error.ending.status, error, ""), EMPTY_PAYLOAD))
        self._stop_parsing(error)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _stop_parsing(self, error: BaseException) -> None:
        self._head_due_at = None
        self._divert = _discard
        # aiohttp queues an error in a body as if it began the next request, and leaves the reader waiting.
        bodies = [body for _, body in self._messages]
        for body in bodies if self.body is None else [*bodies, self.body]:
            if not body.is_eof():
                body.set_exception(explain(error))

    def _backlog_bytes(self) -> int:
        return self.wire.get_write_buffer_size() + client_socket.undelivered_bytes(self.socket)


def _discard(data: bytes) -> None:
    """What follows a malformed request cannot be framed."""


def _linger(data: bytes) -> None:
    """The answer has been sent, and the client's close is all that matters."""


def admin_connection(server: web.Server) -> web.RequestHandler:
    """Closes the oldest idle ones past the limit, so that they cannot use up our descriptors."""
    idle = [other for other in server.connections if other.transport and not other._request_in_progress]
    for other in idle[: 1 - MAX_IDLE_ADMIN_CONNECTIONS]:
        cast(asyncio.Transport, other.transport).abort()
    return server()


class Listener(web.Server):
    def __init__(self, settings: Settings, front: Front) -> None:
        super().__init__(
            lambda request: cast(Connection, request.protocol).serve(request), handler_cancellation=True
        )
        self.front = front
        self.head_timeout_s = settings.body_timeout_s
        self.stall_timeout_s = settings.client_stall_timeout_s
        self.open: set[Connection] = set()
        # Both have the oldest first. Idle is with no whole head yet, between requests, or lingering.
        self._idle: OrderedDict[Connection, None] = OrderedDict()
        self._turned_away: dict[Connection, None] = {}

    def __call__(self) -> Connection:
        return Connection(self)

    def take_in(self, connection: Connection) -> None:
        """When full, the longest idle connection goes, which is the new one if all others are busy."""
        self.open.add(connection)
        self.note_idle(connection)
        # Each may need a second descriptor, for the worker.
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        room = max(descriptors - RESERVED_DESCRIPTORS, descriptors // 2) // 2
        if len(self.open) - len(self._turned_away) <= room:
            return
        leaving, _ = self._idle.popitem(last=False)
        self._turned_away[leaving] = None
        leaving.turn_away()
        if len(self._turned_away) > _MAX_TURNED_AWAY:
            oldest = next(iter(self._turned_away))
            self.forget(oldest)
            oldest.wire.abort()

    def note_idle(self, connection: Connection) -> None:
        if connection in self.open and connection not in self._turned_away:
            self._idle[connection] = None

    def note_busy(self, connection: Connection) -> None:
        self._idle.pop(connection, None)

    def forget(self, connection: Connection) -> None:
        self.open.discard(connection)
        self._idle.pop(connection, None)
        self._turned_away.pop(connection, None)

    def _make_request(
        self, message: RawRequestMessage, payload: StreamReader, protocol: web.RequestHandler, *others: Any
    ) -> web.BaseRequest:
        cast(Connection, protocol).body = payload
        # Only the raw target is used. Some hosts in an absolute one raise here, outside every handler.
        if message.url.absolute:
            message = message._replace(url=message.url.relative())
        return super()._make_request(message, payload, protocol, *others)

    async def close(self, grace_s: float) -> None:
        """Lets last words reach the clients, then closes every connection and awaits its task."""
        tasks = [task for connection in self.connections if (task := connection._task_handler)]
        for connection in list(self.open):
            if connection._request_in_progress and connection._divert is not _linger:
                connection.close()
            else:
                connection.force_close()
        if tasks:
            await asyncio.wait(tasks, timeout=grace_s)
        for connection in list(self.open):
            connection.wire.abort()
        await asyncio.sleep(0)  # the transports close on the loop's next turn
        await asyncio.gather(*tasks, return_exceptions=True)
