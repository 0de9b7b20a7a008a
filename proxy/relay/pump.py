"""Carries one answer from the worker's connection to a sink, inside the connection's callbacks."""

import asyncio
import time
from collections.abc import Sequence

from proxy.address import Address
from proxy.exchange import BROKEN_ANSWER, NO_ANSWER, EndedError, Ending, Exchange
from proxy.gate.bodies import Body
from proxy.relay import headers
from proxy.relay.response_reader import Head, ResponseReader, is_chunked
from proxy.relay.sink import Sink, WorkerRequest
from proxy.relay.upstream import Upstream

# A blank line, whichever of LF, CRLF and CR ends it and the line before.
_EVENT_ENDS = (b"\n\n", b"\r\r", b"\n\r", b"\n\r\n", b"\r\r\n")


class Pump:
    __slots__ = (
        "_body",
        "_done",
        "_ends_by_closing",
        "_exchange",
        "_paused_at",
        "_sink",
        "_tail",
        "_takes_events",
        "_upstream",
        "sent",
        "tunnelling",
    )

    def __init__(self, exchange: Exchange, request: WorkerRequest, body: Body, sink: Sink) -> None:
        self._exchange = exchange
        self._body = body
        self._sink = sink
        self._upstream = Upstream(self, ResponseReader(request.method, upgrade=request.websocket))
        self._done: asyncio.Future[Ending | None] = asyncio.get_running_loop().create_future()
        self._paused_at: float | None = None
        self._takes_events = False
        self._ends_by_closing = False
        self._tail = b"\n\n"
        self.sent = False
        """Whether the worker may have seen the request."""
        self.tunnelling = False

    @property
    def between_events(self) -> bool:
        """Whether an event of ours could be written now without corrupting the worker's bytes."""
        return self._takes_events and self._tail.endswith(_EVENT_ENDS)

    @property
    def at_worker(self) -> bool:
        return self.sent and not self._done.done()

    async def run(self, address: Address, head: bytes) -> None:
        await self._upstream.connect(address)
        self.sent = True
        if self._upstream.send(head, self._body.data):
            self._body.release()
        if ending := await self._done:
            raise EndedError(ending)
        await self._sink.flushed()

    def close(self) -> None:
        self._upstream.close()
        self.set_client_reading(True)

    def set_client_reading(self, reading: bool) -> None:
        if not reading and self._paused_at is None:
            self._paused_at = time.monotonic()
            self._upstream.pause()
        elif reading and self._paused_at is not None:
            self._exchange.client_stall_s += time.monotonic() - self._paused_at
            self._paused_at = None
            self._upstream.resume()

    def on_head(self, head: Head) -> None:
        self._sink.start(head)
        if head.status_code == 101:
            self.tunnelling = True
            self._sink.open_tunnel(self._send_to_worker)
        elif head.status_code < 200:
            return
        exchange = self._exchange
        fields = head.headers.raw_items()
        exchange.status = exchange.worker_status = head.status_code
        exchange.stream = headers.is_event_stream(fields)
        has_length = not is_chunked(head) and headers.value_of(fields, b"content-length") is not None
        self._ends_by_closing = not has_length and not is_chunked(head)
        self._takes_events = exchange.stream and not has_length and not headers.is_compressed(fields)
        self._upstream.open_express_lane(self._sink.write_chunk)

    def on_body(self, payload: bytes) -> None:
        self._sink.write(payload)
        self._count(payload)

    def on_relayed(self, payloads: list[bytes], times: list[float]) -> None:
        self._count(b"".join(payloads))

    def on_end(self, trailers: Sequence[tuple[bytes, bytes]]) -> None:
        if self._takes_events and self._ends_by_closing and not self.between_events:
            self.on_break()
            return
        self._takes_events = False
        self._sink.end(trailers)
        self._finish(None)

    def on_break(self) -> None:
        self._finish(NO_ANSWER if self._exchange.worker_status is None else BROKEN_ANSWER)

    def on_worker_reading(self, reading: bool) -> None:
        if self.tunnelling:
            self._sink.set_reading(reading)
        elif reading:
            self._body.release()

    def _count(self, payload: bytes) -> None:
        self._exchange.bytes_out += len(payload)
        self._tail = (self._tail + payload[-3:])[-3:]

    def _send_to_worker(self, data: bytes) -> None:
        self._exchange.bytes_in += len(data)
        self._upstream.send(data)

    def _finish(self, ending: Ending | None) -> None:
        self._upstream.close()
        self._body.release()
        if not self._done.done():
            self._done.set_result(ending)
