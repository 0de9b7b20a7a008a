"""Lets the event loop hear from a thread, and hand blocking jobs to one."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from proxy.runtime.tasks import Changes

T = TypeVar("T")

MAX_WAITING = 2000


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


class Errands:
    """Runs jobs in turn on one thread, which a disk or a server that never answers may keep for good.

    It is no ThreadPoolExecutor, since the interpreter waits for those threads before it exits.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], T]) -> Future[T] | None:
        """None if too many are waiting, or the system allows no more threads."""
        if self._queue.qsize() >= MAX_WAITING:
            return None
        if self._thread is None:
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            try:
                thread.start()
            except RuntimeError:
                return None
            self._thread = thread
        done = Future[T]()
        self._queue.put((job, done))
        return done

    async def ask(self, job: Callable[[], T], timeout_s: float) -> T:
        """Raises what the job does, or TimeoutError. All earlier jobs have run by the time it returns."""
        if (done := self.submit(job)) is None:
            raise TimeoutError
        return await asyncio.wait_for(asyncio.wrap_future(done), timeout_s)

    def close(self) -> None:
        self._queue.put(None)

    def _run(self) -> None:
        while errand := self._queue.get():
            job, done = errand
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(job())
                except Exception as error:  # noqa: BLE001  # whoever submitted it is told
                    done.set_exception(error)
            del errand, job, done  # or the last job's bytes would stay until the next one
