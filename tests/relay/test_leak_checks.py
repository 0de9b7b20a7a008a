"""The checks that every other test relies on can fail."""

import subprocess
import sys

import pytest

from tests.support.process import ROOT

LEAKY_TESTS = """
import asyncio, socket, subprocess

kept = []

async def test_task():
    kept.append(asyncio.create_task(asyncio.Event().wait()))

def test_socket():
    kept.append(socket.socket())

async def test_async_socket():
    kept.append(socket.socket())

def test_process():
    kept.append(subprocess.Popen(["sleep", "30"]))

async def test_callback():
    asyncio.get_running_loop().call_soon(lambda: 1 / 0)
    await asyncio.sleep(0)

async def test_tidy():
    socket.socket().close()
"""


def test_a_leaked_task_socket_or_process_fails_its_test(tmp_path):
    (tmp_path / "test_leaky.py").write_text(LEAKY_TESTS)
    plugins = ["--disable-plugin-autoload", "-p", "pytest_asyncio.plugin", "-p", "tests.support.leaks"]
    command = [sys.executable, "-m", "pytest", *plugins, "--asyncio-mode=auto", "-vv", "-rE", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    assert "6 passed, 5 errors" in result.stdout, result.stdout + result.stderr
    assert "test_task - Failed: leaked task" in result.stdout
    assert "test_socket - Failed: leaked socket" in result.stdout
    assert "test_async_socket - Failed: leaked socket" in result.stdout
    assert "test_process - Failed: leaked process" in result.stdout
    assert "test_callback - Failed: error on the loop" in result.stdout


async def test_a_slot_that_is_still_held_fails_the_idle_check(tailrace):
    await tailrace.begin()
    with pytest.raises(AssertionError, match=r"'tailrace_requests_inflight': 1"):
        await tailrace.wait_idle(timeout=0)
