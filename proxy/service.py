"""One relay's life: it prepares and leads, then ends the service or is retired and finishes its requests."""

import asyncio
from contextlib import AsyncExitStack, ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

import structlog

from proxy.admin.access import Access
from proxy.admin.routes import Admin
from proxy.admin.server import AdminServer
from proxy.exchange import SHUTDOWN
from proxy.handover.link import KeeperLink, RefusedError, Welcome, stop_orphaned_worker
from proxy.http.server import OLD_KEEP_ALIVE_S, admin_connection
from proxy.keeper.program import BAD_SETTING, NOT_UP
from proxy.keeper.relay import Ending
from proxy.parts import Parts
from proxy.report.log import Log
from proxy.runtime.address import TcpAddress, address_of
from proxy.runtime.memory import GarbageSchedule
from proxy.runtime.tasks import first, forever, within
from proxy.runtime.ticker import Ticker, retrying
from proxy.settings import PREFIX, Configuration, SettingsError
from proxy.worker.supervisor import CannotStartError

if TYPE_CHECKING:
    from proxy.kserve.server import GrpcServer

log = structlog.get_logger()

_GRACE_S = 1
_FIRST_PROBE_S = 3
_LAST_REQUESTS_S = 0.5  # for a client that has just connected to send its request
_CANNOT_START = 1


class Service:
    def __init__(self, configuration: Configuration, process_log: Log, link: KeeperLink) -> None:
        self._configuration, self._settings = configuration, configuration.settings
        self._log = process_log
        self._link = link
        self._signals = 0
        self._has_ended = False
        self._dismissed = asyncio.Event()
        self._welcome: Welcome | None = None
        self._grpc: GrpcServer | None = None
        link.channel.handlers["leave"] = lambda _: self._dismissed.set()

    async def run(self) -> None:
        """Returns when this relay is done, or its keeper has gone."""
        channel = self._link.channel
        with closing(channel), ExitStack() as held:
            async with asyncio.TaskGroup() as tasks:
                reading = tasks.create_task(self._read_link(), name="link to the keeper")
                await self._live(held)
                keeper_has_gone = reading.done()
                await within(_GRACE_S, channel.flushed())
                reading.cancel()
            if keeper_has_gone and self._welcome and not self._has_ended:
                log.error("keeper_lost", message="The keeper has gone, so this relay ends the service.")
                await stop_orphaned_worker(self._welcome, min(_GRACE_S, self._settings.stop_timeout_s))

    async def _read_link(self) -> None:
        await self._link.channel.run()
        self._dismissed.set()

    async def _live(self, held: ExitStack) -> None:
        async with AsyncExitStack() as stack:
            ending = await first(self._serve(held, stack), self._until_dismissed())
            if ending:
                # The keeper closes the ports when it hears this, so it goes out before the last answers do.
                self._say(ending)
        if not ending:
            self._link.channel.send("ending", status=0)

    def _say(self, ending: Ending) -> None:
        self._has_ended = True
        self._link.channel.send("ending", status=ending.status, message=ending.message)

    async def _until_dismissed(self) -> None:
        await self._dismissed.wait()

    async def _serve(self, held: ExitStack, stack: AsyncExitStack) -> Ending | None:
        try:
            await self._prepare(held, stack)
        except RefusedError as error:
            return Ending(error.status, str(error))
        except SettingsError as error:
            return Ending(BAD_SETTING, str(error))
        except Exception as error:
            # No client has been served yet, so the text can quote none.
            log.exception("internal_error", message=str(error))
            return Ending(NOT_UP, f"The relay failed to start with {type(error).__name__}: {error}")
        self._link.channel.send("prepared")
        await self._parts.succession.until("leader")
        garbage = stack.enter_context(closing(GarbageSchedule(lambda: len(self._parts.http.open))))
        return await first(self._play_roles(), self._ticker(garbage).run())

    async def _prepare(self, held: ExitStack, stack: AsyncExitStack) -> None:
        """Does all that can fail while the relay before this one still serves."""
        settings = self._settings
        welcome = self._welcome = await self._link.greet(settings, held)
        self._log.take_turns_through(welcome.shared_file)
        parts = self._parts = Parts(self._configuration, self._log, self._link, welcome, self._on_signals)
        if parts.traces:
            stack.push_async_callback(asyncio.to_thread, parts.traces.close)
        stack.callback(self._send_last_report)
        stack.push_async_callback(parts.captures.close)
        # A folder that has gone bad since it was named must not keep a lost relay from being replaced.
        if (welcome.state or {}).get("learned", {}).get("capture_dir") != parts.learned.capture_dir:
            await parts.captures.check_folder()
        access = Access(settings.admin_token, [address_of(listening) for listening in welcome.ports.admin])
        app = Admin(parts.control, parts.lookup, parts.metrics, access).app()
        self._admin = await stack.enter_async_context(
            AdminServer(app, access, welcome.ports.admin, settings.body_timeout_s + 60, admin_connection)
        )
        stack.push_async_callback(parts.http.close, _GRACE_S)
        if grpc := self._build_grpc(welcome):
            self._grpc = grpc
            stack.push_async_callback(grpc.close)
        stack.callback(self._end_what_is_open)

    def _build_grpc(self, welcome: Welcome) -> "GrpcServer | None":
        if self._settings.grpc_listen is None:
            return None
        try:
            from proxy.kserve.front import GrpcParts
            from proxy.kserve.server import GrpcServer
        except ImportError as error:
            raise SettingsError(
                f"{PREFIX}GRPC_LISTEN needs the grpc extra, and {error.name} is missing. "
                "In a clone of tailrace, run: pip install '.[grpc]'"
            ) from None
        parts = self._parts
        needed = GrpcParts(
            self._settings,
            parts.relay,
            parts.admission,
            parts.workers,
            parts.learned.models,
            lambda: parts.control.readiness()[0] == 200,
            parts.changes,
            parts.policy.budget,
        )
        return GrpcServer(welcome.ports.grpc, needed)

    async def _play_roles(self) -> Ending | None:
        parts = self._parts
        if ending := await first(self._lead(), parts.succession.until("retiring")):
            return ending
        self._admin.retire()
        parts.http.retire()
        parts.succession.become_old()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._admin.until_finished(OLD_KEEP_ALIVE_S), name="last admin requests")
            tasks.create_task(parts.http.until_finished(), name="last HTTP requests")
            if self._grpc:
                tasks.create_task(self._grpc.until_finished(), name="last gRPC calls")
        await self._admin.until_finished(0)
        # Its exit would drop the lines that a slow reader has not taken yet.
        await self._log.until_written()
        return None

    async def _lead(self) -> Ending | None:
        parts = self._parts
        parts.supervisor.apply_settings()
        parts.captures.trim()
        parts.gpus.follow(parts.launches.current.gpu_plan)
        await self._admin.accept()
        if self._grpc:
            await self._grpc.accept()
        self._announce()
        with parts.gpus:
            ending = await first(self._supervise(), self._accept(), retrying(parts.output.follow))
        await within(_GRACE_S, parts.output.catch_up())
        return ending

    def _announce(self) -> None:
        assert self._welcome
        parts, ports, remarks = self._parts, self._welcome.ports, list(self._configuration.warnings)
        for warning in remarks:
            log.warning("setting_warning", message=warning)
        if self._welcome.state is None:
            # Its host as it was given, since 0.0.0.0 is bound as `::`.
            if isinstance(grpc_address := self._settings.grpc_listen, TcpAddress):
                grpc_address = replace(grpc_address, port=ports.grpc[0].getsockname()[1])
            log.info(
                "listening",
                address=str(address_of(ports.main[0])),
                admin_address=str(address_of(ports.admin[0])),
                grpc_address=grpc_address and str(grpc_address),
                worker_address=str(parts.workers.serving.address),
            )
        if remark := parts.launches.remark():
            remarks.append(remark)
        parts.succession.accepting.set_result(remarks)

    async def _accept(self) -> NoReturn:
        assert self._welcome
        parts, ports, settings = self._parts, self._welcome.ports, self._settings
        if ports.activated and settings.attached and self._welcome.state is None:
            # What queued during our restart should not be refused just before the first probe's answer.
            await within(_FIRST_PROBE_S, parts.changes.until(lambda: parts.life.serving))
        with ExitStack() as servers:
            for listening in ports.main:
                servers.callback((await parts.http.accept_on(listening)).close)
            if ports.activated and settings.hold_timeout_s:
                # Where requests may wait, those that come during our shutdown wait for the next tailrace.
                parts.drain.shutdown_delay_s += _LAST_REQUESTS_S
                await parts.changes.until(lambda: self._signals)
                await within(settings.drain_delay_s, parts.changes.until(lambda: parts.admission.draining))
                servers.close()
            await forever()

    async def _supervise(self) -> Ending:
        ending = await first(self._until_given_up(), self._until_drained())
        await self._parts.supervisor.shut_down()
        return ending

    async def _until_given_up(self) -> Ending:
        try:
            await self._parts.supervisor.run()
        except CannotStartError as error:
            self._parts.admission.close_for("drain")
            return Ending(_CANNOT_START, str(error))

    async def _until_drained(self) -> Ending:
        await self._parts.changes.until(lambda: self._signals and self._parts.drain.phase == "drained")
        return Ending(0)

    def _on_signals(self, count: int) -> None:
        """The first drains; a second skips the waits."""
        self._signals = max(self._signals, count)
        if self._signals:
            self._parts.drain.begin("shutdown")
        if self._signals > 1:
            self._parts.hurry.set()
            self._parts.drain.hurry()

    def _end_what_is_open(self) -> None:
        """Only a relay that was dismissed, or has lost its keeper, has any."""
        self._parts.http.drop_unanswered()
        self._parts.relay.live.end_admitted(SHUTDOWN)
        self._parts.relay.live.close()
        self._parts.admission.close_for("drain")

    def _send_last_report(self) -> None:
        if self._parts.succession.role == "old":
            self._parts.succession.report_regardless()

    def _ticker(self, garbage: GarbageSchedule) -> Ticker:
        parts = self._parts
        ticker = Ticker(parts.lag, self._settings.sweep_period_s)
        ticker.each_tick += [self._advance_drain, self._beat]
        ticker.each_sweep += [
            parts.admission.sweep,
            self._fold_metrics,
            self._file_history,
            parts.captures.collect,
            garbage.advance,
            parts.state.save,
            parts.succession.sweep,
        ]
        ticker.swept += [parts.relay.live, parts.http.open]
        return ticker

    def _advance_drain(self, now: float) -> None:
        if self._parts.succession.role == "leader":
            self._parts.control.advance(now)

    def _fold_metrics(self, now: float) -> None:
        self._parts.metrics.fold()

    def _file_history(self, now: float) -> None:
        self._parts.history.advance(len(self._parts.requests))

    def _beat(self, now: float) -> None:
        parts = self._parts
        if self._link.is_beat_due(now, ready=(ready := parts.life.available)):
            self._link.beat(now, parts.control.summary(), ready=ready, open_requests=len(parts.relay.live))
