"""Has the keeper run the worker and the hooks, so that they outlive this relay."""

import asyncio
import signal
from collections.abc import Mapping
from time import monotonic
from typing import NamedTuple

from proxy.keeper.child import describe_exit
from proxy.runtime.channel import Channel
from proxy.settings import PREFIX


class Living(NamedTuple):
    """The worker's processes."""

    pids: set[int]
    cleaners: set[int]
    """Python's resource trackers, which remove the others' files from /dev/shm once those have died."""


class Commands:
    """A command has a name, and so has each of its runs. The keeper starts a run only once."""

    def __init__(self, keeper: Channel, environ: Mapping[str, str]) -> None:
        self._keeper = keeper
        self._environ = environ

    async def start(self, name: str, run: str, command: list[str], environ: Mapping[str, str]) -> int:
        started = await self._keeper.call("run", name=name, run=run, command=command, environ=environ)
        return int(started["pid"])

    async def find(self, name: str, run: str) -> int | None:
        found = await self._keeper.call("find", name=name, run=run)
        return int(found["pid"]) if found else None

    async def wait(self, name: str, run: str) -> int:
        return int(await self._keeper.call("wait", name=name, run=run))

    async def run_hook(self, setting: str, run: str, command: list[str], timeout_s: float) -> str | None:
        """Runs a setting's command to its end. Returns what went wrong, if anything."""
        name = setting.lower()
        try:
            started = await self._keeper.call(
                "run", name=name, run=run, command=command, environ=self._environ
            )
            # One that ended under an earlier relay is not late, however long ago it began.
            async with asyncio.timeout(max(started["began_at"] + timeout_s - monotonic(), min(timeout_s, 1))):
                status = await self.wait(name, run)
        except TimeoutError:
            # Not when we are cancelled, since it must outlive this relay. Its next run ends it too.
            self._keeper.send("kill", name=name, run=run)
            return f"{PREFIX}{setting} did not end within {timeout_s:g} s."
        except OSError as error:
            return f"{PREFIX}{setting} cannot be run: {error.strerror}."
        return None if status == 0 else f"{PREFIX}{setting} {describe_exit(status)}."

    async def scan(self, *, fully: bool) -> Living:
        """Unless `fully`, a keeper with no free descriptor answers from its last scan."""
        found = await self._keeper.call("scan", fully=fully)
        return Living(set(found["pids"]), set(found["cleaners"]))

    async def signal(self, *numbers: signal.Signals, spare_cleaners: bool = False) -> Living:
        found = await self._keeper.call("signal", numbers=numbers, spare_cleaners=spare_cleaners)
        return Living(set(found["pids"]), set(found["cleaners"]))

    def spare_survivors(self) -> None:
        self._keeper.send("spare_survivors")

    async def restore_folder(self) -> None:
        await self._keeper.call("restore_folder")
