"""A stream that ends with a choice unfinished ends in an error, and every other stream keeps its bytes."""

import anthropic
import openai
import pytest

from tests.support import wire
from tests.support.streams import CHAT, DONE, EVENTS_BY_PATH, WORDS, chat_events, only_event, request_body
from tests.verdicts.answers import (
    COMPLETED,
    FINISH,
    ROLE,
    TEXT,
    UNFINISHED,
    ask,
    deliver,
    read_with_official_client,
    streamed,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
TRUNCATED = (200, "truncated", "unfinished")
SETTINGS = ["default", "STRICT", "STOP_LOOPS", "RECOVER", "COUNT_TOKENS"]


@pytest.fixture(params=SETTINGS)
async def tailrace(start, request):
    return await start(**({} if request.param == "default" else {request.param: True}))


def cut_every(size, data):
    return [data[at : at + size] for at in range(0, len(data), size)]


def assert_ends_in_the_error(response, text):
    assert response.body.startswith(text)
    assert only_event(response.body[len(text) :])[1]["error"]["code"] == "unfinished"
    assert response.ending != "complete"


async def test_the_official_clients_raise_with_or_without_done(tailrace, worker):
    cases = [(path, done) for path in EVENTS_BY_PATH for done in ([DONE], [])]
    for count, (path, done) in enumerate(cases, 1):
        events = EVENTS_BY_PATH[path]()
        worker.script = streamed([*(events[:-2] if events[-1] == DONE else events[:-3]), *done])

        with pytest.raises((openai.APIError, anthropic.APIError)) as raised:
            await read_with_official_client(tailrace, path)
        assert "unfinished" in str(raised.value.body), (path, done)
        assert await tailrace.verdict(count) == TRUNCATED


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"], ids=["LF", "CRLF", "CR"])
async def test_done_is_replaced_however_it_is_written_and_split(tailrace, newline):
    text, done = (part.replace(b"\n", newline) for part in (b"".join(UNFINISHED[:-1]), DONE))
    whole, name = text + done, b"event: done" + newline
    splits = [[whole[:at], whole[at:]] for at in range(len(text) - 3, len(whole))]
    splits += [[whole], [text, *cut_every(1, done)], [text, done.rstrip()], [text, done, b": bye\n\n"]]
    splits += [[text, done.replace(b" ", b"")], [text, name + done], [text, done + TEXT[0]]]
    for count, pieces in enumerate(splits, 1):
        _, call, response = await tailrace.begin_stream(ask())
        await call.send_apart([*map(wire.chunk, pieces), wire.LAST_CHUNK])

        assert_ends_in_the_error(await response.read_to_end(), text)
        line = await tailrace.request_line(count)
        assert (line["outcome"], line["reason"], line["bytes_out"]) == (*TRUNCATED[1:], len(text))


async def test_done_is_withheld_from_an_event_whose_name_has_gone_ahead(start):
    tailrace = await start()
    _, call, response = await tailrace.begin_stream(ask())
    await deliver(call, response, [ROLE, b"event: done\n"])
    await call.send_apart(map(wire.chunk, cut_every(4, DONE)))

    await response.read_to_end()
    assert (response.body, response.ending) == (ROLE + b"event: done\n", "closed")
    assert await tailrace.verdict() == TRUNCATED


async def test_done_is_replaced_after_many_events_that_came_one_by_one(tailrace):
    _, call, response = await tailrace.begin_stream(ask())
    events = [ROLE, *TEXT * 30]
    await deliver(call, response, events)
    call.send(wire.chunk(DONE))

    assert_ends_in_the_error(await response.read_to_end(), b"".join(events))
    assert await tailrace.verdict() == TRUNCATED


async def test_an_http_1_0_client_gets_the_error_and_a_reset(tailrace):
    _, response = await tailrace.relay(ask().replace(b" HTTP/1.1", b" HTTP/1.0", 1), streamed(UNFINISHED))
    assert_ends_in_the_error(response, b"".join(UNFINISHED[:-1]))


async def test_a_stream_that_ends_by_closing_gets_the_error(tailrace):
    client, call = await tailrace.begin(ask())
    call.send(wire.response_head([wire.SSE]), *UNFINISHED[:-1])
    call.close()
    assert_ends_in_the_error(await client.read_response(), b"".join(UNFINISHED[:-1]))


@pytest.mark.parametrize("events", [UNFINISHED, UNFINISHED[:-1]], ids=["with DONE", "without DONE"])
async def test_a_stream_of_fixed_length_falls_short_of_it(tailrace, events):
    _, response = await tailrace.relay(ask(), wire.response(b"".join(events), [wire.SSE]))

    assert response.ending != "complete"
    assert b"[DONE]" not in response.body
    assert await tailrace.verdict() == TRUNCATED


async def test_a_finish_reason_counts_in_an_event_with_an_odd_field(tailrace):
    odd = FINISH.replace(b'"choices"', b'"id": [], "choices"')
    _, response = await tailrace.relay(ask(), streamed([ROLE, *TEXT, odd, DONE]))

    assert (response.body.endswith(DONE), response.ending) == (True, "complete")
    line = await tailrace.request_line()
    assert (line["outcome"], line["findings"]) == ("completed", ["bad_event"])


async def test_a_stream_that_ends_inside_an_event_gets_no_final_chunk(tailrace):
    _, response = await tailrace.relay(ask(), streamed([ROLE, TEXT[0][:30]]))

    assert response.ending != "complete"
    assert await tailrace.verdict() == TRUNCATED


@pytest.mark.parametrize("strict", [False, True], ids=["default", "STRICT"])
async def test_a_choice_that_never_appeared_is_an_error_only_under_strict(start, strict):
    tailrace = await start(STRICT=strict)
    request = wire.post(CHAT, b'{"n": 2, ' + request_body()[1:])
    _, response = await tailrace.relay(request, streamed(chat_events()))

    assert (b"[DONE]" not in response.body, response.ending != "complete") == (strict, strict)
    assert (await tailrace.request_line())["findings"] == ["choice_missing"]


@pytest.mark.parametrize("path", EVENTS_BY_PATH)
@pytest.mark.parametrize("strict", [False, True], ids=["default", "STRICT"])
async def test_a_good_stream_keeps_its_bytes_however_it_is_split(start, path, strict):
    tailrace = await start(STRICT=strict)
    whole = b": hello\n\n" + b"".join(EVENTS_BY_PATH[path](["data: [DONE]", *WORDS])) + b": bye\n"
    cases = [(whole, 7), (whole, 200), (whole, len(whole)), (whole.replace(b"\n", b"\r\n"), 5)]
    for count, (body, size) in enumerate(cases, 1):
        _, call, response = await tailrace.begin_stream(ask(path))
        await call.send_apart([*map(wire.chunk, cut_every(size, body)), wire.LAST_CHUNK])
        await response.read_to_end()

        assert (response.body, response.ending) == (body, "complete")
        assert await tailrace.verdict(count) == COMPLETED


@pytest.mark.parametrize("strict", [False, True], ids=["default", "STRICT"])
async def test_no_event_waits_for_the_next(start, strict):
    tailrace = await start(STRICT=strict)
    _, call, response = await tailrace.begin_stream(ask())
    events = chat_events(["[DONE]", *WORDS])
    await deliver(call, response, events)

    assert response.body == b"".join(events)
