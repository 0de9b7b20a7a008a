"""A client that leaves stops the generation."""

import asyncio

import pytest

from tests.support import wire
from tests.support.client import Client
from tests.support.streams import CHAT, chat_events, request_body
from tests.support.waiting import within

either_way = pytest.mark.parametrize("leave", [Client.fin, Client.reset], ids=["fin", "reset"])
STREAMING = wire.post(CHAT, request_body())
CANCELLED = ("cancelled", "client_closed")


async def waiting_for_the_head(tailrace):
    return await tailrace.begin(STREAMING)


async def silent_prefill(tailrace):
    return (await tailrace.begin_stream(STREAMING))[:2]


async def mid_stream(tailrace, request=STREAMING):
    client, call, response = await tailrace.begin_stream(request)
    call.send(wire.chunk(chat_events()[0]))
    await response.read_body(1)
    return client, call


async def mid_stream_in_http10(tailrace):
    return await mid_stream(tailrace, wire.post(CHAT, request_body(), version="1.0"))


async def with_a_request_pipelined_behind(tailrace):
    return await mid_stream(tailrace, STREAMING + wire.post(body=b'"pipelined"'))


async def with_a_long_pipeline_behind(tailrace):
    return await mid_stream(tailrace, STREAMING + wire.post(body=b'"pipelined"') * 100)


async def paused(tailrace):
    client, call, _ = await tailrace.begin_stream(receive_buffer=2**14)
    await call.flood()
    return client, call


async def not_streaming(tailrace):
    return await tailrace.begin(wire.post(CHAT, request_body(stream=False)))


async def after_a_large_upload(tailrace):
    return await tailrace.begin(wire.post(body=b" " * 2_000_000))


async def half_a_plain_answer(tailrace):
    return (await tailrace.begin_stream(wire.get(), wire.response(b"[1, 2]")[:-3]))[:2]


@either_way
@pytest.mark.parametrize(
    "phase",
    [
        waiting_for_the_head,
        silent_prefill,
        mid_stream,
        mid_stream_in_http10,
        with_a_request_pipelined_behind,
        with_a_long_pipeline_behind,
        paused,
        not_streaming,
        after_a_large_upload,
        half_a_plain_answer,
    ],
)
async def test_leaving_closes_the_workers_connection_within_100_ms(tailrace, worker, phase, leave):
    client, call = await phase(tailrace)
    assert not call.closed
    leave(client)

    assert await within(0.1, lambda: call.closed)
    assert (await tailrace.verdict())[1:] == CANCELLED
    await tailrace.wait_idle()
    assert not worker.saw(b"pipelined")


@pytest.mark.parametrize("worker", ["tcp"], indirect=True)
@pytest.mark.parametrize("leave", [Client.fin, Client.close], ids=["fin", "close"])
@pytest.mark.parametrize("phase", [silent_prefill, paused])
async def test_leaving_a_unix_socket_closes_a_tcp_workers_connection(start, socket_dir, phase, leave):
    tailrace = await start(LISTEN=f"unix:{socket_dir}/in.sock")
    client, call = await phase(tailrace)
    leave(client)

    assert await within(0.1, lambda: call.closed)
    assert (await tailrace.verdict())[1:] == CANCELLED


@either_way
async def test_leaving_frees_a_request_that_the_worker_has_not_read_yet(tailrace, worker, leave):
    worker.reads_bodies = False
    client, call = await tailrace.begin(wire.post(body=b" " * 4_000_000))
    leave(client)
    assert (await tailrace.verdict())[1:] == CANCELLED
    call.transport.resume_reading()

    await call.wait_closed()
    assert len(call.body) < 4_000_000


@either_way
@pytest.mark.parametrize(
    "start_of_upload",
    [
        wire.post("/v1/upload", b" " * 2000)[:-1000],
        wire.request_head("POST", "/v1/upload", [wire.JSON, wire.CHUNKED]) + wire.chunk(b" " * 1000),
    ],
    ids=["length", "chunks"],
)
async def test_a_client_that_leaves_while_uploading_never_reaches_the_worker(
    tailrace, worker, start_of_upload, leave
):
    client = await tailrace.send(start_of_upload)
    await tailrace.wait_metric("tailrace_body_bytes", 1000)
    leave(client)

    assert await tailrace.verdict() == (None, *CANCELLED)
    await tailrace.wait_idle()
    assert not worker.saw(b"/v1/upload")


@either_way
async def test_a_client_that_leaves_the_queue_never_reaches_the_worker(start, worker, leave):
    tailrace = await start(MAX_INFLIGHT=1)
    _, running = await tailrace.begin()
    leaver = await tailrace.send(wire.post("/v1/leaver"))
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    await tailrace.send(wire.post("/v1/stayer"))
    await tailrace.wait_metric("tailrace_requests_queued", 2)
    leave(leaver)
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    running.send(wire.response())

    assert (await worker.next_call()).target == "/v1/stayer"
    assert await tailrace.verdict(path="/v1/leaver") == (None, *CANCELLED)
    assert not worker.saw(b"/v1/leaver")


async def test_a_slot_handed_to_a_client_just_as_it_leaves_is_not_lost(start):
    tailrace = await start(MAX_INFLIGHT=1)
    for turns in range(6):
        _, running = await tailrace.begin()
        leaver = await tailrace.send(wire.post())
        await tailrace.wait_metric("tailrace_requests_queued", 1)
        running.send(wire.response())
        for _ in range(turns):
            await asyncio.sleep(0)
        leaver.reset()
        await tailrace.request_line(2 * turns + 2)
        await tailrace.wait_idle()
        tailrace.worker.skip_calls()


async def test_leaving_after_the_whole_answer_is_not_a_cancellation(tailrace):
    client, call = await tailrace.begin(STREAMING)
    call.send(wire.STREAM_HEAD, wire.chunked(chat_events()))
    await client.read_response()
    client.reset()
    assert await tailrace.verdict() == (200, "completed", None)
