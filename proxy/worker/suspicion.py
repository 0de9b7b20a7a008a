"""What the watchers hold against a worker so far. The next relay gets it, or reloads would hide a hang."""

import msgspec


class Streak(msgspec.Struct):
    """Health probes that have failed in a row."""

    count: int = 0
    since: float = 0
    ways: set[str] = msgspec.field(default_factory=set)

    def add(self, way: str, asked_at: float) -> None:
        self.since = self.since if self.count else asked_at
        self.count += 1
        self.ways.add(way)


class Suspicion(msgspec.Struct):
    """Times are from `time.monotonic`."""

    silent_since: float | None = None
    """Since when the worker has owed output."""
    unanswered_since: dict[str, float] = msgspec.field(default_factory=dict)
    """For each kind of canary that is out."""
    waited_s: float = 0
    """How long requests have been kept waiting, in all, since the engine last showed life."""
    rank_failing_since: float | None = None
    failing: Streak = msgspec.field(default_factory=Streak)
    erring: Streak = msgspec.field(default_factory=Streak)
    """The end of `failing` that has no silence in it. Errors get less patience."""
