"""Priorities, caps and their metrics, through real sockets."""

import json

import pytest

from tests.gate.test_admission import enqueue
from tests.support import wire
from tests.support.refusals import refusal_message
from tests.support.streams import CHAT, chat_events, only_event, request_body

OK = wire.response()
CLIENTS = "chat:priority=0 evals:priority=10,max_inflight=2 *:priority=5"


def by(caller, headers=(), path="/v1/other", body=b"{}"):
    return wire.post(path, body, [("X-Caller", caller), *headers])


@pytest.fixture
async def tailrace(start):
    return await start(CLIENT_HEADER="X-Caller", CLIENTS=CLIENTS, MAX_INFLIGHT=3, MAX_QUEUE=3)


async def test_chat_passes_a_capped_flood_that_fills_the_queue(tailrace, worker):
    flood = [await tailrace.begin(by("evals")) for _ in range(2)]
    waiting = [await enqueue(tailrace, by("evals")) for _ in range(3)]
    await tailrace.begin(by("chat"))
    assert await tailrace.metric("tailrace_saturation") == 2
    assert await tailrace.metric("tailrace_max_inflight") == 3

    await tailrace.send(by("someone"))
    await refusal_message(tailrace, await waiting[2].read_response(), 503, "overloaded")
    await tailrace.send(by("chat"))
    assert (await waiting[1].read_response()).status == 503
    assert (await tailrace.fetch(by("evals"))).status == 503
    for name, counts in (("inflight", [1, 2, 0]), ("queued", [1, 1, 1])):
        samples = await tailrace.samples(f"tailrace_client_requests_{name}")
        assert {s.labels["client"]: s.value for s in samples} == dict(
            zip(["chat", "evals", "other"], counts, strict=True)
        )

    call = flood[0][1]
    for caller in ("chat", "someone", "evals"):
        call.send(OK)
        call = await worker.next_call()
        assert call.header("X-Caller") == caller
    assert await tailrace.metric("tailrace_client_requests_total", client="evals", outcome="rejected") == 3


@pytest.mark.parametrize(
    ("caller", "header", "in_body", "told", "left_in_body"),
    [
        ("chat", None, None, "0", None),
        ("chat", None, -100, "0", 0),
        ("nobody", None, None, "5", 5),
        ("evals", "-100", None, "10", 10),
        ("evals", "soon", 3, "10", 10),
        ("evals", None, -100, "10", 10),
        ("evals", None, "-1", "10", 10),
        ("evals", "20", 30, "20", 20),
        ("evals", None, 30, "30", 30),
        ("evals", "9" * 30, None, str(2**31 - 1), 2**31 - 1),
    ],
)
async def test_a_client_can_worsen_its_priority_but_never_better_it(
    tailrace, caller, header, in_body, told, left_in_body
):
    body = json.dumps({"input": "x"} | ({} if in_body is None else {"priority": in_body})).encode()
    headers = [("x-vllm-priority", header)] if header else []
    _, call = await tailrace.begin(by(caller, headers, "/v1/embeddings", body))
    assert call.values("X-Vllm-Priority") == [told]
    assert json.loads(call.body).get("priority") == left_in_body
    assert call.body == body or in_body != left_in_body


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/chat/completions/batch"])
async def test_the_priority_is_in_the_body_for_versions_that_read_no_header(tailrace, path):
    _, call = await tailrace.begin(by("evals", (), path, b'{"model": "m" }\n'))
    assert call.body == b'{"model": "m" ,"priority":10}\n'


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/messages", b'{"model": "m"}'), ("/v1/decisions", b'{"model": "m"}'), (CHAT, b" { } ")],
)
async def test_a_body_with_no_place_for_a_priority_keeps_its_bytes(tailrace, path, body):
    _, call = await tailrace.begin(by("evals", (), path, body))
    assert (call.body, call.header("X-Vllm-Priority")) == (body, "10")


async def test_a_server_that_is_not_vllm_gets_no_field_that_it_may_refuse(start, worker):
    worker.probes["/v1/models"] = wire.response(b'{"data": [{"id": "m", "owned_by": "sglang"}]}')
    tailrace = await start(CLIENTS="*:priority=5")
    _, call = await tailrace.begin(by("evals", (), CHAT, b'{"model": "m"}'))
    assert call.body == b'{"model": "m"}'


async def test_a_client_cannot_have_its_priority_dropped_as_a_hop_by_hop_header(tailrace):
    headers = [("Connection", "X-Vllm-Priority, X-Mine"), ("X-Mine", "1")]
    _, call = await tailrace.begin(by("evals", headers, CHAT))
    assert (call.values("X-Vllm-Priority"), call.values("X-Mine")) == (["10"], [])


@pytest.mark.parametrize(
    "body",
    [
        b'{"priority": -9, "user": NaN}',
        b'{"priority": -9, "user": "\\ud800"}',
        json.dumps({"priority": -9} | dict.fromkeys(map(str, range(2000)))).encode(),
        b'{"priority": -9.%b}' % (b"0" * 20_000),
        b'{"priority": -9, "user": NaN, "input": "%b"}\n' % (b"a b " * 300_000),
        *('{"priority": -9} '.encode(codec) for codec in ("utf-16", "utf-16-be", "utf-32-le")),
    ],
    ids=["nan", "surrogate", "many_fields", "long_number", "large", "utf16", "utf16be", "utf32le"],
)
async def test_a_body_that_only_python_reads_gets_no_better_priority(tailrace, body):
    _, call = await tailrace.begin(by("evals", (), "/v1/embeddings", body))
    sent, asked = json.loads(call.body), json.loads(body)
    assert sent.pop("priority") == 10
    assert list(sent) == [name for name in asked if name != "priority"]


@pytest.mark.parametrize("path", ["/v1/other", "/v1/audio/transcriptions"])
async def test_an_upload_that_is_not_json_keeps_its_bytes(tailrace, path):
    _, call = await tailrace.begin(by("evals", (), path, b"{\xff}"))
    assert call.body == b"{\xff}"


@pytest.mark.parametrize("clients", ["", "evals:max_inflight=2"])
async def test_without_a_configured_priority_the_request_is_untouched(start, clients):
    tailrace = await start(CLIENT_HEADER="X-Caller", CLIENTS=clients)
    _, call = await tailrace.begin(by("evals", [("X-Vllm-Priority", "-1")], CHAT, b'{"priority": -1}'))
    assert (call.header("X-Vllm-Priority"), call.body) == ("-1", b'{"priority": -1}')


async def test_max_duration_ends_a_runaway_stream_and_names_itself(start):
    tailrace, stream = await start(MAX_DURATION="1s"), None
    while not stream or stream.status == 504:  # on a busy machine, time can be up before the head
        client, call = await tailrace.begin(wire.post(CHAT, request_body()))
        call.send(wire.STREAM_HEAD + wire.chunk(chat_events()[0]))
        stream = await client.read_response()
    _, error = only_event(stream.body.removeprefix(chat_events()[0]))
    assert (stream.ending, error["error"]["code"]) == ("closed", "max_duration")
    assert "TAILRACE_MAX_DURATION" in error["error"]["message"]
    await call.wait_closed()


async def test_max_duration_is_a_504_that_leaves_out_the_time_in_the_queue(start):
    tailrace = await start(MAX_DURATION="1s", MAX_INFLIGHT=1)
    for client in [await tailrace.send(wire.post(CHAT, request_body(stream=False))) for _ in range(2)]:
        response = await client.read_response()
        assert (response.status, response.header("x-should-retry")) == (504, "false")
    line = await tailrace.request_line(2)
    assert (line["outcome"], line["reason"]) == ("timed_out", "max_duration")
    assert line["duration_s"] - line["queue_s"] >= 0.99  # both are rounded
