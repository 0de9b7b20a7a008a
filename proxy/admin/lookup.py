"""Finds a request by its own id or its answer's, among the live ones and in the history."""

import re
from time import time

from proxy.capture.captures import Captures
from proxy.exchange import JsonObject
from proxy.handover.all_requests import AllRequests
from proxy.relay.headers import request_id_from
from proxy.report.accounts import account_of
from proxy.report.history import History, Reach
from proxy.runtime.values import moment
from proxy.worker.quarantine import Quarantine

MAX_FOUND = 20
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
_LABEL = re.compile(rf"^[{_QUOTES}]?(?:x-request-id|request_id|response_id|id)[{_QUOTES}]?\s*[:=]", re.I)
_REPLACED = (
    " If a client sent this id, tailrace replaced it, since a request's id must be 1 to 128 ASCII characters "
    "with no space. The answer's X-Request-Id header has the new one."
)


def _reach_in_words(requests: Reach, failures: Reach) -> str:
    if not requests.count:
        return "The history begins when tailrace starts, and no request has been relayed since."
    words = f"The history goes back to {moment(requests.since or 0)}"
    if failures.since and failures.since < (requests.since or 0):
        return f"{words}, and to {moment(failures.since)} for requests that went wrong."
    return f"{words}."


def _bare(pasted: str) -> str:
    return _LABEL.sub("", pasted).strip().removesuffix(",").strip(_QUOTES).strip()


class Lookup:
    def __init__(
        self, requests: AllRequests, history: History, captures: Captures, quarantine: Quarantine
    ) -> None:
        self._quarantine = quarantine
        self._requests = requests
        self._history = history
        self._captures = captures

    async def find(self, pasted: str) -> tuple[int, JsonObject]:
        """The status and the document for `GET /requests`. The id may come with its label or quotes."""
        # As it is first, since quotes and commas can be part of an id.
        status, document = await self._find(pasted)
        bare = _bare(pasted)
        return await self._find(bare) if status == 404 and bare not in ("", pasted) else (status, document)

    async def release(self, pasted: str) -> int:
        """By the id of any request that had the body. Returns how many bodies are let in again."""
        for wanted in (pasted, _bare(pasted)):
            refused = {exchange.quarantined_as for _, exchange in await self._history.find(wanted)}
            if released := self._quarantine.release({wanted, *filter(None, refused)}):
                return released
        return 0

    async def _find(self, wanted: str) -> tuple[int, JsonObject]:
        history = self._history
        # In this order, one that ends meanwhile is found twice and not missed.
        live = await self._requests.find(wanted)
        ended = await history.find(wanted)
        starts = {exchange.started_at for _, exchange in ended}
        live = [one for one in live if one.exchange.started_at not in starts]
        is_partial, live = len(live) + len(ended) > MAX_FOUND, live[:MAX_FOUND]
        changes = history.worker_changes()
        found = [account_of(time(), one.exchange, changes, one.row) for one in live]
        shown = ended[: MAX_FOUND - len(live)]
        captures = await self._captures.describe([exchange for _, exchange in shown])
        for record, capture in zip(shown, captures, strict=True):
            culprit = self._quarantine.describe_request(record[1])
            found.append(account_of(*record, changes, culprit=culprit) | {"capture": capture})
        reach = {kind: history.reach(kind) for kind in ("requests", "failures", "refusals")}
        document: JsonObject = {"id": wanted, "requests": found, "more": is_partial, "history": reach}
        if found:
            return 200, document
        message = (
            f"No request has this id. {_reach_in_words(reach['requests'], reach['failures'])} "
            "For an earlier one, search the log for the id: each request has a line there."
        )
        if request_id_from(wanted) != wanted:
            message += _REPLACED
        return 404, document | {"error": {"message": message}}
