"""Keeps the garbage collector's pauses short.

A full collection walks every live object, and takes about 0.3 s with 10,000 streams open. Requests leave no
cycles (a test holds that), so it would find next to nothing, and can wait for a quieter time.
"""

import gc

_BUSY_CONNECTIONS = 500
_MAX_DELAY_S = 3600
_NEVER = 2**30


class Collector:
    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        self._busy_since: float | None = None

    def advance(self, now: float, connections: int) -> None:
        if connections < _BUSY_CONNECTIONS:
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
