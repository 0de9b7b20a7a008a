"""A relay or the keeper dies."""

import errno
import os
import resource
import signal
import socket
import subprocess
from http.client import IncompleteRead

import psutil
import pytest

from tests.support import wire
from tests.support.blocking import complete, launched, launches, samples, send
from tests.support.process import STUB, is_alive, managed
from tests.support.waiting import eventually

LONG = {"prompt": "Hi", "max_tokens": 9999, "stream": True, "pace": 0.02}


def refuses(address):
    family, where = wire.socket_address(address)
    with socket.socket(family) as client:
        return client.connect_ex(where) == errno.ECONNREFUSED


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_relay_is_replaced_while_connections_wait_and_the_worker_lives_on(socket_dir, number):
    with managed(socket_dir, env={"WATCHDOG_USEC": "4000000"}) as tailrace:
        tailrace.wait_ready()
        lost = tailrace.settled_relay()
        with send(tailrace.address, "POST", "/v1/completions", LONG) as stream:
            assert b"t0" in stream.readline()
            lost.send_signal(number)
            eventually(lambda: not is_alive(lost) or lost.status() == psutil.STATUS_STOPPED)
            assert complete(tailrace) == " t0 t1"
            with pytest.raises(IncompleteRead):
                stream.read()
        restarted = tailrace.wait_log(event="relay_restarted")
        assert restarted["pid"] == lost.pid
        assert ("frozen for 2 s" in restarted["message"]) == (number == signal.SIGSTOP)
        assert (launches(tailrace), is_alive(launched(tailrace)), is_alive(lost)) == (1, True, False)
        assert samples(tailrace, "tailrace_relay_restarts_total") == {("",): 1}
        launched(tailrace).kill()
        tailrace.wait_ready(count=2)


def test_a_worker_that_dies_with_no_relay_up_is_still_explained_and_replaced(socket_dir):
    script = f'trap "echo ValueError: bad luck; exit 3" USR1; {STUB} --uds "$0" & wait'
    with managed(socket_dir, script) as tailrace:
        tailrace.wait_ready()
        tailrace.settled_relay().kill()
        launched(tailrace).send_signal(signal.SIGUSR1)
        evidence = tailrace.wait_log(event="worker_state", state="stopping")["evidence"]
        assert evidence == "The worker exited with status 3. Its last error: ValueError: bad luck"
        tailrace.wait_ready(count=2)


def test_a_relay_that_keeps_failing_ends_the_service_with_70_and_no_worker_is_left(socket_dir):
    with managed(socket_dir) as tailrace:
        tailrace.wait_ready()
        for failures in range(1, 5):
            tailrace.settled_relay().kill()
            tailrace.wait_log(count=failures, event="relay_restarted")
        tailrace.settled_relay().kill()
        assert tailrace.wait() == os.EX_SOFTWARE
        assert "5 failures in a row" in tailrace.wait_log(event="not_json")["text"]
        assert (launches(tailrace), tailrace.descendants()) == (1, [])
    assert not list(socket_dir.glob("tailrace-*/*"))


def test_sigterm_to_a_relay_replaces_it_and_cuts_nothing(socket_dir):
    with managed(socket_dir) as tailrace:
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", LONG) as stream:
            old = tailrace.relay
            old.terminate()
            assert tailrace.wait_log(event="reloaded")["pid"] != old.pid
            assert all(stream.readline() for _ in range(20))
            assert is_alive(old)


def test_a_signal_to_every_process_counts_once(socket_dir):
    with managed(socket_dir, DRAIN_TIMEOUT=60) as tailrace:
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", LONG | {"max_tokens": 50}) as stream:
            for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
                tailrace.relay.send_signal(number)
            tailrace.send_signal(signal.SIGTERM)
            assert stream.read().endswith(b"[DONE]\n\n")
        assert tailrace.wait() == 0
        assert not tailrace.log.find(event="reload_failed")


def test_a_shortage_in_the_keeper_puts_the_replacement_off_and_does_not_end_the_service(socket_dir):
    with managed(socket_dir) as tailrace:
        tailrace.wait_ready()
        keeper, relay = psutil.Process(tailrace.pid), tailrace.settled_relay()
        limits = keeper.rlimit(resource.RLIMIT_NOFILE)
        keeper.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        relay.kill()
        with pytest.raises(subprocess.TimeoutExpired):
            tailrace.wait(2)
        keeper.rlimit(resource.RLIMIT_NOFILE, limits)
        assert (complete(tailrace), launches(tailrace)) == (" t0 t1", 1)


def test_a_reload_that_finds_the_relay_frozen_says_that_requests_were_cut(socket_dir):
    with managed(socket_dir) as tailrace:
        tailrace.wait_ready()
        tailrace.settled_relay().suspend()
        assert "its open requests were cut" in tailrace.reload().stdout
        assert (complete(tailrace), launches(tailrace)) == (" t0 t1", 1)


def test_a_relay_killed_during_the_drain_is_replaced_so_that_the_worker_is_stopped(socket_dir):
    with managed(socket_dir, DRAIN_TIMEOUT=60) as tailrace:
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", LONG):
            tailrace.send_signal(signal.SIGTERM)
            tailrace.wait_log(event="draining")
            tailrace.settled_relay().kill()
            assert tailrace.wait(30) == 0
        assert launches(tailrace) == 1


def test_a_relay_whose_keeper_has_gone_ends_its_streams_stops_the_worker_and_exits(socket_dir):
    with managed(socket_dir) as tailrace:
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", LONG) as stream:
            assert tailrace.reload().returncode == 0
            tailrace.send_signal(signal.SIGKILL)
            with pytest.raises(IncompleteRead) as cut:
                stream.read()
        assert b'"shutdown"' in cut.value.partial
        eventually(lambda: not tailrace.descendants())
        tailrace.wait_log(event="keeper_lost")
        # A process shows as a zombie before its last thread has closed its sockets.
        eventually(lambda: refuses(tailrace.admin_address))
    assert not list(socket_dir.glob("tailrace-*/*"))


def test_a_pause_of_the_whole_service_is_no_freeze(socket_dir):
    with managed(socket_dir, env={"WATCHDOG_USEC": "4000000"}) as tailrace:
        tailrace.wait_ready()
        processes = [psutil.Process(tailrace.pid), tailrace.relay]
        for process in processes:
            process.suspend()
        with pytest.raises(psutil.TimeoutExpired):
            processes[1].wait(2.5)
        for process in processes:
            process.resume()
        assert complete(tailrace) == " t0 t1"
        assert tailrace.relay == processes[1]
