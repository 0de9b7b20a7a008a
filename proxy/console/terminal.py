"""Lays text out in a terminal's cells. Whatever a client or the worker wrote stays text."""

import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import NamedTuple

from proxy.runtime.values import duration

# Python takes these for printable, but terminals disagree on their width, or show nothing.
_UNSTEADY = re.compile("[\u115f-\u11ff\u3164\ufe00-\ufe0f\uffa0]")
PROSE_CELLS = 100
_ELLIPSIS = "..."
_NEWS_S = 1
_REMINDER_S = 10


def printable(text: str) -> str:
    """Spells out what could drive a terminal or forge a line, and the characters that the locale lacks."""
    if text.isascii() and text.isprintable():
        return text
    safe = "".join(
        char if char.isprintable() and not _UNSTEADY.match(char) else ascii(char)[1:-1] for char in text
    )
    encoding = sys.stdout.encoding or "utf-8"
    return safe.encode(encoding, "backslashreplace").decode(encoding)


class ScreenSize(NamedTuple):
    columns: int
    lines: int


def can_redraw() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def terminal_size() -> ScreenSize:
    """Less a line for the cursor. It is 80 by 24 without a terminal, unless COLUMNS and LINES are set."""
    columns, lines = shutil.get_terminal_size()
    return ScreenSize(columns, max(1, lines - 1))


def prose_width() -> int:
    return min(PROSE_CELLS, terminal_size().columns) if sys.stdout.isatty() else PROSE_CELLS


def cells(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_cells_of, text))


def _cells_of(char: str) -> int:
    if unicodedata.category(char) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def _start_of(text: str, width: int) -> str:
    for at, char in enumerate(text):
        if (width := width - _cells_of(char)) < 0:
            return text[:at]
    return text


def clip(text: str, width: int) -> str:
    if cells(text) <= width:
        return text
    return _start_of(_start_of(text, width - len(_ELLIPSIS)) + _ELLIPSIS, width)


def labelled(label: str, text: str, width: int, max_lines: int | None = None) -> list[str]:
    """Wraps the text beside its label. Later lines are indented, so that none can pass for one of ours."""
    room, lines = max(width - len(label), 2), [""]
    for word in printable(text).split(" "):
        if lines[-1] and cells(lines[-1]) + 1 + cells(word) <= room:
            lines[-1] += f" {word}"
            continue
        while word:
            piece = _start_of(word, room)
            lines.append(piece)
            word = word[len(piece) :]
    lines = lines[1:] or lines
    if max_lines and len(lines) > max_lines:
        lines[max_lines - 1 :] = [clip(" ".join(lines[max_lines - 1 :]), room)]
    return [(" " * len(label) if at else label) + line for at, line in enumerate(lines)]


class Column(NamedTuple):
    title: str
    is_number: bool = False
    least: int | None = None
    """How far it may be narrowed: not at all if None, and 0 lets it be left out."""


def table(columns: Sequence[Column], rows: Iterable[Sequence[str]], width: int) -> list[str]:
    """The titles and the rows. The first column is narrowed last, since it is there to be copied."""
    texts = [[column.title for column in columns], *([printable(text) for text in row] for row in rows)]
    widths = [max(map(cells, column)) for column in zip(*texts, strict=True)]
    gap = 2

    def excess() -> int:
        return sum(one + gap for one in widths if one) - gap - width

    for at, column in reversed(list(enumerate(columns))):
        if at == 0 and excess() > 0:
            gap = 1
        if column.least is not None and excess() > 0:
            narrowed = max(widths[at] - excess(), min(widths[at], column.least))
            widths[at] = narrowed if column.least or narrowed > len(column.title) + len(_ELLIPSIS) else 0

    def fitted(text: str, column: Column, room: int) -> str:
        text = clip(text, room)
        padding = " " * (room - cells(text))
        return padding + text if column.is_number else text + padding

    lines = ([fitted(*cell) for cell in zip(row, columns, widths, strict=True) if cell[2]] for row in texts)
    return [clip((" " * gap).join(line).rstrip(), width) for line in lines]


class ProgressLines:
    """Tells a person, or a script's log, how a command that waits is getting on.

    `say` and `step` print lines that stay. A terminal draws each `waiting` over the last.
    """

    def __init__(self) -> None:
        self.aftermath = "Nothing was changed."
        """What is true if the command is interrupted now."""
        self._began_at = self._printed_at = monotonic()
        self._waiting_for: str | None = None
        self._is_line_open = False

    def say(self, text: str, end: str = "\n") -> None:
        self.clear()
        print(printable(text), end=end, flush=True)

    def step(self, text: str) -> None:
        self.clear()
        print("\n".join(labelled(self._stamp(), text, prose_width())), flush=True)
        self._printed_at = monotonic()

    def waiting(self, text: str, *, is_news: bool = True) -> None:
        if can_redraw():
            line = clip(self._stamp() + printable(text), terminal_size().columns - 1)
            print(f"\r{line}\x1b[K", end="", flush=True)
            self._is_line_open = True
            return
        is_news = is_news and text != self._waiting_for
        is_first = is_news and self._waiting_for is None
        if is_first or monotonic() - self._printed_at >= (_NEWS_S if is_news else _REMINDER_S):
            self._waiting_for = text
            self.step(text)

    def clear(self) -> None:
        if self._is_line_open:
            self._is_line_open = False
            print("\r\x1b[K", end="", flush=True)

    def _stamp(self) -> str:
        return f"{duration(monotonic() - self._began_at):>6}  "
