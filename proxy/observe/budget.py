"""The memory that all observers share for large events, plain bodies and many choices."""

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
        if min(size, self._held_bytes + size - FREE_BYTES) > self._budget.left_bytes:
            return False
        self._change(size)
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
