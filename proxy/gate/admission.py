"""A fixed number of slots at the worker, and a bounded first-come queue for them."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

from proxy.exchange import DRAINING, NOT_READY, EndedError, Ending, refusal
from proxy.runtime.ledger import Holding, Ledger
from proxy.settings import Settings

_QUEUE_TIMEOUT = Ending(
    "tailrace",
    "queue_timeout",
    503,
    "The request waited too long for a place at the worker. "
    "Retry, or raise TAILRACE_MAX_INFLIGHT or TAILRACE_QUEUE_TIMEOUT.",
)

Line = OrderedDict[asyncio.Future[Ending | None], float]
"""Each waiter, with the time that it came. It is resolved with None when it is given a slot."""


class Admission:
    """Hands out the worker's slots, and queues the requests that must wait for one."""

    def __init__(self, settings: Settings, on_waiting: Callable[[], None] = lambda: None) -> None:
        """`on_waiting` is called when the queue stops being empty."""
        self._settings = settings
        self._on_waiting = on_waiting
        self._ledger: Ledger | None = None
        self.max_inflight, self.max_queue = settings.max_inflight, settings.max_queue
        self.inflight = 0
        self.draining = False
        self.holds = settings.hold_timeout_s > 0
        """Whether requests may wait for a worker that is not ready."""
        self.on_demand = False
        """The worker is idle or waking, and requests wait for as long as it may take to start."""
        self._woke_at = float("-inf")
        self.not_ready = NOT_READY
        self._withheld = 0  # free slots that the queue does not get yet
        self._doubted_at = 0.0
        self._refuses = False  # the worker does, though it still counts as ready
        self.worker_is_ready = self._holding = self._ready = self._is_changing = False
        self._ready_changed_at = 0.0
        self.worker_lost_at = float("-inf")
        self.is_restarting = False
        """The worker still serves, but only to finish what it has."""
        self._takes_second_attempts = False
        self._second_attempts: Line = OrderedDict()
        self._waiters: Line = OrderedDict()

    @property
    def queued(self) -> int:
        return len(self._waiters) + len(self._second_attempts)

    @property
    def would_queue(self) -> bool:
        return (
            not self._ready
            or bool(self._waiters or self._second_attempts)
            or self.inflight >= self.max_inflight
        )

    @property
    def is_shared(self) -> bool:
        return self._ledger is not None

    def share_through(self, ledger: Ledger | None) -> None:
        """While there is a ledger, other relays' requests count against the limits too."""
        self._ledger = ledger
        self.admit()

    def check_worker(self) -> None:
        if not self.worker_is_ready:
            raise EndedError(self.not_ready)

    def check_trusted(self) -> None:
        """For a request that must not be held for a worker that is down, or may be."""
        if not self._ready or self._refuses:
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
        if not self.would_queue and (self._ledger is None or self._claim(self._ledger, time.monotonic())):
            self.inflight += 1
            return True
        if self._is_queue_full():
            raise refusal(
                503,
                "overloaded",
                "The worker is busy and the queue is full. "
                "Retry shortly, or raise TAILRACE_MAX_INFLIGHT or TAILRACE_MAX_QUEUE.",
            )
        await self._wait(time.monotonic())
        return True

    def _is_queue_full(self) -> bool:
        others = sum(holding.queued for holding in self._ledger.others_slots()) if self._ledger else 0
        # Those that would have had a slot, if the worker were awake, wait as well.
        return len(self._waiters) + others >= self.max_queue + (self.max_inflight if self.on_demand else 0)

    def _claim(self, ledger: Ledger, came_at: float) -> bool:
        """Whether a slot is left once the other relays' earlier waiters have had theirs."""
        self._publish(ledger, claimed=1)
        taken = sum(
            holding.inflight + (holding.queued if holding.first_came_at < came_at else 0)
            for holding in ledger.others_slots()
        )
        if self.inflight + self._withheld + taken < self.max_inflight:
            return True
        self._publish(ledger)
        return False

    def _publish(self, ledger: Ledger, claimed: int = 0) -> None:
        first_came_at = next(iter((self._second_attempts or self._waiters).values()), 0)
        ledger.write_slots(Holding(self.inflight + claimed, self.queued, first_came_at))

    async def reenter(self, came_at: float, *, had_slot: bool) -> None:
        """For a request that could not reach the worker. It gets its old place back, even in a full queue."""
        self.inflight -= had_slot
        self.check()
        self.distrust()
        await self._wait(came_at)

    async def enter_ahead(self) -> None:
        """Takes a slot for a second attempt. No limit of the queue applies, so the caller bounds the wait."""
        waiter: asyncio.Future[Ending | None] = asyncio.get_running_loop().create_future()
        self._second_attempts[waiter] = 0  # before all that other relays have queued, too
        self._on_waiting()
        self.admit()
        await self._until_resolved(waiter, self._second_attempts)

    def distrust(self) -> None:
        """The worker counts as ready but is not, so no slot is given out until `trust`."""
        self._withhold(self.max_inflight)
        if not self._refuses:
            self._refuses, self._ready_changed_at = True, time.monotonic()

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
        if self._ledger:
            self._publish(self._ledger)
        if len(self._waiters) == 1:
            self._on_waiting()
        await self._until_resolved(waiter, self._waiters)

    async def _until_resolved(self, waiter: asyncio.Future[Ending | None], line: Line) -> None:
        try:
            ending = await waiter
        except asyncio.CancelledError:
            line.pop(waiter, None)
            if not waiter.cancelled() and waiter.result() is None:
                self.release()
            raise
        finally:
            if self._ledger:
                self._publish(self._ledger)
        if ending:
            raise EndedError(ending)

    def release(self, *, doubting: bool = False) -> None:
        """A dying worker frees every slot, so a slot freed by its fault waits for a probe that passes."""
        self.inflight -= 1
        if doubting and self._waiters:
            self._withhold(1)
        self.admit()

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
            self.admit()

    def set_ready(self, ready: bool, why_not: str = "", *, on_demand: bool = False) -> None:
        if self.on_demand and not on_demand:
            self._woke_at = time.monotonic()
        self.on_demand, self.holds = on_demand, on_demand or self._settings.hold_timeout_s > 0
        if ready and not self.worker_is_ready:
            self._withheld, self._refuses = 0, False
        if self.worker_is_ready and not ready:
            self.worker_lost_at = time.monotonic()
        self.worker_is_ready = ready
        self.not_ready = (
            replace(NOT_READY, message=f"The worker is not ready. {why_not}") if why_not else NOT_READY
        )
        self._update()

    def set_holding(self, holding: bool, *, restarting: bool = False) -> None:
        """Keeps requests in the queue, as if the worker were not ready."""
        self._holding, self.is_restarting = holding, restarting
        self._update()

    @contextmanager
    def changed_at_once(self) -> Iterator[None]:
        """The end of a hold must not let the queue in, if the worker goes out of service with it."""
        self._is_changing = True
        try:
            yield
        finally:
            self._is_changing = False
            self._update()

    def _update(self) -> None:
        if self._is_changing:
            return
        self._takes_second_attempts = self.worker_is_ready and not self.is_restarting
        if (ready := self.worker_is_ready and not self._holding) != self._ready:
            self._ready = ready
            self._ready_changed_at = time.monotonic()
            self.admit()
            self.sweep(self._ready_changed_at)
        elif self._second_attempts:
            self.admit()

    def set_draining(self, draining: bool) -> None:
        self.draining = draining
        while draining and self._waiters:
            self._resolve_first(self._waiters, DRAINING)

    def sweep(self, now: float) -> None:
        if self._ledger:
            self._publish(self._ledger)
        hold_s, queue_s = self._settings.hold_timeout_s, self._settings.queue_timeout_s
        if self.on_demand:
            hold_s = max(hold_s, self._settings.start_timeout_s)
        limit_s, ending = (
            (queue_s, _QUEUE_TIMEOUT) if self._ready and not self._refuses else (hold_s, self.not_ready)
        )
        while self._waiters:
            came_at = max(next(iter(self._waiters.values())), self._woke_at)
            # Each limit counts from the last change of readiness; their sum bounds a worker that flaps.
            if now < min(max(came_at, self._ready_changed_at) + limit_s, came_at + hold_s + queue_s):
                return
            self._resolve_first(self._waiters, ending)

    def admit(self) -> None:
        """Gives the free slots to the queue."""
        ledger = self._ledger
        while (line := self._next_line()) and self.inflight + self._withheld < self.max_inflight:
            if ledger and not self._claim(ledger, next(iter(line.values()))):
                break
            if self._resolve_first(line, None):
                self.inflight += 1
        if ledger:
            self._publish(ledger)

    def _next_line(self) -> Line | None:
        if self._second_attempts and self._takes_second_attempts:
            return self._second_attempts
        return self._waiters if self._ready else None

    def _resolve_first(self, line: Line, ending: Ending | None) -> bool:
        waiter, _ = line.popitem(last=False)
        if waiter.cancelled():
            return False
        waiter.set_result(ending)
        return True
