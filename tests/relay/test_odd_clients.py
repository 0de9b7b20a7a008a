import pytest

from tests.support import wire
from tests.support.refusals import refusal_message
from tests.support.streams import CHAT, chat_events, request_body


async def test_an_absolute_target_whose_host_cannot_be_decoded_is_relayed_by_its_path(tailrace):
    call, response = await tailrace.relay(wire.get("http://xn--a/v1/other?x=1"), wire.response(b"{}"))
    assert (call.target, response.status) == ("/v1/other?x=1", 200)


async def test_leaving_behind_a_large_pipelined_upload_closes_the_workers_connection(tailrace):
    client, call = await tailrace.begin()
    await client.send(wire.post(body=bytes(3_000_000)))
    client.close()
    await call.wait_closed()
    assert await tailrace.verdict() == (None, "cancelled", "client_closed")


async def test_a_pipelined_upload_that_arrives_during_an_answer_is_served_next(tailrace):
    second = wire.post("/v1/other", body=bytes(100_000))
    client, call = await tailrace.begin(wire.get("/v1/other"))
    await client.send(second[:60_000])
    call.send(wire.response(b"{}"))
    assert (await client.read_response()).status == 200
    await client.send(second[60_000:])
    assert (await tailrace.worker.next_call()).body == bytes(100_000)


async def test_an_unframed_stream_that_closes_inside_an_event_is_a_break(tailrace):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
    _, call, response = await tailrace.begin_stream(wire.post("/v1/other"), head)
    call.send(b'data: {"hal')
    call.close()
    assert (await response.read_to_end()).ending == "closed"
    assert await tailrace.verdict() == (200, "truncated", "upstream_closed")


async def test_an_http10_answer_that_is_whole_when_its_request_is_ended_gets_no_reset(tailrace):
    _, call, response = await tailrace.begin_stream(wire.post(CHAT, request_body(), version="1.0"))
    call.send(*map(wire.chunk, chat_events()))
    call.close()
    assert (await response.read_to_end()).ending == "complete"
    assert await tailrace.verdict() == (200, "completed", None)


async def test_half_a_head_behind_pipelined_requests_times_out(start):
    tailrace = await start(BODY_TIMEOUT="200ms")
    client = await tailrace.send(wire.get("/health") * 2 + b"GET /health HTTP/1.1\r\nHo")
    assert [(await client.read_response()).status for _ in range(3)] == [200, 200, 408]


async def test_a_client_that_pipelines_faster_than_it_is_answered_is_closed(tailrace, worker):
    request = wire.post(body=b"x" * 1000)
    client = await tailrace.send(request * 3)
    for _ in range(2):
        call = await worker.next_call()
        await client.send(request * 60)
        await tailrace.admin("/livez")  # by its answer, tailrace has read those
        call.send(wire.response())
        assert (await client.read_response()).status == 200
    assert await client.is_closed_by_peer()


def with_host(host):
    return f"GET /v1/other HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()


@pytest.mark.parametrize("host", ["a b", "a\tb", "a/b", "user@a", "a:b", "a:1:2", "[::1", "bücher.example"])
async def test_a_host_that_is_none_is_refused(tailrace, worker, host):
    assert "Host" in await refusal_message(
        tailrace, await tailrace.fetch(with_host(host)), 400, "bad_request"
    )
    assert not worker.calls


@pytest.mark.parametrize(
    "host", ["", "gpu_1.example.:8080", "10.0.0.1", "[::1]:80", "%2Frun%2Ftailrace.sock"]
)
async def test_every_form_of_host_is_relayed(tailrace, host):
    call, _ = await tailrace.relay(with_host(host), wire.response())
    assert call.header("Host") == host
