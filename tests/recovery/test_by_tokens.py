"""With the plugin in the worker, a stream of any dialect goes on from its token ids."""

import contextlib
import json
import re

import pytest

from proxy.plugin.protocol import FIELD, HEADER
from tests.support import wire
from tests.support.dialects import COMPLETIONS, EVENTS_OF, MESSAGES, RESPONSES
from tests.support.engine import ANSWER, ERROR, json_response, load_plugin
from tests.support.process import attached
from tests.support.recovering import (
    ask,
    assert_is_latest_answer,
    begin,
    crash,
    cut_and_recover,
    gist,
    hear,
    latest_answer,
    next_generation,
    read_events,
    sampled,
    shows_error,
    until_waiting,
    without_reports,
)
from tests.support.streams import CHAT, typed_event
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("plugin")
EACH_DIALECT = pytest.mark.parametrize("path", EVENTS_OF)
AGENTS_DIALECTS = pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
CUT = {CHAT: 4, COMPLETIONS: 2, MESSAGES: 7, RESPONSES: 9}
"""So many events have some of any sampled answer, and never all."""
OPENINGS = {CHAT: 1, MESSAGES: 1, RESPONSES: 2}
WATCHFUL = {"STRICT": "true", "STOP_LOOPS": "true", "COUNT_TOKENS": "true"}
AT_ONCE = 100


def agent(path, headers=(), **fields):
    return ask(path, headers, **sampled(path) | fields)


def how(line):
    return line["outcome"], line["recovery"], line["recovery_by"]


def counted(line):
    return line["input_tokens"], line["output_tokens"]


def tokens_in(events):
    return sum(line.count(b",") for line in re.findall(rb": tokens .*", b"".join(events)))


@pytest.mark.timeout(300)
@pytest.mark.parametrize("settings", [{}, WATCHFUL], ids=["alone", "watchful"])
@EACH_DIALECT
async def test_a_cut_at_any_byte_gives_one_whole_answer(start, engine, path, settings):
    tailrace = await start(RECOVER="true", RECOVER_TIMEOUT=30, **settings)
    await tailrace.fetch(agent(path))
    first, answer = await tailrace.request_line(), engine.answer_to(engine.generations[0])
    whole = latest_answer(engine, first["request_id"])
    # Nothing changes inside a line, so most of those bytes are skipped.
    edges = {found.end() + by for found in re.finditer(rb"\n\n|: tokens .*", answer) for by in (-1, 0, 1)}
    places = sorted({*range(0, len(answer), 53), *edges})[:: 3 if settings else 1]

    for at in range(0, len(places), AT_ONCE):
        cuts, engine.holds, engine.generations = places[at : at + AT_ONCE], True, []
        clients = [await tailrace.send(agent(path, [("X-Request-Id", cut)])) for cut in cuts]
        await next_generation(engine, len(cuts))
        engine.die()
        for call in engine.generations:
            call.send(answer[: int(call.header("X-Request-Id"))])
            call.close()
        await tailrace.wait_metric("tailrace_requests_inflight", 0)
        engine.come_back()
        for cut, client in zip(cuts, clients, strict=True):
            response = await client.read_response()
            assert gist(response.body) == (
                latest_answer(engine, str(cut)) if str(cut) in engine.runs else whole
            )
        tailrace.close_clients()

    await tailrace.request_line(1 + len(places))
    lines = tailrace.log.find(event="request")
    assert {(*how(line), *counted(line), *line["findings"]) for line in lines} == {
        ("completed", *way, *counted(first))
        for way in ((None, None), ("retried", None), ("continued", "tokens"))
    }


@EACH_DIALECT
async def test_no_client_sees_the_ids_however_the_reads_split_them(tailrace, engine, path):
    client, call = await begin(tailrace, engine, agent(path))
    body = b"".join(engine.events_for(call))
    await call.send_apart([wire.STREAM_HEAD, *(wire.chunk(bytes([byte])) for byte in body), wire.LAST_CHUNK])
    assert (await client.read_response()).body == without_reports(body)


async def test_nor_the_start_of_a_report_that_a_living_worker_cut(tailrace, engine):
    begun = [await begin(tailrace, engine, agent(CHAT), 4) for _ in range(12)]
    for size, (_, call) in enumerate(begun, 1):
        call.send(wire.chunk(b": tokens 0:12,"[:size]))
        call.close()
    for response, _ in begun:
        had = len(response.body)
        assert (await response.read_to_end()).body[had:].startswith(b'data: {"error":')


@pytest.mark.parametrize("events", [1, 2, 3, 7])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_several_choices_go_on_each_from_its_own_ids(tailrace, engine, path, events):
    assert_is_latest_answer(await cut_and_recover(tailrace, engine, agent(path, n=3), events), engine)


@pytest.mark.parametrize("recovers", [True, False])
async def test_a_client_cannot_ask_the_plugin_for_anything(start, engine, recovers):
    tailrace = await start(RECOVER=recovers)
    for wish in ("hello", "report", "resume"):
        request = ask(headers=[(HEADER, wish)], **{FIELD: "0:1,2,3,"})
        response = await tailrace.fetch(request)
        assert_is_latest_answer(response, engine)
        assert hear(response).text == ANSWER
    assert {call.header(HEADER) for call in engine.generations} == {"report" if recovers else None}


async def test_nor_does_its_own_field_count_in_a_second_attempt(tailrace, engine):
    response = await cut_and_recover(tailrace, engine, agent(CHAT, **{FIELD: "its own"}), 4)
    assert_is_latest_answer(response, engine)
    assert b"its own" not in engine.generations[1].body


def start_afresh(engine, call):
    call.body = json.dumps(json.loads(call.body) | {FIELD: json.loads(call.body)[FIELD].split("\n")[0]})


def change_weights(engine, call):
    engine.weights = "others"


def lose_plugin(engine, call):
    del engine.worker.probes["/version"]


@pytest.mark.parametrize(
    ("spoil", "why"),
    [(start_afresh, "did not send again"), (change_weights, "other weights"), (lose_plugin, "did not take")],
)
@EACH_DIALECT
async def test_another_answer_gives_an_error_and_none_of_its_events(tailrace, engine, path, spoil, why):
    response, call = await begin(tailrace, engine, agent(path), CUT[path])
    had = gist(response.body)
    crash(engine, call)
    await call.wait_closed()
    engine.come_back()
    engine.holds = True
    spoil(engine, second := await next_generation(engine, 2))
    second.send(engine.answer_to(second))

    assert shows_error(await response.read_to_end())
    assert [one for one in gist(response.body) if '"error": {' not in one and one != "{}"] == had
    line = await tailrace.request_line()
    assert (line["outcome"] != "completed", len(engine.generations)) == (True, 2)
    assert why in line["recovery_reason"]


@pytest.mark.parametrize(
    ("path", "obstacle", "why"),
    [
        (CHAT, "unable logprobs", "logprobs"),
        (COMPLETIONS, "unable prompts", "several prompts"),
        (RESPONSES, "unable prompts", "several prompts"),
        (MESSAGES, None, "Only chat and completions"),
        (RESPONSES, None, "Only chat and completions"),
    ],
)
async def test_what_has_no_ids_fails_without_a_wait(start, engine, path, obstacle, why):
    engine.obstacle = obstacle
    if not obstacle:
        lose_plugin(engine, None)
    tailrace = await start(RECOVER="true")
    response, call = await begin(tailrace, engine, agent(path), CUT[path])
    crash(engine, call)
    assert shows_error(await response.read_to_end())
    line = await tailrace.request_line()
    assert (line["recovery"], b": tok" in response.body) == ("unsupported", False)
    assert why in line["recovery_reason"]


@pytest.mark.parametrize(
    ("fields", "events", "why"),
    [
        ({"previous_response_id": "resp_1"}, CUT[RESPONSES], "had stored"),
        ({"tools": [{"type": "code_interpreter"}]}, -1, "must not run twice"),
        ({"tools": [{"type": "code_interpreter"}]}, CUT[RESPONSES], None),
    ],
)
async def test_what_only_the_lost_worker_knew_is_not_made_up(tailrace, engine, fields, events, why):
    """A server runs its own tool only once the model has finished a turn."""
    response = await cut_and_recover(tailrace, engine, agent(RESPONSES, **fields), events)
    line = await tailrace.request_line()
    if why:
        assert (shows_error(response), line["recovery"], len(engine.generations)) == (True, "unsupported", 1)
        assert why in line["recovery_reason"]
    else:
        assert_is_latest_answer(response, engine)


async def test_a_worker_with_more_room_in_its_context_may_go_on(tailrace, engine):
    def with_room(events, tokens):
        return [one.replace(b'"status"', b'"max_output_tokens":%d,"status"' % tokens) for one in events]

    client, call = await begin(tailrace, engine, agent(RESPONSES))
    sent = with_room(engine.events_for(call)[: CUT[RESPONSES]], 4000)
    call.send(wire.STREAM_HEAD, *map(wire.chunk, sent))
    await read_events(response := await client.read_head(), sent)
    crash(engine, call)
    await until_waiting(tailrace)
    engine.come_back()
    engine.holds = True
    second = await next_generation(engine, 2)
    head = wire.response_head([wire.SSE, wire.CHUNKED, *engine.headers_for(second)])
    second.send(head, wire.chunked(with_room(engine.events_for(second), 128_000)))

    assert re.findall(rb'"max_output_tokens":(\d+)', (await response.read_to_end()).body) == [b"4000"] * 3
    assert how(await tailrace.request_line()) == ("completed", "continued", "tokens")


@pytest.mark.parametrize("has_plugin", [True, False])
@pytest.mark.parametrize(("path", "events"), [*OPENINGS.items(), (RESPONSES, 1)])
async def test_a_stream_with_only_its_openings_starts_again_anywhere(
    start, engine, other_engine, path, events, has_plugin
):
    if not has_plugin:
        lose_plugin(engine, None)
    other_engine.weights = "others"
    tailrace = await start(RECOVER="true", RECOVER_URL=other_engine.worker.url)
    response, call = await begin(tailrace, engine, agent(path), events)
    crash(engine, call)
    assert_is_latest_answer(await response.read_to_end(), other_engine)
    assert how(await tailrace.request_line()) == ("completed", "retried", None)


@pytest.mark.parametrize("has_output", [True, False])
@pytest.mark.parametrize(("path", "name"), [(MESSAGES, b"ping"), (RESPONSES, b"keepalive")])
async def test_a_waiting_stream_gets_events_as_signs_of_life(start, engine, path, name, has_output):
    tailrace = await start(RECOVER="true", HEARTBEAT="10ms", **WATCHFUL)
    response, call = await begin(tailrace, engine, agent(path), CUT[path] if has_output else 1)
    crash(engine, call)
    while response.body.count(b"event: %b\n" % name) < 2:
        await response.read_body(len(response.body) + 1)
    engine.come_back()
    assert_is_latest_answer(await response.read_to_end(), engine)
    assert (await tailrace.request_line())["findings"] == []


async def test_a_stream_that_had_only_its_head_gets_no_numbered_sign_of_life_once_it_flows(start, engine):
    tailrace = await start(RECOVER="true", HEARTBEAT="10ms")
    response, call = await begin(tailrace, engine, agent(RESPONSES), 0)
    await response.read_body(1)
    # A crash that the supervisor sees leaves a suspect, so the second attempt is followed too.
    crash(engine, call)
    engine.worker.stop_listening()
    await tailrace.wait_log(event="worker_crashed")
    engine.come_back()
    engine.holds = True
    await engine.worker.listen()
    events = engine.events_for(second := await next_generation(engine, 2))
    second.send(wire.STREAM_HEAD, *map(wire.chunk, events[:2]))
    while b"response.in_progress" not in response.body:
        await response.read_body(len(response.body) + 1)
    second.send(*map(wire.chunk, events[2:5]))
    while response.body.partition(b".delta")[2].count(b"keep") < 2:
        await response.read_body(len(response.body) + 1)
    second.send(wire.chunked(events[5:]))
    assert_is_latest_answer(await response.read_to_end(), engine)


async def test_messages_gets_its_ping_even_before_its_first_event(start, engine):
    tailrace = await start(RECOVER="true", HEARTBEAT="10ms")
    response, call = await begin(tailrace, engine, agent(MESSAGES), 0)
    await response.read_body(1)
    crash(engine, call)
    while b"event: ping\n" not in response.body:
        await response.read_body(len(response.body) + 1)
    engine.come_back()
    assert_is_latest_answer(await response.read_to_end(), engine)


@pytest.mark.parametrize("lives_on", [False, True])
@pytest.mark.parametrize("settings", [{}, WATCHFUL], ids=["alone", "watchful"])
@AGENTS_DIALECTS
async def test_the_closing_events_of_an_aborted_stream_are_no_end(start, engine, path, settings, lives_on):
    tailrace = await start(RECOVER="true", **settings)
    response, call = await begin(tailrace, engine, agent(path), CUT[path])
    # vLLM closes the open block before a dead engine's error, and ends an aborted response as `completed`.
    error = typed_event("content_block_stop", index=1) + typed_event("error", **ERROR)
    closing = error if path == MESSAGES else engine.events_for(call)[-1]
    if not lives_on:
        engine.die()
    call.send(wire.chunked([(b": tokens failed\n" if path == MESSAGES else b": tokens aborted\n") + closing]))
    if lives_on:
        assert shows_error(await response.read_to_end())
        assert (b"response.completed" in response.body, b": tok" in response.body) == (False, False)
        assert (await tailrace.request_line())["outcome"] != "completed"
    else:
        await until_waiting(tailrace)
        engine.come_back()
        assert_is_latest_answer(await response.read_to_end(), engine)


async def test_an_engine_that_stops_under_a_green_health_route_is_waited_for(tailrace, engine):
    response, call = await begin(tailrace, engine, agent(CHAT), CUT[CHAT])
    working, canaries = engine.worker.probes["/health_generate"], []

    async def time_out(canary):
        canaries.append(canary)
        canary.send(json_response({"reason": "probe_timeout"}, "503 Service Unavailable"))

    engine.worker.probes["/health_generate"] = time_out
    call.send(wire.chunked([b": tokens aborted\n" + engine.events_for(call)[-1]]))
    await until(lambda: len(canaries) > 3, "tailrace to doubt the engine")
    engine.die()
    await until_waiting(tailrace)
    engine.worker.probes["/health_generate"] = working
    engine.come_back()
    assert_is_latest_answer(await response.read_to_end(), engine)


@pytest.mark.parametrize("place", ["worker", "tailrace"])
async def test_streams_go_on_at_recover_url(start, engine, other_engine, place):
    load_plugin(other_engine.worker)
    async with contextlib.AsyncExitStack() as stack:
        url = other_engine.worker.url
        if place == "tailrace":
            peer = await stack.enter_async_context(attached(other_engine.worker, RECOVER="true", **WATCHFUL))
            url = f"http://{peer.address}"
        tailrace = await start(RECOVER="true", RECOVER_URL=url, **WATCHFUL)
        begun = [await begin(tailrace, engine, agent(path), CUT[path]) for path in EVENTS_OF]
        crash(engine, *(call for _, call in begun))
        for response, _ in begun:
            assert_is_latest_answer(await response.read_to_end(), other_engine)
            line = await tailrace.request_line(request_id=response.header("X-Request-Id"))
            assert (*how(line), line["recovery_via"]) == ("completed", "continued", "tokens", "url")
            assert line["output_tokens"] == tokens_in(other_engine.runs[line["request_id"]])
            assert line["counted_by_peer"] == (place == "tailrace")
            if place == "tailrace":
                assert counted(await peer.request_line(request_id=line["request_id"])) == counted(line)


@pytest.mark.parametrize("place", ["worker", "tailrace"])
async def test_a_url_without_the_plugin_takes_plain_text_and_the_rest_waits(
    start, engine, other_engine, place
):
    async with contextlib.AsyncExitStack() as stack:
        url = other_engine.worker.url
        if place == "tailrace":
            peer = await stack.enter_async_context(attached(other_engine.worker, RECOVER="true"))
            url = f"http://{peer.address}"
        tailrace = await start(RECOVER="true", RECOVER_URL=url)
        plain, first = await begin(tailrace, engine, ask(), 4)
        other, second = await begin(tailrace, engine, agent(MESSAGES), CUT[MESSAGES])
        crash(engine, first, second)
        assert hear(await plain.read_to_end()).text == ANSWER
        assert how(await tailrace.request_line()) == ("completed", "continued", "text")
        await tailrace.wait_log(event="recover_url_unfit")
        engine.come_back()
        assert_is_latest_answer(await other.read_to_end(), engine)


async def test_streams_go_on_across_a_reload(worker, engine):
    async with attached(worker, RECOVER="true") as tailrace:
        begun = [await begin(tailrace, engine, agent(path), CUT[path]) for path in EVENTS_OF]
        await tailrace.reload()
        begun.append(await begin(tailrace, engine, agent(MESSAGES), CUT[MESSAGES]))
        crash(engine, *(call for _, call in begun))
        await until_waiting(tailrace, len(begun))
        await tailrace.reload()
        engine.come_back()
        for response, _ in begun:
            assert_is_latest_answer(await response.read_to_end(), engine)


@pytest.mark.parametrize("when", ["at first", "in the wait", "in the replay", "after it"])
@AGENTS_DIALECTS
async def test_an_abandoned_stream_is_counted_by_its_ids(start, engine, path, when):
    tailrace = await start(RECOVER="true", COUNT_TOKENS="true")
    client, call = await begin(tailrace, engine, agent(path))
    sent = engine.events_for(call)[: CUT[path]]
    call.send(wire.STREAM_HEAD, *map(wire.chunk, sent))
    response = await client.read_head()
    await read_events(response, sent)
    if when != "at first":
        crash(engine, call)
        await until_waiting(tailrace)
    if when in ("in the replay", "after it"):
        engine.come_back()
        engine.holds = True
        again = engine.events_for(second := await next_generation(engine, 2))[: 3 if "replay" in when else -3]
        second.send(
            wire.response_head([wire.SSE, wire.CHUNKED, (HEADER, "resumed")]), *map(wire.chunk, again)
        )
        await read_events(response, again)
        sent = max(sent, again, key=len)
    client.close()

    line = await tailrace.request_line()
    assert (line["reason"], *counted(line)) == ("client_closed", 4, tokens_in(sent))
    assert await tailrace.metric("tailrace_output_tokens_total") == tokens_in(sent)


@pytest.mark.parametrize("fits", [True, False])
async def test_ids_are_charged_to_the_budget_and_given_back(start, engine, fits):
    tailrace = await start(RECOVER="true", BODY_BUDGET="32KiB", MAX_BODY="16KiB")
    response, call = await begin(tailrace, engine, agent(MESSAGES), CUT[MESSAGES])
    before, lines = await tailrace.metric("tailrace_body_bytes"), 1000 if fits else 10_000
    call.send(wire.chunk(b": tokens 0:12345,\n" * lines + (ping := typed_event("ping"))))
    await response.read_body(len(response.body) + len(ping))
    held = await tailrace.metric("tailrace_body_bytes")
    assert 9 * lines <= held - before < 10 * lines if fits else held == 0
    if fits:
        response.client.close()
    else:
        crash(engine, call)
        assert "BODY_BUDGET" in (await tailrace.request_line())["recovery_reason"]
    await tailrace.wait_metric("tailrace_body_bytes", 0)


@pytest.mark.parametrize(
    "last_words", [b"", json_response(ERROR, "500 Internal Server Error")], ids=["cut", "500"]
)
@pytest.mark.parametrize("stream", [True, False])
async def test_no_sdk_takes_a_request_to_a_third_worker(tailrace, engine, stream, last_words):
    client, _ = await begin(tailrace, engine, ask(stream=stream))
    for count in (1, 2):
        call = await next_generation(engine, count)
        engine.die()
        call.send(last_words)
        call.close()
        if count == 1:
            await until_waiting(tailrace)
            engine.come_back()
            engine.holds = True
    response = await client.read_response()
    assert (response.status >= 500, response.header("x-should-retry")) == (True, "false")
