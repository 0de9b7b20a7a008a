"""The one way that every request takes: gate, upstream, pump, finish."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import cast

import structlog

from proxy.address import Address
from proxy.exchange import CLIENT_CLOSED, DRAINING, SHUTDOWN, EndedError, Ending, Exchange
from proxy.gate.admission import Admission
from proxy.gate.bodies import Body, BodyBudget
from proxy.loop_lag import LoopLag
from proxy.observe.observer import Verdict
from proxy.relay.pump import Pump, Rules
from proxy.relay.sink import Sink, WorkerRequest

log = structlog.get_logger()

_OWN_FAULT = Ending(
    "failed", "upstream_closed", 502, "tailrace failed while relaying. Its log has an internal_error line."
)


class Flight:
    """One request, from its head to its finish. It belongs to the task that made it."""

    __slots__ = (
        "_task",
        "body",
        "ending",
        "exchange",
        "holds_slot",
        "interrupted",
        "lag_before_s",
        "pump",
        "sink",
    )

    def __init__(self, exchange: Exchange, sink: Sink, body: Body) -> None:
        self.exchange = exchange
        self.sink = sink
        self.body = body
        self.pump: Pump | None = None
        self.ending: Ending | None = None
        self.lag_before_s = 0.0
        self.holds_slot = False
        self.interrupted = False
        self._task = cast("asyncio.Task[object]", asyncio.current_task())

    def end(self, ending: Ending) -> None:
        """Ends the request from outside its task. The worker's connection closes at once."""
        if self.interrupted or self.exchange.outcome:
            return
        self.interrupted = True
        pump = self.pump
        unseen = pump is None or pump.sent_at is None
        self.ending = DRAINING if ending is SHUTDOWN and unseen else ending
        if pump:
            pump.close()
        self._task.cancel()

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
    ) -> None:
        self._rules = rules
        self._lag = lag
        self._worker = worker
        self._admission = admission
        self._budget = budget
        self._report = report
        self._live: dict[Flight, None] = {}
        self._idle = asyncio.Event()
        self._idle.set()

    def __iter__(self) -> Iterator[Flight]:
        return iter(list(self._live))

    def __len__(self) -> int:
        return len(self._live)

    def sweep(self, now: float) -> None:
        for flight in self._live:
            if flight.pump:
                flight.pump.sweep(now)

    def awaiting_first_token(self) -> int:
        return sum(flight.pump.awaiting_first_token for flight in self._live if flight.pump)

    async def idle(self) -> None:
        await self._idle.wait()

    async def fly(
        self, exchange: Exchange, sink: Sink, receive: Callable[[Flight], Awaitable[WorkerRequest]]
    ) -> None:
        """`receive` is the front end's part: it screens the request and fills `flight.body`."""
        flight = Flight(exchange, sink, Body(self._budget))
        self._live[flight] = None
        self._idle.clear()
        try:
            request = await receive(flight)
            exchange.model, exchange.stream = request.asked.model, request.asked.stream
            await self._admit(flight, request)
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
        exchange = flight.exchange
        exchange.received_at = time.monotonic()
        if not exchange.reported:
            self._admission.check_worker()
            return
        try:
            flight.holds_slot = await self._admission.enter(needs_slot=request.needs_slot)
        finally:
            exchange.queue_s = time.monotonic() - exchange.received_at

    def _finish(self, flight: Flight) -> None:
        exchange, pump = flight.exchange, flight.pump
        del self._live[flight]
        if not self._live:
            self._idle.set()
        verdict, ending = None, flight.ending
        if pump:
            verdict, ending = pump.conclude(ending, self._lag.lost_s - flight.lag_before_s)
        if flight.holds_slot:
            self._admission.release()
        exchange.bytes_in += flight.body.received_bytes
        flight.body.release()
        if ending:
            exchange.outcome, exchange.reason = ending.outcome, ending.reason
            flight.sink.fail(ending, between_events=bool(pump and pump.between_events))
        if pump and verdict:
            _record(exchange, verdict, pump.sent_at or 0)
        exchange.duration_s = time.monotonic() - exchange.started_at
        if exchange.reported:
            self._report(exchange)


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
