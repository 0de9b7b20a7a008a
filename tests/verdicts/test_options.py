"""HEARTBEAT, IDLE_TIMEOUT and IGNORE_FINDINGS."""

import asyncio
import re

import pytest

from tests.support import wire
from tests.support.streams import CHAT, DONE, EVENTS_BY_PATH, WORDS, chat_events, only_event
from tests.support.waiting import until, within
from tests.verdicts.answers import (
    COMPLETED,
    FINISH,
    ROLE,
    SMALL_BUFFER,
    TEXT,
    UNFINISHED,
    ask,
    deliver,
    flood_with_text,
    read_with_official_client,
    streamed,
    text_event,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
each_dialect = pytest.mark.parametrize("path", EVENTS_BY_PATH)
COMMENT = re.compile(rb"^:[^\r\n]*\n\n?", re.MULTILINE)


class TestHeartbeat:
    async def test_a_silent_stream_gets_comments_and_nothing_else_changes(self, start):
        tailrace = await start(HEARTBEAT="20ms")
        _, call, response = await tailrace.begin_stream(ask())
        events = chat_events()
        call.send(wire.chunk(events[0]))
        while len(COMMENT.findall(response.body)) < 3:
            await response.read_body(len(response.body) + 1)
        call.send(wire.chunked(events[1:]))
        await response.read_to_end()

        assert COMMENT.sub(b"", response.body) == b"".join(events)
        line = await tailrace.request_line()
        assert (line["outcome"], line["findings"], line["events"]) == ("completed", [], len(events))

    @pytest.mark.parametrize("cut", [10, -2, -1], ids=["in a line", "at its end", "before the blank line"])
    async def test_none_is_sent_inside_an_event(self, start, cut):
        tailrace = await start(HEARTBEAT="20ms")
        client, call = await tailrace.begin(ask())
        call.send(wire.STREAM_HEAD, wire.chunk(ROLE), wire.chunk(TEXT[0][:cut]))
        response = await client.read_head()
        await response.read_body(len(ROLE + TEXT[0][:cut]))

        assert not await within(0.08, client.has_input)
        assert response.body == ROLE + TEXT[0][:cut]

    @pytest.mark.parametrize(
        "headers",
        [
            [wire.JSON, wire.CHUNKED],
            [wire.SSE, ("Content-Length", 500)],
            [wire.SSE, wire.CHUNKED, ("Content-Encoding", "gzip")],
        ],
        ids=["plain", "fixed length", "compressed"],
    )
    async def test_none_is_sent_where_it_would_corrupt_the_body(self, start, headers):
        tailrace = await start(HEARTBEAT="20ms")
        client, _, _ = await tailrace.begin_stream(ask(), wire.response_head(headers))

        assert not await within(0.08, client.has_input)

    @pytest.mark.parametrize(
        ("path", "prefix"), [(CHAT, b""), (CHAT, b"id: 7\n"), ("/v1/messages", b"id: 7\n")]
    )
    async def test_the_official_client_reads_on(self, start, worker, path, prefix):
        tailrace = await start(HEARTBEAT="20ms")
        reading = asyncio.create_task(read_with_official_client(tailrace, path))
        call = await worker.next_call()
        first, *rest = [prefix + piece for piece in EVENTS_BY_PATH[path]()]
        call.send(wire.STREAM_HEAD, wire.chunk(first))
        await within(0.1, reading.done)
        call.send(wire.chunked(rest))

        assert await reading == "".join(WORDS)
        assert await tailrace.verdict() == COMPLETED


class TestIdleTimeout:
    @pytest.mark.parametrize("heartbeat", [0, "20ms"])
    async def test_a_silent_stream_ends_with_an_error_event(self, start, heartbeat):
        tailrace = await start(IDLE_TIMEOUT="100ms", HEARTBEAT=heartbeat)
        client, call = await tailrace.begin(ask())
        call.send(wire.STREAM_HEAD, wire.chunk(ROLE))
        await call.wait_closed()
        response = await client.read_response()

        error = only_event(COMMENT.sub(b"", response.body).removeprefix(ROLE))[1]["error"]
        assert error["code"] == "worker_silent"
        assert response.ending != "complete"
        line = await tailrace.request_line()
        assert (line["outcome"], line["reason"], line["findings"]) == ("timed_out", "worker_silent", [])
        assert line["duration_s"] > 0.09

    async def test_the_workers_comments_do_not_reset_it(self, start):
        tailrace = await start(IDLE_TIMEOUT="100ms")
        _, call, _ = await tailrace.begin_stream(ask())

        def closed_despite_a_comment():
            call.send(wire.chunk(b": keep-alive\n\n"))
            return call.closed

        await until(closed_despite_a_comment, "the idle timeout")
        assert await tailrace.verdict() == (200, "timed_out", "worker_silent")

    async def test_a_few_slow_events_do_reset_it(self, start):
        tailrace = await start(IDLE_TIMEOUT="300ms")
        _, call, response = await tailrace.begin_stream(ask())
        for piece in [ROLE, *[text_event("word")] * 9]:
            await deliver(call, response, [piece])
            await asyncio.sleep(0.05)  # each gap is under IDLE_TIMEOUT, and their sum is over it
        call.send(wire.chunked([FINISH, DONE]))

        assert await tailrace.verdict() == COMPLETED

    async def test_time_paused_for_the_client_does_not_count(self, start):
        tailrace = await start(IDLE_TIMEOUT="250ms")
        _, call, response = await tailrace.begin_stream(ask(), **SMALL_BUFFER)
        await flood_with_text(call)
        assert not await within(0.35, lambda: call.closed)
        call.send(wire.chunked([FINISH, DONE]))

        assert (await response.read_to_end()).ending == "complete"
        assert await tailrace.verdict() == COMPLETED

    async def test_a_plain_answer_may_take_longer(self, start):
        tailrace = await start(IDLE_TIMEOUT="40ms")
        _, call, _ = await tailrace.begin_stream(wire.post(), wire.response_head([wire.JSON, wire.CHUNKED]))
        assert not await within(0.12, lambda: call.closed)
        call.send(wire.chunked([b"{}"]))

        assert await tailrace.verdict() == COMPLETED


class TestIgnoreFindings:
    async def test_only_the_named_findings_are_left_out(self, start):
        tailrace = await start(IGNORE_FINDINGS="role_missing, id_changed")
        await tailrace.relay(ask(), streamed([*TEXT, FINISH]))

        assert (await tailrace.request_line())["findings"] == ["done_missing"]
        assert await tailrace.metric("tailrace_findings_total") == 1

    @pytest.mark.parametrize("strict", [False, True], ids=["lenient", "strict"])
    async def test_an_ignored_finish_missing_no_longer_truncates(self, start, strict):
        tailrace = await start(IGNORE_FINDINGS="finish_missing", STRICT=strict)
        _, response = await tailrace.relay(ask(), streamed(UNFINISHED))

        assert (response.body, response.ending) == (b"".join(UNFINISHED), "complete")
        assert await tailrace.verdict() == COMPLETED
        assert (await tailrace.request_line())["findings"] == []
