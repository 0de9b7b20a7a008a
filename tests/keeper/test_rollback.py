"""A relay takes over from a later release, whose state and reports have values that it does not know."""

import json
import signal

import pytest

from tests.keeper.alterations import a_new_reason, a_new_state, later_release
from tests.support.blocking import admin, complete, launched, reload, samples, send, state, status
from tests.support.process import STUB, is_alive, managed
from tests.support.waiting import eventually

LONG = {"prompt": "Hi", "max_tokens": 9999, "stream": True, "pace": 0.02}
# Two workers at once would share the GPU.
ALONE = f'exec flock --nonblock --no-fork --conflict-exit-code 9 "$TMPDIR/gpu" {STUB} --uds "$0"'


def make_unknown(folder, *names):
    (folder / "unknown").mkdir(exist_ok=True)
    for path in (folder / "unknown").iterdir():
        path.unlink()
    for name in names:
        (folder / "unknown" / name).touch()


def all_parts(folder):
    return (folder / "parts").read_text().split()


def test_a_state_of_the_worker_that_is_unknown_stops_no_reload_and_reloads_no_model(socket_dir):
    with managed(socket_dir, alter_relay=a_new_state) as tailrace:
        tailrace.wait_ready()
        reload(tailrace)
        assert "hibernating" in tailrace.wait_log(event="state_part_lost")["message"]
        assert complete(tailrace) == " t0 t1"
        assert status(tailrace)["worker"]["pid"] == launched(tailrace).pid


@pytest.mark.timeout(300)
def test_with_any_one_part_lost_the_same_worker_serves_on_and_is_still_watched_and_stopped(socket_dir):
    make_unknown(socket_dir)
    with managed(socket_dir, ALONE, alter_relay=later_release) as tailrace:
        tailrace.wait_ready()
        worker = launched(tailrace)
        for name in all_parts(socket_dir):
            with send(tailrace.address, "POST", "/v1/completions", LONG) as stream:
                make_unknown(socket_dir, name)
                reload(tailrace)
                tailrace.wait_log(event="state_part_lost", part=name)
                assert (complete(tailrace), status(tailrace)["worker"]["pid"]) == (" t0 t1", worker.pid), name
                assert all(stream.readline() for _ in range(5))
        worker.kill()
        assert state(tailrace, "stopping")["reason"] == "exit"
        eventually(lambda: status(tailrace)["worker"]["restarts"]["exit"] and status(tailrace)["ready"])
    assert not tailrace.log.find(event="internal_error")


def test_with_every_part_lost_the_worker_is_replaced_and_never_has_another_beside_it(socket_dir):
    make_unknown(socket_dir)
    with managed(socket_dir, ALONE, alter_relay=later_release) as tailrace:
        tailrace.wait_ready()
        # A relay that knows nothing would find the first run by its name.
        admin(tailrace, "/restart?wait", "POST")
        running = launched(tailrace, 2)
        make_unknown(socket_dir, *all_parts(socket_dir))
        reload(tailrace)
        eventually(lambda: status(tailrace)["ready"])
        assert (complete(tailrace), is_alive(running)) == (" t0 t1", False)
    assert "status 9" not in json.dumps(tailrace.lines)
    assert not tailrace.log.find(event="internal_error")


@pytest.mark.timeout(300)
def test_a_worker_that_was_being_stopped_is_stopped_whichever_part_is_lost(socket_dir):
    make_unknown(socket_dir)
    lingers = f'(trap "" TERM; until test -e "$TMPDIR/go-$$"; do sleep 0.02; done) & {ALONE}'
    with managed(socket_dir, lingers, alter_relay=later_release, STOP_TIMEOUT=60) as tailrace:
        tailrace.wait_ready()
        for name in sorted({*all_parts(socket_dir)} - {"learned", "admission", "gpus"}):
            pid = status(tailrace)["worker"]["pid"]
            admin(tailrace, "/restart", "POST")
            eventually(lambda: status(tailrace)["worker"]["state"] == "stopping")
            make_unknown(socket_dir, name)
            reload(tailrace)
            (socket_dir / f"go-{pid}").touch()
            eventually(lambda: status(tailrace)["ready"])
            assert (complete(tailrace), status(tailrace)["worker"]["pid"] != pid) == (" t0 t1", True), name
        (socket_dir / f"go-{status(tailrace)['worker']['pid']}").touch()
    assert "status 9" not in json.dumps(tailrace.lines)
    assert not tailrace.log.find(event="internal_error")


def test_an_old_relay_ends_its_requests_for_a_failure_that_it_does_not_know(socket_dir):
    with managed(socket_dir, alter_relay=a_new_reason, WORKER_STALL_TIMEOUT="1s") as tailrace:
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", LONG):
            reload(tailrace)
            launched(tailrace).suspend()
            tailrace.wait_log(event="state_part_lost", part="failure")
            assert tailrace.wait_log(event="request")["reason"] == "upstream_closed"


def test_old_and_new_relay_each_do_without_a_part_and_still_work_as_one(socket_dir):
    make_unknown(socket_dir)
    with managed(socket_dir, alter_relay=later_release) as tailrace:
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", LONG) as stream:
            reload(tailrace, "DRAIN_TIMEOUT=100ms")
            make_unknown(socket_dir, "recent", "mirror", "gpus")
            tailrace.wait_log(event="state_part_lost", part="report.recent")
            admin(tailrace, "/drain?wait", "POST")
            tailrace.wait_log(event="state_part_lost", part="gpus")
            assert any(b'"shutdown"' in line for line in stream)
        assert sum(samples(tailrace, "tailrace_requests_total").values()) == 1
    assert len(tailrace.log.find(event="state_part_lost")) == 2


def test_an_old_relay_that_cannot_read_the_drain_does_not_hold_up_a_stop(socket_dir):
    make_unknown(socket_dir)
    endless = LONG | {"max_tokens": 10**6}
    with managed(socket_dir, alter_relay=later_release, DRAIN_TIMEOUT="100ms") as tailrace:
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", endless):
            reload(tailrace)
            make_unknown(socket_dir, "mirror", "drain")
            tailrace.send_signal(signal.SIGTERM)
            assert tailrace.wait() == 0
        assert tailrace.wait_log(event="request")["reason"] == "shutdown"
        tailrace.wait_log(event="state_part_lost", part="drain")
