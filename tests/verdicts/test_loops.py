"""STOP_LOOPS on live streams."""

import pytest

from proxy.diagnose.check import check
from proxy.exchange import IN_A_LOOP
from proxy.relay.cutoff import Cutoff
from tests.observe.answers import names, stream
from tests.support import wire
from tests.support.streams import CHAT, EVENTS_BY_PATH, chat_events, choice_event, only_event, request_body

LOOP = ["Wait, 水. " * 10] * 100


@pytest.mark.parametrize("path", EVENTS_BY_PATH)
async def test_a_loop_ends_its_stream_and_its_generation_at_4096_characters(start, path, tmp_path):
    tailrace = await start(STOP_LOOPS="true")
    _, call, response = await tailrace.begin_stream(wire.post(path, request_body(path)))
    sent = b""
    for event in EVENTS_BY_PATH[path](LOOP):
        sent += event
        await call.send_apart([wire.chunk(event[:50]), wire.chunk(event[50:])])
        if sent.count("水".encode()) * 9 >= 4096:
            break
        assert await response.read_body(len(sent)) == sent

    await call.wait_closed()
    _, error = only_event((await response.read_to_end()).body.removeprefix(sent))
    assert (response.ending, error["error"]["code"]) == ("closed", "output_loop")
    line = await tailrace.request_line()
    assert (line["outcome"], line["reason"], line["findings"]) == (
        "cancelled",
        "output_loop",
        ["output_loop"],
    )
    (tmp_path / "saved").write_bytes(response.body)
    saved = check(str(tmp_path / "saved"), None, {}).verdict
    assert (saved.outcome, saved.reason, names(saved)) == ("cancelled", "output_loop", {"output_loop"})


@pytest.mark.parametrize(
    ("setting", "request_", "words"),
    [
        ("false", request_body(), LOOP),
        ("true", b'{"stream": true, "ignore_eos": true}', LOOP),
        ("true", request_body(), [f"| {row} | 0 | 0 |\n" for row in range(600)]),
        ("true", request_body(), ["-" * 100] * 40 + ["\nDone"]),
    ],
    ids=["off", "ignore_eos", "a long table", "a row of dashes"],
)
async def test_other_streams_are_left_alone(start, setting, request_, words):
    tailrace = await start(STOP_LOOPS=setting)
    _, call, response = await tailrace.begin_stream(wire.post(CHAT, request_))
    events = chat_events(words)
    call.send(*map(wire.chunk, events[:-2]))
    await response.read_body(len(b"".join(events[:-2])))
    call.send(*map(wire.chunk, events[-2:]), wire.LAST_CHUNK)
    assert (await response.read_to_end()).body == b"".join(events)
    line = await tailrace.request_line()
    assert (line["outcome"], line["findings"], line["read_whole"]) == ("completed", [], True)


@pytest.mark.parametrize("also", ["STRICT", "COUNT_TOKENS", "RECOVER"])
async def test_a_loop_is_stopped_beside_the_other_filters(start, also):
    tailrace = await start(STOP_LOOPS="true", **{also: "true"})
    _, call, response = await tailrace.begin_stream(wire.post(CHAT, request_body()))
    call.send(*map(wire.chunk, chat_events(LOOP)[:-2]))
    await call.wait_closed()
    last = (await response.read_to_end()).body.split(b"\n\n")[-2]
    assert only_event(last + b"\n\n")[1]["error"]["code"] == "output_loop"
    line = await tailrace.request_line()
    assert (line["outcome"], line["reason"]) == ("cancelled", "output_loop")


async def test_one_choice_in_a_loop_ends_the_stream_of_all_choices(start):
    tailrace = await start(STOP_LOOPS="true")
    _, call, response = await tailrace.begin_stream(wire.post(CHAT, b'{"stream": true, "n": 2}'))
    for row, words in enumerate(LOOP):
        for index, text in enumerate([f"Row {row}. ", words]):
            call.send(wire.chunk(choice_event("chat.completion.chunk", index=index, delta={"content": text})))
    await call.wait_closed()
    last = (await response.read_to_end()).body.split(b"\n\n")[-2]
    assert only_event(last + b"\n\n")[1]["error"]["code"] == "output_loop"
    assert (await tailrace.request_line())["reason"] == "output_loop"


async def test_a_client_that_is_behind_gets_its_events_and_then_the_error(start):
    tailrace = await start(STOP_LOOPS="true")
    _, call, response = await tailrace.begin_stream(wire.post(CHAT, request_body()), receive_buffer=2**12)
    events = [b": %b\n" % (b"x" * 30_000) + event for event in chat_events(LOOP)[:-2]]
    call.send(*map(wire.chunk, events))
    await response.read_body(len(b"".join(events[:46])), read_size=2**10)
    *got, last, _ = (await response.read_to_end()).body.split(b"\n\n")
    assert [event + b"\n\n" for event in got] == events[: len(got)]
    assert only_event(last + b"\n\n")[1]["error"]["code"] == "output_loop"
    line = await tailrace.request_line()
    assert (line["outcome"], line["reason"], line["client_stall_s"] > 0) == ("cancelled", "output_loop", True)


def test_the_error_follows_a_whole_event_when_the_read_ends_inside_a_large_one():
    whole = b"".join(chat_events(LOOP)[:-2])
    read = whole + b'data: {"logprobs": "' + b"x" * 2**17
    observer = stream().start()
    observer.feed([read], [0])
    cutoff = Cutoff(is_strict=False, stops_loops=True)
    assert cutoff.split(observer, read, is_last=False) == (len(whole), IN_A_LOOP)
