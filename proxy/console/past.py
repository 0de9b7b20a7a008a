"""`tailrace requests` and `tailrace usage`, and a history's file in place of a running instance."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from proxy.capture import files
from proxy.console.arguments import BAD_USAGE, CommandError
from proxy.console.instance import Instance
from proxy.console.show import checked, verdict
from proxy.console.terminal import Column, printable, table, terminal_size
from proxy.console.times import Range, local, read_range
from proxy.exchange import Exchange, JsonObject, Query
from proxy.report import answers
from proxy.report.accounts import account_of
from proxy.report.answers import MAX_FOUND, MAX_SEARCHED, BadQueryError, Matches
from proxy.report.history_file import HistoryError, owner_of, read_only
from proxy.report.store import Counts, Store
from proxy.runtime.address import parse_address
from proxy.runtime.values import counted

_IN_A_TABLE = 100
_NO_FILES = "These files are not there, or not for this user."
_NOT_IN_THE_LOG = ("at", "started_at", "caller", "verdict", "live")
_REQUESTS = (
    *(Column("STARTED"), Column("TOOK", is_number=True), Column("REQUEST"), Column("CALLER", least=8)),
    *(Column("USER", least=8), Column("OUTCOME", least=12), Column("TOKENS", is_number=True, least=0)),
    Column("MODEL", least=0),
)


class Stored:
    """Answers as an `Instance` does."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    async def find(self, wanted: str) -> JsonObject:
        with self._store() as store:
            for one in answers.ids_in(wanted):
                if (matches := Matches.of(store, one)).ended:
                    break
            changes, address = matches.changes_with(()), owner_of(store).address
        accounts = [
            account_of(at, exchange, changes) | {"capture": _capture(exchange, address)}
            for at, exchange in matches.ended[:MAX_FOUND]
        ]
        return _as_sent(matches.document(one, accounts, more=len(matches.ended) > MAX_FOUND))

    async def search(self, query: Query, limit: int) -> JsonObject:
        with self._store() as store:
            document = answers.search(store, query, limit, [])
            return _as_sent(document | {"problem": "Part of the file is damaged." * store.has_met_damage})

    async def usage(self, query: Query) -> JsonObject:
        with self._store() as store:
            return _as_sent(store.usage(query.since, query.until))

    @contextmanager
    def _store(self) -> Iterator[Store]:
        try:
            with read_only(self._path) as store:
                yield store
        except HistoryError as error:
            raise CommandError(str(error)) from None


def _as_sent(document: object) -> JsonObject:
    return msgspec.json.decode(msgspec.json.encode(document), type=JsonObject)


def _capture(exchange: Exchange, address: str) -> JsonObject | None:
    if (capture := exchange.capture) is None:
        return None
    problem = None if os.path.exists(capture.path + files.RESPONSE) else _NO_FILES  # noqa: PTH110  # Path's raises in a private folder
    return files.describe(capture, parse_address(address), problem)


def _query(arguments: argparse.Namespace) -> Query:
    given = vars(arguments)
    named = {
        name: checked(given[name], name).strip()
        for name in ("client", "user", "outcome", "finding")
        if given.get(name) is not None
    }
    if empty := [name for name, text in named.items() if not text]:
        raise CommandError(f"--{empty[0]} is empty. Give a name, or leave it out.", status=BAD_USAGE)
    named |= {name: named[name].lower() for name in ("outcome", "finding") if name in named}
    times = read_range(given["since"], given["until"], given.get("at"), datetime.now())
    try:
        return answers.checked(msgspec.convert(named | times._asdict(), Query))
    except BadQueryError as error:
        raise CommandError(str(error), status=BAD_USAGE) from None


def _width() -> int:
    return terminal_size().columns if sys.stdout.isatty() else sys.maxsize


async def requests(source: Instance | Stored, arguments: argparse.Namespace) -> None:
    limit = arguments.limit or (MAX_SEARCHED if arguments.json else _IN_A_TABLE)
    if not 1 <= limit <= MAX_SEARCHED:
        raise CommandError(f"--limit must be from 1 to {MAX_SEARCHED}.", status=BAD_USAGE)
    found = await source.search(_query(arguments), limit)
    rows = [row for row in found["requests"][::-1] if not (arguments.json and row["live"])]
    said = [f"{counted(len(rows), 'request')} {Range(found['since'], found['until']).in_words()}."]
    if found["more"]:
        said.append("These are the latest, and there are more. Narrow the search, or raise --limit.")
    elif found["whole_since"] > (found["since"] or 0):
        said.append(f"Some requests from before {local(found['whole_since'], ' %Z')} have left the history.")
    if arguments.json:
        print(json.dumps([_as_logged(row) for row in rows]))
    elif rows:
        print("\n".join(table(_REQUESTS, map(_cells, rows), _width())), end="\n\n")
    _say(said, found, is_beside_json=arguments.json)


def _say(lines: list[str], found: JsonObject, *, is_beside_json: bool) -> None:
    if found.get("problem"):
        lines.append(f"Some requests may be missing. {printable(found['problem'])}")
    print(*lines, sep="\n", file=sys.stderr if is_beside_json else sys.stdout)


def _as_logged(row: JsonObject) -> JsonObject:
    logged = {name: value for name, value in row.items() if name not in _NOT_IN_THE_LOG}
    ended = datetime.fromtimestamp(row["at"], UTC)
    return logged | {"event": "request", "timestamp": f"{ended:%Y-%m-%dT%H:%M:%S.%fZ}"}


def _cells(row: JsonObject) -> list[str]:
    counts = [row[name] for name in ("input_tokens", "output_tokens")]
    return [
        local(row["started_at"]),
        f"{row['duration_s'] or 0:.1f}s",
        row["request_id"],
        row["caller"] or "-",
        row["user"] or "-",
        "live" if row["live"] else verdict(row),
        "-" if None in counts else "+".join(map(str, counts)),
        row["model"] or "-",
    ]


async def usage(source: Instance | Stored, arguments: argparse.Namespace) -> None:
    found = await source.usage(_query(arguments))
    rows = found["usage"]
    said = [f"{'Usage' if rows else 'No usage'} {Range(found['since'], found['until']).in_words()}."]
    if any(row["uncounted"] for row in rows):
        said.append(
            "The tokens of uncounted requests are unknown. TAILRACE_COUNT_TOKENS=true counts streams."
        )
    if arguments.json:
        print(json.dumps(rows))
    elif rows:
        titles = (Column(name.replace("_", " ").upper(), is_number=True) for name in Counts._fields)
        cells = ([row["client"] or "-", *(f"{row[name]:,}" for name in Counts._fields)] for row in rows)
        print("\n".join(table([Column("CALLER", least=8), *titles], cells, _width())), end="\n\n")
    _say(said, found, is_beside_json=arguments.json)
