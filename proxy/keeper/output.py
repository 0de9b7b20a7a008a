"""What the workers and the hooks print. It waits here until a relay has logged it."""

import asyncio
import codecs
import re
from collections import deque
from collections.abc import AsyncIterator
from contextlib import closing
from itertools import islice
from time import monotonic
from typing import IO, NamedTuple

from proxy.runtime.channel import Message
from proxy.runtime.tasks import Changes

MAX_LINE_CHARACTERS = 16 * 1024
_MAX_UNLOGGED_CHARACTERS = 512 * 1024
_KEPT_CHARACTERS = 512 * 1024  # of logged lines, in which the next relay may have to find an error
_OVERHEAD_CHARACTERS = 60  # what a line costs in memory beside its text
_READ_BYTES = 16 * 1024
_PASSAGE_LINES = 256
_LINE = re.compile(rf"[^\r\n]{{1,{MAX_LINE_CHARACTERS}}}")
_BATCH_CHARACTERS = 32 * 1024


class Passage(NamedTuple):
    """Lines that one run of a command printed together. One without any is the end of that run's output."""

    at: float
    worker: int
    name: str
    lines: list[str]

    @property
    def size(self) -> int:
        return sum(map(len, self.lines)) + _OVERHEAD_CHARACTERS * (len(self.lines) + 2)


class Output:
    """Passages are numbered from 0. A command that prints faster than a relay reads has to wait."""

    def __init__(self) -> None:
        self._logged: deque[Passage] = deque()
        self._unlogged: deque[Passage] = deque()
        self._logged_count = self._logged_size = self._unlogged_size = 0
        self._changes = Changes()

    async def collect(self, pipe: IO[bytes], worker: int, name: str) -> None:
        """Returns when every process that holds the pipe has closed it."""
        reader = asyncio.StreamReader(_READ_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
        with closing(transport):
            async for lines in _lines_of(reader):
                for start in range(0, len(lines), _PASSAGE_LINES):
                    await self._add(Passage(monotonic(), worker, name, lines[start : start + _PASSAGE_LINES]))
        await self._add(Passage(monotonic(), worker, name, []))

    def note_logged(self, count: int) -> None:
        while self._logged_count < count and self._unlogged:
            self._logged.append(passage := self._unlogged.popleft())
            self._logged_count += 1
            self._logged_size += (size := passage.size)
            self._unlogged_size -= size
        while self._logged_size > _KEPT_CHARACTERS:
            self._logged_size -= self._logged.popleft().size
        self._changes.announce()

    async def read(self, start: int, *, wait: bool) -> Message:
        """A batch from `start` on, or from the oldest that is kept. Asking confirms all before `start`."""
        self.note_logged(start)
        if wait:
            await self._changes.until(lambda: self._unlogged or start < self._logged_count)
        oldest = self._logged_count - len(self._logged)
        is_new = start >= self._logged_count or not self._logged
        start = self._logged_count if is_new else max(start, oldest)
        passages, size = [], 0
        for passage in self._unlogged if is_new else islice(self._logged, start - oldest, None):
            passages.append(passage)
            if (size := size + passage.size) > _BATCH_CHARACTERS:
                break
        return {"passages": passages, "next": start + len(passages), "new": is_new}

    async def _add(self, passage: Passage) -> None:
        await self._changes.until(lambda: self._unlogged_size <= _MAX_UNLOGGED_CHARACTERS)
        self._unlogged.append(passage)
        self._unlogged_size += passage.size
        self._changes.announce()


async def _lines_of(reader: asyncio.StreamReader) -> AsyncIterator[list[str]]:
    """Those of each read, less empty ones. The CR with which a progress bar redraws itself ends one too."""
    decoder, rest, data = codecs.getincrementaldecoder("utf-8")("backslashreplace"), "", b"\n"
    while data:
        data = await reader.read(_READ_BYTES)
        text = rest + decoder.decode(data, final=not data)
        lines, rest = _LINE.findall(text), ""
        if data and lines and text[-1] not in "\r\n":
            rest = lines.pop()
        yield lines
