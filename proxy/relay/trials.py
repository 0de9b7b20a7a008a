"""Lets the suspects of a crash into the next worker by turns, so that a second crash shows which it was.

The likeliest go last, each alone, while new requests wait. Any others go first, half of them at a time.
"""

import asyncio
import hashlib
from dataclasses import dataclass
from time import monotonic
from typing import NoReturn

from proxy.exchange import EndedError
from proxy.relay.attempt import Attempt
from proxy.relay.live import LiveRequests
from proxy.relay.recovery.signs import reports_failure
from proxy.relay.request import Request
from proxy.runtime.tasks import Changes, first, within
from proxy.worker.evidence import Standing
from proxy.worker.quarantine import SETTLE_S, Quarantine, Suspect
from proxy.worker.table import Worker

_THREAD_FROM_BYTES = 2 * 1024 * 1024
_GATHER_S = 0.1  # second attempts all come within this of a worker's start, and can then be ordered
_POLL_S = 0.01
_TURN_S, _LONGEST_TURN_S = 3, 48
_HOLD_S = 2
"""After this, the new requests that wait are let in between two turns."""
_RIVALS_S = 15
_MORE_EVENTS, _FEW_EVENTS = 8, 32
_MORE_S, _MORE_FOR_A_STREAM_S = 2, 30


@dataclass(eq=False, slots=True)
class _Entrant:
    request: Request
    attempt: Attempt | None
    worker: Worker
    suspect: Suspect
    ticket: asyncio.Future[None]

    @property
    def is_at_work(self) -> bool:
        request = self.request
        return request.attempt is self.attempt and not request.is_lost

    @property
    def is_past_its_point(self) -> bool:
        """A stream that goes on is a new request to the engine, which may count a few tokens afresh."""
        had = self.suspect.events
        return self.request.events >= had + _MORE_EVENTS + (had if had <= _FEW_EVENTS else 0)

    @property
    def reach_s(self) -> float:
        """When it is past its point without events to show that."""
        return 2 * self.suspect.had_s + (_MORE_FOR_A_STREAM_S if self.request.is_stream else _MORE_S)

    @property
    def turn_s(self) -> float:
        """How long it may keep others waiting. A slow killer would otherwise never be caught."""
        suspect = self.suspect
        return float(min(_TURN_S * 4 ** min(suspect.crashes - 1 + suspect.in_dump // 2, 4), _LONGEST_TURN_S))


class Trials:
    def __init__(
        self, quarantine: Quarantine, live: LiveRequests, changes: Changes, stall_timeout_s: float
    ) -> None:
        """`changes` announces when a worker is given up."""
        self.quarantine, self._live, self._changes = quarantine, live, changes
        self._hang_verdict_s = 2.5 * stall_timeout_s
        self._arrivals = Changes()
        self._waiting: dict[_Entrant, None] = {}
        self._held: list[asyncio.Future[None]] = []
        self._holding_since: float | None = None
        self._let_in_at = float("-inf")

    # For a request's task.

    async def screen(self, request: Request) -> None:
        """Gives the request its digest, and refuses a culprit."""
        data, digest = request.body.data, hashlib.sha256(request.exchange.route.encode())
        if len(data) < _THREAD_FROM_BYTES:
            digest.update(data)
        else:
            await asyncio.to_thread(digest.update, data)
        request.digest = name = digest.hexdigest()[:32]
        if name in self.quarantine.culprits:
            self._refuse(request, name)
            raise EndedError(self.quarantine.refusal_of(name))

    def delays(self, request: Request) -> bool:
        return request.digest in self.quarantine.suspects or bool(self._holding_since and request.digest)

    async def wait_for_turn(self, request: Request, worker: Worker) -> None:
        """It also returns when that worker is given up."""
        ticket: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        request.standing = "waiting"
        if suspect := self.quarantine.suspects.get(request.digest or ""):
            self._waiting[_Entrant(request, request.attempt, worker, suspect, ticket)] = None
            if suspect.goes_alone:
                self._hold_others()
            self._arrivals.announce()
        else:
            self._held.append(ticket)
        await ticket
        if request.standing == "waiting":
            request.standing = "new"

    async def hold_start(self, request: Request, attempt: Attempt) -> None:
        """For a request on trial. If it kills the worker at once, its client can still be given a status."""

        def has_begun() -> bool:
            is_stream = attempt.head is not None and attempt.head.has_readable_events
            return not is_stream or any(b"data:" in payload for payload in attempt.held.payloads)

        await within(_TURN_S, attempt.hold_until(has_begun))
        head, sent = attempt.head, b"".join(attempt.held.payloads)
        is_error = head is not None and (
            head.status >= 500 or reports_failure(sent.partition(b"data:")[2].partition(b"\n")[0])
        )
        if attempt.worker and (is_error or attempt.held.broken):
            request.note_loss(was_told=is_error)
            await self.quarantine.until_judged(attempt.worker)

    # For everyone else.

    def end_culprits(self) -> None:
        """Wherever they are: on trial, in the queue, or at RECOVER_URL."""
        for request in self._live if self.quarantine.culprits else ():
            if (digest := request.digest) and digest in self.quarantine.culprits and not request.ending:
                self._refuse(request, digest)
                request.end(self.quarantine.refusal_of(digest))

    def _refuse(self, request: Request, digest: str) -> None:
        exchange, culprit = request.exchange, self.quarantine.culprits[digest]
        exchange.quarantined_as = culprit.request_id
        exchange.is_culprit = request.is_lost and exchange.request_id == culprit.last_request_id

    async def run(self) -> NoReturn:
        while True:
            await self._arrivals.until(lambda: self._waiting)
            worker = next(iter(self._waiting)).worker
            try:
                await first(self._try_all(worker), self._until_given_up(worker))
            finally:
                self._let_in(list(self._waiting), "new")
                self._let_others_in()

    # The turns.

    async def _until_given_up(self, worker: Worker) -> None:
        await self._changes.until(lambda: worker.is_given_up)

    async def _try_all(self, worker: Worker) -> None:
        await asyncio.sleep(_GATHER_S)
        while line := self._line():
            if unlikely := [one for one in line if not one.suspect.goes_alone]:
                self._let_others_in()
                await self._try(worker, unlikely[: (len(unlikely) + 1) // 2], "unproven")
                continue
            digest = line[0].request.digest
            alike = [one for one in line if one.request.digest == digest]
            if len(alike) == len(line) and self._has_rivals():
                self._let_others_in()
                await within(_RIVALS_S, self._until_no_rivals())
            if self._holding_since and monotonic() - self._holding_since > _HOLD_S:
                self._let_others_in()
            self._hold_others()
            await self._until_settled()
            await self._try(worker, alike, "on_trial")

    def _line(self) -> list[_Entrant]:
        """Those that still wait and are still suspects, the least likely first."""
        suspects = self.quarantine.suspects
        self._let_in(
            [one for one in self._waiting if one.ticket.done() or one.request.digest not in suspects],
            "passed",
        )
        return sorted(self._waiting, key=lambda one: one.suspect.likelihood)

    async def _try(self, worker: Worker, group: list[_Entrant], standing: Standing) -> None:
        # A worker that dies on every request, or is dying already, says nothing about these.
        is_proven = await worker.proves_working()
        if not is_proven:
            await self._until_alive(worker)
        self._let_in(group, standing if is_proven else "new")
        began_at, turn_s = monotonic(), max(one.turn_s for one in group)
        open_ones, has_doubts = group, False
        while open_ones and not has_doubts:
            await asyncio.sleep(_POLL_S)
            open_ones = [one for one in open_ones if not self._has_passed(one)]
            is_wanted = self._waiting or not all(ticket.done() for ticket in self._held)
            limit_s = max((one.reach_s for one in open_ones), default=0)
            is_over = monotonic() - began_at > (min(turn_s, limit_s) if is_wanted else limit_s)
            has_doubts = is_over or not any(one.is_at_work for one in open_ones)
        if open_ones:
            ran_s = monotonic() - began_at
            await self._until_alive(worker)
            for one in open_ones:
                if one.is_at_work and ran_s > one.reach_s:
                    self.clear(one.request)
                elif one.request.standing == "on_trial":
                    one.request.standing = "unproven"

    def _has_passed(self, one: _Entrant) -> bool:
        request = one.request
        if request.exchange.outcome == "completed" or (one.is_at_work and one.is_past_its_point):
            self.clear(request)
        return request.standing == "passed"

    def clear(self, request: Request) -> None:
        request.standing = "passed"
        self.quarantine.suspects.pop(request.digest or "", None)

    async def _until_alive(self, worker: Worker) -> None:
        """If it has died or hung, the turn lasts until the verdict, and nobody else is sent into that."""
        await within(self._hang_verdict_s, worker.until_alive())

    def _let_in(self, group: list[_Entrant], standing: Standing) -> None:
        for one in group:
            del self._waiting[one]
            if not one.ticket.done():
                one.request.standing = standing
                one.ticket.set_result(None)

    # Keeping others out of a trial.

    def _hold_others(self) -> None:
        self._holding_since = self._holding_since or monotonic()

    def _let_others_in(self) -> None:
        held, self._held, self._holding_since = self._held, [], None
        for ticket in held:
            if not ticket.done():
                self._let_in_at = monotonic()
                ticket.set_result(None)

    async def _until_settled(self) -> None:
        while True:
            sent = [request.sent_at for request in self._live if request.standing == "new" and request.digest]
            if (left_s := max([self._let_in_at, *filter(None, sent)]) + SETTLE_S - monotonic()) < 0:
                return
            await asyncio.sleep(min(left_s, 10 * _POLL_S) + _POLL_S)

    def _has_rivals(self) -> bool:
        """Whether a suspect whose turn was too short is about to be where it was at the crash."""
        now, suspects = monotonic(), self.quarantine.suspects
        return any(
            suspect.is_near_its_point(now + ahead_s - request.sent_at)
            for request in self._live
            if request.standing == "unproven" and request.sent_at
            if (suspect := suspects.get(request.digest or ""))
            for ahead_s in (0, SETTLE_S, SETTLE_S + _TURN_S)
        )

    async def _until_no_rivals(self) -> None:
        while self._has_rivals():  # noqa: ASYNC110  # it is time that they wait for
            await asyncio.sleep(10 * _POLL_S)
