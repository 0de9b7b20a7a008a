"""A fixed number of slots at the worker, and a bounded queue for them."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from proxy.exchange import DRAINING, NOT_READY, QUEUE_FULL, QUEUE_TIMEOUT, EndedError, Ending
from proxy.gate.queue import Queue, Waiter
from proxy.runtime.callers import Callers
from proxy.runtime.ledger import Holding, Ledger, Turn
from proxy.settings import Settings

_AHEAD: Turn = (-math.inf, 0)
_NOBODY: Turn = (math.inf, 0)

Ticket = asyncio.Future[Ending | None]
"""It is resolved with None when its request is given a slot."""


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
        self._second_attempts: dict[Waiter[Ticket], None] = {}
        self._waiters = Queue[Ticket](settings.clients)

    @property
    def queued(self) -> int:
        return len(self._waiters) + len(self._second_attempts)

    @property
    def callers(self) -> Callers:
        return self._waiters.callers

    def set_callers(self, callers: Callers) -> None:
        if callers != self.callers:
            self._waiters.set_callers(callers)

    def priority_of(self, caller: str) -> int:
        return self._waiters.priority_of(caller)

    def by_label(self) -> tuple[dict[str, int], dict[str, int]]:
        """The requests that hold a slot and those that wait, by their callers' labels in the metrics."""
        inflight, label_of = Counter[str](), self.callers.label_of
        for caller, count in self._waiters.inflight.items():
            inflight[label_of(caller)] += count
        waiters = (*self._waiters, *self._second_attempts)
        return dict(inflight), dict(Counter(label_of(waiter.caller) for waiter in waiters))

    def _would_queue(self, caller: str) -> bool:
        if not self._ready or self.inflight >= self.max_inflight or not self._waiters.has_room(caller):
            return True
        # Requests that only wait for their own caps hold nobody up.
        return self.queued > 0 and bool(self._refuses or self._withheld or self._next())

    @property
    def is_shared(self) -> bool:
        return self._ledger is not None

    def share_through(self, ledger: Ledger | None) -> None:
        """While there is a ledger, other relays' requests count against the limits too."""
        if ledger and not self._ledger:
            ledger.write_callers(self._waiters.inflight)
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

    def enter_at_once(self, caller: str, *, needs_slot: bool) -> bool | None:
        """Returns whether a slot was taken, or None if the request must call `enter_queue`."""
        self.check()
        if self._ready and not needs_slot:
            return False
        return True if not self._would_queue(caller) and self._take_slot(caller, None) else None

    async def enter_queue(self, caller: str) -> None:
        """Returns with a slot taken, even for a request that needs none and was only held."""
        if self._is_queue_full(caller):
            if (shed := self._waiters.to_shed_for(caller)) is None:
                raise EndedError(QUEUE_FULL)
            self._resolve(shed, QUEUE_FULL)
        await self._wait(caller, time.monotonic())

    def _is_queue_full(self, caller: str) -> bool:
        queued = len(self._waiters)
        # We cannot shed another relay's requests, so those must not lock out a caller that is better placed.
        if self._ledger and (not self.callers or self._waiters.is_waiting(caller)):
            priority = self.priority_of(caller)
            others = self._ledger.others_slots()
            queued += sum(holding.queued for holding in others if holding.worst_priority <= priority)
        # Those that would have had a slot, if the worker were awake, wait as well.
        return queued >= self.max_queue + (self.max_inflight if self.on_demand else 0)

    def _take_slot(self, caller: str, turn: Turn | None) -> bool:
        """With other relays, it first writes its claim, and then sees whether theirs leave room for it."""
        self._count(caller, 1)
        if (ledger := self._ledger) is None:
            return True
        self._publish(ledger)
        turn = turn or (self.priority_of(caller), time.monotonic())
        taken = sum(
            holding.inflight + (holding.queued if holding.next_turn < turn else 0)
            for holding in ledger.others_slots()
        )
        is_under_cap = self._waiters.has_room(caller, ledger.others_inflight_of(caller) - 1)
        if is_under_cap and self.inflight + self._withheld + taken <= self.max_inflight:
            return True
        self._count(caller, -1)
        self._publish(ledger)
        return False

    def _count(self, caller: str, change: int) -> None:
        self.inflight += change
        self._waiters.count(caller, change)
        if self._ledger:
            self._ledger.count_caller(caller, change)

    def _publish(self, ledger: Ledger) -> None:
        # Another relay may hear a moment before we do that the worker is back.
        waiter = self._next(once_ready=True)
        turn = self._turn_of(waiter) if waiter else _NOBODY
        ledger.write_slots(Holding(self.inflight, self.queued, turn, self._waiters.worst_priority))

    def _turn_of(self, waiter: Waiter[Ticket]) -> Turn:
        return (
            _AHEAD if waiter in self._second_attempts else (self.priority_of(waiter.caller), waiter.came_at)
        )

    async def reenter(self, caller: str, came_at: float, *, had_slot: bool) -> None:
        """For a request that could not reach the worker. It gets its old place back, even in a full queue."""
        if had_slot:
            self._count(caller, -1)
        self.check()
        self.distrust()
        await self._wait(caller, came_at)

    async def enter_ahead(self, caller: str) -> None:
        """Takes a slot for a second attempt. No limit of the queue applies, so the caller bounds the wait."""
        waiter = Waiter[Ticket](caller, 0, asyncio.get_running_loop().create_future())
        self._second_attempts[waiter] = None
        await self._until_resolved(waiter)

    def distrust(self) -> None:
        """The worker counts as ready but is not, so no slot is given out until `trust`."""
        self._withhold(self.max_inflight)
        if not self._refuses:
            self._refuses, self._ready_changed_at = True, time.monotonic()

    async def _wait(self, caller: str, came_at: float) -> None:
        waiter = Waiter[Ticket](caller, came_at, asyncio.get_running_loop().create_future())
        self._waiters.add(waiter)
        await self._until_resolved(waiter)

    async def _until_resolved(self, waiter: Waiter[Ticket]) -> None:
        """Returns with a slot taken."""
        if self.queued == 1:
            self._on_waiting()
        self.admit()
        try:
            ending = await waiter.ticket
        except asyncio.CancelledError:
            self._remove(waiter)
            if not waiter.ticket.cancelled() and waiter.ticket.result() is None:
                self.release(waiter.caller)
            raise
        finally:
            if self._ledger:
                self._publish(self._ledger)
        if ending:
            raise EndedError(ending)

    def release(self, caller: str, *, doubting: bool = False) -> None:
        """A dying worker frees every slot, so a slot freed by its fault waits for a probe that passes."""
        self._count(caller, -1)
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
        else:
            self.admit()

    def set_draining(self, draining: bool) -> None:
        self.draining = draining
        while draining and (waiter := self._waiters.oldest()):
            self._resolve(waiter, DRAINING)

    def sweep(self, now: float) -> None:
        if self._ledger:
            self._publish(self._ledger)
        hold_s, queue_s = self._settings.hold_timeout_s, self._settings.queue_timeout_s
        if self.on_demand:
            hold_s = max(hold_s, self._settings.start_timeout_s)
        limit_s, ending = (
            (queue_s, QUEUE_TIMEOUT) if self._ready and not self._refuses else (hold_s, self.not_ready)
        )
        while waiter := self._waiters.oldest():
            came_at = max(waiter.came_at, self._woke_at)
            # Each limit counts from the last change of readiness; their sum bounds a worker that flaps.
            if now < min(max(came_at, self._ready_changed_at) + limit_s, came_at + hold_s + queue_s):
                return
            self._resolve(waiter, ending)

    def admit(self) -> None:
        """Gives the free slots to the queue."""
        while self.inflight + self._withheld < self.max_inflight and (waiter := self._next()):
            if not waiter.ticket.cancelled() and not self._take_slot(waiter.caller, self._turn_of(waiter)):
                break
            self._resolve(waiter, None)
        if self._ledger:
            self._publish(self._ledger)

    def _next(self, *, once_ready: bool = False) -> Waiter[Ticket] | None:
        if self._second_attempts and (self._takes_second_attempts or once_ready):
            for waiter in self._second_attempts:
                if self._has_room(waiter.caller):
                    return waiter
        if not (self._ready or once_ready) or not self._waiters:
            return None
        return self._waiters.next(self._has_room if self._ledger else None)

    def _has_room(self, caller: str) -> bool:
        return self._waiters.has_room(caller, self._ledger.others_inflight_of(caller) if self._ledger else 0)

    def _remove(self, waiter: Waiter[Ticket]) -> None:
        self._second_attempts.pop(waiter, None)
        self._waiters.discard(waiter)

    def _resolve(self, waiter: Waiter[Ticket], ending: Ending | None) -> None:
        self._remove(waiter)
        if not waiter.ticket.cancelled():
            waiter.ticket.set_result(ending)
