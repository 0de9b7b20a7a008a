"""The worker's slots, and the one queue for them. Only the leading relay's are in use."""

from collections import Counter
from time import monotonic

import msgspec

from proxy.gate.queue import Line, Queue, Waiter
from proxy.settings import Settings


class Doubt(msgspec.Struct, frozen=True):
    """Free slots that the queue does not get until the worker has shown life after `since`."""

    since: float
    withheld: int = 0
    is_total: bool = False
    """The worker counts as ready but is not, so the queue gets none."""


class Slots:
    """It answers each waiter as soon as that can be answered, and knows no timeouts."""

    def __init__(self, settings: Settings) -> None:
        self.max_inflight, self.max_queue = settings.max_inflight, settings.max_queue
        self.inflight = 0
        self.doubt: Doubt | None = None
        self._queue = Queue(settings.clients)
        self._second_attempts = Line()
        self._takes_requests = self._takes_second_attempts = False
        self._places = self.max_queue

    @property
    def queued(self) -> int:
        return len(self._queue) + len(self._second_attempts)

    def by_label(self) -> tuple[Counter[str], Counter[str]]:
        """The requests that hold a slot and those that wait, by their callers' labels in the metrics."""
        inflight, label_of = Counter[str](), self._queue.callers.label_of
        for caller, count in self._queue.inflight.items():
            inflight[label_of(caller)] += count
        return inflight, Counter(label_of(each.caller) for each in (*self._queue, *self._second_attempts))

    def open_to(self, *, requests: bool, second_attempts: bool, on_demand: bool) -> None:
        self._takes_requests, self._takes_second_attempts = requests, second_attempts
        # Those that would have had a slot, if the worker were awake, wait as well.
        self._places = self.max_queue + (self.max_inflight if on_demand else 0)
        self._grant()

    def take(self, caller: str) -> bool:
        """Takes a slot if there is one that no waiter has a right to."""
        # Unless slots are withheld, whoever waits beside a free one is at its cap.
        is_free = self._takes_requests and self.inflight < self.max_inflight
        if not is_free or not self._queue.has_room(caller) or (self.doubt and self.queued):
            return False
        self.count(caller, 1)
        return True

    def join(self, waiter: Waiter, *, is_new: bool) -> None:
        """Only a new request can find the queue full. Any other has had its place, or goes ahead."""
        if is_new and self.take(waiter.caller):
            waiter.answer(True)
            return
        if is_new and len(self._queue) >= self._places:
            shed = self._queue.to_shed_for(waiter.caller) or waiter
            self._queue.discard(shed)
            shed.answer(False)
            if shed is waiter:
                return
        self._line_of(waiter).add(waiter)
        self._grant()

    def leave(self, waiter: Waiter) -> None:
        self._line_of(waiter).discard(waiter)

    def release(self, caller: str, *, doubting: bool) -> None:
        """A dying worker frees every slot, so a slot freed by its fault waits for a probe that passes."""
        self.count(caller, -1)
        if doubting and self._queue:
            doubt = self.doubt or Doubt(monotonic())
            self.doubt = Doubt(doubt.since, doubt.withheld + 1, doubt.is_total)
        self._grant()

    def count(self, caller: str, change: int) -> None:
        self.inflight += change
        self._queue.count(caller, change)

    def clear(self) -> Counter[str]:
        """For a relay that retires. Returns the slots that were taken, by caller."""
        taken, self.inflight = self._queue.inflight, 0
        self._queue, self._second_attempts = Queue(self._queue.callers), Line()
        return taken

    def _line_of(self, waiter: Waiter) -> Line | Queue:
        return self._second_attempts if waiter.is_second_attempt else self._queue

    def _grant(self) -> None:
        while self._has_free_slot() and (waiter := self._next()):
            self.leave(waiter)
            self.count(waiter.caller, 1)
            waiter.answer(True)

    def _has_free_slot(self) -> bool:
        if doubt := self.doubt:
            return not doubt.is_total and self.inflight + doubt.withheld < self.max_inflight
        return self.inflight < self.max_inflight

    def _next(self) -> Waiter | None:
        if self._takes_second_attempts:
            for waiter in self._second_attempts:
                if self._queue.has_room(waiter.caller):
                    return waiter
        return self._queue.next() if self._takes_requests else None
