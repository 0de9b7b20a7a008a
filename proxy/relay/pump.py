"""Carries one answer from the worker's connection to a sink, and shows it to the observer afterwards."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Self

import msgspec
import structlog

from proxy.exchange import (
    BROKEN_ANSWER,
    CLIENT_CLOSED,
    NO_ANSWER,
    UNFINISHED,
    WORKER_SILENT,
    EndedError,
    Ending,
    Exchange,
)
from proxy.gate.bodies import Body
from proxy.observe.observer import Answer, Cut, Observer, Policy, Verdict
from proxy.observe.timing import Timing
from proxy.relay.request import WorkerRequest
from proxy.relay.response_head import Head
from proxy.relay.response_reader import ResponseReader
from proxy.relay.sink import Sink
from proxy.relay.strict import Holdback
from proxy.relay.upstream import Upstream
from proxy.runtime.address import Address
from proxy.settings import Settings
from proxy.worker.evidence import Evidence

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Rules:
    """What every pump of one process shares."""

    policy: Policy
    evidence: Evidence
    strict: bool
    heartbeat_s: float
    idle_timeout_s: float
    max_unobserved_s: float
    """How long a slow stream's batch may wait for the observer."""

    @classmethod
    def of(cls, settings: Settings, policy: Policy) -> Self:
        max_unobserved_s = min(1, settings.idle_timeout_s / 4, settings.worker_stall_timeout_s / 8)
        return cls(
            policy,
            Evidence(),
            settings.strict,
            settings.heartbeat_s,
            settings.idle_timeout_s,
            max_unobserved_s,
        )


class Pump:
    __slots__ = (
        "_body",
        "_byte_at",
        "_delivered",
        "_done",
        "_ends_by_closing",
        "_event_at",
        "_exchange",
        "_holdback",
        "_is_event_stream",
        "_open_ended",
        "_request",
        "_rules",
        "_sink",
        "_upstream",
        "_whole",
        "made_at",
        "observer",
        "paused_at",
        "sent_at",
        "tunnelling",
    )

    def __init__(
        self, rules: Rules, exchange: Exchange, request: WorkerRequest, body: Body, sink: Sink
    ) -> None:
        self._rules = rules
        self._exchange = exchange
        self._request = request
        self._body = body
        self._sink = sink
        self._upstream = Upstream(self, ResponseReader(request.method, upgrade=request.websocket))
        self._done: asyncio.Future[Ending | None] = asyncio.get_running_loop().create_future()
        self._holdback: Holdback | None = None
        self._is_event_stream = self._open_ended = self._ends_by_closing = self._whole = False
        self._delivered: bool | None = None
        self._byte_at = self._event_at = 0.0
        self.observer: Observer | None = None
        self.made_at = monotonic()
        self.paused_at: float | None = None
        self.sent_at: float | None = None
        """From then on, the worker may have seen the request."""
        self.tunnelling = False

    @property
    def between_events(self) -> bool:
        """Whether an event of ours could be written now without corrupting the worker's bytes."""
        judge = self._holdback or self.observer
        return self._open_ended and not self._whole and judge is not None and judge.between_events

    @property
    def at_worker(self) -> bool:
        return self.sent_at is not None and not self._done.done()

    @property
    def waits_on_worker(self) -> bool:
        """Whether the worker owes this request output. A WebSocket may rightly be quiet."""
        request = self._request
        return self.at_worker and self.paused_at is None and request.needs_slot and not request.websocket

    @property
    def awaiting_first_token(self) -> bool:
        self._upstream.catch_up()
        has_output = self.observer is not None and self.observer.timing.outputs > 0
        return self.at_worker and bool(self._exchange.stream) and not has_output

    async def run(self, address: Address) -> None:
        await self._upstream.connect(address)
        if ending := await self._done:
            raise EndedError(ending)
        await self._sink.flushed()

    def close(self) -> None:
        if self._delivered is None:
            self._delivered = self.paused_at is None
        self._upstream.close()
        self.set_client_reading(True)

    def conclude(self, ending: Ending | None, lag_s: float) -> tuple[Verdict | None, Ending | None]:
        """The verdict, if there was a head, and what the client must still be told."""
        self.close()
        observer = self.observer
        # What the worker ended is still flushed to the client; what we end may not be.
        delivered = bool(self._delivered) or ending is BROKEN_ANSWER
        if (self._whole and delivered) or (self.tunnelling and ending is CLIENT_CLOSED):
            ending = None
        if observer is None:
            return None, ending
        cut = Cut(ending.outcome, ending.reason, delivered) if ending and ending is not UNFINISHED else None
        verdict = observer.verdict(cut, lag_s)
        if observer.failure:
            log.warning("observer_failed", request_id=self._exchange.request_id, exc_info=observer.failure)
        has_ended = observer.stream is not None and observer.stream.end_at is not None
        if cut and has_ended and delivered and self.between_events and not observer.unfinished:
            # The answer was whole, and a client that reads on to the last chunk must not raise.
            self._sink.end(())
            ending = None
        return verdict, ending

    def sweep(self, now: float) -> None:
        if not self._is_event_stream or self.paused_at is not None or self._done.done():
            return
        rules = self._rules
        self._upstream.catch_up_from(now - rules.max_unobserved_s)
        if now - self._event_at >= rules.idle_timeout_s:
            self._upstream.catch_up()
            if now - self._event_at >= rules.idle_timeout_s:
                self._finish(WORKER_SILENT)
                return
        if rules.heartbeat_s and now - self._byte_at >= rules.heartbeat_s:
            self._upstream.catch_up()
            self._beat(now)

    def set_client_reading(self, reading: bool) -> None:
        now = monotonic()
        if not reading and self.paused_at is None:
            self.paused_at = now
            self._upstream.pause()
        elif reading and self.paused_at is not None:
            paused_s, self.paused_at = now - self.paused_at, None
            self._exchange.client_stall_s += paused_s
            self._upstream.catch_up()
            self._byte_at, self._event_at = now, min(self._event_at + paused_s, now)
            if self.observer:
                self.observer.timing.resumed(paused_s, now)
            self._upstream.resume()

    def on_connected(self) -> None:
        self.sent_at = monotonic()
        body, request = self._body, self._request
        taken = self._upstream.send(request.head(self._exchange.request_id, len(body.data)), body.data)
        # Only now, so that the worker is already at work while we read what was asked.
        request.read(self._exchange, body.data)
        if taken:
            body.release()

    def on_head(self, head: Head) -> None:
        self._sink.start(head)
        status, exchange = head.status, self._exchange
        if status == 101:
            self.tunnelling = True
            self._sink.open_tunnel(self._send_to_worker)
        elif status < 200:
            return
        exchange.status = status
        self._byte_at = self._event_at = monotonic()
        self._is_event_stream = head.event_stream
        exchange.stream = exchange.stream or self._is_event_stream
        self._open_ended = not head.has_length
        self._ends_by_closing = self._open_ended and not head.chunked
        has_body = self._request.method != "HEAD" and status != 204
        answer = Answer(status, self._is_event_stream and has_body, head.compressed, self._sink.http10)
        observer = self.observer = Observer(
            self._rules.policy, self._request.asked, answer, self.sent_at or 0
        )
        if self._request.asked.wants_id_annotation and self.between_events:
            # A comment, since openai-python raises on Dynamo's `event: request_id` with no data.
            self._sink.write(b": request_id %b\n\n" % msgspec.json.encode(exchange.request_id))
        if self._rules.strict and observer.stream:
            self._holdback = Holdback(observer)
        else:
            self._upstream.open_express_lane(self._sink.write_chunk)

    def on_body(self, payload: bytes) -> None:
        now = monotonic()
        if self._holdback is None:
            self._sink.write(payload)
            self.on_relayed([payload], [now])
            return
        self._observe([payload], [now])
        self._write(self._holdback.release(payload))
        if self.observer and self.observer.unfinished:
            self._finish(UNFINISHED)

    def on_relayed(self, payloads: list[bytes], times: list[float]) -> None:
        self._exchange.bytes_out += sum(map(len, payloads))
        self._observe(payloads, times)

    def on_end(self, trailers: Sequence[tuple[bytes, bytes]]) -> None:
        observer = self.observer
        if observer:
            stream = observer.stream
            # With no framing, only the events show whether the worker was done.
            if self._ends_by_closing and stream and not stream.could_end_here:
                self.on_break()
                return
            observer.end(clean=True)
            if self._holdback:
                self._write(self._holdback.release(b"", last=True))
                if observer.unfinished:
                    self._finish(UNFINISHED)
                    return
            if self._request.wants_timing and self.between_events:
                self._tell_timing(observer.timing)
        self._whole = True
        self._sink.end(trailers)
        self._finish(None)

    def on_break(self) -> None:
        self._finish(BROKEN_ANSWER if self.observer else NO_ANSWER)

    def on_worker_reading(self, reading: bool) -> None:
        if self.tunnelling:
            self._sink.set_reading(reading)
        elif reading:
            self._body.release()

    def _observe(self, payloads: list[bytes], times: list[float]) -> None:
        if (observer := self.observer) is None:
            return
        stream = observer.stream
        events = stream.splitter.events if stream else 0
        outputs = observer.timing.outputs
        observer.feed(payloads, times)
        self._byte_at = times[-1]
        # In a stream that is not being read, any byte may be an event.
        if stream is None or stream.splitter.events != events:
            self._event_at = times[-1]
            unread = self._is_event_stream and (stream is None or stream.reader.dialect is None)
            if unread or observer.timing.outputs != outputs:
                evidence = self._rules.evidence
                evidence.output_at = max(evidence.output_at, times[-1])

    def _write(self, payload: bytes) -> None:
        if payload:
            self._exchange.bytes_out += len(payload)
            self._sink.write(payload)

    def _tell_timing(self, timing: Timing) -> None:
        """Lets `tailrace doctor` compare what it got with what we got."""
        if timing.wait_s is not None:
            seen = {"first_output_s": timing.wait_s, "span_s": timing.span_s, "outputs": timing.outputs}
            self._sink.write(b": tailrace_timing %b\n" % msgspec.json.encode(seen))

    def _beat(self, now: float) -> None:
        stream = self.observer.stream if self.observer else None
        if now - self._byte_at < self._rules.heartbeat_s or not self.between_events:
            return
        if stream and stream.end_at is None:
            self._byte_at = now
            # Once it has seen an `id:`, openai-python takes a comment and a blank line for an empty event.
            self._sink.write(b": keep-alive\n" if stream.splitter.saw_id else b": keep-alive\n\n")

    def _send_to_worker(self, data: bytes) -> None:
        self._exchange.bytes_in += len(data)
        self._upstream.send(data)

    def _finish(self, ending: Ending | None) -> None:
        self._upstream.close()
        self._body.release()
        if not self._done.done():
            self._done.set_result(ending)
