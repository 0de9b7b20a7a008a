"""Tells the keeper that is meant from a process which only took such a name. A reload can hold secrets."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from proxy.console.environment import LOOPBACK_OF
from proxy.keeper.reloads import key_of
from proxy.runtime.address import Address, TcpAddress, UnixAddress, address_of
from proxy.runtime.sockets import peer_of


def is_run_by_owner_of(pid: str, connected: socket.socket) -> bool:
    with suppress(OSError):
        return peer_of(connected).user in (os.geteuid(), Path(f"/proc/{pid}").stat().st_uid)
    return False


def holds(admin: Address, connected: socket.socket, shown: list[int]) -> bool:
    """Whether one of the sockets that it showed is the one that listens at this address."""
    user = peer_of(connected).user
    if os.geteuid() not in (0, user):
        return False  # a real keeper would have refused us
    for descriptor in shown:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as listening:
            if listening.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and (
                _has_path(listening, admin, user)
                if isinstance(admin, UnixAddress)
                else _has_port(listening, admin)
            ):
                return True
    return False


def _has_path(listening: socket.socket, wanted: UnixAddress, user: int) -> bool:
    bound, owner = address_of(listening), wanted.path.stat().st_uid
    # Root's file may be one that systemd made. A relative name proves nothing: anyone can bind that.
    is_named = isinstance(bound, UnixAddress) and bound.path.is_absolute() and key_of(bound) == key_of(wanted)
    return owner == user or (owner == 0 and is_named)


def _has_port(listening: socket.socket, wanted: TcpAddress) -> bool:
    bound = address_of(listening)
    if not isinstance(bound, TcpAddress) or bound.port != wanted.port or not _is_tcp_here(listening):
        return False
    is_dual = bound.host == "::" and not listening.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    host = LOOPBACK_OF.get(wanted.host, wanted.host)
    for family, _, _, _, name in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
        with suppress(OSError), socket.socket(family) as probe:
            probe.bind(name)  # fails for another machine's address
            if bound.host == name[0] or is_dual or (bound.host in LOOPBACK_OF and family == listening.family):
                return True
    return False


def _is_tcp_here(listening: socket.socket) -> bool:
    """A socket that is passed on can be of another protocol, or from another network namespace."""
    table = Path("/proc/net/tcp6" if listening.family == socket.AF_INET6 else "/proc/net/tcp")
    inode = str(os.fstat(listening.fileno()).st_ino)
    with table.open() as rows:
        return any(row.split()[9] == inode for row in rows)
