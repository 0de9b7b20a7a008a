"""What the watchers hold against a worker so far. The next relay gets it, or reloads would hide a hang."""

from time import monotonic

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


class Suspicion(msgspec.Struct):
    """Times are from `time.monotonic`."""

    silent_since: float | None = None
    """Since when the worker has owed output."""
    unanswered_since: dict[str, float] = msgspec.field(default_factory=dict)
    """For each kind of canary that is out."""
    abandoned: Waits = msgspec.field(default_factory=lambda: Waits(monotonic()))
    rank_failing_since: float | None = None
    failing: Streak = msgspec.field(default_factory=Streak)
    erring: Streak = msgspec.field(default_factory=Streak)
    """The end of `failing` that has no silence in it. Errors get less patience."""
