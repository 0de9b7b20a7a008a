"""Waiting for whichever comes first, without leaving a task behind."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
_POLL_S = 0.05


async def first(*racers: Coroutine[Any, Any, T]) -> T:
    """The result of the racer that ends first. The others have been cancelled and awaited by then."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(racer, name=getattr(racer, "__qualname__", None)) for racer in racers]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
    return next(task for task in tasks if task in done).result()


async def forever() -> NoReturn:
    while True:
        await asyncio.Event().wait()


class Changes:
    """Lets tasks wait for a state of ours. Whoever changes that state calls `announce`."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await self._changed.wait()


async def until(holds: Callable[[], object]) -> None:
    """For states that announce no change: a process's exit, or what a thread has read."""
    while not holds():  # noqa: ASYNC110  # there is no event to wait for
        await asyncio.sleep(_POLL_S)


async def within(timeout_s: float, waiting: Coroutine[Any, Any, object]) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await waiting
        return True
    return False
