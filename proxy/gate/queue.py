"""Who gets the next slot, and who gives way in a full queue. No I/O and no clock."""

import itertools
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from proxy.runtime.callers import Callers

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Waiter(Generic[T]):
    """One request in the queue."""

    caller: str
    came_at: float
    ticket: T


Line = OrderedDict[Waiter[T], None]
"""Oldest first."""
Rank = tuple[int, int, float, int, str]
"""A priority, a count of requests, a time, a tie-breaker, and the caller."""


@dataclass(slots=True)
class _Share(Generic[T]):
    """One caller's waiting requests, and where it stands in the two rankings."""

    number: int
    line: Line[T] = field(default_factory=OrderedDict)
    turn: Rank | None = None
    place: Rank | None = None


def _insert(line: Line[T], waiter: Waiter[T]) -> None:
    """Nearly always it came last. One that must wait again goes near the front."""
    is_last = not line or next(reversed(line)).came_at <= waiter.came_at
    earlier = (
        [] if is_last else list(itertools.takewhile(lambda other: other.came_at <= waiter.came_at, line))
    )
    line[waiter] = None
    for each in () if is_last else (waiter, *reversed(earlier)):
        line.move_to_end(each, last=False)


def _replace(ranking: list[Rank], old: Rank | None, new: Rank | None) -> Rank | None:
    if old is not None:
        del ranking[bisect_left(ranking, old)]
    if new is not None:
        insort(ranking, new)
    return new


class Queue(Generic[T]):
    """Without terms for the callers it is first come, first served, and keeps no rankings."""

    def __init__(self, callers: Callers) -> None:
        self.callers = callers
        self.inflight = Counter[str]()
        """By caller. One with nothing at the worker has no entry."""
        self._arrivals: Line[T] = OrderedDict()
        self._shares: dict[str, _Share[T]] = {}
        self._numbers = itertools.count()
        self._turns: list[Rank] = []
        """The callers that are under their caps. The first one is next."""
        self._places: list[Rank] = []
        """All that wait. The last one is worst placed."""

    def __len__(self) -> int:
        return len(self._arrivals)

    def __iter__(self) -> Iterator[Waiter[T]]:
        return iter(self._arrivals)

    def set_callers(self, callers: Callers) -> None:
        waiters = list(self._arrivals)
        self.callers, self._shares, self._turns, self._places = callers, {}, [], []
        self._arrivals.clear()
        for waiter in waiters:
            self.add(waiter)

    def priority_of(self, caller: str) -> int:
        return self.callers.terms_of(caller).priority or 0

    @property
    def worst_priority(self) -> int:
        return self._places[-1][0] if self._places else 0

    def has_room(self, caller: str, elsewhere: int = 0) -> bool:
        """Whether it is under its cap, with that many more of its requests in other relays."""
        cap = self.callers.terms_of(caller).max_inflight if self.callers.entries else None
        return cap is None or self.inflight[caller] + elsewhere < cap

    def is_waiting(self, caller: str) -> bool:
        return caller in self._shares

    def count(self, caller: str, change: int) -> None:
        """One of its requests has taken a slot, or has left one."""
        if count := self.inflight.get(caller, 0) + change:
            self.inflight[caller] = count
        else:
            self.inflight.pop(caller)
        if caller in self._shares:
            self._rank(caller)

    def add(self, waiter: Waiter[T]) -> None:
        _insert(self._arrivals, waiter)
        if self.callers:
            share = self._shares.get(waiter.caller) or _Share[T](next(self._numbers))
            self._shares[waiter.caller] = share
            _insert(share.line, waiter)
            self._rank(waiter.caller)

    def discard(self, waiter: Waiter[T]) -> None:
        if waiter in self._arrivals:
            del self._arrivals[waiter]
            if self.callers:
                del self._shares[waiter.caller].line[waiter]
                self._rank(waiter.caller)

    def oldest(self) -> Waiter[T] | None:
        return next(iter(self._arrivals), None)

    def next(self, may_go: Callable[[str], bool] | None = None) -> Waiter[T] | None:
        """Of the best priority, the oldest request of the caller with the fewest at the worker."""
        if not self.callers.entries:
            return self.oldest()
        caller = next(filter(may_go or (lambda _: True), (turn[-1] for turn in self._turns)), None)
        return None if caller is None else next(iter(self._shares[caller].line))

    def to_shed_for(self, caller: str) -> Waiter[T] | None:
        """The newest request of the worst-placed caller. None if that would be this caller's new one."""
        if not self._places:
            return None
        priority, load, _, _, worst = self._places[-1]
        waiting = len(share.line) if (share := self._shares.get(caller)) else 0
        if (self.priority_of(caller), self.inflight[caller] + waiting + 1) >= (priority, load):
            return None
        return next(reversed(self._shares[worst].line))

    def _rank(self, caller: str) -> None:
        share, turn, place = self._shares[caller], None, None
        if line := share.line:
            priority, inflight = self.priority_of(caller), self.inflight[caller]
            place = priority, inflight + len(line), next(reversed(line)).came_at, share.number, caller
            if self.has_room(caller):
                turn = priority, inflight, next(iter(line)).came_at, share.number, caller
        else:
            del self._shares[caller]
        share.turn = _replace(self._turns, share.turn, turn)
        share.place = _replace(self._places, share.place, place)
