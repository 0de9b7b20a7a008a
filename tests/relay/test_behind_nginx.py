"""A real nginx in front, with its default HTTP/1.0 hop and with HTTP/1.1."""

import pytest

from tests.support import wire
from tests.support.client import fetch
from tests.support.fake_worker import FakeWorker
from tests.support.nginx import nginx
from tests.support.streams import CHAT, chat_events, request_body

HOPS = {"default": "", "http11": 'proxy_http_version 1.1; proxy_set_header Connection "";'}


@pytest.fixture(params=HOPS)
async def stream(request, tailrace, worker, socket_dir):
    """A chat stream through nginx whose first event has arrived: its client, call and response."""
    async with nginx(socket_dir, [tailrace.address], HOPS[request.param]) as address:
        client = await tailrace.connect(address)
        await client.send(wire.post(CHAT, request_body()))
        call = await worker.next_call()
        call.send(wire.STREAM_HEAD, wire.chunk(chat_events()[0]))
        response = await client.read_head()
        assert await response.read_body(len(chat_events()[0])) == chat_events()[0]
        yield client, call, response


async def test_events_pass_one_by_one_and_the_stream_ends_cleanly(tailrace, stream):
    _, call, response = stream
    sent, *rest = chat_events()
    for event in rest:
        call.send(wire.chunk(event))
        sent += event
        assert await response.read_body(len(sent)) == sent
    call.send(wire.LAST_CHUNK)
    await response.read_to_end()

    assert (call.version, call.body) == ("1.1", request_body())
    assert (response.body, response.ending) == (sent, "complete")
    assert await tailrace.verdict() == (200, "completed", None)


async def test_a_break_between_events_reaches_the_client_as_an_error_and_a_cut(stream):
    _, call, response = stream
    call.close()
    await response.read_to_end()
    assert response.ending in ("closed", "reset")
    assert b'"upstream_closed"' in response.body


async def test_a_break_inside_an_event_reaches_the_client_as_a_cut(stream):
    _, call, response = stream
    call.send(wire.chunk(b'data: {"half'))
    call.close()
    assert (await response.read_to_end()).ending in ("closed", "reset")


async def test_a_client_that_leaves_nginx_closes_the_workers_connection(tailrace, stream):
    client, call, _ = stream
    client.close()
    await call.wait_closed()
    assert await tailrace.verdict() == (200, "cancelled", "client_closed")


async def test_nginx_retries_our_503_but_not_a_request_that_the_worker_saw(start, worker, socket_dir):
    tailrace = await start(MAX_INFLIGHT=1, MAX_QUEUE=0)
    retry = "proxy_next_upstream error http_503 non_idempotent;"

    async def break_off(call):
        call.close()

    async with FakeWorker(str(socket_dir / "spare.sock")) as spare:
        spare.script = wire.response(b"from the spare")
        servers = [f"{tailrace.address} max_fails=0", f"{spare.url} backup"]
        async with nginx(socket_dir, servers, retry) as address:
            holder, _ = await tailrace.begin()
            assert (await fetch(address, wire.post())).body == b"from the spare"
            holder.close()
            await tailrace.wait_idle()

            worker.script = break_off
            assert (await fetch(address, wire.post())).status == 502
            assert len(spare.calls) == 1
