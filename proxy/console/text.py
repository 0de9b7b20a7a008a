"""Lays text out in a terminal's cells. Whatever a client or the worker wrote stays text."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from proxy.runtime.printing import printable

_ELLIPSIS = "..."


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


def duration(seconds: float) -> str:
    whole = int(max(0, seconds))
    if whole < 60:
        return f"{max(0, seconds):.1f}s" if whole < 10 else f"{whole}s"
    if whole < 3600:
        return f"{whole // 60}m{whole % 60:02}s"
    if whole < 86400:
        return f"{whole // 3600}h{whole // 60 % 60:02}m"
    return f"{whole // 86400}d{whole // 3600 % 24:02}h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
