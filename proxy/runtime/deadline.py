"""A timeout that leaves out the time in which tailrace itself was stopped or held up."""

import asyncio
from collections.abc import Callable
from time import monotonic
from types import TracebackType
from typing import Self

_TIMER_STEP_S = 0.001  # uvloop takes a shorter wait for none


class Deadline:
    """As `asyncio.timeout`, on a clock that stands still for whatever `lost_s` adds up."""

    __slots__ = ("_due_at", "_lost_s", "_timeout", "_timeout_s", "_timer")

    def __init__(self, timeout_s: float, lost_s: Callable[[], float]) -> None:
        self._timeout_s = timeout_s
        self._lost_s = lost_s
        self._due_at = self._now() + timeout_s
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._check_in(self._timeout_s)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, trace)

    def extend(self, more_s: float) -> None:
        """Never to more than one whole timeout from now."""
        self._due_at = min(self._due_at + more_s, self._now() + self._timeout_s)

    def expire(self) -> None:
        if not self._timeout.expired():
            self._timeout.reschedule(0)

    def _now(self) -> float:
        return monotonic() - self._lost_s()

    def _check_in(self, wait_s: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(max(wait_s, _TIMER_STEP_S), self._check)

    def _check(self) -> None:
        if (left_s := self._due_at - self._now()) > 0:
            self._check_in(left_s)
        else:
            self.expire()
