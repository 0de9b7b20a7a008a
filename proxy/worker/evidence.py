"""All that the supervisor knows of requests. The relay writes it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Literal, Protocol

import msgspec

from proxy.worker.lifecycle import Failure

RequestKind = Literal["stream", "plain"]
_MAX_WAITS = 1024


class EvidenceReport(msgspec.Struct):
    """An old relay's evidence of one worker, for the leader."""

    output_at: float
    abandoned_at: float
    abandoned: list[tuple[float, float]]
    trouble: bool


class Evidence:
    """What requests have shown of one worker's health. Times are from `time.monotonic`."""

    __slots__ = ("_waits", "abandoned_at", "output_at", "trouble")

    def __init__(self) -> None:
        self.output_at = float("-inf")
        """When the worker last generated something. Heads, comments and errors do not count."""
        self.abandoned_at = float("-inf")
        """When a request last ended from our side while it was waiting on the worker."""
        self.trouble = asyncio.Event()
        """Asks for a health probe now. A client can cause this, so it decides nothing."""
        self._waits = deque[tuple[float, float]](maxlen=_MAX_WAITS)

    def note_abandoned(self, silent_since: float, at: float) -> None:
        self.abandoned_at = max(self.abandoned_at, at)
        self._waits.append((silent_since, at))

    def take_abandoned(self) -> list[tuple[float, float]]:
        """When each wait that was abandoned since the last call began and ended."""
        waits = list(self._waits)
        self._waits.clear()
        return waits

    def take_report(self) -> EvidenceReport:
        trouble = self.trouble.is_set()
        self.trouble.clear()
        return EvidenceReport(self.output_at, self.abandoned_at, self.take_abandoned(), trouble)

    def add(self, report: EvidenceReport) -> None:
        self.output_at = max(self.output_at, report.output_at)
        self.abandoned_at = max(self.abandoned_at, report.abandoned_at)
        self._waits.extend(report.abandoned)
        if report.trouble:
            self.trouble.set()


class Traffic(Protocol):
    """The open requests, as far as the supervisor reads and ends them."""

    def is_waiting(self, worker_id: int) -> bool:
        """Whether any request is waiting on that worker, and not on its own client."""

    def silences(self, worker_id: int, then: float) -> dict[RequestKind, float]:
        """For each kind of request on that worker, when its longest silence began, if before `then`."""

    def used_at(self) -> float:
        """When a client last had a request open. Probes and scrapes do not count."""

    def is_queued(self) -> bool: ...

    async def until_none_admitted(self) -> None: ...

    def on_healthy(self, asked_at: float) -> None:
        """The serving worker has passed a health probe that was sent at this time."""

    async def end_all(self, worker_id: int, failure: Failure) -> None:
        """Closes every connection to that worker, which has been given up, and to no other.

        It may come twice. It comes late or never for an attached worker that may be finishing its streams.
        """


LostTime = Callable[[], float]
"""The seconds that tailrace itself has been held up, in total."""
