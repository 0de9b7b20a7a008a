"""Runs the periodic jobs. One that fails is logged, and stops neither the others nor its own next run."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import NoReturn, Protocol, TypeVar

import structlog

from proxy.runtime.tasks import first

log = structlog.get_logger()

T = TypeVar("T")
Job = Callable[[float], object]
"""Is given the time."""

TICK_S = 0.05
_NOTICEABLE_S = 0.025
_SLICE_S = 0.0002
_SLICE_HOLDERS = 16  # between two looks at the clock
_RETRY_S = 1
_QUIET_S = 60


class LoopLag:
    """How late the event loop runs. Time that tailrace itself lost must never be blamed on the worker."""

    def __init__(self, tick_s: float, on_lag: Callable[[float], object]) -> None:
        self._on_lag = on_lag
        self._tick_s = tick_s
        self._due_at: float | None = None
        self._lost_s = 0.0

    def lost_s(self) -> float:
        """The sum of every noticeable lag, that of a tick which is overdue right now included."""
        overdue_s = 0 if self._due_at is None else monotonic() - self._due_at
        return self._lost_s + (overdue_s if overdue_s > _NOTICEABLE_S else 0)

    async def tick(self) -> float:
        """Sleeps for one tick, and returns by how much it overslept."""
        due_at = self._due_at = monotonic() + self._tick_s
        await asyncio.sleep(self._tick_s)
        self._lost_s, self._due_at = self.lost_s(), None
        self._on_lag(lag_s := max(0, monotonic() - due_at))
        return lag_s


class HasDeadlines(Protocol):
    def sweep(self, now: float) -> None: ...


class FaultLog:
    """Logs a job's exception once a minute, since the job may well fail on every run."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}

    def note(self, job: str, error: Exception) -> None:
        if (now := monotonic()) - self._logged_at.get(job, -_QUIET_S) >= _QUIET_S:
            self._logged_at[job] = now
            log.error("internal_error", job=job, exc_info=error)


async def retrying(watch: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """The result of a job that keeps its own time. After an exception, it is started again."""
    faults = FaultLog()
    while True:
        try:
            return await watch(*arguments)
        except Exception as error:  # noqa: BLE001  # it is logged
            faults.note(_name(watch), error)
        await asyncio.sleep(_RETRY_S)


def _name(job: object) -> str:
    return getattr(job, "__qualname__", type(job).__name__)


class Ticker:
    """Quick jobs run on every tick. The sweep, which reads every deadline, has a task to itself."""

    def __init__(self, lag: LoopLag, sweep_period_s: float) -> None:
        self._lag = lag
        self._sweep_period_s = sweep_period_s
        self._sweep_is_due = asyncio.Event()
        self._faults = FaultLog()
        self.each_tick: list[Job] = []
        self.each_sweep: list[Job] = []
        self.swept: list[Iterable[HasDeadlines]] = []

    async def run(self) -> NoReturn:
        await first(self._tick(), self._sweep())

    async def _tick(self) -> NoReturn:
        swept_at, put_off = monotonic(), False
        while True:
            lag_s = await self._lag.tick()
            self._run_all(self.each_tick)
            # After a pause of our own, what waits in the sockets is read before any deadline is.
            put_off = lag_s > self._sweep_period_s and not put_off
            if not put_off and monotonic() - swept_at > self._sweep_period_s * 0.9:
                swept_at = monotonic()
                self._run_all(self.each_sweep)
                self._sweep_is_due.set()

    def _run_all(self, jobs: list[Job]) -> None:
        now = monotonic()
        for job in jobs:
            try:
                job(now)
            except Exception as error:  # noqa: BLE001  # it is logged
                self._faults.note(_name(job), error)

    async def _sweep(self) -> NoReturn:
        while True:
            await self._sweep_is_due.wait()
            self._sweep_is_due.clear()
            for holders in self.swept:
                await self._sweep_in_slices(list(holders))

    async def _sweep_in_slices(self, holders: list[HasDeadlines]) -> None:
        """Ten thousand deadlines must not hold the streams up, nor wait for as many turns of a busy loop."""
        now = monotonic()
        slice_s = _SLICE_S
        for start in range(0, len(holders), _SLICE_HOLDERS):
            for holder in holders[start : start + _SLICE_HOLDERS]:
                try:
                    holder.sweep(now)
                except Exception as error:  # noqa: BLE001  # it is logged
                    self._faults.note(_name(holder.sweep), error)
            if (paused_at := monotonic()) - now > slice_s:
                await asyncio.sleep(0)
                now = monotonic()
                # The others have had a long turn, so a tenth of that more will not be felt.
                slice_s = max(_SLICE_S, (now - paused_at) / 10)
