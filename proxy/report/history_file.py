"""One relay's hold on the history's file, whatever state that is in. Every call blocks."""

import fcntl
import os
import re
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, time
from typing import NamedTuple, TypeVar

import msgspec
import structlog

from proxy.exchange import RELAY_LOST
from proxy.report.series import STEP_S, STEPS
from proxy.report.store import APPLICATION_ID, FORMAT, SCHEMA, EventKind, Finished, Kind, Store
from proxy.runtime.values import PREFIX

log = structlog.get_logger()

T = TypeVar("T")

_BUSY_S = 1
_RETRY_S = _CHECKPOINT_S = 5
_SHOWN_S = 300
_IN_MEMORY_BYTES = 16 * 2**20
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class HistoryError(Exception):
    """The file cannot be used. Its text says why."""


class Owner(NamedTuple):
    """The instance that writes to a file."""

    address: str
    unit: str | None = None
    """The run folder that systemd gives it, which stays when its address changes."""


class RelayCrash(msgspec.Struct):
    at: float
    lost: int


@dataclass
class Delivery:
    """What one transaction writes."""

    batches: list[tuple[Kind, list[Finished]]] = field(default_factory=list)
    events: list[tuple[EventKind, float, object]] = field(default_factory=list)
    open: dict[float, Finished] = field(default_factory=dict)
    """All that a crash would lose, by `started_at`."""

    @property
    def requests(self) -> int:
        return sum(len(records) for _, records in self.batches)


def file_for(address: str, beside: Path) -> Path:
    name = re.sub(r"[^\w.]+", "-", address).strip("-")[-100:]
    return beside.with_stem(f"{beside.stem}-{name}")


def owner_of(store: Store) -> Owner:
    """The table has a row for each field."""
    names = [name for (name,) in store.database.execute("SELECT address FROM instance ORDER BY rowid")]
    return Owner(*names or [""])


def _mark_of(path: Path | None, relay: int) -> Path:
    """An empty file with a lock, which the kernel drops however the relay dies."""
    return Path(f"{path}-relay-{relay:x}")


def _is_alive(mark: Path) -> bool:
    try:
        with suppress(FileNotFoundError), mark.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _is_new(store: Store, path: Path) -> bool:
    """It changes nothing, so that a file which is not for this release stays as it is."""
    maker, version = store.one("PRAGMA application_id"), store.one("PRAGMA user_version") or 0
    if version > FORMAT:
        raise HistoryError(f"{path} is from a later release. Upgrade, or name another file.")
    if maker != APPLICATION_ID and store.one("SELECT count(*) FROM sqlite_schema"):
        raise HistoryError(f"{path} is another program's database. Name another file.")
    return bool(maker != APPLICATION_ID)


@contextmanager
def read_only(path: Path) -> Iterator[Store]:
    try:
        path.stat()
        path = path.resolve()
        # Without this flag SQLite must make files beside it, which a backup's folder may not allow.
        is_frozen = not (Path(f"{path}-wal").exists() or os.access(path.parent, os.W_OK))
        with closing(
            sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable={is_frozen:d}", uri=True)
        ) as database:
            if _is_new(store := Store(database), path):
                raise HistoryError(f"{path} holds no history.")
            for relay, seen_at in store.relays().items():
                if (mark := _mark_of(path, relay)).exists() and not _is_alive(mark):
                    store.unfiled += [_as_lost(record, seen_at) for record in store.open_in(relay)]
            yield store
    except (OSError, sqlite3.Error) as error:
        raise HistoryError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}. "
            "Name a history's file, and run this as the service's user or as root."
        ) from None


@contextmanager
def _transaction(store: Store) -> Iterator[None]:
    with store.database:
        store.database.execute("BEGIN IMMEDIATE")
        yield


def _create(store: Store) -> None:
    for statement in SCHEMA:
        store.database.execute(statement)


class HistoryFile:
    """While it cannot be opened, a small database in memory stands in, whose rows count as dropped."""

    def __init__(self, wanted: Path | None, budget_bytes: int, owner: Owner, *, makes_folder: bool) -> None:
        self.path = self._wanted = wanted
        self._makes_folder = makes_folder
        self.budget_bytes, self._owner = budget_bytes, owner
        self._told, self._problem_at = "", float("-inf")
        self._relay = secrets.randbits(62)
        self._held = ExitStack()
        self._on_disk: Store | None = None
        self._in_memory: Store | None = None
        self.is_behind = False
        """A write has not reached the file. Whoever makes up for that clears it."""
        self._inode, self._retry_at, self._checkpoint_at = 0, 0.0, 0.0
        self._open: dict[float, Finished] = {}

    def write(self, delivery: Delivery) -> bool:
        """Returns whether it reached the file."""

        def write(store: Store) -> bool:
            is_on_disk = store is self._on_disk
            if is_on_disk:
                self._check_log_size(store)
            with _transaction(store):
                for kind, records in delivery.batches:
                    store.add_batch(kind, records)
                for event in delivery.events:
                    store.put_event(*event)
                begun = [one for key, one in delivery.open.items() if self._open.get(key) is not one]
                store.note_open(self._relay, time(), begun, self._open.keys() - delivery.open.keys())
                budget_bytes = self.budget_bytes if is_on_disk else _IN_MEMORY_BYTES
                store.trim(budget_bytes, time() - STEPS * STEP_S)
            self._open = delivery.open
            store.one(f"PRAGMA busy_timeout = {_BUSY_S * 1000}")
            return is_on_disk

        with suppress(HistoryError):
            if self.use(write):
                return True
        self.is_behind = True
        return False

    def take_lost(self) -> list[tuple[RelayCrash, list[Finished]]]:
        """For each relay that has died without a word, the requests that it had open."""

        def take(store: Store) -> list[tuple[RelayCrash, list[Finished]]]:
            if self.is_on_disk and monotonic() >= self._checkpoint_at:  # so that a plain copy lacks little
                self._checkpoint_at = monotonic() + _CHECKPOINT_S
                store.one("PRAGMA wal_checkpoint(PASSIVE)")
                with suppress(OSError):
                    self._make_damaged_give_way()
            crashes = []
            for relay in store.relays() if self.is_on_disk else ():
                if _is_alive(mark := _mark_of(self.path, relay)):
                    continue
                with _transaction(store):
                    seen_at, lost = store.relays().get(relay), store.open_in(relay)
                    store.remove_relay(relay)
                    # One that ended in good order has removed its mark, even if it could write no more.
                    if seen_at is not None and mark.exists():
                        crash = RelayCrash(time(), len(lost))
                        store.put_event("relay_crash", crash.at, crash)
                        crashes.append((crash, [_as_lost(record, seen_at) for record in lost]))
                mark.unlink(missing_ok=True)
            return crashes

        with suppress(HistoryError):
            return self.use(take)
        return []

    def use(self, job: Callable[[Store], T]) -> T:
        try:
            result = job(store := self._store())
            if store.has_met_damage:
                store.has_met_damage = False
                self.note_problem(f"Some requests in {self.path} are damaged, and were left out.")
            return result
        except (OSError, sqlite3.Error) as error:
            raise HistoryError(self._note_fault(error)) from None

    @property
    def is_on_disk(self) -> bool:
        return self._on_disk is not None

    def note_problem(self, problem: str) -> None:
        if problem != self._told or monotonic() - self._problem_at > _SHOWN_S:
            log.warning("history_problem", message=problem)
        self._told, self._problem_at = problem, monotonic()

    @property
    def problem(self) -> str | None:
        """One that has passed is shown for a while, since rows are missing."""
        return self._told if monotonic() - self._problem_at < _SHOWN_S else None

    def close(self) -> None:
        with suppress(sqlite3.Error):
            if store := self._on_disk:
                with _transaction(store):
                    store.remove_relay(self._relay)
        self._let_go()
        if self._in_memory:
            self._in_memory.database.close()

    def _store(self) -> Store:
        others = Path(f"{self.path}-wal"), _mark_of(self.path, self._relay)
        if self._on_disk and not (self._is_in_place() and all(map(Path.exists, others))):
            self._let_go()
        if self._on_disk is None and monotonic() >= self._retry_at:
            try:
                self._on_disk, self._open = self._open_own_file(), {}
            except (OSError, sqlite3.Error, HistoryError) as error:
                self._retry_at = monotonic() + _RETRY_S
                self._note_fault(error)
                self._let_go()
        if self._on_disk:
            return self._on_disk
        if self._in_memory is None:
            self._in_memory = Store(sqlite3.connect(":memory:", isolation_level=None))
            _create(self._in_memory)
        return self._in_memory

    def _open_own_file(self) -> Store:
        """An instance that finds that its file is another's takes one beside it, and stays with that."""
        if self._wanted is None:
            raise HistoryError(f"There is no folder for it. Set {PREFIX}HISTORY_FILE.")
        wanted = Path(os.path.realpath(self._wanted))  # SQLite's other files lie beside a link's target
        beside = file_for(self._owner.address, wanted)
        for path in (beside,) if beside.exists() else (wanted, beside):
            store = self._connect(path)
            with _transaction(store):
                if _is_new(store, path):
                    _create(store)
                if self._may_take(store, last := owner_of(store)):
                    self._set_mark()
                    claim = "REPLACE INTO instance (rowid, address) VALUES (1, ?), (2, ?)"
                    store.database.execute(claim, (self._owner.address, self._owner.unit or last.unit))
                    store.note_open(self._relay, time(), (), ())
                    return store
            self._let_go()
        raise HistoryError(f"Another instance uses {beside}. Give each its own {PREFIX}HISTORY_FILE.")

    def _may_take(self, store: Store, last: Owner) -> bool:
        """Without units, another address in an unused file may be our own, from before a change of LISTEN."""
        if last.address == self._owner.address:
            return True
        if self._owner.unit and last.unit not in (None, self._owner.unit):
            return False
        return not any(_is_alive(_mark_of(self.path, relay)) for relay in store.relays())

    def _connect(self, path: Path) -> Store:
        self.path = path
        if self._makes_folder:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)  # SQLite gives its other files the same mode
        self._inode = path.stat().st_ino
        database = self._held.enter_context(closing(sqlite3.connect(path, _BUSY_S, isolation_level=None)))
        if _is_new(store := Store(database), path):
            database.execute("PRAGMA auto_vacuum = INCREMENTAL")
        for file in self._files():
            with suppress(FileNotFoundError, PermissionError):
                file.chmod(0o600)
        log_pages = min(1000, self.budget_bytes // 32 // 4096)
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "PRAGMA cache_size = 64;"  # the kernel caches the file, and few pages are written twice
            f"PRAGMA wal_autocheckpoint = {log_pages}; PRAGMA journal_size_limit = {log_pages * 4096};"
        )
        return store

    def _set_mark(self) -> None:
        mark = _mark_of(self.path, self._relay)
        descriptor = os.open(mark, os.O_RDONLY | os.O_CREAT, 0o600)
        self._held.callback(os.close, descriptor)
        self._held.callback(mark.unlink, missing_ok=True)
        fcntl.flock(descriptor, fcntl.LOCK_EX)

    def _is_in_place(self) -> bool:
        with suppress(OSError):
            return self.path is not None and self.path.stat().st_ino == self._inode
        return False

    def _check_log_size(self, store: Store) -> None:
        """A reader that never ends its transaction would let the write-ahead log grow without limit."""
        if Path(f"{self.path}-wal").stat().st_size > max(self.budget_bytes // 8, 2**20):
            is_blocked = store.one("PRAGMA wal_checkpoint(TRUNCATE)")
            if is_blocked:
                raise sqlite3.OperationalError("another program keeps a transaction open in it")

    def _make_damaged_give_way(self) -> None:
        """It is kept for repair only while the budget has room for both."""
        damaged = self._files(".damaged")
        if damaged and sum(path.stat().st_size for path in damaged + self._files()) > self.budget_bytes:
            for path in damaged:
                path.unlink()

    def _files(self, suffix: str = "") -> list[Path]:
        paths = (Path(f"{self.path}{suffix}{part}") for part in ("", "-wal", "-shm"))
        return list(filter(Path.exists, paths))

    def _note_fault(self, error: Exception) -> str:
        why = getattr(error, "strerror", None) or error
        problem = str(error) if isinstance(error, HistoryError) else f"Cannot use {self.path}: {why}."
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY and self._on_disk:
            self._on_disk.one("PRAGMA busy_timeout = 0")  # or each waiting write would hold up the look-ups
        elif code in _DAMAGE:
            # Another relay may have replaced it already.
            with suppress(OSError):
                if self.path and self._is_in_place():
                    self.path.replace(f"{self.path}.damaged")
                    problem += f" It is now {self.path}.damaged, and a new history has begun."
                    self._retry_at = 0
                    for suffix in ("-wal", "-shm"):
                        Path(f"{self.path}{suffix}").replace(f"{self.path}.damaged{suffix}")
            self._let_go()
        self.note_problem(problem)
        return problem

    def _let_go(self) -> None:
        self._on_disk = None
        with suppress(OSError):
            self._held.close()


def _as_lost(record: Finished, seen_at: float) -> Finished:
    """It lived at least until its relay last wrote."""
    at, exchange = record
    exchange.duration_s = (exchange.duration_s or 0) + max(0, seen_at - at)
    exchange.outcome, exchange.reason, exchange.events = RELAY_LOST.outcome, RELAY_LOST.reason, None
    exchange.is_uncounted = exchange.was_admitted
    return max(at, seen_at), exchange
