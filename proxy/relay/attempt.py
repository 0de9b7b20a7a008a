"""One connection to a worker, for one request. Closing it is what cancels the generation."""

import asyncio
import errno
import mmap
from collections.abc import Awaitable, Callable
from typing import Protocol, cast

from proxy.exchange import NOT_ACCEPTED, EndedError, refusal
from proxy.relay.chunks import CRLF, SIZE_LINES, SMALL_CHUNK_BYTES
from proxy.relay.response_reader import Parts, ResponseReader
from proxy.runtime.address import Address, UnixAddress

CONNECT_TIMEOUT_S = 10
READ_BYTES = 64 * 1024
# One buffer serves every connection: each read is copied out before the next begins. Its size bounds
# what a stalled client costs.
_BUFFER = mmap.mmap(-1, READ_BYTES)  # unlike a bytearray, a slice of it is `bytes` in one step
_OUT_OF_ROOM = {errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL}


class Receiver(Protocol):
    """Whoever an attempt reports to."""

    def on_connected(self, attempt: "Attempt") -> None: ...

    def on_worker_reading(self, reading: bool) -> None:
        """Whether the worker has taken all that was sent to it."""

    def on_read(self, parts: Parts) -> None: ...

    def on_fault(self, error: Exception) -> None:
        """Our own code raised while it handled what the worker did."""


class Attempt(asyncio.BufferedProtocol):
    __slots__ = ("_chunk_taker", "_reader", "_reading", "_receiver", "_take_chunk", "_transport")

    def __init__(self, receiver: Receiver, reader: ResponseReader) -> None:
        self._receiver: Receiver | None = receiver
        self._reader = reader
        self._transport: asyncio.Transport | None = None
        self._reading = True
        self._chunk_taker: Callable[[bytes], object] | None = None
        self._take_chunk: Callable[[bytes], object] | None = None  # the taker, while between chunks

    def send_chunks_to(self, taker: Callable[[bytes], object]) -> None:
        """From now on, a read that is one small whole chunk goes to `taker`, and not to the receiver."""
        self._chunk_taker = taker

    def send(self, *pieces: bytes | bytearray) -> bool:
        """Returns whether the kernel took it all. If not, `on_worker_reading` says when it has."""
        if self._transport is None or self._transport.is_closing():
            return True
        self._transport.writelines(pieces)
        return not self._transport.get_write_buffer_size()

    def set_reading(self, reading: bool) -> None:
        self._reading = reading
        if reading:
            self._read_again()
        elif self._transport:
            self._transport.pause_reading()

    def close(self) -> None:
        """The receiver hears nothing after this."""
        self._receiver = self._take_chunk = self._chunk_taker = None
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
        data, take_chunk = _BUFFER[:nbytes], self._take_chunk
        # Nearly every read is one event in one chunk, and then its length says what its size line must be.
        if (
            take_chunk
            and nbytes < SMALL_CHUNK_BYTES
            and data.startswith(SIZE_LINES[nbytes])
            and data[-2:] == CRLF
        ):
            try:
                take_chunk(data)
            except Exception as error:  # noqa: BLE001  # the receiver logs it
                self._report_fault(error)
            return
        self._read(data)
        if nbytes == READ_BYTES and self._transport:
            # libuv would read a full socket 32 times running; let the other streams have their turn.
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_again)

    def eof_received(self) -> None:
        self._read(b"")

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        if exc and not isinstance(exc, OSError):
            self._report_fault(exc)
        elif self._receiver:
            self._receiver.on_read(Parts(broken=True))

    def pause_writing(self) -> None:
        self._report_worker_reading(False)

    def resume_writing(self) -> None:
        self._report_worker_reading(True)

    def _read(self, data: bytes) -> None:
        try:
            if self._receiver:
                self._receiver.on_read(self._reader.feed(data))
        except Exception as error:  # noqa: BLE001  # the receiver logs it
            self._report_fault(error)
        self._take_chunk = self._chunk_taker if self._reader.between_chunks else None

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


Connect = Callable[[Attempt], Awaitable[None]]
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
