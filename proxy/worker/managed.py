"""A worker that tailrace runs itself."""

import asyncio
import errno
import signal
from asyncio import to_thread
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

import structlog

from proxy.runtime.address import Address, UnixAddress, remove_stale_socket
from proxy.runtime.process import lacks_descriptors
from proxy.runtime.tasks import first, within
from proxy.runtime.values import show_command
from proxy.settings import Settings
from proxy.worker import port_owner
from proxy.worker.child import Child
from proxy.worker.diagnosis import ADDRESS_IN_USE, NO_SUCH_COMMAND, Diagnosis, FailedStart, examine
from proxy.worker.gpus import GpuClaim, Gpus
from proxy.worker.launch import fill_in
from proxy.worker.lifecycle import Failure
from proxy.worker.probes import Canary
from proxy.worker.run_folder import RunFolder
from proxy.worker.tree import ProcessTree

log = structlog.get_logger()

_POLL_S = 0.05
_RECORD_PERIOD_S = 2
_HURRIED_STOP_S = 1
_KILL_TIMEOUT_S = 5
_CLEANING_S = 2
_SHORTAGE_POLL_S = 0.25
_DYING_S = 30  # an error from longer before an exit is one that the worker lived through
_NOT_RUNNABLE = {errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENOEXEC}


class ManagedWorker:
    def __init__(
        self,
        settings: Settings,
        address: Address,
        folder: RunFolder,
        tree: ProcessTree,
        gpus: Gpus,
        hurry: asyncio.Event,
    ) -> None:
        self._command = fill_in(settings.worker_command, settings.model, address)
        self._stop_timeout_s = settings.stop_timeout_s
        self._address = address
        self._folder = folder
        self._tree = tree
        self._gpus = gpus
        self._hurry = hurry
        self._claim = GpuClaim(gpus, set(), None)
        self._child: Child | None = None
        self._diagnosis: Diagnosis | None = None
        self._exit_status: int | None = None
        self._answered_at = 0.0
        self.pid: int | None = None
        self.environ = tree.environ
        self.restart_problem: str | None = None
        self.starting_evidence = "Starting the worker."
        self.start_timeout_s: float | None = settings.start_timeout_s
        self.start_silence_timeout_s: float | None = None
        self.refusal_means_exit = False
        self.stop_ends_hang = True

    def ends_requests_after(self, failure: Failure) -> bool:
        return True

    def backs_off_after(self, failure: Failure) -> bool:
        return True

    async def launch(self) -> Failure | None:
        self._child = self._diagnosis = self._exit_status = None
        return await self._once_descriptors_allow(self._launch)

    async def _launch(self) -> Failure | None:
        if pids := await self._scan_processes(fully=True):
            return Failure("leftovers", f"An earlier worker left processes behind: {_listed(pids)}.")
        if failure := await self._restore_folder():
            return failure
        if await to_thread(port_owner.is_taken, self._address):
            return self._stranger()
        self._remove_socket()
        self._claim = GpuClaim(self._gpus, self._gpus.pids, self._gpus.used_bytes)
        try:
            self._child = Child(self._command, "worker_output", self.environ)
        except OSError as error:
            if lacks_descriptors(error):
                raise
            self._diagnosis = NO_SUCH_COMMAND if error.errno in _NOT_RUNNABLE else None
            return Failure("start_failed", f"Cannot run {show_command(self._command[:1])}: {error.strerror}.")
        self.pid = self._tree.group = self._child.pid
        log.info("worker_launched", pid=self.pid, command=show_command(self._command))
        return None

    async def until_exited(self) -> Failure:
        if self._child is None:
            raise RuntimeError("not launched")
        # Status 0 is a failure too: it is what vLLM gives when its engine dies.
        ending = await first(self._child.exited(), self._keep_scanning())
        self._exit_status = self._child.poll()
        error = await self._child.error(since=max(self._answered_at, monotonic() - _DYING_S))
        return Failure("exit", f"The worker {ending}.", error.quote() if error else None)

    async def check_identity(self) -> Failure | None:
        self._answered_at = monotonic()
        await self._gpus.refresh()
        return await self._once_descriptors_allow(self._check_listener)

    async def _check_listener(self) -> Failure | None:
        if await to_thread(
            port_owner.stranger_listens, self._address, await self._scan_processes(fully=True)
        ):
            return self._stranger()
        self._claim.note_ready()
        return None

    async def stop(self, failure: Failure | None, canary: Canary | None) -> str | None:
        await self._scan_processes()
        # SIGCONT, since a stopped process would sit on the SIGTERM.
        await to_thread(self._tree.signal, signal.SIGTERM, signal.SIGCONT)
        await within(self._stop_timeout_s, first(self._until_gone(), self._until_hurried()))
        if not await self._kill():
            living = await self._scan_processes()
            pids = _listed(living - self._tree.cleaners or living)
            return f"These processes outlive SIGKILL, and may hold the GPU: {pids}."
        self.pid = None
        self._remove_socket()
        if failure is None or await within(
            max(self._stop_timeout_s, _KILL_TIMEOUT_S), self._until_released()
        ):
            return None
        if self._claim.held() == "surely":
            return "The old worker's processes are gone, but the driver still holds their GPU memory."
        log.warning("gpu_memory_held", message="The old worker's GPU memory was not seen to come back.")
        return None

    async def until_unblocked(self) -> None:
        await self._until_gone(signal.SIGKILL, period_s=0.5, spare_cleaners=True)
        await within(_CLEANING_S, self._until_gone())
        await self._until_gone(signal.SIGKILL, period_s=0.5)
        await self._gpus.until(lambda: self._claim.held() != "surely")

    def overlook_obstacle(self) -> None:
        self._tree.spare_survivors()
        self._claim = GpuClaim(self._gpus, set(), None)
        self.pid = None
        if self._child:
            self._child.disown()

    async def diagnose_start(self) -> FailedStart:
        if self._child is None:
            return FailedStart(self._diagnosis)
        lines = await self._child.last_lines()
        error = await self._child.error(since=self._answered_at)
        found = await to_thread(examine, lines, error, self._exit_status, monotonic() - _DYING_S)
        return FailedStart(self._diagnosis or found.diagnosis, found.worker_error, found.last_lines)

    def _stranger(self) -> Failure:
        self._diagnosis = ADDRESS_IN_USE
        return Failure("start_failed", f"Something other than our worker listens at {self._address}.")

    async def _once_descriptors_allow(self, step: Callable[[], Awaitable[Failure | None]]) -> Failure | None:
        """A shortage of our own passes, and must not use up the worker's attempts."""
        short_since = None
        while short_since is None or monotonic() - short_since < (self.start_timeout_s or 0):
            try:
                return await step()
            except OSError as error:
                if not lacks_descriptors(error):
                    raise
            if short_since is None:
                short_since = monotonic()
                log.warning("start_delayed", message="The worker's start waits for a free file descriptor.")
            await asyncio.sleep(_SHORTAGE_POLL_S)
        return Failure("start_failed", "tailrace had no free file descriptor to start the worker with.")

    async def _restore_folder(self) -> Failure | None:
        try:
            await to_thread(self._folder.restore)
        except OSError as error:
            if lacks_descriptors(error):
                raise
            # A worker that listens elsewhere can do without it.
            if isinstance(self._address, UnixAddress) and self._address.path.parent == self._folder.path:
                return Failure("start_failed", f"Cannot make {self._folder.path} again: {error.strerror}.")
        return None

    def _remove_socket(self) -> None:
        if isinstance(self._address, UnixAddress):
            # The worker's own failure to bind will say more than ours to remove.
            with suppress(OSError):
                remove_stale_socket(self._address.path)

    async def _scan_processes(self, *, fully: bool = False) -> set[int]:
        pids = await to_thread(self._tree.scan if fully else self._tree.refresh)
        self._claim.note(pids)
        return pids

    async def _keep_scanning(self) -> str:
        """Keeps the record of processes fresh, and reaps orphans. Runs until cancelled."""
        while True:
            await self._scan_processes()
            await asyncio.sleep(_RECORD_PERIOD_S)

    async def _until_hurried(self) -> None:
        await self._hurry.wait()
        await asyncio.sleep(_HURRIED_STOP_S)

    async def _kill(self) -> bool:
        """The cleaners go last. They alone know which files in /dev/shm the worker made."""
        if not await within(_KILL_TIMEOUT_S, self._until_gone(signal.SIGKILL, spare_cleaners=True)):
            return False
        if not self._tree.cleaners or await within(_CLEANING_S, self._until_gone()):
            return True
        return await within(_KILL_TIMEOUT_S, self._until_gone(signal.SIGKILL))

    async def _until_gone(
        self, *signals: signal.Signals, period_s: float = _POLL_S, spare_cleaners: bool = False
    ) -> None:
        # One scan can miss a process that forks and exits meanwhile, so two in a row must be empty.
        empty_scans = 0
        while empty_scans < 2:
            pids = await to_thread(self._tree.signal, *signals, spare_cleaners=spare_cleaners)
            self._claim.note(pids)
            if self._child:
                self._child.poll()
            empty_scans = 0 if pids else empty_scans + 1
            if pids:
                await asyncio.sleep(period_s)

    async def _until_released(self) -> None:
        """Asks the driver more often than the thread would, since the next start waits for this."""
        await self._gpus.refresh()
        while self._claim.held():
            await asyncio.sleep(_POLL_S)
            if not self._gpus.silent:
                await self._gpus.refresh()


def _listed(pids: set[int]) -> str:
    return ", ".join(map(str, sorted(pids)[:20]))
