import os
import resource
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from proxy.cli import main
from tests.support import alterations
from tests.support.process import ROOT, TailraceProcess, altered, settings_environ


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TAILRACE_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("flag", "said"), [("--version", version("tailrace")), ("--help", "TAILRACE_MODEL=")]
)
def test_help_and_version_need_no_settings(flag, said, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([flag])
    assert said in capsys.readouterr().out


def test_config_shows_values_and_defaults_but_no_secret(monkeypatch, capsys):
    monkeypatch.setenv("TAILRACE_WORKER_COMMAND", "vllm serve m --uds {socket} --api-key s3cret")
    assert main(["config"]) == 0
    printed = capsys.readouterr().out
    assert "TAILRACE_WORKER_COMMAND=vllm serve m --uds {socket} --api-key ***\n" in printed
    assert "TAILRACE_MAX_BODY=64MiB  # default\n    # The largest request body." in printed


@pytest.mark.parametrize("command", [[], ["serve"], ["config"]])
def test_bad_settings_exit_2_and_are_all_named(command, monkeypatch, capsys):
    monkeypatch.setenv("TAILRACE_MAX_BODY", "big")
    monkeypatch.setenv("TAILRACE_LISTEN", "here")
    assert main(command) == 2
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == [
        "TAILRACE_LISTEN",
        "TAILRACE_MAX_BODY",
    ]


def test_a_start_with_no_worker_says_how_to_name_one(capsys):
    assert main([]) == 2
    assert "TAILRACE_WORKER_URL=" in capsys.readouterr().err


def test_an_address_in_use_exits_2_and_names_the_setting(socket_dir):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with TailraceProcess(WORKER_URL=f"unix:{socket_dir}/w", ADMIN_LISTEN=address) as tailrace:
            assert tailrace.wait() == 2
    assert f"TAILRACE_ADMIN_LISTEN: cannot listen on {address}" in tailrace.log.tail()


def test_the_limit_on_open_files_is_raised(socket_dir):
    command = ["sh", "-c", 'ulimit -Sn 256; exec "$0" -m proxy', sys.executable]
    environ = os.environ | settings_environ({"WORKER_URL": f"unix:{socket_dir}/w"})
    with subprocess.Popen(command, cwd=ROOT, env=environ, stdout=subprocess.PIPE) as tailrace:
        try:
            assert b"listening" in tailrace.stdout.readline()
            soft, hard = resource.prlimit(tailrace.pid, resource.RLIMIT_NOFILE)
        finally:
            tailrace.terminate()
    assert soft == hard > 256


def test_a_fault_of_our_own_is_not_mistaken_for_a_worker_that_cannot_start(socket_dir):
    environ = os.environ | settings_environ({"WORKER_URL": f"unix:{socket_dir}/w"})
    environ = altered(environ, alterations.broken_service)
    ran = subprocess.run([sys.executable, "-m", "proxy"], cwd=ROOT, env=environ, capture_output=True)
    assert ran.returncode == os.EX_SOFTWARE
    assert b"internal_error" in ran.stdout


def test_config_says_whose_settings_it_shows_and_keeps_that_off_stdout(capsys):
    assert main(["config"]) == 0
    printed = capsys.readouterr()
    assert all(line.startswith(("TAILRACE_", "    # ")) for line in printed.out.splitlines())
    assert "this shell's settings" in printed.err
    assert "`tailrace status --json`" in printed.err
