"""A history by itself, with made-up requests."""

import contextlib
import time

from proxy.exchange import Exchange, Query
from proxy.report.history import History, Surroundings
from proxy.report.history_file import HistoryFile, Owner
from proxy.runtime.activity import Activity

CUT = {"outcome": "truncated", "reason": "upstream_closed"}


@contextlib.asynccontextmanager
async def leading(path, budget_bytes=2**30, instance="127.0.0.1:8080", unit=None):
    file = HistoryFile(path, budget_bytes, Owner(instance, unit), makes_folder=True)
    history = History(file, Surroundings(Activity(), list, lambda *_: {}, print, int))
    history.set_leading(True)
    try:
        yield history
    finally:
        await history.close()


async def note(history, prefix, count=1, **fields):
    for number in range(count):
        history.note(Exchange(f"{prefix}{number}", time.monotonic(), **{"outcome": "completed"} | fields))
        if number % 1000 == 999:
            await history.read(bool)
    await history.read(bool)


async def find(history, wanted):
    return await history.read(lambda store: store.search(Query(wanted), 20))
