"""Waiting for a command's exit and for the end of its output."""

import asyncio
import os
import resource
import signal

import pytest
import uvloop

from proxy.runtime.tasks import within
from proxy.worker.child import Child
from proxy.worker.threads import ThreadChanges
from tests.support.waiting import PATIENCE_S


async def test_an_exit_is_seen_with_no_descriptor_free():
    child = Child(["sleep", "60"], "output", {})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        asyncio.get_running_loop().call_soon(os.kill, child.pid, signal.SIGKILL)
        assert await within(PATIENCE_S, child.exited())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert await child.exited() == "was ended by signal 9"
    assert await child.last_lines() == []


async def test_the_reaping_of_orphans_leaves_a_commands_status_alone():
    child = Child(["sh", "-c", "echo bye; exit 3"], "output", {})
    assert await child.last_lines() == ["bye"]
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    Child.reap_unless_awaited(child.pid)
    assert await child.exited() == "exited with status 3"


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_thread_may_announce_before_the_loop_runs_and_after_it_has_closed(new_loop):
    changes = ThreadChanges()
    changes.announce()
    loop = new_loop()
    loop.run_until_complete(changes.until(lambda: True))
    loop.close()
    changes.announce()
