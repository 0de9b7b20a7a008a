"""What only the kernel can do for, or say about, a socket."""

import fcntl
import select
import socket
import struct
import termios
from typing import Literal

# Without it a client that stops reading pins about 4 MB of kernel buffer.
_MAX_UNSENT_BYTES = 16 * 1024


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
