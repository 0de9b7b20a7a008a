"""The history's format in SQLite, and what is asked of it. Every call blocks.

A row for each request would cost a small one a tenth more. So a *batch* holds the requests that ended within
a moment and have one caller and verdict. Its row is narrow and lists their ids and users, and a search reads
every row. Times are seconds since the epoch.
The names of `Exchange`'s fields are part of the format.
"""

import math
import sqlite3
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import msgspec

from proxy.exchange import Exchange, Query

T = TypeVar("T")
Finished = tuple[float, Exchange]
"""A request, and when it ended."""
Kind = Literal["answers", "failures", "refusals", "departures", "cancels"]
EventKind = Literal["worker", "relay_crash", "point"]

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"tlrc")
QUARTER_S = 900
"""Of an hour. Midnight falls on one in every zone."""
_LONGEST_DAY_S = 25 * 3600
# Of the budget. The rest is for the write-ahead log. Failures take from the answers down to a floor.
_SHARES = {"refusals": 0.04, "departures": 0.04, "cancels": 0.02, "sums": 0.06, "events": 0.02}
_ANSWERS_AND_FAILURES, _ANSWERS_FLOOR = 0.62, 0.16
_KEPT_CALLERS, _OTHERS = 100, "(others)"
_MAX_TOKENS = 2**40  # a worker may say anything, and SQLite's sums must not overflow

_COUNTS = "requests, input_tokens, output_tokens, uncounted"
_SUMMED = "sum(requests), sum(input_tokens), sum(output_tokens), sum(uncounted)"
SCHEMA = f"""
CREATE TABLE instance (address TEXT);

CREATE TABLE batches (
    id INTEGER PRIMARY KEY, kind TEXT, client TEXT, user TEXT, outcome TEXT, reason TEXT, findings TEXT,
    began_at REAL, first_at REAL, last_at REAL, {_COUNTS}, bytes, ids BLOB);

CREATE INDEX batches_by_kind ON batches (kind);

CREATE TABLE records (batch INTEGER PRIMARY KEY, requests BLOB);

CREATE TABLE sums (start, span, client TEXT, {_COUNTS}, PRIMARY KEY (start, span, client)) WITHOUT ROWID;

CREATE TABLE events (kind TEXT, at REAL, body BLOB, PRIMARY KEY (kind, at));

CREATE TABLE relays (number INTEGER PRIMARY KEY, seen_at REAL);

CREATE TABLE open_requests (relay, started_at REAL, record BLOB, PRIMARY KEY (relay, started_at));

CREATE TABLE sizes (kind TEXT PRIMARY KEY, bytes DEFAULT 0, requests DEFAULT 0, cut_at DEFAULT 0);

INSERT INTO sizes (kind)
    VALUES ('answers'), ('failures'), ('refusals'), ('departures'), ('cancels'), ('sums'), ('events');

CREATE TRIGGER batch_added AFTER INSERT ON batches BEGIN
    UPDATE sizes SET bytes = bytes + new.bytes, requests = requests + new.requests WHERE kind = new.kind;
END;

CREATE TRIGGER batch_removed AFTER DELETE ON batches BEGIN
    DELETE FROM records WHERE batch = old.id;
    UPDATE sizes SET bytes = bytes - old.bytes, requests = requests - old.requests,
        cut_at = max(cut_at, (old.outcome != 'rejected') * old.last_at) WHERE kind = old.kind;
END;

CREATE TRIGGER sum_added AFTER INSERT ON sums BEGIN
    UPDATE sizes SET bytes = bytes + length(new.client) + 30 WHERE kind = 'sums';
END;

CREATE TRIGGER sum_removed AFTER DELETE ON sums BEGIN
    UPDATE sizes SET bytes = bytes - length(old.client) - 30 WHERE kind = 'sums';
END;

CREATE TRIGGER event_added AFTER INSERT ON events WHEN new.kind != 'point' BEGIN
    UPDATE sizes SET bytes = bytes + length(new.body) + 50 WHERE kind = 'events';
END;

CREATE TRIGGER event_removed AFTER DELETE ON events WHEN old.kind != 'point' BEGIN
    UPDATE sizes SET bytes = bytes - length(old.body) - 50 WHERE kind = 'events';
END;

PRAGMA application_id = {APPLICATION_ID};

PRAGMA user_version = {FORMAT};
""".split("\n\n")
_ADD_TO_SUM = """ON CONFLICT DO UPDATE SET
    requests = requests + excluded.requests, uncounted = uncounted + excluded.uncounted,
    input_tokens = input_tokens + excluded.input_tokens,
    output_tokens = output_tokens + excluded.output_tokens
"""
_encode = msgspec.json.Encoder().encode


class Counts(NamedTuple):
    requests: int
    input_tokens: int
    output_tokens: int
    uncounted: int

    @classmethod
    def of(cls, exchanges: list[Exchange]) -> "Counts":
        own = [one for one in exchanges if not one.is_counted_by_peer]
        return cls(
            len(exchanges),
            min(sum([one.input_tokens or 0 for one in own]), _MAX_TOKENS),
            min(sum([one.output_tokens or 0 for one in own]), _MAX_TOKENS),
            sum([one.is_uncounted for one in own]),
        )


class Reach(msgspec.Struct):
    """How many of one kind are kept, and when the oldest ended."""

    count: int
    since: float | None


class Usage(msgspec.Struct):
    usage: list[dict[str, str | int | None]]
    since: float | None
    until: float | None


class Store:
    """Its caller opens the database, and begins and ends the transactions."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self._run = database.execute
        self.has_met_damage = False
        self.unfiled: list[Finished] = []
        """For a reader that cannot write: what dead relays had open, which the next start will file."""

    def _decoded(self, data: bytes, kind: type[T]) -> Iterator[T]:
        """SQLite has no checksums, so damage inside a record shows only here."""
        try:
            yield msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError, TypeError):
            self.has_met_damage = True

    def one(self, statement: str, *values: object) -> Any:
        row = self._run(statement, values).fetchone()
        return row[0] if row else None

    # Writing.

    def add_batch(self, kind: Kind, records: list[Finished]) -> None:
        """They have one caller and verdict, and ended in this order within one quarter of an hour."""
        first_at, first = records[0]
        exchanges, data = [exchange for _, exchange in records], _encode(records)
        ids = "".join([f"\n{one.request_id}\n{one.response_id or ''}" for one in exchanges]) + "\n"
        users = "\n".join({one.user for one in exchanges if one.user}) or None
        alike = first.caller, users, first.outcome, first.reason, f" {' '.join(first.findings or ())} "
        times = min([at - (one.duration_s or 0) for at, one in records]), first_at, records[-1][0]
        counts, size = Counts.of(exchanges), len(data) + len(ids) + len(f"{alike}") + 80
        row = kind, *alike, *times, *counts, size, ids.encode()
        batch = self._run(f"INSERT INTO batches VALUES (NULL{', ?' * len(row)})", row).lastrowid
        self._run("INSERT INTO records VALUES (?, ?)", (batch, data))
        if first.outcome != "rejected":
            quarter = int(first_at // QUARTER_S * QUARTER_S), QUARTER_S, first.caller
            self._run(f"INSERT INTO sums VALUES (?, ?, ?, ?, ?, ?, ?) {_ADD_TO_SUM}", (*quarter, *counts))

    def put_event(self, kind: EventKind, at: float, event: object) -> None:
        self._run(
            "INSERT INTO events VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET body = excluded.body",
            (kind, at, _encode(event)),
        )

    def note_open(self, relay: int, now: float, begun: Iterable[Finished], ended: Iterable[float]) -> None:
        self._run("REPLACE INTO relays VALUES (?, ?)", (relay, now))
        many = self.database.executemany
        many("DELETE FROM open_requests WHERE relay = ? AND started_at = ?", [(relay, at) for at in ended])
        rows = [(relay, record[1].started_at, _encode(record)) for record in begun]
        many("REPLACE INTO open_requests VALUES (?, ?, ?)", rows)

    def relays(self) -> dict[int, float]:
        return dict(self._run("SELECT * FROM relays"))

    def open_in(self, relay: int) -> list[Finished]:
        """Each as it stood at its time."""
        rows = self._run("SELECT record FROM open_requests WHERE relay = ?", (relay,)).fetchall()
        return [record for (data,) in rows for record in self._decoded(data, tuple[float, Exchange])]

    def remove_relay(self, relay: int) -> None:
        self._run("DELETE FROM open_requests WHERE relay = ?", (relay,))
        self._run("DELETE FROM relays WHERE number = ?", (relay,))

    def trim(self, budget_bytes: int, points_since: float) -> None:
        """Each kind has its share, so that a flood of one pushes out no other."""
        self._run("DELETE FROM events WHERE kind = 'point' AND at < ?", (points_since,))
        page_bytes, pages, free = (
            self.one(f"PRAGMA {name}") or 0 for name in ("page_size", "page_count", "freelist_count")
        )
        sizes = self._sizes()
        # Pages are never quite full.
        room = budget_bytes / min(max((pages - free) * page_bytes / (sum(sizes.values()) + 1), 1), 2)
        for _ in range(100):  # a budget that was lowered is reached in steps
            over = [kind for kind, share in _SHARES.items() if sizes[kind] > share * room]
            if sizes["answers"] + sizes["failures"] > _ANSWERS_AND_FAILURES * room:
                over.append("answers" if sizes["answers"] > _ANSWERS_FLOOR * room else "failures")
            if not over:
                break
            for kind in over:
                self._remove_oldest(kind, max(1, int(sizes[kind] / 1000)))
            sizes = self._sizes()
        if pages * page_bytes > 0.85 * budget_bytes:
            for _ in range(min(int(free), 2000)):
                self._run("PRAGMA incremental_vacuum(1)")

    def _sizes(self) -> dict[str, int]:
        return dict(self._run("SELECT kind, bytes FROM sizes"))

    def _remove_oldest(self, kind: str, size_bytes: int) -> None:
        if kind == "sums":
            self._shrink_sums()
        elif kind == "events":
            self._run("DELETE FROM events WHERE at = (SELECT min(at) FROM events WHERE kind != 'point')")
        else:
            oldest = "SELECT id, bytes FROM batches WHERE kind = ? ORDER BY id LIMIT 200"
            for batch, batch_bytes in self._run(oldest, (kind,)).fetchall():
                self._run("DELETE FROM batches WHERE id = ?", (batch,))
                if (size_bytes := size_bytes - batch_bytes) <= 0:
                    break

    def _shrink_sums(self) -> None:
        """The oldest quarters of an hour become a local day. Only when none is left does a day go."""
        start = self.one("SELECT min(start) FROM sums WHERE span = ?", QUARTER_S)
        if start is None:
            if not self._fold_crowded_day():
                self._run("DELETE FROM sums WHERE start = (SELECT min(start) FROM sums)")
            return
        midnight = datetime.combine(datetime.fromtimestamp(start), datetime.min.time())
        day, end = int(midnight.timestamp()), int((midnight + timedelta(days=1)).timestamp())
        quarters = f"FROM sums WHERE span = {QUARTER_S} AND start >= ?1 AND start < ?2"
        merged = f"SELECT ?1, ?2 - ?1, client, {_SUMMED} {quarters} GROUP BY client"
        self._run(f"INSERT INTO sums {merged} {_ADD_TO_SUM}", (day, end))
        self._run(f"DELETE {quarters}", (day, end))

    def _fold_crowded_day(self) -> bool:
        """A flood of made-up names would otherwise push out every other day."""
        by_size = "SELECT start, span, count(*) FROM sums GROUP BY start, span ORDER BY 3 DESC LIMIT 1"
        start, span, callers = self._run(by_size).fetchone()
        if callers <= max(2 * _KEPT_CALLERS, self.one("SELECT count(*) FROM sums") // 10):
            return False
        day = f"FROM sums WHERE start = ?1 AND span = ?2 AND client != '{_OTHERS}'"
        most = f"SELECT client {day} ORDER BY input_tokens + output_tokens DESC, requests DESC"
        rest = f"{day} AND client NOT IN ({most} LIMIT {_KEPT_CALLERS})"
        self._run(
            f"INSERT INTO sums SELECT ?1, ?2, '{_OTHERS}', {_SUMMED} {rest} {_ADD_TO_SUM}", (start, span)
        )
        self._run(f"DELETE {rest}", (start, span))
        return True

    # Reading.

    def whole_since(self) -> float:
        """When the newest request ended that has gone, apart from refusals."""
        return float(self.one("SELECT max(cut_at) FROM sizes"))

    def search(self, query: Query, limit: int, kind: Kind | None = None) -> list[Finished]:
        """Newest first."""
        tests = {
            "instr(ids, ?)": query.id and f"\n{query.id}\n".encode(),
            "last_at >= ?": query.since,
            "began_at <= ?": query.until,
            "client = ?": query.client,
            "instr(char(10) || user || char(10), ?)": query.user and f"\n{query.user}\n",
            "? IN (outcome, reason, outcome || '/' || reason)": query.outcome,
            "instr(findings, ?)": query.finding and f" {query.finding} ",
            "kind = ?": kind,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        statement = f"SELECT id, last_at FROM batches WHERE {' AND '.join(given) or 1} ORDER BY id DESC"
        found: list[Finished] = []
        for batch, last_at in self._run(statement, list(given.values())):
            if len(found) >= limit and last_at <= found[-1][0]:
                break
            found += [record for record in self._records(batch)[::-1] if query.fits(*record)]
            if len(found) >= limit:
                found = sorted(found, key=lambda record: -record[0])[:limit]
        found += [record for record in self.unfiled if query.fits(*record)]
        return sorted(found, key=lambda record: -record[0])[:limit]

    def _records(self, batch: int) -> list[Finished]:
        rows = self._run("SELECT requests FROM records WHERE batch = ?", (batch,))
        return [
            record
            for (data,) in rows
            for records in self._decoded(data, list[Finished])
            for record in records
        ]

    def events(self, kind: EventKind, as_type: type[T], count: int, until: float = math.inf) -> list[T]:
        """The latest, oldest first."""
        statement = "SELECT body FROM events WHERE kind = ? AND at <= ? ORDER BY at DESC LIMIT ?"
        rows = self._run(statement, (kind, until, count)).fetchall()
        return [event for (body,) in reversed(rows) for event in self._decoded(body, as_type)]

    def reach(self) -> dict[str, Reach]:
        counts = dict(self._run("SELECT kind, requests FROM sizes"))
        statement = "SELECT first_at FROM batches WHERE kind = ? ORDER BY id LIMIT 1"
        since = {kind: self.one(statement, kind) for kind in get_args(Kind)}
        reach = {kind: Reach(counts[kind], since[kind]) for kind in ("failures", "refusals")}
        del since["refusals"]
        is_cut = self.one("SELECT cut_at FROM sizes WHERE kind = 'answers'")
        times = [*filter(None, since.values()), *(at for at, _ in self.unfiled)]
        oldest = since["answers"] if is_cut else min(times, default=None)
        return {"requests": Reach(sum(map(counts.__getitem__, since)) + len(self.unfiled), oldest), **reach}

    def usage(self, since: float | None, until: float | None) -> Usage:
        """By when the requests ended. Where only sums are left, the range grows to take them whole."""
        since = since and min([since, *(start for start, _ in self._sums_across(since))])
        until = until and max([until, *(end for _, end in self._sums_across(until))])
        low, high = since or 0, until or 2**40
        whole = f"SELECT client, {_SUMMED} FROM sums WHERE start >= ? AND start + span <= ? GROUP BY client"
        rows = self._run(whole, (low, high)).fetchall()
        inner_low = min(math.ceil(low / QUARTER_S) * QUARTER_S, high)
        for edge in ((low, inner_low), (max(high // QUARTER_S * QUARTER_S, inner_low), until or 0)):
            rows += self._counts_between(*edge) if edge[0] < edge[1] else []
        rows += [(one.caller, *Counts.of([one])) for at, one in self.unfiled if low <= at < high]
        totals: dict[str, Counts] = {}
        for client, *counts in rows:
            totals[client] = Counts(*map(sum, zip(totals.get(client, (0, 0, 0, 0)), counts, strict=True)))
        ranked = sorted(totals.items(), key=lambda row: (-row[1].input_tokens - row[1].output_tokens, row[0]))
        return Usage(
            [{"client": client or None} | counts._asdict() for client, counts in ranked], since, until
        )

    def _sums_across(self, at: float) -> list[tuple[float, float]]:
        """Those that this time falls within, and that cannot be split since requests of theirs have gone."""
        return self._run(
            f"SELECT start, start + span FROM sums WHERE start > ?1 - {_LONGEST_DAY_S} AND start < ?1 "
            f"AND start + span > ?1 AND (span > {QUARTER_S} OR start <= (SELECT max(cut_at) FROM sizes))",
            (at,),
        ).fetchall()

    def _counts_between(self, low: float, high: float) -> list[tuple[str, int, int, int, int]]:
        """Batches that lie within are added up by SQLite. One that lies across an end comes by its id."""
        rows = []
        for across, client, *counts in self._run(
            f"SELECT iif(first_at >= ?1 AND last_at < ?2, NULL, id), client, {_SUMMED} FROM batches "
            "WHERE last_at >= ?1 AND first_at < ?2 AND outcome != 'rejected' GROUP BY 1, 2",
            (low, high),
        ).fetchall():
            within = Counts.of([one for at, one in self._records(across) if low <= at < high])
            rows.append((client, *(counts if across is None else within)))
        return [row for row in rows if row[1]]
