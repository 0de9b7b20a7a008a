"""A worker that something else runs: /workerz, the restart command and the way back."""

import shlex
import subprocess
from itertools import takewhile

import pytest

from tests.support import blocking, wire
from tests.support.client import fetch
from tests.support.process import ROOT, TailraceProcess
from tests.support.stub_worker import COMMAND
from tests.support.waiting import until
from tests.worker.stalls import (
    CANARY,
    OK,
    STALL_S,
    STREAM,
    UNAVAILABLE,
    assert_finishes,
    hang,
    wait_asked,
    wait_status,
)

BACK = {"count": 2, "event": "worker_state", "state": "ready", "previous": "starting"}


def shell(folder, script):
    return shlex.join(["sh", "-c", f"cd {shlex.quote(str(folder))}; {script}"])


async def drop(call):
    call.close()


@pytest.fixture
async def hung(start):
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S)
    await hang(tailrace)
    await tailrace.wait_log(event="worker_state", state="blocked")
    return tailrace


async def test_a_green_health_route_does_not_clear_a_hang_but_the_canary_does(hung, worker):
    for canary in (worker.probes[CANARY], UNAVAILABLE):
        worker.probes[CANARY] = canary
        await wait_asked(worker, CANARY, 2)
        assert (await hung.admin("/workerz")).status == 503
    worker.probes[CANARY] = OK
    await hung.wait_log(**BACK)
    assert (await hung.admin("/workerz")).status == 200
    assert (await hung.relay(wire.post(), OK))[1].status == 200
    assert await hung.metric("tailrace_worker_restarts_total", reason="hung") == 1


@pytest.mark.parametrize("successor", [None, UNAVAILABLE, drop], ids=["refuses", "503", "closes"])
async def test_workerz_lets_the_next_worker_load_in_peace(hung, worker, successor):
    if successor:
        worker.probes = dict.fromkeys(worker.probes, successor)
    else:
        worker.stop_listening()
    await hung.wait_log(2, event="worker_state", state="starting")
    assert (await hung.admin("/workerz")).status == 200
    assert (await hung.admin("/readyz")).status == 503


async def test_resume_overrules_the_verdict(hung):
    assert (await fetch(hung.admin_address, wire.post("/resume"))).status == 200
    await hung.wait_log(**BACK)
    assert (await hung.admin("/workerz")).status == 200


async def test_the_restart_command_runs_once_and_workerz_does_not_wait_for_its_end(start, worker, tmp_path):
    command = shell(tmp_path, "echo ran >> runs; until [ -e loaded ]; do sleep 0.02; done")
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S, WORKER_RESTART_COMMAND=command)
    await hang(tailrace)
    await until((tmp_path / "runs").exists, "the command to run")
    assert (await tailrace.admin("/workerz")).status == 503
    worker.stop_listening()
    await wait_status(tailrace, "/workerz", 200)

    worker.probes[CANARY] = OK
    await worker.listen()
    (tmp_path / "loaded").touch()
    await tailrace.wait_log(**BACK)
    assert (tmp_path / "runs").read_text() == "ran\n"


async def test_a_failed_restart_command_is_run_again_and_not_cut_short(start, worker, tmp_path):
    script = "[ -e once ] || { touch once; exit 3; }; echo stopping; "
    script += "until [ -e gone ]; do sleep 0.02; done; echo started"
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S, WORKER_RESTART_COMMAND=shell(tmp_path, script))
    await hang(tailrace)
    assert "status 3" in (await tailrace.wait_log(event="worker_state", state="blocked"))["evidence"]
    await tailrace.wait_log(event="worker_restart_command_output", line="stopping")
    worker.stop_listening()
    await wait_status(tailrace, "/workerz", 200)
    (tmp_path / "gone").touch()
    await tailrace.wait_log(event="worker_restart_command_output", line="started")


@pytest.mark.parametrize("cause", ["operator", "hung", "unhealthy"])
@pytest.mark.parametrize(
    ("command", "why"),
    [("false", "exited with status 1"), ("/no/such", "cannot be run"), ("sleep 60", "did not end within")],
    ids=["status", "missing", "timeout"],
)
async def test_a_failed_restart_command_is_neither_counted_nor_told_as_a_restart(
    start, worker, cause, command, why
):
    limits = {"START_TIMEOUT": "500ms"} if "sleep" in command else {}
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S, WORKER_RESTART_COMMAND=command, **limits)
    if cause == "operator":
        await tailrace.post("/restart")
    elif cause == "hung":
        await hang(tailrace)
    else:
        worker.probes["/health"] = UNAVAILABLE
    assert (await tailrace.wait_log(event="restart_command_failed"))["level"] == "error"
    worker.probes["/health"] = worker.probes[CANARY] = OK
    await tailrace.wait_log(**BACK)
    shown = (await tailrace.status())["worker"]
    assert not any(shown["restarts"].values())
    since = list(takewhile(lambda change: change["state"] != "stopping", shown["history"]))
    assert [change["state"] for change in since[:3]] == ["ready", "starting", "backoff"]
    for change in since:
        assert f"The restart failed: TAILRACE_WORKER_RESTART_COMMAND {why}" in change["evidence"]


async def test_a_restart_that_works_clears_the_failure_of_the_last(start, tmp_path):
    tailrace = await start(WORKER_RESTART_COMMAND=shell(tmp_path, "[ -e once ] || { touch once; exit 3; }"))
    assert [(await tailrace.post("/restart?wait")).status for _ in range(2)] == [409, 200]
    shown = (await tailrace.status())["worker"]
    assert shown["restarts"]["operator"] == 1
    assert "failed" not in str(shown["history"][:4])


async def test_a_restart_command_that_fails_only_when_it_is_run_again_shows_too(start, tmp_path):
    command = shell(tmp_path, "[ -e once ] && exit 3; touch once")
    tailrace = await start(
        WORKER_STALL_TIMEOUT=STALL_S, WORKER_RESTART_COMMAND=command, STOP_TIMEOUT="10ms", START_TIMEOUT="1s"
    )
    await hang(tailrace)
    await tailrace.wait_log(2, event="restart_command_failed")
    shown = (await tailrace.status())["worker"]
    assert shown["state"] == "blocked"
    assert "exited with status 3" in shown["evidence"]
    assert shown["history"][0]["evidence"] == shown["evidence"]


def test_a_failed_restart_is_remembered_across_a_reload(socket_dir):
    socket = socket_dir / "w.sock"
    with subprocess.Popen([*COMMAND, "--uds", socket], cwd=ROOT) as stub:
        try:
            with TailraceProcess(WORKER_URL=f"unix:{socket}", WORKER_RESTART_COMMAND="false") as tailrace:
                tailrace.wait_ready()
                assert blocking.admin(tailrace, "/restart?wait", "POST")[0] == 409
                blocking.reload(tailrace)
                shown = blocking.status(tailrace)["worker"]
                assert "exited with status 1" in shown["evidence"]
                assert shown["restart_problem"] in shown["evidence"]
        finally:
            stub.kill()


async def test_an_unhealthy_worker_gets_the_restart_command_too(start, worker):
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S, WORKER_RESTART_COMMAND="echo replaced")
    worker.probes["/health"] = UNAVAILABLE
    await tailrace.wait_log(event="worker_restart_command_output", line="replaced")
    worker.probes["/health"] = OK
    await tailrace.wait_log(**BACK)


@pytest.mark.parametrize("worker", ["unix", "tcp"], indirect=True)
async def test_a_worker_that_closes_its_port_finishes_its_streams_and_is_awaited(start, worker):
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S, WORKER_RESTART_COMMAND="echo replaced")
    _, call, response = await tailrace.begin_stream(STREAM)
    worker.stop_listening()
    await tailrace.wait_log(2, event="worker_state", state="starting")
    assert (await tailrace.admin("/readyz")).status == 503
    assert (await tailrace.admin("/workerz")).status == 200
    await assert_finishes(call, response)
    await worker.listen()
    await tailrace.wait_log(**BACK)
    assert not tailrace.log.find(event="worker_restart_command_output")


async def test_a_worker_that_froze_before_we_attached_is_hung_after_the_start_timeout(start, worker):
    worker.probes = {"/health": b""}
    worker.other_probes = b""
    tailrace = await start(ready=False, START_TIMEOUT="100ms")
    await tailrace.wait_log(event="worker_state", state="blocked", reason="hung")
    assert (await tailrace.admin("/workerz")).status == 503


async def test_a_hang_also_ends_what_was_left_to_finish_when_the_worker_closed_its_port(start, worker):
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S)
    left, _ = await tailrace.begin()
    worker.stop_listening()
    await tailrace.wait_log(2, event="worker_state", state="starting")
    await worker.listen()
    await tailrace.wait_log(**BACK)
    await hang(tailrace)
    assert (await left.read_response()).json()["error"]["code"] == "worker_hung"
