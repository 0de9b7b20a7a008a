"""The one way that every request takes: receive, queue, relay, finish."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from time import monotonic

import structlog

from proxy.exchange import (
    CLIENT_CLOSED,
    NOT_ACCEPTED,
    OWN_FAULT,
    RESTART_CUT,
    WORKER_HUNG,
    WORKER_LOST,
    WORKER_SILENT,
    EndedError,
    Ending,
    Exchange,
)
from proxy.gate.admission import Admission
from proxy.gate.bodies import Body, BodyBudget
from proxy.gate.routes import ENGINE_ROUTES
from proxy.relay.attempt import Connect
from proxy.relay.counting.asking import NO_CHANGE
from proxy.relay.counting.uncounted import lacks_count
from proxy.relay.extras import Extras
from proxy.relay.outcome import decide
from proxy.relay.phases import AT_WORKER, UNSEEN
from proxy.relay.request import Request
from proxy.relay.response import Response
from proxy.relay.response_options import ResponseOptions
from proxy.relay.sink import Sink
from proxy.relay.worker_request import WorkerRequest
from proxy.runtime.address import TcpAddress
from proxy.runtime.tasks import Changes, within
from proxy.worker.evidence import RequestKind
from proxy.worker.lifecycle import Failure
from proxy.worker.table import Workers

log = structlog.get_logger()

Receive = Callable[[Request], Awaitable[WorkerRequest]]
"""A front end's part: it screens the request and fills `request.body`."""

_FINAL_BYTES_WAIT_S = 0.25
_ENDING_BY_FAILURE = {"hung": WORKER_HUNG, "operator": RESTART_CUT}


class Relay:
    """Serves requests for the front ends, and knows all that are live."""

    def __init__(
        self,
        connect: Connect,
        workers: Workers,
        options: ResponseOptions,
        admission: Admission,
        budget: BodyBudget,
        report: Callable[[Exchange], None],
        extras: Extras,
    ) -> None:
        self._connect = connect
        self._workers = workers
        self._options = options
        self._admission = admission
        self._budget = budget
        self._report = report
        self._extras, self.peers = extras, extras.peers
        self._handoff, self._begin_span = extras.handoff, extras.begin_span
        self._recorder = extras.recorder
        self._live: dict[Request, None] = {}
        self._finishes = Changes()
        self.activity = options.activity
        self._used_at = float("-inf")

    async def serve(
        self, exchange: Exchange, sink: Sink, receive: Receive, incoming: Mapping[str, str]
    ) -> None:
        request = Request(exchange, sink, Body(self._budget))
        self._live[request] = None
        self.activity.started += exchange.reported
        try:
            traced = self._begin_span(exchange, incoming) if self._begin_span and exchange.reported else None
            for_worker = request.for_worker = await receive(request)
            if self._recorder and exchange.reported:
                self._recorder.begin(request, for_worker)
            if traced:
                for_worker.replace_headers(traced, b"traceparent", b"tracestate")
            exchange.received_at = monotonic()
            request.move("queued")
            prefiller = await self._handoff.screen(request, for_worker) if self._handoff else None
            if self._extras.recovery and for_worker.read(exchange, request.body.data).stream:
                await self._extras.recovery.learn_weights(for_worker, exchange.model)
            # The slot comes first, so that no KV blocks are held for a request that then queues.
            await self._admit(request, for_worker)
            await self._answer(request, for_worker, prefiller)
        except EndedError as ended:
            request.end(ended.ending)
        except asyncio.CancelledError:
            request.end(CLIENT_CLOSED)
            if not request.absorb_cancellation():
                raise
        except Exception as error:  # noqa: BLE001  # it is logged
            request.end_by_fault(error)
        finally:
            self._finish(request)

    async def _answer(
        self, request: Request, for_worker: WorkerRequest, prefiller: TcpAddress | None
    ) -> None:
        extras, options = self._extras, self._options
        for_peer = None if for_worker.recovery_mark is None else await self.peers.prepare(request, for_worker)
        if for_peer:
            self._admission.check_trusted()  # the worker may have been given up during the proof
        change = extras.edit(request, for_worker, self._admission)
        response = request.begin_response(Response(request, for_worker, options))
        extras.add_filters(request, for_worker, response, for_peer, change)
        if self._handoff and prefiller:
            request.move("prefill")
            if refusal := await self._handoff.run(prefiller, request, for_worker):
                await response.pass_on(refusal)
                return
            if not self._admission.worker_is_ready:
                await self._wait_again(request, self._admission.not_ready)
        if not await self._fetch(request, response) and change:
            change.undo(request.body)
            response = request.begin_response(Response(request, for_worker, options))
            extras.add_filters(request, for_worker, response, for_peer, NO_CHANGE, refused=change)
            await self._fetch(request, response)

    async def _admit(self, request: Request, for_worker: WorkerRequest) -> None:
        exchange, began_at = request.exchange, monotonic()
        if not exchange.reported:
            self._admission.check_worker()
            return
        if for_worker.recovery_mark is not None:
            self._admission.check_trusted()  # its sender has other places to try
        try:
            holds_slot = self._admission.enter_at_once(exchange.caller, needs_slot=for_worker.needs_slot)
            if holds_slot is None:
                for_worker.read(exchange, request.body.data)  # so that the status page has its model
                await self._admission.enter_queue(exchange.caller)
            request.holds_slot, exchange.was_admitted = holds_slot is not False, True
        finally:
            exchange.queue_s = monotonic() - began_at

    async def _fetch(self, request: Request, response: Response) -> bool:
        while True:
            worker = self._workers.serving
            if request.protection:
                request.protection.note_worker(worker)
            try:
                return await response.fetch(self._connect, worker)
            except EndedError as ended:
                if ended.ending is not NOT_ACCEPTED:
                    raise
            await self._wait_again(request, NOT_ACCEPTED)

    async def _wait_again(self, request: Request, otherwise: Ending) -> None:
        """For a request that was let in, and that the worker then never saw."""
        if not self._may_wait_again(request):
            raise EndedError(otherwise)
        exchange, began_at = request.exchange, monotonic()
        request.move("queued")
        self._workers.serving.evidence.trouble.set()
        had_slot, request.holds_slot = request.holds_slot, False
        try:
            await self._admission.reenter(
                exchange.caller, exchange.received_at or began_at, had_slot=had_slot
            )
            request.holds_slot = True
        finally:
            exchange.queue_s = (exchange.queue_s or 0) + monotonic() - began_at

    def _may_wait_again(self, request: Request) -> bool:
        exchange, for_worker = request.exchange, request.for_worker
        is_own = exchange.reported and for_worker is not None and for_worker.recovery_mark is None
        # The prefill worker would not keep a hand-off's blocks for as long as a model loads.
        return self._admission.holds and is_own and exchange.prefill != "handed_off"

    def _finish(self, request: Request) -> None:
        exchange = request.exchange
        blames_worker = False
        try:
            self._conclude(request)
            blames_worker = self._note_evidence(request)
        except Exception:
            log.exception("internal_error", request_id=exchange.request_id)
            exchange.outcome, exchange.reason, _ = decide(request.phase, OWN_FAULT, None)
            request.sink.fail(OWN_FAULT, between_events=False)
        finally:
            request.finish()
            del self._live[request]
            if request.holds_slot:
                self._admission.release(exchange.caller, doubting=blames_worker)
            exchange.bytes_in += request.body.received_bytes
            request.body.release()
            now = monotonic()
            exchange.duration_s = now - exchange.started_at
            self._finishes.announce()
            if exchange.reported:
                if exchange.queue_s is not None:
                    self._used_at = now
                if self._recorder:
                    try:
                        self._recorder.conclude(request)
                    except Exception:  # the request must still have its line
                        log.exception("internal_error", request_id=exchange.request_id)
                self._report(exchange)

    def _conclude(self, request: Request) -> None:
        """Decides the outcome, and tells the client if it lacks a whole answer."""
        exchange, response = request.exchange, request.response
        if request.for_worker:
            request.for_worker.read(exchange, request.body.data)
        verdict = response.verdict() if response else None
        exchange.outcome, exchange.reason, error = decide(request.phase, request.ending, verdict)
        if error and not (response and response.end_if_whole()):
            exchange.message = error.message
            request.sink.fail(error, between_events=bool(response and response.between_events))
        exchange.is_uncounted = request.phase not in UNSEEN and lacks_count(exchange)
        if request.protection:
            request.protection.conclude(exchange)

    def _note_evidence(self, request: Request) -> bool:
        """Returns whether the request's end casts doubt on the worker."""
        exchange, ending, response = request.exchange, request.ending, request.response
        if (
            not (response and response.worker)
            or request.phase in ("queued", "prefill")
            or exchange.prefill == "refused"
        ):
            return False
        if request.is_away or (exchange.recovery and not exchange.recovery_via):
            return False  # its worker was lost, and the next one has had no part in it
        evidence = response.worker.evidence
        if exchange.outcome == "completed":
            # Routes such as /tokenize are answered without the engine, and so is anything but a POST.
            from_engine = exchange.finish_reasons or (exchange.route in ENGINE_ROUTES and exchange.bytes_out)
            if from_engine and exchange.method == "POST" and exchange.status == 200:
                now = evidence.output_at = monotonic()
                self._admission.trust(now - _FINAL_BYTES_WAIT_S)
        elif ending is WORKER_SILENT or (ending and ending.side != "worker" and response.waits_on_worker):
            evidence.note_abandoned(response.heard_at, monotonic())
        elif exchange.reason not in ("worker_4xx", OWN_FAULT.reason):
            evidence.trouble.set()
            return exchange.reason != "worker_overloaded" and (ending is None or ending.side == "worker")
        return False

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._live))

    def __len__(self) -> int:
        return len(self._live)

    def awaiting_first_token(self) -> int:
        return sum(request.response.awaiting_first_token for request in self._live if request.response)

    def any_admitted(self) -> bool:
        """A restart does not wait for those that have left the worker. They may be waiting for it."""
        is_restarting = self._admission.is_restarting
        return any(request.admitted and not (is_restarting and request.is_away) for request in self._live)

    def _at(self, worker_id: int) -> Iterator[tuple[Request, Response]]:
        for request in self:
            if (response := request.response) and response.worker and response.worker.id == worker_id:
                yield request, response

    def is_waiting(self, worker_id: int) -> bool:
        return any(response.waits_on_worker for _, response in self._at(worker_id))

    def silences(self, worker_id: int) -> dict[RequestKind, float]:
        """For each kind of waiting request, since when the most silent one has had nothing."""
        since: dict[RequestKind, float] = {}
        for _, response in self._at(worker_id):
            if response.waits_on_worker:
                kind: RequestKind = "stream" if response.is_stream else "plain"
                since[kind] = min(response.heard_at, since.get(kind, float("inf")))
        return since

    def used_at(self) -> float:
        is_in_use = any(request.exchange.reported for request in self._live)
        return monotonic() if is_in_use else self._used_at

    def end_admitted(self, ending: Ending) -> None:
        for request in self:
            if request.admitted:
                request.end(ending)

    def turn_peers_away(self) -> None:
        """For when the worker is out of service. The senders of these have other places to try."""
        for request in self:
            if (
                request.phase == "queued"
                and request.for_worker
                and request.for_worker.recovery_mark is not None
            ):
                request.end(self._admission.not_ready)

    def clear_for_restart(self) -> None:
        for request in self:
            if request.admitted and not request.is_away:
                request.lose_worker(RESTART_CUT)

    def on_healthy(self, asked_at: float) -> None:
        self._admission.trust(asked_at)

    async def end_all(self, worker_id: int, failure: Failure) -> None:
        if failure.reason == "exit":
            # What it wrote as it died, such as vLLM's error events, may still be in the sockets.
            await within(_FINAL_BYTES_WAIT_S, self._finishes.until(lambda: not self.is_waiting(worker_id)))
        for request, response in self._at(worker_id):
            if request.phase == "connecting" and self._may_wait_again(request):
                response.stop_connecting()
            elif request.phase == "connecting":
                request.end(WORKER_LOST)
            elif request.phase in (*AT_WORKER, "recovering") and not request.is_away:
                request.lose_worker(_ENDING_BY_FAILURE.get(failure.reason, WORKER_LOST))
