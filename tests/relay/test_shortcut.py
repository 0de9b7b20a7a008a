"""The shortcut must give a client the bytes that the long way gives it."""

import os
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.relay.attempt import Attempt
from proxy.relay.chunks import LAST_CHUNK, frame
from proxy.relay.response_reader import ResponseReader
from proxy.relay.shortcut import Outlet, Shortcut
from tests.relay.test_response_reader import CHUNKS, LOOKALIKES
from tests.support.recorder import CHUNKED_HEAD, Recorder, by_attempt


@contextmanager
def shortcut_to_a_pipe(closing=False, backlog=0, filters=()):
    """Yields the attempt, what it recorded, and a function that takes a read and says if it went straight."""
    reading, writing = os.pipe2(os.O_NONBLOCK)
    recorded = Recorder()
    feed = SimpleNamespace(payloads=[], times=[], relay_chunk=recorded.on_chunk)
    wire = SimpleNamespace(is_closing=lambda: closing, get_write_buffer_size=lambda: backlog)
    shortcut = Shortcut(Outlet(writing, wire), feed, list(filters), recorded.on_fault)
    attempt = Attempt(recorded, ResponseReader("POST"))
    attempt.send_chunks_to(recorded.on_chunk, shortcut)

    def take(data):
        shortcut.take(data)
        if went_straight := bool(feed.payloads):
            recorded.on_chunk(os.read(reading, 4096), feed.payloads.pop())
        return went_straight

    try:
        yield attempt, recorded, take
        with pytest.raises(BlockingIOError):
            os.read(reading, 1)
    finally:
        os.close(reading)
        os.close(writing)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(CHUNKS | CHUNKS.map(bytes) | LOOKALIKES | st.just(b"20\r\n"), max_size=8))
def test_the_shortcut_agrees_with_the_long_way(pieces):
    reads = [CHUNKED_HEAD, *pieces, LAST_CHUNK]
    with shortcut_to_a_pipe() as (attempt, recorded, take):
        for data in reads:
            if recorded.ending is None:
                take(data)
        if recorded.ending is None:
            attempt.eof_received()
    expected = by_attempt(reads)
    assert (recorded, recorded.written) == (expected, expected.written)


@pytest.mark.parametrize(
    ("client", "straight"), [({}, True), ({"closing": True}, False), ({"backlog": 1}, False)]
)
def test_only_an_open_client_with_no_backlog_is_written_to_directly(client, straight):
    with shortcut_to_a_pipe(**client) as (attempt, _, take):
        take(CHUNKED_HEAD)
        assert take(frame(b"one\n\n")) is straight
        attempt.close()
        assert not take(frame(b"late\n\n"))


@pytest.mark.parametrize("payload", [b"data: [DONE]\n\n", b"data: [DO", b"data: [DONE]\n\n: bye\n\n"])
def test_what_may_end_a_stream_goes_the_long_way(payload):
    with shortcut_to_a_pipe() as (_, recorded, take):
        take(CHUNKED_HEAD)
        assert not take(frame(payload))
    assert recorded.body == payload


@pytest.mark.parametrize("backlog", [0, 1])
def test_filters_change_and_withhold_events_in_their_order(backlog):
    changes = (lambda events: events.replace(b"hold\n\n", b""), lambda events: events + b"!")
    filters = [SimpleNamespace(filter_payload=change) for change in changes]
    with shortcut_to_a_pipe(backlog=backlog, filters=filters) as (_, recorded, take):
        for data in (CHUNKED_HEAD, frame(b"hold\n\n"), frame(b"hold\n\non\n\n")):
            take(data)
    assert (recorded.written, recorded.body) == (frame(b"on\n\n!"), b"on\n\n!")
