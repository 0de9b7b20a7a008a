"""Finds what requests leave behind that only the cycle collector can free."""

import asyncio
import collections
import contextlib
import gc

from tests.support.waiting import until


@contextlib.asynccontextmanager
async def counting_garbage(tailrace):
    """Yields a count by type, which is filled once the block has ended and its connections have closed."""
    kinds = collections.Counter()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield kinds
        await until(lambda: not tailrace.service.wiring.http.open, "the connections to close")
        await asyncio.sleep(0)
        gc.collect()
        kinds.update(f"{type(left).__module__}.{type(left).__name__}" for left in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
