"""What the page's charts show. Times are seconds since the epoch."""

import msgspec

from proxy.runtime.activity import Activity

STEP_S = 5
STEPS = 180


class Point(Activity):
    outcomes: dict[str, int] = msgspec.field(default_factory=dict)
    """Of the requests that ended in this step."""
    live: int = 0
    """The most that were open at once."""

    def count(self, outcome: str, requests: int) -> None:
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + requests


_EMPTY = Point()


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

    def __len__(self) -> int:
        return len(self._points)

    def latest(self) -> list[tuple[int, Point]]:
        """Those that may still change, unless nothing has happened in them."""
        newest = max(self._points, default=0)
        steps = ((at, self._points.get(at)) for at in (newest - STEP_S, newest))
        return [(at, point) for at, point in steps if point and point != _EMPTY]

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
