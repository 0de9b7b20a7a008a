"""What the probes, the status route and the operator's routes ask of the running parts."""

import os
from dataclasses import asdict, dataclass
from time import monotonic, time

from proxy.admin.drain import Drain
from proxy.exchange import JsonObject
from proxy.gate.admission import Admission
from proxy.handover.all_requests import AllRequests
from proxy.relay.live import MAX_LISTED, Listing, Selection
from proxy.report.accounts import recent_failures
from proxy.report.history import History
from proxy.runtime.tasks import Changes, within
from proxy.settings import PREFIX, Configuration
from proxy.worker.gpus import Gpus
from proxy.worker.launch import Launches
from proxy.worker.lifecycle import Lifecycle, StateChange
from proxy.worker.load import Load
from proxy.worker.quarantine import Quarantine
from proxy.worker.standby import Standby
from proxy.worker.supervisor import Supervisor

_PLUGIN_PATIENCE_S = 2
_LIVELY_S = 5  # under the least silence that gets a warning, and over the age of a stream's unread batch
_LOAD_AGE_S, _LOAD_PATIENCE_S = 0.5, 0.25


class ConflictError(Exception):
    """What was asked cannot be done in this state. Its text says why."""


@dataclass(frozen=True)
class Shown:
    """The parts that /status only reads."""

    version: str
    launches: Launches
    gpus: Gpus
    history: History
    admission: Admission
    quarantine: Quarantine
    standby: Standby
    load: Load


class Control:
    """Answers the admin routes from the lifecycle, the drain and the live requests."""

    def __init__(
        self,
        configuration: Configuration,
        life: Lifecycle,
        supervisor: Supervisor,
        drain: Drain,
        requests: AllRequests,
        shown: Shown,
        changes: Changes,
    ) -> None:
        self._settings, self._shown_settings = configuration.settings, configuration.shown
        self._life = life
        self._supervisor = supervisor
        self._drain = drain
        self._requests = requests
        self._shown = shown
        self._changes = changes

    def readiness(self) -> tuple[int, JsonObject]:
        worker = self._life.current
        if self._drain.causes:
            cause = f"tailrace is draining ({', '.join(sorted(self._drain.causes))})."
            return 503, {"status": "draining", "worker": worker.state, "cause": cause}
        if self._life.available:
            return 200, {"status": "ready", "worker": worker.state}
        return 503, {
            "status": worker.state,
            "worker": worker.state,
            "reason": worker.reason,
            "cause": worker.evidence,
        }

    def summary(self) -> str:
        """One line for `systemctl status`."""
        worker = self._life.current
        if self._drain.causes and self._life.serving:
            return f"Draining: {len(self._requests)} open, for at most {self._settings.drain_timeout_s:g} s."
        if worker.state == "ready":
            return f"Ready. Open requests: {len(self._requests)}."
        return f"Worker {worker.state} for {time() - worker.at:.0f} s. {worker.evidence}"

    def worker_liveness(self) -> tuple[int, JsonObject]:
        worker = self._life.current
        if self._life.hung:
            return 503, {"status": "hung", "worker": worker.state, "cause": worker.evidence}
        return 200, {"status": "ok", "worker": worker.state}

    def _longest_silence_s(self) -> float | None:
        now = monotonic()
        since = self._requests.silences(self._supervisor.worker.id, now - _LIVELY_S).get("stream")
        return since and now - since

    async def status(self, client: str | None) -> JsonObject:
        engine = await self._shown.load.read(_LOAD_AGE_S, _LOAD_PATIENCE_S)
        listing = await self._requests.listing(client)
        life, shown, slots = self._life, self._shown, self._shown.admission.slots
        shown.history.advance(listing.live)
        changes = shown.history.worker_changes()
        return {
            "version": shown.version,
            "pid": os.getpid(),
            "old_relays": list(self._requests.old),
            "ready": self.readiness()[0] == 200,
            "draining": sorted(self._drain.causes),
            "drain_phase": self._drain.phase,
            "worker": _describe_change(life.current)
            | shown.launches.describe()
            | {
                "attached": self._settings.attached,
                "pid": self._supervisor.worker.saved.pid,
                "hung": life.hung,
                "restart_problem": self._supervisor.worker.saved.restart_problem,
                "restarts": dict(life.restarts),
                "failed_starts": life.failed_starts,
                "history": [_describe_change(change) for change in reversed(changes)],
            },
            "standby": shown.standby.describe(),
            "sleep_problem": self._sleep_problem(),
            "recovery": self._supervisor.worker.ability.describe(),
            "quarantine": shown.quarantine.describe(),
            "answer_probe": self._supervisor.worker.answers.describe(),
            "gpus": [asdict(reading) | {"pids": sorted(reading.pids)} for reading in shown.gpus.readings],
            "gpu_problem": shown.gpus.problem,
            "slots": {
                "inflight": slots.inflight,
                "max_inflight": slots.max_inflight,
                "queued": slots.queued,
                "max_queue": slots.max_queue,
                "queued_by_caller": listing.queued,
            },
            "live": listing.live,
            "longest_silence_s": self._longest_silence_s(),
            "engine": engine
            and {"running": engine.running, "waiting": engine.waiting, "advice": shown.load.advice},
            "callers": self._callers(listing),
            "requests": listing.requests,
            **recent_failures(shown.history, changes),
            "history": shown.history.describe(),
            "totals": shown.history.totals(),
            "series": shown.history.series.describe(time()),
            "settings": self._shown_settings,
        }

    def _callers(self, listing: Listing) -> list[JsonObject]:
        """Those with a request open, the busiest first, and then the others that CLIENTS names."""
        callers, slots, live = self._settings.clients, self._shown.admission.slots, dict(listing.callers)
        names = [*live, *(name for name in callers.labels[:-1] if name not in live)][:MAX_LISTED]
        return [
            {
                "client": name,
                "live": live.get(name, 0),
                "inflight": slots.held_by(name or ""),
                "queued": listing.queued.get(name or "", 0),
                "priority": callers.priority_of(name or ""),
                "max_inflight": (terms := callers.terms_of(name or "")).max_inflight,
                "preemptible": bool(terms.preemptible),
            }
            for name in names
        ]

    def _sleep_problem(self) -> str | None:
        is_on = self._settings.idle_sleep_s and not self._settings.attached
        return self._shown.standby.sleep.obstacle(self._supervisor.worker) if is_on else None

    async def is_stopping(self, patience_s: float) -> bool:
        """Waits, since a stop with nothing to drain is over between two of the page's polls."""
        await within(patience_s, self._changes.until(lambda: "shutdown" in self._drain.causes))
        return "shutdown" in self._drain.causes

    async def gather_counts(self) -> None:
        await self._requests.refresh()

    async def cancel(self, selection: Selection) -> int:
        return await self._requests.cancel(selection)

    async def drain(self, *, wait: bool) -> None:
        self._drain.begin("operator")
        if wait:
            await self._changes.until(lambda: self._drain.phase in ("drained", "serving"))
            if self._drain.phase == "serving":
                raise ConflictError("Someone resumed before the drain was done.")

    def resume(self, *, unblock: bool | None) -> JsonObject:
        """Unless it is told, it lifts a block only if there is no drain that could have been meant."""
        self._refuse_during_shutdown()
        if unblock is None:
            unblock = "operator" not in self._drain.causes
        self._drain.lift("operator")
        if unblock:
            self._supervisor.resume()
        elif self._life.state == "blocked":
            message = (
                f"The worker stays blocked. {self._life.current.evidence} Resume again to start it anyway."
            )
            return {"status": "resumed", "worker": "blocked", "message": message}
        return {"status": "resumed"}

    async def restart(self, *, wait: bool) -> bool:
        """Returns whether the new worker starts beside the old one."""
        self._refuse_during_shutdown()
        if self._settings.attached and not self._settings.worker_restart_command:
            raise ConflictError(
                f"The worker is attached. Set {PREFIX}WORKER_RESTART_COMMAND to restart it from here."
            )
        if self._life.state == "blocked":
            raise ConflictError(f"{self._life.current.evidence} POST /resume starts the worker regardless.")
        if not (is_beside := self._supervisor.restart_beside()):
            self._drain.begin("restart")
        # The files may be what the restart is for. The answer comes before the drain cuts anything short.
        await within(_PLUGIN_PATIENCE_S, self._supervisor.worker.ask_plugin_again())
        if wait:
            life, drain, standby = self._life, self._drain, self._shown.standby
            await self._changes.until(
                lambda: not ("restart" in drain.causes or standby.is_restarting) or "shutdown" in drain.causes
            )
            self._refuse_during_shutdown()
            # A worker that has served is tried for ever, which is longer than anyone can wait.
            last_try = max(self._settings.start_attempts, life.failed_starts + 1)
            await self._changes.until(
                lambda: life.serving or life.state in ("blocked", "stopped") or life.failed_starts >= last_try
            )
            if not life.serving:
                raise ConflictError(life.current.evidence)
            if problem := self._supervisor.worker.saved.restart_problem:
                raise ConflictError(problem)
            if fallback := self._shown.launches.fallback:
                raise ConflictError(
                    f"The changed command failed, and the last good one serves. {fallback.evidence}"
                )
        return is_beside

    def advance(self, now: float) -> None:
        drain = self._drain
        drain.advance(now)
        if "restart" in drain.causes and drain.phase == "drained" and "shutdown" not in drain.causes:
            self._supervisor.restart()
            drain.lift("restart")

    def _refuse_during_shutdown(self) -> None:
        if "shutdown" in self._drain.causes:
            raise ConflictError("tailrace is shutting down.")


def _describe_change(change: StateChange) -> JsonObject:
    return asdict(change) | {"evidence": change.private_evidence}
