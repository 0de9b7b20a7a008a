"""COUNT_TOKENS: exact counts, and the events that the client would have got without it."""

import json
import random
import re

import pytest

from tests.recovery.test_any_cut import pieces_of
from tests.support import wire
from tests.support.engine import Engine, json_response
from tests.support.process import ROOT
from tests.support.recovering import COMPLETIONS, USAGE, ask, begin, hear
from tests.support.streams import CHAT, DONE, event, messages_events, responses_events

BOTH = {"include_usage": True, "continuous_usage_stats": True}
REFUSED = json_response({"error": {"message": "Unknown field"}}, "400 Bad Request")


@pytest.fixture
def engine(worker):
    return Engine(worker)


@pytest.fixture
async def tailrace(start):
    return await start(COUNT_TOKENS="true", CLIENT_HEADER="X-Caller", CLIENTS="chat")


def anonymous(body):
    return re.sub(rb'"(id|created)": ?("[^"]*"|\d+)', b"", body)


def captured(server, name):
    text = (ROOT / "tests/captures" / server / f"{name}.response").read_bytes()
    return b"".join(re.findall(rb"data: .*\n\n", text))


async def counts(tailrace, count=1):
    line = await tailrace.request_line(count)
    return line["input_tokens"], line["output_tokens"]


@pytest.mark.parametrize(
    "options",
    [
        ...,
        None,
        {},
        {"include_usage": False},
        {"include_usage": "true"},
        {"continuous_usage_stats": True},
        BOTH,
    ],
)
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_the_client_gets_the_bytes_that_it_would_without_it(tailrace, engine, path, options):
    request = ask(path, [("X-Caller", "chat")], stream_options=options, user='{"stream_options": null}')
    response, call = await begin(tailrace, engine, request, 0)
    sent, asked = json.loads(call.body), json.loads(request.partition(b"\r\n\r\n")[2])
    assert sent == asked | {"stream_options": sent["stream_options"]}
    call.send(engine.answer_to(call).removeprefix(wire.STREAM_HEAD))
    await response.read_to_end()

    call.body = json.dumps(asked)
    assert anonymous(response.body) == anonymous(b"".join(engine.events_for(call)))
    usage = engine.generate(asked)[2]
    assert await counts(tailrace) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert (await tailrace.request_line())["findings"] == []
    assert (
        await tailrace.metric("tailrace_client_output_tokens_total", client="chat")
        == usage["completion_tokens"]
    )
    assert (
        await tailrace.metric("tailrace_client_input_tokens_total", client="chat") == usage["prompt_tokens"]
    )
    assert await tailrace.metric("tailrace_client_uncounted_total") == 0


@pytest.mark.parametrize(("fields", "would_get"), [({}, "chat_stream"), (USAGE, "chat_stream_usage")])
async def test_a_real_vllms_stream_comes_out_as_if_unasked_however_it_is_split(tailrace, fields, would_get):
    sent, chance = captured("vllm-0.35.0", "chat_stream_continuous_usage"), random.Random(0)
    last_events = sent.rindex(b"data: ", 0, sent.index(b'"length"'))
    for count in range(1, 16):
        client, call = await tailrace.begin(ask(**fields))
        early = (
            pieces_of(sent[:last_events], chance) if count > 1 else re.findall(rb".*\n\n", sent[:last_events])
        )
        await call.send_apart(
            [wire.STREAM_HEAD, *map(wire.chunk, [*early, sent[last_events:]]), wire.LAST_CHUNK]
        )
        assert anonymous((await client.read_response()).body) == anonymous(captured("vllm-0.35.0", would_get))
        assert await counts(tailrace, count) == (33, 8)


@pytest.mark.parametrize(
    ("server", "path", "fields", "sent", "would_get", "counted"),
    [
        ("llama.cpp-b9222", COMPLETIONS, {}, "completions_stream", "completions_stream", (5, 8)),
        (
            "llama.cpp-b9222",
            COMPLETIONS,
            USAGE,
            "completions_stream_usage",
            "completions_stream_usage",
            (5, 8),
        ),
        ("llama.cpp-b9222", CHAT, USAGE, "chat_stream_usage", "chat_stream_usage", (33, 8)),
        (
            "ollama-0.24.0",
            COMPLETIONS,
            USAGE,
            "completions_stream_usage",
            "completions_stream_usage",
            (14, 8),
        ),
    ],
)
async def test_usage_that_other_servers_send_anyway_reaches_the_client(
    tailrace, server, path, fields, sent, would_get, counted
):
    client, call = await tailrace.begin(ask(path, **fields))
    call.send(wire.STREAM_HEAD, wire.chunk(captured(server, sent)), wire.LAST_CHUNK)
    assert (await client.read_response()).body == captured(server, would_get)
    assert await counts(tailrace) == counted


@pytest.mark.parametrize("fields", [{}, USAGE])
@pytest.mark.parametrize("has_usage_chunk", [False, True])
async def test_usage_on_an_only_event_is_hidden_if_a_usage_chunk_follows(tailrace, fields, has_usage_chunk):
    only = {"id": "1", "choices": [{"index": 0, "text": "a", "finish_reason": "length"}]}
    usage = {"usage": {"prompt_tokens": 3, "completion_tokens": 1}}
    usage_chunk = event({"id": "1", "choices": []} | usage) * has_usage_chunk
    client, call = await tailrace.begin(ask(COMPLETIONS, **fields))
    call.send(wire.STREAM_HEAD, wire.chunk(event(only | usage) + usage_chunk + DONE), wire.LAST_CHUNK)
    would_get = event(only | usage if fields and not has_usage_chunk else only) + usage_chunk * bool(fields)
    assert (await client.read_response()).body == would_get + DONE
    assert await counts(tailrace) == (3, 1)


@pytest.mark.parametrize("fields", [{}, USAGE])
async def test_ollamas_running_zeros_are_no_count(tailrace, fields):
    first = captured("ollama-0.24.0", "completions_stream_usage").partition(b"\n\n")[0] + b"\n\n"
    client, call = await tailrace.begin(ask(COMPLETIONS, **fields))
    call.send(wire.STREAM_HEAD, wire.chunk(first))
    await (await client.read_head()).read_body(1)
    client.close()
    assert await counts(tailrace) == (None, None)
    assert await tailrace.metric("tailrace_client_uncounted_total", client="other") == 1


@pytest.mark.parametrize("settings", [{}, {"STRICT": "true"}, {"RECOVER": "true"}], ids=str)
@pytest.mark.parametrize("version", [b"HTTP/1.1", b"HTTP/1.0"])
@pytest.mark.parametrize("has_length", [False, True])
async def test_usage_is_hidden_whatever_the_framing(start, settings, version, has_length):
    tailrace = await start(COUNT_TOKENS="true", **settings)
    sent = captured("vllm-0.35.0", "chat_stream_continuous_usage")
    client, call = await tailrace.begin(ask().replace(b"HTTP/1.1", version, 1))
    if has_length:
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\ncontent-length: %d\r\n\r\n"
        await call.send_apart([head % len(sent), sent[:500], sent[500:]])
    else:
        call.send(wire.STREAM_HEAD, wire.chunk(sent), wire.LAST_CHUNK)
    assert anonymous((await client.read_response()).body) == anonymous(captured("vllm-0.35.0", "chat_stream"))
    assert await counts(tailrace) == (33, 8)


@pytest.mark.parametrize(
    "fields",
    [
        b'"stream_options":{},"tools":[{"properties":{"stream_options":{}}}]',
        b'"stream_options":null,"a\\"stream_options":null',
        b'"stream\\u005foptions":null',
        b'"stream_options":{"other":NaN}',
    ],
)
async def test_only_the_requests_own_options_change(tailrace, worker, fields):
    body = b'{"stream":true,%b}' % fields
    _, call = await tailrace.begin(wire.post(CHAT, body))
    sent, asked = json.loads(call.body), json.loads(body)
    assert sent.pop("stream_options").items() >= BOTH.items()
    assert sent == {name: value for name, value in asked.items() if name != "stream_options"}
    call.send(REFUSED)
    assert (await worker.next_call()).body == body


async def test_a_cancelled_stream_counts_as_far_as_it_came(tailrace, engine):
    client, call = await begin(tailrace, engine, ask())
    call.send(wire.STREAM_HEAD, *map(wire.chunk, engine.events_for(call)[:6]))
    await (await client.read_head()).read_body(1)
    client.close()
    assert await counts(tailrace) == (4, 5)
    assert await tailrace.metric("tailrace_client_uncounted_total") == 0


async def test_a_cut_stream_of_several_prompts_and_choices_adds_them_up(tailrace):
    def made(index, given, so_far):
        usage = {"prompt_tokens": given, "completion_tokens": so_far}
        return event({"usage": usage, "id": "1", "choices": [{"index": index, "text": "usage"}]})

    _, call, response = await tailrace.begin_stream(ask(COMPLETIONS, prompt=["a", "b"], n=2))
    call.send(*map(wire.chunk, [made(0, 10, 1), made(1, 10, 1), made(2, 7, 1), made(0, 10, 3)]))
    call.close()
    assert (await response.read_to_end()).body.startswith(
        event({"id": "1", "choices": [{"index": 0, "text": "usage"}]})
    )
    assert await counts(tailrace) == (17, 5)


async def test_the_last_event_is_not_kept_for_a_usage_that_does_not_come(tailrace, engine):
    client, call = await begin(tailrace, engine, ask(max_tokens=1))
    call.send(wire.STREAM_HEAD, *map(wire.chunk, engine.events_for(call)[:2]))
    response = await client.read_head()
    while b'"length"' not in response.body:
        await response.read_body(len(response.body) + 1)
    call.send(wire.chunk(DONE), wire.LAST_CHUNK)
    assert hear(await response.read_to_end()).text == "Water"


@pytest.mark.parametrize(
    ("refused", "sends", "uncounted"), [(b"continuous", 4, 1), (b"stream_options", 5, 3)]
)
async def test_a_worker_that_refuses_an_option_fails_no_request(
    tailrace, engine, worker, refused, sends, uncounted
):
    async def strict(call):
        if refused in call.body:
            call.send(REFUSED)
        else:
            await engine.serve(call)

    worker.script = strict
    for _ in range(3):
        assert hear(await tailrace.fetch(ask())).usage is None
    assert (len(worker.calls), worker.calls[1].body) == (sends, ask().partition(b"\r\n\r\n")[2])
    await tailrace.request_line(3)
    assert await tailrace.metric("tailrace_client_uncounted_total", client="other") == uncounted
    await tailrace.wait_log(event="usage_refused")


async def test_one_odd_request_does_not_turn_the_counting_off(tailrace, engine, worker):
    await tailrace.fetch(ask())
    worker.script = None
    worker.skip_calls()
    client, call = await tailrace.begin(ask(stream_options={"include_usage": False}))
    worker.script = engine.serve
    call.send(REFUSED)
    assert (await client.read_response()).status == 200
    assert json.loads(worker.calls[-1].body)["stream_options"] == {"include_usage": False}
    await tailrace.fetch(ask())
    assert json.loads(worker.calls[-1].body)["stream_options"] == BOTH


async def test_a_passing_error_lowers_the_options_only_until_they_are_taken(tailrace, engine, worker):
    worker.script = None
    (slow_client, slow), (client, call) = [await tailrace.begin(ask()) for _ in range(2)]
    worker.script = engine.serve
    call.send(REFUSED)
    await client.read_response()
    await tailrace.wait_log(event="usage_refused")
    slow.send(engine.answer_to(slow))
    await slow_client.read_response()
    await tailrace.fetch(ask())
    assert json.loads(worker.calls[-1].body)["stream_options"] == BOTH


async def test_a_large_body_goes_again_as_it_came(start, worker):
    tailrace = await start(COUNT_TOKENS="true")
    body = b'{"stream":true,"user":"%b"}' % (b"a" * 2**23)
    _, call = await tailrace.begin(wire.post(CHAT, body))
    call.send(REFUSED)
    assert (await worker.next_call()).body == body


@pytest.mark.parametrize(
    ("has_served", "owner", "message"),
    [
        (False, None, "This model's maximum context length is 2048 tokens."),
        (True, None, "No such thing."),
        (False, "vllm", "1 validation error: {'input': {'stream_options': {'include_usage': true}}}"),
    ],
)
async def test_a_stream_that_is_refused_for_another_cause_is_sent_once(
    start, engine, worker, has_served, owner, message
):
    worker.probes["/v1/models"] = json_response({"data": [{"id": "m", "owned_by": owner}]})
    tailrace = await start(COUNT_TOKENS="true")
    if has_served:
        await tailrace.fetch(ask())
    worker.script = json_response({"error": {"message": message}}, "400 Bad Request")
    response = await tailrace.fetch(ask())
    assert (response.status, response.json()["error"]["message"]) == (400, message)
    assert len(worker.calls) == has_served + 1


@pytest.mark.parametrize("has_usage_chunk", [True, False])
async def test_a_usage_that_comes_late_is_sent_once(tailrace, engine, has_usage_chunk):
    client, call = await begin(tailrace, engine, ask(COMPLETIONS, max_tokens=1, **USAGE))
    last, usage, done = engine.events_for(call)
    call.send(wire.STREAM_HEAD, wire.chunk(last))
    response = await client.read_head()
    await response.read_body(1)
    call.send(wire.chunked([usage, done] if has_usage_chunk else [done]))

    heard = hear(await response.read_to_end())
    assert (response.body.count(b'"usage"'), heard.usage["completion_tokens"]) == (1, 1)


async def test_a_refusal_that_may_be_of_the_options_gets_the_workers_error(tailrace, worker):
    worker.script = REFUSED
    response = await tailrace.fetch(ask())
    assert (response.status, response.json()["error"]["message"], len(worker.calls)) == (
        400,
        "Unknown field",
        2,
    )
    assert await tailrace.metric("tailrace_client_uncounted_total") == 0


@pytest.mark.parametrize(
    "request_",
    [ask(stream=False), ask(stream_options="no"), ask("/v1/responses"), wire.post(f"{CHAT}?stream=true")],
)
async def test_other_requests_are_untouched(tailrace, request_):
    _, call = await tailrace.begin(request_)
    assert call.body == request_.partition(b"\r\n\r\n")[2]


@pytest.mark.parametrize(
    ("path", "events"), [("/v1/messages", messages_events), ("/v1/responses", responses_events)]
)
async def test_a_cancelled_messages_or_responses_stream_shows_as_uncounted(tailrace, engine, path, events):
    response, _ = await begin(tailrace, engine, ask(path), events()[:4])
    response.client.close()
    await tailrace.request_line()
    assert await tailrace.metric("tailrace_client_uncounted_total", client="other") == 1


@pytest.mark.parametrize("fields", [{}, USAGE])
async def test_a_recovered_stream_is_counted_whole_and_once(start, engine, fields):
    tailrace = await start(COUNT_TOKENS="true", RECOVER="true")
    undisturbed = hear(await tailrace.fetch(ask(**fields)))
    client, call = await begin(tailrace, engine, ask(**fields))
    call.send(wire.STREAM_HEAD, *map(wire.chunk, engine.events_for(call)[:6]))
    engine.die()
    call.close()
    await tailrace.wait_log(event="worker_state", state="suspect")
    engine.come_back()
    assert hear(await client.read_response()) == undisturbed
    assert await counts(tailrace, 2) == await counts(tailrace, 1)
