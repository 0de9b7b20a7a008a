"""tailrace's standard streams are closed, stalled or on a full disk."""

import fcntl
import os
import resource
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from proxy.report.log_writer import LogWriter
from tests.support.process import ROOT, STUB, settings_environ
from tests.support.waiting import eventually

TAILRACE = [sys.executable, "-m", "proxy"]


@contextmanager
def running(command, folder, settings, env=None, **streams):
    environ = os.environ | settings_environ(settings) | {"TMPDIR": str(folder)} | (env or {})
    with subprocess.Popen(command, cwd=ROOT, env=environ, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(5)
            finally:
                process.kill()


def with_closed(redirections, *arguments):
    return ["sh", "-c", f"exec {shlex.join([*TAILRACE, *arguments])} {redirections}"]


@pytest.fixture
def stalled_pipe():
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
    yield writing
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize(
    ("settings", "status"),
    [({"WORKER_COMMAND": "false {socket}", "START_ATTEMPTS": 1}, 1), ({"MAX_BODY": "big"}, 2)],
    ids=["cannot start", "bad setting"],
)
def test_a_stalled_pipe_on_stdout_and_stderr_does_not_hold_the_exit(
    socket_dir, stalled_pipe, settings, status
):
    with running(TAILRACE, socket_dir, settings, stdout=stalled_pipe, stderr=stalled_pipe) as tailrace:
        assert tailrace.wait(15) == status


def test_a_line_that_comes_after_the_log_has_closed_is_not_printed():
    late = (
        "import structlog; from proxy.report.log import Log; from proxy.settings import load_settings\n"
        "with Log(load_settings({}), 1): pass\n"
        "structlog.get_logger().info('late')"
    )
    assert subprocess.check_output([sys.executable, "-c", late], cwd=ROOT) == b""


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_tailrace_serves_and_stops_with_standard_streams_closed(socket_dir, closed):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(socket_dir / "notify"))
        systemd.settimeout(10)
        settings, env = (
            {"WORKER_COMMAND": f"{STUB} --uds {{socket}}"},
            {"NOTIFY_SOCKET": systemd.getsockname()},
        )
        with running(with_closed(closed), socket_dir, settings, env) as tailrace:
            while b"READY=1" not in systemd.recv(4096):
                pass
        assert tailrace.returncode == 0


@pytest.mark.parametrize(
    ("closed", "arguments", "status"), [(">&-", ["config"], 0), ("2>&-", ["check", "no-such-file"], 2)]
)
def test_a_command_says_nothing_in_place_of_a_closed_stream(closed, arguments, status):
    ran = subprocess.run(with_closed(closed, *arguments), cwd=ROOT, capture_output=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (status, b"", b"")


@contextmanager
def disk_full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("room", "emptied", "kept"),
    [(9, False, b"first\nsec\n"), (6, False, b"first\n"), (9, True, b"")],
    ids=["torn", "cut between lines", "emptied"],
)
def test_the_line_after_a_full_disk_stands_alone(tmp_path, room, emptied, kept):
    with (tmp_path / "log").open("ab") as file:
        writer = LogWriter(file.fileno())
        with disk_full_at(room):
            writer.write_line(b"first")
            writer.write_line(b"second")
            eventually(lambda: writer.dropped == 1)
            writer.write_line(b"third")
            eventually(lambda: writer.dropped == 2)
        if emptied:
            file.truncate(0)
        writer.write_line(b"fourth")
        writer.close()
    assert ((tmp_path / "log").read_bytes(), writer.dropped) == (kept + b"fourth\n", 2)


@pytest.mark.parametrize("left", [b"earlier", b"earlier\n"])
def test_the_first_line_stands_apart_from_what_an_earlier_tailrace_left(tmp_path, left):
    (tmp_path / "log").write_bytes(left)
    with (tmp_path / "log").open("ab") as file:
        writer = LogWriter(file.fileno())
        writer.write_line(b"first")
        writer.close()
    assert (tmp_path / "log").read_bytes() == b"earlier\nfirst\n"
