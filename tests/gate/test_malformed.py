"""Bad input gets a JSON error and one log line, and disturbs no other stream."""

import asyncio
import json
import tracemalloc

import pytest

from tests.support import wire
from tests.support.refusals import refusal_message
from tests.support.waiting import within

EVENT = b"data: 1\n\n"


def posting(*headers, body=b"", version="1.1"):
    return wire.request_head("POST", "/v1/other", [wire.JSON, *headers], version) + body


MALFORMED = {
    "length then chunked": posting(("Content-Length", 5), wire.CHUNKED, body=wire.LAST_CHUNK),
    "chunked then length": posting(wire.CHUNKED, ("Content-Length", 5), body=wire.LAST_CHUNK),
    "two lengths": posting(("Content-Length", 2), ("Content-Length", 3), body=b"{} "),
    "two equal lengths": posting(("Content-Length", 2), ("Content-Length", 2), body=b"{}"),
    "a list of lengths": posting(("Content-Length", "2, 3"), body=b"{} "),
    "a negative length": posting(("Content-Length", -1)),
    "a signed length": posting(("Content-Length", "+2"), body=b"{}"),
    "a length in words": posting(("Content-Length", "two"), body=b"{}"),
    "a length of 5000 digits": posting(("Content-Length", "9" * 5000)),
    "an unknown coding": posting(("Transfer-Encoding", "zip"), body=b"{}"),
    "a coding under chunked": posting(("Transfer-Encoding", "gzip, chunked"), body=wire.chunked([b"{}"])),
    "chunked twice": posting(wire.CHUNKED, wire.CHUNKED, body=wire.LAST_CHUNK),
    "chunked in HTTP/1.0": posting(wire.CHUNKED, body=wire.chunked([b"{}"]), version="1.0"),
    "a bad chunk size": posting(wire.CHUNKED, body=b"zz\r\n{}\r\n0\r\n\r\n"),
    "a chunk past its size": posting(wire.CHUNKED, body=b"1\r\n{}\r\n0\r\n\r\n"),
    "no request line": b"hello there\r\n\r\n",
    "a TLS hello": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03" + bytes(range(64)),
    "the HTTP/2 preface": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "an unknown version": wire.get(version="7.3"),
    "a space in the target": wire.get("/v1/two words"),
    "a control byte in the target": wire.get("/v1/a\x01b"),
    "unescaped bytes in the target": wire.get("/v1/caf\xc3\xa9\xff"),
    "a relative target": wire.get("v1/other"),
    "a broken absolute target": wire.get("http://[localhost/v1/other"),
    "a port that is no number": wire.get("http://localhost:port/v1/other"),
    "a header without a colon": b"GET /v1/other HTTP/1.1\r\nHost: localhost\r\nno colon\r\n\r\n",
    "a space before the colon": wire.get(headers=[("X-Name ", "1")]),
    "a folded header": wire.get(headers=[("X-Name", "1\r\n 2")]),
    "a NUL in a header": wire.get(headers=[("X-Name", "a\x00b")]),
    "a bare CR in a header": wire.get(headers=[("X-Name", "a\rX-Other: b")]),
    "two hosts": wire.get(headers=[("Host", "other.test")]),
    "no host": b"GET /v1/other HTTP/1.1\r\n\r\n",
}


@pytest.mark.parametrize("name", MALFORMED)
async def test_a_malformed_request_gets_a_400_and_harms_nobody(tailrace, worker, name):
    _, call, bystander = await tailrace.begin_stream()
    worker.script = wire.response()
    await refusal_message(tailrace, await tailrace.fetch(MALFORMED[name]), 400, "bad_request")
    call.send(wire.chunked([EVENT]))
    await bystander.read_to_end()

    assert (bystander.body, bystander.ending) == (EVENT, "complete")
    assert worker.calls == [call]
    await tailrace.request_line(outcome="completed")
    assert len(tailrace.log.find(event="request")) == 2


async def test_nothing_more_is_read_from_a_connection_with_ambiguous_framing(tailrace, worker):
    for name in ("length then chunked", "two lengths", "chunked in HTTP/1.0", "a coding under chunked"):
        client = await tailrace.connect()
        assert (await client.ask(MALFORMED[name] + wire.get("/v1/behind"))).status == 400
        assert await client.is_closed_by_peer(), name
    assert not worker.calls


async def test_a_chunked_upload_that_goes_wrong_later_gets_a_400(tailrace, worker):
    client = await tailrace.send(posting(wire.CHUNKED, body=wire.chunk(b"{}")))
    await tailrace.wait_metric("tailrace_body_bytes", 2)
    await refusal_message(tailrace, await client.ask(b"zz\r\n"), 400, "bad_request")
    assert await client.is_closed_by_peer()
    assert len(tailrace.log.find(event="request")) == 1
    assert not worker.calls


@pytest.mark.parametrize(
    "headers",
    [
        [("Authorization", "Bearer SECRET" + "x" * 300_000)],
        [(f"X-{number}", "SECRET") for number in range(5000)],
    ],
    ids=["one huge", "very many"],
)
async def test_an_oversized_head_gets_a_431_that_quotes_none_of_it(tailrace, headers):
    response = await tailrace.fetch(wire.get(headers=headers))
    assert "SECRET" not in await refusal_message(tailrace, response, 431, "bad_request")
    assert "SECRET" not in json.dumps(tailrace.log.lines)


async def test_garbage_behind_a_running_request_does_not_break_into_its_stream(tailrace):
    client, call, response = await tailrace.begin_stream()
    await client.send(b"hello there\r\n\r\n")
    await call.send_apart([wire.chunk(EVENT), wire.chunk(EVENT), wire.LAST_CHUNK])
    await response.read_to_end()

    assert (response.body, response.ending) == (EVENT * 2, "complete")
    await refusal_message(tailrace, await client.read_response(), 400, "bad_request")


@pytest.mark.parametrize(
    "request_bytes",
    [wire.request_head("CONNECT", "localhost:1"), wire.request_head("OPTIONS", "*")],
    ids=["CONNECT", "OPTIONS *"],
)
async def test_a_target_that_is_no_path_is_refused(tailrace, worker, request_bytes):
    response = await tailrace.fetch(request_bytes)
    reason = {400: "bad_request", 404: "route"}[response.status]
    await refusal_message(tailrace, response, response.status, reason)
    assert not worker.calls


async def test_a_request_sent_byte_by_byte_is_as_good_as_a_whole_one(tailrace, worker):
    worker.script = wire.response()
    client = await tailrace.connect()
    for byte in b"\r\n" + posting(wire.CHUNKED, body=wire.chunked([b"[1", b"]"])):
        await client.send(bytes([byte]))
        await asyncio.sleep(0)
    assert (await client.read_response()).status == 200
    assert worker.calls[0].body == b"[1]"


async def test_a_huge_head_behind_a_running_request_is_not_held_in_memory(tailrace):
    client, _, _ = await tailrace.begin_stream()
    huge = wire.get(headers=[(f"X-{number}", "x" * 60_000) for number in range(200)])[:-2]
    tracemalloc.start()
    try:
        sending = asyncio.create_task(client.send(huge))
        await within(0.2, sending.done)
        held, _ = tracemalloc.get_traced_memory()
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
    finally:
        tracemalloc.stop()
    assert held < 2**20
