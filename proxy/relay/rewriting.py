"""The seam at which the worker's events can change: filters of whole events that settings turn on.

An early filter comes before the observer, which so judges what the client gets. A `Filter` comes after it,
and acts on its judgement.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from proxy.exchange import IN_A_LOOP, UNFINISHED, Ending, Exchange
from proxy.observe.observer import Observer
from proxy.relay.feed import Feed
from proxy.relay.response_reader import Parts
from proxy.settings import Settings

# An event that has outgrown this is passed on in pieces. It is none of those that a filter looks for.
MAX_HELD_BYTES = 64 * 1024


class EarlyFilter(Protocol):
    """Made for one response."""

    def filter(self, parts: Parts) -> Parts:
        """What the response gets in place of one read."""

    def filter_payload(self, payload: bytes) -> bytes:
        """The same, for a read that is one small chunk of the body."""

    def conclude(self, exchange: Exchange) -> None:
        """Adds what only the filter knows to the request's record."""


class Filter(Protocol):
    """Made for one response, with that response's observer."""

    def rewrite(self, events: bytes, offset: int) -> tuple[bytes, Ending | None]:
        """What the client gets in place of these events, and what then ends the request, if anything.

        The observer has seen the events already. `offset` is where they start in the worker's stream.
        """


MakeFilter = Callable[[Observer], Filter]


class Strict:
    """STRICT: a stream that ends unfinished loses its terminal event, so that the client raises."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def rewrite(self, events: bytes, offset: int) -> tuple[bytes, Ending | None]:
        stream = self._observer.stream
        if stream is None or not self._observer.unfinished:
            return events, None
        whole_at = stream.splitter.open_event_at if stream.end_at is None else stream.end_at
        return events[: max(0, whole_at - offset)], UNFINISHED


class StopLoops:
    """STOP_LOOPS: ends a stream that is caught in a loop, which frees its place on the GPU."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def rewrite(self, events: bytes, offset: int) -> tuple[bytes, Ending | None]:
        stream = self._observer.stream
        if not (events and stream and self._observer.is_caught_in_loop):
            return events, None
        # The start of an event that is too large to hold may come last.
        return events[: max(0, stream.splitter.open_event_at - offset)], IN_A_LOOP


def filters_for(settings: Settings) -> Sequence[MakeFilter]:
    """With none, no Rewriter is made, and nothing stands between the read and the write."""
    wanted = ((Strict, settings.strict), (StopLoops, settings.stop_loops))
    return [make for make, is_on in wanted if is_on]


class Rewriter:
    """Holds an event back until it is whole, and then passes it through the filters."""

    __slots__ = ("_feed", "_filters", "_held", "_offset", "between_events", "byte_count")

    def __init__(self, feed: Feed, filters: Sequence[MakeFilter]) -> None:
        self._feed = feed
        self._filters = [make(feed.observer) for make in filters]
        self.byte_count = 0
        """Of all that it has passed on."""
        self._held = bytearray()
        self._offset = 0
        self.between_events = True
        """From the client's side."""

    def rewrite(self, payload: bytes, *, last: bool) -> tuple[bytes, Ending | None]:
        """The feed must have had `payload`, since its observer is what finds the events' ends."""
        self._held += payload
        stream, offset, size = self._feed.observer.stream, self._offset, len(self._held)
        whole_bytes = stream.splitter.open_event_at - offset if stream else -1
        if stream and not last and size - whole_bytes <= MAX_HELD_BYTES:
            size = max(0, whole_bytes)
        events, ending = bytes(self._held[:size]), None
        del self._held[:size]
        self._offset += size
        for event_filter in self._filters:
            events, filter_ending = event_filter.rewrite(events, offset)
            ending = ending or filter_ending
        # A filter that ends the stream stops at an event's start, which helps unless that was passed on.
        stopped_at_start = ending is not None and (self.between_events or bool(events))
        self.between_events = stopped_at_start or (ending is None and size == whole_bytes)
        self.byte_count += len(events)
        return events, ending
