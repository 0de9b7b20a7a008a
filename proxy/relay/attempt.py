"""One exchange with a worker. Closing its connection is what cancels the generation."""

import asyncio
import os
from collections.abc import Callable
from time import monotonic
from typing import Literal, cast

from proxy.exchange import NOT_ACCEPTED, WORKER_LOST, EndedError, Ending
from proxy.observe.sse import DONE
from proxy.relay import pool
from proxy.relay.cutoff import EVENT_ENDS
from proxy.relay.events import MAX_HELD_BYTES, Stages
from proxy.relay.feed import BATCH_SIZES, SMALL_CHUNK_BYTES, Feed
from proxy.relay.framing import CRLF, Head, Received, ResponseReader, frame
from proxy.relay.response import Response
from proxy.relay.turns import LARGE_BYTES
from proxy.runtime import sockets
from proxy.runtime.address import Address
from proxy.runtime.deadline import Deadline
from proxy.worker.table import Worker

End = Literal["whole", "unreached", "refused", "lost"]
"""The client has the whole answer; or the worker never saw the request; or it turned the request down, and
the client has not been told; or the worker broke off, or may be dying."""

CONNECT_TIMEOUT_S = 10
MAX_WHOLE_BYTES = 16 * 1024 * 1024
_EVENT_CHUNK_ENDS = tuple(end + CRLF for end in EVENT_ENDS)
_USUAL_END = b"\n\n" + CRLF


def _size_lines() -> list[bytes]:
    # No chunk has some lengths. Those get a line that is too long for a read of that length to start with.
    lines = [bytes(SMALL_CHUNK_BYTES)] * 2 * SMALL_CHUNK_BYTES
    for size in range(1, SMALL_CHUNK_BYTES):
        line = b"%x\r\n" % size
        lines[len(line) + size + len(CRLF)] = line
    return lines


_SIZE_LINES = _size_lines()
"""By a read's length: what it must start with to be one whole small chunk."""


class Attempt(asyncio.Protocol):
    """Sends a request, and holds what comes back until it is told to relay that to a response."""

    __slots__ = (
        *("_batch_size", "_connecting", "_connection", "_descriptor", "_end", "_fault"),
        *("_feed", "_has_read_all", "_held_bytes", "_is_between_events", "_is_closing", "_is_fast"),
        *("_is_reused", "_may_read", "_news", "_payloads", "_pool", "_reader", "_response", "_times"),
        *("_transport", "_has_kept_up", "_wants_bytes", "ending", "head", "held", "holds_doubts"),
        *("on_worker_reading", "stages", "worker"),
    )

    def __init__(self, method: str, worker: Worker | None = None, *, websocket: bool = False) -> None:
        self.worker = worker
        """None for one at another address, which says nothing about our own worker."""
        self.head: Head | None = None
        self.held = Received()
        """What has come, and has not been relayed."""
        self.stages: Stages | None = None
        self.holds_doubts = False
        """Whether an end that leaves the answer unfinished is held, so that another attempt can go on."""
        self.ending: Ending | None = None
        """What ends the request if this attempt was its last. A doubt alone does not set it."""
        self.on_worker_reading: Callable[[bool], None] | None = None
        """Is told whether the worker has taken all that was sent to it."""
        self._reader = ResponseReader(method, websocket)
        self._transport: asyncio.Transport | None = None
        self._connection: pool.WorkerConnection | None = None
        self._pool: pool.Pool | None = None
        self._response: Response | None = None
        self._connecting: Deadline | None = None
        self._news: asyncio.Future[None] | None = None
        self._end: End | None = None
        self._fault: Exception | None = None
        self._held_bytes, self._wants_bytes = 0, MAX_HELD_BYTES
        self._may_read = self._has_kept_up = self._is_between_events = True
        self._is_fast = self._has_read_all = self._is_reused = False
        self._feed: Feed | None = None

    # For the task that makes the attempt.

    def reuse(self, idle: pool.Pool) -> bool:
        """Returns whether it now has a connection. After a whole answer, its connection goes to this pool."""
        self._pool, self._connection = idle, idle.take()
        if connection := self._connection:
            connection.attempt, self._transport, self._is_reused = self, connection.transport, True
        return self._is_reused

    async def connect(self, address: Address, lost_s: Callable[[], float]) -> bool:
        """If it returns False, `ending` says why."""
        try:
            async with Deadline(CONNECT_TIMEOUT_S, lost_s) as self._connecting:
                refusal = await pool.connect(address, pool.WorkerConnection(self))
        except TimeoutError:
            refusal = NOT_ACCEPTED
        finally:
            self._connecting = None
        if refusal or self.held.is_over:
            self.lose(refusal or NOT_ACCEPTED)
        return self.ending is None

    def send(self, *pieces: bytes | bytearray | memoryview) -> bool:
        """Returns whether the kernel took it all. If not, `on_worker_reading` says when it has."""
        if self._transport is None or self._transport.is_closing():
            return True
        self._transport.writelines(pieces)
        return not self._transport.get_write_buffer_size()

    async def hold_until(self, is_enough: Callable[[], object], max_bytes: int = MAX_HELD_BYTES) -> None:
        """It also returns when the answer is over, or more than `max_bytes` of it are held."""
        self._wants_bytes = max_bytes
        while not (is_enough() or self.held.is_over or self._held_bytes > max_bytes):
            await self._until_news()

    async def read_whole(self, max_bytes: int = MAX_HELD_BYTES) -> bytes | None:
        """The body, which stays held. None if it broke off or is too long."""
        await self.hold_until(lambda: False, max_bytes)
        is_whole = self.held.trailers is not None and self._held_bytes <= max_bytes
        return b"".join(self.held.payloads) if is_whole else None

    async def relay(self, response: Response) -> End:
        """Passes on what is held, and then each read as it comes. After `lost`, it may be called again.

        A costly read comes back here as held, so that it can wait for its turn.
        """
        held, self._end, self._wants_bytes = self.held, None, 0
        self._response = None if held.heads or held.payloads or held.is_over or self.stages else response
        while self._end is None:
            if self._response or self._fault:
                await self._until_news()
                continue
            held, held_bytes, self.held = self.held, self._held_bytes, Received()
            if costly_bytes := self._costly_bytes(held, response):
                await response.turns.take(costly_bytes)
            self._pass_stages(held)
            if costly_bytes:
                await response.observe_in_turns(held)
            self._response, self._held_bytes = response, self._held_bytes - held_bytes
            self._deliver(held, response)
            if not (self._response or self._end or self._fault):
                return "lost"  # the sink has ended the request
            if self._end is None and (self.held.payloads or self.held.is_over):
                self._response, self._is_fast = None, False  # more has come meanwhile
            self._read_again()
        return self._end

    async def _until_news(self) -> None:
        if self._fault is None:
            self._news = asyncio.get_running_loop().create_future()
            await self._news
        if self._fault:
            try:
                raise self._fault
            finally:
                self._fault = None  # its traceback has this attempt

    # For everyone else.

    def lose(self, ending: Ending) -> None:
        """Closes the connection, as if the worker had broken off."""
        self.ending = self.ending or ending
        if self._connecting:
            self._connecting.expire()
        self._on_read(None)

    def close(self) -> None:
        """Nothing more reaches the response. What is held stays."""
        self._hang_up()
        self._response, self.on_worker_reading, self._has_read_all = None, None, True
        self.held.broken = self.held.trailers is None

    def set_reading(self, may_read: bool) -> None:
        self._may_read = may_read
        if may_read:
            self._read_again()
        elif self._transport:
            self._is_fast = False  # it would write past what waits for the client
            self._transport.pause_reading()
            self._bound_reads()

    def sweep(self, now: float) -> None:
        if self.stages and (response := self._response) and (events := self.stages.release(now)):
            self._deliver(Received(payloads=[events]), response)

    def undelivered_bytes(self) -> int:
        if self._transport is None or self._transport.is_closing():
            return 0
        in_kernel = sockets.undelivered_bytes(self._transport.get_extra_info("socket"))
        return self._transport.get_write_buffer_size() + in_kernel

    # For the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connection = cast(pool.WorkerConnection, transport.get_protocol())
        if self.held.is_over:
            self._hang_up()

    def data_received(self, data: bytes) -> None:
        """The fast path, for a read that is one small chunk of whole events, which nearly every read is.

        Each event finds the processor's caches cold, so every object that it need not visit counts.
        So does the way in which `startswith` and `find` read their arguments: a twentieth of the cost.
        """
        size = len(data)
        if not (
            self._is_fast
            and size < SMALL_CHUNK_BYTES
            and data[: len(size_line := _SIZE_LINES[size])] == size_line
            and (data[-4:] == _USUAL_END or data.endswith(_EVENT_CHUNK_ENDS))
            and not data.partition(DONE)[1]
        ):
            self._on_read(data)
            return
        try:
            events = payload = data[len(size_line) : -2]
            if (stages := self.stages) is not None:
                events = stages.take(payload)
                if not events or stages.end:
                    self._deliver(
                        Received(payloads=[events] if events else []), cast(Response, self._response)
                    )
                    return
                data = data if events is payload else frame(events)
            # A closed transport's descriptor may already be another client's.
            if self._descriptor is None or self._is_closing():
                cast(Response, self._response).sink.write(events)
            else:
                try:
                    sent = os.write(self._descriptor, data)
                except OSError:
                    sent = 0  # the transport meets the same error, and deals with it
                if sent != len(data):
                    self._write_rest(data[sent:])
            self._times.append(monotonic())
            self._payloads.append(events)
            if len(self._payloads) >= self._batch_size:
                self._end_batch()
        except Exception as error:  # noqa: BLE001  # the task raises it
            self._fail(error)

    def eof_received(self) -> None:
        self._on_read(b"")

    def connection_lost(self, exc: Exception | None) -> None:
        if exc and not isinstance(exc, OSError):
            self._fail(exc)
        elif self._transport:
            self._on_read(None)

    def pause_writing(self) -> None:
        if self.on_worker_reading:
            self.on_worker_reading(False)

    def resume_writing(self) -> None:
        if self.on_worker_reading:
            self.on_worker_reading(True)

    # The long way.

    def _on_read(self, data: bytes | None) -> None:
        """Empty data is the worker's FIN, and None a connection that broke."""
        if self._has_read_all:
            self._hang_up()
            return
        try:
            received = Received(broken=True) if data is None else self._reader.feed(data)
            if received.heads and received.heads[-1].is_final:
                self.head = received.heads[-1]
            if received.payloads:
                self._is_between_events = received.payloads[-1].endswith(EVENT_ENDS)
            self._has_read_all = received.broken or received.trailers is not None
            if received.broken or not data:
                if self._is_reused and self._pool and self.head is None:
                    self._pool.close()  # the request may have crossed the worker's close, and so may the next
                self._hang_up()
            if (response := self._response) and not self._costly_bytes(received, response):
                self._pass_stages(received)
                self._deliver(received, response)
            else:
                self._response, self._is_fast = None, False
                self._hold(received)
        except Exception as error:  # noqa: BLE001  # the task raises it
            self._fail(error)
        if data and len(data) >= pool.READ_BYTES and self._transport:
            self._bound_reads()
            # libuv would read a full socket 32 times running; let the other streams have their turn.
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_again)

    def _costly_bytes(self, received: Received, response: Response) -> int:
        """If it is large, or may end something that is, what its turn must cover. Otherwise 0."""
        size = sum(map(len, received.payloads))
        unread_bytes = response.feed.unread_bytes if response.feed else 0
        if self.stages:
            unread_bytes += self.stages.held_bytes
        if size + unread_bytes < LARGE_BYTES or (self.head and self.head.status == 101):
            return 0
        # The observer stops for turns of its own. A stage cannot, and nor can the end of the answer.
        may_end = received.is_over or (self.stages and any(b"\n" in payload for payload in received.payloads))
        return size + (unread_bytes if may_end else 0)

    def _hold(self, received: Received) -> None:
        held = self.held
        held.heads += received.heads
        held.payloads += received.payloads
        held.trailers, held.broken = received.trailers, received.broken
        self._held_bytes += sum(map(len, received.payloads))
        if self._held_bytes > self._wants_bytes and self._transport:
            self._transport.pause_reading()
        self._tell()

    def _pass_stages(self, received: Received) -> None:
        if stages := self.stages:
            received.payloads = list(filter(None, map(stages.take, received.payloads or [b""])))

    def _deliver(self, received: Received, response: Response) -> None:
        """Gives the response what has passed the stages, and sees whether the attempt is over."""
        stages, head = self.stages, self.head
        stage_end = stages and stages.end
        if stage_end == "whole":
            self._hang_up()
            received.trailers, received.broken, self._has_read_all = (), False, True
        is_over = received.broken or received.trailers is not None
        is_plain_end = is_over and not (received.broken or stages or (head and head.ends_by_closing))
        if is_plain_end or not (is_over or stage_end):
            ending = response.deliver(received)
        else:
            ending = self._deliver_last(received, response, is_in_doubt=stage_end == "lost")
        if ending:
            self.ending = ending
            self._fail(EndedError(ending))
        elif response.is_whole or is_over or stage_end:
            self._response, self._is_fast = None, False
            self._end = "whole" if response.is_whole else "lost"
            if response.is_whole:
                self._hang_up(may_reuse=True)
            self._pool = None  # the worker may be dying
            if not self.holds_doubts:
                self.ending = None if response.is_whole else self.ending or WORKER_LOST
            self._tell()
        elif self._response:
            self._choose_way(response)

    def _deliver_last(self, received: Received, response: Response, *, is_in_doubt: bool) -> Ending | None:
        """The end itself is held, unless it makes the answer whole."""
        stages, trailers = self.stages, received.trailers
        if received.is_over:
            self.held.trailers, self.held.broken = trailers, received.broken
        released = stages.release(float("inf")) if stages else b""
        ending = response.deliver(
            Received(received.heads, list(filter(None, [*received.payloads, released])))
        )
        has_all = not self.holds_doubts or response.lacks_nothing(is_clean=trailers is not None)
        if ending or is_in_doubt or not has_all:
            return ending
        if stages and (rest := stages.take_rest(is_clean=trailers is not None)):
            ending = response.deliver(Received(payloads=[rest]))
        # With no framing, only the events show whether the worker was done.
        if trailers is None or (self.head and self.head.ends_by_closing and not response.could_end_here):
            self.held.trailers, self.held.broken = None, True
            return ending
        return ending or response.deliver(Received(trailers=trailers))

    # The fast path's helpers.

    def _choose_way(self, response: Response) -> None:
        feed = response.feed
        # The stages or the response may be holding half an event, which nothing must complete unseen.
        is_aligned = self._is_between_events and self._reader.between_chunks
        self._is_fast = is_aligned and self._may_read and response.judges_later
        if self._is_fast and feed and feed is not self._feed:
            self._feed, self._payloads, self._times = feed, feed.payloads, feed.times
            self._batch_size = next(BATCH_SIZES)
            self._descriptor: int | None = None
            if (outlet := response.sink.outlet) and not outlet.wire.get_write_buffer_size():
                self._descriptor, self._is_closing = outlet.descriptor, outlet.wire.is_closing

    def _write_rest(self, data: bytes) -> None:
        if self._response and (outlet := self._response.sink.outlet):
            outlet.wire.write(data)

    def _end_batch(self) -> None:
        self._batch_size = next(BATCH_SIZES)
        cast(Feed, self._feed).observe_batch()
        # Reading with no buffer of ours saves a tenth of an event's cost, but a read can then be 250 KiB.
        if self._has_kept_up and self._transport and self._transport.get_protocol() is not self:
            self._switch_to(self, self._transport)

    def _bound_reads(self) -> None:
        """Once a stream has come faster than it leaves, its reads stay within READ_BYTES."""
        self._has_kept_up = False
        if self._connection and self._transport and self._transport.get_protocol() is self:
            self._switch_to(self._connection, self._transport)

    def _switch_to(self, protocol: asyncio.BaseProtocol, transport: asyncio.Transport) -> None:
        transport.pause_reading()  # uvloop chooses how to read when it starts to
        transport.set_protocol(protocol)
        self._read_again()

    # The connection.

    def _read_again(self) -> None:
        if self._transport and self._may_read and self._held_bytes <= self._wants_bytes:
            self._transport.resume_reading()

    def _hang_up(self, *, may_reuse: bool = False) -> None:
        transport, connection, head, self._is_fast = self._transport, self._connection, self.head, False
        if transport is None or connection is None:
            return
        # If we have ever been behind, the worker may have ended its answer long ago, and be about to close.
        may_reuse = may_reuse and self._has_kept_up and not self._reader.has_stray_bytes
        if may_reuse and head and head.keeps_alive and self._pool and not transport.get_write_buffer_size():
            self._bound_reads()
            transport.resume_reading()
            self._pool.put(connection, was_chunked=head.chunked)
        else:
            transport.abort()  # `close` would wait to send the rest of a body
        self._transport = self._connection = connection.attempt = None

    def _fail(self, error: Exception) -> None:
        self._fault = self._fault or error
        self.close()
        self._tell()

    def _tell(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)


async def fetch_whole(
    address: Address, head: bytes, body: bytes | bytearray, lost_s: Callable[[], float]
) -> Received | None:
    """For a question of our own: the answer, or None if it was not whole. Raises EndedError if unreached."""
    attempt = Attempt("POST")
    try:
        if not await attempt.connect(address, lost_s):
            raise EndedError(attempt.ending or NOT_ACCEPTED)
        attempt.send(head, body)
        whole = await attempt.read_whole(MAX_WHOLE_BYTES)
    finally:
        attempt.close()
    return None if whole is None else Received(attempt.held.heads[-1:], [whole] if whole else [], ())
