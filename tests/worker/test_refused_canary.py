"""Where the canary proves nothing, silence and still counters decide, after IDLE_TIMEOUT."""

import asyncio
import itertools

import pytest

from proxy.worker.hang import Waits
from tests.support import wire
from tests.support.streams import CHAT, request_body
from tests.worker.stalls import (
    CANARY,
    COMPLETION,
    NOT_FOUND,
    OK,
    ROLE,
    STALL_S,
    STREAM,
    TOKEN,
    UNAVAILABLE,
    assert_kept,
    moving_series,
    repeating,
    series,
    states,
    wait_asked,
)

IDLE_S = 3 * STALL_S
HUNG = {"event": "worker_state", "state": "stopping", "reason": "hung"}
BACK = {"count": 2, "event": "worker_state", "state": "ready", "previous": "starting"}
PLAIN = wire.post(CHAT, request_body(stream=False))
NO_KEY = wire.response(status="401 Unauthorized")


@pytest.fixture
def refusing(start, worker):
    worker.probes |= {CANARY: NOT_FOUND, COMPLETION: NO_KEY, "/metrics": series()}
    return lambda **settings: start(**{"WORKER_STALL_TIMEOUT": STALL_S, "IDLE_TIMEOUT": IDLE_S} | settings)


def filling_cache():
    shares = itertools.count()

    async def script(call):
        text = f"vllm:generation_tokens_total 7\nvllm:kv_cache_usage_perc 0.{next(shares):04}\n"
        call.send(wire.response(text.encode(), ()))

    return script


def giving_up(tailrace, request, after_s, pause_s):
    async def give_up():
        client = await tailrace.send(request)
        await asyncio.sleep(after_s)  # the client's patience
        client.close()

    return repeating(give_up, pause_s)


async def outlast_the_verdict(tailrace, worker):
    """Health probes are at least a quarter of the stall timeout apart."""
    await wait_asked(worker, "/health", round(8 * IDLE_S / STALL_S))
    await assert_kept(tailrace)


@pytest.mark.parametrize(
    ("request_", "probes"),
    [
        (STREAM, {}),
        (PLAIN, {}),
        (STREAM, {"/metrics": NO_KEY}),
        (PLAIN, {"/metrics": NO_KEY}),
        (STREAM, {COMPLETION: NOT_FOUND}),
        (STREAM, {COMPLETION: wire.response(status="429 Too Many Requests")}),
    ],
    ids=["stream", "plain", "no counters", "plain and no counters", "no completions", "always full"],
)
async def test_one_request_that_waits_for_the_idle_timeout_shows_the_hang(refusing, worker, request_, probes):
    worker.probes |= probes
    tailrace = await refusing()
    await tailrace.begin(request_)
    evidence = (await tailrace.wait_log(**HUNG))["evidence"]
    assert float(evidence.split()[3]) >= round(IDLE_S, 1), evidence
    assert "proves nothing" in evidence


@pytest.mark.parametrize("pause_s", [0.01, 2 * STALL_S], ids=["retrying", "seldom"])
async def test_the_waits_of_clients_that_give_up_add_up(refusing, pause_s):
    tailrace = await refusing()
    async with giving_up(tailrace, STREAM, STALL_S, pause_s):
        await tailrace.wait_log(**HUNG)


async def test_short_waits_count_while_they_overlap(refusing):
    tailrace = await refusing(WORKER_STALL_TIMEOUT=IDLE_S)
    clients = [(await tailrace.begin(PLAIN))[0]]

    async def take_over():
        clients.append(await tailrace.send(PLAIN))
        await asyncio.sleep(IDLE_S / 30)  # the overlap
        clients.pop(0).close()

    async with repeating(take_over, 0):
        await tailrace.wait_log(**HUNG)


async def test_without_counters_an_open_plain_request_hides_no_silent_stream(refusing, worker):
    worker.probes["/metrics"] = NOT_FOUND
    tailrace = await refusing()
    await tailrace.begin(PLAIN)
    async with giving_up(tailrace, STREAM, STALL_S, 0):
        await tailrace.wait_log(**HUNG)


async def test_waits_that_the_worker_ends_with_an_error_do_not_add_up(refusing, worker):
    tailrace = await refusing(IDLE_TIMEOUT=2 * IDLE_S)
    for _ in range(8):
        client, call = await tailrace.begin(PLAIN)
        await wait_asked(worker, COMPLETION, 1)
        call.send(wire.response(b'{"error": {}}', status="400 Bad Request"))
        assert (await client.read_response()).status == 400
    await assert_kept(tailrace)


async def test_counters_that_moved_before_a_stream_fell_silent_do_not_save_the_worker(refusing, worker):
    tailrace = await refusing(WORKER_STALL_TIMEOUT=2 * STALL_S, IDLE_TIMEOUT=2 * IDLE_S)
    _, call, response = await tailrace.begin_stream(STREAM)
    await wait_asked(worker, COMPLETION, 1)
    call.send(wire.chunk(ROLE + TOKEN))
    worker.probes["/metrics"] = series(99)
    await response.read_to_end()
    await tailrace.wait_log(**HUNG)


@pytest.mark.parametrize(
    ("waits", "total_s"),
    [
        ([(20, 21), (22, 23)], 0),
        ([(20, 23), (22, 25), (24, 27)], 7),
        ([(20, 30), (40, 41), (50, 60)], 20),
        ([(20, 30), (25, 35)], 15),
        ([(50, 60), (20, 70)], 50),
        ([(50, 60), (20, 30)], 10),
        ([(0, 8), (0, 16)], 6),
    ],
    ids=["short", "short and unbroken", "apart", "overlapping", "enclosing", "reported late", "before life"],
)
def test_no_moment_of_waiting_counts_twice(waits, total_s):
    counted = Waits(life_at=10)
    for wait in waits:
        counted = counted.plus(*wait, shortest_s=5)
    assert counted.total_s == total_s


async def test_requests_that_are_taken_back_at_once_convict_nobody(refusing, worker):
    tailrace = await refusing(WORKER_STALL_TIMEOUT=IDLE_S)
    async with giving_up(tailrace, STREAM, 0.01, 0):
        await wait_asked(worker, COMPLETION, 4)
    await assert_kept(tailrace)


async def test_one_request_that_was_given_up_does_not_convict_a_worker_that_is_idle_since(refusing, worker):
    tailrace = await refusing(IDLE_TIMEOUT=2 * IDLE_S)
    client, _ = await tailrace.begin(STREAM)
    await wait_asked(worker, COMPLETION, 1)
    client.close()
    await wait_asked(worker, "/health", 30)
    await assert_kept(tailrace)


@pytest.mark.parametrize(
    "probes",
    [
        {"/metrics": moving_series()},
        {"/metrics": filling_cache()},
        {"/metrics": series(awake=0)},
        {"/is_paused": wire.response(b'{"is_paused": true}')},
        {CANARY: OK},
    ],
    ids=["generating", "prefilling", "asleep", "paused", "only the completion is refused"],
)
async def test_a_long_plain_request_and_the_streams_behind_it_convict_nobody(refusing, worker, probes):
    worker.probes |= probes
    tailrace = await refusing()
    await tailrace.begin(PLAIN)
    await tailrace.begin(STREAM)
    await outlast_the_verdict(tailrace, worker)


async def test_another_callers_answers_clear_the_worker(refusing, worker):
    tailrace = await refusing()
    await tailrace.begin(PLAIN)
    worker.script = OK
    async with repeating(lambda: tailrace.fetch(wire.post("/v1/embeddings")), STALL_S / 2):
        await outlast_the_verdict(tailrace, worker)


@pytest.mark.parametrize(
    "change",
    [{"/metrics": series(0)}, {COMPLETION: OK}, {"/health": UNAVAILABLE}],
    ids=["its counters", "a key", "it loads"],
)
async def test_an_attached_worker_stays_out_until_something_changes(refusing, worker, change, monkeypatch):
    monkeypatch.setattr("proxy.worker.health._TRIAL_S", 600)
    tailrace = await refusing()
    await tailrace.begin(PLAIN)
    await tailrace.wait_log(event="worker_state", state="blocked")
    await wait_asked(worker, COMPLETION, 2)
    assert (await tailrace.admin("/workerz")).status == 503
    worker.probes |= change
    await tailrace.wait_log(2, event="worker_state", state="starting")


async def test_an_attached_worker_that_shows_no_change_is_given_another_try(refusing, monkeypatch):
    monkeypatch.setattr("proxy.worker.health._TRIAL_S", STALL_S)
    tailrace = await refusing()
    await tailrace.begin(PLAIN)
    await tailrace.wait_log(**BACK)
    assert states(tailrace)[-5:] == ["stopping", "blocked", "backoff", "starting", "ready"]


async def test_a_restart_command_that_succeeds_is_believed(refusing):
    tailrace = await refusing(WORKER_RESTART_COMMAND="true")
    await tailrace.begin(PLAIN)
    await tailrace.wait_log(**BACK)
    assert await tailrace.metric("tailrace_worker_restarts_total", reason="hung") == 1
