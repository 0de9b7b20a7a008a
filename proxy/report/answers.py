"""The documents that answer questions about the past, from a running instance or from its file alone."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple

import msgspec

from proxy.exchange import EXPLANATIONS, Exchange, JsonObject, Query
from proxy.observe.asked import as_kept
from proxy.observe.rules import RULES
from proxy.report.accounts import NOTICED_WITHIN_S, outline_of
from proxy.report.log import level_of
from proxy.report.store import Finished, Reach, Store
from proxy.runtime.values import moment
from proxy.worker.lifecycle import StateChange

MAX_FOUND = 20
MAX_SEARCHED = 10_000
_CHANGES = 100
_QUOTES = "\"'`\u2018\u2019\u201c\u201d"
# The label is a whole word, since an id may itself be `job-id:7`.
_LABELLED = re.compile(
    rf"(?:^|[\s<>(,{{])[{_QUOTES}]?(?:x-request-id|request_id|response_id|id)[{_QUOTES}]?\s*[:=]\s*"
    r"""(?:(["'])(?P<quoted>\S+?)\1|(?P<plain>\S+))""",
    re.IGNORECASE,
)


def ids_in(pasted: str) -> list[str]:
    """As it is first, since quotes and commas can be part of an id. Then without what was copied with it."""
    found = _LABELLED.search(pasted)
    texts = [pasted, found["quoted"] or found["plain"]] if found else [pasted]
    bare = (text.removesuffix(",").strip(_QUOTES).strip() for text in texts)
    return list(dict.fromkeys([pasted, *filter(None, bare)]))


class BadQueryError(Exception):
    """Its text names the fault and the fix."""


def checked(query: Query) -> Query:
    """A misspelt name would find nothing, and so pass for good news."""
    outcomes = {part for name in EXPLANATIONS for part in (name, *name.split("/"))}
    for what, name, known in (("outcome", query.outcome, outcomes), ("finding", query.finding, RULES.keys())):
        if name is not None and name not in known:
            close = get_close_matches(name, known, cutoff=0.6) or sorted(
                one for one in known if "/" not in one
            )
            raise BadQueryError(f"No {what} has this name. Try: {', '.join(close)}.")
    if not all(0 <= at < 2**37 for at in (query.since, query.until) if at is not None):
        raise BadQueryError("A time must lie between the years 1970 and 6000.")
    if query.since and query.until and query.until < query.since:
        raise BadQueryError(
            f"The range ends at {moment(query.until)}, before its start at {moment(query.since)}."
        )
    return msgspec.structs.replace(query, user=query.user and as_kept(query.user))


class Matches(NamedTuple):
    """For one id."""

    ended: list[Finished]
    changes: list[StateChange]
    reach: dict[str, Reach]

    @classmethod
    def of(cls, store: Store, wanted: str) -> "Matches":
        ended = store.search(Query(wanted), MAX_FOUND + 1)
        around = (store.events("worker", StateChange, _CHANGES, at + NOTICED_WITHIN_S) for at, _ in ended)
        return cls(ended, [change for changes in around for change in changes], store.reach())

    def changes_with(self, latest: Iterable[StateChange]) -> list[StateChange]:
        """Oldest first. Only those in memory have the worker's own words."""
        return sorted({one.at: one for one in (*self.changes, *latest)}.values(), key=lambda one: one.at)

    def document(
        self, wanted: str, accounts: list[JsonObject], *, more: bool, problem: str | None = None
    ) -> JsonObject:
        document: JsonObject = {"id": wanted, "requests": accounts, "more": more, "history": self.reach}
        if not accounts:
            known = f"The history may lack some. {problem}" if problem else self._reach_in_words()
            advice = "Search the log for the id, since each request has a line there."
            document["error"] = {"message": f"No request has this id. {known} {advice}"}
        return document

    def _reach_in_words(self) -> str:
        requests, failures = self.reach["requests"], self.reach["failures"]
        if not requests.count:
            return "The history is new, and no request has been relayed since it began."
        words = f"The history goes back to {moment(requests.since or failures.since or 0)}"
        if failures.since and failures.since < (requests.since or 0):
            return f"{words}, and to {moment(failures.since)} for requests that went wrong."
        return f"{words}."


def row_of(at: float, exchange: Exchange, live: JsonObject | None = None) -> JsonObject:
    return outline_of(at, exchange, live) | {"level": level_of(exchange)}


def search(store: Store, query: Query, limit: int, live: list[tuple[float, JsonObject]]) -> JsonObject:
    """`live` has each open request's `started_at` and row. The rows are encoded here, off the event loop."""
    ended = store.search(query, limit + 1)
    starts = {exchange.started_at for _, exchange in ended}
    rows = [row for started_at, row in live if started_at not in starts] + [row_of(*one) for one in ended]
    return {
        "requests": [msgspec.Raw(msgspec.json.encode(row)) for row in rows[:limit]],
        "more": len(rows) > limit,
        "since": query.since,
        "until": query.until,
        "whole_since": store.whole_since(),
    }
