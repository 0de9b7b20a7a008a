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
from proxy.relay.pump import Pump
from proxy.relay.sink import Sink, WorkerRequest

log = structlog.get_logger()

_OWN_FAULT = Ending(
    "failed", "upstream_closed", 502, "tailrace failed while relaying. Its log has an internal_error line."
)


class Flight:
    """One request, from its head to its finish. It belongs to the task that made it."""

    __slots__ = ("_task", "body", "exchange", "holds_slot", "interrupted", "pump", "sink")

    def __init__(self, exchange: Exchange, sink: Sink, body: Body) -> None:
        self.exchange = exchange
        self.sink = sink
        self.body = body
        self.pump: Pump | None = None
        self.holds_slot = False
        self.interrupted = False
        self._task = cast("asyncio.Task[object]", asyncio.current_task())

    def end(self, ending: Ending) -> None:
        """Ends the request from outside its task. The worker's connection closes at once."""
        if self.interrupted or self.exchange.outcome:
            return
        self.interrupted = True
        pump = self.pump
        if ending is SHUTDOWN and not (pump and pump.sent):
            ending = DRAINING
        # A tunnel has no end of its own to wait for: either side closes it when it is done.
        self.exchange.ending = None if ending is CLIENT_CLOSED and pump and pump.tunnelling else ending
        if pump:
            pump.close()
        self._task.cancel()

    def set_client_reading(self, reading: bool) -> None:
        if self.pump:
            self.pump.set_client_reading(reading)


class Flights:
    def __init__(
        self, worker: Address, admission: Admission, budget: BodyBudget, report: Callable[[Exchange], None]
    ) -> None:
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
            await self._admit(flight, request)
            flight.pump = Pump(exchange, request, flight.body, sink)
            await flight.pump.run(self._worker, request.head)
        except EndedError as ended:
            exchange.ending = ended.ending
        except asyncio.CancelledError:
            if not flight.interrupted:
                exchange.ending = CLIENT_CLOSED
                raise
            if (task := asyncio.current_task()) and task.uncancel():
                raise
        except Exception:
            log.exception("internal_error", request_id=exchange.request_id)
            exchange.ending = _OWN_FAULT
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
        if pump:
            pump.close()
        if flight.holds_slot:
            self._admission.release()
        exchange.bytes_in += flight.body.received_bytes
        flight.body.release()
        if exchange.ending:
            flight.sink.fail(exchange.ending, between_events=bool(pump and pump.between_events))
        exchange.settle(time.monotonic())
        if exchange.reported:
            self._report(exchange)
