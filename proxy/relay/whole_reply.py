"""One request whose answer is read whole, on a connection that closes when its task is cancelled."""

import asyncio
from collections.abc import Callable

from proxy.exchange import NOT_ACCEPTED, EndedError
from proxy.relay.attempt import CONNECT_TIMEOUT_S, Attempt, connect_to
from proxy.relay.response_head import Head
from proxy.relay.response_reader import Parts, ResponseReader
from proxy.runtime.address import Address
from proxy.runtime.deadline import Deadline

MAX_REPLY_BYTES = 16 * 1024 * 1024


class WholeReply:
    """An attempt's receiver that keeps the answer, where a Response would relay it."""

    def __init__(self, head: bytes, body: bytes | bytearray) -> None:
        self._request = head, body
        self._heads: tuple[Head, ...] = ()
        self._body = bytearray()
        self._ended: asyncio.Future[Parts | None] = asyncio.get_running_loop().create_future()

    async def fetch(self, address: Address, lost_s: Callable[[], float]) -> Parts | None:
        """The answer with its final head, or None if it was not whole. Raises what `connect_to` does."""
        attempt = Attempt(self, ResponseReader("POST"))
        try:
            async with Deadline(CONNECT_TIMEOUT_S, lost_s):
                await connect_to(address, attempt)
            return await self._ended
        except TimeoutError:
            raise EndedError(NOT_ACCEPTED) from None
        finally:
            attempt.close()

    def on_connected(self, attempt: Attempt) -> None:
        attempt.send(*self._request)

    def on_worker_reading(self, reading: bool) -> None:
        """The request was handed over in one piece."""

    def on_read(self, parts: Parts) -> None:
        if self._ended.done():
            return
        self._heads = parts.heads[-1:] or self._heads
        self._body += b"".join(parts.payloads)
        if parts.broken or len(self._body) > MAX_REPLY_BYTES:
            self._ended.set_result(None)
        elif parts.trailers is not None:
            self._ended.set_result(Parts(self._heads, [bytes(self._body)] if self._body else [], ()))

    def on_fault(self, error: Exception) -> None:
        if not self._ended.done():
            self._ended.set_exception(error)
