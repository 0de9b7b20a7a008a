"""WebSocket upgrades are tunnelled; no other upgrade is."""

import asyncio
import random
import select

import pytest

from tests.support import wire
from tests.support.client import Client
from tests.support.refusals import refusal_message
from tests.support.waiting import until, within

KEY = [("Sec-WebSocket-Key", "AAECAwQFBgcICQoLDA0ODw=="), ("Sec-WebSocket-Version", "13")]
UPGRADE = [("Connection", "Upgrade"), ("Upgrade", "websocket")]
HANDSHAKE = wire.get("/v1/realtime?model=m", [*UPGRADE, *KEY])
SWITCHED = wire.response_head([*UPGRADE, ("Sec-WebSocket-Accept", "abc=")], "101 Switching Protocols")
FRAMES = bytes(range(256)) + b"\r\n\r\n"


async def open_tunnel(tailrace, **options):
    client, call, response = await tailrace.begin_stream(HANDSHAKE, SWITCHED, **options)
    assert response.status == 101
    return client, call


async def wait_tunnelled(call, expected):
    await until(lambda: len(call.after_request) >= len(expected), "the client's bytes to reach the worker")
    assert call.after_request == expected


@pytest.mark.parametrize(
    "upgrade",
    [UPGRADE, [("connection", "keep-alive, upgrade"), ("upgrade", "WebSocket")]],
    ids=["plain", "odd"],
)
async def test_the_handshake_passes_both_ways_and_then_any_bytes_do(tailrace, upgrade):
    client, call, response = await tailrace.begin_stream(wire.get("/v1/realtime", [*upgrade, *KEY]), SWITCHED)
    for side in (call, response):
        assert (side.header("Connection").lower(), side.header("Upgrade").lower()) == ("upgrade", "websocket")
    assert set(KEY) <= set(call.headers)
    assert (response.status, response.header("Sec-WebSocket-Accept")) == (101, "abc=")
    assert not response.values("Transfer-Encoding") + response.values("Content-Length")

    for count in (1, 2, 3):
        await client.send(FRAMES)
        await wait_tunnelled(call, FRAMES * count)
        call.send(FRAMES)
        assert await client.receive_exactly(len(FRAMES)) == FRAMES


async def test_bytes_right_behind_the_101_reach_the_client(tailrace):
    client, _, _ = await tailrace.begin_stream(HANDSHAKE, SWITCHED + FRAMES)
    assert await client.receive_exactly(len(FRAMES)) == FRAMES


async def test_early_client_bytes_are_held_until_the_101(tailrace):
    client, call = await tailrace.begin(HANDSHAKE + b"with the head, ")
    await client.send(b"and after it")
    assert not await within(0.05, lambda: call.after_request)
    call.send(SWITCHED)
    await wait_tunnelled(call, b"with the head, and after it")


@pytest.mark.parametrize("status", ["200 OK", "403 Forbidden"])
async def test_a_declined_upgrade_opens_no_way_round_the_gate(tailrace, worker, status):
    client, call = await tailrace.begin(HANDSHAKE + wire.post("/invocations"))
    call.send(wire.response(b"no", status=status))
    response = await client.read_response()

    assert (response.status, response.body) == (int(status[:3]), b"no")
    await tailrace.wait_idle()
    assert not worker.saw(b"/invocations")


@pytest.mark.parametrize(
    "request_bytes",
    [
        wire.get(
            headers=[("Connection", "Upgrade, HTTP2-Settings"), ("Upgrade", "h2c"), ("HTTP2-Settings", "AA")]
        ),
        wire.post(
            headers=[("Connection", "Upgrade, HTTP2-Settings"), ("Upgrade", "h2c"), ("HTTP2-Settings", "AA")]
        ),
        wire.get(headers=[("Connection", "Upgrade"), ("Upgrade", "tcp")]),
        wire.post(headers=UPGRADE),
        wire.request_head("POST", "/v1/other", [*UPGRADE, wire.JSON, wire.CHUNKED]) + wire.chunked([b"{}"]),
    ],
    ids=["h2c", "h2c with a body", "tcp", "websocket on a POST", "websocket on a chunked POST"],
)
async def test_other_upgrades_are_stripped_and_served_as_plain_requests(tailrace, request_bytes):
    call, response = await tailrace.relay(request_bytes, wire.response())
    assert not call.values("Upgrade") + call.values("HTTP2-Settings")
    assert "upgrade" not in (call.header("Connection") or "").lower()
    assert call.body == (b"{}" if call.method == "POST" else b"")
    assert response.status == 200


@pytest.mark.parametrize("leave", [Client.fin, Client.reset], ids=["fin", "reset"])
@pytest.mark.parametrize("phase", ["handshake", "open", "paused"])
async def test_a_client_that_leaves_closes_the_tunnel(tailrace, phase, leave):
    client, call = await tailrace.begin(HANDSHAKE, receive_buffer=2**14)
    if phase != "handshake":
        call.send(SWITCHED)
        await client.read_head()
    if phase == "paused":
        await call.flood(frame=bytes)
    leave(client)

    assert await within(0.1, lambda: call.closed)
    await tailrace.request_line(path="/v1/realtime")


async def test_a_worker_that_closes_ends_the_tunnel_after_its_last_bytes(tailrace):
    client, call = await open_tunnel(tailrace, receive_buffer=2**14)
    sent = await call.flood(frame=bytes)
    call.close()

    assert await client.receive_exactly(len(sent)) == sent
    assert await client.receive() == b""
    line = await tailrace.request_line()
    assert (line["status"], line["outcome"], line["bytes_out"]) == (101, "completed", len(sent))


async def test_the_clients_last_bytes_reach_the_worker_before_the_close(tailrace):
    client, call = await open_tunnel(tailrace)
    await client.send(FRAMES)
    client.fin()
    await call.wait_closed()
    assert call.after_request == FRAMES


async def test_a_stalled_websocket_client_is_cut(start):
    tailrace = await start(CLIENT_STALL_TIMEOUT="100ms")
    _, call = await open_tunnel(tailrace, receive_buffer=2**14)
    await call.flood(frame=bytes)
    await call.wait_closed()
    assert await tailrace.verdict() == (101, "timed_out", "client_stall")


@pytest.mark.parametrize("switched", [True, False], ids=["open", "before the 101"])
async def test_a_worker_that_takes_nothing_pauses_the_client(tailrace, switched):
    client, call = await (open_tunnel(tailrace) if switched else tailrace.begin(HANDSHAKE))
    call.transport.pause_reading()
    upload = random.Random(3).randbytes(2**20) * 24
    async with asyncio.TaskGroup() as tasks:
        sending = tasks.create_task(client.send(upload))
        taken_at_once = await within(0.2, sending.done)
        call.transport.resume_reading()
        if not switched:
            call.send(SWITCHED)

    assert not taken_at_once
    await until(lambda: len(call.raw) >= len(upload), "the upload to reach the worker")
    await wait_tunnelled(call, upload)


async def test_a_quiet_tunnel_outlives_the_timeouts_of_a_request(start):
    tailrace = await start(BODY_TIMEOUT="100ms", CLIENT_STALL_TIMEOUT="100ms")
    _, call = await open_tunnel(tailrace)
    assert not await within(0.2, lambda: call.closed)


async def test_a_tunnel_needs_a_slot_and_holds_it_until_it_closes(start):
    tailrace = await start(MAX_INFLIGHT=1, MAX_QUEUE=0)
    client, _ = await open_tunnel(tailrace)
    for request in (HANDSHAKE, wire.post()):
        await refusal_message(tailrace, await tailrace.fetch(request), 503, "overloaded")
    client.close()
    await tailrace.wait_idle()
    await open_tunnel(tailrace)


async def test_a_tunnel_obeys_the_routes(tailrace, worker):
    await refusal_message(tailrace, await tailrace.fetch(wire.get("/ws", [*UPGRADE, *KEY])), 404, "route")
    assert not worker.calls


@pytest.mark.parametrize("size", [2, 1_000_000])
async def test_a_body_that_follows_an_offer_of_h2c_arrives_whole(tailrace, worker, size):
    """Java's HttpClient sends every plain POST in this way."""
    request = wire.post(body=b" " * size, headers=[("Connection", "Upgrade"), ("Upgrade", "h2c")])
    client = await tailrace.send(request[:-1])
    await tailrace.wait_metric("tailrace_body_bytes", size - 1)
    await client.send(request[-1:])
    assert (await worker.next_call()).body == b" " * size


async def fill_and_close(client, call):
    """Sends until nothing more is taken on the way to a worker that does not read. Returns what was sent."""
    call.transport.pause_reading()
    piece, sent = random.Random(5).randbytes(2**16), b""
    while await within(0.1, lambda: select.select([], [client.sock], [], 0)[1]):
        sent += piece[: client.sock.send(piece)]
    client.fin()
    return sent


@pytest.mark.parametrize("worker", ["unix", "tcp"], indirect=True)
async def test_a_slow_worker_gets_all_that_the_client_sent_before_it_closed(start):
    tailrace = await start(BODY_TIMEOUT="100ms")  # for frequent sweeps
    client, call = await open_tunnel(tailrace)
    sent = await fill_and_close(client, call)
    while not call.closed:
        # One read for each sweep, so that the close is seen while much is still on its way.
        before = len(call.raw)
        call.transport.resume_reading()
        while len(call.raw) == before and not call.closed:
            await asyncio.sleep(0)
        if not call.closed:
            call.transport.pause_reading()
            await asyncio.sleep(0.03)  # longer than a sweep's period
    assert call.after_request == sent
    assert await tailrace.verdict() == (101, "completed", None)


async def test_a_worker_that_never_takes_a_closed_clients_bytes_frees_the_slot(start):
    tailrace = await start(CLIENT_STALL_TIMEOUT="200ms")
    client, call = await open_tunnel(tailrace)
    call.transport.pause_reading()
    await client.send(bytes(300_000))
    client.fin()
    await tailrace.request_line()
    call.transport.resume_reading()
