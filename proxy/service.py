"""Builds the parts, starts them in order and stops them in reverse."""

import asyncio
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress

import structlog
import uvloop
from aiohttp import web

from proxy.address import BACKLOG, Address, UnixAddress, address_of, listen
from proxy.exchange import SHUTDOWN, Exchange
from proxy.gate.admission import Admission
from proxy.gate.bodies import BodyBudget
from proxy.loop_lag import TICK_S, LoopLag
from proxy.observe.observer import Policy
from proxy.relay.flights import Flights
from proxy.relay.http_front import HttpFront
from proxy.relay.listener import Listener
from proxy.relay.pump import Rules
from proxy.report.admin import admin_app
from proxy.report.log import Log, log_loop_error, log_request
from proxy.report.metrics import Metrics
from proxy.settings import PREFIX, Settings, SettingsError
from proxy.worker.launch import worker_address
from proxy.worker.supervisor import CannotStartError, Supervisor

log = structlog.get_logger()

_LAST_WORDS_S = 1


class Service:
    def __init__(self, settings: Settings, process_log: Log) -> None:
        self._settings = settings
        self._admission = Admission(settings)
        self._budget = BodyBudget(settings)
        self._stop = asyncio.Event()
        self._hurry = asyncio.Event()
        self._lag = LoopLag(min(TICK_S, settings.sweep_period_s))
        self._models: set[str] = set()
        self._metrics = metrics = Metrics(self._models)
        metrics.watch_gauge(
            "requests_inflight", "Requests that hold a slot.", lambda: self._admission.inflight
        )
        metrics.watch_gauge("requests_queued", "Requests waiting for a slot.", lambda: self._admission.queued)
        metrics.watch_gauge("body_bytes", "Request bodies held in memory.", lambda: self._budget.held_bytes)
        metrics.watch_counter("log_dropped", "Log lines that found no reader.", lambda: process_log.dropped)

    def request_stop(self) -> None:
        """The first call drains; a second skips the wait."""
        (self._hurry if self._stop.is_set() else self._stop).set()

    async def run(self) -> int:
        """Serves until stopped, and returns the exit status."""
        settings = self._settings
        async with AsyncExitStack() as stack:
            # Anyone who can reach a loopback port can use it; a socket's folder can narrow that.
            sockets = _bind(stack, "LISTEN", settings.listen, 0o666)
            admin_sockets = _bind(stack, "ADMIN_LISTEN", settings.admin_listen, 0o660)
            worker = stack.enter_context(worker_address(settings))
            self._supervisor = Supervisor(settings, worker, self._models, self._admission.set_ready)
            rules = Rules.of(settings, Policy(settings.ignore_findings, on_gap=self._metrics.gaps.add))
            self._flights = Flights(worker, rules, self._admission, self._budget, self._lag, self._report)
            self._metrics.watch_gauge(
                "requests_awaiting_first_token",
                "Streams at the worker with no output yet.",
                self._flights.awaiting_first_token,
            )
            self._front = HttpFront(settings, self._flights, self._admission, self._readiness)
            self._listener = Listener(settings, self._front)

            admin = web.AppRunner(admin_app(self._metrics, self._readiness), shutdown_timeout=_LAST_WORDS_S)
            await admin.setup()
            stack.push_async_callback(admin.cleanup)
            for listening in admin_sockets:
                await web.SockSite(admin, listening).start()
            stack.push_async_callback(self._listener.close, _LAST_WORDS_S)
            for listening in sockets:
                server = await asyncio.get_running_loop().create_server(
                    self._listener, sock=listening, backlog=BACKLOG
                )
                stack.callback(server.close)
            log.info(
                "listening",
                address=str(address_of(sockets[0])),
                admin_address=str(address_of(admin_sockets[0])),
                worker_address=str(worker),
            )
            return await self._serve()

    async def _serve(self) -> int:
        async with asyncio.TaskGroup() as tasks:
            sweeper = tasks.create_task(self._sweep(), name="sweep")
            supervisor = tasks.create_task(self._supervise(), name="supervisor")
            await self._stop.wait()
            await self._drain()
            if supervisor.done():
                sweeper.cancel()
                return 1
            supervisor.cancel()
            sweeper.cancel()
        return 0

    async def _supervise(self) -> None:
        try:
            await self._supervisor.run()
        except CannotStartError as error:
            log.error("cannot_start", message=str(error))
            self._stop.set()
            self._hurry.set()

    async def _drain(self) -> None:
        log.info("draining", open_requests=len(self._flights))
        self._front.closing = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._hurry.wait(), self._settings.drain_delay_s)
        self._admission.set_draining(True)
        async with asyncio.TaskGroup() as tasks:
            waits = [
                tasks.create_task(self._flights.idle(), name="drain"),
                tasks.create_task(self._hurry.wait(), name="second signal"),
            ]
            await asyncio.wait(
                waits, timeout=self._settings.drain_timeout_s, return_when=asyncio.FIRST_COMPLETED
            )
            for wait in waits:
                wait.cancel()
        for flight in self._flights:
            flight.end(SHUTDOWN)

    async def _sweep(self) -> None:
        period_s = self._settings.sweep_period_s
        swept_at = time.monotonic()
        put_off = False
        while True:
            lag_s = await self._lag.tick()
            self._metrics.loop_lag.observe(lag_s)
            self._metrics.gaps.fold()
            now = time.monotonic()
            # After a pause of our own, what waits in the sockets is read before any deadline is.
            put_off = lag_s > period_s and not put_off
            if not put_off and now - swept_at > period_s * 0.9:
                swept_at = now
                self._admission.sweep(now)
                self._flights.sweep(now)
                self._listener.sweep(now)

    def _readiness(self) -> tuple[int, dict[str, object]]:
        state = "draining" if self._stop.is_set() else self._supervisor.state
        return 200 if state == "ready" else 503, {"status": state}

    def _report(self, exchange: Exchange) -> None:
        log_request(exchange)
        self._metrics.count_request(exchange)


def _bind(stack: AsyncExitStack, name: str, address: Address, unix_mode: int) -> list[socket.socket]:
    try:
        sockets = listen(address, unix_mode)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise SettingsError(
            f"{PREFIX}{name}: cannot listen on {address}: {cause}. "
            f"Free that address or choose another, as in {PREFIX}{name}=127.0.0.1:9080"
        ) from None
    for listening in sockets:
        stack.enter_context(listening)
    if isinstance(address, UnixAddress):
        stack.callback(address.path.unlink, missing_ok=True)
    return sockets


def serve(settings: Settings, warnings: Iterable[str]) -> int:
    """Runs tailrace as this process."""
    # A stream takes two descriptors, and the usual soft limit is 1024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    async def main(process_log: Log) -> int:
        service = Service(settings, process_log)
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(log_loop_error)
        # SIGHUP too, or a closed terminal would leave the worker running; `nohup` still works.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, service.request_stop)
        return await service.run()

    with Log(settings, sys.stdout.fileno()) as process_log:
        for warning in warnings:
            log.warning("setting_warning", message=warning)
        return uvloop.run(main(process_log))
