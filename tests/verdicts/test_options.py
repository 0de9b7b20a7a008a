"""HEARTBEAT, STRICT, IDLE_TIMEOUT and IGNORE_FINDINGS."""

import asyncio
import re

import anthropic
import openai
import pytest

from tests.support import wire
from tests.support.streams import CHAT, DONE, EVENTS_BY_PATH, WORDS, chat_events, only_event, request_body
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


def cut_every(size, data):
    return [data[at : at + size] for at in range(0, len(data), size)]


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


class TestStrict:
    @pytest.mark.parametrize("done", [[DONE], []], ids=["with DONE", "without DONE"])
    @pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
    async def test_openai_raises_on_an_unfinished_stream(self, start, worker, path, done):
        tailrace = await start(STRICT=True)
        worker.script = streamed([*EVENTS_BY_PATH[path]()[:-2], *done])

        with pytest.raises(openai.APIError) as raised:
            await read_with_official_client(tailrace, path)
        assert raised.value.code == "unfinished"
        assert await tailrace.verdict() == (200, "truncated", "unfinished")

    @pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
    async def test_the_official_client_raises_without_a_terminal_event(self, start, worker, path):
        tailrace = await start(STRICT=True)
        worker.script = streamed(EVENTS_BY_PATH[path]()[:-1])

        with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
            await read_with_official_client(tailrace, path)
        assert "unfinished" in str(raised.value.body)
        assert await tailrace.verdict() == (200, "truncated", "unfinished")

    async def test_openai_accepts_an_unfinished_stream_when_it_is_off(self, tailrace, worker):
        worker.script = streamed(UNFINISHED)

        assert await read_with_official_client(tailrace) == "".join(WORDS)
        assert await tailrace.verdict() == (200, "truncated", "unfinished")

    @pytest.mark.parametrize("newline", [b"\n", b"\r\n"], ids=["LF", "CRLF"])
    async def test_done_is_replaced_however_it_is_split(self, start, newline):
        tailrace = await start(STRICT=True)
        text, done = (part.replace(b"\n", newline) for part in (b"".join(UNFINISHED[:-1]), DONE))
        whole = text + done
        splits = [[whole[:at], whole[at:]] for at in range(len(text) - 3, len(whole))]
        splits += [[whole], [text, *cut_every(1, done)], [text, done.rstrip()], [text, done, b": bye\n\n"]]
        for count, pieces in enumerate(splits, 1):
            _, call, response = await tailrace.begin_stream(ask())
            await call.send_apart([*map(wire.chunk, pieces), wire.LAST_CHUNK])
            await response.read_to_end()

            assert response.body.startswith(text), pieces
            assert only_event(response.body[len(text) :])[1]["error"]["code"] == "unfinished", pieces
            assert response.ending != "complete", pieces
            assert await tailrace.verdict(count) == (200, "truncated", "unfinished")

    async def test_a_missing_choice_is_an_error(self, start):
        tailrace = await start(STRICT=True)
        request = wire.post(CHAT, b'{"n": 2, ' + request_body()[1:])
        _, response = await tailrace.relay(request, streamed(chat_events()))

        assert b"[DONE]" not in response.body
        assert response.ending != "complete"
        assert (await tailrace.request_line())["findings"] == ["choice_missing"]

    @each_dialect
    async def test_a_good_stream_keeps_its_bytes_however_it_is_split(self, start, path):
        tailrace = await start(STRICT=True)
        whole = b": hello\n\n" + b"".join(EVENTS_BY_PATH[path](["data: [DONE]", *WORDS])) + b": bye\n"
        cases = [(whole, 7), (whole, 200), (whole, len(whole)), (whole.replace(b"\n", b"\r\n"), 5)]
        for count, (body, size) in enumerate(cases, 1):
            _, call, response = await tailrace.begin_stream(ask(path))
            await call.send_apart([*map(wire.chunk, cut_every(size, body)), wire.LAST_CHUNK])
            await response.read_to_end()

            assert (response.body, response.ending) == (body, "complete")
            assert await tailrace.verdict(count) == COMPLETED

    async def test_no_event_waits_for_the_next(self, start):
        tailrace = await start(STRICT=True)
        _, call, response = await tailrace.begin_stream(ask())
        await deliver(call, response, chat_events())

        assert response.body == b"".join(chat_events())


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
            await asyncio.sleep(0.05)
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
