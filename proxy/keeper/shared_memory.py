"""The worker's files in /dev/shm. They hold memory until someone removes them, and a killed worker cannot."""

import fcntl
import os
import re
import signal
import threading
from contextlib import suppress
from pathlib import Path
from time import monotonic

from proxy.runtime.process import lacks_descriptors

File = tuple[str, int]
"""A name with its inode, since the name alone may be another file's by now."""

_FOLDER = Path("/dev/shm").resolve()
_NEW_S = 10  # a file that the worker opens only later than this was made by someone else
_PATIENCE_S = 1


class SharedMemory:
    """Learns which files are the worker's while it lives. These calls block, so run them in a thread."""

    def __init__(self, inherited: set[File]) -> None:
        self.files = set(inherited)
        self._appeared_at: dict[int, float] = {}
        """By inode."""
        self._looking: threading.Thread | None = None
        self._take_stock()

    def has_news(self) -> bool:
        """Whether `note` may learn something now. This only lists the folder, which is quick."""
        return self._needs_second_look or any(inode not in self._appeared_at for _, inode in _listing())

    def note(self, pids: set[int]) -> None:
        """Those files are the worker's that are new, and that one of these processes has open or mapped."""
        present, now = _listing(), monotonic()
        # The maker of a file that has just appeared may be younger than the list of processes.
        self._needs_second_look = any(inode not in self._appeared_at for _, inode in present)
        self._appeared_at = {inode: self._appeared_at.get(inode, now) for _, inode in present}
        self.files &= present
        new = {file for file in present - self.files if now - self._appeared_at[file[1]] < _NEW_S}
        if not new or (self._looking and self._looking.is_alive()):
            return
        # A process that is stuck in the driver keeps a reader of its mappings waiting, perhaps for ever.
        held: set[int] = set()
        self._looking = threading.Thread(target=_find_held, args=[pids, held], name="mappings", daemon=True)
        with suppress(RuntimeError):  # at a limit on tasks
            self._looking.start()
            self._looking.join(_PATIENCE_S)
        self.files |= {file for file in new if file[1] in held}

    def clear(self) -> list[str]:
        """For when the worker's last process has gone. Returns the names that it removed."""
        removed = [name for name, inode in sorted(self.files) if _remove_unused(_FOLDER / name, inode)]
        self.files = set()
        self._take_stock()
        return removed

    def _take_stock(self) -> None:
        """What is there before a worker is never that worker's."""
        self._appeared_at = {inode: float("-inf") for _, inode in _listing()}
        self._needs_second_look = False


def _listing() -> set[File]:
    try:
        with os.scandir(_FOLDER) as entries:
            return {(entry.name, entry.inode()) for entry in entries if entry.is_file(follow_symlinks=False)}
    except OSError as error:
        if lacks_descriptors(error):
            raise  # the files may well be there
        return set()


def _find_held(pids: set[int], inodes: set[int]) -> None:
    """Goes by inodes, since a POSIX semaphore is mapped under a temporary name, and linked to its own."""
    for pid in pids:
        with suppress(OSError):
            device = _FOLDER.stat().st_dev
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    # By its name first: asking about a file on a dead network share would hang.
                    if link.readlink().parent == _FOLDER and (status := link.stat()).st_dev == device:
                        inodes.add(status.st_ino)
            # In this order, a file that is mapped and then closed meanwhile is seen in one or the other.
            mapping = rb"(?m)^\S+ \S+ \S+ %02x:%02x (\d+)" % (os.major(device), os.minor(device))
            inodes.update(map(int, re.findall(mapping, Path(f"/proc/{pid}/maps").read_bytes())))


def _remove_unused(path: Path, inode: int) -> bool:
    """The kernel grants a write lease only on a file that nobody else has open or mapped (fcntl(2)).

    Unlike a search of /proc, that also covers other users and other containers.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            # Whoever opens the file now makes the kernel signal us, and the usual SIGIO would be our end.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            if is_same := os.fstat(descriptor).st_ino == path.lstat().st_ino == inode:
                path.unlink()
            return is_same
        finally:
            os.close(descriptor)
    except OSError as error:
        if lacks_descriptors(error):
            raise  # it stays on the list
        return False
