"""Cuts a stream into whole server-sent events, for the filters that hold some back or change them."""

import codecs
import re

MAX_HELD_BYTES = 1024 * 1024
"""The most that a filter holds back. More is passed on as it is."""
# Every blank line, with any mix of LF, CRLF and CR, has one of these in it.
_BLANK_LINES = (b"\n\n", b"\n\r", b"\r\r")
_COMMENTS = re.compile(rb"(?:(?::[^\r\n]*+)?[\r\n])*+")
_BLOCK = re.compile(rb".*?(?:\n\n|[\r\n]\r\n?)|.+", re.DOTALL)


class WholeEvents:
    """Holds half an event back until its other half comes. Its owner bounds `held`."""

    __slots__ = ("held",)

    def __init__(self) -> None:
        self.held = bytearray()

    def take(self, payload: bytes) -> bytes:
        """The events and comments that are whole now. Usually that is `payload` itself."""
        held = self.held
        if not held and payload[-2:] == b"\n\n":
            return payload
        start = max(0, len(held) - 1)
        held += payload
        last = max(held.rfind(blank_line, start) for blank_line in _BLANK_LINES)
        comments = _COMMENTS.match(held, last + 2 if last >= 0 else 0)
        end = comments.end() if comments else 0
        whole = bytes(held[:end])
        del held[:end]
        return whole

    def take_rest(self) -> bytes:
        rest, self.held = bytes(self.held), bytearray()
        return rest


def blocks_of(events: bytes) -> list[bytes]:
    """Each event or comment with its blank line. Joined, they are `events` again."""
    return _BLOCK.findall(events)


def fields_of(block: bytes) -> dict[bytes, bytes]:
    """An event's fields by name, with the lines of its `data` joined."""
    values: dict[bytes, list[bytes]] = {}
    for line in block.removeprefix(codecs.BOM_UTF8).splitlines():
        name, _, value = line.partition(b":")
        if name:
            values.setdefault(name, []).append(value.removeprefix(b" "))
    return {name: b"\n".join(lines) for name, lines in values.items()}


def event_of(data: bytes) -> bytes:
    return b"data: %b\n\n" % data
