"""A worker that something else runs. It is never signalled."""

import asyncio
from time import monotonic

import msgspec
import structlog

from proxy.runtime.tasks import first, forever, within
from proxy.settings import Settings
from proxy.worker.commands import Commands
from proxy.worker.diagnosis import FailedStart
from proxy.worker.launch import Launches
from proxy.worker.lifecycle import Failure, Lifecycle
from proxy.worker.probes import Canary, Miss, Probes, Reply, is_healthy, says_absent, says_loading
from proxy.worker.table import Workers

log = structlog.get_logger()

_POLL_S = 0.25
_SLOW_POLL_S = 2
_RETRY_COMMAND_S = 30
_TRIAL_S = 300  # enough for any liveness probe to have acted on /workerz


class SavedAttached(msgspec.Struct):
    run: str = ""
    needs_a_token: bool = False
    fails_health: bool = False
    next_trial_at: float | None = None
    """Where no canary can clear the hang: when requests may try the worker again."""
    restarts: int = 0
    """How often the restart command has ended in this run."""
    restarted_at: float = float("-inf")
    restart_problem: str | None = None


class AttachedWorker:
    def __init__(
        self, settings: Settings, launches: Launches, commands: Commands, workers: Workers, life: Lifecycle
    ) -> None:
        self._settings = settings
        self._restart_command = settings.worker_restart_command
        self._launches = launches
        self._commands = commands
        self._workers = workers
        self._life = life
        self._poll_s = min(_POLL_S, settings.worker_stall_timeout_s / 4)
        self._saved = SavedAttached()
        self.pid: int | None = None
        self.starting_evidence = "Waiting for the attached worker."
        # Its start is for its own supervisor to give up on.
        self.start_timeout_s: float | None = None
        # A worker that froze before we attached looks like one that is loading, but not for ever.
        self.start_silence_timeout_s: float | None = settings.start_timeout_s
        self.refusal_means_exit = True
        self.stop_ends_hang = self.can_idle = False

    @property
    def _probes(self) -> Probes:
        return self._workers.serving.probes

    @property
    def restart_problem(self) -> str | None:
        return self._saved.restart_problem

    @property
    def failed_restart(self) -> str | None:
        problem = self.restart_problem
        return f"The restart failed: {problem}" if problem and self._saved.restarts else None

    def save(self) -> SavedAttached:
        return self._saved

    def restore(self, saved: SavedAttached) -> None:
        self._saved = saved

    def begin_run(self, run: str) -> None:
        self._saved = SavedAttached(run, restart_problem=self.restart_problem)

    def ends_requests_after(self, failure: Failure) -> bool:
        """A worker that has closed its port may still be finishing its streams."""
        return failure.stuck or failure.reason in ("hung", "gpu_lost", "operator")

    def backs_off_after(self, failure: Failure) -> bool:
        """Looking for the worker costs nothing, unless it is our own command that fails."""
        return failure.reason == "start_failed"

    async def launch(self) -> Failure | None:
        return None

    async def until_exited(self) -> Failure:
        """Only the health probe can tell."""
        await forever()

    async def check_identity(self) -> Failure | None:
        return None

    async def stop(self, failure: Failure | None, canary: Canary | None) -> str | None:
        if failure is None or failure.reason not in ("hung", "unhealthy", "operator"):
            return None
        self._saved.needs_a_token = canary is not None and canary.generated
        self._saved.fails_health = failure.stuck
        if canary and canary.proves_nothing and not self._saved.next_trial_at:
            self._saved.next_trial_at = monotonic() + _TRIAL_S
        if self._restart_command:
            if not self._saved.restarts:
                await self._restart()
            if not self.restart_problem:
                await within(self._settings.stop_timeout_s, self._until_recovered())
        return self._describe_hang() if self._life.hung else None

    async def until_unblocked(self) -> None:
        if not self._restart_command:
            await self._until_recovered()
        while self._life.hung:
            # After a success, the worker may be loading its model behind an open socket.
            retry_s = self._settings.start_timeout_s
            if self.restart_problem:
                retry_s = min(_RETRY_COMMAND_S, self._settings.worker_stall_timeout_s)
            if not await within(
                max(0, self._saved.restarted_at + retry_s - monotonic()), self._until_recovered()
            ):
                await self._restart()
                if self._life.hung:
                    self._life.update(self._describe_hang())

    def overlook_obstacle(self) -> None:
        """The only obstacle is the hang, and the lifecycle drops that with the block."""

    async def diagnose_start(self) -> FailedStart:
        return FailedStart()

    def _describe_hang(self) -> str:
        trouble = "keeps failing its health route" if self._saved.fails_health else "is hung"
        advice = "Restart it, or set TAILRACE_WORKER_RESTART_COMMAND."
        if self._restart_command:
            advice = self.failed_restart or "TAILRACE_WORKER_RESTART_COMMAND ran, and it has not changed yet."
        return f"The attached worker {trouble}. {advice}"

    async def _restart(self) -> None:
        """The command runs to its end even if the worker goes meanwhile: it may yet have to start it."""
        saved, command = self._saved, self._launches.current.fill(self._restart_command or ())
        async with asyncio.TaskGroup() as group:
            watch = group.create_task(self._until_recovered(), name="attached worker's recovery")
            problem = saved.restart_problem = await self._commands.run_hook(
                "WORKER_RESTART_COMMAND",
                f"{saved.run}.{saved.restarts}",
                command,
                self._settings.start_timeout_s,
            )
            saved.restarts, saved.restarted_at = saved.restarts + 1, monotonic()
            if problem:
                log.error("restart_command_failed", message=problem)
            watch.cancel()

    async def _until_recovered(self) -> None:
        if self._life.hung:
            if trial_at := self._saved.next_trial_at:
                await within(trial_at - monotonic(), first(self._until_refusing(), self._until_stirring()))
            else:
                cleared = self._until_health_changes if self._saved.fails_health else self._until_answering
                await first(self._until_refusing(), cleared())
            self._life.end_hang()

    async def _until_refusing(self) -> None:
        while await self._probes.health(1) is not Miss.REFUSED:  # noqa: ASYNC110  # it announces nothing
            await asyncio.sleep(self._poll_s)

    async def _until_health_changes(self) -> None:
        while True:
            reply = await self._probes.health(1)
            if is_healthy(reply) or says_loading(reply) or says_absent(reply):
                return
            await asyncio.sleep(self._poll_s)

    async def _until_answering(self) -> None:
        """Its health route stayed green all along, so only the canary that it failed can clear it."""
        ask = self._probes.generate if self._saved.needs_a_token else self._probes.canary
        while True:
            canary = await ask(self._settings.worker_stall_timeout_s)
            if canary.result not in ("failed", "unclear") or (
                not canary.gave_cause and await self._is_loading()
            ):
                return
            await asyncio.sleep(self._poll_s)

    async def _until_stirring(self) -> None:
        """A worker that refuses the canary does so hung or not, so any sign of change has to do."""
        saved, timeout_s, before = self._saved, self._settings.worker_stall_timeout_s, None
        while not (saved.restarts and not saved.restart_problem):
            series = await self._probes.series(timeout_s / 10)
            before = before or series
            if (series and series != before) or await self._is_loading():
                return
            # A reload may have brought the key.
            if (await self._probes.canary(timeout_s)).result == "passed":
                return
            await asyncio.sleep(min(_SLOW_POLL_S, timeout_s / 4))

    async def _is_loading(self) -> bool:
        """A successor may answer 503 while it loads, and a port forwarder accepts and then closes."""
        reply = await self._probes.health(1)
        return says_absent(reply) or (isinstance(reply, Reply) and reply.status == 503)
