"""What only the kernel can do for, or say about, a socket."""

import asyncio
import fcntl
import select
import socket
import struct
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, NoReturn, cast

from proxy.runtime.address import BACKLOG

# Without it a client that stops reading pins about 4 MB of kernel buffer.
_MAX_UNSENT_BYTES = 16 * 1024
_BACKLOG_PERIOD_S = 0.05
# Fewer than a full server keeps open to turn away, or it would reset some before it has read their requests.
_BACKLOG_AT_ONCE = 16
_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    pid: int
    user: int
    group: int


def peer_of(connected: socket.socket) -> Peer:
    """Who is at the other end of a Unix socket."""
    packed = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return Peer(*_CREDENTIALS.unpack(packed))


async def accept_on(listening: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> asyncio.Server:
    """Closing the server closes this process's descriptor alone. The port stays open in the keeper."""
    loop = asyncio.get_running_loop()
    if listening.family != socket.AF_UNIX:
        return await loop.create_server(protocol, sock=listening, backlog=BACKLOG)
    # From Python 3.13 on, uvloop would remove the socket's file.
    creating = cast(Any, loop).create_unix_server(
        protocol, sock=listening, backlog=BACKLOG, cleanup_socket=False
    )
    return cast(asyncio.Server, await creating)


async def accept_backlog(listening: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> NoReturn:
    """Runs beside `accept_on`. libuv accepts one connection in each turn, and a busy loop has few turns."""
    loop = asyncio.get_running_loop()
    while True:
        accepted: list[socket.socket] = []
        with suppress(OSError):  # none is waiting, or there is no descriptor
            while len(accepted) < _BACKLOG_AT_ONCE:
                accepted.append(listening.accept()[0])
        if accepted:
            each = (loop.connect_accepted_socket(protocol, client) for client in accepted)
            taking = asyncio.gather(*each, return_exceptions=True)
            try:
                await asyncio.shield(taking)
            finally:
                await taking  # they have left the kernel's queue, so not even a reload may drop them
        if len(accepted) < _BACKLOG_AT_ONCE:
            await asyncio.sleep(_BACKLOG_PERIOD_S)


def set_inherited_options(listening: socket.socket) -> None:
    """Each connection that is made from now on has them, which saves system calls for every client."""
    if listening.family != socket.AF_UNIX:
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)


def set_reset_on_close(client: socket.socket, reset: bool) -> None:
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


def undelivered_bytes(connected: socket.socket) -> int:
    """Bytes that our kernel holds and the other side's has not acknowledged."""
    count: int = struct.unpack("i", fcntl.ioctl(connected.fileno(), termios.TIOCOUTQ, bytes(4)))[0]
    return count


def hang_up(client: socket.socket) -> Literal["fin", "reset"] | None:
    """Sees a FIN or a reset behind bytes that we have not read."""
    poll = select.poll()
    poll.register(client.fileno(), select.POLLRDHUP)
    for _, events in poll.poll(0):
        return "reset" if events & select.POLLERR else "fin"
    return None
