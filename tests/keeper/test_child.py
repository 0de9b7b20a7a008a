"""Waiting for a command's exit."""

import asyncio
import os
import resource
import signal

import pytest
import uvloop

from proxy.keeper.child import Child
from proxy.runtime.tasks import within
from proxy.runtime.threads import ThreadChanges
from tests.support.waiting import PATIENCE_S


async def test_an_exit_is_seen_with_no_descriptor_free():
    child = Child(["sleep", "60"])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        asyncio.get_running_loop().call_soon(os.kill, child.pid, signal.SIGKILL)
        assert await within(PATIENCE_S, child.exited())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert await child.exited() == -signal.SIGKILL


async def test_the_reaping_of_orphans_leaves_a_commands_status_alone():
    child = Child(["sh", "-c", "exit 3"])
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    Child.reap(child.pid)
    assert await child.exited() == 3


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_thread_may_announce_before_the_loop_runs_and_after_it_has_closed(new_loop):
    changes = ThreadChanges()
    changes.announce()
    loop = new_loop()
    loop.run_until_complete(changes.until(lambda: True))
    loop.close()
    changes.announce()
