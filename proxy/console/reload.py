"""`tailrace reload`: finds the keeper, asks it for a new relay, and says what changed."""

import asyncio
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from time import monotonic

from proxy.console.arguments import LOOPBACK_OF, CommandError
from proxy.keeper.program import Program, changed_variables, own_relay_command
from proxy.keeper.reloads import Advertised, advertised, key_of
from proxy.runtime.address import Address, TcpAddress, UnixAddress, address_of
from proxy.runtime.channel import Channel, Message
from proxy.runtime.sockets import peer_of
from proxy.runtime.tasks import first, within
from proxy.settings import NAMES, PREFIX, SettingsError, describe, given, nearest_setting

_GREETING_S = 5
_ANSWER_S = 600
_LOOKING_S = 2


class _NotAskedError(Exception):
    """This keeper cannot be asked, though it may be the one that is meant."""


def read_changes(assignments: Sequence[str]) -> dict[str, str]:
    """A name may come with or without the prefix, in either case."""
    changes = {}
    for assignment in assignments:
        written, equals, value = assignment.partition("=")
        short = written.strip().lstrip("-").upper().replace("-", "_").removeprefix(PREFIX)
        if not equals:
            # It is not quoted, since it may be half of a secret.
            raise SettingsError(
                "Each change is NAME=VALUE, as in MAX_INFLIGHT=64. Put quotes around a value with spaces."
            )
        if PREFIX + short not in NAMES:
            raise SettingsError(
                f"{written} is not a setting. The nearest is {nearest_setting(PREFIX + short)}. "
                "To change the worker's own variables, export them and use --environment."
            )
        changes[PREFIX + short] = value
    return changes


async def reload(
    admin: Address, keeper_pid: str | None, environ: Mapping[str, str] | None, changes: dict[str, str]
) -> list[str]:
    """Returns the lines to print. systemd gives the pid, which holds even if the address was edited."""
    request = {"relay_command": own_relay_command(), "environ": environ and dict(environ), "changes": changes}
    # A keeper that has only just been started has no socket yet.
    due_at = monotonic() + _LOOKING_S
    while not (answer := await _ask_each(admin, keeper_pid, request)):
        if monotonic() > due_at:
            raise CommandError(
                f"No tailrace has its admin port at {admin} on this machine. "
                f"Name that port with --admin or {PREFIX}ADMIN_LISTEN.",
            )
        await asyncio.sleep(_LOOKING_S / 20)
    if answer["status"]:
        aftermath = "Nothing was changed." if answer.get("intact") else "The earlier settings stay."
        raise CommandError(f"{answer['message']}\n{aftermath}", status=answer["status"])
    return list(_account(answer))


async def _ask_each(admin: Address, keeper_pid: str | None, request: Message) -> Message | None:
    sockets, problem = advertised(), None
    by_pid = [(found, None) for found in sockets if found.pid == keeper_pid]
    for found, address in [*by_pid, *((found, admin) for found in sockets if found.key == key_of(admin))]:
        try:
            if answer := await _ask(found, address, request):
                return answer
        except _NotAskedError as error:
            problem = str(error)
    if problem:
        raise CommandError(problem)
    return None


async def _ask(found: Advertised, admin: Address | None, request: Message) -> Message | None:
    """None if this is not the keeper that is meant."""
    connected = socket.socket(socket.AF_UNIX)
    with closing(Channel(connected, takes_descriptors=True)) as channel:
        greeting: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        channel.handlers["greeting"] = greeting.set_result
        if connected.connect_ex(found.name):
            return None
        await within(_GREETING_S, first(asyncio.wait([greeting]), channel.run()))
        if not greeting.done():
            raise _NotAskedError(f"The keeper, process {found.pid}, does not answer. Is it stopped?")
        if refusal := greeting.result()["refusal"]:
            raise _NotAskedError(refusal)
        # A reload can hold secrets, and any process can take a keeper's name.
        if not (
            _holds(admin, connected, channel.descriptors)
            if admin
            else _is_run_by_owner_of(found.pid, connected)
        ):
            return None
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_S):
                if answer := await first(channel.call("reload", **request), channel.run()):
                    return dict(answer)
    raise CommandError("tailrace stopped, or gave no answer, during the reload.")


def _account(answer: Message) -> Iterator[str]:
    before, after = (Program(**program) for program in answer["programs"])
    old_version, new_version = answer["versions"]
    yield f"Reloaded. Relay {answer['pid']} serves, with tailrace {new_version}."
    if before.relay_command != after.relay_command or old_version != new_version:
        yield f"Installation: {before.installation} ({old_version}) -> {after.installation} ({new_version})"
    old, new = (given(program.environ, program.worker_command) for program in (before, after))
    changed = [
        f"{was.name}: {was.value or '(unset)'} -> {now.value or '(unset)'}"
        for was, now in zip(
            describe(before.environ, before.worker_command),
            describe(after.environ, after.worker_command),
            strict=True,
        )
        if old.get(was.name) != new.get(was.name)
    ]
    others = [name for name in changed_variables(before.environ, after.environ) if name not in NAMES]
    yield from changed or ["No setting changed."]
    if others:
        yield f"Other variables that changed: {', '.join(others)}"
    yield from answer["remarks"]


def _is_run_by_owner_of(pid: str, connected: socket.socket) -> bool:
    with suppress(OSError):
        return peer_of(connected).user in (os.geteuid(), Path(f"/proc/{pid}").stat().st_uid)
    return False


def _holds(admin: Address, connected: socket.socket, shown: list[int]) -> bool:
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
