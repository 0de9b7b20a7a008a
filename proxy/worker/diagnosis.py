"""Weighs what a failed start printed, and says why it failed."""

import signal
from dataclasses import dataclass, field, replace

from proxy.worker import causes
from proxy.worker.causes import ADDRESS_IN_USE, NO_SUCH_COMMAND, Diagnosis, Signs
from proxy.worker.errors import WorkerError, without_frames

__all__ = ["ADDRESS_IN_USE", "NO_SUCH_COMMAND", "Diagnosis", "FailedStart", "diagnose", "examine"]

_LAST_LINES = 30
_SHELL_CANNOT_RUN = (126, 127)
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


@dataclass(frozen=True, slots=True)
class FailedStart:
    diagnosis: Diagnosis | None = None
    worker_error: str | None = None
    last_lines: list[str] = field(default_factory=list)


def diagnose(lines: list[str]) -> Diagnosis | None:
    """The first sign in the tables wins: a gated model, for one, is also reported as not found."""
    return _first(causes.CLEAR + causes.DOUBTFUL, lines)


def examine(lines: list[str], error: WorkerError | None, status: int | None, since: float) -> FailedStart:
    """`status` is None if the worker did not end by itself. It outlived an error from before `since`."""
    lines = without_frames(lines)
    said = [*error.lines, *error.origin] if error else []
    proven = diagnose(said)
    found = proven or _first(causes.CLEAR, lines) or _first(causes.VAGUE, said)
    if found is causes.NO_SUCH_MODEL:
        # vLLM says the same of a model that it could not look up.
        found = _first(causes.NO_DOWNLOAD, lines) or found
    elif found is NO_SUCH_COMMAND and status not in _SHELL_CANNOT_RUN:
        found = causes.NO_SUCH_TOOL
    elif error is None and status in _KILLED:
        found = found or causes.KILLED
    # A wrong guess would keep down a worker that could run, so only the error that it died of counts.
    fatal = error and error.at >= since and not error.outlived
    if found and not (proven and fatal and status is not None and 0 <= status < 128):
        found = replace(found, lasting=False)
    return FailedStart(found, error.quote() if error else None, lines[-_LAST_LINES:])


def _first(signs: Signs, lines: list[str]) -> Diagnosis | None:
    return next((found for sign, found in signs if any(map(sign.search, lines))), None)
