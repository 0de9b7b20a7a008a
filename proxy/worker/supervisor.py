"""The one loop that starts, watches and stops the worker.

It has one step for each state of the lifecycle. A step keeps what it has done in `Progress` and can be run
again from its beginning, so the next relay takes over at any moment.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import NoReturn

import msgspec
import structlog

from proxy.runtime.tasks import Changes, first, forever, within
from proxy.runtime.ticker import retrying
from proxy.runtime.values import show_command
from proxy.settings import PREFIX, Settings
from proxy.worker.commands import Commands
from proxy.worker.evidence import LostTime, Traffic
from proxy.worker.gpus import Gpus
from proxy.worker.hang import HangWatch
from proxy.worker.health import HealthWatch
from proxy.worker.kinds import Runner
from proxy.worker.launch import Launches
from proxy.worker.lifecycle import SWITCHES, Backoff, Failure, Lifecycle, Move, State
from proxy.worker.probes import Canary
from proxy.worker.suspicion import Suspicion
from proxy.worker.table import Workers

log = structlog.get_logger()

_HEALTHY_SPELL_S = 60
_FIRST_CANARY_S = 2
_SWITCH_WAIT_S = 5
_TIMER_STEP_S = 0.001
_MAX_UNENDED = 16
_OPERATOR = Failure("operator", "An operator asked for a restart.")
_UNUSED = Failure("idle", f"No request came within {PREFIX}IDLE_STOP.")


class CannotStartError(Exception):
    pass


class Progress(msgspec.Struct):
    """Times are from `time.monotonic`."""

    run: int = 0
    began_at: float | None = None
    ready_at: float | None = None
    failure: Failure | None = None
    failed_at: float = 0
    failed_canary: Canary | None = None
    failed_start: Failure | None = None
    """The last run's failure with its diagnosis, if that run never became ready."""
    failed_restart: str | None = None
    """What the worker said of the restart command when the last run ended."""
    restart_wanted: bool = False
    resume_wanted: bool = False
    next_start_at: float = 0
    backoff: Backoff = msgspec.field(default_factory=Backoff)
    given_up: str | None = None
    leaving: bool = False
    unended: list[int] = []
    """Earlier workers at this address that were left to finish. They may be the same process as this one."""


@dataclass(frozen=True)
class Surroundings:
    """What the supervisor reads and acts through."""

    worker: Runner
    life: Lifecycle
    launches: Launches
    commands: Commands
    workers: Workers
    gpus: Gpus
    traffic: Traffic
    models: set[str]
    lost_s: LostTime
    changes: Changes


class Supervisor:
    def __init__(self, settings: Settings, parts: Surroundings) -> None:
        self._settings = settings
        self._parts = parts
        self.worker, self._life, self._gpus = parts.worker, parts.life, parts.gpus
        self._progress = Progress()
        self.suspicion = Suspicion()
        self._watch_health()

    def _watch_health(self) -> None:
        parts = self._parts
        self._health = HealthWatch(
            self._settings, parts.worker, parts.workers.serving, parts.life, parts.traffic, parts.models
        )

    def save(self) -> Progress:
        return self._progress

    def restore(self, progress: Progress) -> None:
        self._progress = progress

    def apply_settings(self) -> None:
        """For a relay that has just taken over. An attached worker at another address is another worker."""
        launches, progress = self._parts.launches, self._progress
        before = launches.address
        launches.apply_settings()
        if launches.address != before and progress.run and not progress.leaving:
            self._progress, self._life.failed_starts = Progress(progress.run), 0
            self._begin_run("new_address", "switch")
        self._parts.workers.serving.launch = launches.current
        self._watch_health()

    def find_worker_again(self) -> None:
        """For a relay that could not read all of the saved state. What is left of it names the worker.

        One that is in service is probed as if it had just been started. Any other, and one whose command is
        unknown, is left to the next start, which stops the processes that are in its way.
        """
        launches, workers = self._parts.launches, self._parts.workers
        known, run = workers.serving, max(self._progress.run, workers.serving.id)
        is_given_up = known.is_given_up or self._progress.failure
        self._progress = Progress(run, unended=self._progress.unended)
        if known.id:
            launches.use(known.launch)
        if is_given_up or not (known.id or (run and launches.any_has_served)):
            self._begin_run("state_lost", "switch")
            return
        if not known.id:
            workers.replace(run, launches.current)
        self.worker.begin_run(str(run))
        self._life.move(
            "switch", "The saved state was not whole, so the worker is probed again.", "state_lost"
        )

    def restart(self) -> None:
        """The worker is out of service when this returns."""
        self._parts.launches.try_again()
        if self._life.serving:
            self._fail(_OPERATOR)
        else:
            self._progress.restart_wanted = True
            self._parts.changes.announce()

    def resume(self) -> None:
        self._progress.resume_wanted = True
        self._parts.changes.announce()

    async def run(self) -> NoReturn:
        """Runs until cancelled, or until a first worker cannot start. It leaves the worker as it is."""
        steps: dict[State, Callable[[], Awaitable[None]]] = {
            "stopped": self._begin_first_run,
            "starting": self._start,
            "ready": self._watch,
            "suspect": self._watch,
            "stopping": self._stop,
            "blocked": self._wait_unblocked,
            "backoff": self._back_off,
            "idle": self._wait_for_demand,
        }
        if self._progress.run:
            await self._gpus.refresh()
        while not self._progress.given_up:
            if self._progress.leaving:
                await forever()
            await steps[self._life.state]()
        raise CannotStartError(self._progress.given_up)

    async def shut_down(self) -> None:
        self._progress.leaving = True
        if self._life.state == "stopped":
            return
        self._parts.workers.serving.is_given_up = True
        self._life.move("shut_down", "tailrace is stopping.")
        if obstacle := await self.worker.stop(None, None):
            log.error("worker_left_behind", message=obstacle)
        self._life.move("halt", "tailrace has let go of the worker.")

    async def _begin_first_run(self) -> None:
        self._begin_run()

    def _begin_run(self, reason: str | None = None, move: Move = "start") -> None:
        progress, launches = self._progress, self._parts.launches
        progress.run += 1
        progress.began_at = progress.ready_at = progress.failure = progress.failed_canary = None
        progress.restart_wanted = False
        self.suspicion = Suspicion()
        # A first command that has been corrected gets attempts of its own.
        if launches.advance() and not launches.any_has_served:
            self._life.failed_starts = 0
        self._parts.workers.replace(progress.run, launches.current)
        self._watch_health()
        self._gpus.follow(launches.current.gpu_plan)
        self.worker.begin_run(str(progress.run))
        self._move_after_setback(move, self.worker.starting_evidence, reason)

    def _move_after_setback(self, move: Move, evidence: str, reason: str | None = None) -> None:
        """Keeps a failed start or restart in view, since the state that first told of it may last no time."""
        if failed := self._progress.failed_start:
            evidence = f"{evidence} The last start failed. {failed.evidence}"
        elif (problem := self._progress.failed_restart) and problem not in evidence:
            evidence = f"{evidence} {problem}"
        self._life.move(move, evidence, reason, failed.worker_error if failed else None)

    async def _start(self) -> None:
        await self._gpus.refresh()
        loss = self._gpus.loss()
        failure = Failure("gpu_lost", loss) if loss else await self.worker.launch()
        failure = failure or await first(
            self._until_lost(), self._until_restart_wanted(), self._prepare(), self._limit_wait()
        )
        # A restart can come just after that race is decided. It would cut the requests that we let in.
        if failure or self._progress.restart_wanted:
            self._fail(failure or _OPERATOR)
            return
        progress = self._progress
        progress.ready_at = monotonic()
        self._parts.launches.note_ready()
        took_s = progress.ready_at - (progress.began_at or 0)
        evidence = f"The worker was ready after {took_s:.1f} s."
        if progress.failed_restart:
            evidence = f"{progress.failed_restart} The worker answers all the same."
        self._life.move("answer", evidence)

    async def _limit_wait(self) -> NoReturn:
        """Requests wait for the probes of a new address, but not for a worker that is missing there."""
        if self._life.current.reason in SWITCHES:
            await asyncio.sleep(_SWITCH_WAIT_S)
            self._life.end_wait()
        await forever()

    async def _prepare(self) -> Failure | None:
        progress, limit_s = self._progress, self.worker.start_timeout_s
        began_at = progress.began_at = progress.began_at or monotonic()
        try:
            async with asyncio.timeout(limit_s and began_at + limit_s - monotonic()):
                failure = await self._health.until_healthy() or await self.worker.check_identity()
                if failure := failure or await self._run_ready_command():
                    return failure
                await self._health.read_models()
                await within(_FIRST_CANARY_S, self._try_canary())
        except TimeoutError:
            return Failure("start_failed", f"The worker was not ready within {PREFIX}START_TIMEOUT.")
        return None

    async def _run_ready_command(self) -> Failure | None:
        launch = self._parts.launches.current
        if not (command := launch.fill(launch.ready_template)):
            return None
        problem = await self._parts.commands.run_hook(
            "READY_COMMAND", str(self._progress.run), command, self._settings.start_timeout_s
        )
        return Failure("start_failed", problem) if problem else None

    async def _try_canary(self) -> None:
        canary = await self._parts.workers.serving.probes.canary(self._settings.worker_stall_timeout_s)
        if canary.result == "refused":
            log.warning(
                "canary_refused",
                message=f"A hang will take {PREFIX}IDLE_TIMEOUT to notice: {canary.evidence}. "
                f"If the worker needs a key, set {PREFIX}WORKER_API_KEY.",
            )

    async def _watch(self) -> None:
        parts = self._parts
        hang = HangWatch(
            self._settings, parts.workers.serving, parts.life, parts.traffic, parts.lost_s, self.suspicion
        )
        failure = await first(
            self._until_lost(),
            self._until_restart_wanted(),
            self._until_out_of_service(),
            self._stop_when_unused(),
            retrying(hang.until_hung),
            retrying(self._until_unhealthy),
        )
        if failure and parts.life.serving:
            self._progress.failed_canary = hang.failed_canary
            self._fail(failure)

    async def _until_unhealthy(self) -> Failure:
        return await self._health.until_failed(self.suspicion)

    async def _until_lost(self) -> Failure | None:
        async def until_gpu_lost() -> Failure:
            return Failure("gpu_lost", await self._gpus.until_lost())

        return await first(self.worker.until_exited(), until_gpu_lost())

    async def _until_restart_wanted(self) -> Failure | None:
        await self._parts.changes.until(lambda: self._progress.restart_wanted)
        return _OPERATOR

    async def _until_out_of_service(self) -> None:
        await self._parts.changes.until(lambda: not self._life.serving)

    async def _stop_when_unused(self) -> None:
        if not (limit_s := self._settings.idle_stop_s) or not self.worker.can_idle:
            await forever()
        ready_at, traffic = self._progress.ready_at or 0, self._parts.traffic
        while (left_s := max(ready_at, traffic.used_at()) + limit_s - monotonic()) > 0:  # noqa: ASYNC110  # a timer
            await asyncio.sleep(max(left_s, _TIMER_STEP_S))
        # At once, or a request could slip in.
        if self._life.serving:
            self._fail(_UNUSED)

    def _fail(self, failure: Failure) -> None:
        progress = self._progress
        if progress.ready_at is None and failure.reason == "exit":
            failure = Failure("start_failed", failure.evidence, failure.worker_error)
        progress.failure, progress.failed_at, progress.restart_wanted = failure, monotonic(), False
        self._parts.workers.serving.is_given_up = True
        self._life.move("fail", failure.evidence, failure.reason, failure.worker_error)
        if failure.stuck:
            self._life.note_stuck()

    async def _stop(self) -> None:
        progress, life = self._progress, self._life
        failure = progress.failure or _OPERATOR
        if failure.reason == "idle":
            # An old relay may have let one in before it heard.
            await within(self._settings.drain_timeout_s, self._parts.traffic.until_none_admitted())
        if self.worker.ends_requests_after(failure):
            for worker_id in (*progress.unended, progress.run):
                await self._parts.traffic.end_all(worker_id, failure)
            progress.unended = []
        else:
            progress.unended = [*progress.unended[-_MAX_UNENDED:], progress.run]
        obstacle = await self.worker.stop(failure, progress.failed_canary)
        if self.worker.stop_ends_hang:
            life.end_hang()
        await self._gpus.refresh()
        if failure.reason == "start_failed":
            self._gpus.note_failed_start()
        loss = self._gpus.loss()
        progress.failed_start, progress.failed_restart = None, self.worker.failed_restart
        if failure.reason == "start_failed" and not loss:
            failure = progress.failed_start = await self._count_failed_start(failure)
        if progress.given_up:
            life.update(failure.evidence)
            return
        wait_s = self._wait_after(failure)
        progress.next_start_at, progress.resume_wanted = monotonic(), False
        if cause := loss or obstacle:
            reason = "gpu_lost" if loss else failure.reason if life.hung else "not_stopped"
            self._move_after_setback("block", cause, reason)
        elif failure.reason == "idle":
            life.move("sleep", f"{failure.evidence} The next one starts the worker.", failure.reason)
        else:
            wait_s = wait_s if self.worker.backs_off_after(failure) else 0
            progress.next_start_at += wait_s
            sequel = progress.failed_restart or f"The next start is in {wait_s:g} s."
            if life.failed_starts > 1:
                sequel = f"{life.failed_starts} starts in a row have failed. {sequel}"
            life.move("rest", f"{failure.evidence} {sequel}", failure.reason, failure.worker_error)

    def _wait_after(self, failure: Failure) -> float:
        progress = self._progress
        served_s = 0 if progress.ready_at is None else progress.failed_at - progress.ready_at
        spell_s = min(_HEALTHY_SPELL_S, self._settings.worker_stall_timeout_s)
        # Another command is not to blame for this one's failures, unless the two fail by turns.
        has_excuse = self._parts.launches.is_outdated() and not self._is_out_of_attempts()
        if has_excuse or served_s >= spell_s:
            progress.backoff = Backoff()
        if failure.reason in ("operator", "leftovers", "idle"):
            return 0
        return progress.backoff.after_failure()

    def _is_out_of_attempts(self) -> bool:
        return self._life.failed_starts >= self._settings.start_attempts

    async def _count_failed_start(self, failure: Failure) -> Failure:
        """Returns the failure with its cause and fix, which are our own words and so may be shown to all."""
        found, launches = await self.worker.diagnose_start(), self._parts.launches
        known = {"evidence": failure.evidence}
        if diagnosis := found.diagnosis:
            known |= {"cause": diagnosis.cause, "fix": diagnosis.fix}
        account = " ".join(known.values())
        diagnosed = Failure(failure.reason, account, found.worker_error or failure.worker_error)
        if found.worker_error:
            known["worker_error"] = found.worker_error
            account += f" Its error: {found.worker_error}"
        if good := launches.fall_back(account):
            log.error(
                "worker_command_reverted",
                message="The changed worker command failed, so the last one that became ready runs again.",
                failed_command=show_command(launches.current.command),
                command=show_command(good.command),
                **known,
                last_lines=found.last_lines,
            )
            return diagnosed
        attempts = self._life.failed_starts = self._life.failed_starts + 1
        is_hopeless = self._is_out_of_attempts() or (diagnosis and diagnosis.lasting)
        # What has served can serve again, whatever its error says, and nobody may be there to start it.
        if is_hopeless and not (launches.any_has_served or launches.is_outdated()):
            log.error("cannot_start", attempts=attempts, **known, last_lines=found.last_lines)
            self._progress.given_up = f"The worker cannot be started. {account}"
        else:
            log.error("start_failed", attempt=attempts, **known)
        if self._is_out_of_attempts():
            # The last good command is no better than a changed one that it replaced, so they take turns.
            launches.try_again()
        return diagnosed

    async def _wait_unblocked(self) -> None:
        evidence = await first(self._until_clear(), self._until_resumed())
        # The command is tried again during a block.
        self._progress.failed_restart = self.worker.failed_restart
        self._move_after_setback("unblock", evidence)

    async def _until_clear(self) -> str:
        await self.worker.until_unblocked()
        await self._gpus.until(lambda: not self._gpus.loss())
        return "The cause has cleared."

    async def _until_resumed(self) -> str:
        await self._parts.changes.until(lambda: self._progress.resume_wanted)
        self.worker.overlook_obstacle()
        self._gpus.excuse_losses()
        return "An operator resumed."

    async def _back_off(self) -> None:
        progress = self._progress
        if (wait_s := progress.next_start_at - monotonic()) > 0:
            await within(wait_s, self._until_restart_wanted())
        failure = progress.failure
        if failure and failure.reason in self._life.restarts and not progress.failed_restart:
            self._life.restarts[failure.reason] += 1
        self._begin_run()

    async def _wait_for_demand(self) -> None:
        # A reload may have turned the setting off.
        if self._settings.idle_stop_s:
            await self._parts.changes.until(
                lambda: self._progress.restart_wanted or self._parts.traffic.is_queued()
            )
        self._begin_run("idle")
