"""What observers may use: the memory that they all share, and the event loop for a turn at a time."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Work = Generator[int, None, T]
"""It can be put off at each yield, which tells how many bytes it has gone through since the last."""

STEP_BYTES = 1024
"""What each yield counts for besides, since a small event or a choice costs as much as that much JSON."""
TURN_BYTES = 512 * 1024
"""A few milliseconds of work."""

SHARED_BYTES = 256 * 1024 * 1024
FREE_BYTES = 64 * 1024
ENTRY_BYTES = 512
"""What one choice, tool call, item or block is charged."""
MAX_ENTRIES = 16_384
_MAX_INDEX = 2**53


def bounded(index: float) -> float:
    """Larger indexes can be kilobytes long, and can all have one hash."""
    return index if -_MAX_INDEX < index < _MAX_INDEX else _MAX_INDEX


class Budget:
    """The bytes that all the observers of a process may still hold."""

    def __init__(self, total_bytes: int = SHARED_BYTES) -> None:
        self.left_bytes = total_bytes


class Allowance:
    """One observer's share. An ordinary stream stays within the free part, whatever the others hold."""

    __slots__ = ("_budget", "_entries", "_held_bytes")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._held_bytes = 0
        self._entries = 0

    def take(self, size: int) -> bool:
        if self._held_bytes + size <= FREE_BYTES:
            self._held_bytes += size
        elif min(size, self._held_bytes + size - FREE_BYTES) <= self._budget.left_bytes:
            self._change(size)
        else:
            return False
        return True

    def take_entry(self) -> bool:
        self._entries += 1
        return self._entries <= MAX_ENTRIES and self.take(ENTRY_BYTES)

    def give_back(self, size: int) -> None:
        self._change(-size)

    def close(self) -> None:
        self._change(-self._held_bytes)

    def _change(self, size: int) -> None:
        before = max(self._held_bytes, FREE_BYTES)
        self._held_bytes += size
        self._budget.left_bytes -= max(self._held_bytes, FREE_BYTES) - before
