"""Tells a person, or a script's log, how a command that waits is getting on."""

from time import monotonic

from proxy.console.terminal import can_redraw, prose_width, terminal_size
from proxy.console.text import clip, duration, labelled
from proxy.runtime.printing import printable

_NEWS_S = 1
_REMINDER_S = 10


class Progress:
    """`say` and `step` print lines that stay. A terminal draws each `waiting` over the last."""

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
