"""A process that the keeper started, and the reaping of those that it only inherited."""

import errno
import os
import subprocess
import threading
from contextlib import suppress
from time import monotonic
from typing import Any, ClassVar

from proxy.runtime.threads import ThreadChanges


def describe_exit(status: int) -> str:
    """Completes "The worker ..."."""
    return f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"


class Child:
    """Takes the arguments of `subprocess.Popen`."""

    _awaited: ClassVar[dict[int, "Child"]] = {}
    # A child that is reaped before its pid is noted would seem to have exited with status 0.
    _reaping = threading.RLock()

    @classmethod
    def reap(cls, pid: int) -> None:
        """Keeps the status of one that we started."""
        with cls._reaping, suppress(ChildProcessError):
            if child := cls._awaited.get(pid):
                child.poll()
            else:
                os.waitpid(pid, os.WNOHANG)

    @classmethod
    def reap_all(cls) -> None:
        """As a subreaper or a container's first process, we get the orphans."""
        with suppress(ChildProcessError):
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                cls.reap(dead.si_pid)

    def __init__(self, command: list[str], **options: Any) -> None:
        self.began_at = monotonic()
        self.ended_at: float | None = None
        with self._reaping:
            self._process = subprocess.Popen(command, **options)
            self.pid = self._process.pid
            self._awaited[self.pid] = self
        self.stdout = self._process.stdout
        self._changes = ThreadChanges()
        # Not a pidfd, which takes a free descriptor and a kernel that has them.
        try:
            threading.Thread(target=self._announce_exit, name=f"exit of {self.pid}", daemon=True).start()
        except RuntimeError:
            # At a limit on tasks, as if the fork had failed.
            with self._process:
                self._process.kill()
            self.poll()
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None

    def poll(self) -> int | None:
        with self._reaping:
            status = self._process.poll()
            if status is not None and self._awaited.get(self.pid) is self:
                del self._awaited[self.pid]
                self.ended_at = monotonic()
        return status

    async def exited(self) -> int:
        await self._changes.until(lambda: self.poll() is not None)
        return self._process.returncode

    def signal(self, number: int, *, group: bool = False) -> None:
        # Until it is reaped, no stranger can have its pid.
        with self._reaping, suppress(OSError):
            if self.poll() is None:
                os.kill(-self.pid if group else self.pid, number)

    def _announce_exit(self) -> None:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self._changes.announce()
