"""The client's response: one head, one observer and one verdict, fed by an attempt."""

import asyncio
import math
from time import monotonic
from typing import Literal

import structlog

from proxy.exchange import NOT_ACCEPTED, TOO_LONG, UNFINISHED, WORKER_LOST, WORKER_SILENT, EndedError, Ending
from proxy.observe.observer import BROKEN, Answer, Cut, Observer, Verdict
from proxy.relay import notices
from proxy.relay.attempt import CONNECT_TIMEOUT_S, Attempt, Connect
from proxy.relay.chunks import frame
from proxy.relay.cutoff import cannot_hide_an_end
from proxy.relay.feed import Feed
from proxy.relay.headers import Headers
from proxy.relay.outcome import cut_by
from proxy.relay.phases import AT_WORKER
from proxy.relay.request import Request
from proxy.relay.response_head import Head
from proxy.relay.response_options import ResponseOptions
from proxy.relay.response_reader import Parts, ResponseReader
from proxy.relay.rewriting import Filter
from proxy.relay.shortcut import Shortcut
from proxy.relay.tunnel import Tunnel
from proxy.relay.worker_request import WorkerRequest
from proxy.worker.evidence import Evidence
from proxy.worker.table import Worker

log = structlog.get_logger()

Stop = Literal["whole", "refused", "interrupted", "again"]
"""Why the task that waits in `fetch` is woken."""
_STREAMING = ("relaying", "recovering")


class Response:
    """Writes what the worker sends to the request's sink, and only then shows it to the observer."""

    __slots__ = (
        "_attempt",
        "_began_at",
        "_due_at",
        "_feed",
        "_for_worker",
        "_head",
        "_heartbeat_s",
        "_interrupted_at",
        "_lost_before_s",
        "_options",
        "_paused_at",
        "_request",
        "_stop",
        "_unsent",
        "filters",
        "is_away",
        "keeps_body",
        "worker",
    )

    def __init__(self, request: Request, for_worker: WorkerRequest, options: ResponseOptions) -> None:
        self._request = request
        self._for_worker = for_worker
        self._options = options
        self._attempt: Attempt | None = None
        self.worker: Worker | None = None
        """Ours, which the attempt went to."""
        self.filters: list[Filter] = []
        self.is_away = False
        """Whether the attempt is at RECOVER_URL, and so says nothing about our worker."""
        self.keeps_body = False
        """Until the worker's head, since the request may have to be sent again."""
        self._due_at = math.inf
        self._interrupted_at: float | None = None
        self._heartbeat_s = options.heartbeat_s
        self._stop: asyncio.Future[Stop] | None = None
        self._began_at = self._lost_before_s = 0.0
        """When connecting began, and then when the request was sent."""
        self._paused_at: float | None = None
        # These come with the worker's head.
        self._head: Head | None = None
        self._feed: Feed | None = None
        self._unsent = b""
        """The end of what the feed has had, which the cutoff holds back from the client."""

    async def fetch(self, connect: Connect, worker: Worker) -> bool:
        """Returns True when the client has the whole answer, and False after `send_again`.

        If the worker is not reached, this raises EndedError and may be called again.
        Every other way out is a call of `Request.end`.
        """
        self._request.move("connecting")
        self.worker = worker
        self._began_at, self._lost_before_s = monotonic(), self._options.lost_s()
        stop = self._stop = asyncio.get_running_loop().create_future()
        self._attempt = Attempt(self, ResponseReader(self._for_worker.method, self._for_worker.websocket))
        await connect(worker.address, self._attempt)
        if await stop == "refused":
            raise EndedError(NOT_ACCEPTED)
        if stop.result() == "again":
            return False
        if stop.result() == "interrupted" and (protection := self._request.protection):
            stop = self._stop = asyncio.get_running_loop().create_future()
            await protection.recover()
            if self._request.ending:
                return True
            await stop
        await self._request.sink.flushed()
        return True

    async def pass_on(self, answer: Parts) -> None:
        """As `fetch`, for an answer that has been read whole already."""
        self.on_read(answer)
        await self._request.sink.flushed()

    def stop_connecting(self) -> None:
        """Makes `fetch` raise as if the worker had refused the connection."""
        self.stop()
        self._wake("refused")

    def stop(self) -> None:
        if self._attempt:
            self._attempt.close()

    def _wake(self, why: Stop) -> None:
        if self._stop and not self._stop.done():
            self._stop.set_result(why)

    # What the filters and recovery do to it.

    def send_again(self) -> bool:
        """Drops the attempt's answer. That is for a first attempt only, and else this returns False."""
        if self._interrupted_at is not None:
            return False
        self.stop()
        self._wake("again")
        return True

    def write_held(self, events: bytes) -> None:
        """For the last filter that changes events, when it lets some go between two reads."""
        try:
            if not self._request.ending:
                self._deliver(Parts(payloads=[events]))
        except Exception as error:  # noqa: BLE001  # it is logged
            self.on_fault(error)

    def interrupt(self) -> None:
        """Makes `fetch` turn to the request's protection."""
        self._interrupted_at = monotonic()
        self._wake("interrupted")

    def start_over(self) -> bool:
        """Forgets the answer so far, if its sink has only been collecting it."""
        if not self._feed or not self._request.sink.take_back():
            return False
        self._feed.observer.verdict(BROKEN)  # which frees what it holds
        self._head = self._feed = self._request.exchange.status = None
        self._unsent = b""
        return True

    def pause_worker(self) -> None:
        if self._attempt:
            self._attempt.set_reading(False)

    def resume(self, withheld: Parts) -> None:
        self.set_client_reading(self._paused_at is None)
        self.on_read(withheld)

    def end_unless_whole(self, ending: Ending) -> None:
        if self._request.phase != "flushing":
            self._request.end(ending)

    def keep_alive_every(self, period_s: float) -> None:
        self._heartbeat_s = min(self._heartbeat_s or period_s, period_s)

    def adopt(self, attempt: Attempt, *, is_away: bool) -> None:
        """A second attempt has been sent."""
        self._attempt, self.is_away = attempt, is_away
        now = monotonic()
        self._due_at += now - (self._interrupted_at or now)
        self._interrupted_at = now
        attempt.set_reading(self._paused_at is None)
        self._request.move("relaying" if self._feed else "waiting")
        if self._feed:
            self._feed.begin_again(self._evidence_from(200), now)
        else:
            self._began_at, self._lost_before_s = now, self._options.lost_s()

    # What the attempt reports.

    def on_connected(self, attempt: Attempt) -> None:
        request, body = self._request, self._request.body
        request.move("waiting")
        self._began_at = monotonic()
        self._due_at = self._began_at + self._options.max_duration_s
        taken = attempt.send(self._for_worker.head(request.exchange.request_id, len(body.data)), body.data)
        # Only now, so that the worker is already at work while we read what was asked.
        self._for_worker.read(request.exchange, body.data)
        if taken and not self.keeps_body:
            body.release()

    def on_worker_reading(self, reading: bool) -> None:
        if self._request.tunnel:
            self._request.sink.set_reading(reading)
        elif reading and not self.keeps_body:
            self._request.body.release()

    def on_read(self, parts: Parts) -> None:
        for event_filter in self.filters:
            parts = event_filter.filter(parts)
        self._deliver(parts)

    def _deliver(self, parts: Parts) -> None:
        request, sink, body = self._request, self._request.sink, b"".join(parts.payloads)
        if request.tunnel and request.tunnel.client_has_closed:
            body = (
                b""  # a closed socket would answer with a reset, and that would cost the client's last bytes
            )
        for head in parts.heads:
            sink.start(head)
        if writes_first := self._may_write_unjudged(parts, body):
            sink.write(body)
        if parts.heads and parts.heads[-1].is_final:
            self._begin(parts.heads[-1])
        if (feed := self._feed) and body:
            feed.add(parts.payloads, len(body))
        if not writes_first:
            self._unsent += body
            # With a fixed length, the last byte tells the client that the answer is whole.
            if parts.trailers is None or not self._has_length:
                self._write_judged()
        if parts.broken:
            request.end(WORKER_LOST)
        elif parts.trailers is not None and feed and not request.ending:
            self._end(feed, parts.trailers)

    def _may_write_unjudged(self, parts: Parts, body: bytes) -> bool:
        head = parts.heads[-1] if parts.heads else self._head
        if head is None or not head.event_stream:
            return True
        if self._unsent or self._options.cutoff.judges_every_event or parts.trailers is not None:
            return False
        # The annotation goes between the head and the body.
        return cannot_hide_an_end(body) and not self._for_worker.asked.wants_id_annotation

    def on_fault(self, error: Exception) -> None:
        self._request.end_by_fault(error)

    def _begin(self, head: Head) -> None:
        request, options, asked = self._request, self._options, self._for_worker.asked
        exchange, sink = request.exchange, request.sink
        request.move("relaying")
        if self.keeps_body:
            self.keeps_body = False
            request.body.release()
        self._head, exchange.status = head, head.status
        exchange.stream = exchange.stream or head.event_stream
        has_events = head.event_stream and self._for_worker.method != "HEAD" and head.status != 204
        answer = Answer(head.status, has_events, head.compressed, sink.http10)
        observer = Observer(options.policy, asked, answer, self._began_at)
        evidence, waited_s = self._evidence_from(head.status), self._began_at - (exchange.received_at or 0)
        self._feed = Feed(observer, evidence, sink.write_chunk, head.event_stream, options.activity, waited_s)
        if head.status == 101 and self._attempt:
            request.tunnel = Tunnel(request, self._attempt, options.stall_timeout_s)
            sink.open_tunnel(request.tunnel.send)
        elif asked.wants_id_annotation and self.between_events:
            sink.write(notices.request_id_comment(exchange.request_id))
        if self._attempt and head.chunked and not options.cutoff.judges_every_event:
            taker = self._filter_chunk if self.filters else self._feed.relay_chunk
            outlet = sink.outlet
            shortcut = outlet and Shortcut(outlet, self._feed, self.filters, self.on_fault)
            self._attempt.send_chunks_to(taker, shortcut)

    def _evidence_from(self, status: int) -> Evidence | None:
        """Nothing else comes from the engine: not a redirect, an error, or a stored answer read again."""
        may_be_output = status == 200 and self._for_worker.method == "POST" and not self.is_away
        return self.worker.evidence if may_be_output and self.worker else None

    def _filter_chunk(self, chunk: bytes, payload: bytes) -> None:
        events = payload
        for event_filter in self.filters:
            events = events and event_filter.filter_payload(events)
        if events and self._feed:
            self._feed.relay_chunk(chunk if events is payload else frame(events), events)

    def _write_judged(self, *, is_last: bool = False) -> None:
        unsent, size, ending = self._unsent, len(self._unsent), None
        if self._feed:
            size, ending = self._options.cutoff.split(self._feed.observer, unsent, is_last=is_last)
        if ending and self._has_length:
            size = min(size, len(unsent) - 1)
        self._unsent = unsent[size:]
        self._request.sink.write(unsent[:size])
        if ending:
            self._request.end(ending)

    def _end(self, feed: Feed, trailers: Headers) -> None:
        request, observer = self._request, feed.observer
        # With no framing, only the events show whether the worker was done.
        if (
            observer.stream
            and self._head
            and self._head.ends_by_closing
            and not observer.stream.could_end_here
        ):
            request.end(WORKER_LOST)
            return
        observer.end(clean=True)
        if self._unsent or observer.stream:
            self._write_judged(is_last=True)
            if request.ending:
                return
        if self._for_worker.wants_timing and self.between_events:
            request.sink.write(notices.timing_comment(observer.timing))
        request.sink.end(trailers)
        request.move("flushing")
        request.body.release()
        self._wake("whole")
        self.stop()

    # Backpressure and deadlines.

    def set_client_reading(self, reading: bool) -> None:
        if not reading and self._paused_at is None:
            self._paused_at = monotonic()
        elif reading and self._paused_at is not None:
            self._count_pause(self._paused_at)
            self._paused_at = None
        if self._attempt:
            self._attempt.set_reading(reading)

    def _count_pause(self, paused_at: float) -> None:
        now = monotonic()
        self._request.exchange.client_stall_s += now - paused_at
        if self._feed:
            self._feed.excuse_pause(now - paused_at, now)

    def sweep(self, now: float) -> None:
        request, options, feed = self._request, self._options, self._feed
        if now >= self._due_at and request.phase in AT_WORKER:
            request.end(TOO_LONG)
            return
        if request.phase == "connecting" and now - self._began_at > CONNECT_TIMEOUT_S:
            request.end(NOT_ACCEPTED)
        elif request.phase == "waiting" and (self.is_stream or self.is_away):
            if now - self._began_at - (options.lost_s() - self._lost_before_s) >= options.idle_timeout_s:
                request.end(WORKER_SILENT)
        elif request.tunnel:
            request.tunnel.sweep(now)
        if (
            request.phase not in _STREAMING
            or not (feed and feed.is_event_stream)
            or self._paused_at is not None
        ):
            return
        feed.observe_older_than(now - options.max_unobserved_s)
        if request.phase == "relaying" and feed.no_event_since(now - options.idle_timeout_s):
            request.end(WORKER_SILENT)
        elif self._heartbeat_s and feed.no_byte_since(now - self._heartbeat_s) and self.between_events:
            stream = feed.observer.stream
            if stream and stream.end_at is None:
                feed.note_heartbeat(now)
                request.sink.write(notices.heartbeat_comment(after_id=stream.splitter.saw_id))

    # What others ask.

    @property
    def between_events(self) -> bool:
        """Whether an event of ours could be written now without corrupting the worker's bytes."""
        stream = self._feed.observer.stream if self._feed else None
        if stream is None or self._has_length or self._request.phase not in _STREAMING:
            return False
        sent_bytes = stream.splitter.offset - len(self._unsent)
        return sent_bytes in (stream.splitter.open_event_at, stream.end_at)

    @property
    def _has_length(self) -> bool:
        return self._head is not None and self._head.length is not None

    @property
    def has_head(self) -> bool:
        return self._head is not None

    def has_whole_stream(self, *, clean: bool) -> bool:
        """Whether the client would lack nothing if the stream ended here. `clean` is by HTTP's framing."""
        stream = self._feed.observer.stream if self._feed else None
        if stream is None:
            return False
        return stream.end_at is not None or (clean and (stream.reader.finished or not stream.reader.dialect))

    @property
    def is_sound(self) -> bool:
        """Whether the verdict will find the answer neither failed nor unfinished, once it has ended."""
        return self._feed is not None and self._feed.observer.is_sound

    @property
    def bytes_out(self) -> int:
        return self._feed.byte_count - len(self._unsent) if self._feed else 0

    @property
    def events(self) -> int | None:
        stream = self._feed.observer.stream if self._feed else None
        return stream.splitter.events if stream else None

    @property
    def response_id(self) -> str | None:
        return self._feed.response_id if self._feed else None

    @property
    def ttft_s(self) -> float | None:
        return self._feed.ttft_s if self._feed else None

    @property
    def waits_on_worker(self) -> bool:
        """Whether the worker owes this request output. A WebSocket, or any other GET, may be quiet."""
        owes = self._for_worker.method == "POST" and not self.is_away
        return owes and self._request.phase in AT_WORKER and self._paused_at is None

    @property
    def is_stream(self) -> bool:
        """Whether one was asked for, or given. Without a POST, only a stream needs a slot."""
        for_worker = self._for_worker
        return bool(self._request.exchange.stream) or (for_worker.needs_slot and for_worker.method != "POST")

    @property
    def heard_at(self) -> float:
        return self._feed.last_event_at if self._feed else self._began_at

    @property
    def awaiting_first_token(self) -> bool:
        if self._request.phase not in AT_WORKER or self.is_away or not self._request.exchange.stream:
            return False
        return not (self._feed and self._feed.has_output)

    @property
    def waiting_for(self) -> str:
        if self._paused_at is not None:
            return "client"
        return "first_token" if self.awaiting_first_token else "worker"

    # The finish.

    def _cut(self) -> Cut | None:
        request, paused = self._request, self._paused_at is not None
        return cut_by(request.phase, request.ending, client_paused=paused, tunnel=bool(request.tunnel))

    def verdict(self) -> Verdict | None:
        """The observer's, if there was a head. Its counts and times go into the request's record."""
        exchange, ending = self._request.exchange, self._request.ending
        if self._paused_at is not None:
            self._count_pause(self._paused_at)
        if self._feed is None:
            return None
        observer, cut = self._feed.observer, self._cut()
        exchange.bytes_out = self.bytes_out
        lost_s = self._options.lost_s() - self._lost_before_s
        # UNFINISHED only repeats what the observer has found.
        verdict = observer.verdict(None if ending is UNFINISHED else cut, lost_s)
        if observer.failure:
            log.warning("observer_failed", request_id=exchange.request_id, exc_info=observer.failure)
        if verdict.error:
            exchange.error_type, exchange.error_code = verdict.error.type, verdict.error.code
        if self._attempt is None:
            return None if cut else verdict  # a prefill worker's refusal counts only once it is delivered
        exchange.findings = [finding.rule.name for finding in verdict.findings] if verdict.findings else []
        exchange.read_whole = verdict.read_whole
        exchange.finish_reasons, exchange.events = verdict.finish_reasons, verdict.events
        exchange.input_tokens, exchange.output_tokens = verdict.input_tokens, verdict.output_tokens
        exchange.response_id, exchange.cached_tokens = verdict.response_id, verdict.cached_tokens
        for event_filter in self.filters:
            event_filter.conclude(exchange)
        ran_to_its_end = verdict.outcome == "completed" and self._interrupted_at is None
        exchange.max_gap_s = (
            verdict.max_gap_s if ran_to_its_end else observer.timing.max_gap_until(monotonic())
        )
        exchange.per_token_s = verdict.per_token_s or (
            observer.timing.per_token_s((exchange.output_tokens or 0) / (self._for_worker.asked.choices or 1))
        )
        if verdict.wait_s is not None:
            exchange.ttft_s = self._feed.ttft_s
        return verdict

    def end_if_whole(self) -> bool:
        """For a request that was ended: whether the client has a whole answer all the same."""
        if (cut := self._cut()) is None:
            return True
        if not (self._feed and cut.delivered and self.between_events):
            return False
        observer = self._feed.observer
        if observer.stream is None or observer.stream.end_at is None or observer.unfinished:
            return False
        # Only the framing is missing, and a client that reads on to the last chunk must not raise.
        self._request.sink.end(())
        return True
