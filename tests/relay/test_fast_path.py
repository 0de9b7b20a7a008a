"""The fast path must give a client the bytes that the long way gives it."""

import contextlib
import os
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.relay.events import Event, Stages
from proxy.relay.framing import LAST_CHUNK, frame
from proxy.relay.response import Outlet
from tests.relay.test_response_reader import CHUNKS, LOOKALIKES
from tests.support.recorder import CHUNKED_HEAD, Recorder, by_attempt, by_h11


def to_a_pipe(reads, closing=False, backlog=0, stages=None):
    """Returns what the client got, and those of its chunks that were written to it directly."""
    reading, writing = os.pipe2(os.O_NONBLOCK)
    wire = SimpleNamespace(is_closing=lambda: closing, get_write_buffer_size=lambda: backlog)
    recorded, direct = Recorder(outlet=Outlet(writing, wire)), []

    def take_from_pipe():
        with contextlib.suppress(BlockingIOError):
            direct.append(os.read(reading, 4096))
            as_read = by_h11(CHUNKED_HEAD + direct[-1] + LAST_CHUNK)
            assert (as_read.body, as_read.ending) == (recorded.payloads[-1], [])
            recorded.write(as_read.body)

    try:
        return by_attempt(reads, recorded=recorded, stages=stages, after_read=take_from_pipe), direct
    finally:
        os.close(reading)
        os.close(writing)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(CHUNKS | CHUNKS.map(bytes) | LOOKALIKES | st.just(b"20\r\n"), max_size=8))
def test_the_fast_path_agrees_with_h11(pieces):
    reads = [CHUNKED_HEAD, *pieces, LAST_CHUNK]
    assert to_a_pipe(reads)[0] == by_h11(b"".join(reads))


@pytest.mark.parametrize(
    ("client", "is_direct"), [({}, True), ({"closing": True}, False), ({"backlog": 1}, False)]
)
def test_only_an_open_client_with_no_backlog_is_written_to_directly(client, is_direct):
    chunk = frame(b"one\n\n")
    recorded, direct = to_a_pipe([CHUNKED_HEAD, chunk, LAST_CHUNK, frame(b"late\n\n")], **client)
    assert (recorded.body, direct) == (b"one\n\n", [chunk] * is_direct)


@pytest.mark.parametrize(
    "payloads", [[b"data: [DONE]\n\n"], [b"data: [DO", b"NE]\n\n"], [b"data: [DONE]\n\n: bye\n\n"]]
)
def test_what_may_end_a_stream_goes_the_long_way(payloads):
    recorded, direct = to_a_pipe([CHUNKED_HEAD, *map(frame, payloads)])
    assert (recorded.body, direct) == (b"".join(payloads), [])


@pytest.mark.parametrize("backlog", [0, 1])
def test_stages_change_and_withhold_events_in_their_order(backlog):
    changes = (
        lambda events: [event for event in events if event.data != b"hold"],
        lambda events: [Event.of(event.data + b"!") for event in events],
    )
    stages = Stages([SimpleNamespace(take=change, release=lambda _: [], end=None) for change in changes])
    reads = [CHUNKED_HEAD, frame(b"data: hold\n\n"), frame(b"data: hold\n\ndata: on\n\n")]
    recorded, direct = to_a_pipe(reads, backlog=backlog, stages=stages)
    assert (recorded.body, len(direct)) == (b"data: on!\n\n", not backlog)
