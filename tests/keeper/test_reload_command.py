"""`tailrace reload`: what it takes, what it prints, and who may use it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from proxy.cli import main
from proxy.keeper.reloads import advertised
from tests.support import wire
from tests.support.blocking import admin, samples, send, status
from tests.support.logs import LogReader
from tests.support.process import ROOT, TailraceProcess, environ_with, relays_of
from tests.support.waiting import eventually

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
ASK_AS_ANOTHER_USER = f"""
import json, os, socket, sys
os.setgid({NOBODY}); os.setuid({NOBODY})
with socket.socket(socket.AF_UNIX) as keeper:
    keeper.connect("\\0" + sys.argv[1])
    greeting, descriptors, _, _ = socket.recv_fds(keeper, 4096, 8)
    print(len(descriptors), greeting.decode())
    try:
        keeper.sendall(b'{{"op": "reload", "id": 1}}\\n')
        print(keeper.recv(4096).decode())
    except OSError:
        pass
"""


@pytest.fixture
def tailrace(socket_dir):
    with TailraceProcess(WORKER_URL=f"unix:{socket_dir}/w", MAX_QUEUE=5) as process:
        process.wait_log(20, event="listening")
        yield process


def reloads(tailrace):
    return {key[1]: count for key, count in samples(tailrace, "tailrace_reloads_total").items() if count}


def test_changes_add_up_are_printed_and_show_no_secret(tailrace):
    before = status(tailrace)["pid"]
    ran = tailrace.reload("max-inflight=3", "TAILRACE_WORKER_API_KEY=s3cret", "MAX_QUEUE=")
    shown = status(tailrace)
    assert ran.stdout.splitlines() == [
        f"Reloaded. Relay {shown['pid']} serves, with tailrace {shown['version']}.",
        "TAILRACE_WORKER_API_KEY: (unset) -> ***",
        "TAILRACE_MAX_INFLIGHT: 1024 -> 3",
        "TAILRACE_MAX_QUEUE: 5 -> 1024",
    ]
    assert shown["pid"] not in (before, tailrace.pid)
    # The command's own environment still has MAX_QUEUE=5, and counts only with --environment.
    assert tailrace.reload().stdout.splitlines()[1:] == ["No setting changed."]
    assert status(tailrace)["settings"]["TAILRACE_MAX_INFLIGHT"] == "3"
    ran = tailrace.reload("--environment", "STRICT=true", env={"HF_TOKEN": "s3cret"})
    assert {
        "TAILRACE_MAX_INFLIGHT: 3 -> 1024",
        "TAILRACE_STRICT: false -> true",
        "Other variables that changed: HF_TOKEN",
    } < set(ran.stdout.splitlines())
    assert "s3cret" not in json.dumps([tailrace.lines, shown, ran.stdout])
    assert samples(tailrace, "tailrace_info") == {("", shown["version"]): 1}


def test_a_bad_setting_or_one_that_needs_a_restart_exits_2_and_changes_nothing(tailrace):
    before = status(tailrace)
    refused = {
        "MAX_INFLIGHT=many": "TAILRACE_MAX_INFLIGHT is not valid",
        "LISTEN=127.0.0.1:9": "TAILRACE_LISTEN cannot change from 127.0.0.1:0 to 127.0.0.1:9",
        "GRPC_LISTEN=127.0.0.1:9": "TAILRACE_GRPC_LISTEN cannot change from unset",
        "WORKER_COMMAND=vllm serve m --uds {socket}": "from an attached worker to a managed one",
    }
    for change, said in refused.items():
        ran = tailrace.reload("MAX_QUEUE=6", change)
        assert (ran.returncode, said in ran.stderr, ran.stdout) == (2, True, ""), ran.stderr
    after = status(tailrace)
    assert (after["pid"], after["settings"]) == (before["pid"], before["settings"])
    assert reloads(tailrace) == {"rejected": len(refused)}


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["MAX_INFLITE=3"], 2, "The nearest is TAILRACE_MAX_INFLIGHT"),
        (["MAX_INFLIGHT", "3"], 2, "NAME=VALUE"),
        (["ADMIN_TOKEN=one", "--admin", "9", "two"], 2, "Each change is NAME=VALUE"),
        (["--admin", "https://x"], 2, "--admin is not valid"),
        ([], 1, "No tailrace has its admin port at"),
    ],
)
def test_mistakes_on_the_command_line_are_named(arguments, code, said, monkeypatch, capsys):
    with wire.reserved_address() as unused:
        monkeypatch.setenv("TAILRACE_ADMIN_LISTEN", unused)
        assert main(["reload", *arguments]) == code
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "added", "said"),
    [
        ("service.py", "raise SystemExit(3)", "The new relay exited with status 3"),
        ("keeper/program.py", "PROTOCOL = 1", "cannot work with the keeper that is running. Restart"),
    ],
    ids=["broken", "another protocol"],
)
def test_a_release_that_does_not_come_up_exits_1_and_the_old_one_serves_on(
    tailrace, tmp_path, file, added, said
):
    shutil.copytree(ROOT / "proxy", tmp_path / "proxy")
    path = tmp_path / "proxy" / file
    path.write_text(f"{path.read_text()}\n{added}\n")
    before = status(tailrace)["pid"]
    ran = tailrace.reload(cwd=tmp_path)
    assert (ran.returncode, said in ran.stderr) == (1, True), ran.stderr
    assert (status(tailrace)["pid"], reloads(tailrace)) == (before, {"failed": 1})


def test_an_upgrade_runs_the_commands_own_code_and_the_first_release_can_then_be_deleted(
    socket_dir, tmp_path
):
    shutil.copytree(ROOT / "proxy", tmp_path / "first/proxy")
    with TailraceProcess(WORKER_URL=f"unix:{socket_dir}/w", cwd=tmp_path / "first") as tailrace:
        tailrace.wait_log(20, event="listening")
        assert "Installation: " in tailrace.reload().stdout
        tailrace.wait_log(event="old_relay_finished")
        shutil.rmtree(tmp_path / "first/proxy")
        tailrace.relay.kill()
        tailrace.wait_log(20, event="relay_restarted")
        assert str(ROOT / "proxy/relay_process.py") in tailrace.relay.cmdline()
        assert tailrace.reload().returncode == 0
    assert tailrace.returncode == 0


def test_a_relay_runs_its_own_code_when_another_package_of_that_name_comes_first(socket_dir, tmp_path):
    (tmp_path / "proxy").mkdir()
    (tmp_path / "proxy/__init__.py").touch()
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    with TailraceProcess(WORKER_URL=f"unix:{socket_dir}/w", env=env) as tailrace:
        tailrace.wait_log(event="listening")


def test_unix_sockets_stay_through_a_reload_and_name_the_instance(socket_dir):
    addresses = {"LISTEN": f"unix:{socket_dir}/main", "ADMIN_LISTEN": f"unix:{socket_dir}/admin"}
    with TailraceProcess(WORKER_URL=f"unix:{socket_dir}/w", **addresses) as tailrace:
        assert tailrace.reload().returncode == 0
        tailrace.wait_log(event="old_relay_finished")
        for name in ("main", "admin"):
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(str(socket_dir / name))
                client.sendall(wire.get("/health"))
                assert client.recv(8) == b"HTTP/1.1"
    assert not list(socket_dir.iterdir())


def test_any_name_of_the_admin_port_finds_it_and_another_hosts_does_not(tailrace):
    port = tailrace.admin_address.rpartition(":")[2]
    assert tailrace.reload("--admin", f"http://localhost:{port}/").returncode == 0
    assert tailrace.reload("--admin", f":{port}").returncode == 0
    assert tailrace.reload("--admin", f"127.0.0.2:{port}").returncode == 1


def test_the_admin_port_cannot_reload(tailrace):
    for method in ("GET", "POST", "PUT"):
        assert admin(tailrace, "/reload", method)[0] == 404
    assert reloads(tailrace) == {}


@needs_root
def test_another_user_cannot_reload(tailrace):
    [name] = [found.name for found in advertised() if found.pid == str(tailrace.pid)]
    heard = subprocess.check_output([sys.executable, "-c", ASK_AS_ANOTHER_USER, name[1:]], text=True)
    assert heard.startswith("0 ")
    assert "Only root and the user who runs tailrace" in heard
    assert '"re"' not in heard
    assert reloads(tailrace) == {}


def test_a_keeper_that_is_stopped_is_not_called_absent(tailrace):
    tailrace.send_signal(signal.SIGSTOP)
    try:
        ran = tailrace.reload()
    finally:
        tailrace.send_signal(signal.SIGCONT)
    assert (ran.returncode, f"process {tailrace.pid}, does not answer" in ran.stderr) == (1, True)


@pytest.mark.parametrize("shown", [None, "::", "127.0.0.2"])
def test_a_socket_that_only_bears_a_keepers_name_is_told_nothing(shown):
    if shown == "::" and not socket.has_dualstack_ipv6():
        pytest.skip("no IPv6")
    with wire.reserved_address() as address, ExitStack() as stack:
        port = int(address.rpartition(":")[2])
        family = socket.AF_INET6 if shown == "::" else socket.AF_INET
        others = [stack.enter_context(socket.create_server((shown, port), family=family))] if shown else []
        command = [sys.executable, "-m", "proxy", "reload", "--environment", "--admin", address]
        with (
            socket.create_server(f"\0tailrace/{port}/1/test", family=socket.AF_UNIX) as impostor,
            subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as reloading,
            impostor.accept()[0] as connection,
        ):
            impostor.close()
            greeting = b'{"op": "greeting", "refusal": null}\n'
            socket.send_fds(connection, [greeting], [other.fileno() for other in others])
            assert connection.recv(4096) == b""
            assert eventually(reloading.poll) == 1


def test_an_old_relay_keeps_its_lines_until_a_stalled_reader_takes_them(socket_dir):
    environ = environ_with({"WORKER_URL": f"unix:{socket_dir}/w"})
    command = [sys.executable, "-m", "proxy"]
    with subprocess.Popen(command, cwd=ROOT, env=environ, stdout=subprocess.PIPE) as keeper:
        try:
            listening = json.loads(keeper.stdout.readline())
            for _ in range(200):
                send(listening["address"], "GET", "/v1/models").close()
            [old] = relays_of(keeper.pid)
            reload = [*command, "reload", "--admin", listening["admin_address"]]
            subprocess.run(reload, cwd=ROOT, check=True, capture_output=True)
            with pytest.raises(psutil.TimeoutExpired):
                old.wait(3)
            log = LogReader(keeper.stdout)
            log.wait(10, event="old_relay_finished")
            assert len(log.find(event="request")) == 200
        finally:
            keeper.terminate()
            keeper.wait(10)
