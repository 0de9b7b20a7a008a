"""Workers that are hung or unhealthy, and what then shows."""

import json
import time

import pytest

from proxy.worker.hang import LIVELOCK_TIMEOUTS
from tests.support import wire
from tests.support.refusals import error_message, refusal_message
from tests.support.streams import MODEL, only_event
from tests.worker.stalls import (
    CANARY,
    COMPLETION,
    NOT_FOUND,
    OK,
    ROLE,
    STALL_S,
    STREAM,
    UNAVAILABLE,
    asked,
    assert_finishes,
    assert_kept,
    hang,
    repeating,
    sending,
    series,
    silent,
    states,
    unavailable,
    wait_asked,
)

HUNG = {"event": "worker_state", "state": "stopping", "reason": "hung"}


@pytest.fixture
async def tailrace(start, worker):
    worker.probes["/metrics"] = series()
    return await start(WORKER_STALL_TIMEOUT=STALL_S)


@pytest.mark.parametrize("canary", [silent, unavailable("probe_failed")], ids=["silent", "503"])
async def test_a_hang_ends_open_requests_as_timed_out(tailrace, worker, canary):
    worker.probes[CANARY] = canary
    began_at = time.monotonic()
    _, call, stream = await tailrace.begin_stream(STREAM)
    headless, _ = await tailrace.begin()
    await stream.read_to_end()

    assert time.monotonic() - began_at >= STALL_S
    assert (stream.ending, only_event(stream.body)[1]["error"]["code"]) == ("closed", "worker_hung")
    error_message(await headless.read_response(), 504, "worker_hung")
    verdicts = {await tailrace.verdict(count) for count in (1, 2)}
    assert verdicts == {(200, "timed_out", "worker_hung"), (504, "timed_out", "worker_hung")}
    await call.wait_closed()
    assert asked(worker, CANARY)[-1].target == f"{CANARY}?timeout_s={STALL_S / 2}"


async def test_a_hang_shows_in_the_log_the_probes_the_status_and_the_metrics(tailrace):
    evidence = (await hang(tailrace))["evidence"]
    assert all(part in evidence for part in ("No output", "series stand still", "probe_timeout"))
    await tailrace.wait_log(event="worker_state", state="blocked")
    assert states(tailrace)[-3:] == ["suspect", "stopping", "blocked"]

    ready, live = await tailrace.admin("/readyz"), await tailrace.admin("/workerz")
    assert (ready.status, ready.json()["reason"]) == (503, "hung")
    assert (live.status, live.json()["status"]) == (503, "hung")
    assert "TAILRACE_WORKER_RESTART_COMMAND" in live.json()["cause"]
    assert (await tailrace.admin("/livez")).status == 200
    assert (await tailrace.fetch(wire.get("/health"))).json() == ready.json()
    status = (await tailrace.admin("/status")).json()
    assert (status["ready"], status["worker"]["state"], status["worker"]["hung"]) == (False, "blocked", True)
    assert evidence in [change["evidence"] for change in status["worker"]["history"]]
    assert status["recent_failures"][0]["reason"] == "worker_hung"
    assert await tailrace.metric("tailrace_worker_state", state="blocked") == 1
    assert await tailrace.metric("tailrace_worker_state") == 1
    await refusal_message(tailrace, await tailrace.fetch(STREAM), 503, "not_ready")


async def test_clients_that_give_up_and_retry_do_not_hide_a_hang(tailrace, worker):
    worker.probes[CANARY] = silent
    worker.script = wire.STREAM_HEAD + wire.chunk(ROLE)

    async def give_up():
        client = await tailrace.send(STREAM)
        await client.read_head()
        client.close()

    async with repeating(give_up, STALL_S / 4):
        await tailrace.wait_log(**HUNG)
    assert len(tailrace.log.find(event="request", reason="client_closed")) >= 2


async def test_comments_and_answers_that_need_no_engine_do_not_hide_a_hang(tailrace, worker):
    worker.probes[CANARY] = silent
    _, call, _ = await tailrace.begin_stream(STREAM)
    worker.script = OK
    async with sending(call, b": ping\n\n"), repeating(lambda: tailrace.fetch(wire.post("/v1/other")), 0.05):
        await tailrace.wait_log(**HUNG)


async def test_a_livelock_is_caught_by_a_completion_and_only_a_completion_clears_it(tailrace, worker):
    worker.probes[COMPLETION] = silent
    began_at = time.monotonic()
    await tailrace.begin_stream(STREAM)
    await wait_asked(worker, COMPLETION, 1)
    assert time.monotonic() - began_at >= LIVELOCK_TIMEOUTS * STALL_S
    assert "one token" in (await tailrace.wait_log(**HUNG))["evidence"]

    await wait_asked(worker, COMPLETION, 2)
    assert (await tailrace.admin("/workerz")).status == 503
    worker.probes[COMPLETION] = OK
    await tailrace.wait_log(2, event="worker_state", state="ready", previous="starting")


async def test_without_health_generate_or_series_a_one_token_completion_decides(start, worker):
    worker.probes |= {CANARY: NOT_FOUND, COMPLETION: OK}
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S, WORKER_API_KEY="probe-key")
    _, call, _ = await tailrace.begin_stream(STREAM)
    await wait_asked(worker, COMPLETION, 2)
    await assert_kept(tailrace)

    worker.probes[COMPLETION] = silent
    assert "no series" in (await tailrace.wait_log(**HUNG))["evidence"]
    canary = asked(worker, COMPLETION)[0]
    assert json.loads(canary.body).items() >= {"model": MODEL, "max_tokens": 1}.items()
    assert (canary.header("Authorization"), call.header("Authorization")) == ("Bearer probe-key", None)
    assert not tailrace.log.find(event="canary_refused")


async def test_a_worker_that_keeps_failing_its_health_probe_is_out_until_it_passes(tailrace, worker):
    worker.probes["/health"] = UNAVAILABLE
    line = await tailrace.wait_log(event="worker_state", state="stopping", reason="unhealthy")
    assert "answers 503" in line["evidence"]
    assert (await tailrace.admin("/readyz")).status == 503
    assert (await tailrace.admin("/workerz")).status == 200
    worker.probes["/health"] = OK
    await tailrace.wait_log(2, event="worker_state", state="ready", previous="starting")
    assert await tailrace.metric("tailrace_worker_restarts_total", reason="unhealthy") == 1


async def test_an_idle_worker_that_answers_nothing_at_all_is_hung(tailrace, worker):
    worker.probes = dict.fromkeys(worker.probes, silent)
    assert "health route" in (await tailrace.wait_log(**HUNG))["evidence"]
    assert (await tailrace.admin("/workerz")).status == 503


async def test_a_briefly_unhealthy_worker_still_serves(start, worker):
    tailrace = await start()
    worker.probes["/health"] = UNAVAILABLE
    _, call, _ = await tailrace.begin_stream(STREAM)
    call.reset()
    await tailrace.wait_log(event="worker_state", state="suspect", reason="health")
    _, call, response = await tailrace.begin_stream(STREAM)
    worker.probes["/health"] = OK
    await assert_finishes(call, response)
    await tailrace.wait_log(event="worker_state", state="ready", previous="suspect")
    await assert_kept(tailrace)


async def test_a_worker_without_a_health_route_is_judged_by_its_model_list(start, worker):
    listing = worker.probes["/v1/models"]
    worker.probes |= {"/health": NOT_FOUND, "/v1/models": UNAVAILABLE}
    tailrace = await start(ready=False)
    await wait_asked(worker, "/v1/models", 2)
    assert (await tailrace.admin("/readyz")).json()["status"] == "starting"
    worker.probes["/v1/models"] = listing
    await tailrace.wait_log(event="worker_state", state="ready")
