"""Without a token, which of the machine's users may use the guarded routes."""

import json
import os
import pwd
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest

from proxy.admin import operators
from proxy.admin.operators import End, look_up_owner, search_for_owner
from tests.control.test_access import GUARDED, OPEN
from tests.support import needs, wire
from tests.support.blocking import admin, launched, reload, send, status
from tests.support.client import Client
from tests.support.process import ROOT, STUB, TailraceProcess, environ_with, managed
from tests.support.waiting import PROCESS_S, eventually, until

NOBODY = pwd.getpwnam("nobody")
# Each run of pytest has users of its own, since one's processes speak for the others of that user.
SERVICE, STRANGER = (1_000_000 + 2 * os.getpid() + number for number in range(2))
GROUP = NOBODY.pw_gid
FAMILIES = {
    "ipv4": ("127.0.0.1", "127.0.0.1"),
    "ipv6": ("::1", "::1"),
    "mapped": ("127.0.0.1", "::ffff:127.0.0.1"),
}
both_ways = pytest.mark.parametrize("find", [look_up_owner, search_for_owner])


def as_user(user, group=STRANGER, also=None):
    """The start of a command. It can still read the checkout and its Python, wherever root keeps those."""
    needs.root("to act as other users")
    groups = "--clear-groups" if also is None else f"--groups={also}"
    reads = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return [needs.program("setpriv"), f"--reuid={user}", f"--regid={group}", groups, *reads]


@contextmanager
def service(**settings):
    wrapper = as_user(SERVICE, GROUP)
    with TailraceProcess(wrapper=wrapper, WORKER_URL="unix:/nowhere", **settings) as tailrace:
        tailrace.wait_log(event="listening")
        yield tailrace


def curl(who, target, route, *options):
    """The status and the body. `target` is the origin, and any options that come before it."""
    method, path = route.split()
    command = [needs.program("curl"), "-qsg", "--noproxy", "*", "-w%{http_code}", "-X", method, *options]
    printed = subprocess.check_output([*who, *command, *target[:-1], target[-1] + path], text=True)
    return int(printed[-3:]), printed[:-3]


@pytest.fixture(params=[*FAMILIES, "unix"])
def target(request, socket_dir):
    if request.param == "unix":
        socket_dir.chmod(0o777)
        with service(ADMIN_LISTEN=f"unix:{socket_dir}/admin"):
            (socket_dir / "admin").chmod(0o666)  # as a socket unit leaves it
            yield ["--unix-socket", socket_dir / "admin", "http://localhost"]
        return
    bound, called = (f"[{host}]" if ":" in host else host for host in FAMILIES[request.param])
    with service(ADMIN_LISTEN=f"{bound}:0") as tailrace:
        yield [f"http://{called}:{tailrace.admin_address.rpartition(':')[2]}"]


def test_guarded_routes_are_for_root_and_the_services_user_and_group(target):
    allowed = {
        "root": as_user(0),
        "the service's user": as_user(SERVICE),
        "its group": as_user(STRANGER, GROUP),
        "its group as a further one": as_user(STRANGER, also=GROUP),
        "an account of its group": as_user(NOBODY.pw_uid),
    }
    assert {name: curl(who, target, "GET /status")[0] for name, who in allowed.items()} == dict.fromkeys(
        allowed, 200
    )
    for route in GUARDED:
        code, body = curl(as_user(STRANGER, also=0), target, route)
        message = json.loads(body)["error"]["message"]
        assert (code, f"The user {STRANGER} may not" in message, "Use sudo" in message) == (403, True, True)
    assert [curl(as_user(STRANGER), target, f"GET {path}")[0] for path in OPEN] == [200, 503, 200, 200]
    assert json.loads(curl([], target, "GET /status")[1])["draining"] == []


def test_a_token_lets_any_user_in_and_a_command_says_what_to_do_without_one():
    def ask(**settings):
        command = [*as_user(STRANGER), sys.executable, "-m", "proxy", "status"]
        environ = environ_with({"ADMIN_LISTEN": tailrace.admin_address} | settings)
        return subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True, timeout=50)

    with service() as tailrace:
        refused = ask()
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "Use sudo, join that group" in " ".join(refused.stderr.split())
        reload(tailrace, "ADMIN_TOKEN=secret")
        assert ask(ADMIN_TOKEN="secret").returncode == 0


@contextmanager
def connected_as(user, host, port):
    """A socket belongs to the user who makes it."""
    needs.root("to act as other users")
    os.seteuid(user)
    try:
        client = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    finally:
        os.seteuid(0)
    with client:
        client.settimeout(PROCESS_S)
        client.connect((host, int(port)))
        yield client


def test_an_old_relay_does_not_lend_a_stranger_its_own_user():
    with service() as tailrace, ExitStack() as stack:
        address = tailrace.admin_address.split(":")
        clients = [stack.enter_context(connected_as(user, *address)) for user in (STRANGER, 0)]
        old = status(tailrace)["pid"]
        reload(tailrace)
        answers = []
        for client in clients:
            client.sendall(wire.get("/status"))
            answers.append(stack.enter_context(client.makefile("rb")).read())
    assert [answer.split()[1] for answer in answers] == [b"403", b"200"]
    assert b"Use sudo" in answers[0]
    assert json.loads(answers[1].partition(b"\r\n\r\n")[2])["old_relays"] == [old]


def test_a_stranger_who_sends_an_order_and_closes_is_not_taken_for_root():
    with service() as tailrace:
        tailrace.relay.send_signal(signal.SIGSTOP)
        for _ in range(20):
            with connected_as(STRANGER, *tailrace.admin_address.split(":")) as client:
                client.sendall(wire.request_head("POST", "/drain"))
        tailrace.relay.send_signal(signal.SIGCONT)
        eventually(lambda: not any(one.status == "CLOSE_WAIT" for one in tailrace.relay.net_connections()))
        assert status(tailrace)["draining"] == []


@contextmanager
def connection(bound, called):
    """A stranger's socket, and the two ends as the server sees them."""
    family = socket.AF_INET6 if ":" in bound else socket.AF_INET
    with (
        socket.create_server((bound, 0), family=family, dualstack_ipv6=bound.startswith("::f")) as server,
        connected_as(STRANGER, called, server.getsockname()[1]) as client,
        server.accept()[0] as accepted,
    ):
        yield client, (End.named(accepted.getpeername()), End.named(accepted.getsockname()))


@both_ways
@pytest.mark.parametrize("hosts", [*FAMILIES.values(), ("::ffff:127.0.0.1", "127.0.0.1")], ids=str)
def test_an_end_has_an_owner_only_while_it_is_open(find, hosts):
    with connection(*hosts) as (client, ends):
        assert find(*ends) == STRANGER
        client.close()
        assert find(*ends) is None


@both_ways
def test_a_listener_on_the_port_of_an_end_that_is_gone_is_not_its_owner(find):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert find(End.named(listener.getsockname()), End.named(("127.0.0.1", 1))) is None


async def test_without_sock_diag_the_owner_is_searched_for_and_one_that_is_not_found_is_refused(
    tailrace, monkeypatch
):
    monkeypatch.setattr(operators, "look_up_owner", lambda *_: None)
    assert (await tailrace.admin("/status")).status == 200
    monkeypatch.setattr(operators, "search_for_owner", lambda *_: None)
    refusal = await tailrace.admin("/status")
    assert (refusal.status, b"could not find out" in refusal.body) == (403, True)


async def test_a_directory_server_that_hangs_holds_up_neither_the_loop_nor_root(tailrace, monkeypatch):
    asked, answers = threading.Event(), threading.Event()
    monkeypatch.setattr(operators, "_is_listed_in", lambda *_: asked.set() or answers.wait())
    monkeypatch.setattr(operators, "_PATIENCE_S", 0.2)
    with ExitStack() as stack:
        stack.callback(answers.set)
        stranger = stack.enter_context(connected_as(STRANGER, *tailrace.admin_address.split(":")))
        stranger.sendall(wire.get("/status"))
        stranger.setblocking(False)
        await until(asked.is_set, "the look-up to begin")
        assert (await tailrace.admin("/status")).status == 200
        assert (await stack.enter_context(closing(Client(stranger))).read_response()).status == 403


def test_the_open_routes_quote_neither_a_request_nor_the_workers_last_error(socket_dir):
    script = f'trap "echo ValueError: hush-hush >&2; exit 1" USR1; {STUB} --uds "$0" & wait'
    with managed(socket_dir, f'[ -e "$0.ran" ] && exec sleep 60; touch "$0.ran"; {script}') as tailrace:
        tailrace.wait_ready()
        body = {"model": "hush-hush", "prompt": "hush-hush"}
        with send(tailrace.address, "POST", "/v1/completions?hush-hush", body) as answer:
            answer.read()
        launched(tailrace).send_signal(signal.SIGUSR1)
        launched(tailrace, 2)
        assert "ValueError: hush-hush" in admin(tailrace, "/status")[1]
        with send(tailrace.address, "GET", "/health") as health:
            assert "hush" not in str([health.read(), *(admin(tailrace, path) for path in OPEN)])
