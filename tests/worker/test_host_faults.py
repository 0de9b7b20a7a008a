"""The host takes descriptors or folders away, and a forced stop leaves no shared memory."""

import json
import os
import resource
import shlex
import shutil
import signal
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support.blocking import admin, complete, launched, launches, state
from tests.support.process import STUB, is_alive, managed
from tests.support.waiting import eventually

# One engine stays in the worker's group, and one leaves it.
ENGINES = f"""
(trap '' TERM; exec sleep 601) &
(trap '' TERM; exec setsid sleep 602) &
exec {STUB} --uds "$0"
"""
SHARES_MEMORY = """
import mmap, signal, sys
from multiprocessing.shared_memory import SharedMemory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
borrowed = open(sys.argv[2], "r+b")
mapped = mmap.mmap(borrowed.fileno(), 0)
own = SharedMemory(sys.argv[1], create=True, size=4096)
print("sharing", flush=True)
while True:
    signal.pause()
"""


@contextmanager
def no_free_descriptor(tailrace):
    processes = [psutil.Process(tailrace.pid), tailrace.relay]
    limits = processes[0].rlimit(resource.RLIMIT_NOFILE)
    for process in processes:
        process.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    yield
    for process in processes if tailrace.returncode is None else ():
        process.rlimit(resource.RLIMIT_NOFILE, limits)


def delete(folder, by_way_of):
    """In one step, since the keeper writes its record again as soon as that has gone."""
    shutil.rmtree(folder.rename(by_way_of / "deleted"))


def recorded(folder):
    return {
        pid
        for path in folder.glob("tailrace-*/*/processes.json")
        for pid, _ in json.loads(path.read_text())["processes"]
    }


def recorded_family(tailrace, folder, count):
    family = eventually(lambda: len(found := tailrace.worker_processes()) == count and found)
    eventually(lambda: {process.pid for process in family} <= recorded(folder))
    return family


def test_with_no_free_descriptor_a_dead_workers_engines_are_stopped_and_the_start_waits(socket_dir):
    with managed(socket_dir, ENGINES, STOP_TIMEOUT="100ms", START_ATTEMPTS=1) as tailrace:
        tailrace.wait_ready()
        family = recorded_family(tailrace, socket_dir, 3)
        with no_free_descriptor(tailrace):
            launched(tailrace).kill()
            tailrace.wait_log(event="start_delayed")
            assert not [process for process in family if process.is_running()]
        tailrace.wait_ready(count=2)
        assert complete(tailrace) == " t0 t1"
        assert launches(tailrace) == 2


def test_with_no_free_descriptor_a_stop_reaches_a_process_younger_than_the_last_scan(socket_dir):
    script = f"""trap "(trap '' TERM; echo young; exec sleep 603) &" USR1
        {STUB} --uds "$0" & wait; wait"""
    with managed(socket_dir, script, STOP_TIMEOUT="100ms") as tailrace:
        tailrace.wait_ready()
        with no_free_descriptor(tailrace):
            launched(tailrace).send_signal(signal.SIGUSR1)
            tailrace.wait_log(line="young")
            tailrace.send_signal(signal.SIGTERM)
            assert tailrace.wait() == 0
        assert not tailrace.descendants()


def test_a_shortage_that_outlasts_the_start_timeout_is_a_failed_start(socket_dir):
    with managed(socket_dir, START_ATTEMPTS=1) as tailrace:
        tailrace.wait_ready()
        assert tailrace.reload("START_TIMEOUT=2").returncode == 0  # the first start may take longer
        tailrace.wait_log(event="old_relay_finished")
        with no_free_descriptor(tailrace):
            launched(tailrace).kill()
            assert "no free file descriptor" in tailrace.wait_log(event="start_failed")["evidence"]
        tailrace.wait_ready(count=2)


@pytest.mark.parametrize("deleted", ["tmp/tailrace-*/*", "tmp/tailrace-*", "tmp"])
def test_a_deleted_run_folder_is_made_again(socket_dir, deleted):
    (socket_dir / "tmp").mkdir()
    with managed(socket_dir / "tmp", START_ATTEMPTS=1) as tailrace:
        tailrace.wait_ready()
        [folder] = socket_dir.glob(deleted)
        delete(folder, socket_dir)
        launched(tailrace).kill()
        tailrace.wait_ready(count=2)
        assert complete(tailrace) == " t0 t1"
        assert launched(tailrace, 2).pid in recorded(socket_dir / "tmp")
    assert not list(socket_dir.glob("tmp/tailrace-*/*"))


def test_a_deleted_record_comes_back_in_a_folder_that_another_tailrace_leaves_alone(socket_dir):
    with managed(socket_dir, f'exec {STUB} --port "$0"', "{port}") as tailrace:
        tailrace.wait_ready()
        delete(next(socket_dir.glob("tailrace-*")), socket_dir)
        eventually(lambda: launched(tailrace).pid in recorded(socket_dir))
        with managed(socket_dir) as neighbour:
            neighbour.wait_ready()
        assert is_alive(launched(tailrace))


def test_a_run_folder_that_came_back_open_to_others_is_not_used(socket_dir):
    with managed(socket_dir, START_ATTEMPTS=1) as tailrace:
        tailrace.wait_ready()
        [shared] = socket_dir.glob("tailrace-*")
        shared.chmod(0o777)
        delete(next(shared.iterdir()), socket_dir)
        launched(tailrace).kill()
        assert "open to other users" in tailrace.wait_log(event="start_failed")["evidence"]
        assert not list(shared.iterdir())


@pytest.fixture
def segments():
    own, borrowed = paths = [Path("/dev/shm", f"tailrace-test-{uuid.uuid4().hex}") for _ in range(2)]
    borrowed.write_bytes(b"a neighbour's")
    yield own, borrowed
    for path in paths:
        path.unlink(missing_ok=True)


@pytest.mark.parametrize("cause", ["shutdown", "crash", "no descriptor", "killed keeper", "killed tailrace"])
def test_a_forced_stop_frees_the_workers_shared_memory_and_no_other(socket_dir, segments, cause):
    own, borrowed = segments
    engine = shlex.join([sys.executable, "-S", "-c", SHARES_MEMORY, own.name, str(borrowed)])
    script = f'mkdir {socket_dir}/once && {{ {engine} & }}; exec {STUB} --uds "$0"'
    with managed(socket_dir, script, STOP_TIMEOUT="100ms") as tailrace:
        tailrace.wait_ready()
        tailrace.wait_log(line="sharing")
        recorded_family(tailrace, socket_dir, 3)
        assert own.exists()
        if cause == "shutdown":
            tailrace.send_signal(signal.SIGTERM)
            tailrace.wait()
        elif cause == "crash":
            launched(tailrace).kill()
            state(tailrace, "backoff")
        elif cause == "no descriptor":
            with no_free_descriptor(tailrace):
                launched(tailrace).kill()
                state(tailrace, "backoff")
        elif cause == "killed keeper":
            tailrace.send_signal(signal.SIGKILL)
            eventually(lambda: not tailrace.descendants())
        else:
            (relay := tailrace.relay).suspend()
            tailrace.send_signal(signal.SIGKILL)
            relay.kill()
            tailrace.wait()
            with managed(socket_dir, STOP_TIMEOUT="100ms") as successor:
                launched(successor)
        assert (own.exists(), borrowed.exists()) == (False, True)


def test_a_resource_tracker_that_does_not_end_is_killed_too(socket_dir):
    os.mkfifo(socket_dir / "never")
    tracker = shlex.join(
        ["sh", "-c", f"trap '' TERM; read x < {socket_dir}/never # resource_tracker import main"]
    )
    script = f'{tracker} & exec {STUB} --uds "$0"'
    with managed(socket_dir, script, STOP_TIMEOUT="100ms") as tailrace:
        tailrace.wait_ready()
        family = recorded_family(tailrace, socket_dir, 2)
        admin(tailrace, "/restart", "POST")
        state(tailrace, "backoff")
        assert not any(map(is_alive, family))
