"""Finds the JSON values in pasted text, whatever stands around them.

Every way of pasting puts a margin before a line, or lines of its own between the stream's. So a value is
taken wherever it starts, with the shape of its margin, by which the stream's lines are told from the rest.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from proxy.observe.decoding import is_json
from proxy.observe.sse import DONE

_MAX_MARGIN_BYTES = 400
_PROMPT = rb"(?:\([\w.-]++\) )?(?:[$%](?: |$)|\[?[\w.-]++@[\w.-]++[^\r\n$#%]{0,200}+[$#%](?: |$)|PS [A-Z/])"
_FENCE = rb"[ >]{0,8}+(?:```|~~~|\{(?:code|noformat)[:}])"
BORDER = re.compile(_FENCE + rb"|\^C|" + _PROMPT + "|❯|➜".encode(), re.MULTILINE)  # noqa: RUF001  # a prompt
"""A code fence or a shell prompt, which no stream runs across."""

_START = re.compile(rb'(?<![A-Za-z_"])(data|error): ?(?=\{|\[DONE\])|(?=\{\s*+(?:"|\Z))')
_OTHER_DATA = re.compile(rb"(?<![A-Za-z_\"])data: ?(?!.{0,8}data:)")
_EVENT_NAME = re.compile(rb"(?<![A-Za-z_])event: ?([\w.-]{1,128}+)\s*+\Z")
_TO_BRACE = re.compile(rb'(?:[^{}"]++|"(?:[^"\\]++|\\.)*+")*+([{}]|\Z)')
_MORE_JSON = re.compile(rb'\s*+(?:["{}\]]|(?:\[|true|false|null|-?[\d.e-]++),?\s*+\Z|\Z)')
_MORE_DATA = re.compile(rb'data:(?! ?(?:\{"|\[DONE))')
_INDENTED = re.compile(rb'\s++["{}\]]|["}]')
_WORD = re.compile(rb"[\w.+\x80-\xff-]++")


@dataclass(slots=True)
class Value:
    """A JSON object or the data of an event, as far as it goes."""

    margin: bytes
    """The shape of what stands before it on its line."""
    kind: bytes
    """`data`, `error`, or empty for an object that stands alone."""
    name: bytes = b""
    lines: list[bytes] = field(default_factory=list)
    depth: int = 0
    """How many braces were left open."""
    reindented: bool = False
    after_blank: bool = False
    text: bytes = b""
    is_whole: bool = False


@dataclass(slots=True)
class Section:
    """What stands between two borders."""

    values: list[Value] = field(default_factory=list)
    other_lines: list[bytes] = field(default_factory=list)
    """Among them may be an HTTP head."""


def shape_of(margin: bytes) -> bytes:
    """Times, levels and names differ from line to line, and an array adds brackets and commas."""
    return b" ".join(_WORD.sub(b"w", margin[:_MAX_MARGIN_BYTES].rstrip(b"[, \t")).split()).replace(
        b"[ ", b"["
    )


@lru_cache(maxsize=64)
def _margin_like(shape: bytes) -> re.Pattern[bytes]:
    pattern = (
        re.escape(shape).replace(rb"\[", rb"\[ *+").replace(b"\\ ", rb"\s++").replace(b"w", _WORD.pattern)
    )
    return re.compile(rb"\s*+" + pattern + b" ?" if shape else b"")


def scan(data: bytes) -> list[Section]:
    scanner = _Scanner()
    for line in data.splitlines():
        scanner.read(line)
    for value in (value for section in scanner.sections for value in section.values):
        value.text = b" ".join(value.lines).strip()
        value.is_whole = value.text == DONE or is_json(value.text)
    return scanner.sections


class _Scanner:
    def __init__(self) -> None:
        self.sections = [Section()]
        self._open: Value | None = None
        self._name = b""
        self._after_blank = False

    def read(self, line: bytes) -> None:
        if (value := self._open) and (rest := self._continuation(value, line)) is not None:
            self._read_values(rest, self._extend(value, rest, 0), value.margin)
            return
        self._open = None
        if BORDER.match(line):
            self.sections.append(Section())
        if not self._read_values(line, 0, None):
            self._read_other(line)

    def _continuation(self, value: Value, line: bytes) -> bytes | None:
        margin = _margin_like(value.margin).match(line)
        rest = line[margin.end() :] if margin else line
        if not value.kind:
            return rest if _MORE_JSON.match(rest) else None
        if _MORE_DATA.match(rest.lstrip()):
            return rest.lstrip().removeprefix(b"data:")
        value.reindented = bool(_INDENTED.match(rest))
        return None

    def _read_values(self, line: bytes, at: int, margin: bytes | None) -> bool:
        """A line may hold several, as an array does, or a stream whose line ends were lost."""
        found = False
        while not self._open and (start := _START.search(line, at)):
            before, found = line[at : start.start()], True
            if named := _EVENT_NAME.search(before):
                self._name, before = named[1], before[: named.start()]
            margin = shape_of(before) if margin is None else margin
            value = self._add(margin, start[1] or b"")
            if line.startswith(DONE, start.end()):
                value.lines, at = [DONE], start.end()
            else:
                at = self._extend(value, line, start.end())
        return found

    def _read_other(self, line: bytes) -> None:
        if named := _EVENT_NAME.search(line):
            self._name = named[1]
        elif other := _OTHER_DATA.search(line):
            self._add(shape_of(line[: other.start()]), b"data").lines.append(line[other.end() :])
        else:
            self._after_blank = True
            self.sections[-1].other_lines.append(line)

    def _add(self, margin: bytes, kind: bytes) -> Value:
        value = Value(margin, kind, self._name, after_blank=self._after_blank)
        self.sections[-1].values.append(value)
        self._name, self._after_blank = b"", False
        return value

    def _extend(self, value: Value, line: bytes, start: int) -> int:
        """Adds the line to the value, up to the brace that closes it. Returns where it stopped."""
        at, self._open = start, None
        while (step := _TO_BRACE.match(line, at)) and step[1]:
            at = step.end()
            value.depth += 1 if step[1] == b"{" else -1
            if not value.depth:
                value.lines.append(line[start:at])
                return at
        value.lines.append(line[start:])
        # With no step, the line ends inside a string, which no later line can go on with.
        self._open = value if step else None
        return len(line)
