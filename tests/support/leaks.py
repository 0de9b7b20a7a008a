"""Fixtures that fail a test which leaves a task, a socket or a process behind."""

import asyncio
import contextlib
import gc
import inspect
import os
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import within


def open_sockets():
    targets = set()
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.add(str(entry.readlink()))
    return {target for target in targets if target.startswith("socket:")}


def children():
    """psutil reads about every process on the machine, so the kernel is first asked whether there are any."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    return set(psutil.Process().children())


def socket_leaks(before):
    # By number, since uvloop makes itself a new pair each time that it is run.
    leaked = len(open_sockets()) - len(before)
    if leaked <= 0:
        return []
    # Their ResourceWarnings belong to this test, not to a later one.
    gc.collect()
    return [f"leaked sockets: {leaked}"]


@pytest.fixture(autouse=True)
def no_leaks(request):
    # Direct children only: a server of a wider fixture may start processes of its own at any time.
    sockets, before = open_sockets(), children()
    # A loop has sockets of its own, so an async test's are counted while its loop runs.
    is_async = inspect.iscoroutinefunction(getattr(request, "function", None))
    if is_async:
        request.getfixturevalue("no_leaks_on_the_loop")
    yield
    leaks = [] if is_async else socket_leaks(sockets)
    for child in children() - before:
        leaks.append(f"leaked process {child.pid}")
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*child.children(recursive=True), child]:
                process.kill()
            child.wait(5)
    if leaks:
        pytest.fail("; ".join(leaks), pytrace=False)


@pytest.fixture
async def no_leaks_on_the_loop():
    """Looks before the loop closes, since closing it cancels tasks and closes transports."""
    faults = []
    loop = asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: faults.append(f"error on the loop: {context}"))
    sockets = open_sockets()
    yield
    this = asyncio.current_task()
    await within(0.1, lambda: asyncio.all_tasks() == {this} and len(open_sockets()) <= len(sockets))
    faults += [f"leaked task {task!r}" for task in asyncio.all_tasks() - {this}]
    faults += socket_leaks(sockets)
    if faults:
        pytest.fail("; ".join(faults), pytrace=False)
