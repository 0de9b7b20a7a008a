"""Tells a message that gRPC refused from the end of a stream.

grpcio returns EOF for both, and only a line of its debug log differs. A test fails if that line changes.
"""

import asyncio
import logging
from weakref import WeakSet

_LINE = "Failed to receive any message from Core"
_logger = logging.getLogger("grpc._cython.cygrpc")
_readers: WeakSet[asyncio.Task[object]] = WeakSet()


def _note(record: logging.LogRecord) -> bool:
    if str(record.msg).startswith(_LINE) and (task := asyncio.current_task()):
        _readers.add(task)
    return record.levelno >= logging.getLogger("grpc").getEffectiveLevel()


def watch() -> None:
    _logger.addFilter(_note)
    _logger.setLevel(logging.DEBUG)


def has_failed() -> bool:
    """Whether a read by the current task has."""
    return asyncio.current_task() in _readers
