"""All that the supervisor knows of requests. The relay writes it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Literal, Protocol

from proxy.worker.lifecycle import Failure

RequestKind = Literal["stream", "plain"]
_MAX_WAITS = 1024


class Evidence:
    """What requests have shown of the worker's health. Times are from `time.monotonic`."""

    __slots__ = ("_waits", "abandoned_at", "output_at", "trouble", "used_at")

    def __init__(self) -> None:
        self.output_at = float("-inf")
        """When the worker last generated something. Heads, comments and errors do not count."""
        self.abandoned_at = float("-inf")
        """When a request last ended from our side while it was waiting on the worker."""
        self.used_at = float("-inf")
        """When a request that was let in last ended."""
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


class Traffic(Protocol):
    """The open requests, as far as the supervisor reads and ends them."""

    evidence: Evidence

    def is_waiting(self) -> bool:
        """Whether any request is waiting on the worker, and not on its own client."""

    def silent_since(self, then: float) -> set[RequestKind]:
        """The kinds of waiting requests that have had nothing since then."""

    def silences(self) -> dict[RequestKind, float]:
        """For each kind of waiting request, since when the most silent one has had nothing."""

    def used_at(self) -> float:
        """When a client last had a request open. Probes and scrapes do not count."""

    def is_queued(self) -> bool: ...

    async def until_none_admitted(self) -> None: ...

    def on_healthy(self, asked_at: float) -> None:
        """A health probe that was sent at this time has passed."""

    async def end_all(self, failure: Failure) -> None:
        """Closes every connection to the worker."""


LostTime = Callable[[], float]
"""The seconds that tailrace itself has been held up, in total."""
