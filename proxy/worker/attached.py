"""A worker that something else runs. It is never signalled."""

import asyncio

import structlog

from proxy.address import Address
from proxy.settings import Settings
from proxy.tasks import first, within
from proxy.worker.child import run_hook
from proxy.worker.diagnosis import Diagnosis
from proxy.worker.launch import fill_in
from proxy.worker.lifecycle import Failure
from proxy.worker.probes import Canary, Miss, Probes

log = structlog.get_logger()

_POLL_S = 0.25
_RETRY_COMMAND_S = 30


class AttachedWorker:
    def __init__(self, settings: Settings, address: Address, probes: Probes) -> None:
        self._settings = settings
        self._restart_command = fill_in(settings.worker_restart_command or (), settings.model, address)
        self._probes = probes
        self._hung = False
        self._needs_a_token = False
        self._retry_after_s = 0.0
        self.pid: int | None = None
        self.environ: dict[str, str] = {}

    async def launch(self) -> Failure | None:
        return None

    async def until_exited(self) -> Failure:
        """Only the health probe can tell."""
        never: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        return await never

    async def check_identity(self) -> Failure | None:
        return None

    async def stop(self, failure: Failure | None, canary: Canary | None) -> str | None:
        if failure is None or failure.reason not in ("hung", "unhealthy", "operator"):
            return None
        self._hung = failure.reason == "hung"
        self._needs_a_token = canary is not None and canary.generated
        if not self._restart_command:
            advice = "Restart it, or set TAILRACE_WORKER_RESTART_COMMAND."
        elif problem := await self._run_restart_command():
            advice = problem
        else:
            advice = "TAILRACE_WORKER_RESTART_COMMAND ran, and it has not changed yet."
            await within(self._settings.stop_timeout_s, self._until_recovered())
        return f"The attached worker is hung. {advice}" if self._hung else None

    async def until_unblocked(self) -> None:
        await first(self._until_recovered(), self._keep_restarting())

    def overlook_obstacle(self) -> None:
        self._hung = False

    async def post_mortem(self) -> tuple[Diagnosis | None, list[str]]:
        return None, []

    async def _run_restart_command(self) -> str | None:
        timeout_s = self._settings.start_timeout_s
        problem = await run_hook("WORKER_RESTART_COMMAND", self._restart_command, timeout_s, {})
        if problem:
            log.warning("restart_command_failed", message=problem)
        # After a success, the worker may be loading its model behind an open socket.
        self._retry_after_s = (
            min(_RETRY_COMMAND_S, self._settings.worker_stall_timeout_s) if problem else timeout_s
        )
        return problem

    async def _keep_restarting(self) -> None:
        while self._restart_command:
            await asyncio.sleep(self._retry_after_s)
            await self._run_restart_command()
        await self.until_exited()

    async def _until_recovered(self) -> None:
        if self._hung:
            await first(self._until_refusing(), self._until_answering())
            self._hung = False

    async def _until_refusing(self) -> None:
        while await self._probes.health(1) is not Miss.REFUSED:  # noqa: ASYNC110  # it announces nothing
            await asyncio.sleep(_POLL_S)

    async def _until_answering(self) -> None:
        """Its health route stayed green all along, so only the canary that it failed can clear it."""
        ask = self._probes.generate if self._needs_a_token else self._probes.canary
        while (await ask(self._settings.worker_stall_timeout_s)).result in ("failed", "unclear"):  # noqa: ASYNC110  # as above
            await asyncio.sleep(_POLL_S)
