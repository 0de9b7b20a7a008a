"""Collects what is relayed, and shows it to the observer in batches.

Its answers are up to date unless they say otherwise, so no caller has to flush it.
"""

import itertools
from time import monotonic

from proxy.observe.observer import Observer
from proxy.runtime.activity import Activity
from proxy.worker.evidence import Evidence

# The loop sleeps between events, so each finds the processor's caches cold, and observing a batch costs far
# less than observing its events one by one. An engine sends all streams their events at the same moment.
# With batches of one size, all of those would fall due together.
BATCH_SIZES = itertools.cycle(range(24, 49))
SMALL_CHUNK_BYTES = 2048


class Feed:
    """The observer's input, with the times of the last event and the last byte."""

    __slots__ = (
        "_activity",
        "_batch_size",
        "_byte_at",
        "_event_at",
        "_evidence",
        "_has_ended",
        "_observed_bytes",
        "_observer",
        "_waited_s",
        "is_event_stream",
        "payloads",
        "times",
    )

    def __init__(
        self,
        observer: Observer,
        evidence: Evidence | None,
        is_event_stream: bool,
        activity: Activity,
        waited_s: float,
    ) -> None:
        """`waited_s` is from the request's last byte until it was sent to the worker."""
        self._activity, self._waited_s = activity, waited_s
        self._observer = observer
        self._observed_bytes, self._has_ended = 0, False
        self._evidence = evidence
        self.is_event_stream = is_event_stream
        self.payloads: list[bytes] = []
        self.times: list[float] = []
        """These two are the next batch. The fast path adds to them as well, so they are never replaced."""
        self._batch_size = next(BATCH_SIZES)
        self._byte_at = self._event_at = monotonic()

    def add(self, payloads: list[bytes], size: int) -> None:
        """`size` is the sum of the payloads' lengths."""
        self.times += [monotonic()] * len(payloads)
        self.payloads += payloads
        if size >= SMALL_CHUNK_BYTES or len(self.payloads) >= self._batch_size:
            self.observe_batch()

    def end(self) -> None:
        """The body is whole, by its framing."""
        if not self._has_ended:
            self._has_ended = True
            self.observer.end(clean=True)

    def take_turn(self) -> None:
        self._observe([], [self._byte_at])

    @property
    def unread_bytes(self) -> int:
        """What the observer keeps until its end has come: the open event, or all of a plain answer."""
        if stream := self._observer.stream:
            return stream.splitter.offset - stream.splitter.open_event_at
        return 0 if self.is_event_stream else self._observed_bytes

    @property
    def observer(self) -> Observer:
        if self.payloads:
            self.observe_batch()
        return self._observer

    @property
    def _observer_of_start(self) -> Observer:
        """For what is settled by the first output. Asking that of every stream must not read every batch."""
        return self._observer if self._observer.timing.outputs else self.observer

    @property
    def response_id(self) -> str | None:
        return self._observer_of_start.response_id

    @property
    def seen_id(self) -> str | None:
        """This and `ttft_s` may lag by a sweep, since a thousand streams may begin at once."""
        return self._observer.response_id

    @property
    def ttft_s(self) -> float | None:
        wait_s = self._observer.timing.wait_s
        return None if wait_s is None else self._waited_s + wait_s

    @property
    def byte_count(self) -> int:
        return self._observed_bytes + sum(map(len, self.payloads))

    @property
    def has_output(self) -> bool:
        return self._observer_of_start.timing.outputs > 0

    def no_event_since(self, then: float) -> bool:
        if self._event_at <= then and self.payloads:
            self.observe_batch()
        return self._event_at <= then

    @property
    def last_event_at(self) -> float:
        if self.payloads:
            self.observe_batch()
        return self._event_at

    def no_byte_since(self, then: float) -> bool:
        return (self.times[-1] if self.times else self._byte_at) <= then

    def observe_older_than(self, then: float) -> None:
        """Bounds how late the hang watch learns of output. The first output is not kept waiting."""
        if self.times and (self.times[0] <= then or not self._observer.timing.outputs):
            self.observe_batch()

    def note_heartbeat(self, now: float) -> None:
        self._byte_at = now

    def excuse_pause(self, paused_s: float, now: float) -> None:
        """Time spent waiting for the client is no silence of the worker's."""
        self.observer.timing.resumed(paused_s, now)
        self._byte_at, self._event_at = now, min(self._event_at + paused_s, now)

    def begin_again(self, evidence: Evidence | None, now: float) -> None:
        """For a second attempt. The client has felt the wait for it, so that counts as a gap."""
        self.observer.timing.resumed(0, now)
        self._evidence, self._event_at = evidence, now

    def observe_batch(self) -> None:
        payloads, times = self.payloads.copy(), self.times.copy()
        self.payloads.clear()
        self.times.clear()
        self._batch_size = next(BATCH_SIZES)
        self._observed_bytes += sum(map(len, payloads))
        self._observe(payloads, times)

    def _observe(self, payloads: list[bytes], times: list[float]) -> None:
        """With no payloads, the observer goes on with what it has put off."""
        observer = self._observer
        stream, outputs = observer.stream, observer.timing.outputs
        events = stream.splitter.events if stream else 0
        if payloads:
            observer.feed(payloads, times)
        else:
            observer.take_turn()
        self._byte_at = times[-1]
        if stream:
            self._activity.events += stream.splitter.events - events
            if not outputs and observer.timing.wait_s is not None:
                self._activity.note_first_token(self._waited_s + observer.timing.wait_s)
        # In a stream that is not being read, any byte may be an event.
        if stream is None or stream.splitter.events != events:
            self._event_at = times[-1]
            unread = self.is_event_stream and (stream is None or stream.reader.dialect is None)
            # Without a dialect, any event passes for output unless it might be an error.
            guessed = unread and not any(b"error" in payload for payload in payloads)
            if self._evidence and (guessed or observer.timing.outputs != outputs):
                self._evidence.output_at = max(self._evidence.output_at, times[-1])
