"""The verdict when either side leaves, and what the official clients make of a broken stream."""

import asyncio
import tracemalloc

import anthropic
import openai
import pytest

from proxy.exchange import WORKER_LOST
from proxy.observe.stream import EventStream
from tests.support import wire
from tests.support.streams import CHAT, DONE, EVENTS_BY_PATH, WORDS, chat_events, event, request_body
from tests.verdicts.answers import (
    COMPLETED,
    FINISH,
    ROLE,
    TEXT,
    UNFINISHED,
    ask,
    deliver,
    finish_event,
    read_with_official_client,
    streamed,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
each_dialect = pytest.mark.parametrize("path", EVENTS_BY_PATH)


@each_dialect
async def test_the_official_client_fails_with_our_message_on_a_broken_stream(tailrace, worker, path):
    reading = asyncio.create_task(read_with_official_client(tailrace, path))
    call = await worker.next_call()
    call.send(wire.STREAM_HEAD, *map(wire.chunk, EVENTS_BY_PATH[path]()[:3]))
    call.close()

    with pytest.raises((openai.APIError, anthropic.APIError), match=WORKER_LOST.message):
        await reading
    assert await tailrace.verdict() == (200, "truncated", "upstream_closed")
    assert (await tailrace.request_line())["findings"] == []


@each_dialect
async def test_a_client_that_leaves_at_the_terminal_event_is_completed(tailrace, path):
    client, call, response = await tailrace.begin_stream(ask(path))
    await deliver(call, response, EVENTS_BY_PATH[path]())
    client.close()

    assert await tailrace.verdict() == COMPLETED
    assert (await tailrace.request_line())["findings"] == []


@pytest.mark.parametrize(
    ("events", "verdict", "findings"),
    [
        ([ROLE, *TEXT, FINISH], ("completed", None), []),
        ([ROLE, *TEXT], ("cancelled", "client_closed"), []),
        (UNFINISHED, ("truncated", "unfinished"), ["finish_missing"]),
    ],
    ids=["all finished", "mid-answer", "at an early DONE"],
)
async def test_a_client_that_leaves_is_judged_by_what_it_had(tailrace, events, verdict, findings):
    client, call, response = await tailrace.begin_stream(ask())
    await deliver(call, response, events)
    client.close()

    line = await tailrace.request_line()
    assert (line["outcome"], line["reason"], line["findings"]) == (*verdict, findings)
    assert line["events"] == len(events)


async def test_a_client_that_leaves_with_one_of_two_choices_finished_is_cancelled(tailrace):
    request = wire.post(CHAT, b'{"n": 2, ' + request_body()[1:])
    client, call, response = await tailrace.begin_stream(request)
    await deliver(call, response, [ROLE, *TEXT, FINISH])
    client.close()

    assert await tailrace.verdict() == (200, "cancelled", "client_closed")


@pytest.mark.parametrize("leaver", ["client", "worker"])
async def test_the_last_events_count_however_many_came_before(tailrace, leaver):
    # The relay does its bookkeeping in batches; these lengths end at every place in one.
    for words in range(1, 20):
        events = chat_events(["word"] * words)
        client, call, response = await tailrace.begin_stream(ask())
        await deliver(call, response, events)
        (client if leaver == "client" else call).close()

        line = await tailrace.request_line(words)
        assert (line["outcome"], line["findings"], line["finish_reasons"]) == ("completed", [], ["stop"])
        assert (line["events"], line["bytes_out"]) == (len(events), len(response.body))


@each_dialect
async def test_a_break_after_the_terminal_event_ends_cleanly(tailrace, path):
    events = EVENTS_BY_PATH[path]()
    _, call, response = await tailrace.begin_stream(ask(path))
    await deliver(call, response, events)
    call.reset()
    await response.read_to_end()

    assert (response.body, response.ending) == (b"".join(events), "complete")
    assert await tailrace.verdict() == COMPLETED


async def test_a_break_before_done_is_truncated_although_every_choice_finished(tailrace):
    _, call, response = await tailrace.begin_stream(ask())
    await deliver(call, response, [ROLE, *TEXT, FINISH])
    call.close()

    assert (await response.read_to_end()).ending != "complete"
    assert await tailrace.verdict() == (200, "truncated", "upstream_closed")


@pytest.mark.parametrize(
    ("last", "reason", "finding"),
    [
        (event({"error": {"message": "m", "type": "Dead", "code": 500}}), "inband_error", "inband_error"),
        (event({"error": {"message": "m", "type": "Bad", "code": 400}}), "inband_4xx", "inband_error"),
        (finish_event("abort"), "engine_abort", "engine_abort"),
    ],
    ids=["engine", "caller", "abort"],
)
async def test_an_error_inside_a_200_is_failed_and_relayed_unchanged(tailrace, last, reason, finding):
    events = [ROLE, *TEXT, last, DONE]
    _, response = await tailrace.relay(ask(), streamed(events))

    assert (response.body, response.ending) == (b"".join(events), "complete")
    assert await tailrace.verdict() == (200, "failed", reason)
    assert (await tailrace.request_line())["findings"] == [finding]


async def test_a_proxys_error_page_is_named_and_relayed_unchanged(tailrace):
    page = b"<html>\r\n<head><title>504 Gateway Time-out</title></head>\r\n</html>\r\n"
    _, response = await tailrace.relay(ask(), wire.response(page, status="504 Gateway Time-out"))

    assert response.body == page
    assert await tailrace.verdict() == (504, "http_error", "worker_5xx")
    assert (await tailrace.request_line())["findings"] == ["proxy_error_page"]


@pytest.mark.parametrize("strict", [False, True], ids=["lenient", "strict"])
@pytest.mark.parametrize("method", ["__init__", "feed", "end"])
async def test_an_observer_that_raises_is_detached_and_the_bytes_go_on(start, monkeypatch, method, strict):
    def fail(*_, **__):
        raise RuntimeError("a fault in the observer")

    tailrace = await start(STRICT=strict)
    monkeypatch.setattr(EventStream, method, fail)
    events = chat_events(WORDS * 10)
    _, call, response = await tailrace.begin_stream(ask())
    await deliver(call, response, events)
    call.send(wire.LAST_CHUNK)
    await response.read_to_end()

    assert (response.body, response.ending) == (b"".join(events), "complete")
    assert await tailrace.verdict() == COMPLETED
    assert (await tailrace.request_line())["findings"] == ["observer_failed"]
    assert await tailrace.metric("tailrace_findings_total", finding="observer_failed") == 1


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
async def test_a_large_body_is_let_go_once_it_has_been_sent(tailrace, path):
    request = wire.post(path, b'{"echo": true, ' + request_body(path, prompt="A" * 2**22)[1:])
    tracemalloc.start()
    try:
        _, call, response = await tailrace.begin_stream(request)
        await deliver(call, response, EVENTS_BY_PATH[path]()[:2])
        call.raw = call.body = None
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()

    assert sum(trace.size for trace in snapshot.traces) < 2**20
    assert await tailrace.metric("tailrace_body_bytes") == 0
