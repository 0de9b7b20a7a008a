"""One connection to a worker, for one request. Closing it is what cancels the generation."""

import asyncio
import errno
import mmap
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

from proxy.exchange import NOT_ACCEPTED, EndedError, refusal
from proxy.observe.sse import DONE
from proxy.relay.chunks import EVENT_CHUNK_ENDS, SIZE_LINES, SMALL_CHUNK_BYTES
from proxy.relay.cutoff import EVENT_ENDS
from proxy.relay.response_reader import Parts, ResponseReader
from proxy.relay.shortcut import Shortcut
from proxy.runtime import sockets
from proxy.runtime.address import Address, UnixAddress

CONNECT_TIMEOUT_S = 10
READ_BYTES = 64 * 1024
# One buffer serves every connection: each read is copied out before the next begins. Its size bounds
# what a stalled client costs.
_BUFFER = mmap.mmap(-1, READ_BYTES)  # unlike a bytearray, a slice of it is `bytes` in one step
_OUT_OF_ROOM = {errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL}


TakeChunk = Callable[[bytes, bytes], object]
"""Is given a whole chunk, and its payload."""


class Receiver(Protocol):
    """Whoever an attempt reports to."""

    def on_connected(self, attempt: "Attempt") -> None: ...

    def on_worker_reading(self, reading: bool) -> None:
        """Whether the worker has taken all that was sent to it."""

    def on_read(self, parts: Parts) -> None: ...

    def on_fault(self, error: Exception) -> None:
        """Our own code raised while it handled what the worker did."""


class Attempt(asyncio.BufferedProtocol):
    """Sends the request, and reports each read of the answer to its receiver."""

    __slots__ = (
        "_is_between_events",
        "_reader",
        "_reading",
        "_receiver",
        "_shortcut",
        "_take_chunk",
        "_transport",
        "_trickles",
        "_wanted_taker",
    )

    def __init__(self, receiver: Receiver, reader: ResponseReader) -> None:
        self._receiver: Receiver | None = receiver
        self._reader = reader
        self._transport: asyncio.Transport | None = None
        self._reading = self._trickles = self._is_between_events = True
        self._wanted_taker: TakeChunk | None = None
        self._take_chunk: TakeChunk | None = None  # the wanted one, but only between chunks
        self._shortcut: Shortcut | None = None

    def send_chunks_to(self, taker: TakeChunk, shortcut: Shortcut | None = None) -> None:
        """From now on, one small chunk of whole events goes to `taker`, unless it may be `[DONE]`."""
        self._wanted_taker, self._shortcut = taker, shortcut
        if shortcut:
            shortcut.long_way = self.data_received

    def send(self, *pieces: bytes | bytearray) -> bool:
        """Returns whether the kernel took it all. If not, `on_worker_reading` says when it has."""
        if self._transport is None or self._transport.is_closing():
            return True
        self._transport.writelines(pieces)
        return not self._transport.get_write_buffer_size()

    def undelivered_bytes(self) -> int:
        if self._transport is None or self._transport.is_closing():
            return 0
        in_kernel = sockets.undelivered_bytes(self._transport.get_extra_info("socket"))
        return self._transport.get_write_buffer_size() + in_kernel

    def set_reading(self, reading: bool) -> None:
        self._reading = reading
        if reading:
            self._read_again()
        elif self._transport:
            self._transport.pause_reading()
            self._stop_trickling()

    def close(self) -> None:
        """The receiver hears nothing after this."""
        if self._shortcut:
            self._shortcut.is_open = False
        self._receiver = self._take_chunk = self._wanted_taker = self._shortcut = None
        if self._transport:
            # Not `close`, which would wait to send the rest of a body.
            self._transport.abort()
            self._transport = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if (receiver := self._receiver) is None:
            self.close()
            return
        try:
            self._transport.set_write_buffer_limits(0)
            receiver.on_connected(self)
        except Exception as error:  # noqa: BLE001  # the receiver logs it
            receiver.on_fault(error)

    def get_buffer(self, sizehint: int) -> mmap.mmap:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(_BUFFER[:nbytes])
        if self._take_chunk and self._trickles and self._transport:
            self._switch_to(cast(asyncio.Protocol, _DirectReads(self, self._shortcut)), self._transport)

    def data_received(self, data: bytes) -> None:
        size, take_chunk = len(data), self._take_chunk
        # Nearly every read is one event in one chunk, and then its length says what its size line must be.
        if (
            take_chunk
            and size < SMALL_CHUNK_BYTES
            and data.startswith(line := SIZE_LINES[size])
            and data.endswith(EVENT_CHUNK_ENDS)
            and data.find(DONE) < 0
        ):
            try:
                take_chunk(data, data[len(line) : -2])
            except Exception as error:  # noqa: BLE001  # the receiver logs it
                self._report_fault(error)
            return
        self._read(data)
        if size >= READ_BYTES and self._transport:
            self._stop_trickling()
            # libuv would read a full socket 32 times running; let the other streams have their turn.
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_again)

    def eof_received(self) -> None:
        self._read(b"")

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        if exc and not isinstance(exc, OSError):
            self._report_fault(exc)
        else:
            self._read(None)

    def pause_writing(self) -> None:
        self._report_worker_reading(False)

    def resume_writing(self) -> None:
        self._report_worker_reading(True)

    def _read(self, data: bytes | None) -> None:
        """Empty data is the worker's FIN, and None a connection that broke."""
        try:
            if self._receiver:
                parts = Parts(broken=True) if data is None else self._reader.feed(data)
                if parts.payloads:
                    self._is_between_events = parts.payloads[-1].endswith(EVENT_ENDS)
                self._receiver.on_read(parts)
        except Exception as error:  # noqa: BLE001  # the receiver logs it
            self._report_fault(error)
        # The receiver may be holding half an event, which nothing must overtake or complete unseen.
        may_skip = self._is_between_events and self._reader.between_chunks
        self._take_chunk = self._wanted_taker if may_skip else None
        if self._shortcut:
            self._shortcut.is_open = self._take_chunk is not None

    def _stop_trickling(self) -> None:
        """Once a stream has come faster than it leaves, its reads stay within READ_BYTES."""
        self._trickles = False
        if self._transport and self._transport.get_protocol() is not self:
            self._switch_to(self, self._transport)

    def _switch_to(self, protocol: asyncio.BaseProtocol, transport: asyncio.Transport) -> None:
        transport.pause_reading()  # uvloop chooses how to read when it starts to
        transport.set_protocol(protocol)
        self._read_again()

    def _read_again(self) -> None:
        if self._transport and self._reading:
            self._transport.resume_reading()

    def _report_worker_reading(self, reading: bool) -> None:
        if self._receiver:
            self._receiver.on_worker_reading(reading)

    def _report_fault(self, error: Exception) -> None:
        if self._receiver is None:
            raise error
        self._receiver.on_fault(error)


class _DirectReads:
    """An attempt, as a protocol with no buffer of its own.

    That saves a tenth of an event's cost, but one read can then be 250 KiB, so it suits only a trickle.
    """

    def __init__(self, attempt: Attempt, shortcut: Shortcut | None) -> None:
        self.data_received = shortcut.take if shortcut else attempt.data_received
        self.eof_received = attempt.eof_received
        self.connection_lost = attempt.connection_lost
        self.pause_writing = attempt.pause_writing
        self.resume_writing = attempt.resume_writing


Connect = Callable[[Address, Attempt], Awaitable[None]]
"""Connects an attempt, or raises EndedError. The caller bounds the wait."""


async def connect_to(address: Address, attempt: Attempt) -> None:
    loop = asyncio.get_running_loop()
    try:
        if isinstance(address, UnixAddress):
            await loop.create_unix_connection(lambda: attempt, str(address.path))
        else:
            await loop.create_connection(lambda: attempt, address.host, address.port)
    except OSError as error:
        if error.errno in _OUT_OF_ROOM:
            raise refusal(
                503,
                "overloaded",
                f"No more connections to the worker can be opened ({errno.errorcode[error.errno]}). "
                "Retry shortly, or raise the limit on open files.",
            ) from None
        raise EndedError(NOT_ACCEPTED) from None
