"""One request's connection to the worker. Closing it is what cancels the generation."""

import asyncio
import errno
import functools
import itertools
import mmap
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol, cast

import h11

from proxy.exchange import NOT_ACCEPTED, EndedError, refusal
from proxy.relay.response_head import Head
from proxy.relay.response_reader import CRLF, ResponseReader
from proxy.runtime.address import Address, UnixAddress

READ_BYTES = 64 * 1024
# One buffer serves every connection: each read is copied out before the next begins. Its size bounds
# what a stalled client costs.
_BUFFER = mmap.mmap(-1, READ_BYTES)  # unlike a bytearray, a slice of it is `bytes` in one step

# Nearly every read is one event in one chunk, and then its length says what its size line must be.
_MAX_EXPRESS_BYTES = 2048
_END = slice(-2, None)


def _size_lines() -> list[tuple[bytes, slice]]:
    """By the read's length. A length that no whole chunk has gets a line that nothing equals."""
    table = [(b"none", _END)] * 2 * _MAX_EXPRESS_BYTES
    for size in range(1, _MAX_EXPRESS_BYTES):
        line = b"%x\r\n" % size
        table[len(line) + size + len(CRLF)] = line, slice(len(line))
    return table


_SIZE_LINES = _size_lines()
# The loop sleeps between events, so each finds the processor's caches cold. Bookkeeping for a batch of
# them costs far less than it does one at a time.
_BATCH_CHUNKS = 40
_OUT_OF_ROOM = {errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL}


class Receiver(Protocol):
    def on_connected(self) -> None: ...

    def on_head(self, head: Head) -> None: ...

    def on_body(self, payload: bytes) -> None: ...

    def on_relayed(self, payloads: list[bytes], times: list[float]) -> None:
        """What went out by the express lane since the last call, and when."""

    def on_end(self, trailers: Sequence[tuple[bytes, bytes]]) -> None: ...

    def on_break(self) -> None: ...

    def on_worker_reading(self, reading: bool) -> None:
        """Whether the worker has taken all that was sent to it."""


def frame(payload: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(payload), payload)


def unframe(chunk: bytes) -> bytes:
    return chunk[chunk.index(CRLF) + 2 : -2]


class Upstream(asyncio.BufferedProtocol):
    __slots__ = (
        "_chunks",
        "_express",
        "_lane",
        "_paused",
        "_reader",
        "_receiver",
        "_room",
        "_times",
        "_transport",
    )

    # Returns the buffer without entering a Python frame.
    get_buffer = staticmethod(functools.partial(next, itertools.repeat(_BUFFER)))

    def __init__(self, receiver: Receiver, reader: ResponseReader) -> None:
        self._receiver: Receiver | None = receiver
        self._reader = reader
        self._transport: asyncio.Transport | None = None
        self._paused = False
        self._lane: Callable[[bytes], object] | None = None
        self._express: Callable[[bytes], object] | None = None  # the lane, while between chunks
        self._chunks: list[bytes] = []
        self._times: list[float] = []
        self._room = _BATCH_CHUNKS

    def open_express_lane(self, write_chunk: Callable[[bytes], object]) -> None:
        """From the next read on, a read that is one small whole chunk goes straight to `write_chunk`."""
        self._lane = write_chunk

    def catch_up(self) -> None:
        """Tells the receiver now about all that went by the express lane."""
        if self._chunks and self._receiver:
            chunks, times, self._chunks, self._times = self._chunks, self._times, [], []
            self._room = _BATCH_CHUNKS
            self._receiver.on_relayed([chunk[chunk.index(CRLF) + 2 : -2] for chunk in chunks], times)

    def catch_up_from(self, then: float) -> None:
        """Catches up if anything has waited since then."""
        if self._times and self._times[0] <= then:
            self.catch_up()

    async def connect(self, address: Address) -> None:
        """The caller bounds the wait."""
        loop = asyncio.get_running_loop()
        try:
            if isinstance(address, UnixAddress):
                await loop.create_unix_connection(lambda: self, str(address.path))
            else:
                await loop.create_connection(lambda: self, address.host, address.port)
        except OSError as error:
            if error.errno in _OUT_OF_ROOM:
                cause = errno.errorcode[error.errno]
                raise refusal(
                    503,
                    "overloaded",
                    f"No more connections to the worker can be opened ({cause}). "
                    "Retry shortly, or raise the limit on open files.",
                ) from None
            raise EndedError(NOT_ACCEPTED) from None

    def send(self, *pieces: bytes | bytearray) -> bool:
        """Returns whether the kernel took it all. If not, `on_worker_reading` says when it has."""
        if self._transport is None:
            return True
        self._transport.writelines(pieces)
        return not self._transport.get_write_buffer_size()

    def pause(self) -> None:
        self._paused = True
        if self._transport:
            self._transport.pause_reading()

    def resume(self) -> None:
        self._paused = False
        self._read_again()

    def close(self) -> None:
        """The receiver hears nothing after this."""
        self.catch_up()
        self._receiver = self._express = self._lane = None
        if self._transport:
            # Not `close`, which would wait to send the rest of a body.
            self._transport.abort()
            self._transport = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=0)
        if self._receiver is None:
            self.close()
        else:
            self._receiver.on_connected()

    def buffer_updated(self, nbytes: int) -> None:
        data = _BUFFER[:nbytes]
        express = self._express
        if express is not None and nbytes < _MAX_EXPRESS_BYTES:
            size_line, start = _SIZE_LINES[nbytes]
            if data[start] == size_line and data[_END] == CRLF:
                self._times.append(monotonic())
                self._chunks.append(data)
                express(data)
                self._room -= 1
                if self._room == 0:
                    self.catch_up()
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
        self.catch_up()
        if self._receiver:
            self._receiver.on_break()

    def pause_writing(self) -> None:
        if self._receiver:
            self._receiver.on_worker_reading(False)

    def resume_writing(self) -> None:
        if self._receiver:
            self._receiver.on_worker_reading(True)

    def _read_again(self) -> None:
        if self._transport and not self._paused:
            self._transport.resume_reading()

    def _read(self, data: bytes) -> None:
        """What came in one read leaves in one write."""
        self.catch_up()
        pieces: list[bytes] = []
        end: h11.EndOfMessage | None = None
        broken = False
        try:
            for part in self._reader.feed(data):
                if self._receiver is None:
                    return
                if isinstance(part, bytes):
                    pieces.append(part)
                elif isinstance(part, h11.EndOfMessage):
                    end = part
                    break
                else:
                    self._receiver.on_head(part)
        except h11.RemoteProtocolError:
            broken = True
        if self._receiver and (payload := b"".join(pieces)):
            self._receiver.on_body(payload)
        self._express = self._lane if self._reader.between_chunks else None
        if self._receiver and end:
            self._receiver.on_end(end.headers.raw_items())
        elif self._receiver and broken:
            self._receiver.on_break()
