"""A worker that breaks off never looks like one that finished."""

import gzip

import pytest

from tests.support import wire
from tests.support.refusals import error_message, refusal_message
from tests.support.streams import CHAT, EVENTS_BY_PATH, chat_events, only_event, request_body

CUT = {"1.1": "closed", "1.0": "reset"}
TRUNCATED = (200, "truncated", "upstream_closed")
EVENT = b"data: 1\n\n"
both_versions = pytest.mark.parametrize("version", CUT)


@both_versions
@pytest.mark.parametrize("path", [*EVENTS_BY_PATH, "/v1/other"])
async def test_a_break_between_events_gives_one_error_event_in_the_dialect(tailrace, path, version):
    sent = b"".join(EVENTS_BY_PATH.get(path, chat_events)()[:2])
    _, call, response = await tailrace.begin_stream(wire.post(path, request_body(path), version=version))
    call.send(wire.chunk(sent))
    await response.read_body(len(sent))
    call.close()
    await response.read_to_end()

    assert response.ending == CUT[version]
    assert response.body.startswith(sent)
    name, data = only_event(response.body[len(sent) :])
    if path in ("/v1/responses", "/v1/messages"):
        assert (name, data["type"]) == ("error", "error")
    else:
        assert (name, data["error"]["code"]) == (None, "upstream_closed")
        assert data["error"]["type"]
    assert data.get("error", data)["message"]
    assert await tailrace.verdict() == TRUNCATED


@pytest.mark.parametrize("worker", ["tcp"], indirect=True)
@pytest.mark.parametrize(
    "head", [wire.STREAM_HEAD, wire.response_head([wire.SSE])], ids=["chunks", "unframed"]
)
async def test_a_reset_by_the_worker_is_a_break(tailrace, head):
    _, call, response = await tailrace.begin_stream(head=head)
    call.reset()
    await response.read_to_end()

    assert response.ending == "closed"
    assert only_event(response.body)[1]["error"]["code"] == "upstream_closed"
    assert await tailrace.verdict() == TRUNCATED


async def break_after(tailrace, pieces):
    """What tailrace adds to a stream that breaks after these pieces."""
    _, call, response = await tailrace.begin_stream()
    await call.send_apart(map(wire.chunk, pieces))
    call.close()
    await response.read_to_end()
    sent = b"".join(pieces)
    assert (response.ending, response.body[: len(sent)]) == ("closed", sent)
    return response.body[len(sent) :]


async def test_the_gap_between_events_is_seen_in_any_line_ending_and_split(tailrace):
    for pieces in (
        [],
        [b"data: 1\n", b"\n"],
        [b"data: 1\r\n\r\n"],
        [b"data: 1\r", b"\n", b"\r", b"\n"],
        [b"data: 1\r\r"],
        [b"data: 1\n\r\n"],
        [b": keep-alive\n\n"],
    ):
        added = await break_after(tailrace, pieces)
        assert added, pieces
        assert only_event(added)[1]["error"]["code"] == "upstream_closed"


async def test_nothing_is_added_inside_an_event(tailrace):
    for pieces in (
        [b'data: {"half'],
        [EVENT, b"d"],
        [b"data: 1\n"],
        [b"data: 1\r\n"],
        [b"data: 1\r", b"\n"],
        [b"data: 1", b"\n"],
        [EVENT + b"event: named\n"],
    ):
        assert await break_after(tailrace, pieces) == b"", pieces


@both_versions
@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ([wire.SSE, wire.CHUNKED], b'data: {"half'),
        (
            [wire.SSE, wire.CHUNKED, ("Content-Encoding", "gzip")],
            gzip.compress(EVENT, mtime=0)[:12] + b"\n\n",
        ),
        ([wire.SSE, ("Content-Length", 1000)], EVENT),
        ([wire.JSON, ("Content-Length", 1000)], b'{"a":\n\n'),
        ([wire.JSON, wire.CHUNKED], b'{"a":\n\n'),
    ],
    ids=["inside an event", "compressed", "fixed-length stream", "fixed-length json", "chunked json"],
)
async def test_where_no_error_event_fits_the_connection_only_closes(tailrace, headers, body, version):
    _, call, response = await tailrace.begin_stream(wire.post(version=version), wire.response_head(headers))
    call.send(wire.chunk(body) if wire.CHUNKED in headers else body)
    await response.read_body(len(body))
    call.close()
    await response.read_to_end()

    assert response.body == body
    assert response.ending in ("closed", "reset")
    assert await tailrace.verdict() == TRUNCATED


@pytest.mark.parametrize(
    "garbage",
    [
        b"zz\r\nab\r\n",
        b"-2\r\nab\r\n",
        b"+2\r\nab\r\n",
        b"0x2\r\nab\r\n",
        b"0_2\r\nab\r\n",
        b" 2\r\nab\r\n",
        b"\r\n",
    ],
)
async def test_broken_chunk_framing_cuts_the_stream(tailrace, garbage):
    _, call, response = await tailrace.begin_stream()
    await call.send_apart([wire.chunk(EVENT), garbage, wire.LAST_CHUNK])
    await response.read_to_end()

    assert response.ending == "closed"
    assert only_event(response.body.removeprefix(EVENT))[1]["error"]["code"] == "upstream_closed"
    assert await tailrace.verdict() == TRUNCATED


async def test_a_chunk_that_overruns_its_size_cuts_the_stream(tailrace):
    _, call, response = await tailrace.begin_stream()
    await call.send_apart([b"2\r\nabcd", wire.LAST_CHUNK])
    await response.read_to_end()
    assert (response.body, response.ending) == (b"ab", "closed")


async def test_an_http10_client_on_a_unix_socket_gets_the_error_event(start, socket_dir):
    tailrace = await start(LISTEN=f"unix:{socket_dir}/in.sock")
    _, call, response = await tailrace.begin_stream(wire.post(version="1.0"))
    call.send(wire.chunk(EVENT))
    call.close()
    await response.read_to_end()
    assert only_event(response.body.removeprefix(EVENT))[1]["error"]["code"] == "upstream_closed"


@both_versions
async def test_a_client_that_is_behind_gets_all_that_came_before_the_break(tailrace, version):
    _, call, response = await tailrace.begin_stream(wire.post(version=version), receive_buffer=2**14)
    sent = await call.flood()
    call.close()
    await response.read_to_end()

    assert response.ending == CUT[version]
    assert len(response.body) > len(sent)
    assert response.body.startswith(sent)
    assert only_event(response.body[len(sent) :])[1]["error"]["code"] == "upstream_closed"


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"HTTP/1.1 200 OK\r\nContent-Ty",
        b"HTTP/1.1 100 Continue\r\n\r\n",
        b"this is not HTTP\r\n\r\n",
        wire.response_head([("Content-Length", 1), ("Content-Length", 2)]),
        wire.response_head([("Connection", "Upgrade"), ("Upgrade", "websocket")], "101 Switching Protocols"),
    ],
    ids=["nothing", "half a head", "only an interim head", "garbage", "two lengths", "an unasked 101"],
)
async def test_a_worker_that_gives_no_usable_head_is_a_502_and_is_not_asked_again(tailrace, worker, sent):
    client, call = await tailrace.begin(wire.post(CHAT, request_body()))
    call.send(sent)
    call.close()

    error_message(await client.read_response(), 502, "upstream_closed")
    assert await tailrace.verdict() == (502, "failed", "upstream_closed")
    assert len(worker.calls) == 1


async def test_an_endless_head_is_a_502(tailrace):
    client, call = await tailrace.begin()
    call.send(b"HTTP/1.1 200 OK\r\nX-Endless: " + b"x" * 2_000_000)
    error_message(await client.read_response(), 502, "upstream_closed")


@pytest.mark.parametrize("worker", ["unix", "tcp"], indirect=True)
async def test_a_worker_that_dies_during_the_upload_is_a_502_since_it_may_have_seen_it(tailrace, worker):
    worker.reads_bodies = False
    client, call = await tailrace.begin(wire.post(body=b" " * 8_000_000))
    call.reset()
    error_message(await client.read_response(), 502, "upstream_closed")


@pytest.mark.parametrize("worker", ["unix", "tcp"], indirect=True)
async def test_a_refused_connection_is_a_503_that_may_be_retried(tailrace, worker):
    worker.stop_listening()
    await refusal_message(tailrace, await tailrace.fetch(wire.post()), 503, "not_ready")


async def test_a_break_leaves_other_streams_and_later_requests_alone(tailrace):
    _, steady_call, steady = await tailrace.begin_stream()
    await break_after(tailrace, [EVENT])
    steady_call.send(wire.chunked([EVENT]))
    await steady.read_to_end()

    assert (steady.body, steady.ending) == (EVENT, "complete")
    assert (await tailrace.relay(wire.post(), wire.response()))[1].status == 200


async def test_the_reset_for_an_http10_client_does_not_discard_what_it_has_yet_to_read(tailrace):
    _, call, response = await tailrace.begin_stream(wire.post(version="1.0"), receive_buffer=2**11)
    sent = EVENT * 1000
    call.send(wire.chunk(sent))
    call.close()
    await tailrace.request_line()
    await response.read_to_end()

    assert (response.ending, response.body.startswith(sent)) == ("reset", True)
    assert only_event(response.body[len(sent) :])[1]["error"]["code"] == "upstream_closed"
