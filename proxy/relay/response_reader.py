"""Turns the bytes of one worker connection into heads, body bytes and an end. No I/O."""

import functools
import re
from collections.abc import Iterator

import h11

MAX_HEAD_BYTES = 64 * 1024
CRLF = b"\r\n"

Head = h11.InformationalResponse | h11.Response
Part = Head | bytes | h11.EndOfMessage

_SIZE_LINE = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n")
_START_OF_SIZE_LINE = re.compile(rb"[1-9a-fA-F][0-9a-fA-F]{0,7}\r?")
_END_OF_REQUEST = h11.EndOfMessage()


@functools.cache
def _stand_in(method: str, upgrade: bool) -> h11.Request:
    """All that h11 must know of the request. The real head is written by us, as h11 would reorder it."""
    headers = [("Host", "worker"), ("Upgrade", "websocket")] if upgrade else [("Host", "worker")]
    return h11.Request(method=method, target="/", headers=headers)


class ResponseReader:
    """h11 reads everything but whole chunks with a plain size line, which cost 11 µs each through it.

    h11 is only bypassed from one chunk boundary to another, so it never notices. At the first thing
    that is not such a chunk (an extension, the last chunk, garbage) it takes over for good.
    """

    __slots__ = ("_awaiting_head", "_h11", "_held", "_owed_bytes", "_tracking", "between_chunks")

    def __init__(self, method: str, *, upgrade: bool) -> None:
        self._h11 = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._h11.send(_stand_in(method, upgrade))
        self._h11.send(_END_OF_REQUEST)
        self._awaiting_head = True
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
            yield from self._through_h11(head + blank_line)
        if data and self._tracking:
            yield from self._chunks(data)
        elif data:
            yield from self._through_h11(data)
        self.between_chunks = self._tracking and not self._owed_bytes and not self._held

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
        if _START_OF_SIZE_LINE.fullmatch(data, at):
            self._held = data[at:]
        elif at < len(data):
            self._tracking = self._owed_bytes > 0
            yield from self._through_h11(data[at:])

    def _through_h11(self, data: bytes) -> Iterator[Part]:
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
                self._tracking = is_chunked(event) and not self._h11.trailing_data[0]
                yield event
            elif isinstance(event, h11.InformationalResponse):
                yield event
                if event.status_code == 101:
                    self._awaiting_head = False
                    yield self._h11.trailing_data[0]
            else:
                raise h11.RemoteProtocolError("closed before a response")


def is_chunked(head: Head) -> bool:
    # h11 has refused every other transfer coding.
    return any(name == b"transfer-encoding" for name, _ in head.headers)
