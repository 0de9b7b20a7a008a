"""Takes each finished request to the history's file, and keeps in memory what `/status` shows of the past.

Every relay writes its own requests, from a thread. Times are seconds since the epoch.
"""

import asyncio
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic, time
from typing import NamedTuple, TypeVar

import msgspec

from proxy.exchange import MAX_LOGGED_CHOICES, Exchange, JsonObject, Query
from proxy.report.groups import Group, Groups, is_always_grouped
from proxy.report.history_file import Delivery, HistoryError, HistoryFile, RelayCrash
from proxy.report.series import STEP_S, STEPS, ChartSeries, Point
from proxy.report.store import EventKind, Finished, Kind, Store
from proxy.runtime.activity import Activity
from proxy.runtime.threads import Errands
from proxy.runtime.values import counted
from proxy.worker.lifecycle import StateChange

T = TypeVar("T")

_FILED_AT_ONCE = 500
_USER_GROUPS = 8
"""A batch for each user would cost a small request a tenth more. One for all would slow a search for one."""
_MAX_UNWRITTEN = 20_000
_KEPT_FAILURES, _KEPT_CHANGES, _KEPT_CRASHES = 200, 50, 10
_OPEN_FOR_S = 0.6
"""So that with a sweep's delay, a request is in the file when it is a second old."""
_ENDED_WITHIN_S, _LOG_WAITS_S = 0.02, 0.25
_ROUND_S = 1
_READ_S, _FLUSH_S, _CLOSE_S = 4, 0.5, 2


class Recent(msgspec.Struct):
    """What an old relay has noted for `/status`, on its way to the leading one."""

    outcomes: dict[str, int]
    first_tokens: int
    first_token_s: float
    failures: list[Finished] = []
    groups: dict[str, Group] = {}
    points: list[tuple[int, Point]] = []


class Surroundings(NamedTuple):
    activity: Activity
    worker_changes: Callable[[], Iterable[StateChange]]
    open_requests: Callable[[float, dict[float, Finished]], dict[float, Finished]]
    """Those that began by a time, by `started_at`. It is given its last answer, to use again."""
    on_lost: Callable[[Exchange], None]
    on_dropped: Callable[[int], None]


class History:
    """Nothing touches the file until this relay leads."""

    def __init__(self, file: HistoryFile, around: Surroundings) -> None:
        self._file, self._around = file, around
        self._at_once = min(_FILED_AT_ONCE, file.budget_bytes // 2**16)
        self._errands = Errands("history")
        self._pending: list[Finished] = []
        self._writing: deque[tuple[Future[bool], int]] = deque()
        self._unwritten = self._dropped = 0
        self._news: deque[Callable[[], None]] = deque()
        """From the thread, for the loop to do."""
        self._open: dict[float, Finished] = {}
        self._soon: asyncio.TimerHandle | None = None
        self._ends_filed: threading.Event | None = None
        self._round_at = self._filed_at = 0.0
        self._looking: Future[None] | None = None
        self._filed_change: StateChange | None = None
        self._filed_points: dict[int, bytes] = {}
        self._is_leading = self._is_loaded = False
        self._outcomes = Counter[str]()
        self._first_tokens, self._first_token_s = 0, 0.0
        self._failures: deque[Finished] = deque(maxlen=_KEPT_FAILURES)
        self._earlier_changes: list[StateChange] = []
        self._crashes: list[RelayCrash] = []
        self.groups = Groups()
        self.series = ChartSeries()

    def set_leading(self, is_leading: bool) -> None:
        if is_leading:
            # After a reload, the relay before this one has brought the charts.
            self._looking = self._errands.submit(partial(self._look, with_points=not self.series))
        self._is_leading = is_leading

    async def close(self) -> None:
        dropped = self._dropped
        if self._looking and not self._looking.done():  # it may have taken a dead relay's requests
            await self.flush()
        self._take_news()
        self.file(regardless=self._points() != self._filed_points)
        with suppress(TimeoutError):
            await self._errands.ask(self._file.close, _CLOSE_S)
        self._errands.close()
        self._collect()
        if lost := self._unwritten + self._dropped - dropped:
            self._file.note_problem(
                f"The last {counted(lost, 'request')} could not be stored before the stop."
            )

    # Writing.

    def note(self, exchange: Exchange) -> None:
        self._outcomes[exchange.outcome or ""] += 1
        if exchange.ttft_s is not None:
            self._first_tokens += 1
            self._first_token_s += exchange.ttft_s
        self._pending.append((time(), exchange))
        # Until the file knows of its end, a crash would have it recorded as lost.
        if exchange.started_at in self._open:
            del self._open[exchange.started_at]
            if self._soon is None:
                delay_s = max(0, self._filed_at + _ENDED_WITHIN_S - monotonic())
                self._soon = asyncio.get_running_loop().call_later(delay_s, self.file)
                self._ends_filed = threading.Event()
        if len(self._pending) >= self._at_once:
            self.file()

    def wait_for_ends(self) -> None:
        """Blocks the log's thread. After a crash, a request that the file has as open is logged again."""
        if ends_filed := self._ends_filed:
            ends_filed.wait(_LOG_WAITS_S)
            ends_filed.set()  # a slow disk delays each line only once

    def advance(self, live: int) -> None:
        point, now = self.series.at(time()), monotonic()
        point.add(self._around.activity)
        point.live = max(point.live, live)
        self._around.activity.clear()
        self._take_news()
        known, is_round = self._open, now >= self._round_at
        self._open = self._around.open_requests(now - _OPEN_FOR_S, known)
        has_news = self._open != known
        if is_round and self._file.is_behind:
            self._file.is_behind, self._filed_change, self._filed_points, has_news = False, None, {}, True
        is_due = is_round and (bool(self._open) or self._points() != self._filed_points)
        self.file(regardless=has_news or is_due)
        if is_round:
            self._round_at = now + _ROUND_S
            if self._is_leading and (self._looking is None or self._looking.done()):
                self._looking = self._errands.submit(self._look)

    def file(self, *, regardless: bool = False) -> None:
        """Filing many at once costs far less than filing each as it ends."""
        if soon := self._soon:
            soon.cancel()
            self._soon, self._filed_at = None, monotonic()
        self._collect()
        batches, events = self._take_batches(), self._new_changes()
        if not (batches or events or regardless):
            return
        filed, self._filed_points = self._filed_points, self._points()
        events += [
            ("point", at, msgspec.Raw(data)) for at, data in self._filed_points.items() - filed.items()
        ]
        delivery = Delivery(batches, events, self._open.copy())
        has_room = self._unwritten < _MAX_UNWRITTEN
        if has_room and (done := self._errands.submit(partial(self._file.write, delivery))):
            self._writing.append((done, delivery.requests))
            self._unwritten += delivery.requests
            if soon and (ends_filed := self._ends_filed):
                done.add_done_callback(lambda _: ends_filed.set())
        else:
            self._file.note_problem("The disk is too slow to take every request.")
            self._file.is_behind = True
            self._drop(delivery.requests)

    async def flush(self) -> None:
        self.file()
        with suppress(TimeoutError):
            await self._errands.ask(lambda: None, _FLUSH_S)

    def _take_batches(self) -> list[tuple[Kind, list[Finished]]]:
        alike = defaultdict[tuple[Kind, *tuple[object, ...]], list[Finished]](list)
        pending, self._pending = self._pending, []
        for record in pending:
            at, one = record
            if one.finish_reasons:
                del one.finish_reasons[MAX_LOGGED_CHOICES:]
            alike[
                self._sort(at, one),
                at // STEP_S,  # which also keeps a batch within its quarter of an hour
                one.client or one.peer,
                hash(one.user) % _USER_GROUPS,
                one.outcome,
                one.reason,
                tuple(one.findings) if one.findings else None,
            ].append(record)
        for some in alike.values():
            at, one = some[0]
            self.series.at(at).count(
                one.reason if one.reason == "worker_5xx" else one.outcome or "", len(some)
            )
        return sorted(
            ((traits[0], some) for traits, some in alike.items()), key=lambda batch: batch[1][-1][0]
        )

    def _sort(self, at: float, exchange: Exchange) -> Kind:
        if exchange.outcome == "completed" and not exchange.findings:
            self.groups.count_sound()
            return "answers"
        if is_always_grouped(exchange):
            self.groups.count(at, exchange)
            return "refusals" if exchange.outcome == "rejected" else "departures"
        if not (is_common := self.groups.count_if_common(at, exchange)):
            self._failures.append((at, exchange))
        if exchange.reason == "operator":
            return "cancels"
        if is_common:
            return "refusals" if exchange.reason else "answers"
        return "failures"

    def _new_changes(self) -> list[tuple[EventKind, float, object]]:
        changes = list(self._around.worker_changes()) if self._is_leading else []
        if not changes or changes[-1] is self._filed_change:
            return []
        since, self._filed_change = self._filed_change.at if self._filed_change else 0, changes[-1]
        # The worker's own words can hold a prompt.
        return [("worker", one.at, replace(one, worker_error=None)) for one in changes if one.at >= since]

    def _points(self) -> dict[int, bytes]:
        """They change with every event, so by themselves they are written only once in a round."""
        latest = self.series.latest() if self._is_leading else []
        return {at: msgspec.json.encode((at, point)) for at, point in latest}

    def _collect(self) -> None:
        while self._writing and self._writing[0][0].done():
            done, requests = self._writing.popleft()
            self._unwritten -= requests
            if error := done.exception():
                self._file.note_problem(f"Requests could not be stored: {type(error).__name__}.")
            if error or not done.result():
                self._drop(requests)

    def _drop(self, requests: int) -> None:
        if requests:
            self._dropped += requests
            self._around.on_dropped(requests)

    # What earlier relays have left. The first runs in the thread.

    def _look(self, *, with_points: bool = False) -> None:
        def load(store: Store) -> Callable[[], None]:
            return partial(
                self._restore,
                store.search(Query(), _KEPT_FAILURES, "failures"),
                store.events("point", tuple[int, Point], STEPS) if with_points else [],
                store.events("worker", StateChange, _KEPT_CHANGES),
                store.events("relay_crash", RelayCrash, _KEPT_CRASHES),
            )

        if not self._is_loaded:
            with suppress(HistoryError):
                self._news.append(self._file.use(load))
                self._is_loaded = self._file.is_on_disk
        self._news.extend(partial(self._report_lost, *found) for found in self._file.take_lost())

    def _take_news(self) -> None:
        while self._news:
            self._news.popleft()()

    def _restore(
        self,
        failures: list[Finished],
        points: list[tuple[int, Point]],
        changes: list[StateChange],
        crashes: list[RelayCrash],
    ) -> None:
        self._add_failures(failures)
        self.series.add([(at, point) for at, point in points if 0 <= time() - at < (STEPS - 1) * STEP_S])
        self._earlier_changes, self._crashes = changes, crashes

    def _report_lost(self, crash: RelayCrash, lost: list[Finished]) -> None:
        self._crashes = [*self._crashes, crash][-_KEPT_CRASHES:]
        self.file()
        for at, exchange in sorted(lost, key=lambda record: record[0]):
            self._around.on_lost(exchange)
            self._outcomes[exchange.outcome or ""] += 1
            self._pending.append((at, exchange))
        self.file()

    def _add_failures(self, more: list[Finished]) -> None:
        distinct = {(at, one.started_at): (at, one) for at, one in (*more, *self._failures)}
        self._failures = deque(map(distinct.__getitem__, sorted(distinct)), _KEPT_FAILURES)

    # Between relays.

    def take(self) -> Recent:
        """All since the last call."""
        self.advance(0)
        recent = Recent(dict(self._outcomes), self._first_tokens, self._first_token_s, list(self._failures))
        recent.groups, recent.points = self.groups.by_name, self.series.take()
        self._failures.clear()
        self._outcomes, self.groups = Counter(), Groups()
        self._first_tokens, self._first_token_s = 0, 0.0
        return recent

    def add(self, recent: Recent) -> None:
        self._outcomes.update(recent.outcomes)
        self._first_tokens += recent.first_tokens
        self._first_token_s += recent.first_token_s
        self._add_failures(recent.failures)
        self.series.add(recent.points)
        for name, group in recent.groups.items():
            self.groups.add(name, group)

    # Reading.

    async def read(self, job: Callable[[Store], T]) -> T:
        """It sees every request that has ended in this relay. Raises HistoryError."""
        self.file()
        try:
            return await self._errands.ask(partial(self._file.use, job), _READ_S)
        except TimeoutError:
            raise HistoryError(f"The history's disk gave no answer within {_READ_S} s.") from None

    @property
    def problem(self) -> str | None:
        return self._file.problem

    def latest_failures(self, count: int) -> list[Finished]:
        self.file()
        return [record for record in reversed(self._failures) if not self.groups.covers(*record)][:count]

    def worker_changes(self) -> list[StateChange]:
        """The latest, oldest first. They go back beyond this start of tailrace."""
        own = list(self._around.worker_changes())
        earlier = [one for one in self._earlier_changes if not own or one.at < own[0].at]
        return [*earlier, *own][-max(len(own), _KEPT_CHANGES) :]

    def describe(self) -> JsonObject:
        return {
            "file": self._file.path and str(self._file.path),
            "problem": self._file.problem,
            "dropped": self._dropped,
            "relay_crashes": [msgspec.structs.asdict(crash) for crash in reversed(self._crashes)],
        }

    def totals(self) -> dict[str, object]:
        return {
            "at": monotonic(),
            "outcomes": dict(self._outcomes),
            "first_tokens": self._first_tokens,
            "first_token_s": self._first_token_s,
        }
