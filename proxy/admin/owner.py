"""Asks the kernel which user has the other end of a TCP connection within this machine.

Only an end that is connected and open counts. The kernel lists one that its process has closed as root's.
"""

import ipaddress
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

# sock_diag(7)
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_QUESTION = struct.Struct("=IHH8x BB2xI 4s16s16sIII")
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xII")
_ESTABLISHED = 1
_MAPPED = bytes(10) + b"\xff\xff"


class End(NamedTuple):
    host: bytes
    port: int

    @classmethod
    def named(cls, name: tuple[str, int]) -> Self:
        """The kernel files a mapped address under IPv4."""
        return cls(ipaddress.ip_address(name[0]).packed.removeprefix(_MAPPED), name[1])

    def as_listed(self, host_bytes: int) -> str:
        words = struct.unpack(f"={host_bytes // 4}I", (_MAPPED + self.host)[-host_bytes:])
        return "".join(f"{word:08X}" for word in words) + f":{self.port:04X}"


def look_up_owner(theirs: End, ours: End) -> int | None:
    """One look into the kernel's hash table, which is answered before `send` returns."""
    family = socket.AF_INET if len(theirs.host) == 4 else socket.AF_INET6
    ports = struct.pack("!HH", theirs.port, ours.port)
    head = _QUESTION.size, _SOCK_DIAG_BY_FAMILY, _REQUEST, family, socket.IPPROTO_TCP, _ANY
    with (
        suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.send(_QUESTION.pack(*head, ports, theirs.host, ours.host, 0, _ANY, _ANY))
        kind, state, user, inode = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
        # For an end that is gone, the answer can be about a socket that listens on its port.
        if kind == _SOCK_DIAG_BY_FAMILY and state == _ESTABLISHED and inode:
            return int(user)
    return None


def search_for_owner(theirs: End, ours: End) -> int | None:
    """For kernels without sock_diag, as in some sandboxes. It reads of every socket, so it needs a thread."""
    for table, host_bytes in (("tcp6", 16), ("tcp", 4)):
        if host_bytes < len(theirs.host):
            break
        wanted = f" {theirs.as_listed(host_bytes)} {ours.as_listed(host_bytes)} {_ESTABLISHED:02X} "
        with suppress(OSError), Path("/proc/net", table).open() as rows:
            for fields in (row.split() for row in rows if wanted in row):
                return int(fields[7]) if int(fields[9]) else None
    return None
