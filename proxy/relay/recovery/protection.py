"""One request under RECOVER: what is kept for it, and the way from a lost worker to a second attempt."""

import asyncio
import copy
import functools
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

import msgspec
import structlog

from proxy.exchange import (
    NOT_ACCEPTED,
    WORKER_LOST,
    EndedError,
    Ending,
    Exchange,
    Recovery,
)
from proxy.gate.admission import Admission
from proxy.gate.bodies import BodyBudget, Kept
from proxy.observe.sse import DONE
from proxy.relay import headers
from proxy.relay.attempt import CONNECT_TIMEOUT_S, connect_to
from proxy.relay.events import MAX_HELD_BYTES, event_of
from proxy.relay.recovery import mark
from proxy.relay.recovery.guard import Guard
from proxy.relay.recovery.original import Original, UnsupportedError, may_repeat
from proxy.relay.recovery.peer import Peers
from proxy.relay.recovery.proof import Prover, Questions, RefusedError, Seam
from proxy.relay.recovery.second import Outgoing, SecondAttempt
from proxy.relay.recovery.splice import MismatchError, Splice
from proxy.relay.recovery.transcript import Transcript
from proxy.relay.recovery.weights import OTHER_WEIGHTS, Weights
from proxy.relay.request import Request
from proxy.relay.response import Response
from proxy.relay.response_reader import Parts
from proxy.relay.worker_request import WorkerRequest
from proxy.runtime.address import Address, TcpAddress
from proxy.runtime.tasks import within
from proxy.settings import PREFIX
from proxy.worker.table import Worker

log = structlog.get_logger()

_HEARTBEAT_S = 2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 10
_NO_FAULT_OF_THE_WORKER = (
    *("worker_4xx", "client_closed", "client_stall", "operator", "output_loop", "max_duration"),
)
_NO_ROOM = f"There was no room in {PREFIX}BODY_BUDGET to keep the request."
_TOO_LATE = f"No worker came within {PREFIX}RECOVER_TIMEOUT."
_LOST_AGAIN = "The second attempt failed too."
_PEER_CANNOT = "The instance there serves other weights, or cannot show that it would continue the text."
_OTHER_COMMAND = "The worker's command, environment or URL has changed, so it may be another model."


@dataclass(frozen=True, slots=True)
class RecoveryOptions:
    """What every protected request of one process shares."""

    url: Address | None
    timeout_s: float
    admission: Admission
    budget: BodyBudget
    peers: Peers
    url_prover: Prover = field(default_factory=Prover)
    """Apart from our own worker's, so that a URL that hangs holds up no proof there."""

    async def learn_weights(self, for_worker: WorkerRequest, model: str | None) -> None:
        """A dead worker shows nothing, so this comes before a stream.

        Without WORKER_API_KEY, only a client's key opens the list. And an adapter can change at any time.
        """
        listing = self.peers.workers.serving.listing
        is_known = listing == [] or any(model in (one.id, None) and not one.parent for one in listing or ())
        if not is_known and self.admission.worker_is_ready:
            key = headers.value_of(for_worker.headers, b"authorization") or b""
            await self.peers.workers.serving.models_for(key.decode() if key.isascii() else None)


class Protection:
    def __init__(
        self, request: Request, for_worker: WorkerRequest, response: Response, options: RecoveryOptions
    ) -> None:
        """It must be made while the body is still the client's own, before any prefill hand-off."""
        self._request, self._for_worker, self._response = request, for_worker, response
        self._options = options
        self._body = request.body.data
        self._kept = Kept(options.budget, self._forget)
        self._transcript = Transcript(for_worker.read(request.exchange, self._body).dialect, self._kept)
        self._guard = Guard(self._transcript, self._kept, self._on_doubt)
        self._withheld = Parts()
        self._second: SecondAttempt | None = None
        self._original: Original | None = None
        self._given = ""
        """The part of the client's text that the second attempt goes on from."""
        self.note_worker(options.peers.workers.serving)
        self._loss: Ending | None = None
        self._lost_at: float | None = None
        self._due_at = 0.0
        self._slot_wait: asyncio.Timeout | None = None
        self._has_interrupted = self._has_stood_down = False
        self._kept.add(len(self._body), already_charged=True)
        response.filters.insert(0, self._guard)

    @property
    def has_left_worker(self) -> bool:
        return self._lost_at is not None and not self._request.holds_slot

    def note_worker(self, worker: Worker) -> None:
        """The first attempt is about to go to it."""
        self._worker, self._launch, self._listing = worker, worker.launch, worker.listing

    def sweep(self) -> None:
        """A worker that could not continue the text is not waited for."""
        if (wait := self._slot_wait) and not wait.expired() and self._has_other_command():
            wait.reschedule(0)

    def take_loss(self, ending: Ending) -> bool:
        """The supervisor has given the worker up. Returns False if that ends this request."""
        if self._has_stood_down:
            return self._request.phase == "recovering"
        self._loss = self._loss or ending
        self._response.stop()
        self._interrupt()
        return True

    async def recover(self) -> None:
        """For an interrupted response. It returns with an attempt under way, or with the response ended."""
        request = self._request
        began_at = monotonic()
        self._due_at = began_at + self._options.timeout_s
        request.move("recovering")
        try:
            if await self._is_lost():
                self._lost_at = began_at
                await self._replace_attempt()
                return
        except UnsupportedError as unsupported:
            self._give_up("unsupported", str(unsupported))
        except TimeoutError:
            self._give_up("failed", _TOO_LATE)
        except EndedError:
            self._give_up("failed", "The next worker broke off while it was asked whether it can continue.")
        self._stand_down()
        if request.phase == "recovering":
            request.move("relaying" if self._response.has_head else "waiting")
        self._response.resume(self._withheld)
        self._release()
        if self._loss or self._lost_at is not None:
            self._response.end_unless_whole(self._loss or WORKER_LOST)

    def conclude(self, exchange: Exchange) -> None:
        """Once the outcome is decided."""
        second = self._second
        exchange.lost_worker_at = self._lost_at
        if self._lost_at is not None and exchange.recovery_s is None:
            exchange.recovery_s = monotonic() - self._lost_at
        if self._lost_at is None or exchange.recovery_reason:
            return
        # By the outcome and not the ending, since an SDK leaves at once when it gets the worker's error.
        if exchange.outcome != "completed" and exchange.reason not in _NO_FAULT_OF_THE_WORKER:
            stopped = "tailrace stopped first." if exchange.reason == "shutdown" else _LOST_AGAIN
            exchange.recovery, exchange.recovery_reason = "failed", (second and second.problem) or stopped
        elif exchange.outcome in ("cancelled", "timed_out") and not (second and second.has_answered):
            exchange.recovery = None  # it ended before anything had been recovered
        if second and second.is_at_tailrace:
            exchange.is_counted_by_peer = second.has_usage_of_its_own or exchange.output_tokens is None

    def close(self) -> None:
        self._guard.stand_down()
        self._kept.release()
        if self._second:
            self._second.close()

    def _forget(self) -> None:
        self._body = bytearray()
        self._transcript.give_up(_NO_ROOM)

    def _interrupt(self) -> None:
        if not self._has_interrupted:
            self._has_interrupted = True
            self._response.interrupt()

    def _stand_down(self) -> None:
        """The first attempt's last bytes stay here, for the client to get if nothing better comes."""
        if not self._has_stood_down:
            self._has_stood_down, self._withheld = True, self._guard.stand_down()
            self._response.filters.remove(self._guard)

    def _on_doubt(self) -> None:
        self._interrupt()
        if self._guard.withheld_bytes > MAX_HELD_BYTES:
            self._response.pause_worker()

    def _give_up(self, result: Recovery, reason: str) -> None:
        exchange = self._request.exchange
        exchange.recovery, exchange.recovery_reason, exchange.recovery_via = result, reason, None
        if self._second:
            self._second.close()

    def _time_left(self) -> asyncio.Timeout:
        return asyncio.timeout(self._due_at - monotonic())

    async def _is_lost(self) -> bool:
        guard, response = self._guard, self._response
        if response.has_whole_stream(clean=guard.has_ended_cleanly):
            return False
        if self._loss:
            return True
        # A busy worker's 503 sends nginx to the next replica, which must not wait for a second look.
        looks_twice = not (guard.head and guard.head.status == 503)
        async with self._time_left():
            is_lost = await self._worker.is_lost(looks_twice=looks_twice)
        return is_lost or self._loss is not None

    async def _replace_attempt(self) -> None:
        request, options = self._request, self._options
        self._response.stop()
        self._stand_down()
        self._leave_worker()
        result = self._plan()
        if result == "continued" and self._transcript.is_finished:
            request.exchange.recovery = result
            request.move("relaying")
            self._response.resume(Parts(payloads=[event_of(DONE)], trailers=()))
            return
        self._kept.pin()
        self._response.keep_alive_every(_HEARTBEAT_S)
        url, pause_s = options.url, _FIRST_PAUSE_S
        while True:
            status = await self._try_url(url) if url else None
            if url and status is None:
                break
            # A replica that is busy or restarting may yet be back before our own worker is.
            url = url if status in (429, 503) else None
            if not self._has_other_command():
                if await self._try_own_worker(pause_s if url else options.timeout_s):
                    break
            elif url:
                async with self._time_left():
                    await asyncio.sleep(pause_s)
            else:
                raise UnsupportedError(_OTHER_COMMAND)
            pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)
        request.exchange.recovery = result

    def _release(self) -> None:
        self._kept.release()
        self._body, self._original, self._withheld = bytearray(), None, Parts()
        self._given, self._transcript.text = "", bytearray()

    def _leave_worker(self) -> None:
        self._worker.evidence.trouble.set()
        self._options.admission.distrust()
        self._give_slot_back()

    def _give_slot_back(self) -> None:
        if self._request.holds_slot:
            self._request.holds_slot = False
            self._options.admission.release(self._request.exchange.caller)

    def _plan(self) -> Recovery:
        """Raises UnsupportedError, before any waiting, for all that the request and the transcript show."""
        for_worker, transcript = self._for_worker, self._transcript
        if not may_repeat(for_worker.method, self._request.exchange.route):
            raise UnsupportedError("The route may change the worker's state, so it is never repeated.")
        transcript.catch_up()
        if self._kept.is_evicted:
            raise UnsupportedError(_NO_ROOM)
        if self._response.start_over():
            return "retried"
        if obstacle := self._guard.obstacle or transcript.obstacle:
            raise UnsupportedError(obstacle)
        asked = for_worker.asked
        if asked.dialect == "responses" and Original(asked, self._body).flag("background"):
            raise UnsupportedError("A background response is stored in the worker, so it is never repeated.")
        if not transcript.has_events:
            return "retried"
        original = self._original = Original(asked, self._body)
        original.check_one_choice()
        if transcript.is_finished:
            if asked.include_usage and not transcript.has_last_usage:
                raise UnsupportedError("The answer was whole, but its usage was lost.")
        elif text := transcript.text.decode():
            original.check_can_go_on()
            if "\ufffd" in text:
                raise UnsupportedError("The text has a broken character, whose bytes are unknown.")
            self._given = original.point_to_go_on_from(text)
        elif transcript.has_tokens:
            original.check_asks_for_text_alone()
        return "continued"

    def _has_other_command(self) -> bool:
        """With no text to go on from, any worker may make the answer."""
        return bool(self._given) and not self._launch.starts_the_same_as(
            self._options.peers.workers.serving.launch
        )

    @property
    def _weights(self) -> Weights:
        return Weights.of(self._listing, self._request.exchange.model, self._launch)

    async def _try_url(self, url: Address) -> int | None:
        """Returns None if the attempt was taken, and else the status that says why not."""
        for_peer, seam = self._for_peer(url, has_text=False), None
        try:
            try:
                seam, body = await self._prepare(url, for_peer, is_away=True)
            except RefusedError as refused:
                if not self._original or (refused.status, b'"route"' in refused.body) != (404, True):
                    return refused.status
                for_peer = self._for_peer(url, has_text=True)
                beginning = mark.Beginning(self._given, self._weights)
                body = msgspec.json.encode(self._original.fields | {mark.TEXT_FIELD: beginning})
            second = await self._send(url, for_peer, body, seam, is_away=True)
        except UnsupportedError as unsupported:
            return self._pass_over_url(str(unsupported))
        except EndedError:
            return 503
        # A plain answer's head comes only when all of it is made.
        async with self._time_left() if self._response.is_stream else asyncio.timeout(None):
            status = await second.refusal
        if status is not None:
            self._request.move("recovering")
            self._request.exchange.recovery_s = self._request.exchange.recovery_via = None
        return self._pass_over_url(_PEER_CANNOT) if status == 409 else status

    def _pass_over_url(self, why: str) -> int:
        log.warning("recover_url_unfit", request_id=self._request.exchange.request_id, message=why)
        return 409

    async def _try_own_worker(self, wait_s: float) -> bool:
        request, options = self._request, self._options
        async with self._time_left():
            with suppress(TimeoutError):
                try:
                    async with asyncio.timeout(wait_s) as self._slot_wait:
                        await self._take_slot()
                finally:
                    self._slot_wait = None
            if self._has_other_command():
                self._give_slot_back()
            if not request.holds_slot:
                return False
            worker = self._worker = self._response.worker = options.peers.workers.serving
            # A dead engine's server lives on for a moment, and would waste the one attempt that is left.
            is_healthy = await worker.is_healthy()
        try:
            if is_healthy:
                address, for_worker = worker.address, self._for_second_attempt()
                seam, body = await self._prepare(address, for_worker, is_away=False)
                # Nothing would end an attempt at a worker that the supervisor has given up meanwhile.
                if options.admission.worker_is_ready and not worker.is_given_up:
                    await self._send(address, for_worker, body, seam, is_away=False)
                    return True
        except EndedError as ended:
            if ended.ending.status != 503:
                raise
        if request.holds_slot:
            self._leave_worker()
        return False

    async def _take_slot(self) -> None:
        await self._options.admission.enter_ahead(self._request.exchange.caller)
        self._request.holds_slot = True

    async def _prepare(
        self, address: Address, for_worker: WorkerRequest, *, is_away: bool
    ) -> tuple[Seam, bytes | bytearray]:
        if not self._original or not self._given:
            return Seam(), self._body
        exchange, options = self._request.exchange, self._options
        worker = Questions(address, for_worker, exchange.request_id, options.peers.lost_s)
        prover = options.url_prover if is_away else options.peers.prover
        async with self._time_left():
            proved = await prover.prove(self._original, self._given, worker)
            # Our own command loads the same weights again, but an attached worker is started by another.
            must_show_weights = is_away or not self._launch.template or self._listing is not None
            if must_show_weights and not self._weights.match(
                Weights.of(await worker.listing(), exchange.model)
            ):
                raise UnsupportedError(OTHER_WEIGHTS)
        return proved

    async def _send(
        self,
        address: Address,
        for_worker: WorkerRequest,
        body: bytes | bytearray,
        seam: Seam | None,
        *,
        is_away: bool,
    ) -> SecondAttempt:
        """Without a seam, the peer must report one."""
        exchange = self._request.exchange
        outgoing = Outgoing(for_worker.method, for_worker.head(exchange.request_id, len(body)), body, is_away)
        begin = functools.partial(self._begin_answer, seam)
        second = self._second = SecondAttempt(self._response, outgoing, begin)
        try:
            async with self._time_left():
                if not await within(CONNECT_TIMEOUT_S, connect_to(address, second.attempt)):
                    raise EndedError(NOT_ACCEPTED)
        except EndedError:
            second.close()
            raise
        exchange.recovery_s = monotonic() - (self._lost_at or 0)
        exchange.recovery_via = "url" if is_away else "worker"
        return second

    def _begin_answer(self, proved: Seam | None, reported: Seam | None) -> Splice | None:
        seam, splice = proved or reported, None
        if self._original:
            if seam is None or seam.trimmed_characters > len(self._given):
                raise MismatchError(f"{PREFIX}RECOVER_URL answered with no proof that it continues the text.")
            splice = Splice(self._original, self._transcript, self._given, seam)
        self._release()
        return splice

    def _for_second_attempt(self) -> WorkerRequest:
        for_worker = copy.copy(self._for_worker)
        if self._response.has_head:
            for_worker.replace_headers((), b"accept-encoding")  # we must read this answer
        return for_worker

    def _for_peer(self, url: Address, *, has_text: bool) -> WorkerRequest:
        for_peer = self._for_second_attempt()
        marked = mark.for_request(self._options.peers.own_name(), has_text=has_text)
        # With nginx's own mark, a peer that once refused this request would repeat that refusal.
        for_peer.replace_headers([marked], b"x-tailrace-once")
        if isinstance(url, TcpAddress):
            for_peer.replace_headers([(b"Host", str(url).encode("idna"))], b"host")
        return for_peer
