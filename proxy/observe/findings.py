"""What a rule is, and the findings of one answer."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

Topic = Literal["Framing", "Ending", "Content", "Output", "Tools", "Responses and Messages", "Timing"]


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    """One fault that an answer can have, with what the operator is told about it."""

    name: str
    group: Topic
    meaning: str
    cause: str
    fix: str
    needs_request: bool = False
    needs_every_event: bool = False
    """It is off once an event has been skipped, since that event might have satisfied it."""
    truncates: bool = False


@dataclass(frozen=True, slots=True)
class Finding:
    """A rule that fired, and where in the answer."""

    rule: Rule
    event: int
    """Counted from 1. 0 is the head, or a plain body."""
    offset: int
    """Of that event's first byte, in the body without its chunked framing."""
    message: str


class Findings:
    """The rules that have fired for one answer, and the place that is being read."""

    __slots__ = ("_ignored", "event", "found", "offset", "skipped_events", "skipped_text", "spared")

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self._ignored = ignored
        self.found: dict[Rule, Finding] = {}
        self.skipped_events = False
        """Whether some event, or part of one, went unread because of a limit."""
        self.skipped_text = False
        """Whether a limit kept some text from the rules, though every event was read."""
        self.spared: Rule | None = None
        """A rule that does not truncate this answer."""
        self.event = 0
        self.offset = 0

    @property
    def place(self) -> tuple[int, int]:
        return self.event, self.offset

    @property
    def truncating(self) -> bool:
        return bool(self.found) and any(rule.truncates and rule is not self.spared for rule in self.found)

    def fire(self, rule: Rule, detail: str = "", place: tuple[int, int] | None = None) -> None:
        """`detail` must hold nothing from the prompt or the output."""
        if (
            rule in self.found
            or rule.name in self._ignored
            or (self.skipped_events and rule.needs_every_event)
        ):
            return
        self.found[rule] = Finding(rule, *(place or self.place), detail or rule.meaning)
