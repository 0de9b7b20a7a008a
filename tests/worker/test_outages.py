"""A worker that has served is tried for ever."""

import json
import re
import shlex

import pytest

from tests.support import alterations
from tests.support.blocking import admin, complete, launched, reload, samples, send, state, status
from tests.support.process import SERVE, managed

NO_NETWORK = "OSError: [Errno -3] Temporary failure in name resolution"
BAD_FLAG = "vllm: error: unrecognized arguments: --x"


def impatient(folder, script, **settings):
    return managed(folder, script, alter_relay=alterations.short_pauses, **settings)


def failing_while(path, error=NO_NETWORK):
    return f"test -e {path} && echo '{error}' && exit 1; {SERVE}"


def crash_into(outage, tailrace):
    tailrace.wait_ready()
    outage.touch()
    launched(tailrace).kill()


def pause_s(tailrace, count):
    return float(re.search(r"next start is in (\S+) s", state(tailrace, "backoff", count)["evidence"])[1])


@pytest.fixture
def outage(socket_dir):
    return socket_dir / "outage"


@pytest.mark.parametrize("error", [NO_NETWORK, BAD_FLAG], ids=["passing", "lasting"])
def test_it_comes_back_after_more_failed_starts_than_a_first_worker_gets(socket_dir, outage, error):
    with impatient(socket_dir, failing_while(outage, error), START_ATTEMPTS=2) as tailrace:
        crash_into(outage, tailrace)
        assert tailrace.wait_log(event="start_failed", attempt=4)["worker_error"] == error
        assert "4 starts in a row have failed" in state(tailrace, "backoff", 5)["evidence"]
        assert samples(tailrace, "tailrace_worker_")["failed_starts",] >= 4
        with send(tailrace.address, "POST", "/v1/completions", {"prompt": "Hi"}) as answer:
            assert (answer.status, "starts failed" in json.load(answer)["error"]["message"]) == (503, True)
        outage.unlink()
        tailrace.wait_ready(count=2)
        assert (complete(tailrace), status(tailrace)["worker"]["failed_starts"]) == (" t0 t1", 0)
    assert not tailrace.log.find(event="cannot_start")


def test_neither_a_reload_nor_a_relays_crash_forgets_that_it_has_served(socket_dir, outage):
    with impatient(socket_dir, failing_while(outage), START_ATTEMPTS=1) as tailrace:
        crash_into(outage, tailrace)
        tailrace.wait_log(event="start_failed")
        for replace_relay in (lambda: reload(tailrace), lambda: tailrace.settled_relay().kill()):
            before = status(tailrace)["worker"]["failed_starts"]
            replace_relay()
            after = status(tailrace)["worker"]["failed_starts"]
            assert after >= before
            tailrace.wait_log(event="start_failed", attempt=after + 2)
        outage.unlink()
        tailrace.wait_ready(count=2)


def test_a_changed_command_and_the_last_good_one_take_turns_with_pauses(socket_dir, outage):
    with impatient(socket_dir, failing_while(socket_dir / "gone"), START_ATTEMPTS=1) as tailrace:
        tailrace.wait_ready()
        reload(tailrace, "WORKER_COMMAND=" + shlex.join(["sh", "-c", failing_while(outage), "{socket}"]))
        (socket_dir / "gone").touch()
        crash_into(outage, tailrace)
        assert [pause_s(tailrace, count) for count in range(3, 7)] == [0.2] * 4
        outage.unlink()
        tailrace.wait_ready(count=2)
        worker = status(tailrace)["worker"]
        assert (str(outage) in worker["command"], worker["fallback"]) == (True, None)


def test_each_wait_for_a_restart_ends_with_the_cause_while_the_tries_go_on(socket_dir, outage):
    with impatient(socket_dir, failing_while(outage), START_ATTEMPTS=2) as tailrace:
        tailrace.wait_ready()
        outage.touch()
        for least in (2, 3):
            code, body = admin(tailrace, "/restart?wait", "POST")
            assert (code, "could not be downloaded" in body) == (409, True)
            assert status(tailrace)["worker"]["failed_starts"] >= least
        outage.unlink()
        tailrace.wait_ready(count=2)


def test_a_healthy_spell_ends_the_back_off_of_an_earlier_outage(socket_dir, outage):
    outage.touch()
    settings = {"WORKER_STALL_TIMEOUT": "500ms", "IDLE_STOP": "600ms", "START_ATTEMPTS": 999}
    with impatient(socket_dir, failing_while(outage), **settings) as tailrace:
        assert pause_s(tailrace, 2) > 0
        outage.unlink()
        state(tailrace, "idle")
        pauses = len(tailrace.log.find(state="backoff"))
        outage.touch()
        admin(tailrace, "/restart", "POST")
        assert pause_s(tailrace, pauses + 1) == 0
