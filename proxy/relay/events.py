"""Whole events, for the stages that change or hold back some of a stream. No I/O."""

import re
from typing import Literal, Protocol

import msgspec

from proxy.observe.budget import Allowance, Budget
from proxy.observe.findings import Findings
from proxy.observe.sse import DONE, Splitter

MAX_HELD_BYTES = 1024 * 1024
"""The most of an answer that is held back from its client. More is passed on as it is."""
_COMMENTS = re.compile(rb"(?:(?::[^\r\n]*+)?[\r\n])*+")
# The usual payload is one event with one line of data, which needs no splitter.
_USUAL = re.compile(rb"(:[^\r\n]*+\n)?((?:event: (?!error\n)[\w.]{1,128}\n)?data: (\{.*+)(?<=\})\n\n)")


class Event(msgspec.Struct, gc=False):
    """One event, or what lies between two."""

    raw: bytes
    data: bytes | None = None
    is_error: bool = False
    """By its name, or by a field called `error`."""
    is_piece: bool = False
    """It is only part of an event, which was too large to hold or never ended."""

    @classmethod
    def of(cls, data: bytes) -> "Event":
        return cls(b"data: %b\n\n" % data, data)

    @property
    def is_done(self) -> bool:
        return self.data is not None and self.data.strip() == DONE

    @property
    def is_comment(self) -> bool:
        return self.data is None and bool(_COMMENTS.fullmatch(self.raw))


class Stage(Protocol):
    """Turns events into events. It stands before the observer, which so judges what the client gets."""

    @property
    def end(self) -> Literal["whole", "lost"] | None:
        """Why the attempt is over, though the worker may go on sending."""

    def take(self, events: list[Event]) -> list[Event]: ...

    def release(self, now: float) -> list[Event]:
        """What it has held back for too long. At the answer's end, `now` is infinite."""


class Stages:
    """Cuts one attempt's stream into whole events, and passes those through each stage in turn."""

    __slots__ = (
        *("_events", "_findings", "_has_error", "_held", "_is_between_events", "_splitter", "_start"),
        *("all", "end"),
    )

    def __init__(self, stages: list[Stage]) -> None:
        self.all = stages
        self._findings = Findings()
        self._splitter = Splitter(self._findings, Allowance(Budget(MAX_HELD_BYTES)))
        self._held = bytearray()
        self._start = 0
        """Where in the splitter's stream the held bytes begin."""
        self._events: list[Event] = []
        self._has_error, self._is_between_events = False, True
        self.end: Literal["whole", "lost"] | None = None
        """That of the first stage that had one after the latest `take`."""

    @property
    def held_bytes(self) -> int:
        """Of the event that has yet to end."""
        return len(self._held)

    def take(self, payload: bytes) -> bytes:
        """What the client gets for it."""
        if self._is_between_events and (usual := _USUAL.fullmatch(payload)):
            comment, raw, data = usual.groups()
            events = [Event(comment), Event(raw, data)] if comment else [Event(raw, data)]
        else:
            events = self._split(payload)
        end = None
        for stage in self.all:
            events = stage.take(events)
            end = end or stage.end
        self.end = end
        return events[0].raw if len(events) == 1 else b"".join([event.raw for event in events])

    def release(self, now: float) -> bytes:
        return self._pass([], now)

    def take_rest(self, *, is_clean: bool) -> bytes:
        """For the end of the body."""
        if is_clean:
            self._splitter.end(self, lambda data: data.strip() == DONE)
        self._cut_at(self._splitter.offset, is_piece=True)
        events, self._events = self._events, []
        return self._pass(events, float("inf"))

    def on_event(self, name: bytes, data: bytes) -> None:
        is_piece = self._findings.offset < self._start
        self._cut_at(self._findings.offset)
        self._has_error |= name == b"error"
        self._cut_at(self._splitter.offset, None if is_piece else data, is_piece=is_piece)

    def on_error_field(self, value: bytes) -> None:
        self._has_error = True

    def _split(self, payload: bytes) -> list[Event]:
        self._held += payload
        self._splitter.feed(payload, self)
        self._is_between_events = self._splitter.between_events
        self._cut_at(self._splitter.open_event_at)
        if len(self._held) > MAX_HELD_BYTES:
            self._cut_at(self._splitter.offset, is_piece=True)
        events, self._events = self._events, []
        return events

    def _cut_at(self, offset: int, data: bytes | None = None, *, is_piece: bool = False) -> None:
        if (size := offset - self._start) > 0:
            self._events.append(Event(bytes(self._held[:size]), data, self._has_error, is_piece))
            del self._held[:size]
            self._start, self._has_error = offset, False

    def _pass(self, events: list[Event], now: float) -> bytes:
        for stage in self.all:
            events = stage.take(events) + stage.release(now)
        return b"".join([event.raw for event in events])
