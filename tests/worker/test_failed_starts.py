"""What an operator is told when a real process fails to start or crashes, and what others are not."""

import json
import re
import signal
from pathlib import Path

import pytest

from tests.support.blocking import admin, complete, launched, launches, reload, send, state, status
from tests.support.process import ROOT, STUB, TailraceProcess, managed

STARTS = Path(__file__).with_name("starts")


@pytest.mark.parametrize(
    ("script", "error", "cause"),
    [
        (f"exec {STUB} --no-such-flag", "unrecognized arguments: --no-such-flag", "unknown flag"),
        ("exec no-such-server", "no-such-server", "command was not found"),
        (f"cat {STARTS}/nvcc.txt; yes noise | head -n 3000; exit 1", "Ninja build failed", "nvcc"),
        ("yes | head -n 30000; echo 'ImportError: no torch'; exit 1", "no torch", "installation"),
    ],
    ids=["flag", "command", "nvcc", "after a flood"],
)
def test_a_start_that_cannot_succeed_is_explained_and_not_repeated(socket_dir, script, error, cause):
    with managed(socket_dir, script) as tailrace:
        assert tailrace.wait() == 1
        verdict = tailrace.wait_log(event="cannot_start")
        assert launches(tailrace) == verdict["attempts"] == 1
        assert error in verdict["worker_error"]
        assert cause in verdict["cause"]
        assert error in tailrace.wait_log(event="not_json")["text"]


def test_a_start_before_the_fabric_manager_is_up_is_repeated(socket_dir):
    error = "RuntimeError: Error 802: system not yet initialized"
    script = f'mkdir {socket_dir}/tried && echo "{error}" && exit 1; exec {STUB} --uds "$0"'
    with managed(socket_dir, script) as tailrace:
        tailrace.wait_ready()
        failed = tailrace.wait_log(event="start_failed")
        assert failed["worker_error"] == error
        assert "nvidia-fabricmanager" in failed["fix"]


def test_the_cause_and_fix_of_a_failed_start_stay_in_view_until_a_start_succeeds(socket_dir):
    error = "torch.OutOfMemoryError: CUDA out of memory. A private word."
    script = f"""cd {socket_dir}; mkdir tried && echo "{error}" && exit 1
        until [ -e loaded ]; do sleep 0.02; done; cd {ROOT}; exec {STUB} --uds "$0" """
    with managed(socket_dir, script) as tailrace:
        launched(tailrace, 2)
        failed = tailrace.wait_log(event="start_failed", level="error", cause="The GPU is out of memory.")
        reload(tailrace)
        worker = status(tailrace)["worker"]
        shown = [worker, *worker["history"][:2]]
        assert [change["state"] for change in shown] == ["starting", "starting", "backoff"]
        for change in shown:
            assert f"{failed['cause']} {failed['fix']}" in change["evidence"]
            assert error in change["evidence"]
        public = admin(tailrace, "/readyz")[1]
        assert (failed["cause"] in public, "private" in public) == (True, False)
        (socket_dir / "loaded").touch()
        assert "memory" not in tailrace.wait_ready()["evidence"]
        launched(tailrace, 2).kill()
        assert state(tailrace, "starting", 3)["evidence"] == "Starting the worker."


def test_the_fix_for_a_vllm_without_uds_works_and_is_the_manuals(socket_dir):
    vllm = socket_dir / "vllm"
    vllm.write_text(
        '#!/bin/sh\nif [ "$3" = --uds ]; then echo "vllm: error: unrecognized arguments: $3 $4"; exit 2; fi\n'
        f'exec {STUB} "$3" "$4" "$5" "$6"\n'
    )
    vllm.chmod(0o755)
    env = {"TMPDIR": str(socket_dir), "PATH": str(socket_dir)}
    with TailraceProcess(env=env, MODEL="stub") as tailrace:
        assert tailrace.wait() == 1
        command = re.search(r"COMMAND='(.*)'", tailrace.wait_log(event="cannot_start", attempts=1)["fix"])[1]
    with TailraceProcess(env=env, MODEL="stub", WORKER_COMMAND=command) as tailrace:
        tailrace.wait_ready()
        assert complete(tailrace) == " t0 t1"
    assert command in (ROOT / "docs/deploy.md").read_text()


def test_a_crash_is_quoted_in_the_log_and_the_status_but_to_nobody_else(socket_dir):
    error = "ValueError: cannot encode my private prompt"
    # The orphan keeps the pipe open, and keeps the state at `stopping`, since it ignores SIGTERM.
    script = f"""mkdir {socket_dir}/tried || exec {STUB} --uds "$0"
        trap "" TERM; trap 'echo "{error}"; exit 0' USR1; {STUB} --uds "$0" & wait"""
    with managed(socket_dir, script, STOP_TIMEOUT=60) as tailrace:
        tailrace.wait_ready()
        [orphan] = launched(tailrace).children()
        try:
            launched(tailrace).send_signal(signal.SIGUSR1)
            evidence = state(tailrace, "stopping")["evidence"]
            assert evidence == f"The worker exited with status 0. Its last error: {error}"
            worker = json.loads(admin(tailrace, "/status")[1])["worker"]
            assert worker["evidence"] == worker["history"][0]["evidence"] == evidence
            public = [admin(tailrace, path)[1] for path in ("/readyz", "/workerz", "/livez", "/metrics")]
            for request in [("GET", "/health"), ("POST", "/v1/completions", {"prompt": "Hi"})]:
                with send(tailrace.address, *request) as answer:
                    public.append(answer.read().decode())
            assert "status 0" in public[0]
            assert "private prompt" not in str(public)
        finally:
            orphan.kill()
        assert error in state(tailrace, "backoff")["evidence"]


def test_an_error_from_before_the_worker_served_is_not_blamed_for_its_crash(socket_dir):
    script = f'echo "ImportError: no plugin"; exec {STUB} --uds "$0" --start-delay 0.2'
    with managed(socket_dir, script) as tailrace:
        tailrace.wait_ready()
        launched(tailrace).kill()
        assert state(tailrace, "stopping")["evidence"] == "The worker was ended by signal 9."
