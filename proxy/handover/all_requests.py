"""The leading relay's view of every open request: its own, and those that old relays are finishing."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from time import monotonic
from typing import Any

import msgspec

from proxy.gate.admission import Admission
from proxy.handover.reports import Report
from proxy.handover.state import State
from proxy.relay.listing import Found, Listing, Selection, cancel_requests, find_requests, list_requests
from proxy.relay.relay import Relay
from proxy.runtime.channel import Channel
from proxy.runtime.tasks import Changes, within
from proxy.worker.evidence import RequestKind
from proxy.worker.lifecycle import Failure

_ANSWERS_S = 2  # the keeper waits for an old relay for half of this


class AllRequests:
    """The supervisor's `Traffic`. Of old relays it knows what they last reported, or asks them."""

    def __init__(
        self, own: Relay, admission: Admission, keeper: Channel, state: State, changes: Changes
    ) -> None:
        self.own = own
        self.evidence = own.evidence
        self._admission = admission
        self._keeper = keeper
        self._state = state
        self._changes = changes
        self.old: dict[int, Report | None] = {}
        """By pid. None until the first report."""

    def note(self, pid: int, report: Report) -> None:
        if pid in self.old:
            self.old[pid] = report
        evidence = self.evidence
        evidence.output_at = max(evidence.output_at, report.output_at)
        evidence.abandoned_at = max(evidence.abandoned_at, report.abandoned_at)
        for wait in report.abandoned:
            evidence.note_abandoned(*wait)
        evidence.used_at = max(evidence.used_at, report.used_at)
        if report.trouble:
            evidence.trouble.set()
        self._changes.announce()

    def in_old(self, read: Callable[[Report], int]) -> int:
        return sum(read(report) for report in self.old.values() if report)

    def by_label(self) -> tuple[Counter[str], Counter[str]]:
        """The requests that hold a slot and those that wait, by their callers' labels."""
        inflight, queued = map(Counter, self._admission.by_label())
        for report in filter(None, self.old.values()):
            inflight.update(report.inflight_by_label)
            queued.update(report.queued_by_label)
        return inflight, queued

    def __len__(self) -> int:
        return len(self.own) + self.in_old(lambda report: report.open_requests)

    def any_admitted(self) -> bool:
        """An old relay that has not yet heard of a closed gate may be letting one in."""
        # A request that has just been given a slot has no connection to the worker yet.
        return bool(self.own.any_admitted() or self._admission.inflight) or any(
            not report
            or report.any_admitted
            or report.inflight
            or not self._state.is_known_at(report.revision)
            for report in self.old.values()
        )

    async def until_none_admitted(self) -> None:
        await self._changes.until(lambda: not self.any_admitted())

    def is_queued(self) -> bool:
        return bool(self._admission.queued or self.in_old(lambda report: report.queued))

    def used_at(self) -> float:
        """A slot in an old relay is in use until we hear otherwise, however late its next report is."""
        return monotonic() if self.in_old(lambda report: report.inflight) else self.own.used_at()

    def is_waiting(self) -> bool:
        return self.own.is_waiting() or any(report and report.silences for report in self.old.values())

    def silent_since(self, then: float) -> set[RequestKind]:
        return {kind for kind, since in self.silences().items() if since <= then}

    def silences(self) -> dict[RequestKind, float]:
        oldest = self.own.silences()
        for report in filter(None, self.old.values()):
            for kind, since in report.silences.items():
                oldest[kind] = min(since, oldest.get(kind, since))
        return oldest

    def on_healthy(self, asked_at: float) -> None:
        self.own.on_healthy(asked_at)
        if self.old and not self._keeper.is_backed_up:
            self._keeper.send("ask_old", question={"ask": "trust", "asked_at": asked_at})

    async def end_all(self, failure: Failure) -> None:
        await self.own.end_all(failure)
        await self._ask_old("end_all", failure=asdict(failure))

    async def refresh(self) -> None:
        """So that a request which has ended in an old relay is counted by now."""
        await self._ask_old("report")

    async def listing(self, client: str | None) -> Listing:
        answers = await self._ask_old("list", client=client)
        return list_requests(self.own, client).join(msgspec.convert(answers, list[Listing]))

    async def find(self, wanted: str) -> list[Found]:
        """Whatever has ended in an old relay is in the history when this returns."""
        answers = filter(None, await self._ask_old("find", wanted=wanted))
        in_old = (one for answer in answers for one in msgspec.convert(answer, list[Found]))
        return [*find_requests(self.own, wanted), *in_old]

    async def cancel(self, selection: Selection) -> int:
        own = cancel_requests(self.own, selection)
        return own + int(sum(await self._ask_old("cancel", **msgspec.structs.asdict(selection))))

    async def _ask_old(self, ask: str, **fields: object) -> list[Any]:
        answers: list[Any] = []

        async def gather() -> None:
            answers.extend(await self._keeper.call("ask_old", question={"ask": ask, **fields}))

        if self.old:
            self._state.save()
            await within(_ANSWERS_S, gather())
        return answers
