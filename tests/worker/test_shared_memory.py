"""A dead worker's files in /dev/shm are removed, and nobody else's."""

import mmap
import os
import shlex
import signal
import socket
import sys
import threading
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from proxy.keeper import shared_memory
from proxy.keeper.shared_memory import SharedMemory
from tests.support.blocking import launched, reload, state
from tests.support.process import SERVE, managed
from tests.support.waiting import eventually

SHM = Path("/dev/shm")
# No resource tracker knows of these. Python's own mmap would keep a descriptor open.
ENGINE = """
import ctypes, os, signal, sys
name, libc = sys.argv[1], ctypes.CDLL(None)
opened = os.open(f"/dev/shm/{name}-open", os.O_RDWR | os.O_CREAT)
mapped = os.open(f"/dev/shm/{name}-mapped", os.O_RDWR | os.O_CREAT)
os.ftruncate(mapped, 4096)
libc.mmap(None, 4096, 3, 1, mapped, ctypes.c_long(0))
os.close(mapped)
libc.sem_open(f"/{name}".encode(), os.O_CREAT, 0o600, 1)
older = open(f"/dev/shm/{name}-older")
open(sys.argv[2], "w").close()
signal.pause()
"""


@pytest.fixture
def name():
    name = f"tailrace-test-{uuid.uuid4().hex}"
    yield name
    for path in SHM.glob(f"*{name}*"):
        path.unlink()


def files(name):
    return {path.name.replace(name, "") for path in SHM.glob(f"*{name}*")}


@pytest.mark.parametrize(
    "death", ["kill", "kill after a reload", "shutdown", "killed keeper", "killed tailrace"]
)
def test_what_only_the_worker_had_open_or_mapped_goes_with_it(socket_dir, name, death):
    (SHM / f"{name}-older").touch()
    made = socket_dir / "made"
    engine = shlex.join([sys.executable, "-S", "-c", ENGINE, name, str(made)])
    script = f"test -e {made} || {{ {engine} & }}; until test -e {made}; do sleep 0.02; done; {SERVE}"
    with managed(socket_dir, script) as tailrace:
        tailrace.wait_ready()
        assert files(name) == {"-older", "-open", "-mapped", "sem."}
        if death == "kill after a reload":
            reload(tailrace)
        if death == "shutdown":
            tailrace.send_signal(signal.SIGTERM)
            tailrace.wait()
        elif death == "killed keeper":
            tailrace.send_signal(signal.SIGKILL)
            eventually(lambda: not tailrace.descendants())
        elif death == "killed tailrace":
            (relay := tailrace.relay).suspend()
            tailrace.send_signal(signal.SIGKILL)
            relay.kill()
            tailrace.wait()
            os.killpg(launched(tailrace).pid, signal.SIGKILL)
            with managed(socket_dir) as successor:
                launched(successor)
        else:
            os.killpg(launched(tailrace).pid, signal.SIGKILL)
            state(tailrace, "backoff")
            assert tailrace.wait_log(event="shared_memory_removed")["count"] == 3
        assert files(name) == {"-older"}


def test_a_file_whose_maker_was_not_yet_known_gets_a_second_look(name):
    memory, path = SharedMemory(set()), Path(f"/dev/shm/{name}-late")
    with path.open("w"):
        memory.note(set())
        assert memory.has_news()
        memory.note({os.getpid()})
    assert path.name in memory.clear()


def test_a_worker_that_dies_soon_after_it_makes_a_file_leaves_none(socket_dir, name):
    """Each file is made and left between two of the scans that the relay asks for."""
    script = f"sleep 0.3; sh -c 'exec 9>/dev/shm/{name}-$$; sleep 1'; kill -9 $$"
    with managed(socket_dir, script, START_ATTEMPTS=2) as tailrace:
        assert tailrace.wait() == 1
    assert (files(name), len(tailrace.log.find(event="shared_memory_removed"))) == (set(), 2)


def test_a_neighbours_file_is_news_only_once(name):
    memory = SharedMemory(set())
    (SHM / name).touch()
    assert memory.has_news()
    eventually(lambda: memory.note(set()) or not memory.has_news())


def noted(path):
    """This process plays the worker, which has the file open and then dies."""
    memory = SharedMemory(set())
    with path.open("wb") as file:
        file.write(b"some bytes")
        memory.note({os.getpid()})
    assert path.name in dict(memory.files)
    return memory


@pytest.mark.parametrize("hold", ["open", "mapped", "unseen in /proc"])
def test_a_file_that_another_process_holds_stays_even_after_that_one_lets_go(name, hold):
    memory = noted(path := SHM / name)
    with ExitStack() as held, path.open("rb") as file:
        if hold == "mapped":
            held.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        elif hold == "unseen in /proc":
            sender, _ = map(held.enter_context, socket.socketpair())
            socket.send_fds(sender, [b"."], [file.fileno()])
        if hold != "open":
            file.close()
        assert memory.clear() == []
    assert (memory.clear(), path.exists()) == ([], True)


@pytest.mark.parametrize("by", ["a file", "a link"])
def test_a_file_that_was_replaced_stays(name, by):
    memory = noted(path := SHM / name)
    moved = path.rename(SHM / f"{name}-moved")
    path.touch() if by == "a file" else path.symlink_to(moved)
    assert (memory.clear(), files(name)) == ([], {"", "-moved"})


def test_a_neighbours_new_file_stays_even_if_the_worker_opens_it_later(name, monkeypatch):
    memory = SharedMemory(set())
    (path := SHM / name).touch()
    memory.note({os.getpid()})
    monkeypatch.setattr(shared_memory, "_NEW_S", 0)
    with path.open():
        memory.note({os.getpid()})
    assert (memory.clear(), path.exists()) == ([], True)


def test_a_process_whose_mappings_cannot_be_read_holds_up_no_scan(name, monkeypatch):
    unstuck, looks = threading.Event(), []
    monkeypatch.setattr(shared_memory, "_PATIENCE_S", 0.01)
    monkeypatch.setattr(shared_memory, "_find_held", lambda *_: looks.append(unstuck.wait()))
    memory = SharedMemory(set())
    (SHM / name).touch()
    for _ in range(3):
        memory.note({os.getpid()})
    unstuck.set()
    assert eventually(lambda: looks) == [True]
