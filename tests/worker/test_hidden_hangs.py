"""Hangs that other traffic would hide, and busy workers that only look hung."""

import itertools
import json

import pytest

from tests.support import wire
from tests.support.refusals import error_message, refusal_message
from tests.support.streams import CHAT, event, request_body
from tests.worker.stalls import (
    CANARY,
    COMPLETION,
    NOT_FOUND,
    OK,
    STALL_S,
    STREAM,
    TOKEN,
    UNAVAILABLE,
    asked,
    assert_finishes,
    assert_kept,
    hang,
    moving_series,
    rank_timeout,
    repeating,
    sending,
    series,
    silent,
    states,
    unavailable,
    wait_asked,
    wait_status,
)

HUNG = {"event": "worker_state", "state": "stopping", "reason": "hung"}
PLAIN = wire.post(CHAT, request_body(stream=False))
EMBED = wire.post("/v1/embeddings")
ERROR_500 = wire.response(status="500 Internal Server Error")
BARE_503 = wire.response(b"", (), "503 Service Unavailable")


def events(*payloads, status="200 OK"):
    return wire.response_head([wire.SSE, wire.CHUNKED], status) + wire.chunked(payloads)


@pytest.fixture
async def tailrace(start, worker):
    worker.probes["/metrics"] = series()
    return await start(WORKER_STALL_TIMEOUT=STALL_S)


@pytest.mark.parametrize(
    ("decoy", "answer"),
    [
        (wire.request_head("OPTIONS", "/v1/embeddings"), OK),
        (wire.get("/v1/embeddings"), OK),
        (wire.post("/v1/embeddings/"), wire.response(status="307 Temporary Redirect")),
        (EMBED, wire.response(b"")),
        (wire.get("/v1/responses/r?stream=true"), events(event({"stored": 1}))),
        (wire.post("/v1/other"), events(event({"any": 1}), status="400 Bad Request")),
        (wire.post("/v1/other"), events(b"event: error\ndata: {}\n\n")),
    ],
    ids=["OPTIONS", "GET", "307", "empty", "replay", "4xx stream", "error event"],
)
async def test_an_answer_that_the_engine_did_not_make_hides_no_hang(tailrace, worker, decoy, answer):
    worker.probes[CANARY] = silent
    await tailrace.begin_stream(STREAM)
    worker.script = answer
    async with repeating(lambda: tailrace.fetch(decoy), 0.05):
        await tailrace.wait_log(**HUNG)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/chat/completions/batch"])
async def test_a_plain_answer_from_the_engine_is_output(tailrace, worker, path):
    worker.probes[CANARY] = silent
    await tailrace.begin_stream(STREAM)
    worker.script = OK
    async with repeating(lambda: tailrace.fetch(wire.post(path)), 0.02):
        await wait_asked(worker, "/health", 10)
        await assert_kept(tailrace)


@pytest.mark.parametrize(
    ("stuck", "canary"),
    [(STREAM, rank_timeout(1)), (PLAIN, rank_timeout(1)), (STREAM, unavailable("probe_timeout"))],
    ids=["stream", "plain", "no rank named"],
)
async def test_one_hung_rank_is_noticed_while_another_serves(tailrace, worker, stuck, canary):
    worker.probes |= {CANARY: canary, "/metrics": moving_series()}
    client, _ = await tailrace.begin(stuck)
    _, live, _ = await tailrace.begin_stream(STREAM)
    async with sending(live, TOKEN):
        evidence = (await tailrace.wait_log(**HUNG))["evidence"]
    assert ("on rank 1" in evidence) == (b"engine_ranks" in canary)
    error_message(await client.read_response(), 504, "worker_hung")


async def test_clients_that_give_up_do_not_hide_a_hung_rank(tailrace, worker):
    worker.probes |= {CANARY: rank_timeout(1), "/metrics": moving_series()}
    _, live, _ = await tailrace.begin_stream(STREAM)

    async def give_up():
        client, _ = await tailrace.begin(STREAM)
        client.close()

    async with sending(live, TOKEN), repeating(give_up, STALL_S / 2):
        await tailrace.wait_log(**HUNG)


@pytest.mark.parametrize("answers", [[OK], [rank_timeout(0), OK]], ids=["passes", "one slow step"])
async def test_one_stuck_stream_on_a_worker_that_passes_is_no_hang(tailrace, worker, answers):
    turns = itertools.cycle(answers)

    async def canary(call):
        call.send(next(turns))

    worker.probes[CANARY] = canary
    _, stuck, response = await tailrace.begin_stream(STREAM)
    _, live, _ = await tailrace.begin_stream(STREAM)
    async with sending(live, TOKEN):
        await wait_asked(worker, CANARY, 5)
        await assert_kept(tailrace)
    await assert_finishes(stuck, response)


async def test_sglangs_bare_503_is_a_failed_canary(tailrace, worker):
    worker.probes[CANARY] = BARE_503
    await tailrace.begin_stream(STREAM)
    assert "answers 503" in (await tailrace.wait_log(**HUNG))["evidence"]


@pytest.mark.parametrize(
    "probes",
    [{"/health": ERROR_500}, {"/health": BARE_503, CANARY: unavailable("engine_dead")}],
    ids=["500", "503 and a dead engine"],
)
async def test_an_attached_worker_whose_health_fails_ends_its_requests_and_fails_workerz(
    tailrace, worker, probes
):
    client, _ = await tailrace.begin(PLAIN)
    _, live, stream = await tailrace.begin_stream(STREAM)
    async with sending(live, TOKEN):
        worker.probes |= probes
        await tailrace.wait_log(event="worker_state", state="blocked")
    error_message(await client.read_response(), 502, "upstream_closed")
    assert (await stream.read_to_end()).ending == "closed"
    await wait_asked(worker, "/health", 4)
    assert (await tailrace.admin("/workerz")).status == 503
    message = await refusal_message(tailrace, await tailrace.fetch(STREAM), 503, "not_ready")
    assert "failed its health check" in message
    assert "/health" not in message

    worker.stop_listening()
    await wait_status(tailrace, "/workerz", 200)


async def test_a_stream_with_no_head_ends_at_the_idle_timeout_and_a_plain_request_does_not(start):
    tailrace = await start(IDLE_TIMEOUT="100ms")
    _, plain = await tailrace.begin(PLAIN)
    client, call = await tailrace.begin(STREAM)
    error_message(await client.read_response(), 504, "worker_silent")
    assert await tailrace.verdict() == (504, "timed_out", "worker_silent")
    await call.wait_closed()
    assert not plain.closed


@pytest.mark.parametrize(
    "name",
    [
        "llamacpp:n_decode_total",
        "llamacpp:tokens_predicted_total",
        'tgi_batch_inference_success{method="decode"}',
        'sglang:realtime_tokens_total{mode="decode"}',
    ],
)
async def test_other_workers_series_show_progress(start, worker, name):
    counts = itertools.count()

    async def scrape(call):
        call.send(wire.response(f"{name} {next(counts)}\n".encode(), ()))

    worker.probes |= {CANARY: NOT_FOUND, "/metrics": scrape}
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S)
    worker.probes[COMPLETION] = silent
    await tailrace.begin_stream(STREAM)
    await wait_asked(worker, "/health", 10)
    await assert_kept(tailrace)


@pytest.mark.parametrize(
    "metrics", [NOT_FOUND, wire.response(b"sglang:prompt_tokens_total 1\n", ())], ids=["none", "late"]
)
async def test_without_counters_plain_requests_get_the_idle_timeout(start, worker, metrics):
    worker.probes |= {CANARY: NOT_FOUND, "/metrics": metrics}
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S, IDLE_TIMEOUT=2)
    worker.probes[COMPLETION] = silent
    await tailrace.begin(PLAIN)
    evidence = (await tailrace.wait_log(**HUNG))["evidence"]
    assert float(evidence.split()[3]) >= 2, evidence


async def test_a_paused_vllm_without_a_sleep_gauge_is_not_hung(start, worker):
    paused = wire.response(json.dumps({"is_paused": True}).encode())
    worker.probes |= {CANARY: NOT_FOUND, "/is_paused": paused, "/metrics": series()}
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S)
    worker.probes[COMPLETION] = silent
    await tailrace.begin_stream(STREAM)
    await wait_asked(worker, "/is_paused", 2)
    await assert_kept(tailrace)
    worker.probes["/is_paused"] = wire.response(json.dumps({"is_paused": False}).encode())
    await tailrace.wait_log(**HUNG)


async def test_two_unanswered_probes_and_one_503_restart_nothing(start, worker, monkeypatch):
    monkeypatch.setattr("proxy.worker.health._MAX_TIMEOUT_S", 0.2)
    monkeypatch.setattr("proxy.worker.health._ERROR_PATIENCE_S", 0.2)
    monkeypatch.setattr("proxy.worker.health._PERIOD_S", 0.1)
    tailrace = await start()
    answers = iter([b"", b"", UNAVAILABLE])

    async def health(call):
        call.send(next(answers, OK))

    worker.probes["/health"] = health
    await tailrace.wait_log(event="worker_state", state="ready", previous="suspect")
    await assert_kept(tailrace)
    assert len(asked(worker, "/health")) >= 4


async def test_a_worker_that_takes_turns_at_silence_and_errors_is_replaced_with_true_evidence(
    tailrace, worker
):
    answers = itertools.cycle([b"", UNAVAILABLE])

    async def health(call):
        call.send(next(answers))

    worker.probes["/health"] = health
    line = await tailrace.wait_log(event="worker_state", state="stopping")
    assert "in one way or another" in line["evidence"]


@pytest.mark.parametrize(
    "probes",
    [{"/health": ERROR_500}, {"/health": BARE_503, CANARY: unavailable("engine_dead")}],
    ids=["500", "503 and a dead engine"],
)
async def test_a_worker_that_is_broken_when_we_attach_fails_workerz(start, worker, probes):
    worker.probes |= probes
    tailrace = await start(ready=False, WORKER_STALL_TIMEOUT=STALL_S)
    await wait_status(tailrace, "/workerz", 503)


async def test_a_hung_worker_whose_health_then_turns_500_stays_blocked(tailrace, worker):
    await hang(tailrace)
    worker.probes |= {"/health": ERROR_500, CANARY: ERROR_500}
    await wait_asked(worker, CANARY, 4)
    assert states(tailrace)[-1] == "blocked"


async def test_a_draining_worker_may_finish_its_streams(tailrace, worker):
    _, call, response = await tailrace.begin_stream(STREAM)
    async with sending(call, TOKEN):
        worker.probes |= {"/health": BARE_503, CANARY: BARE_503}
        await tailrace.wait_log(2, event="worker_state", state="starting")
    assert (await tailrace.admin("/workerz")).status == 200
    await assert_finishes(call, response)


async def test_a_plain_request_that_gives_up_does_not_get_a_busy_worker_killed(start, worker):
    worker.probes[CANARY] = NOT_FOUND
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S)
    worker.probes[COMPLETION] = silent
    client, _ = await tailrace.begin(PLAIN)
    await wait_asked(worker, COMPLETION, 1)
    client.close()
    await wait_asked(worker, "/health", 10)
    await assert_kept(tailrace)
