"""The way of the usual event: from the worker's socket to the client's in one call."""

import asyncio
import os
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from proxy.observe.sse import DONE
from proxy.relay.chunks import EVENT_CHUNK_ENDS, SIZE_LINES, SMALL_CHUNK_BYTES, frame
from proxy.relay.feed import BATCH_SIZES, Feed
from proxy.relay.rewriting import Filter


class Outlet(NamedTuple):
    """The connection of a client that gets chunks in the framing that they came in."""

    descriptor: int
    wire: asyncio.Transport


class Shortcut:
    """Does what the attempt, the response, the feed and the connection would do with one small chunk.

    Each event finds the processor's caches cold, so every object that it need not visit counts.
    """

    __slots__ = (
        "_backlog_bytes",
        "_batch_size",
        "_descriptor",
        "_feed",
        "_filters",
        "_is_closing",
        "_on_fault",
        "_payloads",
        "_times",
        "_wire",
        "is_open",
        "long_way",
    )

    def __init__(
        self, outlet: Outlet, feed: Feed, filters: list[Filter], on_fault: Callable[[Exception], None]
    ) -> None:
        self._filters = filters or None
        self._descriptor, self._wire = outlet
        self._is_closing, self._backlog_bytes = self._wire.is_closing, self._wire.get_write_buffer_size
        self._feed, self._payloads, self._times = feed, feed.payloads, feed.times
        self._batch_size = next(BATCH_SIZES)
        self._on_fault = on_fault
        self.is_open = False
        """Whether such a chunk may come this way now. The attempt sets this, and `long_way`."""
        self.long_way: Callable[[bytes], object] = len

    def take(self, data: bytes) -> None:
        size = len(data)
        if not (
            self.is_open
            and size < SMALL_CHUNK_BYTES
            and data.startswith(line := SIZE_LINES[size])
            and data.endswith(EVENT_CHUNK_ENDS)
            and data.find(DONE) < 0
        ):
            self.long_way(data)
            return
        try:
            payload = events = data[len(line) : -2]
            if self._filters is not None:
                for event_filter in self._filters:
                    if not (events := event_filter.filter_payload(events)):
                        return
                data = data if events is payload else frame(events)
            # A closed transport's descriptor may already be another client's.
            if self._is_closing() or self._backlog_bytes():
                self._feed.relay_chunk(data, events)
                return
            try:
                sent = os.write(self._descriptor, data)
            except OSError:
                sent = 0  # the transport meets the same error, and deals with it
            if sent != len(data):
                self._wire.write(data[sent:])
            self._times.append(monotonic())
            self._payloads.append(events)
            if len(self._payloads) >= self._batch_size:
                self._batch_size = next(BATCH_SIZES)
                self._feed.observe_batch()
        except Exception as error:  # noqa: BLE001  # the response logs it
            self._on_fault(error)
