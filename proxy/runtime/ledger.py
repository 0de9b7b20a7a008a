"""What each relay holds of the limits, in memory that all relays share.

A relay writes only its own row. To take something it first writes the claim and then reads the others' rows,
so of two that race for the last place at least one sees the other. No relay ever waits for a frozen one.
"""

import mmap
import os
import threading
from typing import NamedTuple

ROWS = 16
_COLUMNS = 8  # more than are used, since a later release shares this layout
_BYTES = ROWS * _COLUMNS * 8
_INFLIGHT, _QUEUED, _FIRST_CAME_AT, _BODY_BYTES, _KEPT_BYTES = range(5)


class Holding(NamedTuple):
    """One relay's slots and queue."""

    inflight: int
    queued: int
    first_came_at: float
    """When the first in its queue came. `time.monotonic` is the same in every process."""


class Ledger:
    """The shared table, as the relay with this row sees it."""

    def __init__(self, descriptor: int, row: int) -> None:
        self._memory = mmap.mmap(descriptor, _BYTES)
        self._cells = memoryview(self._memory).cast("d")
        self._own = row * _COLUMNS
        self._others = [start for start in range(0, ROWS * _COLUMNS, _COLUMNS) if start != self._own]
        self._fence = threading.Lock()

    @staticmethod
    def create() -> int:
        descriptor = os.memfd_create("tailrace-ledger")
        os.ftruncate(descriptor, _BYTES)
        return descriptor

    @staticmethod
    def clear(descriptor: int, row: int) -> None:
        os.pwrite(descriptor, bytes(_COLUMNS * 8), row * _COLUMNS * 8)

    def write_slots(self, holding: Holding) -> None:
        for column, value in zip((_INFLIGHT, _QUEUED, _FIRST_CAME_AT), holding, strict=True):
            self._cells[self._own + column] = value

    def write_body_bytes(self, count: int, kept: int = 0) -> None:
        self._cells[self._own + _BODY_BYTES], self._cells[self._own + _KEPT_BYTES] = count, kept

    def others_slots(self) -> list[Holding]:
        self._order_accesses()
        cells = self._cells
        return [
            Holding(int(cells[row + _INFLIGHT]), int(cells[row + _QUEUED]), cells[row + _FIRST_CAME_AT])
            for row in self._others
            if cells[row + _INFLIGHT] or cells[row + _QUEUED]
        ]

    def others_body_bytes(self) -> int:
        self._order_accesses()
        return int(sum(self._cells[row + _BODY_BYTES] for row in self._others))

    def others_kept_bytes(self) -> int:
        return int(sum(self._cells[row + _KEPT_BYTES] for row in self._others))

    def close(self) -> None:
        self._cells.release()
        self._memory.close()

    def _order_accesses(self) -> None:
        """A lock's atomic instructions keep the processor from reading before our write is visible."""
        with self._fence:
            pass
