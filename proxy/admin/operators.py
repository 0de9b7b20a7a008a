"""Tells whether a local connection is an operator's: root's, or that of the service's user or group."""

import grp
import os
import pwd
import re
import socket
from array import array
from contextlib import suppress
from pathlib import Path

from proxy.admin.owner import End, look_up_owner, search_for_owner
from proxy.runtime.errands import Errands
from proxy.runtime.sockets import hang_up, peer_of
from proxy.settings import PREFIX

_PATIENCE_S = 3
_SO_PEERGROUPS, _MAX_OPTION_BYTES = 59, 1024
# A setuid program has two users, and its groups are not those of whoever ran it.
_IDS = re.compile(rb"\nUid:\t(\d+)\t\1\t\1\t\1\nGid:\t(\d+)\t.*?\nGroups:\t([\d ]*)", re.DOTALL)
_UNKNOWN = (
    "tailrace could not find out whose connection this is. Connect from this machine and keep the "
    f"connection open, or give the server a {PREFIX}ADMIN_TOKEN."
)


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
