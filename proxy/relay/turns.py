"""Shares the event loop, so that costly work gives way to open streams and to new connections."""

import asyncio
import heapq
import itertools

from proxy.observe.budget import TURN_BYTES

LARGE_BYTES = 32 * 1024
"""Work on fewer bytes than this is never put off, once its request has had a turn."""
_OVERHEAD_BYTES = 8 * 1024
"""What any piece of work counts for besides. A small request costs as much as that much awkward JSON."""


class Turns:
    """Each pass of the loop gets about TURN_BYTES of work. The rest waits, and the small goes first."""

    def __init__(self) -> None:
        self._left_bytes, self._is_turn_due = TURN_BYTES, False
        self._waiting: list[tuple[float, int, int, asyncio.Future[None]]] = []
        self._order = itertools.count()
        self._share_bytes = 0.0
        """What each would have had by now if all took part at once. By it, large work moves up too."""

    def take_at_once(self, size: int) -> bool:
        """If it returns False, the caller must `take`."""
        if self._waiting or size + _OVERHEAD_BYTES > self._left_bytes:
            return False
        self._left_bytes -= size + _OVERHEAD_BYTES
        if self._left_bytes < TURN_BYTES * 3 // 4:
            self._ask_for_next_turn()  # before it is needed, so that a steady flow never waits
        return True

    async def take(self, size: int) -> None:
        if self.take_at_once(size):
            return
        turn, size = asyncio.get_running_loop().create_future(), size + _OVERHEAD_BYTES
        self._ask_for_next_turn()
        heapq.heappush(self._waiting, (self._share_bytes + size, next(self._order), size, turn))
        await turn

    async def take_to_copy(self, size: int) -> None:
        """Moving bytes costs much less than reading them."""
        await self.take(size // 4)

    def _ask_for_next_turn(self) -> None:
        if not self._is_turn_due:
            self._is_turn_due = True
            asyncio.get_running_loop().call_soon(self._begin_turn)

    def _begin_turn(self) -> None:
        waiting, self._left_bytes, self._is_turn_due = self._waiting, TURN_BYTES, False
        # What is larger than a turn has one to itself.
        while waiting and (waiting[0][2] <= self._left_bytes or self._left_bytes == TURN_BYTES):
            *_, size, turn = heapq.heappop(waiting)
            if not turn.done():
                turn.set_result(None)
                self._left_bytes -= size
                self._share_bytes += size / (len(waiting) + 1)
        if waiting:
            self._ask_for_next_turn()
