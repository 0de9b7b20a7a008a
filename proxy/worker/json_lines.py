"""Reads what vLLM prints under `--logging-config.formatter json` as the text that it would have printed."""

import re

import msgspec

from proxy.keeper.output import MAX_LINE_CHARACTERS

_MAX_RECORD_CHARACTERS = 16 * MAX_LINE_CHARACTERS
_LINES_AT_EACH_END = 200
_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")


class _Record(msgspec.Struct):
    """As python-json-logger writes it. A message, and a traceback, can have many lines."""

    levelname: str
    message: str
    asctime: str = ""
    name: str = ""
    process_name: str = msgspec.field(default="", name="processName")
    process: int = 0
    exc_info: str | None = None

    def lines(self) -> list[str]:
        when = self.asctime[5:19] if _TIME.match(self.asctime) else ""
        prefix = f"({self.process_name} pid={self.process}) {self.levelname} {when} [{self.name}] "
        lines = f"{self.message}\n{self.exc_info or ''}".split("\n")
        del lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END]
        return [prefix + line for line in lines if line]


def is_cut(line: str) -> bool:
    """Whether the keeper may have cut it, so that the next line is its sequel."""
    return len(line) == MAX_LINE_CHARACTERS


class JsonLines:
    """Puts a long record together again, since a traceback has its error at the very end."""

    def __init__(self) -> None:
        self._pieces: list[str] = []

    def as_text(self, line: str) -> list[str]:
        """Any other line comes back as it is."""
        if not (self._pieces or line.startswith('{"')):
            return [line]
        pieces, self._pieces = [*self._pieces, line], []
        try:
            return msgspec.json.decode(whole := "".join(pieces), type=_Record).lines()
        except (msgspec.DecodeError, ValueError, RecursionError):
            if is_cut(line) and len(whole) < _MAX_RECORD_CHARACTERS:
                self._pieces = pieces
                return []
            return pieces
