"""Runs the worker and the hooks as the leading relay asks. It decides nothing."""

import signal
import subprocess
from asyncio import sleep, to_thread
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import IO, NoReturn, cast

from proxy.keeper.child import Child
from proxy.keeper.output import Output
from proxy.keeper.run_folder import RunFolder
from proxy.keeper.tree import ProcessTree
from proxy.runtime.channel import Handler, Message
from proxy.runtime.tasks import within

WORKER = "worker"
_KILL_S = 1
_LISTED_FILES = 20
_LOOK_PERIOD_S = 0.05
_REST_PER_LOOK = 4  # so that a neighbour who makes files all the time costs at most a fifth of a core

Note = Callable[..., None]
"""Has the leading relay log a level, an event and its fields."""


@dataclass(frozen=True)
class _Run:
    """The latest run of a command. The relay names each run, so a successor that asks again starts none."""

    name: str
    child: Child
    began_at: float

    def describe(self) -> Message:
        return {"run": self.name, "pid": self.child.pid, "began_at": self.began_at}


class Processes:
    def __init__(self, folder: RunFolder | None, note: Note) -> None:
        self._note = note
        self.output = Output()
        self.folder = folder
        self.tree = ProcessTree(folder.inherited, folder) if folder else None
        self._runs: dict[str, _Run] = {}

    def orders(self) -> dict[str, Handler]:
        orders: dict[str, Handler] = {
            "run": self._run,
            "find": lambda message: (run := self._find(message)) and run.describe(),
            "wait": self._wait,
            "kill": self._kill,
        }
        if (tree := self.tree) and (folder := self.folder):
            orders |= {
                "scan": lambda message: self._scan(tree, message),
                "signal": lambda message: self._signal(tree, message),
                "spare_survivors": lambda _: tree.spare_survivors(),
                "restore_folder": lambda _: to_thread(folder.restore),
            }
        return orders

    async def watch_shared_memory(self) -> NoReturn:
        """Only a living worker shows which files are its own, and it may die before the relay's next scan."""
        while True:
            began_at = monotonic()
            with suppress(OSError, RuntimeError):  # out of descriptors or threads
                if self.tree and self.tree.may_have_new_files():
                    await to_thread(self.tree.refresh)
            await sleep(max(_LOOK_PERIOD_S, _REST_PER_LOOK * (monotonic() - began_at)))

    async def close(self, stop_timeout_s: float | None) -> None:
        """With a timeout, it also stops the worker, which no relay has done."""
        if self.tree and stop_timeout_s is not None:
            await to_thread(self.tree.stop_all, stop_timeout_s)
        for name, run in self._runs.items():
            if name != WORKER:
                run.child.signal(signal.SIGKILL, group=True)
                await within(_KILL_S, run.child.exited())
        if self.tree:
            with suppress(OSError):
                self.tree.close()

    def _find(self, message: Message) -> _Run | None:
        run = self._runs.get(message["name"])
        return run if run and run.name == message["run"] else None

    def _run(self, message: Message) -> Message:
        if run := self._find(message):
            return run.describe()
        name = message["name"]
        if name != WORKER and (earlier := self._runs.get(name)):
            earlier.child.signal(signal.SIGKILL, group=True)
        child = Child(
            message["command"],
            env=message["environ"] | (self.tree.environ if self.tree else {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        run = self._runs[name] = _Run(message["run"], child, monotonic())
        self.output.collect(cast(IO[bytes], child.stdout), name, run.name)
        if name == WORKER and self.tree:
            self.tree.group = child.pid
        return run.describe()

    async def _wait(self, message: Message) -> int | None:
        return await run.child.exited() if (run := self._find(message)) else None

    def _kill(self, message: Message) -> None:
        if run := self._find(message):
            run.child.signal(signal.SIGKILL, group=True)

    async def _scan(self, tree: ProcessTree, message: Message) -> Message:
        return self._describe(tree, await to_thread(tree.scan if message["fully"] else tree.refresh))

    async def _signal(self, tree: ProcessTree, message: Message) -> Message:
        pids = await to_thread(tree.signal, *message["numbers"], spare_cleaners=message["spare_cleaners"])
        return self._describe(tree, pids)

    def _describe(self, tree: ProcessTree, pids: set[int]) -> Message:
        # Not in the answer, which a relay drops when it has stopped waiting for it.
        if removed := tree.take_removed():
            self._note("info", "shared_memory_removed", count=len(removed), files=removed[:_LISTED_FILES])
        return {"pids": list(pids), "cleaners": list(tree.cleaners)}
