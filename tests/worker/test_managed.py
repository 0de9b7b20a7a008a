"""Starts, crashes and output of a worker that tailrace runs."""

import os
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress
from http.client import IncompleteRead
from pathlib import Path

import pytest

from proxy.keeper.output import MAX_LINE_CHARACTERS
from proxy.worker.diagnosis import ADDRESS_IN_USE, NO_SUCH_COMMAND
from tests.support.blocking import admin, complete, launched, launches, samples, send, state
from tests.support.process import STUB, TailraceProcess, managed
from tests.support.stub_worker import COMMAND
from tests.support.wire import reserved_address


def test_a_crash_ends_open_streams_and_only_the_first_restart_is_immediate(socket_dir):
    hold = socket_dir / "hold"
    script = f'while test -e {hold}; do sleep 0.02; done; trap "exit 0" USR1; {STUB} --port "$0" & wait'
    with managed(socket_dir, script, "{port}") as tailrace:
        tailrace.wait_ready()
        assert os.getpgid(launched(tailrace).pid) == launched(tailrace).pid
        asked = {"prompt": "Hi", "max_tokens": 9999, "stream": True, "pace": 0.02}
        with send(tailrace.address, "POST", "/v1/completions", asked) as stream:
            assert b"t0" in stream.readline()
            # The server itself lives on, so only tailrace can end this stream.
            launched(tailrace).send_signal(signal.SIGUSR1)
            try:
                rest = stream.read()
            except IncompleteRead as cut:
                rest = cut.partial
        assert b'"error"' in rest
        assert tailrace.wait_log(event="request")["outcome"] != "completed"
        assert "status 0" in state(tailrace, "stopping")["evidence"]
        assert "in 0 s" in state(tailrace, "backoff")["evidence"]

        tailrace.wait_ready(count=2)
        hold.touch()
        launched(tailrace, 2).kill()
        assert "signal 9. The next start is in 1 s" in state(tailrace, "backoff", 2)["evidence"]
        assert admin(tailrace, "/readyz")[0] == 503
        hold.unlink()
        tailrace.wait_ready(count=3)
        assert complete(tailrace) == " t0 t1"
        metrics = samples(tailrace, "tailrace_worker_")
        assert (metrics["restarts_total", "exit"], metrics["state", "ready"]) == (2, 1)
        tailrace.send_signal(signal.SIGINT)
        assert tailrace.wait() == 0


def test_failed_starts_end_in_exit_1_with_the_last_lines_and_the_fix(socket_dir):
    script = "echo 'torch.OutOfMemoryError: CUDA out of memory.' >&2; seq 100; printf 'no newline'"
    with managed(socket_dir, script, START_ATTEMPTS=2) as tailrace:
        assert tailrace.wait() == 1
        verdict = tailrace.wait_log(event="cannot_start")
        assert launches(tailrace) == verdict["attempts"] == 2
        assert verdict["last_lines"][-2:] == ["100", "no newline"]
        assert "out of memory" in verdict["cause"]
        assert verdict["fix"] in tailrace.wait_log(event="not_json")["text"]


def test_a_missing_command_is_named(socket_dir):
    settings = {"WORKER_COMMAND": "no-such-server {socket}", "START_ATTEMPTS": 1}
    with TailraceProcess(env={"TMPDIR": str(socket_dir)}, **settings) as tailrace:
        assert tailrace.wait() == 1
        verdict = tailrace.wait_log(event="cannot_start")
        assert "no-such-server" in verdict["evidence"]
        assert verdict["cause"] == NO_SUCH_COMMAND.cause


def test_the_ready_command_must_succeed_after_each_start(socket_dir):
    runs = socket_dir / "runs"
    fails_once = f'test -S "$0" && echo >> {runs} && test $(wc -l < {runs}) != 1'
    with managed(socket_dir, READY_COMMAND=shlex.join(["sh", "-c", fails_once, "{socket}"])) as tailrace:
        tailrace.wait_ready()
        assert "READY_COMMAND exited with status 1" in tailrace.wait_log(event="start_failed")["evidence"]
        assert launches(tailrace) == len(runs.read_text()) == 2


@contextmanager
def stranger(flags):
    with subprocess.Popen([*COMMAND, *flags], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.fixture
def port():
    with reserved_address() as address:
        yield address.rpartition(":")[2]


@pytest.mark.parametrize("kind", ["unix", "tcp"])
def test_a_stranger_at_the_address_is_neither_trusted_nor_harmed(socket_dir, port, kind):
    path = socket_dir / "w.sock"
    flags, url = (["--uds", path], f"unix:{path}") if kind == "unix" else (["--port", port], port)
    with managed(socket_dir, "exec sleep 60", "sh", WORKER_URL=url, START_ATTEMPTS=2) as tailrace:
        launched(tailrace)
        # It arrives during the first start, and is already there at the second.
        with stranger(flags) as other:
            assert tailrace.wait() == 1
            assert other.poll() is None
            assert path.exists() == (kind == "unix")
        assert launches(tailrace) == 1
        assert not tailrace.log.find(state="ready")
        for event in ("start_failed", "cannot_start"):
            assert tailrace.wait_log(event=event)["cause"] == ADDRESS_IN_USE.cause


def test_any_output_is_read_and_the_worker_inherits_no_socket_or_token(socket_dir):
    script = rf"""printf 'odd \377\000 "é\n10%%\r20%%\r\n'; head -c 100000 /dev/zero | tr '\0' x; echo
        head -c 20000000 /dev/zero; yes | head -n 300000; exec {STUB} --uds "$0" """
    with managed(socket_dir, script, ADMIN_TOKEN="a-long-secret-token", env={"HF_TOKEN": "kept"}) as tailrace:
        tailrace.wait_ready()
        assert complete(tailrace) == " t0 t1"
        worker = launched(tailrace)
        assert worker.environ()["HF_TOKEN"] == "kept"
        assert "a-long-secret-token" not in str(worker.environ())
        shared = open_files(worker.pid) & open_files(tailrace.pid)
        assert sorted(name.partition(":")[0] for name in shared) == ["/dev/null", "pipe"]
    lines = [line["line"] for line in tailrace.log.find(event="worker_output")]
    assert lines[:3] == ['odd \\xff\0 "é', "10%", "20%"]
    assert sum(line.count("x") for line in lines[3:]) == 100000
    assert max(map(len, lines)) == MAX_LINE_CHARACTERS
    skipped = sum(line["lines"] for line in tailrace.log.find(event="worker_output_skipped"))
    assert len(lines) + skipped > 300000
    assert not tailrace.log.find(event="not_json")


def open_files(pid):
    found = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(str(descriptor.readlink()))
    return found
