"""A worker that something else runs. It is never signalled."""

import asyncio
from dataclasses import replace
from time import monotonic

import structlog

from proxy.runtime.tasks import first, forever, within
from proxy.settings import Settings
from proxy.worker.commands import Commands
from proxy.worker.crashes import UNSEEN, Crash
from proxy.worker.diagnosis import FailedStart
from proxy.worker.evidence import LostTime, Traffic
from proxy.worker.launch import Launch
from proxy.worker.lifecycle import Failure, Lifecycle
from proxy.worker.table import SavedWorker, Worker

log = structlog.get_logger()

_RETRY_COMMAND_S = 30
_MAX_UNFINISHED = 16


class AttachedWorker(Worker):
    def __init__(
        self, saved: SavedWorker, settings: Settings, commands: Commands, lost_s: LostTime, life: Lifecycle
    ) -> None:
        super().__init__(saved, settings, commands, lost_s)
        self._restart_command = settings.worker_restart_command
        self._life = life

    async def spawn(self) -> Failure | None:
        return None

    async def stop(self, failure: Failure, traffic: Traffic) -> str | None:
        if _ends_requests(failure):
            for worker_id in (*self.saved.unfinished, self.id):
                await traffic.end_all(worker_id, failure)
        if failure.reason not in ("hung", "unhealthy", "wrong_answer", "operator"):
            return None
        if self._restart_command:
            if not self.saved.restarts:
                await self._restart()
            if not self.saved.restart_problem:
                await within(self._settings.stop_timeout_s, self._until_recovered())
        return self._describe_hang() if self._life.hung else None

    async def leave(self) -> str | None:
        return None

    async def until_unblocked(self) -> None:
        if not self._restart_command:
            await self._until_recovered()
        while self._life.hung:
            if not await within(self._time_to_next_restart(), self._until_recovered()):
                await self._restart()
                if self._life.hung:
                    self._life.update(self._describe_hang())

    def overlook_obstacle(self) -> None:
        """The only obstacle is the hang, and the lifecycle drops that with the block."""

    async def diagnose_start(self) -> FailedStart:
        return FailedStart()

    def give_up(self, failure: Failure) -> Failure:
        # Nothing else would restart one that answers wrongly, since its health route is green.
        return super().give_up(replace(failure, stuck=failure.stuck or failure.reason == "wrong_answer"))

    def follow(self, former: Worker, last_ready: Launch | None) -> None:
        super().follow(former, last_ready)
        before = former.saved
        self.saved.restart_problem = before.restart_problem
        if former.address == self.address and before.failure and not _ends_requests(before.failure):
            self.saved.unfinished = [*before.unfinished, former.id][-_MAX_UNFINISHED:]

    async def _until_exited(self) -> Failure:
        """Only the health probe can tell."""
        await forever()

    async def _examine_crash(self, failure: Failure) -> tuple[Crash | None, str | None]:
        return None if failure.reason == "hung" else UNSEEN, None

    async def _check_identity(self) -> Failure | None:
        return None

    def _time_to_next_restart(self) -> float:
        saved, settings = self.saved, self._settings
        if saved.restarted_at is None:
            return 0
        # After a success, the worker may be loading its model behind an open socket.
        retry_s = settings.start_timeout_s
        if saved.restart_problem:
            retry_s = min(_RETRY_COMMAND_S, settings.worker_stall_timeout_s)
        return max(0, saved.restarted_at + retry_s - monotonic())

    def _describe_hang(self) -> str:
        failure = self.saved.failure
        trouble = "keeps failing its health route" if failure and failure.stuck else "is hung"
        if failure and failure.reason == "wrong_answer":
            trouble = "gives wrong answers"
        advice = "Restart it, or set TAILRACE_WORKER_RESTART_COMMAND."
        if self._restart_command:
            advice = self.failed_restart or "TAILRACE_WORKER_RESTART_COMMAND ran, and it has not changed yet."
        return f"The attached worker {trouble}. {advice}"

    async def _restart(self) -> None:
        """The command runs to its end even if the worker goes meanwhile: it may yet have to start it."""
        saved, command = self.saved, self.launch.fill(self._restart_command or ())
        async with asyncio.TaskGroup() as group:
            watch = group.create_task(self._until_recovered(), name="attached worker's recovery")
            problem = saved.restart_problem = await self._commands.run_hook(
                self.id, "WORKER_RESTART_COMMAND", command, self._settings.start_timeout_s, saved.restarts
            )
            saved.restarts, saved.restarted_at = saved.restarts + 1, monotonic()
            if problem:
                log.error("restart_command_failed", message=problem)
            watch.cancel()

    async def _until_recovered(self) -> None:
        saved = self.saved
        if self._life.hung and saved.failure and saved.failure.reason == "wrong_answer":
            await first(self.health.until_gone(), self.answers.until_right())
        elif self._life.hung and saved.failure:
            await self.health.until_recovered(
                saved.failure, saved.failed_at, lambda: saved.restarts > 0 and not saved.restart_problem
            )
        self._life.end_hang()


def _ends_requests(failure: Failure) -> bool:
    """A worker that has closed its port may still be finishing its streams."""
    return failure.stuck or failure.reason in ("hung", "gpu_lost", "operator")
