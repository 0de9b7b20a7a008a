"""A fixed number of slots at the worker, and a bounded first-come queue for them."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import replace
from itertools import takewhile

from proxy.exchange import DRAINING, NOT_READY, EndedError, Ending, refusal
from proxy.settings import Settings

_QUEUE_TIMEOUT = Ending(
    "tailrace",
    "queue_timeout",
    503,
    "The request waited too long for a place at the worker. "
    "Retry, or raise TAILRACE_MAX_INFLIGHT or TAILRACE_QUEUE_TIMEOUT.",
)


class Admission:
    """Hands out the worker's slots, and queues the requests that must wait for one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.inflight = 0
        self.draining = False
        self.holds = settings.hold_timeout_s > 0
        """Whether requests may wait for a worker that is not ready."""
        self.not_ready = NOT_READY
        self._withheld = 0  # free slots that the queue does not get yet
        self._doubted_at = 0.0
        self._refuses = False  # the worker does, though it still counts as ready
        self.worker_is_ready = self._holding = self._ready = False
        self._ready_changed_at = 0.0
        # Each waiter, with the time that it came. It is resolved with None when it is given a slot.
        self._waiters: OrderedDict[asyncio.Future[Ending | None], float] = OrderedDict()

    @property
    def queued(self) -> int:
        return len(self._waiters)

    @property
    def would_queue(self) -> bool:
        return not self._ready or bool(self._waiters) or self.inflight >= self._settings.max_inflight

    def check_worker(self) -> None:
        if not self.worker_is_ready:
            raise EndedError(self.not_ready)

    def check(self) -> None:
        """Refuses what could not be admitted, so that its body need not be read."""
        if self.draining:
            raise EndedError(DRAINING)
        if not self.holds:
            self.check_worker()

    async def enter(self, *, needs_slot: bool) -> bool:
        """Returns whether a slot was taken. A held request takes one, since it leaves by the queue."""
        self.check()
        if self._ready and not needs_slot:
            return False
        if not self.would_queue:
            self.inflight += 1
            return True
        if len(self._waiters) >= self._settings.max_queue:
            raise refusal(
                503,
                "overloaded",
                "The worker is busy and the queue is full. "
                "Retry shortly, or raise TAILRACE_MAX_INFLIGHT or TAILRACE_MAX_QUEUE.",
            )
        await self._wait(time.monotonic())
        return True

    async def reenter(self, came_at: float, *, had_slot: bool) -> None:
        """For a request that could not reach the worker. It gets its old place back, even in a full queue."""
        self.inflight -= had_slot
        self.check()
        self._withhold(self._settings.max_inflight)
        if not self._refuses:
            self._refuses, self._ready_changed_at = True, time.monotonic()
        await self._wait(came_at)

    async def _wait(self, came_at: float) -> None:
        """Returns with a slot taken."""
        waiter: asyncio.Future[Ending | None] = asyncio.get_running_loop().create_future()
        is_last = not self._waiters or next(reversed(self._waiters.values())) <= came_at
        earlier = (
            [] if is_last else list(takewhile(lambda other: self._waiters[other] <= came_at, self._waiters))
        )
        self._waiters[waiter] = came_at
        for each in () if is_last else (waiter, *reversed(earlier)):
            self._waiters.move_to_end(each, last=False)
        try:
            ending = await waiter
        except asyncio.CancelledError:
            self._waiters.pop(waiter, None)
            if not waiter.cancelled() and waiter.result() is None:
                self.release()
            raise
        if ending:
            raise EndedError(ending)

    def release(self, *, doubting: bool = False) -> None:
        """A dying worker frees every slot, so a slot freed by its fault waits for a probe that passes."""
        self.inflight -= 1
        if doubting and self._waiters:
            self._withhold(1)
        self._admit()

    def _withhold(self, slots: int) -> None:
        if not self._withheld:
            self._doubted_at = time.monotonic()
        self._withheld += slots

    def trust(self, asked_at: float) -> None:
        """The worker has shown that it was at work after this time, by a probe or by an answer."""
        if self._withheld and asked_at >= self._doubted_at:
            if self._refuses:
                self._ready_changed_at = time.monotonic()
            self._withheld, self._refuses = 0, False
            self._admit()

    def set_ready(self, ready: bool, why_not: str = "") -> None:
        if ready and not self.worker_is_ready:
            self._withheld, self._refuses = 0, False
        self.worker_is_ready = ready
        self.not_ready = (
            replace(NOT_READY, message=f"The worker is not ready. {why_not}") if why_not else NOT_READY
        )
        self._update()

    def set_holding(self, holding: bool) -> None:
        """Keeps requests in the queue, as if the worker were not ready."""
        self._holding = holding
        self._update()

    def _update(self) -> None:
        if (ready := self.worker_is_ready and not self._holding) != self._ready:
            self._ready = ready
            self._ready_changed_at = time.monotonic()
            self._admit()
            self.sweep(self._ready_changed_at)

    def set_draining(self, draining: bool) -> None:
        self.draining = draining
        while draining and self._waiters:
            self._resolve_first(DRAINING)

    def sweep(self, now: float) -> None:
        hold_s, queue_s = self._settings.hold_timeout_s, self._settings.queue_timeout_s
        limit_s, ending = (
            (queue_s, _QUEUE_TIMEOUT) if self._ready and not self._refuses else (hold_s, self.not_ready)
        )
        while self._waiters:
            came_at = next(iter(self._waiters.values()))
            # Each limit counts from the last change of readiness; their sum bounds a worker that flaps.
            if now < min(max(came_at, self._ready_changed_at) + limit_s, came_at + hold_s + queue_s):
                return
            self._resolve_first(ending)

    def _admit(self) -> None:
        while self._ready and self._waiters and self.inflight + self._withheld < self._settings.max_inflight:
            if self._resolve_first(None):
                self.inflight += 1

    def _resolve_first(self, ending: Ending | None) -> bool:
        waiter, _ = self._waiters.popitem(last=False)
        if waiter.cancelled():
            return False
        waiter.set_result(ending)
        return True
