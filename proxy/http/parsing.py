"""Reads one client's requests with aiohttp's parser. Only this package uses its undocumented parts."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Protocol, cast

from aiohttp import web
from aiohttp.http_exceptions import BadHttpMethod, HttpProcessingError, LineTooLong
from aiohttp.http_parser import RawRequestMessage
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader
from aiohttp.web_protocol import _ErrInfo

from proxy.exchange import EndedError, Ending, refusal

RequestHead = RawRequestMessage
MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 256
MAX_AHEAD_BYTES = 128 * 1024
_UPLOAD_BUFFER_BYTES = 16 * 1024  # so small that one large read stops the next, until its turn has come
_FULL_READ_BYTES = 256_000  # uvloop's buffer


class Server(Protocol):
    """What a connection needs of the server that has accepted it."""

    loop: asyncio.AbstractEventLoop
    head_timeout_s: float
    stall_timeout_s: float
    keep_alive_s: float
    is_old: bool

    def take_in(self, connection: Any) -> None: ...

    def note_idle(self, connection: Any) -> None: ...

    def note_busy(self, connection: Any) -> None: ...

    def forget(self, connection: Any) -> None: ...


def head_too_large() -> EndedError:
    return refusal(
        431,
        "bad_request",
        f"The request head is over the limit of {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers. "
        "Send fewer or shorter headers, and put long data in the body.",
    )


def _explain(error: BaseException) -> EndedError:
    """aiohttp's own text quotes the request, which may hold a key, so it only picks one of ours."""
    if isinstance(error, EndedError):
        return error
    cause = error.message.partition("\n")[0].lower() if isinstance(error, HttpProcessingError) else ""
    if isinstance(error, LineTooLong) or cause.startswith("too many headers"):
        return head_too_large()
    if isinstance(error, BadHttpMethod):
        message = "This is not an HTTP/1.1 request. Use http://, not https://, and a standard method."
    elif "content-length" in cause or "transfer-encoding" in cause:
        message = "The body's length is ambiguous. Send one Content-Length, or Transfer-Encoding: chunked."
    elif "chunk" in cause:
        message = "The chunked body is malformed. Each chunk is a hexadecimal size, CRLF, the data and CRLF."
    elif cause.startswith("missing 'host'"):
        message = "An HTTP/1.1 request needs a Host header. Add one."
    elif cause.startswith("duplicate"):
        message = "A header that may appear once, such as Host or Content-Type, is repeated. Send it once."
    else:
        message = "The request head is malformed. Check the request line, each header, and CRLF line ends."
    return refusal(400, "bad_request", message)


def discard(data: bytes) -> None:
    """Takes bytes that cannot be framed, or that follow the last answer."""


def _is_one_request(data: bytes) -> bool:
    """Whether these are a head and exactly the body that it declares."""
    body_at = data.find(b"\r\n\r\n") + 4
    return body_at >= 4 and b"\r\ncontent-length: %d\r\n" % (len(data) - body_at) in data[:body_at].lower()


class RequestReader(web.RequestHandler):
    """The reading half of a connection. It hands out one request at a time, and bounds what waits behind."""

    wire: asyncio.Transport
    """aiohttp forgets `transport` as soon as it asks it to close, which a stalled client can put off."""

    def __init__(self, server: Server) -> None:
        super().__init__(
            cast(web.Server, server),
            loop=server.loop,
            access_log=cast(Any, None),
            auto_decompress=False,
            max_line_size=MAX_HEAD_BYTES,
            max_field_size=MAX_HEAD_BYTES,
            max_headers=MAX_HEADERS,
            read_bufsize=_UPLOAD_BUFFER_BYTES,
        )
        self._server = server
        self.gone = False
        """The client has closed, or half closed, its side."""
        self._upload: StreamReader | None = None  # the body of the request being served
        self._divert: Callable[[bytes], object] | None = None  # takes the input in the parser's place
        self._head_due_at: float | None = time.monotonic() + server.head_timeout_s
        self._head_bytes = 0
        self._ahead = bytearray()
        self._lost_input = False

    def connection_lost(self, exc: BaseException | None) -> None:
        self.gone = True
        self._divert = self._upload = None
        super().connection_lost(exc)
        self._messages.clear()

    async def next_request(self) -> tuple[RequestHead | Ending, StreamReader]:
        """A head and its body, or the refusal for what is no request. Ask once the last is answered."""
        self._upload = None
        if self._ahead and not self._messages:
            self._parse_ahead()
        if not self._messages:
            self._head_due_at = self._head_due_at or time.monotonic() + self._server.keep_alive_s
            self._server.note_idle(self)
            self._waiter = self._loop.create_future()
            try:
                await self._waiter
            finally:
                self._waiter = None
        head, upload = self._messages.popleft()
        self._upload = upload
        if self._parser:
            self._parser.message_consumed()
        if self._buffer_paused and len(self._messages) <= self._msg_queue_resume_size:
            self._resume_reading_if_drained()
        if isinstance(head, _ErrInfo):
            return _explain(head.exc).ending, upload
        if self._messages:
            await asyncio.sleep(0)  # a pipeline of requests that we answer ourselves would hold the loop
        if not upload.is_eof():
            self._parse_ahead()
        elif not self.gone:
            self.wire.resume_reading()
        return head, upload

    def data_received(self, data: bytes) -> None:
        if len(data) >= _FULL_READ_BYTES and self._throws_away(data):
            # No buffer fills to stop libuv, which would read this socket 32 times running.
            self.wire.pause_reading()
            self._loop.call_soon(self._read_again)
        if self._divert or not data or (self._is_idle() and not self._head_bytes and _is_one_request(data)):
            self._take(data)
            return
        # The parser does not say whether it stopped inside a further head. Fed apart, the end shows it.
        last = max(0, len(data.rstrip(b"\r\n")) - 1)
        self._take(data[:last])
        self._take(data[last:])

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp calls this after each read of a body, and would run the parser again for a whole one."""
        if self._reading_paused or (resume_parser and not (self._upload and self._upload.is_eof())):
            super().resume_reading(resume_parser)

    def divert(self, taker: Callable[[bytes], object]) -> None:
        """From now on the input goes to `taker`, starting with what has come since the last request."""
        early, self._message_tail, self._ahead = self._message_tail + self._ahead, b"", bytearray()
        self._divert = taker
        self.wire.resume_reading()
        if early:
            taker(early)

    def refuse_head(self, error: EndedError) -> None:
        """Stops reading, and queues the refusal behind the requests that came before."""
        self._request_count += 1
        self._messages.append((_ErrInfo(error.ending.status, error, ""), EMPTY_PAYLOAD))
        self._stop_parsing(error)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def close_if_idle_at(self, due_at: float) -> None:
        if self._head_due_at is not None and not self._head_bytes:
            self._head_due_at = min(self._head_due_at, due_at)

    @property
    def may_await_answer(self) -> bool:
        """For an idle connection: whether the client has begun a request, or is yet to send its first."""
        return not self._divert and (bool(self._head_bytes) or not self._request_count)

    def _is_idle(self) -> bool:
        return self._upload is None and not self._messages

    def _throws_away(self, data: bytes) -> bool:
        return self._divert is discard or (self._is_idle() and not data.strip(b"\r\n"))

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

    def _has_whole_request(self) -> bool:
        if self._upload is not None:
            return self._upload.is_eof()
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
            self._ahead, self._divert, self._lost_input = bytearray(), discard, True

    def _parse_ahead(self) -> None:
        if self._ahead and not self._divert:
            data, self._ahead = bytes(self._ahead), bytearray()
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        in_head = self._is_idle()
        super().data_received(data)
        if self._messages:
            self._head_due_at, self._head_bytes = None, 0
            self._server.note_busy(self)
            if isinstance(last := self._messages[-1][0], _ErrInfo):
                self._stop_parsing(last.exc)
        # Blank lines between requests begin nothing (RFC 9112 section 2.2).
        elif in_head and data and (self._head_bytes or data.strip(b"\r\n")):
            if not self._head_bytes and (self._request_count or self._server.is_old):
                self._head_due_at = time.monotonic() + self._server.head_timeout_s
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.refuse_head(head_too_large())
        if self._has_whole_request() and not self.gone:
            self.wire.resume_reading()

    def _stop_parsing(self, error: BaseException) -> None:
        self._head_due_at = None
        self._divert = discard
        # aiohttp queues an error in a body as if it began the next request, and leaves the reader waiting.
        uploads = [upload for _, upload in self._messages]
        for upload in uploads if self._upload is None else [*uploads, self._upload]:
            if not upload.is_eof():
                upload.set_exception(_explain(error))
