"""What looks like a hang and is none. Where it can, the canary is set to fail, so it cannot be what saves."""

import asyncio
import signal

import pytest

from tests.support import wire
from tests.support.client import Client, fetch
from tests.support.process import TailraceProcess
from tests.support.streams import CHAT, DONE, event, request_body
from tests.worker.stalls import (
    CANARY,
    COMPLETION,
    NOT_FOUND,
    OK,
    STALL_S,
    STREAM,
    TOKEN,
    asked,
    assert_finishes,
    assert_kept,
    moving_series,
    repeating,
    sending,
    series,
    silent,
    unavailable,
    wait_asked,
)

FAILING = unavailable("probe_timeout")


@pytest.fixture
async def tailrace(start, worker):
    worker.probes["/metrics"] = series()
    return await start(WORKER_STALL_TIMEOUT=STALL_S, MAX_INFLIGHT=2)


async def outlast_the_verdict(worker):
    """Health probes are at least a quarter of the stall timeout apart, and a verdict takes at most two."""
    await wait_asked(worker, "/health", 10)


async def test_a_long_prefill_with_every_slot_taken_and_its_probes_are_not_counted(tailrace, worker):
    streams = [await tailrace.begin_stream(STREAM) for _ in range(2)]
    worker.probes[COMPLETION] = OK
    await wait_asked(worker, CANARY, 3)
    await assert_kept(tailrace)
    for _, call, response in streams:
        await assert_finishes(call, response)

    await tailrace.wait_log(event="worker_state", state="ready", previous="suspect")
    await tailrace.request_line(2)
    assert await tailrace.metric("tailrace_requests_total") == 2
    assert await tailrace.metric("tailrace_request_duration_seconds_count") == 2
    assert len(tailrace.log.find(event="request")) == 2


async def test_a_long_request_without_a_stream_while_the_series_move(tailrace, worker):
    worker.probes |= {CANARY: FAILING, "/metrics": moving_series()}
    client, call = await tailrace.begin(wire.post(CHAT, request_body(stream=False)))
    await outlast_the_verdict(worker)
    await assert_kept(tailrace)
    call.send(OK)
    assert (await client.read_response()).status == 200


async def test_an_idle_worker_with_a_quiet_websocket_is_not_even_sent_a_canary(tailrace, worker):
    worker.probes[CANARY] = FAILING
    upgrade = [("Connection", "Upgrade"), ("Upgrade", "websocket")]
    switched = wire.response_head(upgrade, "101 Switching Protocols")
    _, call, _ = await tailrace.begin_stream(wire.get("/v1/realtime", upgrade), switched)
    await outlast_the_verdict(worker)
    await assert_kept(tailrace)
    assert (call.closed, len(asked(worker, CANARY))) == (False, 1), "only the one at start-up"


@pytest.mark.parametrize(
    "probes",
    [{"/metrics": series(awake=0), CANARY: FAILING}, {CANARY: unavailable("sleeping"), COMPLETION: silent}],
    ids=["by its series", "by its canary"],
)
async def test_a_sleeping_worker(tailrace, worker, probes):
    worker.probes |= probes
    _, call, response = await tailrace.begin_stream(STREAM)
    await outlast_the_verdict(worker)
    await assert_kept(tailrace)
    await assert_finishes(call, response)


async def test_one_stuck_stream_and_a_silent_health_route_while_output_flows(tailrace, worker):
    _, stuck, response = await tailrace.begin_stream(STREAM)
    _, live, _ = await tailrace.begin_stream(STREAM)
    async with sending(live, TOKEN):
        worker.probes |= {CANARY: FAILING, "/health": silent}
        await wait_asked(worker, "/health", 5)
        await assert_kept(tailrace)
    await assert_finishes(stuck, response)


async def test_every_client_stalled(tailrace, worker):
    _, call, _ = await tailrace.begin_stream(receive_buffer=2**14)
    await call.flood()
    worker.probes[CANARY] = silent
    await outlast_the_verdict(worker)
    await assert_kept(tailrace)
    assert not call.closed


async def test_a_flood_of_bad_requests_neither_restarts_nor_floods_the_worker_with_probes(tailrace, worker):
    error = event({"error": {"message": "Bad grammar.", "type": "InternalServerError", "code": 500}})
    answers = [
        wire.response(status="400 Bad Request"),
        wire.response(status="500 Internal Server Error"),
        wire.STREAM_HEAD + wire.chunked([error, DONE]),
        wire.STREAM_HEAD + b"not a chunk\r\n",
    ]

    async def send_bad_requests():
        for worker.script in answers:
            await tailrace.fetch(STREAM)

    loop = asyncio.get_running_loop()
    began_at = loop.time()
    async with repeating(send_bad_requests, 0.005):
        await outlast_the_verdict(worker)
    await assert_kept(tailrace)
    assert loop.time() - began_at >= 2 * STALL_S, "failures hurried the health probes"


@pytest.mark.parametrize("canary", [wire.response(status="401 Unauthorized"), NOT_FOUND], ids=["401", "404"])
async def test_a_worker_whose_key_we_lack_and_the_log_says_so_at_start_up(start, worker, canary):
    worker.probes, worker.other_probes = (
        {"/health": OK, CANARY: canary},
        wire.response(status="401 Unauthorized"),
    )
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S)
    (warning,) = tailrace.log.find(event="canary_refused")
    assert "401" in warning["message"]
    assert "TAILRACE_WORKER_API_KEY" in warning["message"]
    _, call, response = await tailrace.begin_stream(STREAM)
    await wait_asked(worker, COMPLETION, 2)
    await assert_kept(tailrace)
    await assert_finishes(call, response)


async def test_a_pause_of_tailrace_itself_while_a_canary_is_out(worker):
    stall_s = 0.6
    with TailraceProcess(
        WORKER_URL=worker.url, WORKER_STALL_TIMEOUT=stall_s, DRAIN_TIMEOUT="50ms"
    ) as process:
        await asyncio.to_thread(process.wait_ready)

        async def pause(_):
            worker.probes[CANARY] = OK
            process.relay.send_signal(signal.SIGSTOP)
            try:
                await asyncio.sleep(2 * stall_s)  # the pause itself
            finally:
                process.relay.send_signal(signal.SIGCONT)

        worker.probes |= {CANARY: pause, COMPLETION: OK}
        client = await Client.connect(process.address)
        try:
            await client.send(STREAM)
            call = await worker.next_call()
            call.send(wire.STREAM_HEAD)
            response = await client.read_head()
            await wait_asked(worker, CANARY, 2)
            await assert_finishes(call, response)
        finally:
            client.close()
        assert (await fetch(process.admin_address, wire.get("/readyz"))).status == 200
        assert not process.log.find(event="worker_state", state="stopping")
