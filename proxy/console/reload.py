"""`tailrace reload`: finds the keeper, asks it for a new relay, and says what changed."""

import asyncio
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from time import monotonic

from proxy.console.proof import holds, is_run_by_owner_of
from proxy.keeper.program import NOT_UP, Program, changed_variables, own_relay_command
from proxy.keeper.reloads import Advertised, advertised, key_of
from proxy.runtime.address import Address
from proxy.runtime.channel import Channel, Message
from proxy.runtime.tasks import first, within
from proxy.settings import NAMES, PREFIX, SettingsError, describe, given, nearest_setting

_GREETING_S = 5
_ANSWER_S = 600
_LOOKING_S = 2


class ReloadError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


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
            raise ReloadError(
                NOT_UP,
                f"No tailrace has its admin port at {admin} on this machine. "
                f"Name that port with --admin or {PREFIX}ADMIN_LISTEN.",
            )
        await asyncio.sleep(_LOOKING_S / 20)
    if answer["status"]:
        aftermath = "Nothing was changed." if answer.get("intact") else "The earlier settings stay."
        raise ReloadError(answer["status"], f"{answer['message']}\n{aftermath}")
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
        raise ReloadError(NOT_UP, problem)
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
        if not (
            holds(admin, connected, channel.descriptors)
            if admin
            else is_run_by_owner_of(found.pid, connected)
        ):
            return None
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_S):
                if answer := await first(channel.call("reload", **request), channel.run()):
                    return dict(answer)
    raise ReloadError(NOT_UP, "tailrace stopped, or gave no answer, during the reload.")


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
