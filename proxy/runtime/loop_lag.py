"""How late the event loop runs. Time that tailrace itself lost must never be blamed on the worker."""

import asyncio
from collections.abc import Callable
from time import monotonic

TICK_S = 0.05
_NOTICEABLE_S = 0.025


class LoopLag:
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
