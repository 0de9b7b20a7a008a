"""Splits an event stream as the WHATWG standard says, whatever the reads that it came in."""

import re
from collections.abc import Callable
from typing import Protocol

from proxy.observe.budget import Allowance
from proxy.observe.findings import Findings
from proxy.observe.rules import DATA_PREFIX_MISSING, EMPTY_DATA, EVENT_TOO_LARGE

DONE = b"[DONE]"
MAX_EVENT_BYTES = 16 * 1024 * 1024
_BOM = b"\xef\xbb\xbf"
_LF, _CR = b"\n\r"
_MAX_NAME_BYTES = 128
_MAX_LONE_EVENT_BYTES = 8192
_START_OF_EVENT = re.compile(rb"(?:event: ([\w.]{1,128})\n)?data: (?=[{\[])")
# How JSON starts, on one line or several. `[note]: text` is only an unknown field.
_BARE_JSON = re.compile(rb'[ \t]*+[{\[][ \t]*+(?:[{}\[\]"]|\d++[,\]]|$)')


class EventSink(Protocol):
    """Takes the events that a `Splitter` finds."""

    def on_event(self, name: bytes, data: bytes) -> None: ...

    def on_error_field(self, value: bytes) -> None: ...


class Splitter:
    """Turns the chunks of an event stream into whole events."""

    __slots__ = (
        "_after_cr",
        "_allowance",
        "_block_at",
        "_data",
        "_findings",
        "_held_bytes",
        "_line_at",
        "_name",
        "_partial",
        "_skipping",
        "events",
        "offset",
        "saw_id",
    )

    def __init__(self, findings: Findings, allowance: Allowance) -> None:
        self._findings = findings
        self._allowance = allowance
        self.events = 0
        self.offset = 0
        self.saw_id = False
        self._line_at = 0
        self._block_at: int | None = None
        self._partial = bytearray()
        self._data: bytearray | None = None
        self._name = b""
        self._held_bytes = 0
        self._skipping = False
        self._after_cr = False

    @property
    def between_events(self) -> bool:
        return self._block_at is None and self._line_at == self.offset

    @property
    def open_event_at(self) -> int:
        """The offset up to which the stream is whole events and comments."""
        return self._line_at if self._block_at is None else self._block_at

    def feed(self, data: bytes, sink: EventSink) -> None:
        if not data or self.take_lone_event(data, sink):
            return
        if self._after_cr and data.startswith(b"\n"):
            data = data[1:]
            self.offset = self._line_at = self.offset + 1
        self._after_cr = data.endswith(b"\r")
        for piece in data.splitlines(keepends=True):
            line = piece.rstrip(b"\r\n")
            began_earlier = self._line_at < self.offset
            self.offset += len(piece)
            if len(line) == len(piece):
                self._hold(line)
                return
            # A line of any kind that passes the limit does so whether or not it came in one read.
            held = began_earlier or self._held_bytes + len(line) > MAX_EVENT_BYTES
            if held:
                self._hold(line)
                line = self._take_partial()
            if line or (held and self._skipping):
                self._read_line(line, sink)
            elif self._block_at is not None:
                self._end_block(sink)
            self._line_at = self.offset

    def pass_over(self, size: int, events: int = 1) -> None:
        """Counts whole events that the caller has read by itself."""
        self.events += events
        self.offset = self._line_at = self.offset + size

    def end(self, sink: EventSink, is_whole: Callable[[bytes], bool]) -> bool:
        """Returns whether the stream ended inside an event. `is_whole` may excuse a last blank line."""
        if self.between_events:
            self._findings.event, self._findings.offset = self.events + 1, self.offset
            return False
        line = self._take_partial()
        text = line if self._line_at else line.removeprefix(_BOM)
        unreadable = bool(text.strip()) and not text.startswith(b":") and not _BARE_JSON.match(text)
        if line:
            self._read_line(line, sink)
        if self._data is not None and is_whole(bytes(self._data)):
            self._end_block(sink)
            self._line_at = self.offset
            return False
        self._point_at_next_event()
        return unreadable or self._block_at is not None

    def take_lone_event(self, data: bytes, sink: EventSink) -> bool:
        """The usual read is one small JSON event, which needs no buffer. False if this is not one."""
        if self._block_at is not None or self._line_at != self.offset or len(data) > _MAX_LONE_EVENT_BYTES:
            return False
        start = _START_OF_EVENT.match(data)
        if not start or data[-1] != _LF or data.find(_LF, start.end()) != len(data) - 2 or _CR in data:
            return False
        self.events += 1
        self._findings.event, self._findings.offset = self.events, self.offset
        self.offset = self._line_at = self.offset + len(data)
        self._after_cr = False
        sink.on_event(start[1] or b"", data[start.end() : -2])
        return True

    def _take_partial(self) -> bytes:
        line = bytes(self._partial)
        self._partial = bytearray()
        self._release(len(line))
        return line

    def _hold(self, piece: bytes) -> None:
        if self._reserve(len(piece)):
            self._partial += piece

    def _reserve(self, size: int) -> bool:
        if self._skipping:
            return False
        too_large = self._held_bytes + size > MAX_EVENT_BYTES
        if not too_large and self._allowance.take(size):
            self._held_bytes += size
            return True
        self._block_at = self.open_event_at
        if too_large:
            self._point_at_next_event()
            self._findings.fire(EVENT_TOO_LARGE)
        self._skipping = True
        self._partial, self._data = bytearray(), None
        self._release(self._held_bytes)
        return False

    def _release(self, size: int) -> None:
        self._held_bytes -= size
        self._allowance.give_back(size)

    def _read_line(self, line: bytes, sink: EventSink) -> None:
        if self._skipping:
            return
        field, _, value = line.partition(b":")
        if not self._line_at:
            field = field.removeprefix(_BOM)
        value = value.removeprefix(b" ")
        if field == b"data":
            self._add_data(value, len(line))
        elif field in (b"event", b"id", b"retry"):
            self._block_at = self.open_event_at
            self.saw_id |= field == b"id"
            if field == b"event":
                self._name = value[:_MAX_NAME_BYTES]
        elif field == b"error":
            self._point_at_next_event()
            sink.on_error_field(value)
        elif _BARE_JSON.match(field):
            self._point_at_next_event()
            self._findings.fire(DATA_PREFIX_MISSING)

    def _add_data(self, value: bytes, line_bytes: int) -> None:
        if not self._reserve(line_bytes):
            return
        if self._data is None:
            self._block_at = self.open_event_at
            self._data = bytearray(value)
        else:
            self._data += b"\n" + value

    def _end_block(self, sink: EventSink) -> None:
        self._point_at_next_event()
        name, data = self._name, self._data
        self._name, self._data, self._block_at = b"", None, None
        self._release(self._held_bytes)
        if self._skipping or data is not None:
            self.events += 1
        if self._skipping:
            # Only now: an event that never ends reaches no client, and so satisfies no rule.
            self._findings.skipped_events, self._skipping = True, False
        elif data and not data.isspace():
            sink.on_event(name, bytes(data))
        else:
            self._findings.fire(EMPTY_DATA)
            if name == b"error":
                sink.on_error_field(b"")

    def _point_at_next_event(self) -> None:
        self._findings.event, self._findings.offset = self.events + 1, self.open_event_at
