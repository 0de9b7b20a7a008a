"""What the probes, the status route and the operator's routes ask of the running parts."""

from collections import Counter, deque
from dataclasses import asdict
from time import monotonic, time

from proxy.admin.drain import Drain
from proxy.admin.routes import ConflictError, Document
from proxy.exchange import OPERATOR, Exchange
from proxy.observe.observer import RULES
from proxy.relay.relay import Relay
from proxy.relay.request import Request
from proxy.report.log import request_fields
from proxy.runtime.tasks import Changes
from proxy.settings import PREFIX, Settings
from proxy.worker.gpus import Gpus
from proxy.worker.lifecycle import Change, Lifecycle
from proxy.worker.supervisor import Supervisor

MAX_LISTED = 500
_RECENT = 50


class Control:
    """Answers the admin routes from the lifecycle, the drain and the live requests."""

    def __init__(
        self,
        settings: Settings,
        life: Lifecycle,
        supervisor: Supervisor,
        drain: Drain,
        relay: Relay,
        gpus: Gpus,
        changes: Changes,
    ) -> None:
        self._settings = settings
        self._life = life
        self._supervisor = supervisor
        self._drain = drain
        self._relay = relay
        self._changes = changes
        self._gpus = gpus
        self._outcomes = Counter[str | None]()
        self._first_tokens, self._first_token_s = 0, 0.0
        self._failures: deque[tuple[float, Exchange]] = deque(maxlen=_RECENT)

    def readiness(self) -> tuple[int, Document]:
        worker = self._life.current
        if self._drain.causes:
            cause = f"tailrace is draining ({', '.join(sorted(self._drain.causes))})."
            return 503, {"status": "draining", "worker": worker.state, "cause": cause}
        if self._life.serving:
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
            return f"Draining: {len(self._relay)} open, for at most {self._settings.drain_timeout_s:g} s."
        if worker.state == "ready":
            return f"Ready. Open requests: {len(self._relay)}."
        return f"Worker {worker.state} for {time() - worker.at:.0f} s. {worker.evidence}"

    def worker_liveness(self) -> tuple[int, Document]:
        worker = self._life.current
        if self._life.hung:
            return 503, {"status": "hung", "worker": worker.state, "cause": worker.evidence}
        return 200, {"status": "ok", "worker": worker.state}

    def status(self, client: str | None) -> Document:
        life, now = self._life, monotonic()
        live = [request for request in self._relay if request.exchange.reported]
        callers = Counter(_caller(request.exchange) for request in live)
        listed = (
            live if client is None else [request for request in live if _caller(request.exchange) == client]
        )
        return {
            "ready": self.readiness()[0] == 200,
            "draining": sorted(self._drain.causes),
            "drain_phase": self._drain.phase,
            "worker": _describe_change(life.current)
            | {
                "attached": self._settings.attached,
                "pid": self._supervisor.worker.pid,
                "hung": life.hung,
                "restarts": dict(life.restarts),
                "history": [_describe_change(change) for change in reversed(life.history)],
            },
            "gpus": [asdict(reading) | {"pids": sorted(reading.pids)} for reading in self._gpus.readings],
            "live": len(live),
            "callers": [{"client": name, "live": count} for name, count in callers.most_common(MAX_LISTED)],
            "requests": [_describe(request, now) for request in listed[:MAX_LISTED]],
            "recent_failures": [
                {"at": at, "message": done.message} | request_fields(done)
                for at, done in reversed(self._failures)
            ],
            "explanations": {
                name: {"meaning": RULES[name].meaning, "cause": RULES[name].cause, "fix": RULES[name].fix}
                for _, done in self._failures
                for name in done.findings or ()
            },
            "totals": {
                "at": now,
                "outcomes": dict(self._outcomes),
                "first_tokens": self._first_tokens,
                "first_token_s": self._first_token_s,
            },
        }

    def note_finished(self, exchange: Exchange) -> None:
        self._outcomes[exchange.outcome] += 1
        if exchange.ttft_s is not None:
            self._first_tokens += 1
            self._first_token_s += exchange.ttft_s
        if exchange.findings or (exchange.outcome != "completed" and exchange.reason != "client_closed"):
            self._failures.append((time(), exchange))
        if self._drain.phase == "closed":
            self._drain.advance(monotonic())

    def cancel(self, request_id: str) -> int:
        """Clients choose their ids, so several requests may share one."""
        live = [request for request in self._relay if request.exchange.request_id == request_id]
        for request in live:
            request.end(OPERATOR)
        return len(live)

    async def drain(self, *, wait: bool) -> None:
        self._drain.begin("operator")
        if wait:
            await self._changes.until(lambda: self._drain.phase in ("drained", "serving"))
            if self._drain.phase == "serving":
                raise ConflictError("Someone resumed before the drain was done.")

    def resume(self) -> None:
        self._refuse_during_shutdown()
        self._drain.lift("operator")
        self._supervisor.resume()

    async def restart(self, *, wait: bool) -> None:
        self._refuse_during_shutdown()
        if self._settings.attached and not self._settings.worker_restart_command:
            raise ConflictError(
                f"The worker is attached. Set {PREFIX}WORKER_RESTART_COMMAND to restart it from here."
            )
        if self._life.state == "blocked":
            raise ConflictError(f"{self._life.current.evidence} POST /resume starts the worker regardless.")
        self._drain.begin("restart")
        if wait:
            life = self._life
            await self._changes.until(
                lambda: "restart" not in self._drain.causes or "shutdown" in self._drain.causes
            )
            self._refuse_during_shutdown()
            await self._changes.until(lambda: life.serving or life.state in ("blocked", "stopped"))
            if not life.serving:
                raise ConflictError(life.current.evidence)
            if problem := self._supervisor.worker.restart_problem:
                raise ConflictError(problem)

    def advance(self, now: float) -> None:
        drain = self._drain
        drain.advance(now)
        if "restart" in drain.causes and drain.phase == "drained" and "shutdown" not in drain.causes:
            self._supervisor.restart()
            drain.lift("restart")

    def _refuse_during_shutdown(self) -> None:
        if "shutdown" in self._drain.causes:
            raise ConflictError("tailrace is shutting down.")


def _caller(exchange: Exchange) -> str | None:
    return exchange.client or exchange.peer


def _describe_change(change: Change) -> Document:
    return asdict(change) | {"evidence": change.private_evidence}


def _describe(request: Request, now: float) -> Document:
    exchange = request.exchange
    return {
        "request_id": exchange.request_id,
        "client": _caller(exchange),
        "protocol": exchange.protocol,
        "path": exchange.path,
        "model": exchange.model,
        "age_s": round(now - exchange.started_at, 3),
        "waiting_for": request.waiting_for,
        "bytes_out": request.response.bytes_out if request.response else 0,
    }
