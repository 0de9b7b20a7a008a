"""Tells whether a local connection is an operator's: root's, or that of the service's user or group."""

import grp
import ipaddress
import os
import pwd
import re
import socket
import struct
from array import array
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from proxy.runtime.sockets import hang_up, peer_of
from proxy.runtime.threads import Errands
from proxy.settings import PREFIX

# sock_diag(7)
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_QUESTION = struct.Struct("=IHH8x BB2xI 4s16s16sIII")
_ANSWER = struct.Struct("=4xH10x xB2x 48x 12xII")
_ESTABLISHED = 1
_MAPPED = bytes(10) + b"\xff\xff"
_PATIENCE_S = 3
_SO_PEERGROUPS, _MAX_OPTION_BYTES = 59, 1024
# A setuid program has two users, and its groups are not those of whoever ran it.
_IDS = re.compile(rb"\nUid:\t(\d+)\t\1\t\1\t\1\nGid:\t(\d+)\t.*?\nGroups:\t([\d ]*)", re.DOTALL)
_UNKNOWN = (
    "tailrace could not find out whose connection this is. Connect from this machine and keep the "
    f"connection open, or give the server a {PREFIX}ADMIN_TOKEN."
)


class End(NamedTuple):
    """One end of a TCP connection within this machine."""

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
    """Asks the kernel's hash table who has the other end. It answers before `send` returns.

    Only an end that is connected and open counts. The kernel lists one that its process has closed as root's.
    """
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


class Operators:
    def __init__(self) -> None:
        self._users, self._group = (0, os.geteuid()), os.getegid()
        # Accounts may be kept on a directory server that does not answer.
        self._errands = Errands("admin users")

    def close(self) -> None:
        self._errands.close()

    async def objection_to(self, connected: socket.socket | None) -> str | None:
        """None for an operator. Anyone else gets the reason, and what to do."""
        with suppress(OSError):  # which a timeout is, too
            if connected and (user := await self._user_of(connected)) is not None:
                if user in self._users or self._group in _groups_of(connected):
                    return None
                return await self._errands.ask(lambda: self._objection_to_user(user), _PATIENCE_S)
        return _UNKNOWN

    async def _user_of(self, connected: socket.socket) -> int | None:
        if connected.family == socket.AF_UNIX:
            return peer_of(connected).user
        ends = End.named(connected.getpeername()), End.named(connected.getsockname())
        if (user := look_up_owner(*ends)) is None and not _has_ended(connected):
            user = await self._errands.ask(lambda: search_for_owner(*ends), _PATIENCE_S)
        # Once our peer has gone, the same two ends may be another user's connection.
        return None if _has_ended(connected) else user

    def _objection_to_user(self, user: int) -> str | None:
        if _is_listed_in(self._group, user) or _runs_with(self._group, user):
            return None
        return (
            f"The user {_user_name(user)} may not use this route. It is for root, the service's user "
            f"({_user_name(self._users[1])}) and its group ({_group_name(self._group)}). "
            f"Use sudo, join that group, or give the server a {PREFIX}ADMIN_TOKEN and send that. "
            "Through ssh -L, you are the user that ssh logged in as."
        )


def _has_ended(connected: socket.socket) -> bool:
    return connected.fileno() < 0 or hang_up(connected) is not None


def _groups_of(connected: socket.socket) -> list[int]:
    """Only a Unix socket keeps those of the process that connected."""
    if connected.family != socket.AF_UNIX:
        return []
    groups = array("I", [peer_of(connected).group])
    with suppress(OSError):  # there are over 256, or the kernel does not tell
        groups.frombytes(connected.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MAX_OPTION_BYTES))
    return groups.tolist()


def _is_listed_in(group: int, user: int) -> bool:
    with suppress(KeyError):
        account = pwd.getpwuid(user)
        return group in os.getgrouplist(account.pw_name, account.pw_gid)
    return False


def _runs_with(group: int, user: int) -> bool:
    """systemd and containers give a process groups that no account lists."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            ids = process.stat().st_uid == user and _IDS.search((process / "status").read_bytes())
            if ids and int(ids[1]) == user and group in map(int, [ids[2], *ids[3].split()]):
                return True
    return False


def _user_name(user: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(user).pw_name
    return str(user)


def _group_name(group: int) -> str:
    with suppress(KeyError):
        return grp.getgrgid(group).gr_name
    return str(group)
