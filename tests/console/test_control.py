"""`tailrace drain`, `resume` and `restart`."""

import re
import signal

from tests.console.commands import Command, is_plain, on_one_line
from tests.support.blocking import admin, launches, reload, state, status
from tests.support.process import SERVE, TailraceProcess, managed
from tests.worker.test_gpus import Driver


def test_a_drain_counts_down_into_a_pipe_through_a_reload(served, streams, ask):
    streams.open("a")
    streams.open("b")
    with Command(served.admin_address, "drain") as drain:
        drain.expect("2 requests still open")
        reload(served)
        ask("cancel", "a")
        drain.expect("1 request still open")
        assert "DRAINING (operator): 1 request still open" in ask("status").out
        ask("cancel", "b")
        assert drain.finish() == 0
    assert "Drained. Requests that ended meanwhile: 2 cancelled." in drain.output
    assert is_plain(drain.output)
    assert "DRAINED" in ask("status").out
    assert "still drained" in ask("restart").out
    assert ask("resume") == (0, "The drain is over.\ntailrace takes requests.\n", "")
    assert status(served)["ready"]


def test_a_drain_that_is_interrupted_or_overruled_says_so(served, streams):
    streams.open("a")
    address = served.admin_address
    with Command(address, "drain", size=(80, 24)) as interrupted, Command(address, "drain") as overruled:
        interrupted.expect("1 request still open")
        overruled.expect("1 request still open")
        interrupted.process.send_signal(signal.SIGINT)
        assert (interrupted.finish(), "The drain goes on" in interrupted.output) == (130, True)
        assert status(served)["draining"] == ["operator"]
        admin(served, "/resume", "POST")
        assert (overruled.finish(), "Someone resumed" in overruled.output) == (1, True)


def test_a_restart_shows_the_drain_and_then_each_state_of_the_worker(served, streams, ask):
    streams.open("a")
    before = status(served)["worker"]["pid"]
    with Command(served.admin_address, "restart") as restart:
        restart.expect("1 request still open")
        ask("cancel", "a")
        assert restart.finish() == 0
    assert re.findall(r"s  Worker (\w+)", restart.output) == ["stopping", "backoff", "starting", "ready"]
    after = status(served)
    assert (after["ready"], after["worker"]["pid"] == before) == (True, False)


def test_a_restart_that_fails_exits_1_with_the_cause(run, socket_dir):
    script = (
        f'[ -e {socket_dir}/full ] && echo "torch.OutOfMemoryError: CUDA out of memory." && exit 1; {SERVE}'
    )
    with managed(socket_dir, script, START_ATTEMPTS=3) as tailrace:
        tailrace.wait_ready()
        reload(tailrace, "WORKER_COMMAND=false {socket}")
        ran = run(tailrace.admin_address, "restart")
        assert (ran.status, "the last good one serves" in ran.err) == (1, True)
        (socket_dir / "full").touch()
        ran = run(tailrace.admin_address, "restart")
    assert (ran.status, "The GPU is out of memory" in ran.err) == (1, True), ran
    assert on_one_line(ran.out).count("The GPU is out of memory") == 1


def test_a_failed_restart_command_exits_1_even_if_the_worker_never_comes(run, socket_dir):
    with TailraceProcess(WORKER_URL=f"unix:{socket_dir}/w", WORKER_RESTART_COMMAND="false") as tailrace:
        state(tailrace, "starting")
        ran = run(tailrace.admin_address, "restart")
        assert (ran.status, "WORKER_RESTART_COMMAND" in ran.err) == (1, True)
        assert "The last restart failed" in run(tailrace.admin_address, "status").out


def test_a_blocked_worker_is_started_only_when_the_operator_agrees(run, socket_dir):
    driver = Driver(socket_dir)
    with driver.tailrace(GPUS="0,1") as tailrace:
        tailrace.wait_ready()
        address = tailrace.admin_address
        driver.set(0, lost=True)
        state(tailrace, "blocked")
        assert "GPU 0    LOST" in run(address, "status").out
        assert run(address, "drain").status == 0
        for command in ("resume", "resume", "restart"):
            ran = run(address, command)
            assert (ran.status, "`tailrace resume --force`" in ran.err) == (1, True)
        for keys, exit_status in [(b"\n", 1), (None, 130), (b"y\n", 0)]:
            assert (status(tailrace)["worker"]["state"], launches(tailrace)) == ("blocked", 1)
            with Command(address, "resume", size=(80, 24)) as resume:
                resume.expect("[y/N]")
                resume.type(keys) if keys else resume.process.send_signal(signal.SIGINT)
                assert resume.finish() == exit_status
        assert status(tailrace)["ready"]
        driver.set(1, lost=True)
        state(tailrace, "blocked", count=2)
        assert (run(address, "resume", "--force").status, status(tailrace)["ready"]) == (0, True)
