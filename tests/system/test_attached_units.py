import pytest

from tests.system.asking import (
    assert_serves,
    completion,
    requests_that_must_succeed,
    stream_that_must_finish,
)
from tests.system.container import eventually
from tests.system.manual import commands

# The first test also waits for the boot and the installation.
pytestmark = pytest.mark.timeout(180)


def attach(host):
    for block in commands("Attach to vLLM in its own unit"):
        host.run(block)


def test_a_hung_vllm_is_restarted_through_polkit(host):
    host.append("/etc/tailrace/attached.env", "TAILRACE_WORKER_STALL_TIMEOUT=2")
    attach(host)
    tailrace, vllm = host.show("tailrace-attached@0", "MainPID"), host.show("vllm", "MainPID")
    host.run("curl --fail -X POST http://127.0.0.1:8000/stub/hang")
    assert host.attempt(completion(8100))[0] != 0
    eventually(lambda: host.show("vllm", "MainPID") not in (vllm, "0"), "a new vLLM")
    eventually(lambda: host.attempt("curl --fail http://127.0.0.1:8200/readyz")[0] == 0, "readiness")
    assert_serves(host, 8100)
    assert host.show("tailrace-attached@0", "MainPID") == tailrace


def test_vllm_finds_the_plugin_at_each_start_and_also_starts_without_it(host):
    def plugins():
        environ = f"xargs --null --arg-file=/proc/{host.show('vllm', 'MainPID')}/environ"
        code = "import importlib.metadata as m; print(*m.entry_points(group='vllm.general_plugins').names)"
        return host.run(f'runuser -u vllm -- env "$({environ} -n1 | grep ^PYTHONPATH=)" python3 -c "{code}"')

    attach(host)
    assert plugins() == "tailrace"
    drop_in = "/etc/systemd/system/vllm.service.d/hidden.conf"
    host.append(drop_in, "[Service]", "InaccessiblePaths=/opt/tailrace")
    host.run("systemctl daemon-reload; systemctl restart vllm")
    assert (host.show("vllm", "ActiveState"), plugins()) == ("active", "")
    host.run(f"rm {drop_in}; systemctl daemon-reload; systemctl restart vllm")
    assert plugins() == "tailrace"


def test_the_polkit_rule_allows_nothing_else(host):
    attach(host)
    for user, order in [("tailrace", "stop vllm"), ("tailrace", "restart nginx"), ("vllm", "restart vllm")]:
        status, output = host.attempt(f"runuser -u {user} -- systemctl --no-ask-password {order}")
        assert status != 0
        assert "authentication required" in output or "Access denied" in output


def test_a_change_of_instance_loses_no_request_and_keeps_the_model_loaded(host):
    attach(host)
    host.run(*commands("4. Put nginx in front"))
    vllm = host.show("vllm", "MainPID")
    with requests_that_must_succeed(host, 80), stream_that_must_finish(host, 80, seconds=6):
        host.run(*commands("What needs a restart"))
    assert host.show("tailrace-attached@0", "ActiveState") == "inactive"
    assert host.show("tailrace-attached@1", "ActiveState") == "active"
    assert host.show("vllm", "MainPID") == vllm


def test_vllm_outlives_the_drain_at_shutdown(host):
    attach(host)
    with stream_that_must_finish(host, 8100, seconds=2):
        # Like shutdown.target, and unlike `systemctl stop`, this stops both in one transaction.
        host.run("systemd-run --property='Conflicts=vllm.service tailrace-attached@0.service' true")
    eventually(lambda: host.show("vllm", "ActiveState") == "inactive", "vLLM's stop")
