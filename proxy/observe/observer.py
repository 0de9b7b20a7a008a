"""One answer's observer: bytes and times in, a verdict out. It never raises."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import msgspec

from proxy.observe.asked import Asked
from proxy.observe.budget import STEP_BYTES, TURN_BYTES, Allowance, Budget, Work
from proxy.observe.dialects import READERS
from proxy.observe.findings import Finding, Findings
from proxy.observe.plain import GATEWAY_STATUSES, ErrorBody, GatewayErrorBody, PlainBody, VectorsBody
from proxy.observe.reader import ReportedError
from proxy.observe.rules import (
    COMPRESSED_STREAM,
    FINISH_MISSING,
    HTTP10_HOP,
    OBSERVER_FAILED,
    STREAM_MODE_MISMATCH,
)
from proxy.observe.stream import EventStream
from proxy.observe.text import STOPPED_LOOP_CHARACTERS
from proxy.observe.timing import Timing


@dataclass(frozen=True, slots=True)
class Policy:
    """What the observers of one process share."""

    ignored: Collection[str] = ()
    budget: Budget = field(default_factory=Budget)
    on_gaps: Callable[[Sequence[float]], object] = len
    """Is given the gaps between output events."""


class Answer(msgspec.Struct, frozen=True, gc=False):
    """What the head says."""

    status: int
    event_stream: bool
    compressed: bool = False
    http10_peer: bool = False


@dataclass(frozen=True, slots=True)
class Cut:
    """Why the body stopped before its framing ended it."""

    outcome: str
    reason: str
    delivered: bool = True
    """Whether the client had taken all that was observed."""


BROKEN = Cut("truncated", "upstream_closed")


class Verdict(msgspec.Struct, gc=False):
    """How an answer ended, with its findings, counts and times."""

    outcome: str
    reason: str | None
    dialect: str | None
    events: int | None
    findings: list[Finding]
    finish_reasons: list[str]
    input_tokens: int | None
    output_tokens: int | None
    error: ReportedError | None
    wait_s: float | None
    """From `sent_at` to the first output."""
    max_gap_s: float | None
    per_token_s: float | None
    cut_short: bool = False
    """Whether the outcome is that of the cut, as the answer had neither failed nor been whole before it."""
    read_whole: bool = True
    """False if a limit kept some of the answer from the rules."""
    response_id: str | None = None
    cached_tokens: int | None = None
    looks_broken: bool = False


class Observer:
    __slots__ = (
        "_allowance",
        "_backlog",
        "_body",
        "_findings",
        "_reader",
        "_status",
        "failure",
        "in_turns",
        "stream",
        "timing",
    )

    def __init__(self, policy: Policy, asked: Asked, answer: Answer, sent_at: float = 0.0) -> None:
        self._status = answer.status
        self.in_turns = False
        """Whether a call may leave work undone, which its caller must then finish with `take_turn`."""
        self._backlog: list[Work[None]] = []
        self._findings = findings = Findings(policy.ignored)
        self._allowance = Allowance(policy.budget)
        self._reader = READERS[asked.dialect](asked, findings, self._allowance)
        self.timing = Timing(findings, sent_at, policy.on_gaps)
        self.failure: Exception | None = None
        self.stream: EventStream | None = None
        """None unless events are being read."""
        self._body: EventStream | PlainBody | VectorsBody | None = None
        try:
            self._begin(asked, answer)
        except Exception as error:  # noqa: BLE001  # as in `take_turn`
            self._detach(error)

    def _begin(self, asked: Asked, answer: Answer) -> None:
        reader, findings = self._reader, self._findings
        if answer.status >= 400:
            self._body = GatewayErrorBody(reader) if answer.status in GATEWAY_STATUSES else ErrorBody(reader)
        if not 200 <= answer.status < 300:
            return
        if asked.stream is not None and asked.stream != answer.event_stream:
            findings.fire(STREAM_MODE_MISMATCH)
        if answer.event_stream and answer.http10_peer:
            findings.fire(HTTP10_HOP)
        if answer.event_stream and answer.compressed:
            findings.fire(COMPRESSED_STREAM)
        elif answer.event_stream:
            self._body = self.stream = EventStream(reader, self.timing)
        elif answer.compressed or answer.status != 200:
            return
        elif asked.dialect or asked.any_dialect:
            self._body = PlainBody(reader)
        elif asked.wants_vectors:
            self._body = VectorsBody(reader)

    @property
    def response_id(self) -> str | None:
        return (self._body.reader if self._body else self._reader).response_id

    @property
    def unfinished(self) -> bool:
        """Whether the answer has ended, by its own account, with something missing."""
        return self.failure is None and self._findings.truncating

    @property
    def lacks_finish(self) -> bool:
        return self.unfinished and FINISH_MISSING in self._findings.found

    @property
    def is_caught_in_loop(self) -> bool:
        """Whether a choice that is still being written has repeated itself for too long to stop."""
        if self.stream is None or (reader := self.stream.reader).error or reader.aborted:
            return False
        return reader.is_in_loop(STOPPED_LOOP_CHARACTERS) and not reader.finished

    @property
    def is_sound(self) -> bool:
        failed = self._body and (self._body.reader.error or self._body.reader.aborted)
        return self._status < 400 and not failed and not self.unfinished

    @property
    def is_behind(self) -> bool:
        """Whether work is left. Until it is done, all else tells only of the part that has been read."""
        return bool(self._backlog)

    def feed(self, payloads: Sequence[bytes], times: Sequence[float]) -> None:
        """Each payload comes with the time at which it was read. Both are kept while work is left."""
        try:
            if self._body:
                self._backlog.append(self._body.feed(payloads, times))
        except Exception as error:  # noqa: BLE001  # as in `take_turn`
            self._detach(error)
        self.take_turn()

    def end(self, *, clean: bool, saved: bool = False) -> None:
        """The body is over: `clean` if HTTP's framing says that it is whole."""
        try:
            if self._body:
                self._backlog.append(self._body.end(clean=clean, saved=saved))
        except Exception as error:  # noqa: BLE001  # as in `take_turn`
            self._detach(error)
        self.take_turn()

    def take_turn(self) -> None:
        done_bytes, backlog = 0, self._backlog
        try:
            while backlog:
                for size in backlog[0]:
                    done_bytes += STEP_BYTES + size
                    if done_bytes >= TURN_BYTES and self.in_turns:
                        return
                backlog.pop(0)
        except Exception as error:  # noqa: BLE001  # no fault of ours may reach the stream
            self._detach(error)

    def verdict(self, cut: Cut | None, lag_s: float | None = None) -> Verdict:
        """The last call, which gives up any work that is left.

        Without `lag_s`, the times were not real and the timing rules stay silent.
        """
        self._findings.skipped_events |= self.is_behind
        self._backlog.clear()
        self._allowance.close()
        reader = self._body.reader if self._body else self._reader
        stream, timing, found = self.stream, self.timing, self._findings.found
        if stream:
            reader.cut()
        if stream and cut:
            if cut.delivered and stream.end_at is not None:
                cut = None
            else:
                for rule in stream.end_rules:
                    found.pop(rule, None)
                if cut.delivered and cut.reason == "client_closed" and reader.finished:
                    cut = None
        if lag_s is not None:
            timing.end(lag_s, reader.width)

        outcome, reason, cut_short = "completed", None, False
        if self._status >= 400:
            outcome, reason = "http_error", http_error_reason(self._status)
        elif self._body and reader.error:
            outcome, reason = "failed", "inband_4xx" if reader.error.is_4xx else "inband_error"
        elif self._body and reader.aborted:
            outcome, reason = "failed", "engine_abort"
        elif cut:
            outcome, reason, cut_short = cut.outcome, cut.reason, True
        elif self.unfinished:
            outcome, reason = "truncated", "unfinished"
        verdict = Verdict(
            outcome,
            reason,
            reader.dialect,
            events=stream.splitter.events if stream else None,
            findings=list(found.values()),
            finish_reasons=reader.finish_reasons,
            input_tokens=reader.input_tokens,
            output_tokens=reader.output_tokens,
            error=reader.error,
            wait_s=timing.wait_s,
            max_gap_s=timing.max_gap_s if timing.outputs > 1 else None,
            per_token_s=timing.per_token_s((reader.output_tokens or 0) / reader.width),
            cut_short=cut_short,
            read_whole=not (self._findings.skipped_events or self._findings.skipped_text or self.failure),
            response_id=reader.response_id,
            cached_tokens=reader.cached_tokens,
            looks_broken=reader.looks_broken,
        )
        reader.close()
        return verdict

    def _detach(self, error: Exception) -> None:
        self.failure = error
        self._body = self.stream = None
        self._backlog.clear()
        self._allowance.close()
        self._findings.fire(OBSERVER_FAILED)


def http_error_reason(status: int) -> str:
    if status in (429, 503):
        return "worker_overloaded"
    return "worker_4xx" if status < 500 else "worker_5xx"
