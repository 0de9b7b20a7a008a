"""Lets a task wait for what a thread finds out."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from proxy.runtime.tasks import Changes


class ThreadChanges:
    """`Changes` that any thread may announce, even before the loop runs or after it has closed."""

    def __init__(self) -> None:
        self._changes = Changes()
        self._loop: asyncio.AbstractEventLoop | None = None

    def announce(self) -> None:
        if self._loop:
            # A daemon thread can outlive the loop, and then nobody is waiting.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._changes.announce)

    async def until(self, holds: Callable[[], object]) -> None:
        # Set before the first look at the state, so that a change is either seen or announced.
        self._loop = asyncio.get_running_loop()
        await self._changes.until(holds)
