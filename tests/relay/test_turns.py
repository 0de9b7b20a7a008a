"""Costly work gives way to open streams and new connections. Passes of the loop are counted, never timed."""

import asyncio
import json
import socket
import time
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from proxy.observe.budget import TURN_BYTES
from proxy.observe.observer import Observer
from proxy.relay import body
from proxy.relay.turns import Turns
from tests.support import wire
from tests.support.streams import CHAT, DONE, chat_events, event, request_body
from tests.support.waiting import until

USAGE = {"prompt_tokens": 3, "completion_tokens": 7, "total_tokens": 10}
LOGPROBS = {"prompt_logprobs": [{"7": {"logprob": -1.5, "decoded_token": "水"}}] * 40_000 + [float("nan")]}
LARGE = event({"choices": [{"index": 0, "delta": {"content": "a"}}]} | LOGPROBS)
FEATURES = [{}, {"STRICT": "true"}, {"RECOVER": "true", "COUNT_TOKENS": "true", "STOP_LOOPS": "true"}]


@asynccontextmanager
async def counting_passes(busy_s=0):
    """Gives a function that tells which pass of the loop this is."""
    passes = 0

    async def count():
        nonlocal passes
        while True:
            passes += 1
            time.sleep(busy_s)  # it stands for other work
            await asyncio.sleep(0)

    counter = asyncio.create_task(count())
    try:
        yield lambda: passes
    finally:
        counter.cancel()
        await asyncio.wait([counter])


async def test_small_work_passes_large_work_and_cannot_starve_it():
    turns, done = Turns(), []

    async def work(name, size):
        await turns.take(size)
        done.append(name)

    async def small_without_end():
        while not all(task.done() for task in large):
            await work("small", 1000)

    async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
        large = [tasks.create_task(work("large", 4 * TURN_BYTES)) for _ in range(20)]
        await asyncio.sleep(0)
        large[3].cancel()
        for _ in range(200):
            tasks.create_task(small_without_end())
    assert (done[:200].count("large") <= 2, done.count("large")) == (True, 19)


async def test_bodies_that_end_together_are_read_in_separate_passes(tailrace, worker, monkeypatch):
    request = wire.post(CHAT, json.dumps({"extra": [float("nan"), "\ud800"] * 26_000}).encode())
    worker.script, read_in, read_document = wire.response(), Counter(), body.read_document
    clients = [await tailrace.send(request[:-1]) for _ in range(12)]
    await tailrace.wait_metric("tailrace_body_bytes", 12 * (len(request.partition(b"\r\n\r\n")[2]) - 1))
    async with counting_passes() as this_pass:
        monkeypatch.setattr(
            body, "read_document", lambda data: read_in.update([this_pass()]) or read_document(data)
        )
        for client in clients:
            client.sock.send(request[-1:])
        assert {(await client.read_response()).status for client in clients} == {200}
    assert (read_in.total(), max(read_in.values()) <= 2) == (12, True)


@pytest.mark.parametrize("settings", FEATURES, ids=["default", "strict", "stages"])
async def test_a_large_event_is_read_in_several_passes_and_nothing_is_lost(start, monkeypatch, settings):
    tailrace, passes, take_turn = await start(**settings), set(), Observer.take_turn
    first, *rest, done = chat_events()
    events = [first, LARGE, *rest, event({"choices": [], "usage": USAGE}), done]
    asked = json.loads(request_body()) | {
        "stream_options": {"include_usage": True, "continuous_usage_stats": True}
    }
    async with counting_passes() as this_pass:

        def note_turn(observer):
            take_turn(observer)
            passes.update([this_pass()] * observer.is_behind)

        monkeypatch.setattr(Observer, "take_turn", note_turn)
        request = wire.post(CHAT, json.dumps(asked).encode())
        _, response = await tailrace.relay(request, wire.STREAM_HEAD + wire.chunked(events))
    line = await tailrace.request_line()
    assert (response.body == b"".join(events), response.ending, len(passes) > 3) == (True, "complete", True)
    assert (line["outcome"], line["events"], line["output_tokens"]) == ("completed", len(events), 7)


@pytest.mark.parametrize("settings", FEATURES, ids=["default", "strict", "stages"])
async def test_large_events_that_end_together_are_read_in_separate_passes(start, monkeypatch, settings):
    tailrace, fed_in, feed = await start(**settings), Counter(), Observer.feed
    large = event({"choices": [{"index": 0, "delta": {"content": "a"}}], "more": [0.5] * 150_000})
    streams = [await tailrace.begin_stream(wire.post(CHAT, request_body())) for _ in range(12)]
    reading = asyncio.gather(*(response.read_to_end() for *_, response in streams))
    for _, call, _ in streams:
        call.send(wire.chunk(large[:-100]))

    def has_read_all():
        held = [(r.attempt.stages, r.response.feed) for r in tailrace.service.wiring.relay.live]
        return all(
            (stages.held_bytes if stages else fed.byte_count) == len(large) - 100 for stages, fed in held
        )

    await until(has_read_all, "the events' starts to be read")
    async with counting_passes() as this_pass:

        def note_size(observer, payloads, times):
            fed_in[this_pass()] += sum(map(len, payloads))
            feed(observer, payloads, times)

        monkeypatch.setattr(Observer, "feed", note_size)
        for _, call, _ in streams:
            call.send(wire.chunk(large[-100:]), wire.chunked(chat_events()[1:]))
        assert {response.ending for response in await reading} == {"complete"}
    assert max(fed_in.values()) < 3 * len(large)


@pytest.mark.parametrize("settings", FEATURES, ids=["default", "strict", "stages"])
@pytest.mark.parametrize("ends_by_closing", [False, True])
async def test_a_client_that_leaves_with_its_large_answer_has_been_judged(start, settings, ends_by_closing):
    tailrace = await start(**settings)
    choice = {"index": 0, "message": {"content": "a"}, "finish_reason": "stop"}
    answer = json.dumps({"choices": [choice], "usage": USAGE} | LOGPROBS).encode()
    client, call = await tailrace.begin(wire.post(CHAT, request_body(stream=False)))
    call.send(wire.response_head([wire.JSON]) + answer if ends_by_closing else wire.response(answer))
    call.close()
    assert (await client.read_response()).body == answer
    client.reset()
    line = await tailrace.request_line()
    assert (line["outcome"], line["output_tokens"], line["bytes_out"]) == ("completed", 7, len(answer))


@pytest.mark.parametrize(("rest", "reason"), [(b"", "upstream_closed"), (wire.chunked([DONE]), "unfinished")])
async def test_a_stream_that_breaks_right_behind_a_large_event_gets_it_and_then_the_error(
    tailrace, rest, reason
):
    client, call = await tailrace.begin(wire.post(CHAT, request_body()))
    call.send(wire.STREAM_HEAD, wire.chunk(LARGE), rest)
    call.close()
    response = await client.read_response()
    assert (response.body.startswith(LARGE + b'data: {"error"'), DONE in response.body) == (True, False)
    assert await tailrace.verdict() == (200, "truncated", reason)


async def test_a_busy_loop_accepts_many_connections_in_each_pass(tailrace):
    def has_answer(client):
        return client.recv(12, socket.MSG_DONTWAIT | socket.MSG_PEEK) == b"HTTP/1.1 200"

    clients = [socket.create_connection(wire.socket_address(tailrace.address)[1]) for _ in range(300)]
    try:
        for client in clients:
            client.send(wire.get("/health"))
        async with counting_passes(busy_s=0.01) as this_pass:
            await asyncio.to_thread(lambda: [client.recv(1, socket.MSG_PEEK) for client in clients])
            assert this_pass() < 150
        assert all(map(has_answer, clients))
        for connection in tailrace.service.wiring.http.open:
            assert connection.wire.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            assert connection.peer == "127.0.0.1"
    finally:
        for client in clients:
            client.close()
    await until(lambda: not tailrace.service.wiring.http.open, "the connections to close")
