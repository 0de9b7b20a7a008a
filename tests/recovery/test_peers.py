"""Second attempts at RECOVER_URL: another tailrace, or a worker with nothing in front of it."""

import asyncio
import contextlib
import json
import socket
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from proxy.relay.recovery.text.weights import Weights
from proxy.worker.launch import Model
from tests.support import wire
from tests.support.client import fetch
from tests.support.engine import ANSWER
from tests.support.process import TailraceProcess, attached, managed
from tests.support.recovering import (
    USAGE,
    ask,
    begin,
    crash,
    hear,
    hold_proof,
    next_generation,
    shows_error,
    until_waiting,
)
from tests.support.streams import CHAT, MODEL
from tests.support.waiting import until

KEY = [("Authorization", "Bearer k")]
MARK = [("X-Tailrace-Recovery", "someone; continue")]
RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}
BEGINNING = {"text": "Water", "weights": {"roots": Weights.of([Model(MODEL)], MODEL).roots}}


@pytest.fixture
async def peer(other_engine):
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(
            TailraceProcess(WORKER_URL=other_engine.worker.url, RECOVER="true", HOLD_TIMEOUT=30)
        )
        await asyncio.to_thread(process.wait_ready)
        yield process


async def tokens_counted_by(peer):
    def read():
        with urlopen(peer.admin_url + "/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        values = {sample.name: sample.value for family in families for sample in family.samples}
        return values["tailrace_input_tokens_total"], values["tailrace_output_tokens_total"]

    await asyncio.to_thread(peer.wait_log, event="request")
    return await asyncio.to_thread(read)


async def test_a_stream_goes_on_at_a_bare_worker_with_the_clients_key(start, engine, other_engine):
    other_engine.key = "k"
    tailrace = await start(RECOVER="true", RECOVER_URL=other_engine.worker.url)
    undisturbed = hear(await tailrace.fetch(ask(**USAGE)))
    response, call = await begin(tailrace, engine, ask(headers=KEY, **USAGE), 6)
    crash(engine, call)
    assert hear(await response.read_to_end()) == undisturbed
    line = await tailrace.request_line(2)
    assert (line["recovery"], line["recovery_via"], line["counted_by_peer"]) == ("continued", "url", False)
    assert await tailrace.metric("tailrace_output_tokens_total") == 2 * undisturbed.usage["completion_tokens"]


@pytest.mark.parametrize("events", [0, 1, 6])
async def test_a_stream_goes_on_at_a_peer_and_its_tokens_count_once(
    start, engine, other_engine, peer, events
):
    tailrace = await start(RECOVER="true", RECOVER_URL=peer.url)
    response, call = await begin(tailrace, engine, ask(**USAGE), events)
    crash(engine, call)
    heard = hear(await response.read_to_end())

    usage = engine.generate(json.loads(call.body))[2]
    assert (heard.text, heard.usage) == (ANSWER, usage)
    line = await tailrace.request_line()
    assert (line["output_tokens"], line["counted_by_peer"]) == (usage["completion_tokens"], True)
    assert await tokens_counted_by(peer) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert (
        await tailrace.metric("tailrace_output_tokens_total")
        == await tailrace.metric("tailrace_input_tokens_total")
        == 0
    )
    [there] = peer.log.find(event="request")
    assert (there["outcome"], there["counted_by_peer"]) == ("completed", False)
    assert not other_engine.worker.saw(b"tailrace_continue_from")


async def test_tokens_that_the_peer_never_learns_are_counted_here(start, engine, other_engine, peer):
    engine.holds_back_stops = other_engine.holds_back_stops = False
    tailrace = await start(RECOVER="true", RECOVER_URL=peer.url)
    response, call = await begin(tailrace, engine, ask(stop=["flows downhill"], **USAGE), 3)
    other_engine.holds = True
    crash(engine, call)
    second = await next_generation(other_engine, 1)
    second.send(wire.STREAM_HEAD, *map(wire.chunk, other_engine.events_for(second)[:3]))

    usage = hear(await response.read_to_end()).usage
    line = await tailrace.request_line()
    assert (line["output_tokens"], line["counted_by_peer"]) == (usage["completion_tokens"], False)
    assert await tokens_counted_by(peer) == (0, 0)


async def test_the_first_attempts_tokens_count_here_if_the_peers_worker_refuses(
    start, engine, other_engine, peer
):
    tailrace = await start(RECOVER="true", COUNT_TOKENS="true", RECOVER_URL=peer.url)
    response, call = await begin(tailrace, engine, ask(stream_options=RUNNING_USAGE), 6)
    other_engine.holds = True
    crash(engine, call)
    (await next_generation(other_engine, 1)).send(wire.response(status="500 Internal Server Error"))

    assert shows_error(await response.read_to_end())
    line = await tailrace.request_line()
    assert (line["output_tokens"], line["counted_by_peer"]) == (5, False)


async def test_a_plain_answer_from_a_peer_has_no_trace_of_the_recovery(start, engine, peer):
    tailrace = await start(RECOVER="true", RECOVER_URL=peer.url)
    client, call = await begin(tailrace, engine, ask(stream=False))
    engine.die()
    call.reset()
    response = await client.read_response()
    assert response.json()["choices"][0]["message"]["content"] == ANSWER
    assert response.header("X-Tailrace-Recovery") is None


async def test_a_peer_does_not_recover_it_again(start, engine, other_engine, peer):
    tailrace = await start(RECOVER="true", RECOVER_URL=peer.url)
    response, call = await begin(tailrace, engine, ask(), 6)
    other_engine.holds = True
    crash(engine, call)
    second = await next_generation(other_engine, 1)
    second.send(wire.STREAM_HEAD)
    crash(other_engine, second)
    assert shows_error(await response.read_to_end())
    assert (await tailrace.request_line())["recovery"] == "failed"
    assert (await asyncio.to_thread(peer.wait_log, event="request"))["recovery"] is None


async def test_a_peer_that_is_down_holds_nothing_and_is_tried_again(start, engine, other_engine, peer):
    tailrace = await start(RECOVER="true", RECOVER_URL=peer.url)
    response, call = await begin(tailrace, engine, ask(), 6)
    other_engine.worker.stop_listening()
    await asyncio.to_thread(peer.wait_log, event="worker_state", state="stopping")
    crash(engine, call)
    await asyncio.to_thread(peer.wait_log, event="request", reason="not_ready")
    await other_engine.worker.listen()
    assert hear(await response.read_to_end()).text == ANSWER
    assert (await tailrace.request_line())["recovery_via"] == "url"


@pytest.mark.parametrize("status", [None, "404 Not Found", "401 Unauthorized", "503 Service Unavailable"])
@pytest.mark.parametrize("events", [0, 6])
async def test_our_own_next_worker_takes_what_the_url_does_not(start, engine, other_engine, status, events):
    other = other_engine.worker
    tailrace = await start(RECOVER="true", RECOVER_URL=other.url)
    if status:
        other.script = wire.response(status=status)
    else:
        other.stop_listening()
    response, call = await begin(tailrace, engine, ask(), events)
    crash(engine, call)
    await until_waiting(tailrace)
    engine.come_back()
    assert hear(await response.read_to_end()).text == ANSWER
    assert (await tailrace.request_line())["recovery_via"] == "worker"


async def test_a_second_attempt_that_comes_back_to_us_is_turned_away_unlogged(start, engine, socket_dir):
    address = f"unix:{socket_dir}/front.sock"
    tailrace = await start(RECOVER="true", LISTEN=address, RECOVER_URL=address, HOLD_TIMEOUT=30)
    response, call = await begin(tailrace, engine, ask(), 6)
    crash(engine, call)
    await until_waiting(tailrace)
    engine.come_back()
    assert hear(await response.read_to_end()).text == ANSWER
    assert (await tailrace.request_line())["recovery_via"] == "worker"


async def test_a_stream_at_the_url_outlives_a_restart_of_our_own_worker(start, engine, other_engine):
    tailrace = await start(
        RECOVER="true",
        RECOVER_URL=other_engine.worker.url,
        DRAIN_TIMEOUT="100ms",
        WORKER_RESTART_COMMAND="true",
    )
    response, _ = await begin(tailrace, engine, ask(), 6)
    other_engine.holds = True
    assert (await tailrace.post("/restart?wait=true")).status == 200
    second = await next_generation(other_engine, 1)
    second.send(engine.answer_to(second))
    assert hear(await response.read_to_end()).text == ANSWER


async def test_a_url_that_says_nothing_is_given_up_at_the_timeout(start, engine, other_engine):
    tailrace = await start(RECOVER="true", RECOVER_URL=other_engine.worker.url, RECOVER_TIMEOUT="500ms")
    response, call = await begin(tailrace, engine, ask(), 6)
    other_engine.holds = True
    crash(engine, call)
    assert shows_error(await response.read_to_end())
    assert "RECOVER_TIMEOUT" in (await tailrace.request_line())["recovery_reason"]


@pytest.mark.parametrize("silence", ["to everything", "after its head", "on a plain request"])
async def test_a_frozen_or_full_url_gives_way_to_our_own_worker(start, engine, other_engine, silence):
    async def answer(call):
        if call.target == CHAT and silence == "after its head":
            call.send(wire.STREAM_HEAD, wire.chunk(b": busy\n\n"))
        elif call.target != CHAT and silence != "to everything":
            await other_engine.serve(call)

    other_engine.worker.script = answer
    tailrace = await start(RECOVER="true", RECOVER_URL=other_engine.worker.url, RECOVER_TIMEOUT=8)
    is_plain = silence == "on a plain request"
    cuts = [
        await begin(tailrace, engine, ask(stream=not is_plain), None if is_plain else 6) for _ in range(24)
    ]
    engine.die()
    for _, call in cuts:
        call.reset()
    await until(lambda: other_engine.worker.calls, "the URL to be tried")
    await tailrace.wait_metric("tailrace_requests_inflight", 0)
    engine.come_back()

    for count, (reader, _) in enumerate(cuts, 1):
        response = await (reader.read_response() if is_plain else reader.read_to_end())
        text = response.json()["choices"][0]["message"]["content"] if is_plain else hear(response).text
        assert (text, (await tailrace.request_line(count))["recovery_via"]) == (ANSWER, "worker")
    assert all(call.closed or call.is_answered for call in other_engine.worker.calls)


async def test_a_url_that_accepts_no_connection_gives_way_to_our_own_worker(start, engine):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        url = f"http://127.0.0.1:{full.getsockname()[1]}"
        tailrace = await start(RECOVER="true", RECOVER_URL=url, RECOVER_TIMEOUT=6)
        client, call = await begin(tailrace, engine, ask(stream=False))
        engine.die()
        call.reset()
        await tailrace.wait_metric("tailrace_requests_inflight", 0)
        engine.come_back()
        assert (await client.read_response()).status == 200
    assert (await tailrace.request_line())["recovery_via"] == "worker"


async def test_a_slow_url_keeps_the_request_while_our_own_worker_is_full(start, engine, other_engine):
    other_engine.holds = True
    tailrace = await start(
        RECOVER="true",
        RECOVER_URL=other_engine.worker.url,
        RECOVER_TIMEOUT=12,
        MAX_INFLIGHT=1,
        HOLD_TIMEOUT=30,
    )
    client, call = await begin(tailrace, engine, ask(stream=False))
    engine.die()
    call.reset()
    at_url = await next_generation(other_engine, 1)
    engine.come_back()
    await begin(tailrace, engine, ask(), 3)
    await tailrace.wait_metric("tailrace_requests_queued", 1)  # the URL's turn is over
    at_url.send(other_engine.answer_to(at_url))
    assert ((await client.read_response()).status, len(other_engine.generations)) == (200, 1)
    assert (await tailrace.request_line())["recovery_via"] == "url"
    await tailrace.wait_metric("tailrace_requests_queued", 0)


async def test_the_wait_beside_a_url_that_is_down_is_no_part_of_max_duration(start, engine):
    async def has_waited_for_longer():
        return (await tailrace.status())["requests"][0]["age_s"] > 2

    with wire.reserved_address() as down:
        tailrace = await start(RECOVER="true", RECOVER_URL=f"http://{down}", MAX_DURATION="1s")
        client, call = await begin(tailrace, engine, ask(stream=False))
        engine.die()
        call.reset()
        await until(has_waited_for_longer, "MAX_DURATION to pass")
        engine.come_back()
        engine.holds = True
        second = await next_generation(engine, 2)
        await asyncio.sleep(0.3)  # the answer takes this long, so a sweep sees its deadline
        second.send(engine.answer_to(second))
        assert (await client.read_response()).status == 200


async def test_a_second_attempt_wakes_an_idle_peer(start, engine, socket_dir):
    with managed(socket_dir, RECOVER="true", IDLE_STOP="200ms") as idle_peer:
        await asyncio.to_thread(idle_peer.wait_log, event="worker_state", state="idle")
        tailrace = await start(RECOVER="true", RECOVER_URL=idle_peer.url)
        client, call = await begin(tailrace, engine, ask(stream=False))
        engine.die()
        call.reset()
        assert (await client.read_response()).status == 200
    assert (await tailrace.request_line())["recovery_via"] == "url"


async def test_with_recover_off_the_mark_is_a_header_like_any_other(start, engine, worker):
    tailrace = await start(ROUTES="*")
    request = ask(headers=MARK, tailrace_continue_from=BEGINNING)
    response = await tailrace.fetch(request)

    assert (hear(response).text, response.header("X-Tailrace-Recovery")) == (ANSWER, None)
    [call] = worker.calls
    assert (call.body, call.header("X-Tailrace-Recovery")) == (request.partition(b"\r\n\r\n")[2], MARK[0][1])
    assert (await tailrace.fetch(wire.post("/tokenize", b'{"prompt": "a"}', MARK))).status == 200


async def test_a_peer_with_recover_off_continues_nothing(start, engine, other_engine):
    async with attached(other_engine.worker) as peer:
        tailrace = await start(RECOVER="true", RECOVER_URL=peer.process.url)
        response, call = await begin(tailrace, engine, ask(), 6)
        crash(engine, call)
        assert "RECOVER off" in (await tailrace.wait_log(event="recover_url_unfit"))["message"]
        engine.come_back()
        assert hear(await response.read_to_end()).text == ANSWER


async def test_the_mark_opens_the_tokenizer_to_no_client(tailrace, engine, worker):
    worker.probes["/v1/models"] = wire.response(status="401 Unauthorized")
    assert (await fetch(tailrace.address, wire.post("/tokenize", headers=MARK))).status == 404
    assert (await fetch(tailrace.address, ask(headers=MARK, tailrace_continue_from=BEGINNING))).status == 409
    assert worker.calls == []


async def test_a_peer_that_gives_its_worker_up_during_the_proof_turns_the_request_down(start, engine):
    tailrace = await start(RECOVER="true", WORKER_STALL_TIMEOUT="500ms")
    proof = asyncio.create_task(hold_proof(engine))
    client = await tailrace.send(ask(headers=MARK, tailrace_continue_from=BEGINNING))
    question = await proof
    engine.die()
    await tailrace.wait_log(event="worker_state", state="stopping")
    await engine.serve(question)
    assert ((await client.read_response()).status, engine.generations) == (503, [])


async def test_a_peers_request_in_the_queue_is_not_held_for_a_lost_worker(start, engine, worker):
    tailrace = await start(RECOVER="true", MAX_INFLIGHT=1, HOLD_TIMEOUT=60)
    await begin(tailrace, engine, ask())
    client = await tailrace.send(ask(headers=[("X-Tailrace-Recovery", "someone")]))
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    worker.stop_listening()
    assert (await client.read_response()).status == 503
