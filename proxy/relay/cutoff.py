"""Where a stream must stop and end in an error, by what the observer has found in it. No I/O."""

import codecs
from dataclasses import dataclass

from proxy.exchange import IN_A_LOOP, UNFINISHED, Ending
from proxy.observe.observer import Observer
from proxy.observe.sse import DONE
from proxy.observe.stream import EventStream

EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
# An event that has outgrown this is passed on in pieces.
_MAX_HELD_EVENT_BYTES = 64 * 1024
_MAX_DONE_LINE_BYTES = 64


def cannot_hide_an_end(events: bytes) -> bool:
    """Whether these may reach the client before the observer has seen them, if nothing is held back."""
    return not events or (events.endswith(EVENT_ENDS) and events.find(DONE) < 0)


def _awaits_finish(stream: EventStream) -> bool:
    reader = stream.reader
    return bool(reader.dialect or reader.asked.any_dialect) and stream.end_at is None and not reader.finished


def _may_become_done(unsent: bytes) -> bool:
    """Whether its last line is `data: [DONE]`, or the start of that."""
    lines = unsent[-_MAX_DONE_LINE_BYTES:].translate(None, b" " + codecs.BOM_UTF8).split()
    return bool(lines) and (b"data:" + DONE).startswith(lines[-1])


@dataclass(frozen=True, slots=True)
class Cutoff:
    """A client takes `[DONE]` for success, so a stream that is unfinished must stop short of it."""

    is_strict: bool
    stops_loops: bool

    @property
    def judges_every_event(self) -> bool:
        return self.is_strict or self.stops_loops

    def split(self, observer: Observer, unsent: bytes, *, is_last: bool) -> tuple[int, Ending | None]:
        """How many bytes the client gets now, and what then ends the request, if anything.

        `unsent` is the end of all that the observer has seen.
        """
        stream, size = observer.stream, len(unsent)
        if stream is None:
            return size, None
        start = stream.splitter.offset - size
        whole = stream.splitter.open_event_at - start
        if observer.unfinished if self.is_strict else observer.lacks_finish:
            return max(0, whole if stream.end_at is None else stream.end_at - start), UNFINISHED
        if self.stops_loops and whole > 0 and observer.is_caught_in_loop:
            return whole, IN_A_LOOP
        if is_last or size - whole > _MAX_HELD_EVENT_BYTES:
            return size, None
        waits = self.judges_every_event or (_awaits_finish(stream) and _may_become_done(unsent))
        return max(0, whole) if waits else size, None
