import pytest

from tests.system.asking import (
    assert_serves,
    completion,
    requests_that_must_succeed,
    status_of,
    stream_that_must_finish,
)
from tests.system.container import eventually
from tests.system.manual import commands

# The first test also waits for the boot and the installation.
pytestmark = pytest.mark.timeout(180)

SETTINGS = "/etc/tailrace/tailrace.env"
VLLM = "/opt/vllm/bin/vllm"
ENGINE = "stand-in-engine"
BOTH_UNITS = pytest.mark.parametrize(("unit", "port"), [("tailrace", 8080), ("tailrace@0", 8100)])


def wait_for_restart(host, unit):
    eventually(lambda: host.show(unit, "NRestarts") == "1", "a restart")
    eventually(lambda: host.show(unit, "ActiveState") == "active", "the new tailrace")


def test_the_manual_ends_with_a_worker_behind_nginx(host):
    host.run(commands("3. Start it")[1])
    assert '"id": "stub"' in host.run(*commands("4. Put nginx in front"))
    assert_serves(host, 80)
    assert host.run("stat -c %a /etc/nginx/conf.d/tailrace.conf") == "600"
    (worker,) = host.processes(VLLM)
    assert worker.uids().effective == int(host.run("id -u tailrace")) != 0


def test_the_admin_port_is_for_root_and_those_who_join_the_group(host):
    host.run("systemctl start tailrace@0; useradd ann")
    [with_sudo] = commands("The units")
    # Without the groups of a new login, as in a shell that was open already.
    as_ann = with_sudo.replace("sudo", "setpriv --reuid=ann --regid=ann --clear-groups")
    assert "serving" in host.run(with_sudo)
    status, said = host.attempt(as_ann)
    assert (status, "The user ann may not" in said) == (1, True)
    host.run("usermod --append --groups tailrace ann")
    assert "serving" in host.run(as_ann)


def test_systemd_finds_nothing_wrong_with_the_units(host):
    assert host.run("systemd-analyze verify systemd/*.service systemd/*.socket systemd/*/*.service") == ""


def test_a_slow_start_outlasts_the_start_timeout(host):
    host.shorten("tailrace", TimeoutStartSec=6)
    host.append(SETTINGS, "STAND_IN_LOAD_S=7")
    with host.spawn("systemctl start tailrace") as start:
        loading = eventually(lambda: host.show("tailrace", "StatusText"), "a status line")
        assert host.show("tailrace", "ActiveState") == "activating"
    assert start.returncode == 0
    assert_serves(host, 8080)
    assert host.show("tailrace", "StatusText") != loading
    assert host.show("tailrace", "NRestarts") == "0"


@BOTH_UNITS
def test_stop_lets_an_open_stream_finish_past_the_stop_timeout(host, unit, port):
    host.shorten(unit, TimeoutStopSec=2)
    host.run(f"systemctl start {unit}")
    with stream_that_must_finish(host, port, seconds=4):
        host.run(f"systemctl stop {unit}")
    assert host.show(unit, "Result") == "success"
    assert host.processes(VLLM) + host.processes(ENGINE) == []


def test_the_watchdog_restarts_a_frozen_keeper_but_not_a_working_one(host):
    assert host.run("grep -h ^WatchdogSec= /etc/systemd/system/tailrace.service")
    host.shorten("tailrace", WatchdogSec=3)
    host.run("systemctl start tailrace")
    with stream_that_must_finish(host, 8080, seconds=4):
        pass
    host.run(f"kill -STOP {host.show('tailrace', 'MainPID')}")
    wait_for_restart(host, "tailrace")
    assert "Failed with result 'watchdog'" in host.run("journalctl --unit=tailrace")
    assert_serves(host, 8080)


def test_a_frozen_relay_is_replaced_with_the_same_worker_and_no_restart_of_the_unit(host):
    host.shorten("tailrace", WatchdogSec=4)
    host.run("systemctl start tailrace")
    keeper, before = host.show("tailrace", "MainPID"), status_of(host, 8081)
    host.run(f"kill -STOP {before['pid']}")
    # This connection waits for the next relay.
    assert_serves(host, 8080)
    with stream_that_must_finish(host, 8080, seconds=3):
        pass  # the watchdog's time runs out, counted from the freeze
    after = status_of(host, 8081)
    assert after["pid"] != before["pid"]
    assert after["worker"]["pid"] == before["worker"]["pid"]
    assert (host.show("tailrace", "MainPID"), host.show("tailrace", "NRestarts")) == (keeper, "0")
    host.wait_journal("tailrace", "was frozen for 2 s")


@BOTH_UNITS
def test_kill_9_of_the_keeper_leaves_no_worker_process_and_keeps_the_model_cache(host, unit, port):
    host.run(f"systemctl start {unit}")
    (worker,), (engine,) = host.processes(VLLM), host.processes(ENGINE)
    host.run(f"kill -9 {host.show(unit, 'MainPID')}")
    eventually(lambda: not worker.is_running() and not engine.is_running(), "the worker's end")
    wait_for_restart(host, unit)
    assert_serves(host, port)
    assert len(host.run("cat /var/lib/tailrace/.cache/loaded").splitlines()) == 2


@pytest.mark.parametrize("unit", ["tailrace", "tailrace@0"])
@pytest.mark.parametrize(
    ("setting", "status", "cause"),
    [
        ("TAILRACE_DRAIN_TIMEOUT=soon", "2", "TAILRACE_DRAIN_TIMEOUT"),
        ("TAILRACE_WORKER_COMMAND=vllm serve {model} --uds {socket} --no-such-flag", "1", "--no-such-flag"),
    ],
    ids=["tailrace's", "the worker's"],
)
def test_a_bad_setting_causes_no_restart_loop(host, unit, setting, status, cause):
    host.append(SETTINGS, setting, "TAILRACE_START_ATTEMPTS=1")
    assert host.attempt(f"systemctl start {unit}")[0] != 0
    # A unit that will be started again is "activating".
    assert host.show(unit, "ActiveState") == "failed"
    assert host.show(unit, "NRestarts") == "0"
    assert host.show(unit, "ExecMainStatus") == status
    host.wait_journal(unit, cause)


def test_with_the_socket_unit_a_restart_refuses_no_request(host):
    host.run(*commands("Keep the port open during a restart"))
    before = host.show("tailrace", "MainPID")
    with requests_that_must_succeed(host, 8080), stream_that_must_finish(host, 8080, seconds=2):
        host.run("systemctl restart tailrace")
    assert host.show("tailrace", "MainPID") != before


def test_a_waiting_connection_does_not_start_a_misconfigured_unit_for_ever(host):
    host.append(SETTINGS, "TAILRACE_DRAIN_TIMEOUT=soon")
    host.run("systemctl start tailrace.socket")
    assert host.attempt(completion(8080))[0] != 0
    eventually(lambda: host.show("tailrace.socket", "ActiveState") == "failed", "systemd to give up")


def test_each_instance_has_its_own_gpu_ports_and_settings(host):
    host.append("/etc/tailrace/gpu1.env", "TAILRACE_MODEL=second")
    host.run("systemctl start tailrace@0 tailrace@1")
    models = {
        worker.environ()["CUDA_VISIBLE_DEVICES"]: worker.cmdline()[3] for worker in host.processes(VLLM)
    }
    assert models == {"0": "Qwen/Qwen3-0.6B", "1": "second"}
    assert_serves(host, 8100)
    host.run("curl --fail http://127.0.0.1:8200/readyz; systemctl stop tailrace@0")
    assert_serves(host, 8101)
    host.run("curl --fail http://127.0.0.1:8201/readyz")
