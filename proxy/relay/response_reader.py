"""Turns the bytes of one worker connection into heads, body bytes and an end. No I/O."""

import re

import h11
import msgspec

from proxy.relay.chunks import CRLF, LAST_CHUNK
from proxy.relay.headers import Headers
from proxy.relay.response_head import Head, h11_reader, recall

MAX_INTERIM_HEADS = 100

_SIZE_LINE = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n")
_START_OF_SIZE_LINE = re.compile(rb"[1-9a-fA-F][0-9a-fA-F]{0,7}\r?")


class Parts(msgspec.Struct):
    """What one read held, in this order."""

    heads: tuple[Head, ...] = ()
    payloads: list[bytes] = []
    """Of the body, without its framing. No payload is empty."""
    trailers: Headers | None = None
    """Not None if the response is whole."""
    broken: bool = False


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

    def feed(self, data: bytes) -> Parts:
        """Empty data is the end of the connection."""
        parts = Parts()
        try:
            if data:
                self._read(data, parts)
            elif self._left_bytes is None:
                self._through_h11(b"", parts)
            else:
                parts.broken = True
        except h11.RemoteProtocolError:
            parts.broken = True
        return parts

    def _read(self, data: bytes, parts: Parts) -> None:
        while data and self._awaiting_head:
            head, blank_line, data = data.partition(b"\r\n\r\n")
            head += blank_line
            if blank_line and self._h11 is None and self._method == "POST" and (known := recall(head)):
                parts.heads, self._awaiting_head, self._skipped_head = (known,), False, head
                self._tracking, self._left_bytes = known.chunked, known.length
            else:
                self._through_h11(head, parts)
        if self._left_bytes is not None:
            if payload := data[: self._left_bytes]:
                parts.payloads.append(payload)
                self._left_bytes -= len(payload)
            parts.trailers = None if self._left_bytes else ()
        elif data and parts.trailers is None:
            (self._read_chunks if self._tracking else self._through_h11)(data, parts)
        self.between_chunks = self._tracking and not self._owed_bytes and not self._held

    def _read_chunks(self, data: bytes, parts: Parts) -> None:
        if self._held:
            data, self._held = self._held + data, b""
        at = min(self._owed_bytes, len(data))
        if at:
            self._owed_bytes -= at
            self._through_h11(data[:at], parts)
        while size_line := _SIZE_LINE.match(data, at):
            end = size_line.end() + int(size_line[1], 16)
            if not data.startswith(CRLF, end):
                self._owed_bytes = max(0, end + len(CRLF) - len(data))
                break
            parts.payloads.append(data[size_line.end() : end])
            at = end + len(CRLF)
        if not self._owed_bytes and len(data) - at == len(LAST_CHUNK) and data.endswith(LAST_CHUNK):
            self._tracking, parts.trailers = False, ()
        elif _START_OF_SIZE_LINE.fullmatch(data, at):
            self._held = data[at:]
        elif at < len(data):
            self._tracking = self._owed_bytes > 0
            self._through_h11(data[at:], parts)

    def _through_h11(self, data: bytes, parts: Parts) -> None:
        if self._h11 is None:
            self._h11 = h11_reader(self._method, self._upgrade)
            if self._skipped_head:
                self._h11.receive_data(self._skipped_head)
                self._h11.next_event()
        if self._h11.their_state is h11.SWITCHED_PROTOCOL:
            if data:
                parts.payloads.append(data)
            else:
                parts.trailers = ()
            return
        self._h11.receive_data(data)
        while isinstance(event := self._h11.next_event(), h11.Event):
            if isinstance(event, h11.Data):
                parts.payloads.append(bytes(event.data))
            elif isinstance(event, h11.EndOfMessage):
                self._tracking, parts.trailers = False, event.headers.raw_items()
                return
            elif isinstance(event, h11.Response):
                parts.heads += (Head.of(event),)
                self._awaiting_head = False
                self._tracking = parts.heads[-1].chunked and not self._h11.trailing_data[0]
            elif isinstance(event, h11.InformationalResponse):
                self._interim_heads += 1
                if self._interim_heads > MAX_INTERIM_HEADS:
                    raise h11.RemoteProtocolError("too many interim heads")
                parts.heads += (Head.of(event),)
                if event.status_code == 101:
                    self._awaiting_head = False
                    parts.payloads += filter(None, [self._h11.trailing_data[0]])
            else:
                raise h11.RemoteProtocolError("closed before a response")
