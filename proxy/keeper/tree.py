"""Every process of the worker, wherever it has moved. These calls read /proc, so run them in a thread."""

import ctypes
import os
import secrets
import signal
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from proxy.keeper.child import Child
from proxy.keeper.run_folder import Record, RunFolder
from proxy.keeper.shared_memory import SharedMemory
from proxy.runtime.process import lacks_descriptors

MARK_VARIABLE = "SUPERVISED_BY_TAILRACE"
_PR_SET_CHILD_SUBREAPER = 36
_CLEANER_COMMAND = b"resource_tracker import main"
_POLL_S = 0.05
_LAST_STEP_S = 2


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
    def identity(self) -> tuple[int, int]:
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


class ProcessTree:
    def __init__(self, inherited: Record, folder: RunFolder | None) -> None:
        # Orphans become our children, not init's, even those in a session of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._folder = folder
        self._lock = threading.Lock()
        self.mark = secrets.token_hex(16)
        self._old_marks = set(inherited.marks)
        self._known = set(inherited.processes)
        self._cleaners: set[tuple[int, int]] = set()
        self._memory = SharedMemory(inherited.files)
        self._removed: list[str] = []
        self._scan_failed = False
        self._saved: Record | None = None
        self.group: int | None = None
        """The process group that the worker was started in."""
        # What a shell started before it became tailrace is not the worker's.
        self._spared = {stat.identity for stat in _scan() if stat.parent == os.getpid()}

    @property
    def environ(self) -> dict[str, str]:
        return {MARK_VARIABLE: self.mark}

    @property
    def cleaners(self) -> set[int]:
        """Python's resource trackers, which remove the others' files from /dev/shm once those have died."""
        return {pid for pid, _ in self._cleaners}

    def take_removed(self) -> list[str]:
        """The files in /dev/shm that the last dead worker left behind. They are reported once."""
        removed, self._removed = self._removed, []
        return removed

    def may_have_new_files(self) -> bool:
        return bool(self._known) and self._memory.has_news()

    def refresh(self) -> set[int]:
        """Like `scan`, but with no free descriptor it gives those of the last scan that are still there."""
        try:
            return self.scan()
        except OSError:
            self._scan_failed = True
        # /proc can be asked whether a pid exists without opening anything.
        pids = {pid for pid, _ in self._known if _has_child(os.P_PID, pid) or Path(f"/proc/{pid}").exists()}
        return pids | {group} if (group := self._living_group()) else pids

    def scan(self) -> set[int]:
        """The living pids. Also clears what the dead leave, and records the rest for the next tailrace."""
        with self._lock:
            children = defaultdict(list)
            pending = []
            for stat in _scan():
                children[stat.parent].append(stat)
                if stat.identity in self._known or stat.parent == os.getpid() or self._has_old_mark(stat):
                    pending.append(stat)
            living = set()
            while pending:
                stat = pending.pop()
                if stat.dead and stat.parent == os.getpid():
                    Child.reap(stat.pid)
                if stat.identity in self._spared:
                    continue
                pending += children.pop(stat.pid, [])
                if not stat.dead:
                    living.add(stat.identity)
                    if not stat.may_be_stuck and _CLEANER_COMMAND in _read(stat.pid, "cmdline"):
                        self._cleaners = self._cleaners | {stat.identity}
            self._known, self._cleaners, self._scan_failed = living, self._cleaners & living, False
            if pids := {pid for pid, _ in living}:
                self._memory.note(pids)
            else:
                self._old_marks = set()
                self._removed = self._memory.clear() or self._removed
            self._save()
            return pids

    def signal(self, *numbers: int, spare_cleaners: bool = False) -> set[int]:
        """Signals every living process, and returns their pids."""
        pids = self.refresh()
        spared = self.cleaners if spare_cleaners else set()
        # Without /proc, only the group reaches what was started since the last scan.
        group = self._living_group() if self._scan_failed else None
        if group and spared:
            # The cleaners are in it too.
            group, pids = None, pids - {group}
        targets = []
        for pid, started in self._known:
            with suppress(OSError):
                if pid not in spared and os.getpgid(pid) != group and _is_same(pid, started):
                    targets.append(pid)
        for target in [*targets, -group] if group else targets:
            for number in numbers:
                with suppress(OSError):
                    os.kill(target, number)
        return {*pids, *targets} - spared

    def stop_all(self, timeout_s: float) -> bool:
        """For when keeper or relay has lost the other. Returns whether all have gone."""
        self.signal(signal.SIGTERM, signal.SIGCONT)
        self._signal_until_gone(timeout_s)
        self._signal_until_gone(_LAST_STEP_S, signal.SIGKILL, spare_cleaners=True)
        self._signal_until_gone(_LAST_STEP_S)
        return self._signal_until_gone(_LAST_STEP_S, signal.SIGKILL)

    def spare_survivors(self) -> None:
        self._spared |= self._known
        self.group = None

    def close(self) -> None:
        if self._folder and not self._known and not self._scan_failed:
            self._folder.discard_record()

    def _signal_until_gone(self, timeout_s: float, *numbers: int, spare_cleaners: bool = False) -> bool:
        due_at = time.monotonic() + timeout_s
        while (pids := self.signal(*numbers, spare_cleaners=spare_cleaners)) and time.monotonic() < due_at:
            time.sleep(_POLL_S)
        return not pids

    def _living_group(self) -> int | None:
        return group if (group := self.group) and _has_child(os.P_PGID, group) else None

    def _has_old_mark(self, stat: _Stat) -> bool:
        """Finds what a dead tailrace's worker started after its last record was written."""
        if not self._old_marks:
            return False
        variables = _read(stat.pid, "environ").split(b"\0")
        return any(f"{MARK_VARIABLE}={mark}".encode() in variables for mark in self._old_marks)

    def _save(self) -> None:
        if self._folder is None:
            return
        marks = {self.mark, *self._old_marks}
        record = Record(self._folder.inherited.boot_id, marks, self._known, set(self._memory.files))
        if record != self._saved or not self._folder.has_record:
            # A full disk must not stop the supervision that the record only backs up.
            with suppress(OSError):
                self._folder.save(record)
                self._saved = record
