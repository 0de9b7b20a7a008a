"""The latest lines of one kind, in a file in memory that the keeper holds, so that they outlast any relay.

The lines lie in pages, which are filled in turn. Only the leading relay writes. Relays of different releases
share the file, so another layout needs another place in it.
"""

import os
import struct
from collections.abc import Iterator, Sequence

_PAGE_LINES = 250
# Several times what the longest lines take. Only the part that is written takes memory.
_PAGE_BYTES = 2 * 1024 * 1024
_TABLE_BYTES = 4096


class Ring:
    def __init__(self, descriptor: int, start: int, lines: int) -> None:
        self._descriptor, self._start, self._lines = descriptor, start, lines
        self._pages = -(-lines // _PAGE_LINES) + 1
        self._table = struct.Struct(f"{1 + 2 * self._pages}I")
        """The page being filled, and then each page's count of lines and of bytes."""
        self.end = self._place_of(self._pages)

    def __len__(self) -> int:
        return min(self._lines, sum(self._read_table()[1::2]))

    def extend(self, lines: Sequence[bytes]) -> None:
        """The table is written after the lines that it tells of, so a relay may be killed at any point."""
        table, at = self._read_table(), 0
        while at < len(lines):
            page = table[0]
            count, size = table[1 + 2 * page : 3 + 2 * page]
            fitting = lines[at : at + _PAGE_LINES - count]
            while size + len(data := b"\n".join([*fitting, b""])) > _PAGE_BYTES:
                fitting = fitting[: len(fitting) // 2]
            if fitting:
                os.pwrite(self._descriptor, data, self._place_of(page) + size)
                table[1 + 2 * page : 3 + 2 * page] = count + len(fitting), size + len(data)
                at += len(fitting)
            elif count:
                page = table[0] = (page + 1) % self._pages
                table[1 + 2 * page : 3 + 2 * page] = 0, 0
            else:
                at += 1  # no page could hold this one
            os.pwrite(self._descriptor, self._table.pack(*table), self._start)

    def pages(self, holding: bytes = b"") -> Iterator[list[bytes]]:
        """Each page's lines that hold these bytes, newest first. Lines may be added between two pages."""
        newest, left = self._read_table()[0], self._lines
        for back in range(self._pages):
            page = (newest - back) % self._pages
            count, size = self._read_table()[1 + 2 * page : 3 + 2 * page]
            data = os.pread(self._descriptor, size, self._place_of(page))
            lines = data.split(b"\n")[-2::-1][:left] if holding in data else []
            yield [line for line in lines if holding in line]
            if (left := left - count) <= 0:
                return

    def oldest(self) -> bytes | None:
        table = self._read_table()
        surplus = max(0, sum(table[1::2]) - self._lines)
        for ahead in range(1, self._pages + 1):
            page = (table[0] + ahead) % self._pages
            count, size = table[1 + 2 * page : 3 + 2 * page]
            if surplus < count:
                return os.pread(self._descriptor, size, self._place_of(page)).split(b"\n")[surplus]
            surplus -= count
        return None

    def _place_of(self, page: int) -> int:
        return self._start + _TABLE_BYTES + page * _PAGE_BYTES

    def _read_table(self) -> list[int]:
        written = os.pread(self._descriptor, self._table.size, self._start)
        return list(self._table.unpack(written.ljust(self._table.size, b"\0")))
