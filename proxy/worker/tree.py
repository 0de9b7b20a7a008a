"""Every process of the worker, wherever it has moved. These calls read /proc, so run them in a thread."""

import ctypes
import errno
import os
import secrets
import signal
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from proxy.worker.child import Child
from proxy.worker.run_folder import Record, RunFolder

MARK_VARIABLE = "SUPERVISED_BY_TAILRACE"
_PR_SET_CHILD_SUBREAPER = 36


class _Stat(NamedTuple):
    """The fields of /proc/PID/stat that matter here."""

    pid: int
    started: int
    """Clock ticks since boot. psutil's `create_time` shifts when the wall clock is set."""
    parent: int
    dead: bool

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.started


def _stat(pid: int) -> _Stat | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        # A leader shows as a zombie while its threads, stuck in the driver, still hold the GPU.
        return _Stat(pid, int(fields[19]), int(fields[1]), fields[0] in b"ZX" and int(fields[17]) <= 1)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise  # the process may well be alive
        return None
    except IndexError:
        return None


def _scan() -> list[_Stat]:
    return [stat for stat in map(_stat, psutil.pids()) if stat]


class ProcessTree:
    def __init__(self, folder: RunFolder) -> None:
        # Orphans become our children, not init's, even those in a session of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._folder = folder
        self._lock = threading.Lock()
        self._mark = secrets.token_hex(16)
        self._old_marks = set(folder.inherited.marks)
        self._known = set(folder.inherited.processes)
        self._saved: Record | None = None
        # What a shell started before it became tailrace is not the worker's.
        self._spared = {stat.identity for stat in _scan() if stat.parent == os.getpid()}

    @property
    def environ(self) -> dict[str, str]:
        return {MARK_VARIABLE: self._mark}

    def refresh(self) -> set[int]:
        """The living pids. Also reaps dead orphans, and records the rest for the next tailrace."""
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
                    Child.reap_unless_awaited(stat.pid)
                if stat.pid == os.getpid() or stat.identity in self._spared:
                    continue
                pending += children.pop(stat.pid, [])
                if not stat.dead:
                    living.add(stat.identity)
            self._known = living
            if not living:
                self._old_marks = set()
            self._save()
            return {pid for pid, _ in living}

    def signal(self, *numbers: signal.Signals) -> set[int]:
        """Signals every living process, and returns their pids."""
        pids = self.refresh()
        for pid, started in self._known:
            if (stat := _stat(pid)) and stat.started == started:
                for number in numbers:
                    with suppress(OSError):
                        os.kill(pid, number)
        return pids

    def spare_survivors(self) -> None:
        self._spared |= self._known

    def close(self) -> None:
        if not self._known:
            self._folder.discard_record()

    def _has_old_mark(self, stat: _Stat) -> bool:
        """Finds what a dead tailrace's worker started after its last record was written."""
        if self._old_marks:
            with suppress(psutil.Error, OSError):
                return psutil.Process(stat.pid).environ().get(MARK_VARIABLE) in self._old_marks
        return False

    def _save(self) -> None:
        record = Record(self._folder.inherited.boot_id, {self._mark, *self._old_marks}, self._known)
        if record != self._saved:
            # A full disk must not stop the supervision that the record only backs up.
            with suppress(OSError):
                self._folder.save(record)
                self._saved = record
