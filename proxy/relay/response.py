"""The client's response: one head, one observer and one verdict, however many attempts feed it."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Protocol, Self

import msgspec
import structlog

from proxy.exchange import TOO_LONG, WORKER_SILENT, Ending, Exchange
from proxy.observe.budget import TURN_BYTES
from proxy.observe.observer import BROKEN, Answer, Cut, Observer, Policy, Verdict
from proxy.observe.rules import OUTPUT_LOOP, TEXT_GARBLED, VECTOR_INVALID
from proxy.relay import notices
from proxy.relay.body import WorkerRequest
from proxy.relay.cutoff import Cutoff, cannot_hide_an_end
from proxy.relay.feed import Feed
from proxy.relay.framing import Head, Received
from proxy.relay.headers import Headers
from proxy.relay.turns import Turns
from proxy.runtime.activity import Activity
from proxy.settings import Settings
from proxy.worker.evidence import Evidence, LostTime

log = structlog.get_logger()

_SIGNS_OF_A_BROKEN_WORKER = frozenset(rule.name for rule in (OUTPUT_LOOP, TEXT_GARBLED, VECTOR_INVALID))


class Outlet(msgspec.Struct, frozen=True, gc=False):
    """The connection of a client that gets chunks in the framing that they came in."""

    descriptor: int
    wire: asyncio.Transport


class Sink(Protocol):
    """Where a response goes: to an HTTP client, or into gRPC replies."""

    http10: bool

    @property
    def gone(self) -> bool:
        """Whether the client's connection is known to be closed."""

    @property
    def outlet(self) -> Outlet | None:
        """Where whole chunks may be written without `write`, if anywhere."""

    def start(self, head: Head) -> None:
        """The head leaves with the next `write`, so that one read costs one system call."""

    def write(self, payload: bytes) -> None:
        """The payload may be empty."""

    def end(self, trailers: Headers) -> None: ...

    async def flushed(self) -> None:
        """Returns once nothing written is left in this process."""

    def fail(self, ending: Ending, *, between_events: bool) -> None:
        """Tells the client, in whatever way is still open, that there is no whole answer."""

    def take_back(self) -> bool:
        """Forgets the head and all that was written, if the client has had none of it yet."""

    def open_tunnel(self, to_worker: Callable[[bytes], object]) -> None: ...

    def set_reading(self, reading: bool) -> None:
        """Backpressure on the client's side of a tunnel."""


@dataclass(frozen=True, slots=True)
class ResponseOptions:
    """What all responses share."""

    policy: Policy
    activity: Activity
    turns: Turns
    lost_s: LostTime
    cutoff: Cutoff
    heartbeat_s: float
    idle_timeout_s: float
    max_duration_s: float
    max_unobserved_s: float
    """How long a slow stream's events may wait for the observer."""

    @classmethod
    def of(cls, settings: Settings, policy: Policy, lost_s: LostTime) -> Self:
        return cls(
            policy,
            Activity(),
            Turns(),
            lost_s,
            Cutoff(settings.strict, settings.stop_loops),
            settings.heartbeat_s,
            settings.idle_timeout_s,
            settings.max_duration_s or math.inf,
            min(1, settings.idle_timeout_s / 4, settings.worker_stall_timeout_s / 8),
        )


class Response:
    """Writes what it is given to the sink, and only then shows it to the observer."""

    __slots__ = (
        *("_due_at", "_evidence", "_exchange", "_for_worker", "_lost_before_s", "_options", "_paused_at"),
        *(
            "_unsent",
            "feed",
            "head",
            "heartbeat",
            "heartbeat_s",
            "is_muted",
            "is_stopped",
            "is_whole",
            "looks_broken",
            "sent_at",
            "sink",
        ),
    )

    def __init__(
        self, exchange: Exchange, sink: Sink, for_worker: WorkerRequest, options: ResponseOptions
    ) -> None:
        self._exchange, self.sink, self._for_worker, self._options = exchange, sink, for_worker, options
        self.heartbeat_s = options.heartbeat_s
        self.heartbeat: Callable[[], bytes | None] | None = None
        """It may give an event to send in the comment's place."""
        self.head: Head | None = None
        self.feed: Feed | None = None
        self.sent_at = self._lost_before_s = 0.0
        self.is_whole = self.is_stopped = self.looks_broken = False
        self.is_muted = False
        """A tunnel's client has closed. A write would get a reset, which would cost its last bytes."""
        self._evidence: Evidence | None = None
        self._due_at = math.inf
        self._paused_at: float | None = None
        self._unsent = b""
        """The end of what the feed has had, which the cutoff holds back from the client."""

    def begin_attempt(self, evidence: Evidence | None, waited_s: float | None) -> None:
        """The request is being sent. `waited_s` is the time since an earlier attempt lost its worker."""
        now = monotonic()
        self._due_at = now + self._options.max_duration_s if waited_s is None else self._due_at + waited_s
        self._evidence = evidence if self._for_worker.method == "POST" else None
        if self.feed:
            self.feed.begin_again(self._evidence, now)
        else:
            self.sent_at, self._lost_before_s = now, self._options.lost_s()

    def take_back(self) -> bool:
        """Forgets the answer so far, if the client has had none of it."""
        if self.feed and self.sink.take_back():
            self.feed.observer.verdict(BROKEN)  # which frees what it holds
            self.head = self.feed = self._exchange.status = None
            self._unsent = b""
        return self.feed is None

    def deliver(self, received: Received) -> Ending | None:
        """Returns the ending, if what the observer has found must end the request."""
        sink, heads, trailers = self.sink, received.heads, received.trailers
        body = b"" if self.is_muted else b"".join(received.payloads)
        for head in heads:
            sink.start(head)
        head_now = heads[-1] if heads else self.head
        has_events = head_now and head_now.event_stream
        if writes_first := not self._unsent and (not has_events or self._may_write_unjudged(body, trailers)):
            sink.write(body)
        if heads and heads[-1].is_final:
            self._begin(heads[-1])
        if (feed := self.feed) and body:
            feed.add(received.payloads, len(body))
        is_last = trailers is not None and not self.is_stopped
        if feed and is_last:
            feed.end()
        if not writes_first and (ending := self._write_judged(self._unsent + body, is_last=is_last)):
            return ending
        if feed and trailers is not None and not self.is_stopped:
            if self._for_worker.wants_timing and self.between_events:
                sink.write(notices.timing_comment(feed.observer.timing))
            sink.end(trailers)
            self.is_whole = True
        return None

    async def observe_in_turns(self, received: Received) -> None:
        """Takes its heads and payloads out of it. The client gets those with the next `deliver`.

        It may leave as soon as it has them, so the verdict must be ready by then.
        """
        if received.heads:
            self.deliver(Received(received.heads))
        if (feed := self.feed) is None:
            return
        observer, body = feed.observer, b"".join(received.payloads)
        self._unsent, observer.in_turns = self._unsent + body, True
        if body:
            feed.add(received.payloads, len(body))
        if observer.stream is None and received.trailers is not None:
            feed.end()
        received.heads, received.payloads = (), []
        while feed.observer.is_behind:
            await self.turns.take(TURN_BYTES)
            feed.take_turn()
        observer.in_turns = False

    def _may_write_unjudged(self, body: bytes, trailers: Headers | None) -> bool:
        if self._options.cutoff.judges_every_event or trailers is not None:
            return False
        # The annotation goes between the head and the body.
        return cannot_hide_an_end(body) and not self._for_worker.asked.wants_id_annotation

    def _begin(self, head: Head) -> None:
        exchange, options, asked = self._exchange, self._options, self._for_worker.asked
        self.head, exchange.status = head, head.status
        exchange.stream = exchange.stream or head.event_stream
        has_events = head.event_stream and self._for_worker.method != "HEAD" and head.status != 204
        answer = Answer(head.status, has_events, head.compressed, self.sink.http10)
        observer = Observer(options.policy, asked, answer, self.sent_at)
        # Nothing else comes from the engine: not a redirect, an error, or a stored answer read again.
        evidence = self._evidence if head.status == 200 else None
        waited_s = self.sent_at - (exchange.received_at or 0)
        self.feed = Feed(observer, evidence, head.event_stream, options.activity, waited_s)
        if asked.wants_id_annotation and self.between_events:
            self.sink.write(notices.request_id_comment(exchange.request_id))

    def _write_judged(self, unsent: bytes, *, is_last: bool) -> Ending | None:
        size, ending = len(unsent), None
        if self.feed:
            size, ending = self._options.cutoff.split(self.feed.observer, unsent, is_last=is_last)
        # With a fixed length, the last byte would tell the client that the answer is whole.
        if ending and self._has_length:
            size = min(size, len(unsent) - 1)
        self._unsent = unsent[size:]
        self.sink.write(unsent[:size])
        return ending

    # Backpressure and deadlines.

    def set_client_reading(self, reading: bool) -> None:
        now = monotonic()
        if self._paused_at is None:
            self._paused_at = None if reading else now
        elif reading:
            self._exchange.client_stall_s += now - self._paused_at
            if self.feed:
                self.feed.excuse_pause(now - self._paused_at, now)
            self._paused_at = None

    def find_lapse(self, now: float, *, expects_head: bool) -> Ending | None:
        """The deadline that has passed, for a request that is at a worker."""
        options, then = self._options, now - self._options.idle_timeout_s
        if now >= self._due_at:
            return TOO_LONG
        if self.feed:
            is_silent = self.feed.is_event_stream and not self.is_paused and self.feed.no_event_since(then)
        else:
            is_silent = expects_head and self.sent_at + options.lost_s() - self._lost_before_s <= then
        return WORKER_SILENT if is_silent else None

    def keep_alive(self, now: float) -> None:
        if not ((feed := self.feed) and feed.is_event_stream) or self.is_paused or self.is_whole:
            return
        feed.observe_older_than(now - self._options.max_unobserved_s)
        if self.heartbeat_s and feed.no_byte_since(now - self.heartbeat_s) and self.between_events:
            stream = feed.observer.stream
            if stream and stream.end_at is None:
                feed.note_heartbeat(now)
                event = self.heartbeat and self.heartbeat()
                self.sink.write(event or notices.heartbeat_comment(after_id=stream.splitter.saw_id))

    # What others ask.

    @property
    def turns(self) -> Turns:
        return self._options.turns

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    @property
    def judges_later(self) -> bool:
        """Whether whole events may go to the client before the observer has seen them."""
        return self.feed is not None and not self._options.cutoff.judges_every_event

    @property
    def between_events(self) -> bool:
        """Whether an event of ours could be written now without corrupting the worker's bytes."""
        stream = self.feed.observer.stream if self.feed else None
        if (
            stream is None
            or self._has_length
            or self.is_whole
            or (self.feed and self.feed.observer.is_behind)
        ):
            return False
        sent_bytes = stream.splitter.offset - len(self._unsent)
        return sent_bytes in (stream.splitter.open_event_at, stream.end_at)

    @property
    def _has_length(self) -> bool:
        return self.head is not None and self.head.length is not None

    @property
    def could_end_here(self) -> bool:
        stream = self.feed.observer.stream if self.feed else None
        return stream is None or stream.could_end_here

    def lacks_nothing(self, *, is_clean: bool) -> bool:
        """Whether the client would have it all if the answer ended here. `is_clean` is by HTTP's framing."""
        if not (stream := self.feed.observer.stream if self.feed else None):
            return is_clean
        return stream.end_at is not None or (
            is_clean and (stream.reader.finished or not stream.reader.dialect)
        )

    @property
    def is_sound(self) -> bool:
        """Whether the verdict will find the answer neither failed nor unfinished, once it has ended."""
        return self.feed is not None and self.feed.observer.is_sound

    @property
    def bytes_out(self) -> int:
        return self.feed.byte_count - len(self._unsent) if self.feed else 0

    def is_silent_since(self, then: float) -> bool:
        """Unlike `heard_at`, it leaves a lively stream's batch unread, so it can be asked of them all."""
        return self.feed.no_event_since(then) if self.feed else self.sent_at <= then

    @property
    def heard_at(self) -> float:
        return self.feed.last_event_at if self.feed else self.sent_at

    # The finish.

    def verdict(self, cut: Cut | None) -> Verdict | None:
        """The observer's, if there was a head. Its counts and times go into the request's record."""
        exchange = self._exchange
        if self._paused_at is not None:
            self.set_client_reading(True)
        if self.feed is None:
            return None
        observer, exchange.bytes_out = self.feed.observer, self.bytes_out
        verdict = observer.verdict(cut, self._options.lost_s() - self._lost_before_s)
        if observer.failure:
            log.warning("observer_failed", request_id=exchange.request_id, exc_info=observer.failure)
        if verdict.error:
            exchange.error_type, exchange.error_code = verdict.error.type, verdict.error.code
        if exchange.prefill == "refused":
            return None if cut else verdict  # a prefill worker's refusal counts only once it is delivered
        exchange.findings = [finding.rule.name for finding in verdict.findings] if verdict.findings else []
        self.looks_broken = verdict.looks_broken or not _SIGNS_OF_A_BROKEN_WORKER.isdisjoint(
            exchange.findings
        )
        exchange.read_whole = verdict.read_whole
        exchange.finish_reasons, exchange.events = verdict.finish_reasons, verdict.events
        exchange.input_tokens, exchange.output_tokens = verdict.input_tokens, verdict.output_tokens
        exchange.response_id, exchange.cached_tokens = verdict.response_id, verdict.cached_tokens
        if verdict.wait_s is not None:
            exchange.ttft_s, exchange.per_token_s = self.feed.ttft_s, verdict.per_token_s
            ran_to_its_end = verdict.outcome == "completed" and exchange.lost_worker_at is None
            timing = observer.timing
            exchange.max_gap_s = verdict.max_gap_s if ran_to_its_end else timing.max_gap_until(monotonic())
        return verdict

    def end_if_whole(self, cut: Cut | None) -> bool:
        """For a request that was ended: whether the client has a whole answer all the same."""
        if cut is None:
            return True
        if not (self.feed and cut.delivered and self.between_events):
            return False
        observer = self.feed.observer
        if observer.stream is None or observer.stream.end_at is None or observer.unfinished:
            return False
        # Only the framing is missing, and a client that reads on to the last chunk must not raise.
        self.sink.end(())
        return True
