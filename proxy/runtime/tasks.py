"""Ways of waiting that leave no task behind."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


async def first(*racers: Coroutine[Any, Any, T]) -> T:
    """The result of the racer that ends first. The others have been cancelled and awaited by then."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(racer, name=getattr(racer, "__qualname__", None)) for racer in racers]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
    except asyncio.CancelledError as cancelled:
        # Python 3.11's group keeps this error and our task. Those cycles would hold a caller's whole request.
        traceback.clear_frames(cancelled.__traceback__)
        del group
        raise
    return next(task for task in tasks if task in done).result()


async def forever() -> NoReturn:
    while True:
        await asyncio.Event().wait()


class Changes:
    """Lets tasks wait for a state of ours. Whoever changes that state calls `announce`."""

    def __init__(self, listener: Callable[[], None] | None = None) -> None:
        self._listener = listener
        self._changed = asyncio.Event()
        self._awaited = False

    def announce(self) -> None:
        if self._listener:
            self._listener()
        if self._awaited:
            self._awaited = False
            self._changed.set()
            self._changed.clear()

    async def until(self, holds: Callable[[], object]) -> None:
        while not holds():
            self._awaited = True
            await self._changed.wait()


async def within(timeout_s: float, waiting: Coroutine[Any, Any, object]) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await waiting
        return True
    return False
