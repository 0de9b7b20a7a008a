"""The relay is reloaded and killed in front of a real vLLM, which is also stopped for lack of requests."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from tests.real.load import PATIENCE_S, Call, under_load, under_steady_load, wait_until
from tests.real.vllm import MODEL, START_TIMEOUT_S
from tests.support.blocking import admin, launches, reload, status
from tests.support.installation import install_copy
from tests.support.process import ROOT, is_alive

RELOADS = 20
ON_THE_SECOND_INSTALLATION = range(8, 12)


def ask(vllm, request_id, timeout=PATIENCE_S):
    """Returns the request's log line."""
    headers = {"X-Request-Id": request_id}
    answer = vllm.relayed.completions.create(
        model=MODEL, prompt="One, two,", max_tokens=2, extra_headers=headers, timeout=timeout
    )
    assert answer.choices[0].finish_reason in ("stop", "length")
    return vllm.tailrace.wait_log(event="request", request_id=request_id)


def test_twenty_reloads_under_load_fail_no_request_and_load_no_model(vllm, tmp_path):
    tailrace, second = vllm.tailrace, install_copy(tmp_path / "second", "99.0")
    worker, relays = status(tailrace)["worker"]["pid"], set()
    first_line = tailrace.lines.index(ask(vllm, "before-the-reloads")) + 1

    with ThreadPoolExecutor(1) as pool, under_steady_load(vllm) as calls:
        long_call = Call(pool, vllm.relayed, "chat", tokens=100)
        long_call.wait_for_output()
        for number in range(RELOADS):
            change = f"MAX_QUEUE={100 + number}" if number < RELOADS - 1 else "MAX_QUEUE="
            if number in ON_THE_SECOND_INSTALLATION:
                reload(tailrace, change, python=second.python, cwd=second.folder)
                package, release = second.package, second.version
            else:
                reload(tailrace, change)
                package, release = ROOT / "proxy", version("tailrace")
            assert number or long_call.is_open
            now = status(tailrace)
            assert (now["version"], now["pid"]) == (release, tailrace.relay.pid)
            assert str(package / "relay_process.py") in tailrace.relay.cmdline()
            relays.add(now["pid"])
            ended = len(calls)
            wait_until(lambda ended=ended: len(calls) > ended, "the load to go on", PATIENCE_S)
    calls.append(long_call)
    tailrace.wait_log(PATIENCE_S, RELOADS, event="old_relay_finished")
    last_line = tailrace.lines.index(ask(vllm, "after-the-reloads"))

    print(f"{len(calls)} requests, {sum(call.stream for call in calls)} of them streamed")
    assert [(call.request_id, call.error) for call in calls if call.result() != "finished"] == []
    logged = [line for line in tailrace.lines[first_line:last_line] if line["event"] == "request"]
    assert sorted(line["request_id"] for line in logged) == sorted(call.request_id for call in calls)
    assert {line["outcome"] for line in logged} == {"completed"}
    assert len(relays) == RELOADS
    assert (launches(tailrace), status(tailrace)["worker"]["pid"]) == (1, worker)
    assert not tailrace.log.find(event="relay_restarted")


def test_a_killed_relay_cuts_its_requests_and_the_same_vllm_serves_on(vllm):
    tailrace = vllm.tailrace
    worker, tree = status(tailrace)["worker"]["pid"], tailrace.worker_processes()
    with under_load(vllm) as calls:
        relay = tailrace.relay
        relay.kill()
    assert [call.result() for call in calls] == ["raised"] * len(calls)

    assert ask(vllm, "after-the-kill")["outcome"] == "completed"
    tailrace.wait_log(event="relay_restarted", pid=relay.pid)
    vllm.wait_running(0)
    assert (launches(tailrace), status(tailrace)["worker"]["pid"]) == (1, worker)
    assert all(map(is_alive, tree))


def test_an_idle_vllm_is_stopped_and_the_next_request_starts_it(vllm_to_stop):
    tailrace = vllm_to_stop.tailrace
    tree, before = tailrace.worker_processes(), status(tailrace)["worker"]
    reload(tailrace, "IDLE_STOP=1")
    try:
        tailrace.wait_log(60, event="worker_state", state="idle")
        assert not any(map(is_alive, tree))
        assert admin(tailrace, "/readyz")[0] == 200
        # Long enough that the woken worker stays for the next test.
        reload(tailrace, "IDLE_STOP=1h")
        assert status(tailrace)["worker"]["state"] == "idle"

        line = ask(vllm_to_stop, "wakes-the-worker", START_TIMEOUT_S)
    finally:
        reload(tailrace, "IDLE_STOP=")

    print(f"The request waited {line['queue_s']} s.")
    after = status(tailrace)["worker"]
    assert (line["outcome"], after["state"]) == ("completed", "ready")
    assert after["pid"] != before["pid"]
    assert after["restarts"] == before["restarts"]
