"""Builds everything that a relay runs, connects it, and lists its periodic jobs. `service.py` runs it."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Iterable, Mapping
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from proxy.admin.access import Access
from proxy.admin.control import Control, Shown
from proxy.admin.drain import Drain
from proxy.admin.lookup import Lookup
from proxy.admin.routes import Admin
from proxy.admin.server import AdminServer
from proxy.capture.captures import Captures
from proxy.exchange import Exchange
from proxy.gate.admission import Admission
from proxy.gate.bodies import BodyBudget
from proxy.gate.routes import Screen
from proxy.handover.all_requests import AllRequests
from proxy.handover.link import KeeperLink, Welcome
from proxy.handover.preemption import Preemption
from proxy.handover.saved_state import SavedState
from proxy.handover.succession import Succession
from proxy.http.front import HttpFront
from proxy.http.server import HttpServer, admin_connection
from proxy.observe.observer import Policy
from proxy.relay.catalog import Catalog
from proxy.relay.response import ResponseOptions
from proxy.relay.serve import Relay, Reporters
from proxy.report.gauges import bad_answer_metrics, gpu_metrics, load_metrics, service_metrics, worker_metrics
from proxy.report.history import History, Surroundings
from proxy.report.history_file import HistoryFile, Owner, file_for
from proxy.report.log import Log
from proxy.report.metrics import Metrics
from proxy.report.traces import open_traces
from proxy.runtime.address import TcpAddress, address_of
from proxy.runtime.process import GarbageSchedule
from proxy.runtime.tasks import Changes
from proxy.runtime.ticker import TICK_S, LoopLag, Ticker
from proxy.settings import PREFIX, Configuration, SettingsError
from proxy.worker.attached import AttachedWorker
from proxy.worker.commands import Commands
from proxy.worker.gpu_plan import words_of
from proxy.worker.gpus import Gpus
from proxy.worker.launch import Launch, Launches
from proxy.worker.lifecycle import Lifecycle
from proxy.worker.load import Load
from proxy.worker.managed import Host, ManagedWorker
from proxy.worker.output import OutputLog
from proxy.worker.quarantine import Quarantine
from proxy.worker.standby import Standby
from proxy.worker.supervisor import Supervisor
from proxy.worker.table import SavedWorker, Worker, Workers

if TYPE_CHECKING:  # it needs the grpc extra
    from proxy.kserve.server import GrpcServer


_HISTORY = "history.sqlite3"


class Learned(msgspec.Struct):
    """What a relay has found out that belongs to no other part. It is saved as it is."""

    models: set[str] = msgspec.field(default_factory=set)
    name: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    """By which this instance knows a second attempt of its own that a balancer sends back to it."""
    capture_dir: str | None = None
    """The one that the relay which saved this has tried."""

    def save(self) -> "Learned":
        return self

    def restore(self, saved: "Learned") -> None:
        self.models.intersection_update(saved.models)
        self.models.update(saved.models)
        self.name = saved.name


class Wiring:
    """Nothing in it has been started."""

    def __init__(
        self,
        configuration: Configuration,
        log: Log,
        link: KeeperLink,
        welcome: Welcome,
        on_signals: Callable[[int], None],
    ) -> None:
        settings = self._settings = configuration.settings
        self._log, self._link = log, link
        self.state = SavedState(link.channel)
        self.changes = Changes(self.state.save_soon)
        """Of all that the state holds, and of this relay's role."""
        self.hurry = asyncio.Event()
        self.learned = Learned(capture_dir=str(settings.capture_dir) if settings.capture_dir else None)
        self.metrics = Metrics(self.learned.models, lambda: log.dropped, settings.clients.labels)
        self.lag = LoopLag(min(TICK_S, settings.sweep_period_s), self.metrics.loop_lag.pending.append)
        self._build_workers(Launch.of(settings, configuration.environ, welcome.folder), welcome.folder)
        self.captures = Captures(
            settings,
            address_of(welcome.ports.main[0]),
            self.metrics.count_capture,
            lambda: self.launches.current.key,
        )
        self._build_relay()
        self.standby = Standby(
            settings,
            workers=self.workers,
            launches=self.launches,
            life=self.life,
            gpus=self.gpus,
            traffic=self.requests,
            changes=self.changes,
        )
        self.supervisor = Supervisor(
            settings,
            workers=self.workers,
            standby=self.standby,
            launches=self.launches,
            life=self.life,
            gpus=self.gpus,
            traffic=self.requests,
            quarantine=self.quarantine,
            changes=self.changes,
            model_names=self.learned.models,
        )
        around = Surroundings(
            self.activity,
            lambda: self.life.history,
            self.relay.live.records,
            self._report_lost,
            self.metrics.count_history_dropped,
        )
        self.history = History(self._history_file(welcome, configuration.environ), around)
        log.write_after(self.history.wait_for_ends)
        self.lookup = Lookup(self.requests, self.history, self.captures, self.quarantine)
        self.drain = Drain(
            settings, self.admission, self.requests, self.changes, self.supervisor.restart_can_continue
        )
        self.load = Load(
            settings,
            lambda: self.workers.serving if self.life.serving else None,
            lambda: self.admission.slots.inflight,
            self.admission.slots.held_by_preemptible,
        )
        shown = Shown(
            link.version,
            self.launches,
            self.gpus,
            self.history,
            self.admission,
            self.quarantine,
            self.standby,
            self.load,
        )
        self.control = Control(
            configuration, self.life, self.supervisor, self.drain, self.requests, shown, self.changes
        )
        self.catalog = Catalog(
            settings,
            workers=self.workers,
            launches=self.launches,
            life=self.life,
            admission=self.admission,
            changes=self.changes,
            drain_causes=lambda: self.drain.causes,
            lost_s=self.lag.lost_s,
        )
        front = HttpFront(
            settings,
            self.relay,
            self.admission,
            self.control.readiness,
            lambda: bool(self.drain.causes),
            lambda: self.workers.serving.ability,
            Screen(settings, self._dev_commands),
            self.catalog,
        )
        self.http = HttpServer(settings, front)
        access = Access(settings.admin_token, [address_of(listening) for listening in welcome.ports.admin])
        app = Admin(self.control, self.lookup, self.metrics, access).app()
        self.admin = AdminServer(
            app, access, welcome.ports.admin, settings.body_timeout_s + 60, admin_connection
        )
        self.grpc: GrpcServer | None = None
        self._build_succession(on_signals)
        self._watch_in_metrics()

    def build_grpc(self, welcome: Welcome) -> "GrpcServer | None":
        """Apart from the rest, since it can fail, and must be closed once it is built."""
        if self._settings.grpc_listen is None:
            return None
        try:
            from proxy.kserve.front import GrpcOptions
            from proxy.kserve.server import GrpcServer
        except ImportError as error:
            raise SettingsError(
                f"{PREFIX}GRPC_LISTEN needs the grpc extra, and {error.name} is missing. "
                "In a clone of tailrace, run: pip install '.[grpc]'"
            ) from None
        needed = GrpcOptions(
            self._settings,
            self.relay,
            self.admission,
            self.workers,
            self.learned.models,
            lambda: self.control.readiness()[0] == 200,
            self.changes,
            self.policy.budget,
        )
        self.grpc = GrpcServer(welcome.ports.grpc, needed)
        return self.grpc

    def chores(self) -> list[Callable[[], Coroutine[Any, Any, NoReturn]]]:
        """What only the leading relay does, beside accepting and supervising."""
        chores = [self.output.follow, self.catalog.run, self.load.run]
        if self._settings.clients.preemptible:
            # Another command could not go on with what is taken off this one.
            def is_paused() -> bool:
                return bool(self.drain.causes) or self.standby.is_restarting

            chores.append(Preemption(self.admission, self.requests, self.load, is_paused).run)
        return chores

    def ticker(self, garbage: GarbageSchedule) -> Ticker:
        ticker = Ticker(self.lag, self._settings.sweep_period_s)
        ticker.each_tick += [self._advance_drain, self._beat]
        ticker.each_sweep += [
            self.admission.sweep,
            self.quarantine.sweep,
            self._fold_metrics,
            self._file_history,
            self.captures.collect,
            garbage.advance,
            self.state.save,
            self.succession.sweep,
        ]
        ticker.swept += [self.relay.live, self.http.open]
        return ticker

    def _history_file(self, welcome: Welcome, environ: Mapping[str, str]) -> HistoryFile:
        """One set of settings may serve several instances."""
        settings = self._settings
        owner = Owner(str(address_of(welcome.ports.main[0])), environ.get("RUNTIME_DIRECTORY"))
        path, listen = settings.history_file, settings.listen
        if path is None and (folder := environ.get("STATE_DIRECTORY", "").partition(":")[0]):
            is_by_chance = isinstance(listen, TcpAddress) and not (listen.port or welcome.ports.activated)
            path = file_for(str(listen) if is_by_chance else owner.address, Path(folder, _HISTORY))
        in_run_folder = Path(welcome.run_folder, _HISTORY) if welcome.run_folder else None
        # Only the keeper can make its folder safely.
        return HistoryFile(
            path or in_run_folder, settings.history_budget_bytes, owner, makes_folder=bool(path)
        )

    def _build_workers(self, wanted: Launch, folder: Path | None) -> None:
        settings, keeper, lost_s = self._settings, self._link.channel, self.lag.lost_s
        self.life = Lifecycle(self._on_worker_change)
        self.gpus = Gpus(settings.gpus, wanted.gpu_plan)
        commands = Commands(keeper, wanted.environ)
        host = folder and Host(folder, self.gpus, self.hurry, lambda: [worker.id for worker in self.workers])

        def make(saved: SavedWorker) -> Worker:
            if host:
                return ManagedWorker(saved, settings, commands, lost_s, host)
            return AttachedWorker(saved, settings, commands, lost_s, self.life)

        self.workers: Workers = Workers(make, wanted, self.changes.announce)
        self.launches = Launches(wanted, lambda: self.workers.serving.launch)
        self.output = OutputLog(keeper, self.workers.get)

    def _build_relay(self) -> None:
        settings, lost_s = self._settings, self.lag.lost_s
        self.admission = Admission(settings, self.changes.announce)
        self.budget = BodyBudget(settings, lost_s)
        self.policy = Policy(settings.ignore_findings, on_gaps=self.metrics.gaps.pending.extend)
        self.traces = open_traces()
        options = ResponseOptions.of(settings, self.policy, lost_s)
        self.activity = options.activity
        begin_span = self.traces.begin if self.traces else None
        reporters = Reporters(self._report, begin_span, self.captures if settings.capture_dir else None)
        self.quarantine = Quarantine(settings.quarantine_s, self._on_verdict)
        self.relay = Relay(
            settings,
            self.workers,
            self.admission,
            self.budget,
            options,
            reporters,
            lambda: self.learned.name,
            self.quarantine,
            self.changes,
        )
        self.requests = AllRequests(
            self.relay.live, self.workers, self.admission.slots, self._link.channel, self.state, self.changes
        )

    def _build_succession(self, on_signals: Callable[[int], None]) -> None:
        # In the order of restoring. The lifecycle opens the gate, so it comes last.
        self.state.parts = {
            "learned": self.learned,
            "admission": self.admission,
            "launches": self.launches,
            "workers": self.workers,
            "gpus": self.gpus,
            "supervisor": self.supervisor,
            "standby": self.standby,
            "drain": self.drain,
            "quarantine": self.quarantine,
            "catalog": self.catalog,
            "life": self.life,
        }
        self.succession = Succession(
            self._link.channel,
            state=self.state,
            requests=self.requests,
            admission=self.admission,
            budget=self.budget,
            metrics=self.metrics,
            history=self.history,
            changes=self.changes,
            on_lost_parts=self._on_lost_parts,
            on_signals=on_signals,
        )

    def _on_lost_parts(self, names: set[str]) -> None:
        # The supervisor's parts must agree with each other. Any other can do with its defaults.
        if names - {"learned", "admission", "gpus", "standby", "drain", "quarantine", "catalog"}:
            self.supervisor.find_worker_again()

    def _dev_commands(self) -> list[Iterable[str]]:
        launches = [worker.launch for worker in self.workers if worker.saved.has_sleep_routes]
        if self._settings.needs_sleep:
            launches.append(self.launches.next)
        return [words_of(launch.template) for launch in launches]

    def _watch_in_metrics(self) -> None:
        metrics, admission, in_old = self.metrics, self.admission, self.requests.in_old
        slots = admission.slots
        metrics.watch(lambda: load_metrics(slots.max_inflight, admission.callers.labels, *slots.by_label()))
        metrics.watch_gauge(
            "requests_awaiting_first_token",
            "Streams at the worker with no output yet.",
            lambda: self.relay.live.awaiting_first_token() + in_old(lambda old: old.awaiting_first_token),
        )
        metrics.watch_gauge(
            "body_bytes",
            "Request bodies held in memory.",
            lambda: self.budget.held_bytes + sum(self.budget.elsewhere),
        )
        metrics.watch_gauge("tasks", "Tasks on the event loop.", lambda: len(asyncio.all_tasks()))
        metrics.watch(lambda: worker_metrics(self.life, self.standby))
        metrics.watch(lambda: bad_answer_metrics(self.quarantine, self.workers.serving))
        metrics.watch(lambda: gpu_metrics(self.gpus))
        metrics.watch(
            lambda: service_metrics(self._link.version, self.succession.counts, len(self.requests.old))
        )

    def _on_worker_change(self) -> None:
        life = self.life
        self.admission.set_ready(
            life.serving, life.advice, on_demand=life.on_demand, has_standby=life.has_standby
        )
        if not self.life.serving:
            self.relay.live.turn_peers_away()
        self.changes.announce()

    def _on_verdict(self) -> None:
        if self.relay.trials:
            self.relay.trials.end_culprits()
        self.changes.announce()

    def _count(self, exchange: Exchange) -> None:
        self.metrics.count_request(exchange, self.admission.callers.label_of(exchange.caller))

    def _report_lost(self, exchange: Exchange) -> None:
        self._count(exchange)
        self._log.request(exchange)

    def _report(self, exchange: Exchange) -> None:
        try:
            self._count(exchange)
            self.history.note(exchange)
        finally:
            self._log.request(exchange)  # last, or it could be written before the history knows to hold it
        if self.drain.phase == "closed" and self.succession.role == "leader":
            self.drain.advance(monotonic())
        if self.traces:
            self.traces.end(exchange)

    def _advance_drain(self, now: float) -> None:
        if self.succession.role == "leader":
            self.control.advance(now)

    def _fold_metrics(self, now: float) -> None:
        self.metrics.fold()

    def _file_history(self, now: float) -> None:
        self.history.advance(len(self.requests))

    def _beat(self, now: float) -> None:
        if self._link.is_beat_due(now, ready=(ready := self.life.available)):
            self._link.beat(now, self.control.summary(), ready=ready, open_requests=len(self.relay.live))
