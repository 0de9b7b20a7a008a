"""`systemctl reload`, for settings and for releases."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests.system.asking import assert_serves, requests_that_must_succeed, status_of, stream_that_must_finish
from tests.system.container import eventually
from tests.system.manual import commands

# The first test also waits for the boot and the installation.
pytestmark = pytest.mark.timeout(180)

VLLM = "/opt/vllm/bin/vllm"
SETTINGS = "/etc/tailrace/tailrace.env"


class Unit(NamedTuple):
    name: str
    port: int
    admin_port: int
    settings: str
    section: str | None = None
    """Of the manual, if its commands start the unit."""

    def start(self, host):
        for block in commands(self.section) if self.section else [f"systemctl start {self.name}"]:
            host.run(block)

    def lasting_pids(self, host):
        """The keeper's and the worker's."""
        (worker,) = host.processes(VLLM)
        return host.show(self.name, "MainPID"), worker.pid


PLAIN = Unit("tailrace", 8080, 8081, SETTINGS)
PER_GPU = Unit("tailrace@0", 8100, 8200, "/etc/tailrace/gpu0.env")
ACTIVATED = PLAIN._replace(section="Keep the port open during a restart")
ATTACHED = Unit(
    "tailrace-attached@0", 8100, 8200, "/etc/tailrace/attached.env", "Attach to vLLM in its own unit"
)


@contextmanager
def stream_held_open(host, port):
    """The worker makes no token during the block, so the stream is open however long that takes."""
    (worker,) = host.processes(VLLM)
    words = worker.cmdline()
    through = f"--unix-socket {words[words.index('--uds') + 1]}" if "--uds" in words else ""
    order = f"curl --silent --fail -X POST {through} http://127.0.0.1:8000/stub"
    with stream_that_must_finish(host, port, seconds=2) as client:
        host.run(f"{order}/hang")
        try:
            yield
            assert client.poll() is None
        finally:
            host.run(f"{order}/wake")


def setting(status, name):
    return status["settings"][f"TAILRACE_{name}"]


def relay_program(host, unit):
    return host.run(
        f"tr '\\0' '\\n' </proc/{status_of(host, unit.admin_port)['pid']}/cmdline | grep relay_pro"
    )


@pytest.mark.parametrize(
    "unit", [PLAIN, PER_GPU, ACTIVATED, ATTACHED], ids=["plain", "per_gpu", "activated", "attached"]
)
def test_a_reload_takes_the_edited_file_and_keeps_the_worker_and_its_stream(host, unit):
    unit.start(host)
    pids, before = unit.lasting_pids(host), status_of(host, unit.admin_port)
    host.append(unit.settings, "TAILRACE_MAX_INFLIGHT=7")
    with stream_held_open(host, unit.port):
        host.run(f"systemctl reload {unit.name}")
        after = status_of(host, unit.admin_port)
    assert setting(after, "MAX_INFLIGHT") == "7"
    assert after["old_relays"] == [before["pid"]]
    assert_serves(host, unit.port)
    assert unit.lasting_pids(host) == pids
    # What systemd itself gives each of its commands must not pass for a change.
    assert after["worker"]["next_command"] is None
    assert "Other variables" not in host.wait_journal(unit.name, "old_relay_finished")


def test_a_reload_that_is_refused_fails_says_why_and_changes_nothing(host):
    PLAIN.start(host)
    pids, before = PLAIN.lasting_pids(host), status_of(host, 8081)
    for line, cause in [
        ("TAILRACE_DRAIN_TIMEOUT=soon", "tailrace: TAILRACE_DRAIN_TIMEOUT"),
        ("TAILRACE_LISTEN=127.0.0.1:9080", "tailrace: TAILRACE_LISTEN cannot change"),
        ("TAILRACE_ADMIN_LISTEN=127.0.0.1:9081", "tailrace: TAILRACE_ADMIN_LISTEN cannot change"),
        (
            "TAILRACE_WORKER_URL=http://127.0.0.1:8000",
            "tailrace: A reload cannot change from a managed worker",
        ),
    ]:
        host.append(SETTINGS, line)
        assert host.attempt("systemctl reload tailrace")[0] != 0
        host.wait_journal("tailrace", cause)
        assert host.show("tailrace", "ActiveState") == "active"
        after = status_of(host, 8081)
        assert (after["pid"], after["settings"]) == (before["pid"], before["settings"])
        assert_serves(host, 8080)
        host.run(f"sed -i '$d' {SETTINGS}")
    host.run("systemctl reload tailrace")
    assert PLAIN.lasting_pids(host) == pids


def test_the_manual_changes_a_setting_of_one_instance_and_a_removed_line_restores_the_default(host):
    host.run("systemctl start tailrace@0 tailrace@1")
    other = status_of(host, 8201)
    host.run(*commands("Change a setting"))
    assert setting(status_of(host, 8200), "MAX_INFLIGHT") == "64" != setting(other, "MAX_INFLIGHT")
    assert status_of(host, 8201)["pid"] == other["pid"]
    host.run(f"sed -i '$d' {SETTINGS}; systemctl reload tailrace@0")
    assert setting(status_of(host, 8200), "MAX_INFLIGHT") == setting(other, "MAX_INFLIGHT")


def test_a_changed_model_is_loaded_at_the_workers_next_start(host):
    PLAIN.start(host)
    host.append(SETTINGS, "TAILRACE_MODEL=second")
    host.run("systemctl reload tailrace")
    assert host.run("cat /var/lib/tailrace/.cache/loaded").split() == ["Qwen/Qwen3-0.6B"]
    host.run("curl --fail -X POST http://127.0.0.1:8081/restart")
    eventually(lambda: "second" in host.run("cat /var/lib/tailrace/.cache/loaded"), "the second model")


def test_while_the_unit_starts_only_tailraces_own_command_reloads_it(host):
    host.append(SETTINGS, "STAND_IN_LOAD_S=1")
    host.run("systemctl start --no-block tailrace")
    (worker,) = eventually(lambda: host.processes(VLLM), "the worker")
    worker.suspend()
    try:
        # systemd merges this into the start, as the manual warns.
        host.append(SETTINGS, "TAILRACE_MAX_QUEUE=5")
        host.run("systemctl reload --no-block tailrace")
        host.run("/opt/tailrace/current/bin/tailrace reload MAX_INFLIGHT=7")
        assert host.show("tailrace", "ActiveState") == "activating"
    finally:
        worker.resume()
    host.run("systemctl start tailrace")
    status = status_of(host, 8081)
    assert setting(status, "MAX_INFLIGHT") == "7"
    assert setting(status, "MAX_QUEUE") != "5"
    assert_serves(host, 8080)
    assert host.processes(VLLM) == [worker]


def test_an_upgrade_and_the_way_back_lose_no_request_and_the_first_release_can_be_deleted(host):
    unit = PER_GPU
    unit.start(host)
    host.run(*commands("4. Put nginx in front"))
    pids, first = unit.lasting_pids(host), host.run("readlink /opt/tailrace/current")
    install, switch = commands("Upgrade")
    host.run(install)
    second = host.run("readlink /opt/tailrace/current")
    assert second != first
    assert relay_program(host, unit).startswith(f"{first}/")

    def go(script, release):
        with requests_that_must_succeed(host, 80), stream_that_must_finish(host, 80, seconds=2):
            host.run(script)
        assert relay_program(host, unit).startswith(f"{release}/")

    go(switch, second)
    host.wait_journal(unit.name, f"Installation: {first} (")
    go(*commands("Go back"), first)
    go(f"ln -sfn {second} /opt/tailrace/current\n{switch}", second)
    eventually(lambda: not status_of(host, unit.admin_port)["old_relays"], "the old relays to finish")

    # The keeper came from the first release, and must do all of its jobs without it.
    host.run(f"rm -r {first} /opt/tailrace/previous")
    host.run(switch)
    host.run(f"kill -9 {status_of(host, unit.admin_port)['pid']}")
    host.wait_journal(unit.name, "relay_restarted")
    assert_serves(host, 80)
    assert unit.lasting_pids(host) == pids
    host.run(f"curl --fail -X POST 'http://127.0.0.1:{unit.admin_port}/restart?wait=1'")
    assert_serves(host, unit.port)
    assert unit.lasting_pids(host)[1] != pids[1]
    host.run(f"systemctl stop {unit.name}")
    assert (host.show(unit.name, "Result"), host.show(unit.name, "NRestarts")) == ("success", "0")
    assert host.processes(VLLM) == []


def test_a_release_that_does_not_come_up_leaves_the_old_one_serving(host):
    PLAIN.start(host)
    before, good = status_of(host, 8081), host.run("readlink /opt/tailrace/current")
    # Its command works and its relay does not, so the failure reaches the keeper.
    host.run(f"""
        cp -a {good} /opt/tailrace/broken
        sed -i 's|{good}|/opt/tailrace/broken|' /opt/tailrace/broken/bin/tailrace
        rm /opt/tailrace/broken/lib/*/site-packages/proxy/service.py
        ln -sfn {good} /opt/tailrace/previous
        ln -sfn /opt/tailrace/broken /opt/tailrace/current
    """)
    try:
        assert host.attempt(commands("Upgrade")[1])[0] != 0
        host.wait_journal("tailrace", "tailrace: The new relay exited with status 1")
        assert status_of(host, 8081)["pid"] == before["pid"]
        assert_serves(host, 8080)
    finally:
        host.run(*commands("Go back"))
        host.run("rm -r /opt/tailrace/broken /opt/tailrace/previous")
