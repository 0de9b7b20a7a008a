"""The one way that every request takes: gate, upstream, pump, finish."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import cast

import structlog

from proxy.exchange import (
    BROKEN_ANSWER,
    CLIENT_CLOSED,
    DRAINING,
    NO_ANSWER,
    NOT_ACCEPTED,
    SHUTDOWN,
    WORKER_HUNG,
    EndedError,
    Ending,
    Exchange,
)
from proxy.gate.admission import NOT_READY, Admission
from proxy.gate.bodies import Body, BodyBudget
from proxy.gate.routes import ENGINE_ROUTES
from proxy.observe.observer import Verdict
from proxy.relay import headers
from proxy.relay.prefill import Handoff
from proxy.relay.pump import Pump, Rules
from proxy.relay.request import WorkerRequest
from proxy.relay.sink import Sink
from proxy.runtime.address import Address
from proxy.runtime.loop_lag import LoopLag
from proxy.runtime.tasks import until, within
from proxy.worker.lifecycle import Failure

log = structlog.get_logger()

CONNECT_TIMEOUT_S = 10
_LAST_WORDS_S = 0.25
_ENDING_BY_FAILURE = {"hung": WORKER_HUNG, "operator": SHUTDOWN}
_OWN_FAULT = Ending(
    "failed", "upstream_closed", 502, "tailrace failed while relaying. Its log has an internal_error line."
)


class Flight:
    """One request, from its head to its finish. It belongs to the task that made it."""

    __slots__ = (
        "_task",
        "abandoned",
        "body",
        "ending",
        "exchange",
        "holds_slot",
        "interrupted",
        "lag_before_s",
        "pump",
        "request",
        "sink",
    )

    def __init__(self, exchange: Exchange, sink: Sink, body: Body) -> None:
        self.exchange = exchange
        self.sink = sink
        self.body = body
        self.request: WorkerRequest | None = None
        self.pump: Pump | None = None
        self.ending: Ending | None = None
        self.lag_before_s = 0.0
        self.holds_slot = False
        self.interrupted = False
        self.abandoned = False
        self._task = cast("asyncio.Task[object]", asyncio.current_task())

    @property
    def admitted(self) -> bool:
        return self.holds_slot or (self.pump is not None and self.exchange.reported)

    @property
    def waiting_for(self) -> str:
        if (pump := self.pump) is None:
            if self.exchange.prefill:
                return "prefill"
            return "upload" if self.exchange.received_at is None else "queue"
        if pump.paused_at is not None:
            return "client"
        return "first_token" if pump.awaiting_first_token else "worker"

    def end(self, ending: Ending) -> None:
        """Ends the request from outside its task. The worker's connection closes at once."""
        if self.interrupted or self.exchange.outcome:
            return
        self.interrupted = True
        pump = self.pump
        self.abandoned = pump is not None and pump.waits_on_worker
        unseen = pump is None or pump.sent_at is None
        self.ending = DRAINING if ending is SHUTDOWN and unseen else ending
        if pump:
            pump.close()
        self._task.cancel()

    def sweep(self, now: float) -> None:
        if (pump := self.pump) is None:
            return
        if pump.sent_at is not None:
            pump.sweep(now)
        elif now - pump.made_at > CONNECT_TIMEOUT_S:
            self.end(NOT_ACCEPTED)

    def set_client_reading(self, reading: bool) -> None:
        if self.pump:
            self.pump.set_client_reading(reading)


class Flights:
    def __init__(
        self,
        worker: Address,
        rules: Rules,
        admission: Admission,
        budget: BodyBudget,
        lag: LoopLag,
        report: Callable[[Exchange], None],
        handoff: Handoff | None,
        begin_span: Callable[[Exchange, Mapping[str, str]], headers.Headers] | None,
    ) -> None:
        self._begin_span = begin_span
        self._handoff = handoff
        self._rules = rules
        self.evidence = rules.evidence
        self._lag = lag
        self._worker = worker
        self._admission = admission
        self._budget = budget
        self._report = report
        self._live: dict[Flight, None] = {}

    def __iter__(self) -> Iterator[Flight]:
        return iter(list(self._live))

    def __len__(self) -> int:
        return len(self._live)

    def awaiting_first_token(self) -> int:
        return sum(flight.pump.awaiting_first_token for flight in self._live if flight.pump)

    def any_admitted(self) -> bool:
        return any(flight.admitted for flight in self._live)

    def is_waiting(self) -> bool:
        return any(flight.pump.waits_on_worker for flight in self._live if flight.pump)

    async def end_all(self, failure: Failure) -> None:
        if failure.reason == "exit":
            # Its last words, such as vLLM's error events, may still be in the sockets.
            await within(_LAST_WORDS_S, until(lambda: not self.is_waiting()))
        for flight in self:
            pump = flight.pump
            if pump is None:
                continue
            if pump.sent_at is None:
                flight.end(NOT_READY)
            elif not pump.at_worker:
                continue
            elif failure.reason in _ENDING_BY_FAILURE:
                flight.end(_ENDING_BY_FAILURE[failure.reason])
            else:
                flight.end(BROKEN_ANSWER if pump.observer else NO_ANSWER)

    async def fly(
        self,
        exchange: Exchange,
        sink: Sink,
        receive: Callable[[Flight], Awaitable[WorkerRequest]],
        incoming: Mapping[str, str],
    ) -> None:
        """`receive` is the front end's part: it screens the request and fills `flight.body`."""
        flight = Flight(exchange, sink, Body(self._budget))
        self._live[flight] = None
        try:
            traced = self._begin_span(exchange, incoming) if self._begin_span and exchange.reported else None
            request = flight.request = await receive(flight)
            if traced:
                request.headers = [*headers.without(request.headers, b"traceparent", b"tracestate"), *traced]
            exchange.received_at = time.monotonic()
            handoff = self._handoff
            prefiller = await handoff.screen(exchange, request, flight.body) if handoff else None
            # The slot comes first, so that no blocks are held for a request that then queues.
            await self._admit(flight, request)
            if handoff and prefiller:
                if not await handoff.run(prefiller, exchange, request, flight.body, sink):
                    return
                self._admission.check_worker()
            flight.lag_before_s = self._lag.lost_s
            flight.pump = Pump(self._rules, exchange, request, flight.body, sink)
            await flight.pump.run(self._worker)
        except EndedError as ended:
            flight.ending = ended.ending
        except asyncio.CancelledError:
            if not flight.interrupted:
                flight.ending = CLIENT_CLOSED
                raise
            if (task := asyncio.current_task()) and task.uncancel():
                raise
        except Exception:
            log.exception("internal_error", request_id=exchange.request_id)
            flight.ending = _OWN_FAULT
        finally:
            self._finish(flight)

    async def _admit(self, flight: Flight, request: WorkerRequest) -> None:
        exchange, began_at = flight.exchange, time.monotonic()
        if not exchange.reported:
            self._admission.check_worker()
            return
        if self._admission.would_queue:
            request.read(exchange, flight.body.data)  # so that the status page has its model
        try:
            flight.holds_slot = await self._admission.enter(needs_slot=request.needs_slot)
        finally:
            exchange.queue_s = time.monotonic() - began_at

    def _finish(self, flight: Flight) -> None:
        exchange, pump = flight.exchange, flight.pump
        del self._live[flight]
        if flight.request:
            flight.request.read(exchange, flight.body.data)
        verdict, ending = None, flight.ending
        if pump:
            verdict, ending = pump.conclude(ending, self._lag.lost_s - flight.lag_before_s)
        if flight.holds_slot:
            self._admission.release()
        exchange.bytes_in += flight.body.received_bytes
        flight.body.release()
        if ending:
            exchange.outcome, exchange.reason, exchange.message = (
                ending.outcome,
                ending.reason,
                ending.message,
            )
            flight.sink.fail(ending, between_events=bool(pump and pump.between_events))
        if pump and verdict:
            _record(exchange, verdict, pump.sent_at or 0)
        exchange.duration_s = time.monotonic() - exchange.started_at
        self._note_evidence(flight)
        if exchange.reported:
            self._report(exchange)

    def _note_evidence(self, flight: Flight) -> None:
        exchange, now = flight.exchange, time.monotonic()
        if exchange.outcome == "completed":
            # Routes such as /tokenize are answered without the engine, so they say nothing of it.
            if exchange.finish_reasons or exchange.route in ENGINE_ROUTES:
                self.evidence.output_at = now
        elif flight.abandoned or exchange.reason == "worker_silent":
            self.evidence.abandoned_at = now
        elif flight.pump and exchange.reason != "worker_4xx":
            self.evidence.trouble.set()


def _record(exchange: Exchange, verdict: Verdict, sent_at: float) -> None:
    exchange.outcome, exchange.reason = verdict.outcome, verdict.reason
    exchange.findings = [finding.rule.name for finding in verdict.findings]
    exchange.finish_reasons = verdict.finish_reasons
    exchange.events = verdict.events
    exchange.input_tokens, exchange.output_tokens = verdict.input_tokens, verdict.output_tokens
    exchange.max_gap_s, exchange.per_token_s = verdict.max_gap_s, verdict.per_token_s
    if verdict.error:
        exchange.error_type, exchange.error_code = verdict.error.type, verdict.error.code
    if verdict.wait_s is not None and exchange.received_at is not None:
        exchange.ttft_s = sent_at - exchange.received_at + verdict.wait_s
