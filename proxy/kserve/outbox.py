"""The replies that one call has yet to write. gRPC takes one write at a time."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable


class Outbox:
    """Each sender bounds its own share, by pausing its worker connection."""

    def __init__(self) -> None:
        self._pending: deque[tuple[bytes, Callable[[], None]]] = deque()
        self._filled = asyncio.Event()
        self.writing_since: float | None = None

    def put(self, message: bytes, on_written: Callable[[], None]) -> None:
        self._pending.append((message, on_written))
        self._filled.set()

    def clear(self) -> None:
        self._pending.clear()

    async def write_all(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        now = asyncio.get_running_loop().time
        while True:
            await self._filled.wait()
            self._filled.clear()
            while self._pending:
                message, on_written = self._pending.popleft()
                self.writing_since = now()
                await write(message)
                on_written()
                del message  # or a quiet call would keep its last reply
            self.writing_since = None

    async def until_stalled(self, timeout_s: float) -> None:
        """Returns when one write has waited that long. Cheaper than a timer for each."""
        now = asyncio.get_running_loop().time
        while (left_s := timeout_s - (now() - (self.writing_since or now()))) > 0:  # noqa: ASYNC110  # a deadline
            await asyncio.sleep(left_s)
