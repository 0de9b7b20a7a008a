"""One live request: its phase, and the first cause that ended it."""

import asyncio
from typing import TYPE_CHECKING

import structlog

from proxy.exchange import CLIENT_CLOSED, OWN_FAULT, Ending, Exchange
from proxy.gate.bodies import Body
from proxy.relay.phases import ADMITTED, AT_WORKER, MOVES, WAITING_FOR, IllegalMoveError, Phase
from proxy.relay.sink import Sink
from proxy.relay.worker_request import WorkerRequest

if TYPE_CHECKING:
    from proxy.relay.recovery.protection import Protection
    from proxy.relay.response import Response
    from proxy.relay.tunnel import Tunnel

log = structlog.get_logger()


class Request:
    """It lives from its head to its log line, and belongs to the task that runs `Relay.serve`."""

    __slots__ = (
        "_cancelled_task",
        "_task",
        "body",
        "ending",
        "exchange",
        "for_worker",
        "holds_slot",
        "phase",
        "protection",
        "response",
        "sink",
        "tunnel",
    )

    def __init__(self, exchange: Exchange, sink: Sink, body: Body) -> None:
        self.exchange = exchange
        self.sink = sink
        self.body = body
        self.phase: Phase = "receiving"
        self.ending: Ending | None = None
        self.for_worker: WorkerRequest | None = None
        self.response: Response | None = None
        self.protection: Protection | None = None
        self.tunnel: Tunnel | None = None
        self.holds_slot = False
        self._task = asyncio.current_task()
        self._cancelled_task = False

    @property
    def admitted(self) -> bool:
        return self.phase in ADMITTED and self.exchange.reported

    @property
    def is_away(self) -> bool:
        """Whether it has left our worker: it waits for a second attempt, or has one at RECOVER_URL."""
        if self.phase == "recovering":
            return self.protection is not None and self.protection.has_left_worker
        return self.response is not None and self.response.is_away

    @property
    def waiting_for(self) -> str:
        if self.response and self.phase not in WAITING_FOR:
            return self.response.waiting_for
        return WAITING_FOR[self.phase]

    def move(self, phase: Phase) -> None:
        """An ended request stays where it was until it finishes, since its outcome depends on that."""
        if phase not in MOVES[self.phase]:
            raise IllegalMoveError(f"{self.phase} to {phase}")
        if self.ending is None or phase == "finished":
            self.phase = phase

    def end(self, ending: Ending) -> None:
        """The first cause counts. The worker's connection closes at once, and the task then finishes."""
        if self.ending or self.phase == "finished":
            return
        self.ending = ending
        if self._task and self._task is not asyncio.current_task():
            self._cancelled_task = self._task.cancel()
        if self.response:
            self.response.stop()

    def lose_worker(self, ending: Ending) -> None:
        """As `end`, unless a second attempt may yet save the request."""
        is_open = not self.ending and self.phase in (*AT_WORKER, "recovering")
        if not (is_open and self.protection and self.protection.take_loss(ending)):
            self.end(ending)

    def absorb_cancellation(self) -> bool:
        """Returns whether `end` alone cancelled the task. Any other cancellation is for its caller too."""
        return self._cancelled_task and self._task is not None and not self._task.uncancel()

    def begin_response(self, response: "Response") -> "Response":
        """In place of one that the client has had nothing of, if there is one."""
        if self.response:
            self._drop_response()
        self.response = response
        return response

    def finish(self) -> None:
        self.move("finished")
        self._drop_response()
        self.tunnel = self._task = None

    def _drop_response(self) -> None:
        """These point back, and a cycle would wait for the garbage collector."""
        if self.protection:
            self.protection.close()
        if self.response:
            self.response.filters.clear()
        self.response = self.protection = None

    def end_by_fault(self, error: Exception) -> None:
        """A bug of ours costs this request alone."""
        if self.sink.gone:
            # A client's transport refuses writes a moment before it says that it has closed.
            self.end(CLIENT_CLOSED)
            return
        log.error("internal_error", request_id=self.exchange.request_id, exc_info=error)
        self.end(OWN_FAULT)

    def sweep(self, now: float) -> None:
        try:
            if self.response and not self.ending:
                self.response.sweep(now)
            if self.protection:
                self.protection.sweep()
        except Exception as error:  # noqa: BLE001  # it is logged
            self.end_by_fault(error)

    def set_client_reading(self, reading: bool) -> None:
        try:
            if self.response and not self.ending:
                self.response.set_client_reading(reading)
        except Exception as error:  # noqa: BLE001  # it is logged
            self.end_by_fault(error)
