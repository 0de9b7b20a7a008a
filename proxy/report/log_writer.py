"""Writes log lines from a thread, so that a reader that stops costs lines and never a stream."""

import fcntl
import io
import os
import select
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_PENDING_BYTES = 8 * 1024 * 1024
_FLUSH_TIMEOUT_S = 2
# Lines that come this close together share one write, and one hand-over of the interpreter lock.
_BATCH_S = 0.01
_BUSY_BATCH_S = 0.1
_BUSY_AFTER_BATCHES = 5


def _file_ends_midline(fd: int) -> bool | None:
    """None for what cannot be read back, such as a pipe."""
    with suppress(OSError):
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode):
            # The descriptor itself is open for writing only.
            with Path(f"/proc/self/fd/{fd}").open("rb") as file:
                file.seek(max(status.st_size - 1, 0))
                return file.read(1) not in (b"", b"\n")
    return None


class LogWriter:
    def __init__(self, fd: int) -> None:
        self.dropped = 0
        self._fd = fd
        self.lock_descriptor: int | None = None
        """A file that relays lock while they write, since a pipe would mix their batches in mid-line."""
        self.before_write: Callable[[], None] = lambda: None
        self._midline: bool | None = None
        self._pending: list[bytes] = []
        self._pending_bytes = 0
        self._lock = threading.Lock()
        self._has_work = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="log writer", daemon=True)
        self._thread.start()

    @property
    def has_pending(self) -> bool:
        return self._pending_bytes > 0

    def write_line(self, line: bytes) -> None:
        with self._lock:
            if self._pending_bytes + len(line) >= MAX_PENDING_BYTES:
                self.dropped += 1
                return
            if not self._pending:
                self._has_work.set()
            self._pending.append(line)
            self._pending_bytes += len(line) + 1

    def msg(self, line: str) -> None:
        self.write_line(line.encode(errors="replace"))

    debug = info = warning = error = critical = msg

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            self._has_work.set()
        self._thread.join(_FLUSH_TIMEOUT_S)
        if self.lock_descriptor is not None and not self._thread.is_alive():
            os.close(self.lock_descriptor)

    def _run(self) -> None:
        batches_in_a_row = 0
        while True:
            batches_in_a_row = batches_in_a_row + 1 if self._pending else 0
            self._has_work.wait()
            with self._lock:
                lines, self._pending = self._pending, []
                if not self._closing.is_set():
                    self._has_work.clear()
            if not lines:
                return
            batch = b"\n".join([*lines, b""])  # a second copy would have malloc fetch fresh pages each time
            self.before_write()
            with self._turn():
                unwritten = self._write(batch) if self._end_torn_line() else batch
            with self._lock:
                self._pending_bytes -= len(batch)
                self.dropped += unwritten.count(b"\n")
            self._closing.wait(_BUSY_BATCH_S if batches_in_a_row >= _BUSY_AFTER_BATCHES else _BATCH_S)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._lock_file(fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._lock_file(fcntl.LOCK_UN)

    def _lock_file(self, operation: int) -> None:
        if self.lock_descriptor is not None:
            with suppress(OSError):
                fcntl.lockf(self.lock_descriptor, operation)

    def _end_torn_line(self) -> bool:
        """Keeps what a full disk cut short from spoiling the next line. False while nothing fits."""
        if self._midline is None:
            # The disk may have been full when an earlier tailrace ended.
            self._midline = bool(_file_ends_midline(self._fd))
        # The cure for the full disk may have been to empty the file.
        elif self._midline and _file_ends_midline(self._fd) is False:
            self._midline = False
        return not self._midline or not self._write(b"\n")

    def _write(self, data: bytes) -> bytes:
        """Returns what could not be written."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._fd, rest) :]
            except BlockingIOError:
                # Another process that shares the descriptor may have made it non-blocking.
                select.select([], [self._fd], [])
            except OSError:
                break
        if written := len(data) - len(rest):
            self._midline = not data.endswith(b"\n", 0, written)
        return rest.tobytes()


def write_to_stderr(text: str) -> None:
    """Writes to stderr, but gives up on a reader that has stopped: `print` would hold the exit for ever."""
    try:
        writer = LogWriter(sys.stderr.fileno())
    except io.UnsupportedOperation:
        print(text, file=sys.stderr)  # a caller has put a buffer in its place
    else:
        writer.write_line(text.encode(errors="backslashreplace"))
        writer.close()
