"""A connection to the worker is used again within a second of a whole answer, and only then."""

import socket

import pytest

from proxy.relay import attempt, pool
from proxy.runtime.address import TcpAddress
from tests.support import wire
from tests.support.fake_worker import flood_event
from tests.support.streams import CHAT, chat_events, request_body
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("worker", ["unix", "tcp"], indirect=True)
STREAM = wire.STREAM_HEAD + wire.chunked(chat_events(["word"] * 60))


@pytest.fixture
def short_trial(monkeypatch):
    monkeypatch.setattr(pool, "TRIAL_S", 0)


async def begin_on_a_used_connection(tailrace, request=None):
    """By then, both kinds of answer have had their trial."""

    async def was_reused():
        client, call = await tailrace.begin(request)
        if call.is_reused:
            return client, call
        call.send(wire.response())
        await client.read_response()
        return None

    client, call = await tailrace.begin()
    call.send(STREAM)
    await client.read_response()
    await call.wait_closed()
    return await until(was_reused, "a connection to be used again")


async def test_answers_of_every_framing_share_a_connection(short_trial, tailrace):
    client, call = await begin_on_a_used_connection(tailrace)
    call.send(wire.response())
    await client.read_response()
    for answer in (STREAM, wire.response(b"[1]"), wire.response(b""), STREAM):
        client, call = await tailrace.begin(wire.post(CHAT, request_body()))
        await call.send_apart(answer.splitlines(keepends=True) if answer != STREAM else stream_in_chunks())
        assert (call.is_reused, (await client.read_response()).ending) == (True, "complete")
    await call.wait_closed()


def stream_in_chunks():
    return [wire.STREAM_HEAD, *map(wire.chunk, chat_events(["word"] * 60)), wire.LAST_CHUNK]


@pytest.mark.parametrize(
    "answer",
    [
        wire.response(headers=[("Connection", "close")]),
        wire.response().replace(b"HTTP/1.1", b"HTTP/1.0"),
        wire.response(status="401 Unauthorized"),
        wire.response() + b"HTTP/1.1 200 Stray\r\nContent-Length: 0\r\n\r\n",
        STREAM + b"stray",
    ],
    ids=["close", "http 1.0", "error", "stray answer", "stray bytes"],
)
async def test_a_connection_in_doubt_is_not_used_again(short_trial, tailrace, answer):
    client, call = await begin_on_a_used_connection(tailrace)
    call.send(answer)
    await client.read_response()
    _, following = await tailrace.begin()
    assert following.transport is not call.transport


async def test_a_client_that_leaves_closes_a_used_connection(short_trial, tailrace):
    client, call = await begin_on_a_used_connection(tailrace, wire.post(CHAT, request_body()))
    call.send(wire.STREAM_HEAD)
    await client.read_head()
    client.close()
    await call.wait_closed()
    assert call.transport.is_closing()


@pytest.mark.parametrize("how", ["close", "reset"])
async def test_a_request_that_is_lost_on_a_used_connection_is_no_503_and_is_not_repeated(
    short_trial, tailrace, worker, how
):
    client, call = await begin_on_a_used_connection(tailrace)
    getattr(call, how)()
    assert ((await client.read_response()).status, worker.calls[-1]) == (502, call)
    worker.script = wire.response()
    for _ in range(4):
        await tailrace.fetch(wire.post())
        assert not worker.calls[-1].is_reused


async def test_a_worker_that_closes_only_after_streams_loses_no_request(start, worker, monkeypatch):
    async def stream_and_close(call):
        call.transport.pause_reading()
        await call.send_apart([STREAM])
        call.close()

    tailrace = await start(MAX_INFLIGHT=1)
    with monkeypatch.context() as shortened:
        shortened.setattr(pool, "TRIAL_S", 0)
        _, call = await tailrace.begin()
        call.send(wire.response())
        await call.wait_closed()
    worker.script = stream_and_close
    clients = [await tailrace.send(wire.post(CHAT, request_body())) for _ in range(12)]
    assert {(await client.read_response()).status for client in clients} == {200}


async def test_an_answer_that_waited_for_its_client_costs_only_its_own_connection(short_trial, tailrace):
    async def is_stalled():
        call.send(wire.chunk(flood_event(1)))
        return (await tailrace.status())["requests"][0]["waiting_for"] == "client"

    client, call = await begin_on_a_used_connection(tailrace)
    call.send(wire.STREAM_HEAD)
    response = await client.read_head()
    await until(is_stalled, "the client to stall")
    call.send(wire.LAST_CHUNK)
    assert (await response.read_to_end()).ending == "complete"
    _, following = await begin_on_a_used_connection(tailrace)
    assert call.transport.is_closing()
    assert following.transport is not call.transport


async def test_a_worker_that_closes_after_each_answer_without_saying_so_loses_no_request(start, worker):
    async def answer_and_close(call):
        await call.send_apart([wire.response()])
        call.close()

    worker.script = answer_and_close
    tailrace = await start(MAX_INFLIGHT=2)
    clients = [await tailrace.send(wire.post()) for _ in range(100)]
    assert {(await client.read_response()).status for client in clients} == {200}


@pytest.mark.parametrize("keeps_it_open", [True, False])
async def test_connections_are_reused_only_once_one_has_lasted_unused(tailrace, worker, keeps_it_open):
    worker.script = wire.response()
    for _ in range(3):
        await tailrace.fetch(wire.post())
    on_trial, *others = worker.calls
    for call in others:
        await call.wait_closed()
    assert not any(call.is_reused for call in worker.calls)
    if keeps_it_open:
        await on_trial.wait_closed()
    else:
        on_trial.close()
    for _ in range(2):
        await tailrace.fetch(wire.post())
    assert worker.calls[-1].is_reused == keeps_it_open


async def test_a_worker_that_has_stopped_listening_gives_a_503_after_an_answer_too(
    short_trial, tailrace, worker
):
    client, call = await begin_on_a_used_connection(tailrace)
    call.send(wire.response())
    await client.read_response()
    worker.stop_listening()
    assert (await tailrace.fetch(wire.post())).status == 503


async def test_a_worker_that_never_accepts_gives_a_503(worker, monkeypatch):
    monkeypatch.setattr(attempt, "CONNECT_TIMEOUT_S", 0.01)
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        unreached = attempt.Attempt("POST")
        assert not await unreached.connect(TcpAddress(*full.getsockname()), lambda: 0)
    assert unreached.ending.status == 503
