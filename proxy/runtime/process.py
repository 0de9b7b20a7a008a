"""What tailrace sets for its whole process: limits, standard streams and signals."""

import asyncio
import errno
import os
import resource
import signal
import sys
from collections.abc import Callable

# SIGHUP too, or a closed terminal would leave the worker running.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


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
