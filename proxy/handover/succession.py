"""A relay's two roles. It leads until a reload, and is an old relay from then on.

The leader accepts connections and makes every decision about the worker. An old relay finishes what it has,
follows the leader's state, and reports to it.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Literal

import msgspec
import structlog

from proxy.gate.admission import Admission
from proxy.gate.bodies import BodyBudget
from proxy.handover.all_requests import AllRequests
from proxy.handover.limits import SharedLimits
from proxy.handover.reports import Parting, Report
from proxy.handover.state import State
from proxy.relay.listing import Selection, cancel_requests, find_requests, list_requests
from proxy.report.history import History
from proxy.report.metrics import Metrics
from proxy.runtime.channel import Channel, Message
from proxy.runtime.tasks import Changes
from proxy.worker.lifecycle import Failure
from proxy.worker.supervisor import Supervisor

log = structlog.get_logger()

Role = Literal["candidate", "leader", "retiring", "old"]


@dataclass(frozen=True)
class SharedParts:
    """What of this relay the others need to know, or can change."""

    state: State
    requests: AllRequests
    limits: SharedLimits
    admission: Admission
    budget: BodyBudget
    supervisor: Supervisor
    metrics: Metrics
    history: History
    changes: Changes


class Succession:
    """Answers the keeper's messages about who leads."""

    def __init__(self, keeper: Channel, parts: SharedParts, on_signals: Callable[[int], None]) -> None:
        self._keeper = keeper
        self._parts = parts
        self._on_signals = on_signals
        self.role: Role = "candidate"
        self.accepting: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()
        """The new leader sets it, with its remarks for whoever asked for the reload."""
        self.counts = Counter[str]()
        """The keeper's, of reloads by their result and of relays that it replaced."""
        keeper.handlers |= {
            "lead": self._lead,
            "retire": self._retire,
            "stop": lambda message: on_signals(message["signals"]),
            "counts": self._take_counts,
            "note": lambda message: getattr(log, message["level"])(message["event"], **message["fields"]),
            "from_old": lambda message: self._take(
                message["relay"], msgspec.convert(message["report"], Report, str_keys=True)
            ),
            "old_gone": self._forget_old,
            "mirror": self._mirror,
            "from_leader": lambda message: self._answer(message["question"]),
        }

    async def until(self, role: Role) -> None:
        await self._parts.changes.until(lambda: self.role == role)

    def become_old(self) -> None:
        """Once this relay has stopped accepting and supervising."""
        self._become("old")

    def report(self, now: float = 0) -> None:
        if self.role == "old" and not self._keeper.is_backed_up:
            self.report_regardless()

    def report_regardless(self) -> None:
        self._keeper.send("tell_leader", report=msgspec.to_builtins(self._make_report()))

    def _become(self, role: Role) -> None:
        self.role = role
        self._parts.history.set_leading(role == "leader")
        self._parts.changes.announce()

    def _lead(self, message: Message) -> Awaitable[list[str]]:
        parts = self._parts
        parts.requests.old = dict.fromkeys(message["old"])
        parts.limits.set_shared(bool(message["old"]))
        if message["state"]:
            parts.state.restore(message["state"])
        if handed := message["parting"]:
            parting = msgspec.convert(handed["parting"], Parting, str_keys=True)
            self._take(handed["relay"], parting.report)
            parts.supervisor.suspicion = parting.suspicion
        else:
            parts.requests.note_use(monotonic())
        self._take_counts(message)
        parts.state.begin_saving()
        self._become("leader")
        self._on_signals(message["signals"])
        return asyncio.shield(self.accepting)

    async def _retire(self, _: Message) -> Message:
        parts = self._parts
        self._become("retiring")
        await self.until("old")
        parts.requests.old = {}
        parts.limits.follows_leader = True
        parts.limits.set_shared(True)
        state = parts.state.end_saving()
        parting = Parting(self._make_report(), parts.supervisor.suspicion)
        return {"state": state, "parting": msgspec.to_builtins(parting)}

    def _take_counts(self, message: Message) -> None:
        self.counts = Counter(message["counts"])

    def _take(self, pid: int, report: Report) -> None:
        self._parts.metrics.add(report.counts)
        self._parts.history.add(report.recent)
        self._parts.requests.note(pid, report)

    def _forget_old(self, message: Message) -> None:
        old = self._parts.requests.old
        old.pop(message["relay"], None)
        self._parts.limits.set_shared(bool(old))

    def _mirror(self, message: Message) -> None:
        with self._parts.admission.changed_at_once():
            self._parts.state.restore(message["state"])
        self.report()

    def _answer(self, question: Message) -> object:
        own = self._parts.requests.own
        match question["ask"]:
            case "trust":
                own.on_healthy(question["asked_at"])
            case "end_all":
                return own.end_all(question["worker"], msgspec.convert(question["failure"], Failure))
            case "cancel":
                return cancel_requests(own, msgspec.convert(question, Selection))
            case "find":
                self.report()
                return msgspec.to_builtins(find_requests(own, question["wanted"]))
            case "list":
                self.report()
                return msgspec.to_builtins(list_requests(own, question["client"]))
            case "report":
                self.report()
        return None

    def _make_report(self) -> Report:
        parts = self._parts
        own, workers = parts.requests.own, parts.requests.workers
        inflight_by_label, queued_by_label = parts.admission.by_label()
        return Report(
            revision=parts.state.revision,
            open_requests=len(own),
            inflight=parts.admission.inflight,
            queued=parts.admission.queued,
            any_admitted=own.any_admitted(),
            awaiting_first_token=own.awaiting_first_token(),
            body_bytes=parts.budget.held_bytes,
            silences={worker.id: own.silences(worker.id) for worker in workers},
            evidence={worker.id: worker.evidence.take_report() for worker in workers},
            used_at=own.used_at(),
            counts=parts.metrics.take(),
            recent=parts.history.take(),
            inflight_by_label=inflight_by_label,
            queued_by_label=queued_by_label,
        )
