"""One relay process, as the keeper sees it."""

import asyncio
import signal
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from proxy.keeper.child import Child, describe_exit
from proxy.keeper.program import Exit, Program
from proxy.runtime.channel import Channel, Message, RemoteError
from proxy.runtime.process import STOP_SIGNALS
from proxy.runtime.tasks import first, within

_LAST_MESSAGES_S = 0.5
_EXIT_S = 10  # it may have log lines left to write


class Process(Protocol):
    """What the keeper needs of a `Child`."""

    pid: int

    async def exited(self) -> int: ...

    def signal(self, number: int) -> None: ...


Spawn = Callable[[Program, socket.socket], Process]
"""Starts a relay with its end of the link."""


def spawn_process(program: Program, link: socket.socket) -> Process:
    # A terminal signals every process of the job, and only the keeper may act on that.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        command = [*program.relay_command, str(link.fileno())]
        return Child(command, env=program.joined_environ(), pass_fds=[link.fileno()])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class GoneError(Exception):
    """The relay ended before it answered."""


class RelayProcess:
    def __init__(self, program: Program, spawn: Spawn) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self._process = spawn(program, theirs)
            except BaseException:
                ours.close()
                raise
        self.pid = self._process.pid
        self.channel = Channel(ours)
        self.channel.handlers |= {
            "prepared": self._on_prepared,
            "renew": self._on_renew,
            "beat": self._on_beat,
            "ending": self._on_ending,
        }
        self.hello: Message = {}
        self.is_prepared = self.wants_renewal = False
        self.remarks: list[str] = []
        """For whoever asked for the reload."""
        self.serving_since: float | None = None
        self.beat: Message = {}
        self.silent_s = 0.0
        self.exit: Exit | None = None
        """What it said of its own end. One that ends without a word has crashed."""
        self.fate = ""
        """Completes "The relay ...", once it has gone or has been killed."""
        self.gone = asyncio.Event()
        self.on_news: Callable[[], None] = lambda: None

    async def watch(self) -> None:
        """Returns once the process has ended, or has been killed and may yet be stuck in the kernel."""
        try:
            await first(self.channel.run(), self._until_exited())
            if not await within(_EXIT_S if self.exit else _LAST_MESSAGES_S, self._process.exited()):
                self.kill("closed its link to the keeper")
            if await within(_LAST_MESSAGES_S, self._process.exited()):
                self.fate = self.fate or describe_exit(await self._process.exited())
        finally:
            self._process.signal(signal.SIGKILL)
            self.channel.close()
            self.gone.set()

    def kill(self, fate: str) -> None:
        self.fate = self.fate or fate
        self._process.signal(signal.SIGKILL)
        self.channel.hang_up()

    async def call(self, operation: str, /, **fields: object) -> Any:
        async def until_gone() -> GoneError:
            await self.gone.wait()
            return GoneError()

        async def ask() -> Any:
            try:
                return await self.channel.call(operation, **fields)
            except (RemoteError, OSError) as error:
                return GoneError(error)

        if isinstance(result := await first(ask(), until_gone()), GoneError):
            raise result
        return result

    def served_s(self) -> float:
        return 0 if self.serving_since is None else monotonic() - self.silent_s - self.serving_since

    async def _until_exited(self) -> None:
        await self._process.exited()
        await asyncio.sleep(_LAST_MESSAGES_S)

    def _on_prepared(self, _: Message) -> None:
        self.is_prepared = True
        self.on_news()

    def _on_renew(self, _: Message) -> None:
        self.wants_renewal = True
        self.on_news()

    def _on_beat(self, message: Message) -> None:
        self.beat, self.silent_s = message, 0
        self.on_news()

    def _on_ending(self, message: Message) -> None:
        self.exit, self.silent_s = Exit(message["status"], message.get("message")), 0
        self.on_news()
