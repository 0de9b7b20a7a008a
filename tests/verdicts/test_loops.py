"""STOP_LOOPS on live streams."""

import pytest

from proxy.diagnose.check import check
from tests.observe.answers import names
from tests.support import wire
from tests.support.streams import CHAT, EVENTS_BY_PATH, chat_events, only_event, request_body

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
