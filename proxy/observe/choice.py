"""One choice of a chat or completions answer, and the rules about its content."""

from proxy.observe.asked import STOP_END_CHARACTERS
from proxy.observe.budget import Work
from proxy.observe.output import ModelOutput
from proxy.observe.reader import MAX_REASON_CHARACTERS, Follower, Reader
from proxy.observe.rules import (
    ECHO_MISSING,
    EMPTY_OUTPUT,
    FINISH_DUPLICATE,
    FINISH_UNKNOWN,
    ROLE_MISSING,
    STOP_LEAKED,
)
from proxy.observe.tools import Calls

KNOWN_REASONS = frozenset(
    {"stop", "length", "tool_calls", "function_call", "content_filter", "repetition", "abort", "error"}
)


class Choice:
    """What one choice has produced so far, as far as the rules need it."""

    __slots__ = (
        "_echo_left",
        "_echo_start",
        "_is_generated",
        "_overlap",
        "_reader",
        "_stop_ends",
        "_tail",
        "calls",
        "has_output",
        "has_role",
        "output",
        "reason",
    )

    def __init__(self, reader: Reader, index: int) -> None:
        asked = reader.asked
        self._reader = reader
        self.reason: str | None = None
        self.has_role = False
        self.has_output = False
        self.calls: Calls | None = None
        self._echo_start, self._echo_left = "", 0
        self.output = ModelOutput(reader)
        self._is_generated = True
        stops = asked.hidden_stops
        if reader.dialect == "completions" and index // asked.n < len(asked.echoes):
            self._echo_start, self._echo_left = asked.echoes[index // asked.n]
        elif asked.echo:
            stops, self._is_generated = (), False  # where the echo ends is unknown
        self._stop_ends = asked.stop_ends if stops else ()
        # Enough of the last text to find a string that spans events.
        self._overlap = max(map(len, stops), default=0)
        self._tail = ""

    @property
    def window_bytes(self) -> int:
        """The most that `add` will keep."""
        return 4 * self._overlap

    def follower(self) -> Follower | None:
        """Where its next text goes."""
        if not self._is_generated:
            self.output.has_other = True
            return None
        text = self.output.text()
        return self if self._stop_ends or self._echo_left else text

    def takes_at_once(self, text: str) -> bool:
        return False

    def add(self, text: str) -> None:
        if self._echo_left:
            text = self._pass_echo(text)
            if not text:
                return
            self._reader.generated = True
        self.output.text().add(text)
        if not self._overlap:
            return
        window = self._tail + text
        self._tail = window[-self._overlap :]
        # What is new ends in `text`. So one long stop string need not make every search a long one.
        recent = window[-len(text) - STOP_END_CHARACTERS :]
        for end in self._stop_ends:
            if end in recent:
                self._find_stop(window, recent, len(text))
                break

    def finish(self, reason: str) -> Work[None]:
        reason = reason[:MAX_REASON_CHARACTERS]
        findings = self._reader.findings
        if reason in ("abort", "error"):
            self._reader.abort(f"A choice finished with `{reason}`.")
        elif reason not in KNOWN_REASONS:
            findings.fire(FINISH_UNKNOWN)
        if self.reason is None:
            self.reason = reason
            if not self._reader.aborted and not self._reader.error:
                yield from self._check_content(reason)
        elif reason != self.reason:
            findings.fire(FINISH_DUPLICATE)

    def _find_stop(self, window: str, recent: str, new_characters: int) -> None:
        asked = self._reader.asked
        for stop, end in zip(asked.hidden_stops, asked.stop_ends, strict=True):
            if end in recent and stop in window[-new_characters - len(stop) :]:
                self._reader.findings.fire(STOP_LEAKED)
                self._stop_ends = ()  # a rule fires once
                return

    def _pass_echo(self, text: str) -> str:
        expected, self._echo_start = self._echo_start[: len(text)], self._echo_start[len(text) :]
        if not text.startswith(expected):
            self._reader.findings.fire(ECHO_MISSING)
            self._echo_start, self._echo_left = "", 0
        echoed = min(self._echo_left, len(text))
        self._echo_left -= echoed
        return text[echoed:]

    def _check_content(self, reason: str) -> Work[None]:
        asked, findings = self._reader.asked, self._reader.findings
        was_withheld = reason == "content_filter" and not self.has_output
        if self._reader.dialect == "chat" and not self.has_role and not was_withheld:
            findings.fire(ROLE_MISSING)
        if reason == "stop" and not self.has_output and asked.readable and not asked.may_stop_at_once:
            findings.fire(EMPTY_OUTPUT)
        if self._echo_start:
            findings.fire(ECHO_MISSING)
        if self.calls:
            yield from self.calls.end(reason)
        size = self.output.json_bytes
        self.output.finish(reason)
        yield size
