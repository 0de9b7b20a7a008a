"""IDLE_STOP gives the GPU back, and a request brings the worker back."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.blocking import admin, complete, launched, launches, reload, samples, send, state, status
from tests.support.process import SERVE, TailraceProcess, managed
from tests.support.waiting import eventually


def gated(folder, otherwise=""):
    """Starts at once the first time, and after that only when the file `go` is there."""
    return (
        f"mkdir {folder}/once || {{ {otherwise} until test -e {folder}/go; do sleep 0.02; done; }}; {SERVE}"
    )


def probe(tailrace):
    statuses = [admin(tailrace, path)[0] for path in ("/readyz", "/livez", "/workerz", "/metrics", "/status")]
    for path in ("/health", "/metrics"):
        with send(tailrace.address, "GET", path) as answer:
            statuses.append(answer.status)
    return statuses


def queued(tailrace):
    return samples(tailrace, "tailrace_requests_queued")["",]


def test_probes_neither_keep_the_worker_awake_nor_wake_it_and_requests_wait_for_it(socket_dir):
    settings = {"IDLE_STOP": "300ms", "MAX_INFLIGHT": 1, "MAX_QUEUE": 2, "QUEUE_TIMEOUT": "1s"}
    with managed(socket_dir, gated(socket_dir), **settings) as tailrace, ThreadPoolExecutor() as pool:
        tailrace.wait_ready()
        eventually(lambda: probe(tailrace)[0] == 200 and tailrace.log.find(state="idle"))
        assert not tailrace.worker_processes()
        assert set(probe(tailrace)) == {200}
        with send(tailrace.address, "GET", "/not-relayed") as answer:
            assert answer.status == 404
        metrics = samples(tailrace, "tailrace_worker_")
        assert (metrics["state", "idle"], launches(tailrace)) == (1, 1)

        answers = [pool.submit(complete, tailrace) for _ in range(3)]
        eventually(lambda: queued(tailrace) == 3)
        assert set(probe(tailrace)) == {200}
        time.sleep(1.1)  # a load that takes longer than QUEUE_TIMEOUT
        (socket_dir / "go").touch()
        assert [answer.result() for answer in answers] == [" t0 t1"] * 3
        state(tailrace, "idle", 2)
        restarts = samples(tailrace, "tailrace_worker_restarts_total")
        assert (launches(tailrace), set(restarts.values())) == (2, {0})
    assert tailrace.returncode == 0
    troubles = [line for line in tailrace.lines if line["level"] != "info"]
    assert [(line["event"], line.get("status")) for line in troubles] == [("request", 404)]


def test_an_open_stream_keeps_the_worker_awake_even_in_an_old_relay(socket_dir):
    asked = {"prompt": "Hi", "max_tokens": 9999, "stream": True, "pace": 0.02}
    with managed(socket_dir) as tailrace:
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", asked) as stream:
            assert tailrace.reload("IDLE_STOP=600ms").returncode == 0
            until = time.monotonic() + 1.5
            while time.monotonic() < until:
                assert stream.readline()
            assert not tailrace.log.find(state="stopping")
        state(tailrace, "idle")
        tailrace.settled_relay().kill()
        assert json.loads(admin(tailrace, "/readyz")[1]) == {"status": "ready", "worker": "idle"}
        assert tailrace.reload("IDLE_STOP=0").returncode == 0
        tailrace.wait_ready(count=2)


def test_an_old_relay_that_is_late_with_its_reports_keeps_the_worker_awake_too(socket_dir):
    asked = {"prompt": "Hi", "max_tokens": 9999, "stream": True, "pace": 0.02}
    with managed(socket_dir) as tailrace:
        tailrace.wait_ready()
        with send(tailrace.address, "POST", "/v1/completions", asked):
            old = tailrace.relay
            reload(tailrace, "IDLE_STOP=300ms")
            old.suspend()
            try:
                time.sleep(1)  # longer than IDLE_STOP
                assert status(tailrace)["worker"]["state"] == "ready"
            finally:
                old.resume()
        state(tailrace, "idle")


def test_a_request_waits_through_a_failed_start_during_which_tailrace_is_not_ready(socket_dir):
    script = gated(socket_dir, f"mkdir {socket_dir}/twice && exit 1;")
    with (
        managed(socket_dir, script, IDLE_STOP="100ms", START_ATTEMPTS=1) as tailrace,
        ThreadPoolExecutor() as pool,
    ):
        state(tailrace, "idle")
        answer = pool.submit(complete, tailrace)
        launched(tailrace, 3)
        assert admin(tailrace, "/readyz")[0] == 503
        (socket_dir / "go").touch()
        assert answer.result() == " t0 t1"


def test_the_wait_for_a_waking_worker_ends_at_the_start_timeout(socket_dir):
    with managed(socket_dir, gated(socket_dir), IDLE_STOP="100ms") as tailrace:
        state(tailrace, "idle")
        reload(tailrace, "START_TIMEOUT=2")  # the first start may take longer
        with send(tailrace.address, "POST", "/v1/completions", {"prompt": "Hi"}) as answer:
            assert (answer.status, json.load(answer)["error"]["code"]) == (503, "not_ready")
        assert tailrace.wait_log(event="request")["queue_s"] >= 2


def test_an_operators_restart_wakes_the_worker(socket_dir):
    with managed(socket_dir, IDLE_STOP="100ms") as tailrace:
        state(tailrace, "idle")
        assert admin(tailrace, "/restart?wait", "POST")[0] == 200
        launched(tailrace, 2)


def test_an_attached_worker_is_never_idle_and_the_log_says_so(socket_dir):
    with TailraceProcess(WORKER_URL=f"unix:{socket_dir}/w", IDLE_STOP=1) as tailrace:
        assert "IDLE_STOP is ignored" in tailrace.wait_log(20, event="setting_warning")["message"]
