"""Says what `doctor` is doing. Results are left to the report, so that each is printed once."""

import asyncio
from collections.abc import Callable

REMIND_EVERY_S: float = 10


class Progress:
    """Names each step as it begins, and again while it lasts: one request may take two minutes."""

    def __init__(self, url: str, say: Callable[[str], None]) -> None:
        self._url = url
        self._say = say
        self._reminder: asyncio.TimerHandle | None = None

    def begin(self, step: str, waited_s: float = 0) -> None:
        self.close()
        self._say(f"{self._url}: {step}" + (f" (still waiting after {waited_s:g} s)" if waited_s else ""))
        loop = asyncio.get_running_loop()
        self._reminder = loop.call_later(REMIND_EVERY_S, self.begin, step, waited_s + REMIND_EVERY_S)

    def close(self) -> None:
        if self._reminder:
            self._reminder.cancel()
