"""What tailrace sets for its whole process: limits, standard streams, signals and memory."""

import asyncio
import ctypes
import errno
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable

# SIGHUP too, or a closed terminal would leave the worker running.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_BUSY_CONNECTIONS = 500
_MAX_DELAY_S = 3600
_NEVER = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OWN_MAPPING_BYTES = 1024 * 1024


def allow_all_descriptors() -> None:
    """A stream takes two, and the usual soft limit is 1024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def lacks_descriptors(error: BaseException) -> bool:
    """Such an error says nothing about the file, process or socket that was asked for."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def fill_closed_streams() -> None:
    """Otherwise a socket would get the number of a closed stream, and libuv aborts when it closes one."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    # sys.stdin stays None, so that `check -` can tell a closed input from an empty one.
    sys.stdout = sys.stdout or os.fdopen(1, "w", errors="replace", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", errors="replace", closefd=False)


def on_stop_signals(stop: Callable[[], None]) -> None:
    for number in STOP_SIGNALS:
        # So that `nohup` still works.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop)


def keep_large_bodies_off_the_heap() -> None:
    """glibc would put up to 32 MiB there, and bodies that grow leave holes that no budget counts."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        # That also stops this one from adapting, and at its default every read would grow and trim the heap.
        mallopt(_M_TRIM_THRESHOLD, 8 * _OWN_MAPPING_BYTES)


def collect_garbage_seldom() -> None:
    """What is loaded by now lives for ever, and need not be walked again.

    At the usual threshold, a few dozen requests that start together set off a collection, which finds nothing
    and adds a tenth to their cost. The second number keeps the next generation's walk as short as before.
    """
    gc.freeze()
    gc.set_threshold(5000, 1)


class GarbageSchedule:
    """Puts full collections off while many connections are open.

    One walks every live object, and takes about 0.3 s with 10,000 streams open. Requests leave no cycles (a
    test holds that), so it would find next to nothing, and can wait for a quieter time.
    """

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
