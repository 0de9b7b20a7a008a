"""What the client receives from a worker that behaves."""

import asyncio
import gzip
import random

import pytest

from tests.support import wire
from tests.support.streams import EVENTS_BY_PATH, completions_events, request_body

OWN_TO_A_HOP = ("connection", "content-length", "transfer-encoding", "x-request-id")
both_versions = pytest.mark.parametrize("version", ["1.1", "1.0"])


@both_versions
@pytest.mark.parametrize("path", EVENTS_BY_PATH)
async def test_a_finished_stream_arrives_whole(tailrace, path, version):
    events = EVENTS_BY_PATH[path]()
    request = wire.post(path, request_body(path), version=version)
    _, response = await tailrace.relay(request, wire.STREAM_HEAD + wire.chunked(events))

    assert (response.body, response.ending) == (b"".join(events), "complete")
    assert response.header("Transfer-Encoding") == ("chunked" if version == "1.1" else None)
    assert await tailrace.verdict() == (200, "completed", None)


async def test_a_get_can_stream(tailrace):
    events = completions_events()
    _, call, response = await tailrace.begin_stream(wire.get("/v1/completions?stream=true"))
    call.send(wire.chunk(events[0]))
    assert await response.read_body(len(events[0])) == events[0]
    call.send(wire.chunked(events[1:]))
    assert (await response.read_to_end()).body == b"".join(events)


@both_versions
@pytest.mark.parametrize("framing", ["a chunk each", "one chunk", "length", "close"])
async def test_each_piece_reaches_the_client_before_the_next_is_sent(tailrace, framing, version):
    pieces = [b"data: 1\n\n", b'data: {"half', b" caf\xc3", b'\xa9"}\r', b"\n", b"\r\n", b"d", b"ata: 2\n\n"]
    size = sum(map(len, pieces))
    head, tail = {
        "a chunk each": (wire.STREAM_HEAD, wire.LAST_CHUNK),
        "one chunk": (wire.STREAM_HEAD + b"%x\r\n" % size, b"\r\n" + wire.LAST_CHUNK),
        "length": (wire.response_head([wire.SSE, ("Content-Length", size)]), b""),
        "close": (wire.response_head([wire.SSE]), b""),
    }[framing]
    _, call, response = await tailrace.begin_stream(wire.post(version=version), head)
    sent = b""
    for piece in pieces:
        call.send(wire.chunk(piece) if framing == "a chunk each" else piece)
        sent += piece
        assert await response.read_body(len(sent)) == sent
    call.send(tail)
    call.close()

    await response.read_to_end()
    assert (response.body, response.ending) == (sent, "complete")


async def test_response_headers_keep_order_case_repeats_and_bytes_and_gain_nothing(tailrace):
    headers = [
        ("x-lower", "a"),
        ("Set-Cookie", "a=1"),
        ("X-UPPER", "b"),
        ("set-cookie", "b=2"),
        ("X-Empty", ""),
        ("X-Bytes", "caf\xe9 \xff"),
        ("X-Long", "v" * 20_000),
    ]
    _, response = await tailrace.relay(wire.get(), wire.response(headers=headers))
    assert response.headers_without(*OWN_TO_A_HOP) == headers
    assert response.header("Content-Length") == "2"


async def test_hop_by_hop_response_headers_stop_here(tailrace):
    headers = [
        ("Connection", "X-Hop"),
        ("x-hop", "1"),
        ("Keep-Alive", "timeout=5"),
        ("Upgrade", "h2c"),
        wire.JSON,
    ]
    _, response = await tailrace.relay(wire.get(), wire.response(headers=headers))
    assert response.headers_without(*OWN_TO_A_HOP) == [wire.JSON]
    assert "x-hop" not in (response.header("Connection") or "").lower()


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ([("content-type", "text/event-stream")], ["no"]),
        ([("Content-Type", "Text/Event-Stream ; charset=UTF-8")], ["no"]),
        ([wire.SSE, ("x-accel-buffering", "no")], ["no"]),
        ([wire.JSON], []),
        ([("Content-Type", "text/plain; was=text/event-stream")], []),
    ],
)
async def test_only_event_streams_tell_nginx_not_to_buffer(tailrace, headers, expected):
    answer = wire.response_head([*headers, wire.CHUNKED]) + wire.LAST_CHUNK
    _, response = await tailrace.relay(wire.post(), answer)
    assert response.values("X-Accel-Buffering") == expected


@pytest.mark.parametrize(
    ("status", "outcome", "reason"),
    [
        ("201 Made It", "completed", None),
        ("299 ", "completed", None),
        ("307 Temporary Redirect", "completed", None),
        ("400 Bad Request", "http_error", "worker_4xx"),
        ("429 Too Many Requests", "http_error", "worker_overloaded"),
        ("500 Internal Server Error", "http_error", "worker_5xx"),
        ("503 Service Unavailable", "http_error", "worker_overloaded"),
    ],
)
async def test_the_workers_status_and_body_pass_and_decide_the_outcome(
    tailrace, worker, status, outcome, reason
):
    answer = wire.response(b"from the worker", [("Location", "/v1/elsewhere")], status)
    _, response = await tailrace.relay(wire.post(), answer)

    assert (f"{response.status} {response.reason}", response.body) == (status, b"from the worker")
    assert await tailrace.verdict() == (response.status, outcome, reason)
    assert len(worker.calls) == 1


@pytest.mark.parametrize(
    ("method", "status", "headers"),
    [
        ("HEAD", "200 OK", [("Content-Length", "1234")]),
        ("HEAD", "200 OK", [wire.SSE, wire.CHUNKED]),
        ("HEAD", "200 OK", []),
        ("DELETE", "204 No Content", []),
        ("GET", "304 Not Modified", [("Content-Length", "1234")]),
        ("GET", "304 Not Modified", [wire.CHUNKED]),
        ("GET", "200 OK", [("Content-Length", "0")]),
    ],
)
async def test_an_answer_without_a_body_ends_at_its_head(tailrace, worker, method, status, headers):
    worker.script = wire.response_head(headers, status)
    client = await tailrace.connect()
    response = await client.ask(wire.request_head(method, "/v1/other"))

    assert (response.status, client.unread) == (int(status[:3]), b"")
    assert response.header("Content-Length") == dict(headers).get("Content-Length")
    assert await tailrace.verdict() == (response.status, "completed", None)
    worker.script = wire.response(b"next")
    assert (await client.ask(wire.get())).body == b"next"


@pytest.mark.parametrize("content_type", [wire.SSE, wire.JSON], ids=["stream", "json"])
async def test_a_compressed_answer_stays_compressed(tailrace, content_type):
    packed = gzip.compress(b"data: 1\n\n" * 50)
    head = wire.response_head([content_type, ("Content-Encoding", "gzip"), wire.CHUNKED])
    _, response = await tailrace.relay(wire.post(), head + wire.chunked([packed[:9], packed[9:]]))
    assert (response.header("Content-Encoding"), response.body, response.ending) == (
        "gzip",
        packed,
        "complete",
    )


@both_versions
@pytest.mark.parametrize("framing", ["length", "chunks", "close"])
async def test_a_large_binary_answer_arrives_whole_though_the_worker_closes_at_once(
    tailrace, framing, version
):
    body = random.Random(2).randbytes(2_000_000)
    answer = {
        "length": wire.response(body, []),
        "chunks": wire.response_head([wire.CHUNKED]) + wire.chunked([body[:70_000], body[70_000:]]),
        "close": b"HTTP/1.0 200 OK\r\n\r\n" + body,
    }[framing]
    client, call = await tailrace.begin(wire.get(version=version))
    call.send(answer)
    call.close()
    response = await client.read_response()

    assert (response.ending, len(response.body)) == ("complete", len(body))
    assert response.body == body
    assert await tailrace.verdict() == (200, "completed", None)


async def test_a_length_beside_chunked_framing_is_not_passed_on(tailrace):
    head = wire.response_head([("Content-Length", 1), wire.CHUNKED])
    _, response = await tailrace.relay(wire.get(), head + wire.chunked([b"whole"]))
    assert (response.header("Content-Length"), response.body) == (None, b"whole")


@pytest.mark.parametrize(
    "answer", [wire.response(b"one"), wire.STREAM_HEAD + wire.chunked([b"one"])], ids=["length", "chunks"]
)
async def test_bytes_after_the_end_of_an_answer_never_reach_the_client(tailrace, worker, answer):
    worker.script = answer + wire.chunk(b"stray") + wire.response(b"stray")
    client = await tailrace.connect()
    assert [(await client.ask(wire.get())).body for _ in range(2)] == [b"one", b"one"]
    assert b"stray" not in client.received


async def test_concurrent_streams_never_get_each_others_bytes(tailrace, worker):
    def events(name):
        return [b"data: %b %d %b\n\n" % (name, number, name * 40 * number) for number in range(30)]

    async def script(call):
        await call.send_apart([wire.STREAM_HEAD, *map(wire.chunk, events(bytes(call.body))), wire.LAST_CHUNK])

    worker.script = script
    names = [b"%d" % number for number in range(100, 150)]
    responses = await asyncio.gather(*(tailrace.fetch(wire.post(body=name)) for name in names))
    assert [response.body for response in responses] == [b"".join(events(name)) for name in names]


async def test_trailers_reach_an_http11_client(tailrace, worker):
    worker.script = wire.STREAM_HEAD + wire.chunk(b"data: 1\n\n") + b"0\r\nX-Sum: 1\r\n\r\n"
    client = await tailrace.connect()
    await client.ask(wire.get())
    assert client.received.endswith(b"\r\n0\r\nX-Sum: 1\r\n\r\n")
