"""A worker that tailrace runs itself."""

import asyncio
import errno
import signal
from asyncio import to_thread
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic

import msgspec
import structlog

from proxy.keeper.child import describe_exit
from proxy.keeper.processes import WORKER
from proxy.runtime.address import UnixAddress, remove_stale_socket
from proxy.runtime.process import lacks_descriptors
from proxy.runtime.tasks import first, within
from proxy.runtime.values import show_command
from proxy.settings import Settings
from proxy.worker import port_owner
from proxy.worker.commands import Commands, Living
from proxy.worker.diagnosis import ADDRESS_IN_USE, NO_SUCH_COMMAND, Diagnosis, FailedStart, examine
from proxy.worker.gpus import GpuClaim, Gpus
from proxy.worker.launch import Launches
from proxy.worker.lifecycle import Failure
from proxy.worker.output import OutputLog
from proxy.worker.probes import Canary

log = structlog.get_logger()

_POLL_S = 0.05
_RECORD_PERIOD_S = 2
_HURRIED_STOP_S = 1
_KILL_TIMEOUT_S = 5
_CLEANING_S = 2
_SHORTAGE_POLL_S = 0.25
_DYING_S = 30  # an error from longer before an exit is one that the worker lived through
_NOT_RUNNABLE = {errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENOEXEC}


class SavedManaged(msgspec.Struct):
    """One run of the worker."""

    run: str = ""
    claim: GpuClaim = msgspec.field(default_factory=GpuClaim)
    launched: bool = False
    pid: int | None = None
    answered_at: float = 0
    signalled_at: float | None = None
    exit_status: int | None = None
    diagnosis: Diagnosis | None = None


class ManagedWorker:
    def __init__(
        self,
        settings: Settings,
        launches: Launches,
        commands: Commands,
        output: OutputLog,
        folder: Path,
        gpus: Gpus,
        hurry: asyncio.Event,
    ) -> None:
        self._stop_timeout_s = settings.stop_timeout_s
        self._launches = launches
        self._commands = commands
        self._output = output
        self._folder = folder
        self._gpus = gpus
        self._hurry = hurry
        self._saved = SavedManaged()
        self._cleaners: set[int] = set()
        self.restart_problem: str | None = None
        self.failed_restart: str | None = None
        self.starting_evidence = "Starting the worker."
        self.start_timeout_s: float | None = settings.start_timeout_s
        self.start_silence_timeout_s: float | None = None
        self.refusal_means_exit = False
        self.stop_ends_hang = self.can_idle = True

    @property
    def pid(self) -> int | None:
        return self._saved.pid

    def save(self) -> SavedManaged:
        return self._saved

    def restore(self, saved: SavedManaged) -> None:
        self._saved = saved

    def begin_run(self, run: str) -> None:
        self._saved = SavedManaged(run, self._saved.claim)

    def ends_requests_after(self, failure: Failure) -> bool:
        return True

    def backs_off_after(self, failure: Failure) -> bool:
        return True

    async def launch(self) -> Failure | None:
        if pid := await self._commands.find(WORKER, self._saved.run):
            self._note_launched(pid)
            return None
        return await self._once_descriptors_allow(self._launch)

    async def _launch(self) -> Failure | None:
        if pids := await self._scan_processes(fully=True):
            return Failure("leftovers", f"An earlier worker left processes behind: {_listed(pids)}.")
        if failure := await self._restore_folder():
            return failure
        if await to_thread(port_owner.is_taken, self._launches.address):
            return self._stranger()
        self._remove_socket()
        self._claim_afresh(GpuClaim(self._gpus.pids, self._gpus.used_bytes))
        launch = self._launches.current
        try:
            pid = await self._commands.start(WORKER, self._saved.run, launch.command, launch.environ)
        except OSError as error:
            if lacks_descriptors(error):
                raise
            self._saved.diagnosis = NO_SUCH_COMMAND if error.errno in _NOT_RUNNABLE else None
            return Failure(
                "start_failed", f"Cannot run {show_command(launch.command[:1])}: {error.strerror}."
            )
        self._note_launched(pid)
        return None

    def _note_launched(self, pid: int) -> None:
        if not self._saved.launched:
            self._saved.launched, self._saved.pid = True, pid
            log.info("worker_launched", pid=pid, command=show_command(self._launches.current.command))

    def _claim_afresh(self, claim: GpuClaim) -> None:
        self._saved.claim, self._gpus.use.seen = claim, set()

    async def until_exited(self) -> Failure:
        saved = self._saved
        # Status 0 is a failure too: it is what vLLM gives when its engine dies.
        status = saved.exit_status = await first(
            self._commands.wait(WORKER, saved.run), self._keep_scanning()
        )
        error = await self._output.transcript(saved.run).error(max(saved.answered_at, monotonic() - _DYING_S))
        return Failure("exit", f"The worker {describe_exit(status)}.", error.quote() if error else None)

    async def check_identity(self) -> Failure | None:
        self._saved.answered_at = monotonic()
        await self._gpus.refresh()
        return await self._once_descriptors_allow(self._check_listener)

    async def _check_listener(self) -> Failure | None:
        pids = await self._scan_processes(fully=True)
        if await to_thread(port_owner.stranger_listens, self._launches.address, pids):
            return self._stranger()
        self._gpus.use.note_ready()
        return None

    async def stop(self, failure: Failure | None, canary: Canary | None) -> str | None:
        saved = self._saved
        await self._scan_processes()
        if saved.signalled_at is None:
            # SIGCONT, since a stopped process would sit on the SIGTERM.
            await self._commands.signal(signal.SIGTERM, signal.SIGCONT)
            saved.signalled_at = monotonic()
        left_s = max(0, saved.signalled_at + self._stop_timeout_s - monotonic())
        await within(left_s, first(self._until_gone(), self._until_hurried()))
        if not await self._kill():
            living = await self._scan_processes()
            pids = _listed(living - self._cleaners or living)
            return f"These processes outlive SIGKILL, and may hold the GPU: {pids}."
        saved.pid = None
        self._remove_socket()
        if failure is None or await within(
            max(self._stop_timeout_s, _KILL_TIMEOUT_S), self._until_released()
        ):
            return None
        if saved.claim.held(self._gpus) == "surely":
            return "The old worker's processes are gone, but the driver still holds their GPU memory."
        log.warning("gpu_memory_held", message="The old worker's GPU memory was not seen to come back.")
        return None

    async def until_unblocked(self) -> None:
        await self._until_gone(signal.SIGKILL, period_s=0.5, spare_cleaners=True)
        await within(_CLEANING_S, self._until_gone())
        await self._until_gone(signal.SIGKILL, period_s=0.5)
        await self._gpus.until(lambda: self._saved.claim.held(self._gpus) != "surely")

    def overlook_obstacle(self) -> None:
        self._commands.spare_survivors()
        self._claim_afresh(GpuClaim())
        self._saved.pid = None

    async def diagnose_start(self) -> FailedStart:
        saved = self._saved
        if not saved.launched:
            return FailedStart(saved.diagnosis)
        transcript = self._output.transcript(saved.run)
        lines = await transcript.last_lines()
        error = await transcript.error(saved.answered_at)
        found = await to_thread(examine, lines, error, saved.exit_status, monotonic() - _DYING_S)
        return FailedStart(saved.diagnosis or found.diagnosis, found.worker_error, found.last_lines)

    def _stranger(self) -> Failure:
        self._saved.diagnosis = ADDRESS_IN_USE
        return Failure(
            "start_failed", f"Something other than our worker listens at {self._launches.address}."
        )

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
            await self._commands.restore_folder()
        except OSError as error:
            if lacks_descriptors(error):
                raise
            # A worker that listens elsewhere can do without it.
            if (
                isinstance(address := self._launches.address, UnixAddress)
                and address.path.parent == self._folder
            ):
                return Failure("start_failed", f"Cannot make {self._folder} again: {error.strerror}.")
        return None

    def _remove_socket(self) -> None:
        if isinstance(address := self._launches.address, UnixAddress):
            # The worker's own failure to bind will say more than ours to remove.
            with suppress(OSError):
                remove_stale_socket(address.path)

    async def _scan_processes(self, *, fully: bool = False) -> set[int]:
        return self._note(await self._commands.scan(fully=fully))

    def _note(self, living: Living) -> set[int]:
        self._cleaners = living.cleaners
        self._saved.claim.note(self._gpus, living.pids)
        return living.pids

    async def _keep_scanning(self) -> int:
        """Keeps the record of processes fresh. Runs until cancelled."""
        while True:
            await self._scan_processes()
            await asyncio.sleep(_RECORD_PERIOD_S)

    async def _until_hurried(self) -> None:
        await self._hurry.wait()
        await asyncio.sleep(_HURRIED_STOP_S)

    async def _kill(self) -> bool:
        """The cleaners go last. They also know those of the worker's files in /dev/shm that we missed."""
        if not await within(_KILL_TIMEOUT_S, self._until_gone(signal.SIGKILL, spare_cleaners=True)):
            return False
        if not self._cleaners or await within(_CLEANING_S, self._until_gone()):
            return True
        return await within(_KILL_TIMEOUT_S, self._until_gone(signal.SIGKILL))

    async def _until_gone(
        self, *signals: signal.Signals, period_s: float = _POLL_S, spare_cleaners: bool = False
    ) -> None:
        # One scan can miss a process that forks and exits meanwhile, so two in a row must be empty.
        empty_scans = 0
        while empty_scans < 2:
            pids = self._note(await self._commands.signal(*signals, spare_cleaners=spare_cleaners))
            empty_scans = 0 if pids else empty_scans + 1
            if pids:
                await asyncio.sleep(period_s)

    async def _until_released(self) -> None:
        """Asks the driver more often than the thread would, since the next start waits for this."""
        await self._gpus.refresh()
        while self._saved.claim.held(self._gpus):
            await asyncio.sleep(_POLL_S)
            if not self._gpus.silent:
                await self._gpus.refresh()


def _listed(pids: set[int]) -> str:
    return ", ".join(map(str, sorted(pids)[:20]))
