"""Finds requests among the live ones and in the history: by an id, or by time, caller and outcome."""

from time import time

import msgspec

from proxy.capture.captures import Captures
from proxy.exchange import JsonObject, Query
from proxy.handover.all_requests import AllRequests
from proxy.relay.headers import request_id_from
from proxy.report import answers
from proxy.report.accounts import account_of
from proxy.report.answers import MAX_FOUND, Matches, ids_in
from proxy.report.history import History
from proxy.report.history_file import HistoryError
from proxy.worker.quarantine import Quarantine

_REPLACED = (
    " If a client sent this id, tailrace replaced it, since a request's id must be 1 to 128 ASCII characters "
    "with no space. The answer's X-Request-Id header has the new one."
)


class Lookup:
    """Its methods raise HistoryError if the file cannot be read."""

    def __init__(
        self, requests: AllRequests, history: History, captures: Captures, quarantine: Quarantine
    ) -> None:
        self._quarantine = quarantine
        self._requests = requests
        self._history = history
        self._captures = captures

    async def find(self, pasted: str) -> tuple[int, JsonObject]:
        """The status and the document for `GET /requests?id=`."""
        for wanted in ids_in(pasted):
            if (document := await self._find(wanted))["requests"]:
                return 200, document
        if request_id_from(wanted) != wanted:
            document["error"]["message"] += _REPLACED
        return 404, document

    async def search(self, query: Query, limit: int) -> JsonObject:
        found = sorted(await self._requests.search(query), key=lambda one: -one.exchange.started_at)
        live = [(one.exchange.started_at, answers.row_of(time(), one.exchange, one.row)) for one in found]
        document = await self._history.read(lambda store: answers.search(store, query, limit, live))
        return document | {"problem": self._history.problem}

    async def usage(self, since: float | None, until: float | None) -> JsonObject:
        await self._requests.flush_history()
        usage = await self._history.read(lambda store: store.usage(since, until))
        return msgspec.structs.asdict(usage) | {"problem": self._history.problem}

    async def release(self, pasted: str) -> int:
        """By the id of any request that had the body. Returns how many bodies are let in again."""
        for wanted in ids_in(pasted):
            if released := self._quarantine.release({wanted}):
                return released
            refused = {exchange.quarantined_as for _, exchange in (await self._matches(wanted)).ended}
            if released := self._quarantine.release(set(filter(None, refused))):
                return released
        return 0

    async def _matches(self, wanted: str) -> Matches:
        return await self._history.read(lambda store: Matches.of(store, wanted))

    async def _find(self, wanted: str) -> JsonObject:
        # In this order, one that ends meanwhile is found twice and not missed.
        live = await self._requests.find(wanted)
        try:
            matches = await self._matches(wanted)
        except HistoryError:
            if not live:
                raise
            matches = Matches([], [], {})  # `cancel` must work whatever the disk does
        ended, changes = matches.ended, matches.changes_with(self._history.worker_changes())
        starts = {exchange.started_at for _, exchange in ended}
        live = [one for one in live if one.exchange.started_at not in starts]
        is_partial, live = len(live) + len(ended) > MAX_FOUND, live[:MAX_FOUND]
        found = [account_of(time(), one.exchange, changes, one.row) for one in live]
        shown = ended[: MAX_FOUND - len(live)]
        captures = await self._captures.describe([exchange for _, exchange in shown])
        for record, capture in zip(shown, captures, strict=True):
            culprit = self._quarantine.describe_request(record[1])
            found.append(account_of(*record, changes, culprit=culprit) | {"capture": capture})
        return matches.document(wanted, found, more=is_partial, problem=self._history.problem)
