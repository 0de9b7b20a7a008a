"""Tells a hung engine from a slow one: silent requests, still series, and a canary that fails.

Where the canary proves nothing, a much longer wait takes its place.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

import msgspec

from proxy.runtime.tasks import first
from proxy.settings import Settings
from proxy.worker.evidence import Evidence, LostTime, RequestKind, Traffic
from proxy.worker.lifecycle import Doubts, Failure
from proxy.worker.probes import Canary, Probes, Series, is_healthy

T = TypeVar("T")

# A scheduler that spins without producing still passes /health_generate.
LIVELOCK_TIMEOUTS = 5
# Of the stall timeout. A lone request that is taken back sooner may never have reached the engine.
_SHORTEST_WAIT = 0.2
_LONGEST_PROBE = 0.7  # of the stall timeout that it is given


class Waits(msgspec.Struct, frozen=True):
    """How long the worker has kept requests waiting since it last showed life. Overlaps count once."""

    life_at: float
    total_s: float = 0
    counted_until: float = 0
    spell: tuple[float, float] = (0, 0)
    """The latest stretch of waits with no break between them."""

    def plus(self, since: float, until: float, shortest_s: float) -> "Waits":
        """A spell counts once it has lasted for `shortest_s`."""
        since = max(since, self.life_at)
        if until <= since:
            return self
        if since <= self.spell[1] and until >= self.spell[0]:
            since, until = min(since, self.spell[0]), max(until, self.spell[1])
        if until - since < shortest_s or until < self.counted_until:
            return msgspec.structs.replace(self, spell=(since, until))
        # A long wait can reach back over spells that were counted, and the gaps between them.
        total_s = max(self.total_s + until - max(since, self.counted_until), until - since)
        return Waits(self.life_at, total_s, until, (since, until))


class Silence(msgspec.Struct):
    """What points to a hang so far. Times are from `time.monotonic`."""

    since: float | None = None
    """Since when the worker has owed output."""
    unanswered_since: dict[str, float] = msgspec.field(default_factory=dict)
    """For each kind of canary that is out."""
    abandoned: Waits = msgspec.field(default_factory=lambda: Waits(monotonic()))
    rank_failing_since: float | None = None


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


class HangCheck:
    """The part of `Health` that looks for a hang, from the moment a worker is ready until it fails."""

    def __init__(
        self,
        settings: Settings,
        worker_id: int,
        probes: Probes,
        evidence: Evidence,
        traffic: Traffic,
        doubts: Doubts,
        lost_s: LostTime,
        held: Silence,
    ) -> None:
        self._stall_s = settings.worker_stall_timeout_s
        self._idle_s = settings.idle_timeout_s
        self._worker_id = worker_id
        self._probes = probes
        self._evidence = evidence
        self._traffic = traffic
        self._doubts = doubts
        self._lost_s = lost_s
        self._excused_s = lost_s()
        self._held = held
        self._clock = StallClock(monotonic(), held.since)
        self._series: Series | None = None
        self._counted_at = monotonic()
        self._series_at = self._canary_at = float("-inf")
        self._waiting: set[RequestKind] = set()
        """Who waits in this silence, or did last before giving up."""

    async def until_hung(self) -> Failure:
        return await first(self._judge(), self._judge_ranks(), self._keep_time())

    async def _keep_time(self) -> Failure:
        """Goes on while a probe is out, so that what happens meanwhile is not missed."""
        while True:
            await self._tick()
            self._count_waits()
            silent_s = self._silent_s()
            if silent_s >= self._stall_s / 4:
                self._waiting = self._silent_since(monotonic()) or self._waiting
            else:
                self._waiting = set()
            if silent_s < self._stall_s:
                for kind in ("canary", "token"):
                    self._held.unanswered_since.pop(kind, None)
                self._doubts.trust("stall", "The worker makes progress, or is idle.")

    def _waited_s(self) -> float:
        """Adds the waits up, since clients give up before a single one is long enough.

        A wait that still goes on is not kept, since the worker may yet answer it with an error.
        """
        self._count_waits()
        now = monotonic()
        since = min(self._traffic.silences(self._worker_id, now).values(), default=now)
        return self._held.abandoned.plus(since, now, self._stall_s * _SHORTEST_WAIT).total_s

    def _count_waits(self) -> None:
        now, held, evidence = monotonic(), self._held, self._evidence
        was_held_up, self._counted_at = now - self._counted_at > self._stall_s, now
        self._note_life(now if was_held_up else evidence.output_at)
        for wait in evidence.take_abandoned():
            held.abandoned = held.abandoned.plus(*wait, self._stall_s * _SHORTEST_WAIT)

    def _silent_since(self, then: float) -> set[RequestKind]:
        return set(self._traffic.silences(self._worker_id, then))

    def _note_life(self, at: float) -> None:
        if at > self._held.abandoned.life_at:
            self._held.abandoned = Waits(at)

    async def _tick(self) -> None:
        await asyncio.sleep(min(1, self._stall_s / 25))

    def _silent_s(self) -> float:
        now, lost_s = monotonic(), self._lost_s()
        self._clock.excuse(lost_s - self._excused_s, now)
        self._excused_s = lost_s
        self._clock.note_progress(self._evidence.output_at)
        self._clock.note_demand(
            now if self._traffic.is_waiting(self._worker_id) else self._evidence.abandoned_at
        )
        self._held.since = self._clock.since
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
            gave_up = self._evidence.abandoned_at > asked_at - stall_s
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
                return _hung(
                    canary, f"Requests went without output; for {failing_s:.1f} s, {canary.evidence}."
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
            self._doubts.doubt(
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
            waited = f"Requests have waited {self._waited_s():.1f} s with no output"
            return _hung(canary, f"{waited}; {series}; {canary.evidence}, which proves nothing.")
        silent_s = self._silent_s()
        wanted = clock.wanted_within(stall_s, monotonic())
        if canary.result != "failed":
            if canary.result == "asleep" or (canary.result == "passed" and canary.generated) or not wanted:
                clock.note_progress(monotonic())
        elif wanted and silent_s >= self._patience_s(canary):
            return _hung(canary, f"No output for {silent_s:.1f} s; {series}; {canary.evidence}.")
        return None

    def _has_waited_out(self, canary: Canary) -> bool:
        return canary.proves_nothing and self._waited_s() >= max(self._stall_s, self._idle_s)

    def _patience_s(self, canary: Canary) -> float:
        """A completion waits behind plain requests that fill the worker. Only counters show those at work."""
        cannot_tell = canary.generated and not (self._series and self._series.counts_steps)
        if cannot_tell and self._waiting == {"plain"}:
            return max(self._stall_s, self._idle_s)
        return self._stall_s


def _hung(canary: Canary, evidence: str) -> Failure:
    if canary.proves_nothing:
        return Failure("hung", evidence, cleared_by="any_change")
    return Failure("hung", evidence, cleared_by="token" if canary.generated else "canary")
