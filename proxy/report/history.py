"""Keeps the finished requests, and what the worker did meanwhile. Times are seconds since the epoch."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from time import monotonic, time

import msgspec

from proxy.exchange import MAX_LOGGED_CHOICES, Exchange
from proxy.report.groups import Group, Groups, is_always_grouped
from proxy.report.ring import Ring
from proxy.runtime.activity import Activity
from proxy.worker.lifecycle import StateChange

STEP_S = 5
STEPS = 180
Finished = tuple[float, Exchange]
"""A request, and when it ended."""

# A flood of one kind pushes out only its own kind.
_SIZES = {"requests": 10_000, "refusals": 10_000, "failures": 1000, "departures": 1000, "worker": 1000}
_MAX_PENDING = 10_000
_FILED_AT_ONCE = 250
_encode = msgspec.json.Encoder().encode
_RECORD = msgspec.json.Decoder(Finished)
_CHANGE = msgspec.json.Decoder(StateChange)


class Point(Activity):
    outcomes: dict[str, int] = msgspec.field(default_factory=dict)
    """Of the requests that ended in this step."""
    live: int = 0
    """The most that were open at once."""

    def count(self, outcome: str, requests: int = 1) -> None:
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + requests


class ChartSeries:
    """The last quarter of an hour in steps of five seconds, for the page's charts."""

    def __init__(self) -> None:
        self._points: dict[int, Point] = {}

    def at(self, now: float) -> Point:
        start = int(now // STEP_S * STEP_S)
        if (point := self._points.get(start)) is None:
            # On both sides, since the clock can be set back.
            self._points = {at: old for at, old in self._points.items() if abs(start - at) < STEPS * STEP_S}
            point = self._points[start] = Point()
        return point

    def take(self) -> list[tuple[int, Point]]:
        points, self._points = list(self._points.items()), {}
        return points

    def add(self, points: list[tuple[int, Point]]) -> None:
        for at, more in points:
            point = self.at(at)
            point.add(more)
            point.live = max(point.live, more.live)
            for outcome, requests in more.outcomes.items():
                point.count(outcome, requests)

    def describe(self, now: float) -> dict[str, object]:
        points = ((at, self._points[at]) for at in sorted(self._points) if 0 <= now - at < STEPS * STEP_S)
        return {
            "step_s": STEP_S,
            "span_s": STEPS * STEP_S,
            "now": now,
            "points": [{"at": at} | msgspec.structs.asdict(point) for at, point in points],
        }


class Recent(msgspec.Struct):
    """What an old relay has noted, on its way to the leading one."""

    outcomes: dict[str, int]
    first_tokens: int
    first_token_s: float
    failures: list[Finished] = []
    others: list[Finished] = []
    groups: dict[str, Group] = {}
    points: list[tuple[int, Point]] = []


class Reach(msgspec.Struct):
    """How many of one kind are kept, and when the oldest ended."""

    count: int
    since: float | None


def _went_wrong(exchange: Exchange) -> bool:
    return exchange.outcome != "completed" or bool(exchange.findings)


def _records(lines: Iterable[bytes]) -> Iterator[Finished]:
    for line in lines:
        with suppress(msgspec.ValidationError):  # a later release wrote it
            yield _RECORD.decode(line)


class History:
    """Only the leading relay files records. An old one holds its own until `take` hands them over."""

    def __init__(
        self, shared_descriptor: int, activity: Activity, worker_changes: Callable[[], Iterable[StateChange]]
    ) -> None:
        self._rings: dict[str, Ring] = {}
        start = 0
        for kind, lines in _SIZES.items():
            self._rings[kind] = ring = Ring(shared_descriptor, start, lines)
            start = ring.end
        self._worker_changes = worker_changes
        self._filed_change: StateChange | None = None
        self._pending: deque[Finished] = deque(maxlen=_MAX_PENDING)
        self._outcomes = Counter[str]()
        self._first_tokens, self._first_token_s = 0, 0.0
        self._is_leading = False
        self._activity = activity
        self.groups = Groups()
        self.series = ChartSeries()

    def set_leading(self, is_leading: bool) -> None:
        self.file()
        self._is_leading = is_leading

    def note(self, exchange: Exchange) -> None:
        self._outcomes[exchange.outcome or ""] += 1
        if exchange.ttft_s is not None:
            self._first_tokens += 1
            self._first_token_s += exchange.ttft_s
        self._pending.append((time(), exchange))
        if len(self._pending) >= _FILED_AT_ONCE:
            self.file()

    def advance(self, live: int) -> None:
        point = self.series.at(time())
        point.add(self._activity)
        point.live = max(point.live, live)
        self._activity.clear()
        self.file()

    def file(self) -> None:
        """Filing many at once costs far less than filing each as it ends."""
        if not self._is_leading:
            return
        lines = defaultdict[str, list[bytes]](list)
        while self._pending:
            at, exchange = record = self._pending.popleft()
            if exchange.finish_reasons:
                del exchange.finish_reasons[MAX_LOGGED_CHOICES:]
            self.series.at(at).count(exchange.outcome or "")
            line = _encode(record)
            for kind in self._sort(at, exchange):
                lines[kind].append(line)
        lines["worker"] = self._new_changes()
        # As under a limit on the size of files. The log has every request all the same.
        with suppress(OSError):
            for kind, of_kind in lines.items():
                if of_kind:
                    self._rings[kind].extend(of_kind)

    def _sort(self, at: float, exchange: Exchange) -> tuple[str, ...]:
        if is_always_grouped(exchange):
            self.groups.count(at, exchange)
            return ("refusals",) if exchange.outcome == "rejected" else ("requests", "departures")
        if self.groups.count_if_common(at, exchange):
            return ("refusals",) if exchange.reason else ("requests",)
        return ("requests", "failures") if _went_wrong(exchange) else ("requests",)

    def _new_changes(self) -> list[bytes]:
        changes = list(self._worker_changes())
        if not changes or changes[-1] is self._filed_change:
            return []
        self._filed_change = changes[-1]
        filed = set(chain.from_iterable(islice(self._rings["worker"].pages(), 2)))
        return [line for line in map(_encode, changes) if line not in filed]

    def take(self) -> Recent:
        """All since the last call."""
        self.advance(0)
        recent = Recent(dict(self._outcomes), self._first_tokens, self._first_token_s)
        recent.groups, recent.points = self.groups.by_name, self.series.take()
        while self._pending:
            record = self._pending.popleft()
            (recent.failures if _went_wrong(record[1]) else recent.others).append(record)
        self._outcomes, self.groups = Counter(), Groups()
        self._first_tokens, self._first_token_s = 0, 0.0
        return recent

    def add(self, recent: Recent) -> None:
        self._outcomes.update(recent.outcomes)
        self._first_tokens += recent.first_tokens
        self._first_token_s += recent.first_token_s
        self._pending += sorted([*recent.failures, *recent.others], key=lambda record: record[0])
        self.series.add(recent.points)
        for name, group in recent.groups.items():
            self.groups.add(name, group)

    async def find(self, wanted: str) -> list[Finished]:
        """Those with this request id or response id, newest first, up to a page of each kind."""
        self.file()
        written = b'_id":' + _encode(wanted)
        found: dict[bytes, None] = {}
        for kind in ("requests", "refusals", "failures", "departures"):
            lines: list[bytes] = []
            for page in self._rings[kind].pages(written):
                lines += page
                await asyncio.sleep(0)  # the whole search takes some milliseconds
                if len(lines) >= _FILED_AT_ONCE:
                    break
            found |= dict.fromkeys(lines)
        records = (one for one in _records(found) if wanted in (one[1].request_id, one[1].response_id))
        return sorted(records, key=lambda record: -record[0])

    def latest_failures(self, count: int) -> list[Finished]:
        self.file()
        records = _records(chain.from_iterable(self._rings["failures"].pages()))
        return list(islice((record for record in records if not self.groups.covers(*record)), count))

    def worker_changes(self) -> list[StateChange]:
        """Oldest first. They go further back than those that the lifecycle has."""
        self.file()
        changes = []
        for line in chain.from_iterable(self._rings["worker"].pages()):
            with suppress(msgspec.ValidationError):
                changes.append(_CHANGE.decode(line))
        return changes[::-1]

    def reach(self, kind: str) -> Reach:
        ring = self._rings[kind]
        oldest = next(_records(filter(None, [ring.oldest()])), None)
        return Reach(len(ring), oldest[0] if oldest else None)

    def totals(self) -> dict[str, object]:
        return {
            "at": monotonic(),
            "outcomes": dict(self._outcomes),
            "first_tokens": self._first_tokens,
            "first_token_s": self._first_token_s,
        }
