"""Tells a hung engine from a slow one: silent requests, still series, and a canary that fails.

Where the canary proves nothing, a much longer wait takes its place.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from proxy.runtime.tasks import first
from proxy.settings import Settings
from proxy.worker.evidence import LostTime, RequestKind, Traffic
from proxy.worker.lifecycle import Failure, Lifecycle
from proxy.worker.probes import Canary, Series, is_healthy
from proxy.worker.suspicion import Suspicion, Waits
from proxy.worker.table import Worker

T = TypeVar("T")

# A scheduler that spins without producing still passes /health_generate.
LIVELOCK_TIMEOUTS = 5
# Of the stall timeout. A lone request that is taken back sooner may never have reached the engine.
_SHORTEST_WAIT = 0.2
_LONGEST_PROBE = 0.7  # of the stall timeout that it is given


class StallClock:
    """How long the worker has owed output. It takes times as arguments and reads none."""

    def __init__(self, now: float, since: float | None = None) -> None:
        self.since = since
        self._settled_at = now
        self._wanted_at = float("-inf")

    def silent_s(self, now: float) -> float:
        return 0 if self.since is None else now - self.since

    def wanted_within(self, span_s: float, now: float) -> bool:
        return now - self._wanted_at <= span_s

    def note_progress(self, at: float) -> None:
        self._settled_at = max(self._settled_at, at)
        if self.since is not None and self.since < at:
            self.since = at if self._wanted_at > at else None

    def note_demand(self, at: float) -> None:
        """A client that gives up leaves the clock running, or impatient clients would hide a hang."""
        self._wanted_at = max(self._wanted_at, at)
        if self.since is None and at > self._settled_at:
            self.since = at

    def excuse(self, seconds: float, now: float) -> None:
        if self.since is not None:
            self.since = min(self.since + seconds, now)


class HangWatch:
    """Watches for a hang, from the moment one worker is ready until it fails."""

    def __init__(
        self,
        settings: Settings,
        worker: Worker,
        life: Lifecycle,
        traffic: Traffic,
        lost_s: LostTime,
        held: Suspicion,
    ) -> None:
        self._stall_s = settings.worker_stall_timeout_s
        self._idle_s = settings.idle_timeout_s
        self._worker = worker
        self._probes = worker.probes
        self._life = life
        self._traffic = traffic
        self._lost_s = lost_s
        self._excused_s = lost_s()
        self._held = held
        self._clock = StallClock(monotonic(), held.silent_since)
        self._series: Series | None = None
        self._counted_at = monotonic()
        self._series_at = self._canary_at = float("-inf")
        self._waiting: set[RequestKind] = set()
        """Who waits in this silence, or did last before giving up."""
        self.failed_canary: Canary | None = None

    async def until_hung(self) -> Failure:
        return await first(self._judge(), self._judge_ranks(), self._keep_time())

    async def _keep_time(self) -> Failure:
        """Goes on while a probe is out, so that what happens meanwhile is not missed."""
        while True:
            await self._tick()
            self._waited_s()
            silent_s = self._silent_s()
            if silent_s >= self._stall_s / 4:
                self._waiting = self._silent_since(monotonic()) or self._waiting
            else:
                self._waiting = set()
            if silent_s < self._stall_s:
                for kind in ("canary", "token"):
                    self._held.unanswered_since.pop(kind, None)
                self._life.trust("stall", "The worker makes progress, or is idle.")

    def _waited_s(self) -> float:
        """Adds the waits up, since clients give up before a single one is long enough.

        A wait that still goes on is not kept, since the worker may yet answer it with an error.
        """
        now, held, evidence = monotonic(), self._held, self._worker.evidence
        since, shortest_s = (
            min(self._traffic.silences(self._worker.id).values(), default=now),
            self._stall_s * _SHORTEST_WAIT,
        )
        was_held_up, self._counted_at = now - self._counted_at > self._stall_s, now
        self._note_life(now if was_held_up else evidence.output_at)
        for wait in evidence.take_abandoned():
            held.abandoned = held.abandoned.plus(*wait, shortest_s)
        return held.abandoned.plus(since, now, shortest_s).total_s

    def _silent_since(self, then: float) -> set[RequestKind]:
        return {kind for kind, since in self._traffic.silences(self._worker.id).items() if since <= then}

    def _note_life(self, at: float) -> None:
        if at > self._held.abandoned.life_at:
            self._held.abandoned = Waits(at)

    async def _tick(self) -> None:
        await asyncio.sleep(min(1, self._stall_s / 25))

    def _silent_s(self) -> float:
        now, lost_s, traffic = monotonic(), self._lost_s(), self._traffic
        self._clock.excuse(lost_s - self._excused_s, now)
        self._excused_s = lost_s
        self._clock.note_progress(self._worker.evidence.output_at)
        self._clock.note_demand(
            now if traffic.is_waiting(self._worker.id) else self._worker.evidence.abandoned_at
        )
        self._held.silent_since = self._clock.since
        return self._clock.silent_s(now)

    async def _ask(self, kind: str, probe: Callable[[float], Awaitable[T]]) -> T:
        """If a reload cut such a probe short, this one gets the time that was left."""
        now = monotonic()
        waited_s = now - self._held.unanswered_since.setdefault(kind, now)
        answer = await probe(max(self._stall_s - waited_s / _LONGEST_PROBE, self._stall_s / 10))
        self._held.unanswered_since.pop(kind, None)
        return answer

    async def _judge(self) -> Failure:
        stall_s = self._stall_s
        while True:
            await self._tick()
            silent_s, now = self._silent_s(), monotonic()
            canary_is_due = silent_s >= stall_s and now - self._canary_at >= stall_s / 2
            if canary_is_due or (silent_s >= stall_s / 4 and now - self._series_at >= stall_s / 4):
                await self._read_series()
            if canary_is_due and self._silent_s() >= stall_s and (failure := await self._send_canary()):
                return failure

    async def _judge_ranks(self) -> Failure:
        """One data-parallel rank can hang while the others produce output and move the series."""
        stall_s, held = self._stall_s, self._held
        while True:
            await self._tick()
            asked_at = monotonic()
            silent = self._silent_since(asked_at - stall_s)
            gave_up = self._worker.evidence.abandoned_at > asked_at - stall_s
            # A worker that is silent as a whole is for `_judge`.
            if not (silent or gave_up or held.rank_failing_since) or self._silent_s() >= stall_s:
                held.rank_failing_since = None
                held.unanswered_since.pop("rank", None)
                continue
            canary = await self._ask("rank", self._probes.health_generate)
            if not (canary and await self._blames_a_rank(canary, "stream" in silent)):
                held.rank_failing_since = None
            elif held.rank_failing_since is None:
                held.rank_failing_since = asked_at
            # One step of a healthy engine may take as long as the stall timeout.
            elif (failing_s := monotonic() - held.rank_failing_since) >= stall_s:
                self.failed_canary = canary
                return Failure(
                    "hung", f"Requests went without output; for {failing_s:.1f} s, {canary.evidence}."
                )
            await asyncio.sleep(asked_at + stall_s / 2 - monotonic())

    async def _blames_a_rank(self, canary: Canary, stream_is_silent: bool) -> bool:
        """Output shows that the worker lives, so only its own word counts against it."""
        if not canary.gave_cause or not (canary.names_rank or stream_is_silent):
            return False
        await self._read_series()
        if self._series and self._series.asleep:
            return False
        # The probe also times out in an API process that is too busy to read the engine's answer.
        return is_healthy(await self._probes.health(self._stall_s / 4))

    async def _read_series(self) -> None:
        earlier, earlier_at = self._series, self._series_at
        self._series_at = monotonic()
        series = await self._probes.series(min(5, self._stall_s / 10))
        if series is None:
            return
        self._series = series
        if series.asleep:
            self._clock.note_progress(monotonic())
            self._note_life(monotonic())
        elif earlier and series != earlier:
            # They moved at some time since the last reading. Taking the earliest keeps the verdict prompt.
            self._note_life(earlier_at)
            if series.progress != earlier.progress:
                self._clock.note_progress(earlier_at)

    async def _send_canary(self) -> Failure | None:
        stall_s, clock = self._stall_s, self._clock
        self._canary_at = monotonic()
        series = (
            "its progress series stand still"
            if self._series and self._series.progress
            else "it shows no series"
        )
        if clock.wanted_within(stall_s / 2, self._canary_at):
            self._life.doubt(
                "stall", f"Requests have had no output for {self._silent_s():.1f} s, and {series}."
            )
        canary = await self._ask("canary", self._probes.canary)
        if canary.result in ("passed", "asleep"):
            self._note_life(monotonic())
        if (
            canary.result == "passed"
            and not canary.generated
            and self._silent_s() >= LIVELOCK_TIMEOUTS * stall_s
        ):
            canary = await self._ask("token", self._probes.generate)
        if canary.result == "failed" or self._has_waited_out(canary):
            await self._read_series()
            if not canary.gave_cause and await self._probes.is_paused(min(5, stall_s / 10)):
                clock.note_progress(monotonic())
                self._note_life(monotonic())
        if self._has_waited_out(canary):
            self.failed_canary = canary
            waited = f"Requests have waited {self._waited_s():.1f} s with no output"
            return Failure("hung", f"{waited}; {series}; {canary.evidence}, which proves nothing.")
        silent_s = self._silent_s()
        wanted = clock.wanted_within(stall_s, monotonic())
        if canary.result != "failed":
            if canary.result == "asleep" or (canary.result == "passed" and canary.generated) or not wanted:
                clock.note_progress(monotonic())
        elif wanted and silent_s >= self._patience_s(canary):
            self.failed_canary = canary
            return Failure("hung", f"No output for {silent_s:.1f} s; {series}; {canary.evidence}.")
        return None

    def _has_waited_out(self, canary: Canary) -> bool:
        return canary.proves_nothing and self._waited_s() >= max(self._stall_s, self._idle_s)

    def _patience_s(self, canary: Canary) -> float:
        """A completion waits behind plain requests that fill the worker. Only counters show those at work."""
        cannot_tell = canary.generated and not (self._series and self._series.counts_steps)
        if cannot_tell and self._waiting == {"plain"}:
            return max(self._stall_s, self._idle_s)
        return self._stall_s
