"""HTTP's framing: turns the bytes of a worker's connection into heads, a body and an end. No I/O."""

import functools
import re
from typing import Self

import h11
import msgspec

from proxy.relay import headers
from proxy.relay.headers import Headers

CRLF = b"\r\n"
LAST_CHUNK = b"0\r\n\r\n"
MAX_INTERIM_HEADS = 100
_MAX_WORKER_HEAD_BYTES = 64 * 1024
ID_PLACE = b"\0"  # h11 lets no head hold this
_MAX_REMEMBERED_BYTES = 1024
_LENGTH = re.compile(rb"\r\n[Cc]ontent-[Ll]ength: (\d{1,15})\r\n")
_ANY_LENGTH = b"987654321012345"
_SIZE_LINE = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n")
_START_OF_SIZE_LINE = re.compile(rb"[1-9a-fA-F][0-9a-fA-F]{0,7}\r?")


def frame(payload: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(payload), payload)


class Head(msgspec.Struct, frozen=True, gc=False):
    """The status and framing of a response, and its head as the client is to get it."""

    status: int
    chunked: bool
    event_stream: bool
    compressed: bool
    length: int | None
    lines: bytes
    """For the client, with ID_PLACE for the request id, and without this hop's headers or the blank line."""
    keeps_alive: bool = False
    """Whether the connection may be used again. After an error, a server may have left a body unread."""

    @property
    def is_final(self) -> bool:
        return self.status >= 200 or self.status == 101

    @property
    def ends_by_closing(self) -> bool:
        return self.length is None and not self.chunked

    @property
    def has_readable_events(self) -> bool:
        return self.status == 200 and self.event_stream and not self.compressed

    @classmethod
    def of(cls, event: h11.InformationalResponse | h11.Response) -> Self:
        fields = event.headers.raw_items()
        # h11 has refused every other transfer coding, and lengths that are not one number.
        chunked = headers.value_of(fields, b"transfer-encoding") is not None
        length = None if chunked else headers.value_of(fields, b"content-length")
        closes = b"close" in headers.tokens(headers.value_of(fields, b"connection"))
        first_line = b"HTTP/1.1 %d %b" % (event.status_code, event.reason)
        return cls(
            event.status_code,
            chunked,
            headers.is_event_stream(fields),
            headers.is_compressed(fields),
            int(length) if length else None,
            headers.serialize(first_line, headers.headers_for_client(fields, ID_PLACE))[:-2],
            event.status_code == 200 and event.http_version == b"1.1" and not closes,
        )


def _h11_reader(method: str, upgrade: bool) -> h11.Connection:
    """It is told all that it must know of the request. We write the real head, as h11 would reorder it."""
    connection = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_WORKER_HEAD_BYTES)
    fields = [("Host", "worker"), ("Upgrade", "websocket")] if upgrade else [("Host", "worker")]
    connection.send(h11.Request(method=method, target="/", headers=fields))
    connection.send(h11.EndOfMessage())
    return connection


def _recall(data: bytes) -> Head | None:
    """h11's reading of a usual answer to a POST: a 200 that is chunked or has a length. Else None.

    h11 takes 100 µs for a head, and a worker repeats its heads, but for their length, until its Date changes.
    """
    if len(data) > _MAX_REMEMBERED_BYTES:
        return None
    found = _LENGTH.search(data)
    if found is None:
        head = _read(data)
        return head if head and head.chunked else None
    start, end = found.span(1)
    known = _read_without_length(data[:start], data[end:])
    if known is None:
        return None
    head, before, after = known
    digits = data[start:end]
    return msgspec.structs.replace(head, length=int(digits), lines=before + digits + after)


@functools.lru_cache(maxsize=64)
def _read(data: bytes) -> Head | None:
    connection = _h11_reader("POST", upgrade=False)
    connection.receive_data(data)
    try:
        event = connection.next_event()
    except h11.RemoteProtocolError:
        return None
    if not isinstance(event, h11.Response) or event.status_code != 200 or connection.trailing_data[0]:
        return None
    return Head.of(event)


@functools.lru_cache(maxsize=64)
def _read_without_length(before: bytes, after: bytes) -> tuple[Head, bytes, bytes] | None:
    """The head, and its lines before and after the length."""
    head = None if _ANY_LENGTH in before + after else _read(before + _ANY_LENGTH + after)
    if head is None or head.length is None:
        return None
    lines_before, _, lines_after = head.lines.partition(_ANY_LENGTH)
    return head, lines_before, lines_after


class Received(msgspec.Struct):
    """What one read held, or several, in this order."""

    heads: tuple[Head, ...] = ()
    payloads: list[bytes] = []
    """Of the body, without its framing. No payload is empty."""
    trailers: Headers | None = None
    """Not None if the response is whole."""
    broken: bool = False

    @property
    def is_over(self) -> bool:
        return self.broken or self.trailers is not None


class ResponseReader:
    """h11 reads everything but remembered heads, their fixed-length bodies, and plain whole chunks.

    In a chunked body h11 is only bypassed from one chunk boundary to another, so it never notices. At the
    first thing that is not such a chunk (an extension, a trailer, garbage) it takes over for good.
    """

    __slots__ = (
        "_awaiting_head",
        "_h11",
        "_held",
        "_interim_heads",
        "_left_bytes",
        "_method",
        "_owed_bytes",
        "_skipped_head",
        "_tracking",
        "_upgrade",
        "between_chunks",
        "has_stray_bytes",
    )

    def __init__(self, method: str, upgrade: bool = False) -> None:
        self._method, self._upgrade = method, upgrade
        self._h11: h11.Connection | None = None
        self._skipped_head = b""
        self._awaiting_head = True
        self._interim_heads = 0
        self._left_bytes: int | None = None  # of a fixed-length body that h11 does not see
        self._tracking = False  # whether we know where the chunks begin
        self._owed_bytes = 0  # the rest of a chunk that h11 has begun
        self._held = b""  # the start of a size line
        self.between_chunks = False
        """While true, the caller may take whole chunks for itself without feeding them."""
        self.has_stray_bytes = False
        """Something followed the answer, so the connection is not fit for another."""

    def feed(self, data: bytes) -> Received:
        """Empty data is the end of the connection."""
        received = Received()
        try:
            if data:
                self._read(data, received)
            elif self._left_bytes is None:
                self._through_h11(b"", received)
            else:
                received.broken = True
        except h11.RemoteProtocolError:
            received.broken = True
        return received

    def _read(self, data: bytes, received: Received) -> None:
        while data and self._awaiting_head:
            head, blank_line, data = data.partition(b"\r\n\r\n")
            head += blank_line
            if blank_line and self._h11 is None and self._method == "POST" and (known := _recall(head)):
                received.heads, self._awaiting_head, self._skipped_head = (known,), False, head
                self._tracking, self._left_bytes = known.chunked, known.length
            else:
                self._through_h11(head, received)
        if self._left_bytes is not None:
            self.has_stray_bytes = len(data) > self._left_bytes
            if payload := data[: self._left_bytes]:
                received.payloads.append(payload)
                self._left_bytes -= len(payload)
            received.trailers = None if self._left_bytes else ()
        elif data and received.trailers is not None:
            self.has_stray_bytes = True
        elif data:
            (self._read_chunks if self._tracking else self._through_h11)(data, received)
        self.between_chunks = self._tracking and not self._owed_bytes and not self._held

    def _read_chunks(self, data: bytes, received: Received) -> None:
        if self._held:
            data, self._held = self._held + data, b""
        at = min(self._owed_bytes, len(data))
        if at:
            self._owed_bytes -= at
            self._through_h11(data[:at], received)
        while size_line := _SIZE_LINE.match(data, at):
            end = size_line.end() + int(size_line[1], 16)
            if not data.startswith(CRLF, end):
                self._owed_bytes = max(0, end + len(CRLF) - len(data))
                break
            received.payloads.append(data[size_line.end() : end])
            at = end + len(CRLF)
        if not self._owed_bytes and len(data) - at == len(LAST_CHUNK) and data.endswith(LAST_CHUNK):
            self._tracking, received.trailers = False, ()
        elif _START_OF_SIZE_LINE.fullmatch(data, at):
            self._held = data[at:]
        elif at < len(data):
            self._tracking = self._owed_bytes > 0
            self._through_h11(data[at:], received)

    def _through_h11(self, data: bytes, received: Received) -> None:
        if self._h11 is None:
            self._h11 = _h11_reader(self._method, self._upgrade)
            if self._skipped_head:
                self._h11.receive_data(self._skipped_head)
                self._h11.next_event()
        if self._h11.their_state is h11.SWITCHED_PROTOCOL:
            if data:
                received.payloads.append(data)
            else:
                received.trailers = ()
            return
        self._h11.receive_data(data)
        while isinstance(event := self._h11.next_event(), h11.Event):
            if isinstance(event, h11.Data):
                received.payloads.append(bytes(event.data))
            elif isinstance(event, h11.EndOfMessage):
                self._tracking, received.trailers = False, event.headers.raw_items()
                self.has_stray_bytes = bool(self._h11.trailing_data[0])
                return
            elif isinstance(event, h11.Response):
                received.heads += (Head.of(event),)
                self._awaiting_head = False
                self._tracking = received.heads[-1].chunked and not self._h11.trailing_data[0]
            elif isinstance(event, h11.InformationalResponse):
                self._interim_heads += 1
                if self._interim_heads > MAX_INTERIM_HEADS:
                    raise h11.RemoteProtocolError("too many interim heads")
                received.heads += (Head.of(event),)
                if event.status_code == 101:
                    self._awaiting_head = False
                    received.payloads += filter(None, [self._h11.trailing_data[0]])
            else:
                raise h11.RemoteProtocolError("closed before a response")
