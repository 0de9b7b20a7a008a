"""Turns the bytes of one worker connection into heads, body bytes and an end. No I/O."""

import functools
import re
from collections.abc import Iterator

import h11

from proxy.relay.response_head import Head

MAX_HEAD_BYTES = 64 * 1024
MAX_INTERIM_HEADS = 100
CRLF = b"\r\n"

Part = Head | bytes | h11.EndOfMessage

_SIZE_LINE = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n")
_START_OF_SIZE_LINE = re.compile(rb"[1-9a-fA-F][0-9a-fA-F]{0,7}\r?")
_LAST_CHUNK = b"0\r\n\r\n"
_END = h11.EndOfMessage()
_MAX_REMEMBERED_HEAD_BYTES = 1024


def _connection(method: str, upgrade: bool) -> h11.Connection:
    """It is told all that it must know of the request. We write the real head, as h11 would reorder it."""
    connection = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
    headers = [("Host", "worker"), ("Upgrade", "websocket")] if upgrade else [("Host", "worker")]
    connection.send(h11.Request(method=method, target="/", headers=headers))
    connection.send(_END)
    return connection


@functools.lru_cache(maxsize=64)
def _chunked_head(data: bytes) -> Head | None:
    """h11's reading of a stream's head. A worker sends the same bytes until its Date changes."""
    connection = _connection("POST", upgrade=False)
    connection.receive_data(data)
    event = connection.next_event()
    if not isinstance(event, h11.Response) or event.status_code != 200 or connection.trailing_data[0]:
        return None
    return head if (head := Head.of(event)).chunked else None


class ResponseReader:
    """h11 reads everything but whole chunks with a plain size line (11 µs each) and heads it has just read.

    h11 is only bypassed from one chunk boundary to another, so it never notices. At the first thing
    that is not such a chunk (an extension, a trailer, garbage) it takes over for good.
    """

    __slots__ = (
        "_awaiting_head",
        "_h11",
        "_held",
        "_interim_heads",
        "_method",
        "_owed_bytes",
        "_skipped_head",
        "_tracking",
        "_upgrade",
        "between_chunks",
    )

    def __init__(self, method: str, *, upgrade: bool) -> None:
        self._method, self._upgrade = method, upgrade
        self._h11: h11.Connection | None = None
        self._skipped_head = b""
        self._awaiting_head = True
        self._interim_heads = 0
        self._tracking = False
        self._owed_bytes = 0  # the rest of a chunk that h11 has begun
        self._held = b""  # the start of a size line
        self.between_chunks = False
        """While true, the caller may take whole chunks for itself without feeding them."""

    def feed(self, data: bytes) -> Iterator[Part]:
        """Empty data is the end of the connection. Raises h11.RemoteProtocolError."""
        if not data:
            yield from self._through_h11(b"")
            return
        while data and self._awaiting_head:
            head, blank_line, data = data.partition(b"\r\n\r\n")
            if blank_line and (known := self._recall(head + blank_line)):
                self._awaiting_head, self._tracking = False, True
                yield known
            else:
                yield from self._through_h11(head + blank_line)
        if data and self._tracking:
            yield from self._chunks(data)
        elif data:
            yield from self._through_h11(data)
        self.between_chunks = self._tracking and not self._owed_bytes and not self._held

    def _recall(self, data: bytes) -> Head | None:
        if self._h11 or self._method != "POST" or len(data) > _MAX_REMEMBERED_HEAD_BYTES:
            return None
        known = _chunked_head(data) if b"chunked" in data else None
        self._skipped_head = data if known else b""
        return known

    def _chunks(self, data: bytes) -> Iterator[Part]:
        if self._held:
            data, self._held = self._held + data, b""
        at = min(self._owed_bytes, len(data))
        if at:
            self._owed_bytes -= at
            yield from self._through_h11(data[:at])
        while size_line := _SIZE_LINE.match(data, at):
            end = size_line.end() + int(size_line[1], 16)
            if not data.startswith(CRLF, end):
                self._owed_bytes = max(0, end + len(CRLF) - len(data))
                break
            yield data[size_line.end() : end]
            at = end + len(CRLF)
        if not self._owed_bytes and len(data) - at == len(_LAST_CHUNK) and data.endswith(_LAST_CHUNK):
            self._tracking = False
            yield _END
        elif _START_OF_SIZE_LINE.fullmatch(data, at):
            self._held = data[at:]
        elif at < len(data):
            self._tracking = self._owed_bytes > 0
            yield from self._through_h11(data[at:])

    def _through_h11(self, data: bytes) -> Iterator[Part]:
        if self._h11 is None:
            self._h11 = _connection(self._method, self._upgrade)
            if self._skipped_head:
                self._h11.receive_data(self._skipped_head)
                self._h11.next_event()
        if self._h11.their_state is h11.SWITCHED_PROTOCOL:
            yield data or h11.EndOfMessage()
            return
        self._h11.receive_data(data)
        while isinstance(event := self._h11.next_event(), h11.Event):
            if isinstance(event, h11.Data):
                yield bytes(event.data)
            elif isinstance(event, h11.EndOfMessage):
                self._tracking = False
                yield event
                return
            elif isinstance(event, h11.Response):
                self._awaiting_head = False
                head = Head.of(event)
                self._tracking = head.chunked and not self._h11.trailing_data[0]
                yield head
            elif isinstance(event, h11.InformationalResponse):
                self._interim_heads += 1
                if self._interim_heads > MAX_INTERIM_HEADS:
                    raise h11.RemoteProtocolError("too many interim heads")
                yield Head.of(event)
                if event.status_code == 101:
                    self._awaiting_head = False
                    yield self._h11.trailing_data[0]
            else:
                raise h11.RemoteProtocolError("closed before a response")
