"""The relay's orders to the keeper, which runs the workers and their hooks so that they outlive it."""

import asyncio
from collections.abc import Mapping, Sequence
from time import monotonic

from proxy.keeper.child import describe_exit
from proxy.keeper.processes import WORKER
from proxy.keeper.stopping import Living
from proxy.runtime.channel import Channel, Message
from proxy.settings import PREFIX


class Commands:
    """Each order names a worker by its id. The keeper starts a command only once for a worker and attempt."""

    def __init__(self, keeper: Channel, hooks_environ: Mapping[str, str]) -> None:
        self._keeper = keeper
        self._hooks_environ = hooks_environ

    async def spawn_worker(self, worker: int, command: list[str], environ: Mapping[str, str]) -> int:
        started = await self._keeper.call("spawn", **_run(worker), command=command, environ=environ)
        return int(started["pid"])

    async def find_worker(self, worker: int) -> int | None:
        found = await self._keeper.call("find", **_run(worker))
        return int(found["pid"]) if found else None

    async def wait_for_worker(self, worker: int) -> tuple[int, float]:
        """Its exit status, and when it ended. That may have been before this relay began."""
        ended = await self._keeper.call("wait", **_run(worker))
        return ended["status"], ended["ended_at"]

    async def run_hook(
        self, worker: int, setting: str, command: list[str], timeout_s: float, attempt: int = 0
    ) -> str | None:
        """Runs a setting's command to its end. Returns what went wrong, if anything."""
        run = _run(worker, setting.lower(), attempt)
        try:
            started = await self._keeper.call("spawn", **run, command=command, environ=self._hooks_environ)
            # One that ended under an earlier relay is not late, however long ago it began.
            async with asyncio.timeout(max(started["began_at"] + timeout_s - monotonic(), min(timeout_s, 1))):
                status = (await self._keeper.call("wait", **run))["status"]
        except TimeoutError:
            # Not when we are cancelled, since it must outlive this relay. Its next run ends it too.
            self._keeper.send("kill", **run)
            return f"{PREFIX}{setting} did not end within {timeout_s:g} s."
        except OSError as error:
            return f"{PREFIX}{setting} cannot be run: {error.strerror}."
        return None if status == 0 else f"{PREFIX}{setting} {describe_exit(status)}."

    def keep_only(self, workers: list[int]) -> None:
        """From now on, what is left of any other worker shows in each scan, and gets each signal."""
        self._keeper.send("keep_only", workers=workers)

    async def scan(self, worker: int, *, fully: bool) -> Living:
        """Unless `fully`, a keeper with no free descriptor answers from its last scan."""
        return _living(await self._keeper.call("scan", worker=worker, fully=fully))

    async def signal(self, worker: int, numbers: Sequence[int], *, spare_cleaners: bool) -> Living:
        return _living(
            await self._keeper.call("signal", worker=worker, numbers=numbers, spare_cleaners=spare_cleaners)
        )

    def spare_survivors(self, worker: int) -> None:
        self._keeper.send("spare_survivors", worker=worker)

    async def make_folder(self) -> None:
        await self._keeper.call("make_folder")


def _run(worker: int, name: str = WORKER, attempt: int = 0) -> Message:
    return {"worker": worker, "name": name, "attempt": attempt}


def _living(found: Message) -> Living:
    return Living(set(found["pids"]), set(found["cleaners"]))
