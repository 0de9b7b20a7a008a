"""One request whose answer is read whole, on a connection that closes when its task is cancelled."""

import asyncio
from collections.abc import Sequence

from proxy.exchange import NOT_ACCEPTED, EndedError
from proxy.relay.response_head import Head
from proxy.relay.response_reader import ResponseReader
from proxy.relay.upstream import Upstream
from proxy.runtime.address import Address

CONNECT_TIMEOUT_S = 10
MAX_REPLY_BYTES = 16 * 1024 * 1024


class WholeReply:
    def __init__(self) -> None:
        self.head: Head | None = None
        self.body = bytearray()
        self._ended: asyncio.Future[bool] = asyncio.get_running_loop().create_future()

    async def fetch(self, address: Address, head: bytes, body: bytearray) -> bool:
        """Returns whether a whole answer came. Raises what `Upstream.connect` does."""
        upstream = Upstream(self, ResponseReader("POST", upgrade=False))
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await upstream.connect(address)
            upstream.send(head, body)
            return await self._ended
        except TimeoutError:
            raise EndedError(NOT_ACCEPTED) from None
        finally:
            upstream.close()

    def on_connected(self) -> None:
        """`fetch` sends the request."""

    def on_head(self, head: Head) -> None:
        self.head = head

    def on_body(self, payload: bytes) -> None:
        if len(self.body) + len(payload) > MAX_REPLY_BYTES:
            self.on_break()
        else:
            self.body += payload

    def on_relayed(self, payloads: list[bytes], times: list[float]) -> None:
        """The express lane is never opened."""

    def on_end(self, trailers: Sequence[tuple[bytes, bytes]]) -> None:
        if not self._ended.done():
            self._ended.set_result(True)

    def on_break(self) -> None:
        if not self._ended.done():
            self._ended.set_result(False)

    def on_worker_reading(self, reading: bool) -> None:
        """The request was handed over in one piece."""
