"""`tailrace status`: once, or each second."""

import asyncio
import json
import sys
from time import monotonic, time
from typing import NoReturn

from proxy.console.arguments import CommandError
from proxy.console.instance import Instance, NoAnswerError
from proxy.console.screen import UNLIMITED, outage, screen
from proxy.console.terminal import can_redraw, terminal_size
from proxy.exchange import JsonObject
from proxy.runtime.tasks import first

_EVERY_S = 1
_LATE_S = 1.5
_HOME, _ERASE_LINE, _ERASE_BELOW = "\x1b[H", "\x1b[2K", "\x1b[J"


async def print_status(instance: Instance, *, as_json: bool) -> None:
    status = await instance.status()
    if as_json:
        print(json.dumps(status))
    else:
        size = terminal_size() if sys.stdout.isatty() else UNLIMITED
        print("\n".join(screen(status, str(instance.address), size)))


class Watch:
    """It sets no mode in the terminal, so there is nothing to restore, however it ends."""

    def __init__(self, instance: Instance, *, as_json: bool) -> None:
        self._instance = instance
        self._as_json = as_json
        self._has_drawn = self._has_answered = False
        self._answered_at = monotonic()
        self._problem: CommandError | None = None

    async def run(self) -> NoReturn:
        while True:
            due_at = monotonic() + _EVERY_S
            news = await first(self._ask(), self._say_when_late())
            # A token or a port that was wrong from the start does not mend itself.
            if isinstance(news, CommandError) and not (self._has_answered or isinstance(news, NoAnswerError)):
                raise news
            self._show(news)
            await asyncio.sleep(due_at - monotonic())

    async def _ask(self) -> JsonObject | CommandError:
        try:
            status = await self._instance.status()
        except CommandError as error:
            self._problem = error
            return error
        self._has_answered, self._answered_at, self._problem = True, monotonic(), None
        return status

    async def _say_when_late(self) -> NoReturn:
        await asyncio.sleep(_LATE_S)
        while True:
            self._show(self._problem or NoAnswerError(f"Waiting for {self._instance.address} to answer."))
            await asyncio.sleep(_EVERY_S)

    def _show(self, news: JsonObject | CommandError) -> None:
        if self._as_json:
            is_error = isinstance(news, CommandError)
            print(
                json.dumps({"error": {"message": str(news)}, "at": time()} if is_error else news), flush=True
            )
        elif isinstance(news, CommandError):
            self._draw(outage(news.lines, monotonic() - self._answered_at, terminal_size()))
        else:
            self._draw(screen(news, str(self._instance.address), terminal_size()))

    def _draw(self, lines: list[str]) -> None:
        if not can_redraw():
            print("\n".join([*lines, ""]), flush=True)
            return
        # What was on the screen goes to the scrollback.
        start = "" if self._has_drawn else "\n" * terminal_size().lines
        self._has_drawn = True
        body = "".join(f"{_ERASE_LINE}{line}\n" for line in lines)
        print(start + _HOME + body + _ERASE_BELOW, end="", flush=True)
