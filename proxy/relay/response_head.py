"""A worker's response head, with all that the relay needs from it worked out once."""

import functools
import re
from typing import Self

import h11
import msgspec

from proxy.relay import headers

_MAX_WORKER_HEAD_BYTES = 64 * 1024
ID_PLACE = b"\0"  # h11 lets no head hold this
_MAX_REMEMBERED_BYTES = 1024
_LENGTH = re.compile(rb"\r\n[Cc]ontent-[Ll]ength: (\d{1,15})\r\n")
_ANY_LENGTH = b"987654321012345"


class Head(msgspec.Struct, frozen=True, gc=False):
    """The status and framing of a response, and its head as the client is to get it."""

    status: int
    chunked: bool
    event_stream: bool
    compressed: bool
    length: int | None
    lines: bytes
    """For the client, with ID_PLACE for the request id, and without this hop's headers or the blank line."""

    @property
    def is_final(self) -> bool:
        return self.status >= 200 or self.status == 101

    @property
    def ends_by_closing(self) -> bool:
        return self.length is None and not self.chunked

    @classmethod
    def of(cls, event: h11.InformationalResponse | h11.Response) -> Self:
        fields = event.headers.raw_items()
        # h11 has refused every other transfer coding, and lengths that are not one number.
        chunked = headers.value_of(fields, b"transfer-encoding") is not None
        length = None if chunked else headers.value_of(fields, b"content-length")
        first_line = b"HTTP/1.1 %d %b" % (event.status_code, event.reason)
        return cls(
            event.status_code,
            chunked,
            headers.is_event_stream(fields),
            headers.is_compressed(fields),
            int(length) if length else None,
            headers.serialize(first_line, headers.headers_for_client(fields, ID_PLACE))[:-2],
        )


def h11_reader(method: str, upgrade: bool) -> h11.Connection:
    """It is told all that it must know of the request. We write the real head, as h11 would reorder it."""
    connection = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_WORKER_HEAD_BYTES)
    fields = [("Host", "worker"), ("Upgrade", "websocket")] if upgrade else [("Host", "worker")]
    connection.send(h11.Request(method=method, target="/", headers=fields))
    connection.send(h11.EndOfMessage())
    return connection


def recall(data: bytes) -> Head | None:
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
    return Head(200, False, head.event_stream, head.compressed, int(digits), before + digits + after)


@functools.lru_cache(maxsize=64)
def _read(data: bytes) -> Head | None:
    connection = h11_reader("POST", upgrade=False)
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
