"""Keeps the heap small, and the garbage collector's pauses short.

A full collection walks every live object, and takes about 0.3 s with 10,000 streams open. Requests leave no
cycles (a test holds that), so it would find next to nothing, and can wait for a quieter time.
"""

import ctypes
import gc
from collections.abc import Callable

_BUSY_CONNECTIONS = 500
_MAX_DELAY_S = 3600
_NEVER = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_MAPPING_BYTES = 1024 * 1024


def keep_large_bodies_off_the_heap() -> None:
    """glibc would put up to 32 MiB there, and bodies that grow leave holes that no budget counts."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        # That also stops this one from adapting, and at its default every read would grow and trim the heap.
        mallopt(_M_TRIM_THRESHOLD, 8 * _OWN_MAPPING_BYTES)


class GarbageSchedule:
    """Puts full collections off while many connections are open."""

    def __init__(self, connections: Callable[[], int]) -> None:
        self._connections = connections
        self._usual = gc.get_threshold()
        self._busy_since: float | None = None

    def advance(self, now: float) -> None:
        if self._connections() < _BUSY_CONNECTIONS:
            self.close()
        elif self._busy_since is None:
            self._busy_since = now
            gc.set_threshold(*self._usual[:2], _NEVER)
        elif now - self._busy_since > _MAX_DELAY_S:
            # What a library leaves in cycles must not pile up on a server that is never quiet.
            self._busy_since = now
            gc.collect()

    def close(self) -> None:
        if self._busy_since is not None:
            self._busy_since = None
            gc.set_threshold(*self._usual)
