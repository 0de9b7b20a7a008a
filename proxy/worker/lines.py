"""Reads the lines that a command prints: vLLM's JSON as text, and each line's level. No I/O and no clock."""

import re
from logging import DEBUG, ERROR, INFO, WARNING

import msgspec

from proxy.keeper.output import MAX_LINE_CHARACTERS

# Every mark is at a line's start. What follows may be a prompt, and may be long.
_HEAD_CHARACTERS = 300
_KEPT_SPEAKERS = 64

_MAX_RECORD_CHARACTERS = 16 * MAX_LINE_CHARACTERS
_LINES_AT_EACH_END = 200
_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_MARK = re.compile(
    # vLLM's "(EngineCore pid=41) ", or torch's "[rank0]: "
    r"(?P<speaker>(?:\([^()]*pid=\d[^()]*\) ?|\[rank\d+\]: ?)*)"
    # A time, as SGLang, TGI and most formats of Python's logging begin with, and perhaps a logger's name
    r"(?P<time>\[\d{4}-\d\d-\d\d[ T][^\]]{5,60}\]\s*"
    r"|\d{4}-\d\d-\d\d[ T][\d:.,]+Z?\s+(?:[-|] (?:[a-z_][\w.]* [-|] )?)?)?"
    r"(?:"
    # "ERROR 01-02 ...", "ERROR:   ", "ERROR:root:", "[ERROR]" and "[ERROR|file.py:1]"
    r"\[?(?P<word>TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)[\s:|\]]"
    # glog's "E0102 03:04:05", and torch's "[E102 03:04:05" or "[E socket.cpp:1]"
    r"|\[?(?P<letter>[IWEF])(?:\d{3,8} \d\d:\d\d:\d\d| [\w.]+:\d+\])"
    # "node:41:41 [0] NCCL WARN", in newer releases with a file and line
    r"|\S+:\d+:\d+ \[\d+\] (?:\S+:\d+ (?:\(\w+\) )?)?NCCL (?P<nccl>INFO|WARN|ERROR)"
    r"|(?P<warning>\S+:\d+: \w*Warning: )"
    r"|(?P<error>(?: +[|+] )?(?:Exception Group )?Traceback \(most recent call last\):"
    r"|(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception): "
    r"|The above exception was the direct cause|During handling of the above exception"
    r"|Fatal Python error: |terminate called |[\w./-]+(?: \w+)?: error: )"
    r")?"
)
# Inside a message, the quotes would be escaped.
_JSON_LEVEL = re.compile(r'[{,] ?"levelname": ?"(\w)')
_JSON_ANSWERED_GET = re.compile(r'"message": ?"[^"\\]* - \\"GET /\S* HTTP/[\d.]+\\" [1-4]\d\d"')
_LEVELS = {"W": WARNING, "E": ERROR, "C": ERROR, "F": ERROR}
_TRACEBACK = "Traceback (most recent call last):"
# What comes before a traceback that the worker lives through, as in a healthy start of vLLM.
_HARMLESS = re.compile(r"Exception ignored|but failed to import$")
# An access log's line for a GET that did not fail: uvicorn's, the common format's, or llama.cpp's.
_ANSWERED_GET = re.compile(
    r"""[^"']* - (?:\[[^\]]*\] )?"GET /\S* HTTP/[\d.]+" [1-4]\d\d\b"""
    r"|srv +log_server_r: (?:done )?request: GET /\S* \S+ [1-4]\d\d$"
)


class Levels:
    """Reads one command's lines in order, since those of a traceback carry no mark of their own."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[int, bool]] = {}
        """By process: the level that indented lines take, and whether they are a traceback's frames."""
        self._last = ""
        self._cut_record: int | None = None
        """The level of a JSON record that goes on in the next line."""

    def of(self, line: str) -> int:
        if level := self._cut_record or _level_in_json(line):
            self._cut_record = level if _is_cut(line) else None
            return level
        return self._of_text(line)

    def _of_text(self, line: str) -> int:
        before, head = self._last, line[:_HEAD_CHARACTERS]
        self._last = head
        if "\x1b" in head:
            head = _COLOUR.sub("", head)
        if (mark := _MARK.match(head)) is None:
            return INFO
        speaker, kind = mark["speaker"], mark.lastgroup
        if kind in ("speaker", "error") and speaker in self._open:
            level, in_traceback = self._open[speaker]
            if kind == "speaker" and head.startswith(" ", mark.end()):
                return level
            if in_traceback and not head.endswith(_TRACEBACK):
                # The exception, whose class can have any name.
                self._open[speaker] = level, False
                return level
        if kind in ("speaker", "time", None):
            # SGLang puts words of its own before a traceback.
            level = ERROR if head.endswith(_TRACEBACK) else INFO
        elif kind in ("warning", "error"):
            level = WARNING if kind == "warning" else ERROR
        else:
            level = _LEVELS.get(mark[kind][0], INFO)
        if kind == "error" and head.endswith(_TRACEBACK) and _HARMLESS.search(before):
            level = WARNING
        if level > INFO:
            if len(self._open) >= _KEPT_SPEAKERS:
                self._open.clear()
            self._open[speaker] = level, kind != "word" and head.endswith(_TRACEBACK)
            return level
        # Another thread's record can come between a traceback's lines.
        if speaker in self._open and not self._open[speaker][1]:
            del self._open[speaker]
        # Our probes are GETs, and come every second. A client's GET has a `request` line of its own.
        return DEBUG if "GET /" in head and _ANSWERED_GET.match(head) else INFO


def _level_in_json(line: str) -> int | None:
    if not (line.startswith('{"') and (found := _JSON_LEVEL.search(line))):
        return None
    return _LEVELS.get(found[1]) or (DEBUG if _JSON_ANSWERED_GET.search(line[:_HEAD_CHARACTERS]) else INFO)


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


def _is_cut(line: str) -> bool:
    """Whether the keeper may have cut it, so that the next line is its sequel."""
    return len(line) == MAX_LINE_CHARACTERS


class JsonLines:
    """Reads what vLLM prints under `--logging-config.formatter json` as the text that it would have printed.

    It puts a long record together again, since a traceback has its error at the very end.
    """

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
            if _is_cut(line) and len(whole) < _MAX_RECORD_CHARACTERS:
                self._pieces = pieces
                return []
            return pieces
