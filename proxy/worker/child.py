"""One command that tailrace runs, in a session of its own, with its output going to the log."""

import asyncio
import io
import os
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import IO, ClassVar, cast

import structlog

from proxy.runtime.tasks import within
from proxy.settings import PREFIX
from proxy.worker.errors import ErrorFinder, WorkerError
from proxy.worker.threads import ThreadChanges

log = structlog.get_logger()

MAX_LINE_CHARACTERS = 16 * 1024
_KEPT_LINES = 2000  # each of vLLM's processes prints a long traceback after the line that names the cause
_KEPT_CHARACTERS = 1000
_LAST_OUTPUT_S = 0.1  # enough to empty the pipe, which an orphan may hold open
_OUTPUT_END_S = 5  # on a busy host, a pipe full of short lines takes seconds to log
_BURST_CHARACTERS = 1024 * 1024
_CHARACTERS_PER_S = 512 * 1024
_LINE_OVERHEAD_CHARACTERS = 100
_NOT_INHERITED = {
    f"{PREFIX}ADMIN_TOKEN",
    "LISTEN_FDNAMES",
    "LISTEN_FDS",
    "LISTEN_PID",
    "NOTIFY_SOCKET",
    "WATCHDOG_PID",
    "WATCHDOG_USEC",
}


class _RateLimitedLog:
    """Keeps a flood of output from crowding tailrace's own lines out of the log."""

    def __init__(self, log_event: str) -> None:
        self._log_event = log_event
        self._left = float(_BURST_CHARACTERS)
        self._filled_at = monotonic()
        self._skipped = 0

    def write(self, line: str) -> bool:
        """Returns whether the line was logged."""
        if (now := monotonic()) - self._filled_at >= 1:
            self._left = min(self._left + (now - self._filled_at) * _CHARACTERS_PER_S, _BURST_CHARACTERS)
            self._filled_at = now
            self.report_skipped()
        if self._left > 0:
            self._left -= len(line) + _LINE_OVERHEAD_CHARACTERS
            log.info(self._log_event, line=line)
            return True
        self._skipped += 1
        return False

    def report_skipped(self) -> None:
        if self._skipped:
            log.warning(f"{self._log_event}_skipped", lines=self._skipped)
            self._skipped = 0


class Child:
    """A running command: its exit status, the last lines of its output, and the errors in that."""

    _awaited_pids: ClassVar[set[int]] = set()
    # A command that is reaped before its pid is noted would seem to have exited with status 0.
    _spawning = threading.Lock()

    @classmethod
    def reap_unless_awaited(cls, pid: int) -> None:
        with cls._spawning, suppress(ChildProcessError):
            if pid not in cls._awaited_pids:
                os.waitpid(pid, os.WNOHANG)

    def __init__(self, command: list[str], log_event: str, environ: Mapping[str, str]) -> None:
        inherited = {name: value for name, value in os.environ.items() if name.upper() not in _NOT_INHERITED}
        with self._spawning:
            self._process = subprocess.Popen(
                command,
                # Through a pipe, Python would buffer its output, and lose the last lines in a crash.
                env={"PYTHONUNBUFFERED": "1", **inherited, **environ},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            self.pid = self._process.pid
            self._awaited_pids.add(self.pid)
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._errors = ErrorFinder()
        self._reading_errors = threading.Lock()
        self._output_ended = False
        self._changes = ThreadChanges()
        # A thread, so that a flood of lines cannot hold the loop.
        threading.Thread(target=self._read, args=[log_event], name=log_event, daemon=True).start()
        # Not a pidfd, which takes a free descriptor and a kernel that has them.
        threading.Thread(target=self._announce_exit, name=f"exit of {self.pid}", daemon=True).start()

    def poll(self) -> int | None:
        status = self._process.poll()
        if status is not None:
            self.disown()
        return status

    def disown(self) -> None:
        self._awaited_pids.discard(self.pid)

    async def exited(self) -> str:
        """Waits, then says how: "exited with status 0"."""
        await self._changes.until(lambda: self.poll() is not None)
        status = self._process.returncode
        return f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"

    async def last_lines(self) -> list[str]:
        await within(_OUTPUT_END_S, self._changes.until(lambda: self._output_ended))
        return list(self._lines.copy())

    async def error(self, since: float) -> WorkerError | None:
        """The error that ended it, among those printed from that time on."""
        await within(_LAST_OUTPUT_S, self._changes.until(lambda: self._output_ended))
        with self._reading_errors:
            return self._errors.root(since)

    async def kill_group(self) -> None:
        if self.poll() is None:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            await within(1, self.exited())

    def _announce_exit(self) -> None:
        # WNOWAIT leaves the reaping to `poll`, so the pid stays ours for as long as we may signal it.
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self._changes.announce()

    def _read(self, log_event: str) -> None:
        try:
            self._log_output(log_event)
        finally:
            self._output_ended = True
            self._changes.announce()

    def _log_output(self, log_event: str) -> None:
        limited = _RateLimitedLog(log_event)
        # Universal newlines also end a line at the CR with which a progress bar redraws itself.
        with io.TextIOWrapper(cast(IO[bytes], self._process.stdout), "utf-8", "backslashreplace") as output:
            while line := output.readline(MAX_LINE_CHARACTERS):
                if line := line.removesuffix("\n"):
                    self._lines.append(kept := line[:_KEPT_CHARACTERS])
                    # Reading all of a flood closely would slow the worker down.
                    if limited.write(line) or "rror" in kept:
                        with self._reading_errors:
                            self._errors.read(kept, monotonic())
        limited.report_skipped()


async def run_hook(name: str, command: list[str], timeout_s: float, environ: Mapping[str, str]) -> str | None:
    """Runs a setting's command to its end. Returns what went wrong, if anything."""
    try:
        child = Child(command, f"{name.lower()}_output", environ)
    except OSError as error:
        return f"{PREFIX}{name} cannot be run: {error.strerror}."
    try:
        async with asyncio.timeout(timeout_s):
            ending = await child.exited()
    except TimeoutError:
        return f"{PREFIX}{name} did not end within {timeout_s:g} s."
    finally:
        await child.kill_group()
    return None if child.poll() == 0 else f"{PREFIX}{name} {ending}."
