"""Works out where the worker listens and the exact command that starts it."""

import re
import socket
from collections.abc import Mapping
from pathlib import Path
from time import time
from typing import Any, Self

import msgspec

from proxy.keeper.program import changed_variables
from proxy.runtime.address import Address, TcpAddress, UnixAddress, parse_address
from proxy.runtime.values import show_command
from proxy.settings import PREFIX, Settings
from proxy.worker.gpu_plan import GpuPlan


class Launch(msgspec.Struct, frozen=True):
    """One way to start the worker and to reach it. An attached worker has no command."""

    template: tuple[str, ...]
    ready_template: tuple[str, ...]
    model: str | None
    environ: dict[str, str]
    address: str
    port_is_ours: bool
    """Whether tailrace chose the port."""
    key: str | None
    gpu_plan: GpuPlan

    @classmethod
    def of(cls, settings: Settings, environ: Mapping[str, str], folder: Path | None) -> Self:
        address = settings.worker_url
        if folder and not address and settings.has_placeholder("socket"):
            address = UnixAddress(folder / "worker.sock")
        inherited = {name: text for name, text in environ.items() if name.upper() != f"{PREFIX}ADMIN_TOKEN"}
        return cls(
            () if settings.attached else settings.worker_command,
            settings.ready_command or (),
            settings.model,
            # Through a pipe, Python would buffer its output, and lose the last lines in a crash.
            {"PYTHONUNBUFFERED": "1", **inherited},
            str(address or _free_port()),
            address is None,
            _api_key(settings, environ),
            GpuPlan.of(settings),
        )

    @property
    def command(self) -> list[str]:
        return self.fill(self.template)

    def fill(self, command: tuple[str, ...]) -> list[str]:
        return fill_in(command, self.model, parse_address(self.address))

    def starts_the_same_as(self, other: "Launch | None") -> bool:
        return (
            other is not None
            and (self.command, self.address) == (other.command, other.address)
            and self.fill(self.ready_template) == other.fill(other.ready_template)
            and all(name.startswith(PREFIX) for name in changed_variables(self.environ, other.environ))
        )


class Fallback(msgspec.Struct, frozen=True):
    """A changed command that failed, so that the last good one runs in its place."""

    failed: Launch
    at: float
    """Seconds since the epoch."""
    evidence: str


class Model(msgspec.Struct):
    """An entry of the worker's /v1/models. Servers other than vLLM may put anything in the last three."""

    id: str
    root: Any = None
    parent: Any = None
    owned_by: Any = None


class SavedLaunches(msgspec.Struct):
    current: Launch
    """That of the running worker, or of the last."""
    last_ready: Launch | None = None
    fallback: Fallback | None = None


class Launches:
    """Which command runs and which runs next. After a reload, those can differ."""

    def __init__(self, wanted: Launch) -> None:
        self._wanted = wanted
        self.restore(SavedLaunches(wanted))

    @property
    def current(self) -> Launch:
        return self._saved.current

    @property
    def any_has_served(self) -> bool:
        return self._saved.last_ready is not None

    def save(self) -> SavedLaunches:
        return self._saved

    def restore(self, saved: SavedLaunches) -> None:
        self._saved = saved
        self.address: Address = parse_address(saved.current.address)

    def apply_settings(self) -> None:
        """What can change without a new start does so now, such as an attached worker's address."""
        saved = self._saved
        # A port that we chose is kept, or the same command would pass for a changed one.
        for known in (saved.last_ready, saved.current, saved.fallback and saved.fallback.failed):
            if known and known.port_is_ours and self._wanted.port_is_ours:
                self._wanted = msgspec.structs.replace(self._wanted, address=known.address)
        if saved.fallback and not self._wanted.starts_the_same_as(saved.fallback.failed):
            saved.fallback = None
        if not self._wanted.template or self._wanted.starts_the_same_as(saved.current):
            self.use(self._wanted)

    def advance(self) -> bool:
        """Chooses the launch for a new start. Returns whether it differs from the last."""
        last = self.current
        self.use(self._next())
        return not self.current.starts_the_same_as(last)

    def note_ready(self) -> None:
        self._saved.last_ready = self.current

    def fall_back(self, evidence: str) -> Launch | None:
        """After a failed start: the launch to go back to, if the failed one was a change."""
        saved = self._saved
        is_change = self.current.template and not self.current.starts_the_same_as(saved.last_ready)
        if not (saved.last_ready and is_change and self._wanted.starts_the_same_as(self.current)):
            return None
        saved.fallback = Fallback(self.current, time(), evidence)
        return saved.last_ready

    @property
    def fallback(self) -> Fallback | None:
        return self._saved.fallback

    def try_again(self) -> None:
        self._saved.fallback = None

    def is_outdated(self) -> bool:
        return not self._next().starts_the_same_as(self.current)

    def remark(self) -> str | None:
        """For the operator who has just reloaded."""
        if self._saved.fallback:
            return "This worker command has failed, so the last good one stays. POST /restart tries it again."
        if self.is_outdated():
            return "The worker's commands or environment change at its next start, as after POST /restart."
        served = self._saved.last_ready
        if served and not served.template and served.address != self.current.address:
            return "Requests go to the new address once the worker there is ready; see `tailrace status`."
        return None

    def describe(self) -> dict[str, object]:
        fallback = self._saved.fallback
        return {
            "command": show_command(self.current.command) or None,
            "next_command": show_command(self._next().command) if self.is_outdated() else None,
            "fallback": fallback
            and {
                "failed_command": show_command(fallback.failed.command),
                "at": fallback.at,
                "evidence": fallback.evidence,
            },
        }

    def _next(self) -> Launch:
        return (self._saved.fallback and self._saved.last_ready) or self._wanted

    def use(self, launch: Launch) -> None:
        self._saved.current = launch
        self.restore(self._saved)


def _free_port() -> TcpAddress:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return TcpAddress("127.0.0.1", probe.getsockname()[1])


def _api_key(settings: Settings, environ: Mapping[str, str]) -> str | None:
    words = [part for word in settings.worker_command for part in word.split("=", 1)]
    for name in ("--api-key", "--api_key", "VLLM_API_KEY"):
        if name in words[:-1] and not settings.worker_api_key:
            return words[words.index(name) + 1]
    return settings.worker_api_key or environ.get("VLLM_API_KEY", "").strip() or None


def fill_in(command: tuple[str, ...], model: str | None, address: Address) -> list[str]:
    known = {"{model}": model} if model else {}
    if isinstance(address, UnixAddress):
        known["{socket}"] = str(address.path)
    else:
        known["{port}"] = str(address.port)
    # One pass, so that braces in a model's name or a JSON flag stay as they are.
    return [re.sub(r"\{\w+\}", lambda match: known.get(match[0], match[0]), word) for word in command]
