"""One request under RECOVER: what is kept for it, and where its second attempt goes."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal, TypeVar

import msgspec
import structlog

from proxy.exchange import EndedError, Exchange
from proxy.gate.admission import Admission
from proxy.gate.bodies import BodyBudget, Kept
from proxy.observe.sse import DONE
from proxy.relay import headers
from proxy.relay.attempt import Attempt, End
from proxy.relay.body import JsonBody, Pieces, WorkerRequest
from proxy.relay.events import MAX_HELD_BYTES, Event, Stage
from proxy.relay.framing import Head, Received
from proxy.relay.recovery.continuation import Continuation, UnsupportedError, may_repeat
from proxy.relay.recovery.peers import TEXT_FIELD, Beginning, Peers, take_join
from proxy.relay.recovery.proof import PROOFS_AT_ONCE, Join, Questions, RefusedError, prove
from proxy.relay.recovery.splice import Splice
from proxy.relay.recovery.transcript import Transcript, reports_failure
from proxy.relay.recovery.weights import OTHER_WEIGHTS, Weights
from proxy.relay.request import Plan, Request
from proxy.relay.response import Response
from proxy.relay.turns import Turns
from proxy.runtime.address import Address, TcpAddress
from proxy.runtime.tasks import first, forever
from proxy.settings import PREFIX
from proxy.worker.evidence import LostTime
from proxy.worker.table import Worker, Workers

log = structlog.get_logger()

T = TypeVar("T")

_HEARTBEAT_S = 2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 10
_URL_PATIENCE_S = 3
"""How long a silent RECOVER_URL keeps a request that our own worker could take."""
# With these, RECOVER_URL has not run the request, or is not set up for it. Our own worker may still do so.
_NOT_TAKEN = frozenset({301, 302, 307, 308, 401, 403, 404, 405, 409, 413, 415, 421, 429, 503})
_NO_FAULT_OF_THE_WORKER = (
    "worker_4xx",
    "client_closed",
    "client_stall",
    "operator",
    "output_loop",
    "max_duration",
)
_NO_ROOM = f"There was no room in {PREFIX}BODY_BUDGET to keep the request."
_PEER_CANNOT = "The instance there serves other weights, or cannot show that it would continue the text."
_PEER_IS_OFF = f"The instance there has {PREFIX}RECOVER off, so it gave no proof that it continues the text."
_OTHER_COMMAND = "The worker's command, environment or URL has changed, so it may be another model."


class _FailedError(Exception):
    """Its text says why no second attempt was made."""


@dataclass(frozen=True, slots=True)
class RecoveryOptions:
    """What all the requests of one process share."""

    url: Address | None
    timeout_s: float
    admission: Admission
    budget: BodyBudget
    workers: Workers
    peers: Peers
    turns: Turns
    lost_s: LostTime
    url_proofs: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(PROOFS_AT_ONCE))
    """Apart from our own worker's, so that a URL that hangs holds up no proof there."""

    async def learn_weights(self, for_worker: WorkerRequest) -> None:
        """A dead worker shows nothing, so this comes before a stream.

        Without WORKER_API_KEY, only a client's key opens the list. And an adapter can change at any time.
        """
        worker, model = self.workers.serving, for_worker.asked.model
        is_base = any(model in (one.id, None) and not one.parent for one in worker.listing or ())
        if not is_base and worker.listing != [] and self.admission.worker_is_ready:
            key = headers.value_of(for_worker.headers, b"authorization") or b""
            await worker.models_for(key.decode() if key.isascii() else None)


class Recovery:
    def __init__(
        self, request: Request, for_worker: WorkerRequest, response: Response, options: RecoveryOptions
    ) -> None:
        self._request, self._for_worker, self._response = request, for_worker, response
        self._exchange, self._options = request.exchange, options
        self._body: JsonBody | None = request.read()
        self._kept = request.kept = Kept(options.budget, self._forget)
        self._transcript = Transcript(for_worker.asked.dialect, self._kept)
        self._kept.add(len(request.body.data), already_charged=True)
        self._worker = options.workers.serving
        self._listing = self._worker.listing
        """These two are the first attempt's."""
        # The rest is for after the loss.
        self._result: Literal["retried", "continued"] = "retried"
        self._continuation: Continuation | None = None
        self._given = ""
        """The part of the client's text that the second attempt goes on from."""
        self._join: Join | None = None
        """None if a peer is to report it."""
        self._splice: Splice | None = None
        self._url, self._pause_s, self._is_urls_turn = options.url, _FIRST_PAUSE_S, True
        self._due_at = self._left_at = self._urls_turn_ends_at = 0.0
        self._bytes_before: int | None = None
        """What the client had when a second attempt was taken."""
        self._is_at_peer = False
        self._problem: str | None = None

    @property
    def is_under_way(self) -> bool:
        return self._exchange.lost_worker_at is not None

    # The loop's calls, in their order.

    def note_sending(self, attempt: Attempt) -> float | None:
        """Returns how long a second attempt has been waited for."""
        exchange, now = self._exchange, monotonic()
        if exchange.lost_worker_at is None:
            self._worker = attempt.worker or self._worker
            self._listing, attempt.holds_doubts = self._worker.listing, True
            return None
        exchange.recovery, exchange.recovery_s = self._result, now - exchange.lost_worker_at
        exchange.recovery_via = "worker" if attempt.worker else "url"
        waited_s, self._left_at = now - self._left_at, now
        return waited_s

    async def wait_for_url(self, waiting: Coroutine[Any, Any, T], *, may_be_late: bool = False) -> T | None:
        """None if the time runs out, or if RECOVER_URL has had its turn and our own worker has a slot."""
        racing = first(waiting, self._take_slot_after_urls_turn())
        result = await self._request.wait(racing, unless=lambda: not may_be_late and self._is_late())
        if result:
            self._give_slot_back()
        return result

    async def look_at(self, attempt: Attempt, stages: list[Stage]) -> End | None:
        """Adds its stage, or says how the attempt has ended before any of it was relayed."""
        if self.is_under_way:
            return await self._look_at_second(attempt, stages)
        if (head := attempt.head) is None or head.status >= 500:
            return "lost"
        if head.has_readable_events and head.length is None:
            stages.append(self._transcript)
        # A plain answer is of no use to its client until it is whole, so until then it can be replaced.
        elif (
            not head.event_stream
            and 0 < (length := head.length or 0) <= MAX_HELD_BYTES
            and self._kept.add(length)
        ):
            body = await attempt.read_whole()
            # An engine that is told to stop aborts its requests, and their answers still come as a 200.
            if body is None or (self._transcript.dialect and head.status == 200 and reports_failure(body)):
                return "lost"
        else:
            self._transcript.give_up("The client has had the start of an answer that cannot be added to.")
        return None

    async def next_plan(self, attempt: Attempt, end: End) -> Plan | None:
        """None if the client is to get what the lost attempt has left."""
        try:
            if not self.is_under_way:
                if not await self._needs_second_attempt(attempt):
                    return None
            elif end == "lost":
                return None  # there is never a third
            else:
                self._note_not_taken(attempt)
            return await self._find_place()
        except UnsupportedError as unsupported:
            self._give_up("unsupported", str(unsupported))
        except _FailedError as failed:
            self._give_up("failed", str(failed))
        return None

    def conclude(self, exchange: Exchange) -> None:
        if exchange.lost_worker_at is None:
            return
        if exchange.recovery_s is None:
            exchange.recovery_s = monotonic() - exchange.lost_worker_at
        if exchange.recovery_reason:
            return
        splice, before = self._splice, self._bytes_before
        # By the outcome and not the ending, since an SDK leaves at once when it gets the worker's error.
        if exchange.outcome != "completed" and exchange.reason not in _NO_FAULT_OF_THE_WORKER:
            why = (
                "tailrace stopped first."
                if exchange.reason == "shutdown"
                else "The second attempt failed too."
            )
            exchange.recovery = "failed"
            exchange.recovery_reason = self._problem or (splice and splice.problem) or why
        elif exchange.outcome in ("cancelled", "timed_out") and before in (None, exchange.bytes_out):
            exchange.recovery = None  # it ended before anything had been recovered
        # The splice may end an answer before the peer's worker has told its usage.
        has_usage_there = splice is None or splice.has_usage or exchange.output_tokens is None
        exchange.is_counted_by_peer = self._is_at_peer and has_usage_there

    # Whether there is a second attempt.

    async def _needs_second_attempt(self, lost: Attempt) -> bool:
        request, response, transcript = self._request, self._response, self._transcript
        self._left_at = monotonic()
        self._due_at, request.step = self._left_at + self._options.timeout_s, "doubting"
        try:
            if response.lacks_nothing(is_clean=False) or not await self._has_lost_worker(lost):
                self._let_go()
                return False
        finally:
            transcript.catch_up()
            transcript.stop_watching()
        lost.close()
        self._exchange.lost_worker_at, request.step = self._left_at, "recovering"
        self._leave(self._worker)
        # A crash sends every stream here at once.
        await self._options.turns.take(len(self._body.data) if self._body else 0)
        self._result = self._retry_or_continue()
        if self._result == "continued" and transcript.is_finished:
            self._exchange.recovery = self._result
            lost.stages, lost.held = None, Received(payloads=[Event.of(DONE).raw], trailers=())
            return False
        self._kept.pin()
        response.heartbeat_s = min(response.heartbeat_s or _HEARTBEAT_S, _HEARTBEAT_S)
        return True

    async def _has_lost_worker(self, lost: Attempt) -> bool:
        """A dying worker and one that has only failed a request send the same error."""
        # A busy worker's 503 sends nginx to the next replica, which must not wait for a second look.
        looks_twice = not (lost.head and lost.head.status == 503)
        if lost.ending is None and await self._wait(
            self._worker.is_lost(looks_twice=looks_twice), lambda: lost.ending
        ):
            return True
        self._check_time()
        return lost.ending is not None

    def _retry_or_continue(self) -> Literal["retried", "continued"]:
        """Raises UnsupportedError, before any waiting, for all that the request and the transcript show."""
        asked, transcript = self._for_worker.asked, self._transcript
        if not may_repeat(self._for_worker.method, self._exchange.route):
            raise UnsupportedError("The route may change the worker's state, so it is never repeated.")
        if self._body is None:
            raise UnsupportedError(_NO_ROOM)
        if asked.dialect == "responses" and (asked.in_background or not asked.readable):
            raise UnsupportedError("A background response is stored in the worker, so it is never repeated.")
        if self._response.take_back():
            return "retried"
        if transcript.obstacle:
            raise UnsupportedError(transcript.obstacle)
        if not transcript.has_events:
            return "retried"
        continuation = self._continuation = Continuation(asked, self._body)
        continuation.check_one_choice()
        if transcript.is_finished:
            if asked.include_usage and not transcript.has_last_usage:
                raise UnsupportedError("The answer was whole, but its usage was lost.")
        elif text := transcript.text.decode():
            continuation.check_can_go_on()
            if "\ufffd" in text:
                raise UnsupportedError("The text has a broken character, whose bytes are unknown.")
            self._given = continuation.point_to_go_on_from(text)
        elif transcript.has_tokens:
            continuation.check_asks_for_text_alone()
        return "continued"

    # Where it goes.

    async def _find_place(self) -> Plan:
        """RECOVER_URL and our own worker take turns, since a busy replica may yet be back first."""
        while True:
            self._check_time()
            if self._url and self._is_urls_turn:
                self._urls_turn_ends_at = monotonic() + min(_URL_PATIENCE_S, self._options.timeout_s / 4)
                plan = await self.wait_for_url(self._plan_at_url(self._url))
            else:
                plan = await self._plan_at_own_worker()
            self._is_urls_turn = not self._is_urls_turn
            if plan:
                return plan

    async def _plan_at_url(self, url: Address) -> Plan | None:
        for_peer, has_text = self._for_second_attempt(), False
        # With nginx's own mark, a peer that once refused this request would repeat that refusal.
        for_peer.replace_headers([self._options.peers.mark(has_text=False)], b"x-tailrace-once")
        if isinstance(url, TcpAddress):
            for_peer.replace_headers([(b"Host", str(url).encode("idna"))], b"host")
        try:
            async with self._options.url_proofs:
                return Plan(url, None, for_peer, await self._prove(url, for_peer, shows_weights=True))
        except RefusedError as refused:
            has_text = refused.status == 404 and b'"route"' in refused.body
            if not has_text:
                self._note_refusal(refused.status)
        except UnsupportedError as unsupported:
            self._note_refusal(409, str(unsupported))
        except EndedError:
            self._note_refusal(503)
        if not (has_text and self._continuation):
            return None
        mark = self._options.peers.mark(has_text=True)
        for_peer.replace_headers([mark], mark[0].lower())
        fields = self._continuation.fields | {TEXT_FIELD: Beginning(self._given, self._weights)}
        self._join = None
        return Plan(url, None, for_peer, [msgspec.json.encode(fields)])

    async def _plan_at_own_worker(self) -> Plan | None:
        request, options = self._request, self._options
        until = monotonic() + (self._pause_s if self._url else options.timeout_s)
        self._pause_s = min(self._pause_s * 2, _LONGEST_PAUSE_S)
        if self._has_other_command():
            self._give_slot_back()
            if not self._url:
                raise UnsupportedError(_OTHER_COMMAND)
            await asyncio.sleep(min(until, self._due_at) - monotonic())
            return None
        if not request.holds_slot:
            await self._wait(self._take_slot(), lambda: self._has_other_command() or monotonic() >= until)
        if not request.holds_slot or self._has_other_command():
            self._give_slot_back()
            return None
        plan = await self._wait(self._plan_at(worker := options.workers.serving), lambda: worker.is_given_up)
        # Nothing would end an attempt at a worker that the supervisor has given up meanwhile.
        if plan and not worker.is_given_up:
            return plan
        self._leave(worker)
        return None

    async def _plan_at(self, worker: Worker) -> Plan | None:
        # A dead engine's server lives on for a moment, and would waste the one attempt that is left.
        if not await worker.is_healthy():
            return None
        for_worker = self._for_second_attempt()
        # Our own command loads the same weights again, but an attached worker is started by another.
        shows_weights = not worker.launch.template or self._listing is not None
        try:
            async with self._options.peers.proofs:
                body = await self._prove(worker.address, for_worker, shows_weights=shows_weights)
        except EndedError as ended:
            if ended.ending.status == 503:
                return None
            raise _FailedError(
                "The next worker broke off while it was asked whether it can continue."
            ) from None
        return Plan(worker.address, worker, for_worker, body)

    async def _prove(self, address: Address, for_worker: WorkerRequest, *, shows_weights: bool) -> Pieces:
        """Returns the second attempt's body."""
        self._join = Join()
        if not (self._continuation and self._given):
            return self._body.encode() if self._body else []
        questions = Questions(address, for_worker, self._exchange.request_id, self._options.lost_s)
        self._join, fields = await prove(self._continuation, self._given, questions)
        if shows_weights and not self._weights.match(
            Weights.of(await questions.listing(), self._exchange.model)
        ):
            raise UnsupportedError(OTHER_WEIGHTS)
        return [msgspec.json.encode(fields)]

    # Whether it was taken.

    async def _look_at_second(self, attempt: Attempt, stages: list[Stage]) -> End | None:
        if attempt.worker:
            await attempt.hold_until(lambda: attempt.head)
        elif not await self._is_taken_at_url(attempt):
            return "refused"
        self._bytes_before = self._response.bytes_out
        if (head := attempt.head) is None:
            return "lost"
        if self._response.head and not head.has_readable_events:
            self._problem = f"The second attempt got a {head.status}, and no readable stream."
            attempt.close()
            attempt.held = Received(broken=True)
            return "lost"
        head, reported = (head, None) if attempt.worker else take_join(head)
        attempt.held.heads, self._is_at_peer = () if self._response.head else (head,), reported is not None
        if self._continuation and (join := self._join or reported):
            stages.append(splice := Splice(self._continuation, self._transcript, self._given, join))
            self._splice = splice
        self._let_go()
        return None

    async def _is_taken_at_url(self, attempt: Attempt) -> bool:
        """A frozen or full replica may send a stream's head, and then nothing."""

        def has_answered() -> bool:
            head = attempt.head
            is_stream = head is not None and head.has_readable_events and self._objection_to(head) is None
            return any(b"data:" in payload for payload in attempt.held.payloads) if is_stream else bool(head)

        async def answered() -> bool:
            await attempt.hold_until(has_answered)
            return True

        # A plain answer's head comes only when all of it is made, which may take longer than a recovery.
        is_answered = await self.wait_for_url(answered(), may_be_late=not self._request.is_stream)
        if attempt.head and (objection := self._objection_to(attempt.head)):
            self._note_refusal(*objection)
            return False
        return bool(is_answered) and (has_answered() or attempt.held.is_over)

    def _objection_to(self, head: Head) -> tuple[int, str] | None:
        if head.status in _NOT_TAKEN:
            return head.status, _PEER_CANNOT
        join = self._join or take_join(head)[1]
        if head.status == 200 and (join is None or join.trimmed_characters > len(self._given)):
            return 409, _PEER_IS_OFF
        return None

    def _note_refusal(self, status: int, why: str = _PEER_CANNOT) -> None:
        if status == 409:
            log.warning("recover_url_unfit", request_id=self._exchange.request_id, message=why)
        if status not in (429, 503):
            self._url = None

    def _note_not_taken(self, attempt: Attempt) -> None:
        exchange = self._exchange
        exchange.recovery = exchange.recovery_s = exchange.recovery_via = None
        self._request.step = "recovering"
        attempt.close()
        if attempt.worker:
            self._leave(attempt.worker)

    async def _take_slot_after_urls_turn(self) -> None:
        """Work at the URL is given up only for a place where it can begin again at once."""
        await asyncio.sleep(self._urls_turn_ends_at - monotonic())
        await self._take_slot()
        if self._has_other_command():
            self._give_slot_back()
            await forever()

    # Small steps.

    async def _wait(self, waiting: Awaitable[T], unless: Callable[[], object]) -> T | None:
        return await self._request.wait(waiting, unless=lambda: self._is_late() or bool(unless()))

    def _is_late(self) -> bool:
        return monotonic() >= self._due_at

    def _check_time(self) -> None:
        if self._is_late():
            raise _FailedError(f"No worker came within {PREFIX}RECOVER_TIMEOUT.")

    def _has_other_command(self) -> bool:
        """With no text to go on from, any worker may make the answer."""
        serving = self._options.workers.serving
        return bool(self._given) and not self._worker.launch.starts_the_same_as(serving.launch)

    @property
    def _weights(self) -> Weights:
        return Weights.of(self._listing, self._exchange.model, self._worker.launch)

    def _for_second_attempt(self) -> WorkerRequest:
        for_worker = copy.copy(self._for_worker)
        if self._request.is_stream:
            for_worker.replace_headers((), b"accept-encoding")  # we must read this answer
        return for_worker

    async def _take_slot(self) -> None:
        await self._options.admission.enter_ahead(self._exchange.caller)
        self._request.holds_slot = True

    def _leave(self, worker: Worker) -> None:
        worker.evidence.trouble.set()
        self._options.admission.distrust()
        self._give_slot_back()

    def _give_slot_back(self) -> None:
        if self._request.holds_slot:
            self._request.holds_slot = False
            self._options.admission.release(self._exchange.caller)

    def _give_up(self, result: Literal["unsupported", "failed"], reason: str) -> None:
        exchange = self._exchange
        exchange.recovery, exchange.recovery_reason, exchange.recovery_via = result, reason, None
        self._let_go()

    def _forget(self) -> None:
        self._body = None
        self._transcript.give_up(_NO_ROOM)

    def _let_go(self) -> None:
        self._kept.release()
        self._body = self._continuation = None
        self._given, self._transcript.text = "", bytearray()
