"""Takes tailrace out of service without cutting what is open: for a signal, an operator or a restart."""

from collections.abc import Callable
from time import monotonic
from typing import Literal

import msgspec
import structlog

from proxy.exchange import DRAIN_CUT, DRAINING, SHUTDOWN
from proxy.gate.admission import Admission
from proxy.handover.all_requests import AllRequests
from proxy.runtime.tasks import Changes
from proxy.settings import Settings

log = structlog.get_logger()

Cause = Literal["shutdown", "operator", "restart"]
DrainPhase = Literal["serving", "announced", "closed", "drained"]
# A stream that ends this soon is better off without a pause for a whole start.
_SHORT_ANSWER_S = 3


class SavedDrain(msgspec.Struct):
    causes: set[Cause]
    phase: DrainPhase
    due_at: float
    is_cutting: bool


class Drain:
    """It has no task of its own: `advance` is called on every tick, and when a request finishes."""

    def __init__(
        self,
        settings: Settings,
        admission: Admission,
        requests: AllRequests,
        changes: Changes,
        restart_can_continue: Callable[[], bool],
    ) -> None:
        self._restart_can_continue = restart_can_continue
        self._settings = settings
        self._admission = admission
        self._requests = requests
        self._changes = changes
        self._due_at = 0.0
        self._hurried = self._is_cutting = False
        self.shutdown_delay_s = settings.drain_delay_s
        self.causes: set[Cause] = set()
        self.phase: DrainPhase = "serving"

    def save(self) -> SavedDrain:
        return SavedDrain(self.causes, self.phase, self._due_at, self._is_cutting)

    def restore(self, saved: SavedDrain) -> None:
        self.causes, self.phase, self._due_at = saved.causes, saved.phase, saved.due_at
        self._is_cutting = saved.is_cutting
        self._set_gate()
        if self._is_cutting:
            self._cut()

    def begin(self, cause: Cause) -> None:
        if cause not in self.causes:
            self.causes.add(cause)
            log.info("draining", cause=cause, open_requests=len(self._requests))
        if self.phase == "serving":
            delay_s = self.shutdown_delay_s if cause == "shutdown" else self._settings.drain_delay_s
            self.phase, self._due_at = "announced", monotonic() + delay_s
        self._set_gate()
        self.advance(monotonic())

    def lift(self, cause: Cause) -> None:
        if cause not in self.causes:
            return
        self.causes.remove(cause)
        if not self.causes:
            self.phase, self._is_cutting = "serving", False
            log.info("resumed", cause=cause)
        self._set_gate()

    def hurry(self) -> None:
        self._hurried = True
        self.advance(monotonic())

    def advance(self, now: float) -> None:
        if self.phase == "announced" and (now >= self._due_at or self._hurried):
            self.phase, self._due_at = "closed", now + self._settings.drain_timeout_s
            self._set_gate()
        if self.phase != "closed":
            return
        if now >= self._due_at or self._hurried:
            if not self._is_cutting:
                self._is_cutting = True
                self._changes.announce()
            self._cut()
        if not self._requests.any_admitted() or self._leaves_rest_to_recovery(now):
            self.phase = "drained"
            log.info("drained")
            self._changes.announce()

    def _leaves_rest_to_recovery(self, now: float) -> bool:
        waited_s = now - self._due_at + self._settings.drain_timeout_s
        is_due = self.causes == {"restart"} and waited_s >= _SHORT_ANSWER_S
        return is_due and self._restart_can_continue() and self._requests.can_all_continue()

    def _cut(self) -> None:
        if self.causes == {"restart"}:
            self._requests.own.clear_for_restart()
        else:
            self._requests.own.end_admitted(SHUTDOWN if "shutdown" in self.causes else DRAIN_CUT)
        if "shutdown" in self.causes:
            # An old relay that cannot read the saved drain would hold the exit up.
            self._requests.tell_old("shut_down")

    def _set_gate(self) -> None:
        self._changes.announce()
        closed = self.phase in ("closed", "drained")
        self._admission.close_for(("restart" if self.causes == {"restart"} else "drain") if closed else None)
        if self._admission.draining:
            for request in self._requests.own:
                if request.exchange.reported and not request.admitted:
                    request.end(DRAINING)
