"""Builds the parts, starts them in order and stops them in reverse."""

import asyncio
import functools
import gc
import os
import sys
from collections.abc import Iterable
from contextlib import AsyncExitStack, ExitStack, closing
from time import monotonic

import structlog
import uvloop

from proxy.admin.access import Access
from proxy.admin.control import Control
from proxy.admin.drain import Drain
from proxy.admin.routes import Admin
from proxy.admin.server import serving_admin
from proxy.exchange import Exchange
from proxy.gate.admission import Admission
from proxy.gate.bodies import BodyBudget
from proxy.http.front import HttpFront
from proxy.http.server import HttpServer, admin_connection
from proxy.observe.observer import Policy
from proxy.relay.attempt import connect_to
from proxy.relay.prefill import Handoff
from proxy.relay.relay import Relay
from proxy.relay.response import ResponseOptions
from proxy.report.log import Log, log_loop_error
from proxy.report.log_writer import write_to_stderr
from proxy.report.metrics import Metrics
from proxy.report.traces import open_traces
from proxy.report.worker_metrics import gpu_metrics, worker_metrics
from proxy.runtime.address import Address, address_of
from proxy.runtime.loop_lag import TICK_S, LoopLag
from proxy.runtime.memory import GarbageSchedule, keep_large_bodies_off_the_heap
from proxy.runtime.ports import Ports, open_ports
from proxy.runtime.process import allow_all_descriptors, on_stop_signals
from proxy.runtime.systemd import Notifier
from proxy.runtime.tasks import Changes, first, forever, within
from proxy.runtime.ticker import Ticker
from proxy.settings import PREFIX, Settings, SettingsError
from proxy.worker.attached import AttachedWorker
from proxy.worker.gpu_plan import GpuPlan
from proxy.worker.gpus import Gpus
from proxy.worker.kinds import Worker
from proxy.worker.launch import api_key, worker_address
from proxy.worker.lifecycle import Lifecycle
from proxy.worker.managed import ManagedWorker
from proxy.worker.probes import Probes
from proxy.worker.run_folder import run_folder
from proxy.worker.supervisor import CannotStartError, Supervisor
from proxy.worker.tree import ProcessTree

log = structlog.get_logger()

_GRACE_S = 1
_FIRST_PROBE_S = 3


class Service:
    """One tailrace, from its ports to its worker."""

    def __init__(self, settings: Settings, process_log: Log) -> None:
        self._settings = settings
        self._log = process_log
        self._admission = Admission(settings)
        self._changes = Changes()
        """Of the worker's state and of the drain."""
        self._life = Lifecycle(self._on_worker_change)
        self._models: set[str] = set()
        self._metrics = Metrics(self._models)
        self._lag = LoopLag(min(TICK_S, settings.sweep_period_s), self._metrics.loop_lag.pending.append)
        self._budget = BodyBudget(settings, self._lag.lost_s)
        self._gpus = Gpus(settings.gpus, GpuPlan.of(settings))
        self._stop = asyncio.Event()
        self._hurry = asyncio.Event()
        self._drain: Drain | None = None
        self.failure: str | None = None
        """Why `run` returned 1."""

    def request_stop(self) -> None:
        """The first call drains; a second skips the waits."""
        (self._hurry if self._stop.is_set() else self._stop).set()
        self._pass_on_signals()

    async def run(self) -> int:
        """Serves until stopped, and returns the exit status."""
        async with AsyncExitStack() as stack:
            ports = open_ports(stack, self._settings.listen, self._settings.admin_listen)
            self._notifier = stack.enter_context(closing(Notifier()))
            garbage = stack.enter_context(closing(GarbageSchedule(lambda: len(self._http.open))))
            worker = await self._build(stack)
            access = Access(self._settings.admin_token, [address_of(listening) for listening in ports.admin])
            admin, keep_alive_s = (
                Admin(self._control, self._metrics, access),
                self._settings.body_timeout_s + 60,
            )
            await stack.enter_async_context(
                serving_admin(admin.app(), ports.admin, keep_alive_s, admin_connection)
            )
            stack.push_async_callback(self._http.close, _GRACE_S)
            grpc_address = await self._open_grpc_port(stack)
            log.info(
                "listening",
                address=str(address_of(ports.main[0])),
                admin_address=str(address_of(ports.admin[0])),
                grpc_address=grpc_address and str(grpc_address),
                worker_address=str(worker),
            )
            stack.enter_context(self._gpus)
            self._pass_on_signals()
            status = await first(self._supervise(), self._accept(ports), self._ticker(garbage).run())
            self._notifier.say(self.failure or "Stopped.")
            return status

    async def _build(self, stack: AsyncExitStack) -> Address:
        settings, metrics = self._settings, self._metrics
        folder = None if settings.attached else stack.enter_context(run_folder())
        address = worker_address(settings, folder)
        probes = self._probes = await stack.enter_async_context(
            Probes(address, settings.health_path, api_key(settings), self._lag.lost_s)
        )
        worker: Worker
        if folder:
            tree = stack.enter_context(closing(ProcessTree(folder)))
            worker = ManagedWorker(settings, address, folder, tree, self._gpus, self._hurry)
        else:
            worker = AttachedWorker(settings, address, probes, self._life)
        self._policy = Policy(settings.ignore_findings, on_gaps=metrics.gaps.pending.extend)
        traces = self._traces = open_traces()
        if traces:
            stack.push_async_callback(asyncio.to_thread, traces.close)
        handoff = Handoff(settings, self._budget, self._lag.lost_s) if settings.prefill_allow else None
        relay = self._relay = Relay(
            functools.partial(connect_to, address),
            ResponseOptions.of(settings, self._policy, self._lag.lost_s),
            self._admission,
            self._budget,
            self._report,
            handoff,
            traces.begin if traces else None,
        )
        self._supervisor = Supervisor(
            settings, address, worker, self._life, probes, self._gpus, relay, self._models, self._lag.lost_s
        )
        drain = self._drain = Drain(settings, self._admission, relay, self._changes)
        self._control = Control(
            settings, self._life, self._supervisor, drain, relay, self._gpus, self._changes
        )
        front = HttpFront(
            settings, relay, self._admission, self._control.readiness, lambda: bool(drain.causes)
        )
        self._http = HttpServer(settings, front)
        self._watch_in_metrics()
        return address

    def _watch_in_metrics(self) -> None:
        metrics, admission = self._metrics, self._admission
        metrics.watch_gauge("requests_inflight", "Requests that hold a slot.", lambda: admission.inflight)
        metrics.watch_gauge("requests_queued", "Requests waiting for a slot.", lambda: admission.queued)
        metrics.watch_gauge(
            "requests_awaiting_first_token",
            "Streams at the worker with no output yet.",
            self._relay.awaiting_first_token,
        )
        metrics.watch_gauge("body_bytes", "Request bodies held in memory.", lambda: self._budget.held_bytes)
        metrics.watch_gauge("tasks", "Tasks on the event loop.", lambda: len(asyncio.all_tasks()))
        metrics.watch_counter("log_dropped", "Log lines that found no reader.", lambda: self._log.dropped)
        metrics.watch(lambda: worker_metrics(self._life))
        metrics.watch(lambda: gpu_metrics(self._gpus))

    async def _open_grpc_port(self, stack: AsyncExitStack) -> Address | None:
        if self._settings.grpc_listen is None:
            return None
        try:
            from proxy.kserve.front import GrpcParts
            from proxy.kserve.server import serving
        except ImportError as error:
            raise SettingsError(
                f"{PREFIX}GRPC_LISTEN needs the grpc extra, and {error.name} is missing. "
                "In a clone of tailrace, run: pip install '.[grpc]'"
            ) from None
        parts = GrpcParts(
            self._settings,
            self._relay,
            self._admission,
            self._probes,
            self._models,
            lambda: self._control.readiness()[0] == 200,
            self._changes,
            self._policy.budget,
        )
        return await stack.enter_async_context(serving(self._settings.grpc_listen, parts))

    async def _accept(self, ports: Ports) -> int:
        """Runs until cancelled."""
        settings = self._settings
        if ports.activated and settings.attached:
            # What queued during our restart should not be refused just before the first probe's answer.
            await within(_FIRST_PROBE_S, self._changes.until(lambda: self._life.serving))
        with ExitStack() as servers:
            for listening in ports.main:
                servers.callback((await self._http.accept_on(listening)).close)
            if ports.activated and settings.hold_timeout_s:
                # Where requests may wait, those that come during our shutdown wait for the next tailrace.
                await self._stop.wait()
                await self._changes.until(lambda: self._admission.draining)
                servers.close()
            await forever()

    async def _supervise(self) -> int:
        """The supervisor stops the worker when the end of the drain cancels it."""
        return await first(self._until_given_up(), self._until_drained())

    async def _until_given_up(self) -> int:
        try:
            await self._supervisor.run()
        except CannotStartError as error:
            self.failure = str(error)
        self._admission.set_draining(True)
        return 1

    async def _until_drained(self) -> int:
        await self._stop.wait()
        await self._changes.until(lambda: self._drain and self._drain.phase == "drained")
        return 0

    def _ticker(self, garbage: GarbageSchedule) -> Ticker:
        ticker = Ticker(self._lag, self._settings.sweep_period_s)
        ticker.each_tick += [self._control.advance, self._notify_systemd]
        ticker.each_sweep += [
            self._admission.sweep,
            self._fold_metrics,
            garbage.advance,
        ]
        ticker.swept += [self._relay, self._http.open]
        return ticker

    def _fold_metrics(self, now: float) -> None:
        self._metrics.fold()

    def _notify_systemd(self, now: float) -> None:
        if self._notifier.enabled:
            ready, stopping = self._life.serving, self._stop.is_set()
            self._notifier.update(now, self._control.summary(), ready=ready, stopping=stopping)

    def _on_worker_change(self) -> None:
        self._admission.set_ready(self._life.serving, self._life.advice)
        self._changes.announce()

    def _pass_on_signals(self) -> None:
        if self._drain and self._stop.is_set():
            self._drain.begin("shutdown")
            # An idle tailrace is gone before the next tick.
            self._notify_systemd(monotonic())
            if self._hurry.is_set():
                self._drain.hurry()

    def _report(self, exchange: Exchange) -> None:
        self._log.request(exchange)
        self._metrics.count_request(exchange)
        self._control.note_finished(exchange)
        if self._traces:
            self._traces.end(exchange)


def serve(settings: Settings, warnings: Iterable[str]) -> int:
    """Runs tailrace as this process."""
    allow_all_descriptors()
    keep_large_bodies_off_the_heap()
    # Not Python's 1, which tells systemd that the worker cannot start and a restart is pointless.
    status = os.EX_SOFTWARE
    failure: str | None = None

    async def main(process_log: Log) -> None:
        # Not returned: uvloop needs descriptors to close its loop, and its failure would lose the result.
        nonlocal status, failure
        service = Service(settings, process_log)
        asyncio.get_running_loop().set_exception_handler(log_loop_error)
        on_stop_signals(service.request_stop)
        # What is loaded by now lives for ever, and need not be walked again.
        gc.freeze()
        status, failure = await service.run(), service.failure

    with Log(settings, sys.stdout.fileno()) as process_log:
        for warning in warnings:
            log.warning("setting_warning", message=warning)
        try:
            uvloop.run(main(process_log))
        except SettingsError:
            raise
        except Exception:
            log.exception("internal_error")
    if failure:
        write_to_stderr(f"tailrace: {failure}")
    return status
