"""`tailrace reload`: finds the keeper, asks it for a new relay, and says what changed."""

import asyncio
import difflib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress

from proxy.keeper.program import NOT_UP, Program, changed_variables, own_relay_command
from proxy.keeper.reloads import Advertised, advertised, key_of, user_of
from proxy.runtime.address import Address, TcpAddress, UnixAddress, address_of, parse_address
from proxy.runtime.channel import Channel, Message
from proxy.runtime.tasks import first, within
from proxy.runtime.values import tidy
from proxy.settings import NAMES, PREFIX, Settings, SettingsError, describe, given

_GREETING_S = 5
_ANSWER_S = 600
_EVERY_ADDRESS = ("0.0.0.0", "::")


class ReloadError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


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
            known = [name.removeprefix(PREFIX) for name in NAMES]
            [nearest] = difflib.get_close_matches(short, known, n=1, cutoff=0)
            raise SettingsError(
                f"{written} is not a setting. The nearest is {PREFIX}{nearest}. "
                "To change the worker's own variables, export them and use --environment."
            )
        changes[PREFIX + short] = value
    return changes


def admin_address(flag: str | None, environ: Mapping[str, str]) -> Address:
    text = (
        flag
        or tidy(environ.get(f"{PREFIX}ADMIN_LISTEN", ""))
        or Settings.model_fields["admin_listen"].default
    )
    try:
        return parse_address(text.strip())
    except ValueError as error:
        name = "--admin" if flag else f"{PREFIX}ADMIN_LISTEN"
        raise SettingsError(f"{name} is not valid: {error}. Example: 127.0.0.1:8081") from None


async def reload(
    admin: Address, keeper_pid: str | None, environ: Mapping[str, str] | None, changes: dict[str, str]
) -> list[str]:
    """Returns the lines to print. systemd gives the pid, which holds even if the address was edited."""
    request = {"relay_command": own_relay_command(), "environ": environ and dict(environ), "changes": changes}
    sockets = advertised()
    candidates = [(found, None) for found in sockets if found.pid == keeper_pid]
    candidates_by_address = [(found, admin) for found in sockets if found.key == key_of(admin)]
    refusal = None
    for found, address in [*candidates, *candidates_by_address]:
        try:
            if answer := await _ask(found, address, request):
                break
        except PermissionError as error:
            refusal = str(error)
    else:
        raise ReloadError(
            NOT_UP,
            refusal
            or f"No tailrace has its admin port at {admin} on this machine. "
            f"Name that port with --admin or {PREFIX}ADMIN_LISTEN.",
        )
    if answer["status"]:
        raise ReloadError(answer["status"], f"{answer['message']}\nNothing was changed.")
    return list(_account(answer))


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
            return None
        if refusal := greeting.result()["refusal"]:
            raise PermissionError(refusal)
        if not _is_genuine(found, connected, channel.descriptors, admin):
            return None
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_S):
                if answer := await first(channel.call("reload", **request), channel.run()):
                    return dict(answer)
    raise ReloadError(NOT_UP, "tailrace stopped, or gave no answer, during the reload.")


def _is_genuine(found: Advertised, connected: socket.socket, shown: list[int], admin: Address | None) -> bool:
    """A request can hold secrets, so it goes only to a keeper that holds the admin port."""
    if admin is None:
        return user_of(connected) == os.geteuid() or _owner_of(found.pid) == user_of(connected)
    for descriptor in shown:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as listening:
            is_listening = listening.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if is_listening and _reaches(admin, address_of(listening), user_of(connected)):
                return True
    return False


def _owner_of(pid: str) -> int | None:
    with suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid  # noqa: PTH116
    return None


def _reaches(wanted: Address, bound: Address, user: int) -> bool:
    if isinstance(wanted, UnixAddress):
        # A relative name proves nothing, since anyone can bind one in a folder of their own.
        is_named = isinstance(bound, UnixAddress) and bound.path.is_absolute()
        return wanted.path.stat().st_uid == user or (is_named and key_of(bound) == key_of(wanted))
    if not isinstance(bound, TcpAddress) or bound.port != wanted.port:
        return False
    for family, _, _, _, name in socket.getaddrinfo(wanted.host, 0, type=socket.SOCK_STREAM):
        with suppress(OSError), socket.socket(family) as probe:
            probe.bind(name)  # fails for another machine's address
            if bound.host in (name[0], *_EVERY_ADDRESS):
                return True
    return False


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
