"""Writes one answer, the worker's or ours, to an HTTP/1.1 or HTTP/1.0 client."""

from collections.abc import Callable
from email.utils import formatdate
from http import HTTPStatus

from proxy.exchange import CLIENT_CLOSED, CLIENT_STALL, OPERATOR, TOO_LONG, Ending, Exchange
from proxy.http.connection import Connection
from proxy.relay import headers
from proxy.relay.framing import ID_PLACE, Head, frame
from proxy.relay.notices import error_body, error_event
from proxy.relay.response import Outlet


class HttpSink:
    """Frames a response for its client, and knows whether the connection can be used again."""

    __slots__ = (
        "_chunked",
        "_connection",
        "_ended",
        "_exchange",
        "_head",
        "_resets",
        "_started",
        "http10",
        "keep_alive",
    )

    def __init__(self, connection: Connection, exchange: Exchange, *, http10: bool) -> None:
        self._connection = connection
        self._exchange = exchange
        self._started = self._ended = False
        self._resets = False
        self._head = b""
        self.http10 = http10
        self.keep_alive = False
        self._chunked = False

    @property
    def gone(self) -> bool:
        return self._connection.wire.is_closing()

    @property
    def outlet(self) -> Outlet | None:
        return Outlet(self._connection.descriptor, self._connection.wire) if self._chunked else None

    def start(self, head: Head) -> None:
        status, ours = head.status, b""
        if status == 101:
            ours = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        elif status < 200:
            if status == 100 or self.http10:
                return
        else:
            if head.length is None and self._exchange.method != "HEAD" and status not in (204, 304):
                ours = self._frame_open_ended_body()
            ours += self._connection_header()
        self._started = status == 101 or status >= 200
        request_id = self._exchange.request_id.encode()
        self._head += head.lines.replace(ID_PLACE, request_id) + ours + b"\r\n"

    def write(self, payload: bytes) -> None:
        data, self._head = self._head + (frame(payload) if self._chunked and payload else payload), b""
        if data:
            self._connection.write(data)

    def end(self, trailers: headers.Headers) -> None:
        self._ended = True
        if self._chunked:
            self._connection.write(headers.serialize(b"0", trailers))

    async def flushed(self) -> None:
        await self._connection.flushed()
        if self._resets:
            self._set_resets(False)

    def fail(self, ending: Ending, *, between_events: bool) -> None:
        self._ended = False
        if self._head:
            self.write(b"")
        if ending in (CLIENT_CLOSED, CLIENT_STALL):
            self.keep_alive = False
        elif not self._started:
            # The official SDKs retry every 5xx unless they are told not to, which would undo the ending.
            # Nor should a request that has been at two lost workers go to a third.
            exchange = self._exchange
            is_deadly = exchange.quarantined_as or (exchange.recovery_via and ending.side == "worker")
            is_final = ending in (OPERATOR, TOO_LONG) or is_deadly
            self.answer(ending.status, error_body(ending), may_retry=not is_final)
        else:
            self.keep_alive = False
            if between_events:
                self.write(error_event(ending, self._exchange.route))
            if self.http10:
                self._set_resets(True)

    def answer(
        self, status: int, body: bytes, *, may_retry: bool = True, content_type: bytes = b"application/json"
    ) -> None:
        """A whole answer of our own."""
        self._started = True
        self._exchange.status = status
        fields = [
            (b"Date", formatdate(usegmt=True).encode()),
            (b"Content-Type", content_type),
            (b"Content-Length", b"%d" % len(body)),
            (b"X-Request-Id", self._exchange.request_id.encode()),
            *([(b"Retry-After", b"1")] if status == 503 else []),
            *([] if may_retry else [(b"x-should-retry", b"false")]),
        ]
        head = headers.serialize(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), fields)
        head = head[:-2] + self._connection_header() + b"\r\n"
        self._connection.write(head if self._exchange.method == "HEAD" else head + body)

    async def leave(self, *, unread_input: bool) -> bool:
        """Waits for what must precede the next request or the close. Returns whether to keep alive."""
        if self._resets and not self._ended:
            await self._connection.delivered()
        else:
            await self.flushed()
            if unread_input:
                await self._connection.linger()
        return self.keep_alive

    def take_back(self) -> bool:
        return False

    def open_tunnel(self, to_worker: Callable[[bytes], object]) -> None:
        self._connection.divert(to_worker)

    def set_reading(self, reading: bool) -> None:
        if reading:
            self._connection.wire.resume_reading()
        else:
            self._connection.wire.pause_reading()

    def _frame_open_ended_body(self) -> bytes:
        if self.http10:
            # Only the close ends this body. Until it is whole any close is a reset, even if we are killed.
            self.keep_alive = False
            self._set_resets(True)
            return b""
        self._chunked = True
        return b"Transfer-Encoding: chunked\r\n"

    def _set_resets(self, resets: bool) -> None:
        self._resets = resets
        self._connection.set_reset_on_close(resets)

    def _connection_header(self) -> bytes:
        if not self.keep_alive:
            return b"Connection: close\r\n"
        return b"Connection: keep-alive\r\n" if self.http10 else b""
