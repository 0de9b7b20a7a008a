"""What a relay is started from, and what keeper and relay must agree on."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

PROTOCOL = 2
"""Raised only by a change that an older keeper cannot serve. docs/architecture.md lists the messages.

`hello`, its refusal and `ending` must never change, since they are how two releases find that they differ.
"""
MAX_OLD_RELAYS = 8
NOT_UP, BAD_SETTING = 1, 2
RELOAD_RESULTS = {0: "ok", NOT_UP: "failed", BAD_SETTING: "rejected"}
"""By the exit status of `tailrace reload`."""

# These are meant for the keeper, or for the one command that systemd gave them to.
_SYSTEMDS_OWN = {
    "LISTEN_FDNAMES",
    "LISTEN_FDS",
    "LISTEN_PID",
    "MAINPID",
    "NOTIFY_SOCKET",
    "SYSTEMD_EXEC_PID",
    "WATCHDOG_PID",
    "WATCHDOG_USEC",
}
# Not an argument, since `ps` would show the worker's keys, and not the setting, which is text to be split.
_WORDS_VARIABLE = "WORKER_COMMAND_OF_TAILRACE"
# These differ between two commands that were given the same environment.
_INCIDENTAL = {
    "_",
    "INVOCATION_ID",
    "JOURNAL_STREAM",
    "MEMORY_PRESSURE_WATCH",
    "MEMORY_PRESSURE_WRITE",
    "OLDPWD",
    "PWD",
    "SHLVL",
}


def changed_variables(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    names = {*before, *after} - _INCIDENTAL
    return sorted(name for name in names if before.get(name) != after.get(name))


def for_relay(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name not in _SYSTEMDS_OWN}


def split_environ(environ: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The reverse of `Program.joined_environ`."""
    rest = dict(environ)
    words = json.loads(rest.pop(_WORDS_VARIABLE, "[]"))
    return rest, words


def own_relay_command() -> list[str]:
    """With links resolved, so that pointing `current` at another release changes nothing by itself."""
    python = Path(sys.executable)
    script = Path(__file__).resolve().parents[1] / "relay_process.py"
    # The interpreter itself is not resolved: it is a link out of its virtual environment.
    return [str(python.parent.resolve() / python.name), "-P", str(script)]


@dataclass(frozen=True)
class Exit:
    """An exit status, and what to tell the operator."""

    status: int
    message: str | None = None


@dataclass(frozen=True)
class Program:
    """An installation's relay, with its settings."""

    relay_command: list[str]
    environ: dict[str, str]
    worker_command: list[str]
    """The words after `tailrace serve --`, if there were any."""

    @classmethod
    def of_this_installation(cls, environ: Mapping[str, str], worker_command: Sequence[str]) -> Self:
        return cls(own_relay_command(), for_relay(environ), list(worker_command))

    @property
    def installation(self) -> Path:
        return Path(self.relay_command[0]).parents[1]

    def joined_environ(self) -> dict[str, str]:
        return self.environ | {_WORDS_VARIABLE: json.dumps(self.worker_command)}
