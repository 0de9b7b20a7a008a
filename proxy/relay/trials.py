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
from proxy.worker.crashes import InDump
from proxy.worker.evidence import Standing
from proxy.worker.quarantine import PREFILL_S, Quarantine, Suspect
from proxy.worker.table import Worker

_THREAD_FROM_BYTES = 2 * 1024 * 1024
_GATHER_S = 0.1  # second attempts all come within this of a worker's start, and can then be ordered
_POLL_S = 0.01
_TURNS_S = (3, 12, 48)
_LIKELIEST, _SHORT_TURN_S = 3, 0.25
"""Only so many get a whole turn, since a plain answer shows no progress, and so uses all of its turn."""
_HOLD_S = 2
"""After this much of trials, the new requests that wait are let in between two turns."""
_RIVALS_S = 15
_MORE_FOR_A_STREAM_S = 30


def _digest(route: str, body: bytearray) -> str:
    # An upload's boundary is chosen anew each time that it is sent.
    if body[:2] == b"--" and (end := body.find(b"\r\n", 3, 200)) > 0:
        body = body.replace(body[:end], b"")
    digest = hashlib.sha256(route.encode())
    digest.update(body)
    return digest.hexdigest()[:32]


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
    def reach_s(self) -> float:
        """How long its turn lasts if nobody else waits."""
        return self.suspect.reach_s + (_MORE_FOR_A_STREAM_S if self.request.is_stream else 0)

    @property
    def turn_s(self) -> float:
        """How long it may keep others waiting. A slow killer would otherwise never be caught."""
        reasons = self.suspect.crashes + (self.suspect.in_dump is InDump.NEW)
        return _TURNS_S[min(reasons, len(_TURNS_S)) - 1]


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
        self._holds_others = False

    # For a request's task.

    async def screen(self, request: Request) -> None:
        """Gives the request its digest, and refuses a culprit."""
        route, data = request.exchange.route, request.body.data
        is_small = len(data) < _THREAD_FROM_BYTES
        request.digest = name = (
            _digest(route, data) if is_small else await asyncio.to_thread(_digest, route, data)
        )
        if name in self.quarantine.culprits:
            self._refuse(request, name)
            raise EndedError(self.quarantine.refusal_of(name))

    def delays(self, request: Request) -> bool:
        return request.digest in self.quarantine.suspects or bool(self._holds_others and request.digest)

    async def wait_for_turn(self, request: Request, worker: Worker) -> None:
        """It also returns when that worker is given up."""
        ticket: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        request.standing = "waiting"
        if suspect := self.quarantine.suspects.get(request.digest or ""):
            self._waiting[_Entrant(request, request.attempt, worker, suspect, ticket)] = None
            self._holds_others |= bool(suspect.turns_alone)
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

        await within(_TURNS_S[0], attempt.hold_until(has_begun))
        head, sent = attempt.head, b"".join(attempt.held.payloads)
        is_error = head is not None and (
            head.status >= 500 or reports_failure(sent.partition(b"data:")[2].partition(b"\n")[0])
        )
        if attempt.worker and (is_error or attempt.held.broken):
            request.note_loss(was_told=is_error)
            await self.quarantine.until_judged(attempt.worker)

    def acquit(self, request: Request) -> None:
        request.standing = "passed"
        self.quarantine.acquit(request.digest)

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
        tried_s = 0.0
        while line := self._line():
            if unlikely := [one for one in line if not one.suspect.turns_alone]:
                self._let_others_in()
                await self._try(worker, unlikely[: (len(unlikely) + 1) // 2], "unproven", _SHORT_TURN_S)
                continue
            alike = [one for one in line if one.request.digest == line[0].request.digest]
            # The last is the likeliest, and so is worth a wait for slow suspects that went before it.
            if len(alike) == len(line) and self._has_rivals("unproven"):
                self._let_others_in()
                await within(_RIVALS_S, self._until_no_rivals("unproven"))
            if tried_s > _HOLD_S:
                self._let_others_in()
                tried_s = 0
            self._holds_others = True
            await within(PREFILL_S + _GATHER_S, self._until_no_rivals("new"))
            # A question of the answer probe could kill a worker too.
            async with worker.answers.paused():
                began_at = monotonic()
                is_likely = len(line) - len(alike) < _LIKELIEST
                await self._try(worker, alike, "on_trial", line[0].turn_s if is_likely else _SHORT_TURN_S)
                tried_s += monotonic() - began_at

    def _line(self) -> list[_Entrant]:
        """Those that still wait and are still suspects, the least likely first."""
        suspects = self.quarantine.suspects
        free = [one for one in self._waiting if one.ticket.done() or one.request.digest not in suspects]
        self._let_in(free, "passed")
        return sorted(self._waiting, key=lambda one: one.suspect.likelihood)

    async def _try(self, worker: Worker, group: list[_Entrant], standing: Standing, turn_s: float) -> None:
        # A worker that dies on every request, or is dying already, says nothing about these.
        is_proven = await worker.proves_working()
        if not is_proven:
            await self._until_alive(worker)
        self._let_in(group, standing if is_proven else "new")
        if left := await self._watch_turn(group, turn_s):
            await self._until_alive(worker)
            group[0].suspect.turns_alone = max(0, group[0].suspect.turns_alone - 1)
            for one in left:
                if one.request.standing == "on_trial":
                    one.request.standing = "unproven"

    async def _watch_turn(self, group: list[_Entrant], turn_s: float) -> list[_Entrant]:
        """Returns those that have not passed. Time alone clears none, since a new worker is slower."""
        began_at = monotonic()
        while True:
            await asyncio.sleep(_POLL_S)
            for one in group:
                if one.is_at_work and one.request.events >= one.suspect.events_to_pass:
                    self.acquit(one.request)
            group = [one for one in group if one.request.standing != "passed"]
            limit_s = max((one.reach_s for one in group), default=0)
            if self._waiting or not all(ticket.done() for ticket in self._held):
                limit_s = min(limit_s, turn_s)
            if monotonic() - began_at > limit_s or not any(one.is_at_work for one in group):
                return group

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

    def _let_others_in(self) -> None:
        held, self._held, self._holds_others = self._held, [], False
        for ticket in held:
            if not ticket.done():
                ticket.set_result(None)

    def _has_rivals(self, standing: Standing) -> bool:
        """Of those that are worth a wait. A new stream may stay in the worker's own queue for long."""
        since = monotonic() - PREFILL_S if standing == "new" else 0
        for request in self._live:
            if request.standing == standing and request.digest:
                sent = request.as_casualty()
                if request.step == "connecting" or (
                    sent and sent.sent_at > since and self.quarantine.is_rival(sent)
                ):
                    return True
        return False

    async def _until_no_rivals(self, standing: Standing) -> None:
        await asyncio.sleep(0)  # for those that have just been let in
        while self._has_rivals(standing):  # noqa: ASYNC110  # it is mostly time that they wait for
            await asyncio.sleep(5 * _POLL_S)
