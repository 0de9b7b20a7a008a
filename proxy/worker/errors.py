"""Finds, in a worker's output, the error that brought it down. No I/O and no clock."""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import Literal, get_args

MAX_QUOTE_CHARACTERS = 800
_KEPT_ERRORS = 16
_KEPT_SPEAKERS = 64
_LINES_OF_AN_ERROR = 8
_LAST_WORDS = 10
_DYING_WORDS_S = 1

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PREFIX = re.compile(
    # vLLM's "(EngineCore pid=41) ", or torch's "[rank0]: "
    r"(?P<speaker>(?:\([^()]*pid=\d+[^()]*\) ?|\[rank\d+\]: ?)*)"
    # vLLM's "ERROR 01-02 03:04:05 [core.py:900] ", uvicorn's "ERROR:   ", SGLang's "[2026-01-02 03:04:05] "
    r"(?P<record>(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL)(?: (?:\d\d-\d\d [\d:.]+)? \S+\] ?|: +)"
    r"|\[\d{4}-\d\d-\d\d [^\]]*\] ?)?"
    # The margin of an exception group
    r"(?: +[|+] )?"
)
_EXCEPTION = re.compile(r"(?:\w+\.)*(?:[A-Z]\w*)?(?:Error|Exception)(?:: |:?$)")
_ANY_CLASS = re.compile(r"(?:\w+\.)*[A-Z]\w*(?:: |$)")
_FATAL = re.compile(
    r"[\w./ -]+: error(?:: | while loading shared libraries)| +what\(\): |Fatal Python error: "
    r"|thread '.*panicked at"
)
_CHAIN = ("The above exception was the direct cause", "During handling of the above exception")
_HARMLESS = re.compile(r"^Exception ignored|but failed to import$")
# What Starlette raises in place of any error that comes after a stream's head.
_TOO_LATE = "but response already started"
_ANNOUNCES_DEATH = re.compile(
    r"encountered a fatal error|(?:Scheduler|WorkerProc|Manager|Controller) hit an exception|EngineDeadError"
    r"|SIGQUIT received|Received sigquit|terminate called|(?:died|exited) unexpectedly|Watchdog timeout \("
)
_WINDING_DOWN = re.compile(r"shut|terminat|exit|signal|stop|clean|Finished server", re.IGNORECASE)
_PROMISES_MORE = re.compile(r":$|validation errors? for")
_DEATH = re.compile(
    r"(?:died|exited) unexpectedly|Segmentation fault|Illegal instruction|Bus error|Killed$"
    r"|Watchdog timeout \("
)
# What the other processes say once one has failed.
_ECHO = re.compile(
    r"(?:above|stack trace).{0,20} root cause|root cause above|EngineDeadError|Engine process failed to start"
    r"|Connection (?:closed|reset) by (?:remote )?peer|^RuntimeError: (?:cancelled|Event loop is closed)"
    r"|^(?:\w+\.)*(?:BrokenPipeError|CancelledError|EOFError|KeyboardInterrupt|SystemExit|ExceptionGroup)\b"
    r"|scheduler (?:is dead|died)|exiting due to",
    re.IGNORECASE,
)
_COMPLAINT = re.compile(
    r"\b(?:error|fatal|failed|cannot|can't|not found|no such|no module|unknown|denied|in use)\b",
    re.IGNORECASE,
)

Kind = Literal["cause", "death", "echo"]


@dataclass(slots=True)
class WorkerError:
    """An error in the worker's own words, which can quote a prompt."""

    lines: list[str]
    at: float
    speaker: str = ""
    origin: list[str] = field(default_factory=list)
    """The first exception of its chain."""
    outlived: bool = False
    """Whether the worker was seen to go on with its work afterwards."""
    kind: Kind = "cause"
    is_announced: bool = False
    """Whether the worker has also said that its engine is dead."""

    def quote(self) -> str:
        """One bounded line of printable text."""
        if not self.origin:
            return _shortened(self.lines, MAX_QUOTE_CHARACTERS)
        joint = " It came from: "
        room = (MAX_QUOTE_CHARACTERS - len(joint)) // 2
        return _shortened(self.lines, room) + joint + _shortened(self.origin, room)


@dataclass(slots=True)
class _Speaker:
    """Where one process is in its output. The processes of a worker share a pipe, so their lines mix."""

    in_traceback: bool = False
    harmless: bool = False
    chained: bool = False
    error: WorkerError | None = None
    open_record: str | None = None
    """The log prefix of `error`, while further lines may belong to it."""


class ErrorFinder:
    """Reads lines as they come, since thousands of lines of echoes can follow the one that matters."""

    def __init__(self) -> None:
        self._speakers: dict[str, _Speaker] = {}
        self._errors = {kind: deque[WorkerError](maxlen=_KEPT_ERRORS) for kind in get_args(Kind)}
        self._last_words: deque[tuple[str, float]] = deque(maxlen=_LAST_WORDS)
        self._announced_at: float | None = None

    def read(self, line: str, now: float) -> None:
        name, record, level, text = _split(line)
        if not text:
            return
        if name not in self._speakers and len(self._speakers) >= _KEPT_SPEAKERS:
            self._speakers.clear()
        speaker = self._speakers.get(name) or self._speakers.setdefault(name, _Speaker())
        if level not in ("DEBUG", "INFO") and _ANNOUNCES_DEATH.search(text):
            self._note_announcement(now)
        # vLLM logs whole tracebacks as warnings, for parts that it can do without.
        if level in ("DEBUG", "INFO", "WARNING"):
            speaker.open_record = None
            if level == "INFO" and not _WINDING_DOWN.search(text):
                self._note_progress(speaker)
        elif text.endswith("Traceback (most recent call last):"):
            speaker.in_traceback, speaker.open_record = True, None
        elif text.startswith(_CHAIN):
            speaker.chained, speaker.open_record = True, None
        elif _HARMLESS.search(text):
            speaker.harmless, speaker.open_record = True, None
        elif _EXCEPTION.match(text) or (speaker.in_traceback and _ANY_CLASS.match(text)):
            self._begin(WorkerError([text], now, name), speaker, record)
        elif _continues(speaker, record, text):
            pass
        elif speaker.in_traceback and text.startswith("  ") and "what():" not in text:
            pass  # a frame
        elif _FATAL.match(text):
            self._begin(WorkerError([text], now, name), speaker, record)
        elif _DEATH.search(text):
            self._errors["death"].append(WorkerError([text], now, name, kind="death"))
        else:
            self._last_words.append((text, now))

    def root(self, since: float) -> WorkerError | None:
        """The last error that is no echo of another. Earlier ones are those that the worker lived through."""
        dead = [echo for echo in self._errors["echo"] if "EngineDeadError" in echo.lines[0]]
        # What a server raised before its engine died was about single requests.
        servers = {echo.speaker for echo in dead} - {""}
        for errors in (self._errors["cause"], self._errors["death"], dead, self._errors["echo"]):
            for error in reversed(errors):
                if error.at >= since and not (error.kind == "cause" and error.speaker in servers):
                    error.is_announced = self._announced_at is not None and self._announced_at >= since
                    return error
        for text, at in reversed(self._last_words):
            if at >= since and _COMPLAINT.search(text) and not _ECHO.search(text):
                return WorkerError([text], at)
        return None

    def _note_announcement(self, now: float) -> None:
        if self._announced_at is None:
            # The server may log a request between the engine's error and this.
            causes = (
                one for one in self._errors["cause"] if not one.outlived or now - one.at < _DYING_WORDS_S
            )
            self._errors["cause"] = deque(causes, _KEPT_ERRORS)
        self._announced_at = now

    def _note_progress(self, speaker: _Speaker) -> None:
        speaker.harmless = False
        self._last_words.clear()
        for error in self._errors["cause"]:
            error.outlived = True

    def _begin(self, error: WorkerError, speaker: _Speaker, record: str) -> None:
        earlier = speaker.error if speaker.chained else None
        if earlier and not _ECHO.search((origin := earlier.origin or earlier.lines)[0]):
            error.origin = origin
        if not (speaker.harmless or _TOO_LATE in error.lines[0]):
            error.kind = "echo" if _ECHO.search(error.lines[0]) else "cause"
            self._errors[error.kind].append(error)
        speaker.in_traceback = speaker.harmless = speaker.chained = False
        speaker.error, speaker.open_record = error, record


def without_frames(lines: list[str]) -> list[str]:
    """Leaves out the files and source lines of tracebacks, which would crowd out all else."""
    kept, in_frame = [], False
    for line in lines:
        *_, text = _split(line)
        in_frame = text.startswith('  File "') or (in_frame and text.startswith("  "))
        if not in_frame:
            kept.append(line)
    return kept


def _split(line: str) -> tuple[str, str, str | None, str]:
    """The process that wrote the line, its log prefix, the level in that, and the text."""
    line = _COLOUR.sub("", line)
    prefix = _PREFIX.match(line)
    if prefix is None:
        return "", "", None, line
    return prefix["speaker"].strip(), prefix["record"] or "", prefix["level"], line[prefix.end() :].rstrip()


def _continues(speaker: _Speaker, record: str, text: str) -> bool:
    """Adds the line to the speaker's last error if it belongs there."""
    error = speaker.error
    if error and record == speaker.open_record and len(error.lines) < _LINES_OF_AN_ERROR:
        indented = text.startswith(" ") and not text.startswith('  File "')
        if record or indented or _PROMISES_MORE.search(error.lines[0]):
            error.lines.append(text)
            return True
    speaker.open_record = None
    return False


def _shortened(lines: list[str], room: int) -> str:
    printable = "".join(character if character.isprintable() else " " for character in " ".join(lines))
    text = " ".join(printable.split())
    return text if len(text) <= room else text[: room - 3] + "..."
