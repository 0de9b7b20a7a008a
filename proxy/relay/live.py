"""The live requests, as the supervisor reads and ends them, and as an operator sees and picks them."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from time import monotonic, time
from typing import Any

import msgspec

from proxy.exchange import OPERATOR, RESTART_CUT, WORKER_HUNG, WORKER_LOST, Ending, Exchange, Query
from proxy.gate.admission import Admission
from proxy.gate.victims import Candidate
from proxy.relay.pool import Pool
from proxy.relay.request import Request
from proxy.runtime.tasks import Changes, within
from proxy.worker.evidence import RequestKind
from proxy.worker.lifecycle import Failure
from proxy.worker.table import Worker

FINAL_BYTES_WAIT_S = 0.25
_ENDING_BY_FAILURE = {"hung": WORKER_HUNG, "operator": RESTART_CUT}
MAX_LISTED = 500
_MAX_FOUND = 50
_MAX_POOLS = 8
_Record = tuple[float, Exchange]
_WHY = {
    "cap": "its caller is at its cap",
    "slots": "all slots are taken",
    "not_ready": "the worker is not ready",
    "preempted": "it gave way to a better caller",
    "worker_full": "the worker's own queue is in use",
}


class Listing(msgspec.Struct):
    live: int
    callers: list[tuple[str | None, int]]
    """Those with the most requests."""
    requests: list[dict[str, Any]]
    """The oldest."""
    queued: dict[str, int] = {}
    """By caller."""

    def join(self, others: list["Listing"]) -> "Listing":
        parts, callers, queued = [*others, self], Counter[str | None](), Counter[str]()
        for part in parts:
            callers.update(dict(part.callers))
            queued.update(part.queued)
        requests = sorted((row for part in parts for row in part.requests), key=lambda row: -row["age_s"])
        return Listing(
            sum(part.live for part in parts),
            callers.most_common(MAX_LISTED),
            requests[:MAX_LISTED],
            dict(queued.most_common(MAX_LISTED)),
        )


class Found(msgspec.Struct):
    """A live request's record so far, and its row in the listing."""

    exchange: Exchange
    row: dict[str, Any]


class Selection(msgspec.Struct):
    """The live requests that fit all that is given. Clients choose their ids, so several may share one."""

    request_id: str | None = None
    client: str | None = None
    key: str | None = None

    def fits(self, exchange: Exchange) -> bool:
        return (
            exchange.reported
            and self.request_id in (None, exchange.request_id)
            and self.client in (None, exchange.caller)
            and (self.key is None or self.key == _key(exchange))
        )


class LiveRequests:
    """Those of this relay, oldest first, and the idle connections that finished ones have left."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._all: dict[Request, bool] = {}
        """With whether each counts as use of the worker."""
        self._finishes = Changes()
        self._used_at = float("-inf")
        self._pools: dict[int, Pool] = {}

    def add(self, request: Request) -> None:
        self._all[request] = request.exchange.reported

    def set_use(self, request: Request, *, is_use: bool) -> None:
        """One that is no use neither keeps the worker awake nor wakes it by being open."""
        if request in self._all:
            self._all[request] = is_use

    def remove(self, request: Request) -> None:
        if self._all.pop(request) and request.exchange.queue_s is not None:
            self._used_at = monotonic()
        self._finishes.announce()

    def pool_for(self, worker: Worker) -> Pool:
        if (pool := self._pools.get(worker.id)) is None:
            pool = self._pools[worker.id] = Pool()
            if len(self._pools) > _MAX_POOLS:
                self._pools.pop(min(self._pools)).close()
        return pool

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._all))

    def __len__(self) -> int:
        return len(self._all)

    # For the supervisor and the drain.

    def awaiting_first_token(self) -> int:
        return sum(request.awaits_first_token for request in self._all)

    def any_admitted(self) -> bool:
        """A restart does not wait for those that have left the worker. They may be waiting for it."""
        is_restarting = self._admission.is_restarting
        return any(request.admitted and not (is_restarting and request.is_away) for request in self._all)

    def continuable(self) -> int | None:
        """The slots of those that a restart would cut, or None unless the next worker would continue all."""
        at_risk = [request for request in self._all if request.admitted and not request.is_away]
        can_all = all(request.recovery and request.recovery.could_continue for request in at_risk)
        return sum(request.slots for request in at_risk) if can_all else None

    def workers_in_use(self) -> set[int]:
        at_work = (one.attempt for one in self._all if one.phase in ("connecting", "waiting", "relaying"))
        return {attempt.worker.id for attempt in at_work if attempt and attempt.worker}

    def is_waiting(self, worker_id: int) -> bool:
        return any(request.waits_on_worker for request in self._at(worker_id))

    def silences(self, worker_id: int, then: float) -> dict[RequestKind, float]:
        since: dict[RequestKind, float] = {}
        for request in self._at(worker_id):
            if request.response and request.response.is_silent_since(then) and request.waits_on_worker:
                kind: RequestKind = "stream" if request.is_stream else "plain"
                since[kind] = min(request.response.heard_at, since.get(kind, float("inf")))
        return since

    def used_at(self) -> float:
        return monotonic() if any(self._all.values()) else self._used_at

    def on_healthy(self, asked_at: float) -> None:
        self._admission.trust(asked_at)

    def note_losses(self, worker_id: int) -> None:
        for request in self._at(worker_id):
            if request.phase != "flushing":
                request.note_loss()

    async def end_all(self, worker_id: int, failure: Failure) -> None:
        if pool := self._pools.get(worker_id):
            pool.close()
        if failure.reason == "exit":
            # What it wrote as it died, such as vLLM's error events, may still be in the sockets.
            await within(FINAL_BYTES_WAIT_S, self._finishes.until(lambda: not self.is_waiting(worker_id)))
        for request in self._at(worker_id):
            if request.attempt and request.phase != "flushing":
                request.attempt.lose(_ENDING_BY_FAILURE.get(failure.reason, WORKER_LOST))

    def clear_for_restart(self) -> None:
        for request in self:
            if not request.admitted or request.is_away:
                continue
            if request.attempt and request.phase != "flushing":
                request.attempt.lose(RESTART_CUT)
            else:
                request.end(RESTART_CUT)

    def end_admitted(self, ending: Ending) -> None:
        for request in self:
            if request.admitted:
                request.end(ending)

    def turn_peers_away(self) -> None:
        """For when the worker is out of service. The senders of these have other places to try."""
        for request in () if self._admission.on_demand else self:
            if (
                request.step == "queued"
                and request.for_worker
                and request.for_worker.recovery_mark is not None
            ):
                request.end(self._admission.not_ready)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _at(self, worker_id: int) -> Iterator[Request]:
        for request in self:
            if request.attempt and request.attempt.worker and request.attempt.worker.id == worker_id:
                yield request

    # For a better caller.

    def best_without_output(self, sent_by: float, *, plain_since: float) -> int | None:
        """The best priority among those that the worker has had since then, and has not begun to answer."""
        best, priority_of = None, self._admission.priority_of
        for request in self._all:
            priority = priority_of(request.exchange.caller)
            if (best is None or priority < best) and request.sent_at and request.sent_at <= sent_by:
                is_waiting = (
                    request.awaits_first_token
                    if request.exchange.stream
                    else request.phase == "waiting" and request.sent_at > plain_since
                )
                best = priority if is_waiting else best
        return best

    def candidates(self, priority: int) -> list[Candidate]:
        callers, found = self._admission.callers, []
        for request in self._all:
            caller, recovery = request.exchange.caller, request.recovery
            if not (recovery and request.holds_slot and callers.yields_to(caller, priority)):
                continue
            loss_s = 0 if recovery.is_preempted else recovery.loss_if_preempted_s
            if loss_s is not None:
                has_output = (
                    bool(request.exchange.stream)
                    and request.events > request.events_before
                    and not request.awaits_first_token
                )
                facts = request.slots, request.sent_at or 0, loss_s, has_output, recovery.is_preempted
                found.append(Candidate(_key(request.exchange), callers.priority_of(caller), *facts))
        return found

    async def preempt(self, keys: list[str]) -> int:
        wanted = set(keys)
        chosen = [one.recovery for one in self._all if one.recovery and _key(one.exchange) in wanted]
        return sum(await asyncio.gather(*(recovery.preempt() for recovery in chosen)))

    # For an operator.

    def listing(self, client: str | None) -> Listing:
        live, now = [request for request in self._all if request.exchange.reported], monotonic()
        callers = Counter(_caller(request.exchange) for request in live)
        queued = Counter(request.exchange.caller for request in live if _waits_for_slots(request))
        listed = live if client is None else [one for one in live if _caller(one.exchange) == client]
        rows = [self._describe(request, now) for request in listed[:MAX_LISTED]]
        return Listing(len(live), callers.most_common(MAX_LISTED), rows, dict(queued.most_common(MAX_LISTED)))

    def find(self, wanted: str) -> list[Found]:
        def has_id(request: Request) -> bool:
            feed = request.response and request.response.feed
            return request.exchange.reported and wanted in (
                request.exchange.request_id,
                feed and feed.response_id,
            )

        return list(map(self._as_found, islice(filter(has_id, self), _MAX_FOUND)))

    def search(self, query: Query) -> list[Found]:
        """The newest."""
        at = time()
        fitting = (
            one for one in reversed(self._all) if one.exchange.reported and query.fits(at, _so_far(one))
        )
        return list(map(self._as_found, islice(fitting, MAX_LISTED)))

    def records(self, begun_by: float, known: dict[float, _Record]) -> dict[float, _Record]:
        """For the case of a crash. A record is made anew only when its request has reached another stage."""
        records = {}
        for request in self._all:
            exchange = request.exchange
            if exchange.started_at > begun_by or not exchange.reported or request.step == "finished":
                continue
            record = known.get(exchange.started_at)
            if not record or (record[1].ttft_s is None and _has_moved_on(request, record[1])):
                record = time(), _so_far(request)
            records[exchange.started_at] = record
        return records

    def cancel(self, selection: Selection) -> int:
        selected = [request for request in self if selection.fits(request.exchange)]
        for request in selected:
            request.end(OPERATOR)
        return len(selected)

    def _as_found(self, request: Request) -> Found:
        row = self._describe(request, monotonic())  # which has the feed read up to now
        return Found(msgspec.structs.replace(_so_far(request), events=row["events"]), row)

    def _describe(self, request: Request, now: float) -> dict[str, Any]:
        exchange, response = request.exchange, request.response
        stream = response.feed.observer.stream if response and response.feed else None
        events = request.events if stream else None
        waiting_for, because = request.waiting_for, None
        if waiting_for == "preempted":
            because = "preempted"
        elif _waits_for_slots(request):
            because = self._admission.why_waiting(exchange.caller, request.slots)
        return {
            "key": _key(exchange),
            "request_id": exchange.request_id,
            "client": _caller(exchange),
            "protocol": exchange.protocol,
            "path": exchange.path,
            "model": exchange.model,
            "age_s": round(now - exchange.started_at, 3),
            "slots": request.slots,
            "waiting_for": waiting_for,
            "bytes_out": response.bytes_out if response else 0,
            "events": events,
            "silent_s": round(max(0, now - response.heard_at), 3) if response and events else None,
            "waits_because": because,
            "why": _WHY.get(because or ""),
        }


def _waits_for_slots(request: Request) -> bool:
    return request.step in ("queued", "recovering") and not request.holds_slot


def _caller(exchange: Exchange) -> str | None:
    return exchange.caller or None


def _key(exchange: Exchange) -> str:
    """No other request has it, in this relay or in any other."""
    return f"{os.getpid()}-{exchange.started_at * 1e9:.0f}"


def _has_moved_on(request: Request, noted: Exchange) -> bool:
    exchange, feed = request.exchange, request.response.feed if request.response else None
    if feed and (feed.seen_id, feed.ttft_s) != (noted.response_id, noted.ttft_s):
        return True
    return (exchange.received_at, exchange.was_admitted) != (noted.received_at, noted.was_admitted)


def _so_far(request: Request) -> Exchange:
    """Only what is known without reading the stream's batch."""
    exchange = request.exchange
    copy = msgspec.structs.replace(
        exchange, duration_s=monotonic() - exchange.started_at, bytes_in=request.body.received_bytes
    )
    if request.response and (feed := request.response.feed):
        copy.response_id, copy.ttft_s = feed.seen_id, feed.ttft_s
        copy.bytes_out = request.response.bytes_out
    return copy
