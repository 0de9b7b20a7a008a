"""The one loop that starts, watches and stops the worker."""

import asyncio
from time import monotonic

import structlog

from proxy.runtime.address import Address
from proxy.runtime.tasks import first, within
from proxy.runtime.ticker import retrying
from proxy.settings import PREFIX, Settings
from proxy.worker.child import run_hook
from proxy.worker.evidence import LostTime, Traffic
from proxy.worker.gpus import Gpus
from proxy.worker.hang import HangWatch
from proxy.worker.health import HealthWatch
from proxy.worker.kinds import Worker
from proxy.worker.launch import fill_in
from proxy.worker.lifecycle import Backoff, Failure, Lifecycle
from proxy.worker.probes import Probes

log = structlog.get_logger()

_HEALTHY_SPELL_S = 60
_FIRST_CANARY_S = 2
_OPERATOR = Failure("operator", "An operator asked for a restart.")


class CannotStartError(Exception):
    pass


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        address: Address,
        worker: Worker,
        life: Lifecycle,
        probes: Probes,
        gpus: Gpus,
        traffic: Traffic,
        models: set[str],
        lost_s: LostTime,
    ) -> None:
        self._settings = settings
        self._ready_command = fill_in(settings.ready_command or (), settings.model, address)
        self.worker = worker
        self._life = life
        self._probes = probes
        self._gpus = gpus
        self._traffic = traffic
        self._lost_s = lost_s
        self._health = HealthWatch(settings, worker, probes, life, traffic, models)
        self._hang: HangWatch | None = None
        self._backoff = Backoff(min(_HEALTHY_SPELL_S, settings.worker_stall_timeout_s))
        self._ready_at: float | None = None
        self._failed_starts = 0
        self._has_served = False
        self._restart_wanted = asyncio.Event()
        self._resume_wanted = asyncio.Event()

    def restart(self) -> None:
        """The worker is out of service when this returns."""
        if self._life.serving:
            self._life.move("fail", _OPERATOR.evidence, _OPERATOR.reason)
        self._restart_wanted.set()

    def resume(self) -> None:
        self._resume_wanted.set()

    async def run(self) -> None:
        """Runs until cancelled, or until the worker cannot be started. Either way it is stopped first."""
        try:
            while True:
                await self._replace(await self._live())
        finally:
            self._life.move("shut_down", "tailrace is stopping.")
            if obstacle := await self.worker.stop(None, None):
                log.error("worker_left_behind", message=obstacle)
            self._life.move("halt", "tailrace has let go of the worker.")

    async def _live(self) -> Failure:
        self._ready_at = self._hang = None
        self._restart_wanted.clear()
        self._life.move("start", self.worker.starting_evidence)
        await self._gpus.refresh()
        if loss := self._gpus.loss():
            return Failure("gpu_lost", loss)
        return await self.worker.launch() or await first(
            self.worker.until_exited(), self._until_gpu_lost(), self._until_restart_wanted(), self._serve()
        )

    async def _serve(self) -> Failure:
        settings, began_at = self._settings, monotonic()
        try:
            async with asyncio.timeout(self.worker.start_timeout_s):
                if failure := await self._prepare():
                    return failure
        except TimeoutError:
            return Failure("start_failed", f"The worker was not ready within {PREFIX}START_TIMEOUT.")
        self._ready_at, self._failed_starts, self._has_served = monotonic(), 0, True
        self._life.move("answer", f"The worker was ready after {self._ready_at - began_at:.1f} s.")
        self._hang = HangWatch(settings, self._probes, self._life, self._traffic, self._lost_s)
        return await first(retrying(self._hang.until_hung), retrying(self._health.until_failed))

    async def _prepare(self) -> Failure | None:
        if failure := await self._health.until_healthy() or await self.worker.check_identity():
            return failure
        if self._ready_command and (
            problem := await run_hook(
                "READY_COMMAND", self._ready_command, self._settings.start_timeout_s, self.worker.environ
            )
        ):
            return Failure("start_failed", problem)
        await self._health.read_models()
        await within(_FIRST_CANARY_S, self._try_canary())
        return None

    async def _try_canary(self) -> None:
        self._probes.forget()
        canary = await self._probes.canary(self._settings.worker_stall_timeout_s)
        if canary.result == "refused":
            log.warning(
                "canary_refused",
                message=f"A hung engine will go unnoticed: {canary.evidence}, which proves nothing. "
                f"If the worker needs a key, set {PREFIX}WORKER_API_KEY.",
            )

    async def _until_gpu_lost(self) -> Failure:
        return Failure("gpu_lost", await self._gpus.until_lost())

    async def _until_restart_wanted(self) -> Failure:
        await self._restart_wanted.wait()
        return _OPERATOR

    async def _replace(self, failure: Failure) -> None:
        life = self._life
        served_s = 0 if self._ready_at is None else monotonic() - self._ready_at
        if self._ready_at is None and failure.reason == "exit":
            failure = Failure("start_failed", failure.evidence, failure.worker_error)
        self._restart_wanted.clear()
        life.move("fail", failure.evidence, failure.reason, failure.worker_error)
        if failure.stuck:
            life.note_stuck()
        if self.worker.ends_requests_after(failure):
            await self._traffic.end_all(failure)
        obstacle = await self.worker.stop(failure, self._hang.failed_canary if self._hang else None)
        if self.worker.stop_ends_hang:
            life.end_hang()
        await self._gpus.refresh()
        if failure.reason == "start_failed":
            self._gpus.note_failed_start()
        loss = self._gpus.loss()
        if failure.reason == "start_failed" and not loss:
            await self._count_failed_start(failure)

        wait_s = 0.0
        if failure.reason not in ("operator", "leftovers"):
            wait_s = self._backoff.after_failure(served_s)
        if cause := loss or obstacle:
            life.move("block", cause, "gpu_lost" if loss else failure.reason if life.hung else "not_stopped")
            life.move("unblock", await first(self._until_clear(), self._until_resumed()))
        else:
            evidence = f"{failure.evidence} The next start is in {wait_s:g} s."
            life.move("rest", evidence, failure.reason, failure.worker_error)
            if self.worker.backs_off_after(failure):
                await within(wait_s, self._restart_wanted.wait())
        if failure.reason in life.restarts:
            life.restarts[failure.reason] += 1

    async def _count_failed_start(self, failure: Failure) -> None:
        self._failed_starts += 1
        found = await self.worker.diagnose_start()
        known = {"evidence": failure.evidence}
        if diagnosis := found.diagnosis:
            known |= {"cause": diagnosis.cause, "fix": diagnosis.fix}
        message = " ".join(["The worker cannot be started.", *known.values()])
        if found.worker_error:
            known["worker_error"] = found.worker_error
            message += f" Its error: {found.worker_error}"
        # A command that has served before can serve again, whatever its error says.
        hopeless = diagnosis and diagnosis.lasting and not self._has_served
        if self._failed_starts < self._settings.start_attempts and not hopeless:
            log.warning("start_failed", attempt=self._failed_starts, **known)
            return
        log.error("cannot_start", attempts=self._failed_starts, **known, last_lines=found.last_lines)
        raise CannotStartError(message)

    async def _until_clear(self) -> str:
        await self.worker.until_unblocked()
        await self._gpus.until(lambda: not self._gpus.loss())
        return "The cause has cleared."

    async def _until_resumed(self) -> str:
        self._resume_wanted.clear()
        await self._resume_wanted.wait()
        self.worker.overlook_obstacle()
        self._gpus.excuse_losses()
        return "An operator resumed."
