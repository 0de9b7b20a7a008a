"""What the worker and the hooks print. It waits here until a relay has logged it."""

import io
import threading
from collections import deque
from itertools import islice
from time import monotonic
from typing import IO, NamedTuple

from proxy.runtime.channel import Message
from proxy.runtime.threads import ThreadChanges

MAX_LINE_CHARACTERS = 16 * 1024
_MAX_UNLOGGED_CHARACTERS = 512 * 1024
_KEPT_CHARACTERS = 512 * 1024  # of logged lines, in which the next relay may have to find an error
_LINE_OVERHEAD_CHARACTERS = 150
_BATCH_CHARACTERS = 32 * 1024


class Line(NamedTuple):
    """One line of one run of a command. None as its text is the end of that run's output."""

    at: float
    name: str
    run: str
    text: str | None

    @property
    def size(self) -> int:
        return len(self.text or "") + _LINE_OVERHEAD_CHARACTERS


class Output:
    """Lines are numbered from 0. A command that prints faster than a relay reads has to wait."""

    def __init__(self) -> None:
        self._logged: deque[Line] = deque()
        self._unlogged: deque[Line] = deque()
        self._logged_count = self._logged_size = self._unlogged_size = 0
        self._room = threading.Condition()
        self._changes = ThreadChanges()

    def collect(self, pipe: IO[bytes], name: str, run: str) -> None:
        threading.Thread(
            target=self._read, args=[pipe, name, run], name=f"{name} output", daemon=True
        ).start()

    def note_logged(self, count: int) -> None:
        with self._room:
            while self._logged_count < count and self._unlogged:
                self._logged.append(line := self._unlogged.popleft())
                self._logged_count += 1
                self._logged_size += line.size
                self._unlogged_size -= line.size
            while self._logged_size > _KEPT_CHARACTERS:
                self._logged_size -= self._logged.popleft().size
            self._room.notify_all()

    async def read(self, start: int, *, wait: bool) -> Message:
        """A batch from that line on, or from the oldest that is kept. Asking confirms all before `start`."""
        self.note_logged(start)
        if wait:
            await self._changes.until(lambda: self._unlogged or start < self._logged_count)
        with self._room:
            oldest = self._logged_count - len(self._logged)
            is_new = start >= self._logged_count or not self._logged
            start = self._logged_count if is_new else max(start, oldest)
            lines, size = [], 0
            for line in self._unlogged if is_new else islice(self._logged, start - oldest, None):
                lines.append(line)
                if (size := size + line.size) > _BATCH_CHARACTERS:
                    break
        return {"lines": lines, "next": start + len(lines), "new": is_new}

    def _read(self, pipe: IO[bytes], name: str, run: str) -> None:
        try:
            # Universal newlines also end a line at the CR with which a progress bar redraws itself.
            with io.TextIOWrapper(pipe, "utf-8", "backslashreplace") as output:
                while text := output.readline(MAX_LINE_CHARACTERS):
                    if text := text.removesuffix("\n"):
                        self._add(Line(monotonic(), name, run, text))
        finally:
            self._add(Line(monotonic(), name, run, None))

    def _add(self, line: Line) -> None:
        with self._room:
            while self._unlogged_size > _MAX_UNLOGGED_CHARACTERS:
                self._room.wait()
            self._unlogged.append(line)
            self._unlogged_size += line.size
            if len(self._unlogged) == 1:
                self._changes.announce()
