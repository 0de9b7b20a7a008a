"""What the worker receives."""

import gzip
import random

import pytest

from tests.support import wire
from tests.support.streams import CHAT, chat_events, request_body
from tests.support.waiting import within

OK = wire.response()
EVERY_BYTE = bytes(range(256))
OWN_TO_A_HOP = ("connection", "content-length", "transfer-encoding", "x-request-id")


@pytest.mark.parametrize("worker", ["unix", "tcp"], indirect=True)
@pytest.mark.parametrize("listen", ["unix", "tcp"])
async def test_a_stream_is_relayed_over_tcp_or_a_unix_socket_on_either_side(start, socket_dir, listen):
    tailrace = await start(LISTEN=f"unix:{socket_dir}/in.sock" if listen == "unix" else "127.0.0.1:0")
    answer = wire.STREAM_HEAD + wire.chunked(chat_events())
    call, response = await tailrace.relay(wire.post(CHAT, request_body()), answer)

    assert call.body == request_body()
    assert (response.body, response.ending) == (b"".join(chat_events()), "complete")
    assert await tailrace.verdict() == (200, "completed", None)


async def test_every_standard_method_passes_with_and_without_a_body(tailrace):
    for method in ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE"):
        for body, headers in ((b"", []), (b"[1]", [wire.JSON, ("Content-Length", 3)])):
            call, response = await tailrace.relay(
                wire.request_head(method, "/v1/other", headers) + body, wire.response(b"")
            )
            assert (call.method, call.body, call.after_request, response.status) == (method, body, b"", 200)


@pytest.mark.parametrize(
    "target",
    [
        "/v1/completions?stream=true",
        "/v1/other?",
        "/v1/other?b=2&a=%2f%2F+%20&a=&&c=/../x//y",
        "/v1/other?broken=%zz%",
        "/v1/models/org/model-1.5:latest@main",
        "/v1/files/caf%C3%a9%20%7Ename;v=1",
    ],
)
async def test_the_target_is_not_normalised(tailrace, target):
    call, _ = await tailrace.relay(wire.get(target), OK)
    assert call.raw.startswith(f"GET {target} HTTP/1.1\r\n".encode())


async def test_request_headers_keep_order_case_repeats_and_bytes(tailrace):
    headers = [
        ("x-lower", "a"),
        ("X-Twice", "1"),
        ("hOsT", "models.test:8080"),
        ("AUTHORIZATION", "Bearer abc"),
        ("x-twice", "2"),
        ("X-Empty", ""),
        ("X-Bytes", "caf\xe9 \xff\xc3\xa9"),
        ("X-Inner-Space", "a  \t b"),
        ("Accept-Encoding", "br, zstd"),
        ("X-Forwarded-For", "192.0.2.1"),
    ]
    call, _ = await tailrace.relay(wire.head("GET /v1/other HTTP/1.1", headers), OK)
    assert call.headers_without(*OWN_TO_A_HOP) == headers


async def test_a_header_as_long_as_a_large_token_passes(tailrace):
    token = "Bearer " + "t" * 16_000
    call, _ = await tailrace.relay(wire.get(headers=[("Authorization", token)]), OK)
    assert call.header("Authorization") == token


async def test_hop_by_hop_request_headers_stop_here(tailrace):
    headers = [
        ("Connection", "keep-alive, X-First"),
        ("connection", "x-second"),
        ("Keep-Alive", "timeout=5"),
        ("Proxy-Connection", "keep-alive"),
        ("Proxy-Authorization", "Basic abc"),
        ("TE", "trailers"),
        ("x-first", "1"),
        ("X-Second", "2"),
        ("X-Kept", "3"),
    ]
    call, _ = await tailrace.relay(wire.get(headers=headers), OK)
    assert call.headers_without(*OWN_TO_A_HOP) == [("Host", "localhost"), ("X-Kept", "3")]
    assert call.header("Connection") in (None, "close")


async def test_naming_the_framing_in_connection_does_not_unframe_the_body(tailrace):
    inner = wire.get("/invocations")
    call, _ = await tailrace.relay(
        wire.post(body=inner, headers=[("Connection", "Content-Length, Host")]), OK
    )
    assert (call.body, call.after_request) == (inner, b"")


async def test_the_workers_api_key_is_never_added_to_a_clients_request(start):
    tailrace = await start(WORKER_API_KEY="probe-only-key")
    call, _ = await tailrace.relay(wire.post(), OK)
    assert b"probe-only-key" not in call.raw


async def test_an_http10_request_without_host_reaches_the_worker_as_http11(tailrace):
    call, response = await tailrace.relay(b"GET /v1/other HTTP/1.0\r\n\r\n", OK)
    assert call.version == "1.1"
    assert call.header("Host")
    assert (response.status, response.body) == (200, b"{}")


@pytest.mark.parametrize("request_id", ["a", "req_01:AB/c-d", "!~" * 64])
async def test_a_good_request_id_goes_both_ways(tailrace, request_id):
    call, response = await tailrace.relay(wire.get(headers=[("x-request-id", request_id)]), OK)
    assert call.header("X-Request-Id") == response.header("X-Request-Id") == request_id
    assert (await tailrace.request_line())["request_id"] == request_id


async def test_a_missing_or_unfit_request_id_is_replaced_by_a_new_one(tailrace):
    made = set()
    unfit = [None, None, "", "x" * 129, "two words", "tab\there", "caf\xe9"]
    for given in unfit:
        call, response = await tailrace.relay(
            wire.get(headers=[("X-Request-Id", given)] * (given is not None)), OK
        )
        request_id = response.header("X-Request-Id")
        assert call.header("X-Request-Id") == request_id != given
        assert 1 <= len(request_id) <= 128
        assert all("!" <= character <= "~" for character in request_id)
        await tailrace.request_line(request_id=request_id)
        made.add(request_id)
    assert len(made) == len(unfit)


async def test_a_request_id_that_the_worker_echoes_is_not_doubled(tailrace):
    echoed = [("x-request-id", "mine")]
    _, response = await tailrace.relay(wire.get(headers=echoed), wire.response(headers=echoed))
    assert response.values("X-Request-Id") == ["mine"]


async def test_multipart_audio_passes_untouched(tailrace):
    audio = random.Random(1).randbytes(3_000_000)
    body = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + audio + b"\r\n--b--\r\n"
    request = wire.post("/v1/audio/transcriptions", body, content_type="multipart/form-data; boundary=b")
    call, response = await tailrace.relay(request, OK)
    assert call.body == body
    assert call.header("Content-Type") == "multipart/form-data; boundary=b"
    assert response.status == 200


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(b"{}", mtime=0)),
        ("gzip", b"not gzip"),
        ("br", EVERY_BYTE),
        ("zstd", EVERY_BYTE),
    ],
    ids=["gzip", "broken gzip", "br", "zstd"],
)
async def test_a_compressed_upload_stays_compressed(tailrace, encoding, body):
    call, _ = await tailrace.relay(wire.post(CHAT, body, [("Content-Encoding", encoding)]), OK)
    assert (call.header("Content-Encoding"), call.body) == (encoding, body)


@pytest.mark.parametrize(
    "body",
    [b"", b"{not json", EVERY_BYTE, b"[" * 100_000, b'{"stream": NaN, "model": "\\ud800"}'],
    ids=["empty", "broken", "binary", "deep", "odd"],
)
async def test_a_body_that_is_not_good_json_is_the_workers_to_judge(tailrace, body):
    call, response = await tailrace.relay(wire.post(CHAT, body), wire.response(status="400 Bad Request"))
    assert (call.body, response.status, response.body) == (body, 400, b"{}")


async def test_a_chunked_upload_arrives_whole_with_one_framing(tailrace, worker):
    client = await tailrace.send(wire.request_head("POST", "/v1/other", [wire.JSON, wire.CHUNKED]))
    for piece in (b"3;note=x\r\nab", b"c\r", b"\n", wire.chunk(EVERY_BYTE), b"0\r\nX-Sum: 1\r\n", b"\r\n"):
        await client.send(piece)
    call = await worker.next_call()

    assert (call.body, call.after_request) == (b"abc" + EVERY_BYTE, b"")
    assert len(call.values("Content-Length") + call.values("Transfer-Encoding")) == 1


@pytest.mark.parametrize("spelling", ["100-continue", "100-Continue"])
async def test_expect_continue_is_answered_before_the_body_is_sent(tailrace, worker, spelling):
    client = await tailrace.send(wire.post(body=b"[1]", headers=[("Expect", spelling)])[:-3])
    go_on = b"HTTP/1.1 100 Continue\r\n\r\n"
    assert await client.receive_exactly(len(go_on)) == go_on
    await client.send(b"[1]")
    call = await worker.next_call()
    call.send(go_on, OK)
    response = await client.read_response()

    assert call.body == b"[1]"
    assert (response.status, response.body) == (200, b"{}")


async def test_an_http10_client_is_sent_no_interim_response(tailrace):
    request = wire.post(headers=[("Expect", "100-continue")], version="1.0")
    _, response = await tailrace.relay(request, wire.response_head(status="103 Early Hints") + OK)
    assert (response.interim, response.status) == ([], 200)


async def test_an_answer_sent_before_the_upload_was_read_reaches_the_client(tailrace, worker):
    worker.reads_bodies = False
    client, call = await tailrace.begin(wire.post(body=b" " * 4_000_000))
    call.send(wire.response(b'{"no": 1}', status="401 Unauthorized"))
    response = await client.read_response()
    call.transport.resume_reading()

    assert (response.status, response.body, response.ending) == (401, b'{"no": 1}', "complete")


@pytest.mark.parametrize("worker", ["unix", "tcp"], indirect=True)
async def test_an_early_answer_reaches_the_client_though_the_worker_closes_on_the_upload(tailrace, worker):
    """As vLLM does with a wrong API key and a large image."""

    async def refuse_and_close(call):
        call.send(wire.response(status="401 Unauthorized"))
        call.close()

    worker.reads_bodies = False
    worker.script = refuse_and_close
    response = await tailrace.fetch(wire.post(body=b" " * 8_000_000))
    assert (response.status, response.body, response.ending) == (401, b"{}", "complete")


async def test_keep_alive_serves_many_requests_each_on_its_own_worker_connection(tailrace, worker):
    client = await tailrace.connect()
    answers = [
        (wire.response(b"[1]"), b"[1]"),
        (wire.STREAM_HEAD + wire.chunked([b"data: 1\n\n"]), b"data: 1\n\n"),
        (wire.response_head(status="204 No Content"), b""),
        (wire.response(b"[2]", [("Connection", "close")], "500 Oops"), b"[2]"),
        (OK, b"{}"),
    ]
    for worker.script, body in answers:
        response = await client.ask(wire.post())
        assert (response.body, response.ending) == (body, "complete")
    assert [call.after_request for call in worker.calls] == [b""] * len(answers)


@pytest.mark.parametrize(
    "request_bytes",
    [wire.get(headers=[("Connection", "close")]), wire.get(version="1.0")],
    ids=["1.1", "1.0"],
)
async def test_a_client_that_does_not_want_keep_alive_is_closed_after_its_answer(
    tailrace, worker, request_bytes
):
    worker.script = OK
    client = await tailrace.connect()
    assert (await client.ask(request_bytes)).body == b"{}"
    assert await client.receive() == b""


async def test_an_http10_stream_ends_by_closing_even_with_keep_alive(tailrace):
    request = wire.post(headers=[("Connection", "keep-alive")], version="1.0")
    _, response = await tailrace.relay(request, wire.STREAM_HEAD + wire.chunked([b"data: 1\n\n"]))
    assert (response.body, response.ending) == (b"data: 1\n\n", "complete")
    assert "keep-alive" not in (response.header("Connection") or "").lower()


async def test_pipelined_requests_are_answered_in_order_and_never_interleaved(tailrace, worker):
    client, first = await tailrace.begin(
        wire.post(body=b"[0]") + wire.post(body=b"[1]") + wire.get("/v1/last")
    )
    worker.script = wire.response(b"later")
    first.send(wire.STREAM_HEAD, wire.chunk(b"data: 1\n\n"))
    await within(0.03, lambda: len(worker.calls) > 1)
    first.send(wire.chunked([b"data: 2\n\n"]))

    bodies = [(await client.read_response()).body for _ in range(3)]
    assert bodies == [b"data: 1\n\ndata: 2\n\n", b"later", b"later"]
    assert [call.body for call in worker.calls] == [b"[0]", b"[1]", b""]


async def test_a_long_pipeline_loses_no_request(tailrace, worker):
    async def echo(call):
        call.send(wire.response(call.target.encode()))

    worker.script = echo
    targets = [f"/v1/other?{number}" for number in range(100)]
    client = await tailrace.send(b"".join(map(wire.get, targets)))
    assert [(await client.read_response()).body.decode() for _ in targets] == targets
