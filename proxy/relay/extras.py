"""The steps that only some requests take, and the order of their filters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from proxy.exchange import Exchange
from proxy.gate.admission import Admission
from proxy.relay.counting.asking import Asking, Change
from proxy.relay.counting.filter import Counting
from proxy.relay.headers import Headers
from proxy.relay.prefill import Handoff
from proxy.relay.priority import set_priority
from proxy.relay.recovery.peer import Peers
from proxy.relay.recovery.protection import Protection, RecoveryOptions
from proxy.relay.request import Request
from proxy.relay.response import Response
from proxy.relay.rewriting import Filter
from proxy.relay.worker_request import WorkerRequest

BeginSpan = Callable[[Exchange, Mapping[str, str]], Headers]


class Recorder(Protocol):
    """It may put a sink of its own in front of the request's."""

    def begin(self, request: Request, for_worker: WorkerRequest) -> None:
        """The request is whole, and as the client sent it."""

    def conclude(self, request: Request) -> None:
        """The outcome is decided, and not yet reported."""


@dataclass(frozen=True, slots=True)
class Extras:
    """Those that a setting turns on are None while it is off."""

    peers: Peers
    recovery: RecoveryOptions | None = None
    handoff: Handoff | None = None
    begin_span: BeginSpan | None = None
    asking: Asking | None = None
    tells_priority: bool = False
    recorder: Recorder | None = None

    def edit(self, request: Request, for_worker: WorkerRequest, admission: Admission) -> Change | None:
        """Sets the request's priority, and asks for its usage. Returns what the second of those changed."""
        exchange, body = request.exchange, request.body
        if self.tells_priority and for_worker.generates:
            set_priority(
                request,
                for_worker,
                admission.priority_of(exchange.caller),
                self.peers.workers.serving.listing,
            )
        if self.asking is None:
            return None
        return self.asking.change(for_worker.read(exchange, body.data), body, monotonic())

    def add_filters(
        self,
        request: Request,
        for_worker: WorkerRequest,
        response: Response,
        for_peer: Filter | None,
        change: Change | None,
        refused: Change | None = None,
    ) -> None:
        """Recovery comes first, so that the others see two attempts as one answer."""
        is_own = request.exchange.reported and not for_peer and not for_worker.websocket
        # After a hand-off, the body names blocks that a second attempt could not pull.
        if self.recovery and is_own and request.exchange.prefill != "handed_off":
            request.protection = Protection(request, for_worker, response, self.recovery)
        if change and self.asking:
            for_worker.replace_headers((), b"accept-encoding")  # we must read this answer
            response.filters.append(Counting(response, self.asking, for_worker.asked, change, refused))
        if for_peer:
            response.filters.append(for_peer)
