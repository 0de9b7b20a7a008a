"""What tailrace sets for its whole process: limits and signals."""

import asyncio
import resource
import signal
from collections.abc import Callable


def allow_all_descriptors() -> None:
    """A stream takes two, and the usual soft limit is 1024."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def on_stop_signals(stop: Callable[[], None]) -> None:
    """SIGHUP too, or a closed terminal would leave the worker running; `nohup` still works."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop)
