"""One run of the worker's command, in a process group of its own."""

import asyncio
import os
import signal
from contextlib import suppress
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Self

import structlog

from proxy.settings import PREFIX

log = structlog.get_logger()

MAX_LINE_BYTES = 16 * 1024


class WorkerProcess(asyncio.SubprocessProtocol):
    _transport: asyncio.SubprocessTransport

    def __init__(self) -> None:
        self.exited = asyncio.Event()
        self._partial_line = b""

    @classmethod
    async def start(cls, command: list[str]) -> Self:
        environ = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
        transport, process = await asyncio.get_running_loop().subprocess_exec(
            cls, *command, env=environ, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True
        )
        process._transport = transport
        return process

    @property
    def status(self) -> int | None:
        return self._transport.get_returncode()

    async def stop(self, timeout_s: float) -> None:
        self._signal_group(signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.exited.wait(), timeout_s)
        self._signal_group(signal.SIGKILL)
        await self.exited.wait()
        self._transport.close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > MAX_LINE_BYTES:
            lines.append(self._partial_line)
            self._partial_line = b""
        for line in lines:
            log.info("worker_output", line=line.decode(errors="replace"))

    def process_exited(self) -> None:
        self.exited.set()

    def _signal_group(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._transport.get_pid(), number)
