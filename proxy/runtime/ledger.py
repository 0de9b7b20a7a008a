"""What each relay holds of the limits, in memory that all relays share.

A relay writes only its own row. To take something it first writes the claim and then reads the others' rows,
so of two that race for the last place at least one sees the other. No relay ever waits for a frozen one.
"""

import mmap
import os
import threading
import zlib
from collections.abc import Mapping
from typing import NamedTuple

ROWS = 16
_TOTALS = 16  # more than are used, since a later release shares this layout
# Two callers that share a cell count each other's requests, which errs on the side of their caps.
_CALLER_CELLS = 2048
_COLUMNS = _TOTALS + _CALLER_CELLS
_BYTES = ROWS * _COLUMNS * 8
_INFLIGHT, _QUEUED, _NEXT_PRIORITY, _NEXT_CAME_AT, _BODY_BYTES, _KEPT_BYTES, _WORST_PRIORITY = range(7)

Turn = tuple[float, float]
"""The priority of the request that is next, and when it came. `time.monotonic` is the same in all relays."""


def _cell_of(caller: str) -> int:
    return _TOTALS + zlib.crc32(caller.encode()) % _CALLER_CELLS


class Holding(NamedTuple):
    """One relay's slots and queue."""

    inflight: int
    queued: int
    next_turn: Turn
    worst_priority: float = 0
    """Among those that wait."""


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
        values = (holding.inflight, holding.queued, *holding.next_turn)
        for column, value in zip((_INFLIGHT, _QUEUED, _NEXT_PRIORITY, _NEXT_CAME_AT), values, strict=True):
            self._cells[self._own + column] = value
        self._cells[self._own + _WORST_PRIORITY] = holding.worst_priority

    def write_callers(self, inflight: Mapping[str, int]) -> None:
        cells = [0] * _COLUMNS
        for caller, count in inflight.items():
            cells[_cell_of(caller)] += count
        for column in range(_TOTALS, _COLUMNS):
            self._cells[self._own + column] = cells[column]

    def count_caller(self, caller: str, change: int) -> None:
        self._cells[self._own + _cell_of(caller)] += change

    def others_inflight_of(self, caller: str) -> int:
        self._order_accesses()
        cell = _cell_of(caller)
        return int(sum(self._cells[cell::_COLUMNS].tolist()) - self._cells[self._own + cell])

    def write_body_bytes(self, count: int, kept: int = 0) -> None:
        self._cells[self._own + _BODY_BYTES], self._cells[self._own + _KEPT_BYTES] = count, kept

    def others_slots(self) -> list[Holding]:
        self._order_accesses()
        cells = self._cells
        return [
            Holding(
                int(cells[row + _INFLIGHT]),
                int(cells[row + _QUEUED]),
                (cells[row + _NEXT_PRIORITY], cells[row + _NEXT_CAME_AT]),
                cells[row + _WORST_PRIORITY],
            )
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
