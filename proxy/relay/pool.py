"""Connections to a worker: opening one, and keeping one for the next request."""

import asyncio
import errno
import mmap
import select
from collections import deque
from time import monotonic
from typing import cast

from proxy.exchange import NOT_ACCEPTED, Ending, refusal
from proxy.runtime.address import Address, UnixAddress

# vLLM closes an idle connection after 5 s, and a request that crossed that close would be lost.
REUSE_S = 1
# Some servers close much sooner without saying so. None is reused until one has lasted this long unused.
TRIAL_S = 2 * REUSE_S
READ_BYTES = 64 * 1024
# One buffer serves every connection: each read is copied out before the next begins. Its size bounds
# what a stalled client costs.
_BUFFER = mmap.mmap(-1, READ_BYTES)  # unlike a bytearray, a slice of it is `bytes` in one step
_OUT_OF_ROOM = {errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL}


async def connect(address: Address, protocol: asyncio.BaseProtocol) -> Ending | None:
    """Returns why there is no connection. The caller bounds the wait."""
    loop = asyncio.get_running_loop()
    try:
        if isinstance(address, UnixAddress):
            await loop.create_unix_connection(lambda: protocol, str(address.path))
        else:
            await loop.create_connection(lambda: protocol, address.host, address.port)
    except OSError as error:
        if error.errno not in _OUT_OF_ROOM:
            return NOT_ACCEPTED
        message = (
            f"No more connections to the worker can be opened ({errno.errorcode[error.errno]}). "
            "Retry shortly, or raise the limit on open files."
        )
        return refusal(503, "overloaded", message).ending
    return None


class WorkerConnection(asyncio.BufferedProtocol):
    """Passes what happens on it to the attempt that has it. While it has none, anything is its end."""

    __slots__ = ("_poll", "attempt", "idle_since", "transport")

    def __init__(self, attempt: asyncio.Protocol) -> None:
        self.attempt: asyncio.Protocol | None = attempt
        self.idle_since = 0.0
        self._poll: select.poll | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)
        if self.attempt:
            self.attempt.connection_made(transport)

    def get_buffer(self, sizehint: int) -> mmap.mmap:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        if self.attempt:
            self.attempt.data_received(_BUFFER[:nbytes])
        else:
            self.transport.abort()

    def eof_received(self) -> None:
        if self.attempt:
            self.attempt.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.attempt:
            self.attempt.connection_lost(exc)

    def pause_writing(self) -> None:
        if self.attempt:
            self.attempt.pause_writing()

    def resume_writing(self) -> None:
        if self.attempt:
            self.attempt.resume_writing()

    def is_quiet(self) -> bool:
        """Open, with nothing to read. It asks the kernel, as the loop may not yet have heard of a close."""
        if self.transport.is_closing():
            return False
        if self._poll is None:
            self._poll = select.poll()
            self._poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLIN)
        return not self._poll.poll(0)


class Pool:
    """One worker's idle connections. There are never more of them than there were requests at once."""

    def __init__(self) -> None:
        self._idle: deque[WorkerConnection] = deque()
        self._is_closed = False
        self._timer: asyncio.TimerHandle | None = None
        # Both are by whether the answer was chunked, since a server may close after one kind alone.
        self._trials: dict[bool, tuple[WorkerConnection, asyncio.TimerHandle]] = {}
        self._has_passed: dict[bool, bool] = {}

    def take(self) -> WorkerConnection | None:
        """The newest, so that those which a burst left over grow old."""
        if not (self._idle and monotonic() - self._idle[-1].idle_since < REUSE_S):
            return None
        if not self._idle[-1].is_quiet():
            self.close()  # a worker that closes by itself could next do so under a request
            return None
        return self._idle.pop()

    def put(self, idle: WorkerConnection, *, was_chunked: bool) -> None:
        has_passed = self._has_passed.get(was_chunked)
        if self._is_closed or has_passed is False or was_chunked in self._trials:
            idle.transport.abort()
            return
        idle.idle_since = monotonic()
        if not has_passed:
            timer = asyncio.get_running_loop().call_later(TRIAL_S, self._end_trial, was_chunked)
            self._trials[was_chunked] = idle, timer
            return
        self._idle.append(idle)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(REUSE_S, self._close_old)

    def close(self) -> None:
        """No connection is reused from now on."""
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        for idle, timer in self._trials.values():
            timer.cancel()
            idle.transport.abort()
        while self._idle:
            self._idle.pop().transport.abort()

    def _end_trial(self, was_chunked: bool) -> None:
        idle, _ = self._trials.pop(was_chunked)
        self._has_passed[was_chunked] = idle.is_quiet()
        idle.transport.abort()

    def _close_old(self) -> None:
        while self._idle and monotonic() - self._idle[0].idle_since >= REUSE_S:
            self._idle.popleft().transport.abort()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(REUSE_S / 4, self._close_old) if self._idle else None
