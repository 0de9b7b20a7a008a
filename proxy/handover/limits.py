"""Holds MAX_INFLIGHT, MAX_QUEUE, CLIENTS and the budget across relays. With one relay, none of it runs."""

import asyncio
from typing import NoReturn

import msgspec

from proxy.gate.admission import Admission
from proxy.gate.bodies import BodyBudget
from proxy.runtime.callers import Callers
from proxy.runtime.ledger import Ledger
from proxy.runtime.tasks import Changes

_POLL_S = 0.004


class Limits(msgspec.Struct):
    max_inflight: int
    max_queue: int
    body_budget_bytes: int
    callers: Callers = msgspec.field(default_factory=Callers)


class SharedLimits:
    """The leading relay's limits count for all."""

    def __init__(self, admission: Admission, budget: BodyBudget, ledger: Ledger, changes: Changes) -> None:
        self._admission = admission
        self._budget = budget
        self._ledger = ledger
        self._changes = changes
        self.follows_leader = False

    def save(self) -> Limits:
        admission = self._admission
        return Limits(
            admission.max_inflight, admission.max_queue, self._budget.total_bytes, admission.callers
        )

    def restore(self, limits: Limits) -> None:
        if self.follows_leader:
            self._admission.max_inflight, self._admission.max_queue = limits.max_inflight, limits.max_queue
            self._budget.total_bytes = limits.body_budget_bytes
            self._admission.set_callers(limits.callers)

    def set_shared(self, shared: bool) -> None:
        ledger = self._ledger if shared else None
        self._admission.share_through(ledger)
        self._budget.share_through(ledger)
        self._changes.announce()

    async def feed_queue(self) -> NoReturn:
        """Nothing tells us when another relay frees a slot, so a queue has to look."""
        admission = self._admission
        while True:
            await self._changes.until(lambda: admission.is_shared and admission.queued)
            await asyncio.sleep(_POLL_S)
            admission.admit()
