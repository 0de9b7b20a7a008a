"""The two processes on a terminal, and in a container."""

import json
import os
import pty
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.support.blocking import send
from tests.support.logs import LogReader
from tests.support.process import ROOT, STUB, environ_with, is_alive, relays_of
from tests.support.waiting import eventually

TAILRACE = [sys.executable, "-m", "proxy"]
ASKED = {"prompt": "Hi", "max_tokens": 50, "stream": True, "pace": 0.02}


def environ(folder, script):
    settings = {"WORKER_COMMAND": f"sh -c '{script} exec {STUB} --uds $0' {{socket}}", "LOG_FORMAT": "json"}
    return environ_with(settings) | {"TMPDIR": str(folder)}


def test_ctrl_c_on_a_terminal_drains_once(socket_dir):
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *TAILRACE]
    options = {"cwd": ROOT, "env": environ(socket_dir, ""), "stdin": terminal, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **options) as tailrace:
        try:
            log = LogReader(tailrace.stdout)
            log.wait(20, state="ready")
            with send(log.wait(1, event="listening")["address"], "POST", "/v1/completions", ASKED) as stream:
                os.write(keyboard, b"\x03")
                assert stream.read().endswith(b"[DONE]\n\n")
            assert tailrace.wait(20) == 0
            log.join()
        finally:
            tailrace.terminate()
            os.close(keyboard)
            os.close(terminal)
    assert not log.find(event="relay_restarted")


def can_make_a_container():
    command = ["unshare", "--pid", "--fork", "--mount-proc", "true"]
    return bool(shutil.which("unshare")) and not subprocess.run(command, capture_output=True).returncode


def test_as_a_containers_first_process_it_reaps_reloads_and_stops(socket_dir):
    if not can_make_a_container():
        pytest.skip("this user cannot make a pid namespace")
    command = ["unshare", "--pid", "--kill-child", "--mount-proc", *TAILRACE]
    env = environ(socket_dir, "(sleep 0.1 &);")
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE) as container:
        try:
            log = LogReader(container.stdout)
            log.wait(20, state="ready")
            listening, [keeper] = log.wait(1, event="listening"), psutil.Process(container.pid).children()
            reload = [*TAILRACE, "reload", "--admin", listening["admin_address"]]
            subprocess.run(reload, cwd=ROOT, check=True, capture_output=True)
            log.wait(20, event="old_relay_finished")
            relays_of(keeper.pid)[0].kill()
            with send(listening["admin_address"], "GET", "/status") as answer:
                assert json.load(answer)["worker"]["pid"] == log.wait(1, event="worker_launched")["pid"]
            eventually(lambda: len(children := keeper.children()) == 2 and all(map(is_alive, children)))
            keeper.terminate()
            assert container.wait(20) == 0
            log.join()
        finally:
            container.kill()
    assert len(log.find(event="worker_launched")) == 1
