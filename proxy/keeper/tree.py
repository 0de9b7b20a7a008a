"""Every process of each worker, wherever it has moved. Most calls read /proc, so run them in a thread."""

import asyncio
import ctypes
import os
import secrets
import threading
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from proxy.keeper.child import Child
from proxy.keeper.run_folder import Identity, Record, RunFolder
from proxy.keeper.shared_memory import SharedMemory
from proxy.keeper.stopping import Living, Stop
from proxy.runtime.process import lacks_descriptors

_MARK_VARIABLE = "SUPERVISED_BY_TAILRACE"
_ID_VARIABLE = "WORKER_ID_OF_TAILRACE"
_EARLIER = 0  # stands for the workers of tailraces that have died
_PR_SET_CHILD_SUBREAPER = 36
_CLEANER_COMMAND = b"resource_tracker import main"


class _Stat(NamedTuple):
    """The fields of /proc/PID/stat that matter here."""

    pid: int
    started: int
    """Clock ticks since boot. A time of day would shift when the clock is set."""
    parent: int
    session: int
    dead: bool
    may_be_stuck: bool
    """In the kernel, where it can hold a lock that a reader of its command line would wait for."""

    @property
    def identity(self) -> Identity:
        return self.pid, self.started


def _read(pid: int, name: str) -> bytes:
    """Empty if the process is gone or hidden."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError as error:
        if lacks_descriptors(error):
            raise  # the process may well be alive
        return b""


def _stat(pid: int) -> _Stat | None:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    state, threaded = fields[0], int(fields[17]) > 1
    # A leader shows as a zombie while its threads, stuck in the driver, still hold the GPU.
    dead = state in b"ZX" and not threaded
    return _Stat(pid, int(fields[19]), int(fields[1]), int(fields[3]), dead, threaded or state == b"D")


def _has_child(kind: int, number: int) -> bool:
    """Whether a child of ours has that pid or group, which no stranger can then have. Takes no descriptor."""
    try:
        if dead := os.waitid(kind, number, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            Child.reap(dead.si_pid)
            os.waitid(kind, number, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _is_same(pid: int, started: int) -> bool:
    try:
        return (stat := _stat(pid)) is not None and stat.started == started
    except OSError:
        return _has_child(os.P_PID, pid)


def _scan() -> list[_Stat]:
    """Leaves out our own session, which the relays share and no worker can join."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]  # noqa: PTH208  # half the time
    session = os.getsid(0)
    return [stat for stat in map(_stat, pids) if stat and stat.session != session]


def _variables(stat: _Stat) -> list[bytes]:
    return _read(stat.pid, "environ").split(b"\0")


@dataclass
class _Family:
    """What tells one worker's processes and files from another's. Its hooks count as its processes."""

    memory: SharedMemory
    is_kept: bool
    """Once the relay has no more use for a worker, what is left of it goes with any other worker's stop."""
    sessions: set[int] = field(default_factory=set)
    group: int | None = None
    """The process group that the worker was started in."""


class ProcessTree:
    """An orphan that has shed its session and its variables may be any worker's. It goes with the last."""

    def __init__(self, inherited: Record, folder: RunFolder | None) -> None:
        # Orphans become our children, not init's, even those in a session of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._folder = folder
        self._lock = threading.Lock()
        self.mark = secrets.token_hex(16)
        self._old_marks = set(inherited.marks)
        self._families = {_EARLIER: _Family(SharedMemory(inherited.files), is_kept=False)}
        """By the worker's id. The event loop adds to it while threads read, so they read a copy."""
        self._owners = {identity: {_EARLIER} for identity in inherited.processes}
        """For each living process, the workers that it may belong to."""
        self._cleaners: set[Identity] = set()
        self._removed: list[str] = []
        self._scan_failed = False
        self._saved: Record | None = None
        # What a shell started before it became tailrace is no worker's.
        self._spared = {stat.identity for stat in _scan() if stat.parent == os.getpid()}

    def prepare(self, worker: int) -> dict[str, str]:
        """Comes before each command that is started for a worker. Returns the variables that it must get."""
        if not self.is_kept(worker):
            self._families[worker] = _Family(SharedMemory(set()), is_kept=True)
        return {_MARK_VARIABLE: self.mark, _ID_VARIABLE: str(worker)}

    def note_started(self, worker: int, pid: int, *, is_hook: bool) -> None:
        family = self._families[worker]
        family.sessions.add(pid)
        if not is_hook:
            family.group = pid

    def is_kept(self, worker: int) -> bool:
        family = self._families.get(worker)
        return family is not None and family.is_kept

    def keep_only(self, workers: Container[int]) -> None:
        for worker, family in self._families.copy().items():
            family.is_kept &= worker in workers

    def take_removed(self) -> list[str]:
        """The files in /dev/shm that dead workers left behind. They are reported once."""
        removed, self._removed = self._removed, []
        return removed

    def may_have_new_files(self) -> bool:
        kept = (family for family in self._families.copy().values() if family.is_kept)
        return bool(self._owners) and any(family.memory.has_news() for family in kept)

    def scan(self) -> None:
        """Also clears what the dead leave, and records the rest for the next tailrace."""
        with self._lock:
            stats = _scan()
            # Only now, so that the worker of every process in the list is there.
            families = self._families.copy()
            self._owners, self._scan_failed = self._trace(stats, families), False
            self._cleaners = self._cleaners & self._owners.keys()
            for worker, family in families.items():
                self._tend(worker, family)
            self._save()

    def living(self, worker: int, *, fully: bool = False) -> Living:
        """Unless `fully`, with no free descriptor it gives those of the last scan that are still there."""
        try:
            self.scan()
            pids = {pid for pid, _ in self._going_with(worker)}
        except OSError:
            if fully:
                raise
            self._scan_failed = True
            # /proc can be asked whether a pid exists without opening anything.
            pids = self._living_groups(worker) | {
                pid
                for pid, _ in self._going_with(worker)
                if _has_child(os.P_PID, pid) or Path(f"/proc/{pid}").exists()
            }
        return Living(pids, pids & {pid for pid, _ in self._cleaners})

    def signal(self, worker: int, *numbers: int, spare_cleaners: bool = False) -> Living:
        pids, cleaners = self.living(worker)
        spared = cleaners if spare_cleaners else set()
        # Without /proc, only the group reaches what was started since the last scan.
        groups = self._living_groups(worker) if self._scan_failed else set()
        if spared:
            # The cleaners are in it too.
            groups, pids = set(), pids - groups
        targets = []
        for pid, started in self._going_with(worker):
            with suppress(OSError):
                if pid not in spared and os.getpgid(pid) not in groups and _is_same(pid, started):
                    targets.append(pid)
        for target in [*targets, *(-group for group in groups)]:
            for number in numbers:
                with suppress(OSError):
                    os.kill(target, number)
        return Living({*pids, *targets} - spared, cleaners - spared)

    async def stop_all(self, timeout_s: float) -> bool:
        """For when keeper or relay has lost the other. Returns whether all have gone."""
        self.keep_only(())
        send = partial(asyncio.to_thread, self.signal, _EARLIER)
        return not await Stop().run(send, timeout_s, asyncio.Event())

    def spare_survivors(self, worker: int) -> None:
        self._spared |= self._going_with(worker)
        for other, family in self._families.copy().items():
            if self._goes_with(worker, {other}):
                family.group = None

    def close(self) -> None:
        if self._folder and not self._owners and not self._scan_failed:
            self._folder.discard_record()

    def _trace(self, stats: list[_Stat], families: dict[int, _Family]) -> dict[Identity, set[int]]:
        """Walks down from our children, from what we knew, and from what a dead tailrace marked."""
        children = defaultdict(list)
        pending: list[tuple[_Stat, set[int]]] = []
        for stat in stats:
            children[stat.parent].append(stat)
            if known := self._owners.get(stat.identity):
                pending.append((stat, known))
            elif stat.parent == os.getpid() and stat.identity not in self._spared:
                pending.append((stat, _owners_of_new_child(stat, families)))
            elif stat.parent == os.getpid() or self._has_old_mark(stat):
                pending.append((stat, {_EARLIER}))
        living = {}
        while pending:
            stat, owners = pending.pop()
            if stat.dead and stat.parent == os.getpid():
                Child.reap(stat.pid)
            if stat.identity in self._spared:
                continue
            owners = _by_session(stat, families) or owners & families.keys() or {_EARLIER}
            pending += [(child, owners) for child in children.pop(stat.pid, [])]
            if not stat.dead:
                living[stat.identity] = owners
                if not stat.may_be_stuck and _CLEANER_COMMAND in _read(stat.pid, "cmdline"):
                    self._cleaners = self._cleaners | {stat.identity}
        return living

    def _tend(self, worker: int, family: _Family) -> None:
        """Notes a living worker's files in /dev/shm, and removes a dead one's."""
        perhaps = {pid: owners for (pid, _), owners in self._owners.items() if worker in owners}
        if any(self._goes_with(worker, owners) for owners in perhaps.values()):
            family.memory.note(set(perhaps))
            return
        removed = family.memory.clear()
        self._removed.extend(removed)
        if worker == _EARLIER:
            self._old_marks = set()
        elif not self.is_kept(worker):
            del self._families[worker]

    def _goes_with(self, worker: int, owners: set[int]) -> bool:
        return not any(map(self.is_kept, owners - {worker}))

    def _going_with(self, worker: int) -> set[Identity]:
        return {identity for identity, owners in self._owners.items() if self._goes_with(worker, owners)}

    def _living_groups(self, worker: int) -> set[int]:
        return {
            group
            for other, family in self._families.copy().items()
            if self._goes_with(worker, {other}) and (group := family.group) and _has_child(os.P_PGID, group)
        }

    def _has_old_mark(self, stat: _Stat) -> bool:
        """Finds what a dead tailrace's worker started after its last record was written."""
        if not self._old_marks:
            return False
        variables = _variables(stat)
        return any(f"{_MARK_VARIABLE}={mark}".encode() in variables for mark in self._old_marks)

    def _save(self) -> None:
        if self._folder is None:
            return
        files = {file for family in self._families.copy().values() for file in family.memory.files}
        marks = {self.mark, *self._old_marks}
        record = Record(self._folder.inherited.boot_id, marks, set(self._owners), files)
        if record != self._saved or not self._folder.has_record:
            # A full disk must not stop the supervision that the record only backs up.
            with suppress(OSError):
                self._folder.save(record)
                self._saved = record


def _by_session(stat: _Stat, families: dict[int, _Family]) -> set[int]:
    return {worker for worker, family in families.items() if stat.session in family.sessions}


def _owners_of_new_child(stat: _Stat, families: dict[int, _Family]) -> set[int]:
    """For an orphan whose parent died before a scan saw the two together."""
    possible = _by_session(stat, families) or families.keys() - {_EARLIER}
    if len(possible) < 2:
        return possible
    variables = _variables(stat)
    return {worker for worker in possible if f"{_ID_VARIABLE}={worker}".encode() in variables} or possible
