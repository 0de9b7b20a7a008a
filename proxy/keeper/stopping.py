"""The one way to stop a worker's processes.

The leading relay takes it through the keeper. A keeper with no relay takes it, and so does a relay with no
keeper.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from signal import SIGCONT, SIGKILL, SIGTERM
from time import monotonic
from typing import NamedTuple

from proxy.runtime.tasks import first, within

KILL_TIMEOUT_S = 5
_CLEANING_S = 2
_HURRIED_S = 1
_POLL_S = 0.05


class Living(NamedTuple):
    """One worker's processes."""

    pids: set[int]
    cleaners: set[int]
    """Python's resource trackers, which remove the others' files from /dev/shm once those have died."""


Send = Callable[..., Awaitable[Living]]
"""Sends any signals to the worker's processes. With `spare_cleaners`, it neither signals nor lists those."""


@dataclass
class Stop:
    """It is saved, so that the next relay goes on with the same deadline and sends no second SIGTERM."""

    signalled_at: float | None = None

    async def run(self, send: Send, timeout_s: float, hurry: asyncio.Event) -> set[int]:
        """Returns the processes that outlive SIGKILL."""
        if self.signalled_at is None:
            # SIGCONT, since a stopped process would sit on the SIGTERM.
            await send(SIGTERM, SIGCONT)
            self.signalled_at = monotonic()
        left_s = max(0, self.signalled_at + timeout_s - monotonic())
        if await first(within(left_s, _until_gone(send)), _until_hurried(hurry)):
            return set()
        return await kill(send)


async def kill(send: Send, period_s: float = _POLL_S) -> set[int]:
    """Returns the survivors. The cleaners go last, since they know the files in /dev/shm that we missed."""
    if await within(KILL_TIMEOUT_S, _until_gone(send, SIGKILL, period_s=period_s, spare_cleaners=True)) and (
        await within(_CLEANING_S, _until_gone(send))
        or await within(KILL_TIMEOUT_S, _until_gone(send, SIGKILL, period_s=period_s))
    ):
        return set()
    living = await send()
    return living.pids - living.cleaners or living.pids


async def _until_hurried(hurry: asyncio.Event) -> bool:
    await hurry.wait()
    await asyncio.sleep(_HURRIED_S)
    return False


async def _until_gone(
    send: Send, *numbers: int, period_s: float = _POLL_S, spare_cleaners: bool = False
) -> None:
    # One scan can miss a process that forks and exits meanwhile, so two in a row must be empty.
    empty_scans = 0
    while empty_scans < 2:
        living = await send(*numbers, spare_cleaners=spare_cleaners)
        empty_scans = 0 if living.pids else empty_scans + 1
        if living.pids:
            await asyncio.sleep(period_s)
