"""Where a command looks for tailrace, and what it says when something else is there."""

import asyncio
import errno
import json
import socket
import subprocess
import sys

import pytest
from aiohttp.test_utils import make_mocked_request

from proxy.admin.access import Access
from proxy.cli import main
from proxy.console import instance
from proxy.console.arguments import admin_address, admin_token
from proxy.runtime.address import TcpAddress
from proxy.settings import load_settings
from tests.console.commands import HOSTILE, is_plain, other_server
from tests.support import wire
from tests.support.blocking import admin
from tests.support.process import ROOT, TailraceProcess

COMMANDS = [
    ["status"],
    ["show", "a"],
    ["cancel", "a"],
    ["cancel", "--client", "a"],
    ["drain"],
    ["resume"],
    ["restart"],
]
every_command = pytest.mark.parametrize("command", COMMANDS, ids=" ".join)


@pytest.mark.parametrize("token", ["", "a", " a b ", '"a"', "'a #b'", "a #b", "ä"])
@pytest.mark.parametrize("address", ["", "9", '"[::1]:9"', "unix:/a  # a comment"])
def test_address_and_token_are_read_as_the_server_reads_them(address, token):
    environ = {"TAILRACE_ADMIN_LISTEN": address, "TAILRACE_ADMIN_TOKEN": token}
    settings = load_settings(environ)
    assert (admin_address(None, environ), admin_token(environ)) == (
        settings.admin_listen,
        settings.admin_token,
    )


@pytest.mark.parametrize(
    "form", ["{}", "0.0.0.0:{}", ":{}", "localhost:{}", " http://127.0.0.1:{}/status?a#b "]
)
def test_the_flag_wins_and_takes_an_address_as_it_is_pasted(served, run, monkeypatch, form):
    monkeypatch.setenv("TAILRACE_MAX_BODY", "big")
    with other_server(lambda _: wire.response()) as (proxy, asked):
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy}")
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        ran = run("not valid", "status", "--admin", form.format(served.admin_address.partition(":")[2]))
    assert (ran.status, asked) == (0, [])


def test_a_token_on_a_unix_socket_is_sent_and_its_lack_is_explained(run, socket_dir, monkeypatch):
    address, token = f"unix:{socket_dir}/admin", '"s3cret #ä"'
    with TailraceProcess(
        WORKER_URL=f"unix:{socket_dir}/w", ADMIN_LISTEN=address, ADMIN_TOKEN=token
    ) as tailrace:
        tailrace.wait_log(event="listening")
        for given, said in [("", "needs its admin token"), ("s3cret", "refused this shell's admin token")]:
            monkeypatch.setenv("TAILRACE_ADMIN_TOKEN", given)
            for command in [*COMMANDS, ["status", "--watch"]]:
                ran = run(address, *command)
                assert (ran.status, ran.out) == (1, "")
                assert said in ran.err
                assert "Set TAILRACE_ADMIN_TOKEN" in ran.err
                assert "s3cret" not in ran.err
        monkeypatch.setenv("TAILRACE_ADMIN_TOKEN", token)
        ran = run(address, "status")
        assert (ran.status, "NOT READY" in ran.out) == (0, True)
        ran = run(address, "restart")
        assert (ran.status, "Set TAILRACE_WORKER_RESTART_COMMAND" in ran.err) == (1, True)


@every_command
def test_no_instance_is_said_plainly(run, socket_dir, command):
    with wire.reserved_address() as refusing:
        for address, why in [(refusing, "was refused"), (f"unix:{socket_dir}/none", "no such socket")]:
            ran = run(address, *command)
            assert (ran.status, ran.out) == (1, "")
            assert f"No tailrace answers at {address}" in ran.err
            assert why in ran.err
            assert "--admin" in ran.err


def test_a_socket_that_this_user_may_not_use_names_the_fix(run, socket_dir, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    # No mode stops root.
    monkeypatch.setattr(socket.socket, "connect", refuse)
    assert "as the service's user or as root" in run(f"unix:{socket_dir}/admin", "status").err


def test_a_port_that_never_answers_is_given_up_on(run, monkeypatch):
    monkeypatch.setattr(instance, "ANSWER_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        ran = run(f"127.0.0.1:{silent.getsockname()[1]}", "drain")
    assert (ran.status, "may be frozen" in ran.err) == (1, True)


@every_command
def test_the_port_for_clients_is_recognised(served, run, command):
    ran = run(served.address, *command)
    assert (ran.status, "tailrace's port for clients" in ran.err) == (1, True)


STRANGERS = {
    "page": (wire.response(b"<html>"), "is not tailrace's admin port"),
    "list": (wire.response(b"[]"), "is not tailrace's admin port"),
    "deep": (wire.response(b"[" * 100_000), "is not tailrace's admin port"),
    "login": (wire.response(status="401 No"), "is not tailrace's admin port"),
    "redirect": (wire.response(headers=[("Location", "/moved")], status="307 Go"), "with status 307"),
    "ssh": (b"SSH-2.0-OpenSSH\r\n", "does not speak HTTP"),
    "closes": (b"", "closed without an answer"),
    "gateway": (wire.response(json.dumps({"error": {"message": HOSTILE}}).encode(), status="502 Bad"), "502"),
}


@pytest.mark.parametrize(("answer", "said"), STRANGERS.values(), ids=STRANGERS)
def test_another_server_is_named_as_such_and_is_sent_no_post(run, answer, said):
    with other_server(lambda _: answer) as (address, asked):
        for command in COMMANDS:
            ran = run(address, *command)
            assert (ran.status, said in ran.err, is_plain(ran.err)) == (1, True, True), ran.err
    assert set(asked) == {("GET", "/status"), ("GET", "/requests?id=a")}


@every_command
def test_an_older_release_is_named_as_such(run, command):
    old = wire.response(json.dumps({"ready": True, "draining": [], "worker": {}, "requests": []}).encode())
    missing = wire.response(b"404: Not Found", status="404 Not Found")
    with other_server(lambda path: old if path == "/status" else missing) as (address, _):
        ran = run(address, *command)
    assert (ran.status, "older release" in ran.err) == (1, True)


def test_the_one_failure_that_a_reload_can_cause_is_passed_over(served, run):
    answers = [wire.response(admin(served, "/status")[1].encode()), wire.response(status="503 Reloaded")]
    with other_server(lambda _: answers.pop()) as (address, _):
        assert run(address, "status").status == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["status", "--admin", "https://localhost"],
        ["drain", "--admin", ""],
        ["show", " "],
        ["show", "a\udcff"],
        ["cancel"],
        ["cancel", ""],
        ["cancel", "--client", ""],
        ["cancel", "--client", "a\udcff"],
    ],
    ids=ascii,
)
def test_bad_usage_exits_2_and_asks_nothing(run, arguments):
    with other_server(lambda _: wire.response()) as (address, asked):
        assert (run(address, *arguments).status, asked) == (2, [])


def test_a_token_with_a_line_break_is_refused_unquoted(run, monkeypatch):
    monkeypatch.setenv("TAILRACE_ADMIN_TOKEN", "s3\ncret")
    with wire.reserved_address() as address:
        ran = run(address, "status")
    assert (ran.status, "TAILRACE_ADMIN_TOKEN" in ran.err, "cret" in ran.err) == (2, True, False)


@every_command
def test_help_gives_the_exit_statuses(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command[0], "--help"])
    assert "2 for bad usage" in " ".join(capsys.readouterr().out.split())


def test_neither_the_keeper_nor_a_command_loads_what_it_has_no_use_for():
    script = (
        "import sys, proxy.cli; assert 'aiohttp' not in sys.modules\n"
        "import proxy.console.commands; assert 'pydantic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_server_that_lacks_the_token_it_needs_is_told_apart_from_a_wrong_token(run):
    request = make_mocked_request("GET", "/status")
    refusal = asyncio.run(Access(None, [TcpAddress("0.0.0.0", 8081)]).refusal(request))
    with other_server(lambda _: wire.response(refusal.body, status=f"{refusal.status} No")) as (address, _):
        ran = run(address, "status")
    assert (ran.status, "`tailrace reload ADMIN_TOKEN=...`" in ran.err) == (1, True)
