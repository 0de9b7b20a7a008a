"""Waiting for a state. The timeouts only turn a hang into a failure."""

import asyncio
import inspect
import time

# Below the 10 s of several of tailrace's own limits, so that a test does not pass by waiting one out.
PATIENCE_S = 9
# For whatever may have to wait for a process to start or end, on a busy machine.
PROCESS_S = 30


async def until(condition, what, timeout=PATIENCE_S):
    """The first true value of `condition`, which may be a coroutine function."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert loop.time() < deadline, f"waited {timeout} s for {what() if callable(what) else what}"
        await asyncio.sleep(0.002)


def eventually(condition, what="a condition", timeout=PROCESS_S, period_s=0.01):
    """As `until`, for a test that has no event loop."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what() if callable(what) else what}"
        time.sleep(period_s)
    return value


async def within(seconds, condition):
    """Whether `condition` comes true in that time.

    Time is counted in turns of the loop, 5 ms each, so a busy machine stretches the limit for
    the test and for an in-process tailrace alike.
    """
    for _ in range(round(seconds / 0.005)):
        if condition():
            return True
        await asyncio.sleep(0.005)
    return bool(condition())
