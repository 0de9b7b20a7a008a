"""The one loop that starts, watches and stops the worker."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from proxy.address import Address, UnixAddress, remove_stale_socket
from proxy.settings import Settings
from proxy.worker.launch import api_key, fill_in
from proxy.worker.probes import Probes
from proxy.worker.process import WorkerProcess

log = structlog.get_logger()

_STARTING_PERIOD_S = 0.1
_READY_PERIOD_S = 2


class CannotStartError(Exception):
    pass


class Supervisor:
    def __init__(
        self, settings: Settings, address: Address, models: set[str], on_ready: Callable[[bool], None]
    ) -> None:
        self._settings = settings
        self._address = address
        self._on_ready = on_ready
        self._models = models
        self.state = "stopped"

    async def run(self) -> None:
        """Runs until cancelled, and stops the worker on the way out."""
        async with Probes(self._address, self._settings.health_path, api_key(self._settings)) as probes:
            try:
                await (self._watch_attached(probes) if self._settings.attached else self._keep_up(probes))
            finally:
                self._enter("stopped")

    async def _watch_attached(self, probes: Probes) -> None:
        self._enter("starting")
        while True:
            healthy = await probes.is_healthy()
            if healthy:
                await self._read_models(probes)
            self._enter("ready" if healthy else "starting")
            await asyncio.sleep(_READY_PERIOD_S if healthy else _STARTING_PERIOD_S)

    async def _keep_up(self, probes: Probes) -> None:
        failed_starts = 0
        while True:
            failed_starts = 0 if await self._run_once(probes) else failed_starts + 1
            if failed_starts >= self._settings.start_attempts:
                raise CannotStartError(f"The worker failed to start {failed_starts} times in a row.")
            self._enter("backoff")
            await asyncio.sleep(failed_starts)

    async def _run_once(self, probes: Probes) -> bool:
        """Returns whether the worker became ready."""
        self._enter("starting")
        if isinstance(self._address, UnixAddress):
            remove_stale_socket(self._address.path)
        command = fill_in(self._settings.worker_command, self._settings.model, self._address)
        try:
            process = await WorkerProcess.start(command)
        except OSError as error:
            raise CannotStartError(f"Cannot run {command[0]}: {error.strerror}.") from None
        try:
            deadline = time.monotonic() + self._settings.start_timeout_s
            while not await probes.is_healthy():
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.exited.wait(), _STARTING_PERIOD_S)
                if process.exited.is_set() or time.monotonic() > deadline:
                    return False
            while not process.exited.is_set():
                await self._read_models(probes)
                self._enter("ready")
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.exited.wait(), 30)
            return True
        finally:
            self._enter("stopping", exit_status=process.status)
            await process.stop(self._settings.stop_timeout_s)

    async def _read_models(self, probes: Probes) -> None:
        if (listed := await probes.models()) is not None:
            self._models.clear()
            self._models.update(listed)

    def _enter(self, state: str, **evidence: object) -> None:
        if state != self.state:
            self.state = state
            self._on_ready(state == "ready")
            log.info("worker_state", state=state, **evidence)
