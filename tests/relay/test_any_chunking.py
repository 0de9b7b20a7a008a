"""However the worker frames its bytes and the network splits them, the client gets them."""

import asyncio
import contextlib
import itertools
import re

import pytest
import uvloop
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import wire
from tests.support.client import Client
from tests.support.fake_worker import FakeWorker
from tests.support.inprocess import running

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
# Payloads that look like framing are what would fool a shortcut past the parser.
LOOK_ALIKES = [b"\r\n", b"\r", b"\n\n", wire.LAST_CHUNK, b"1\r\nx\r\n", b"5\r\n", b"data: 1\n\n", b"x" * 300]
payloads = st.lists(st.sampled_from(LOOK_ALIKES) | st.binary(min_size=1, max_size=20), min_size=1, max_size=4)
size_lines = st.sampled_from([b"%x", b"%x", b"%x", b"%X", b"00%x", b"%x;name", b'%x;a=1;b="0"'])
chunk_lists = st.lists(st.tuples(size_lines, payloads.map(b"".join)), max_size=8)
endings = st.sampled_from([b"0\r\n\r\n", b"000\r\n\r\n", b"0;last\r\n\r\n", b"0\r\nX-Sum: 1\r\nA: b\r\n\r\n"])
heads = st.sampled_from(
    [wire.STREAM_HEAD, wire.response_head([wire.JSON, wire.CHUNKED]), wire.STREAM_HEAD.replace(b"\r", b"")]
)
versions = st.sampled_from(["1.1", "1.0"])


@pytest.fixture
def relay(socket_dir):
    """A function that sends pieces from the worker, closes, and returns what the client made of them."""

    async def exchange(pieces, version):
        async def script(call):
            await call.send_apart(pieces)
            call.close()

        worker.script = script
        with contextlib.closing(await Client.connect(tailrace.address)) as client:
            response = await client.ask(wire.post(version=version))
            assert client.unread == b""
            return response

    # One tailrace serves all examples, so whatever one leaves in a shared buffer meets the next.
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        stack = contextlib.AsyncExitStack()
        try:
            worker = runner.run(stack.enter_async_context(FakeWorker(str(socket_dir / "worker.sock"))))
            tailrace = runner.run(stack.enter_async_context(running(worker)))
            yield lambda pieces, version="1.1": runner.run(exchange(pieces, version))
        finally:
            runner.run(stack.aclose())


def frames_of(chunks):
    return [size_line % len(payload) + b"\r\n" + payload + b"\r\n" for size_line, payload in chunks]


def split(data, frames):
    """Cuts at some frame boundaries, as a real worker does, near them, anywhere, and around look-alikes."""
    whole = b"".join(frames)
    boundaries = list(itertools.accumulate(map(len, frames)))
    near = st.builds(int.__add__, st.sampled_from(boundaries), st.integers(-3, 5))
    cuts = data.draw(st.sets(near | st.integers(0, len(whole)), max_size=8))
    cuts |= set(boundaries) - data.draw(st.sets(st.sampled_from(boundaries)))
    if data.draw(st.booleans()):
        cuts |= {edge for match in re.finditer(b"1\r\nx\r\n", whole) for edge in match.span()}
    edges = sorted({0, len(whole), *(cut for cut in cuts if 0 < cut < len(whole))})
    return [whole[begin:end] for begin, end in itertools.pairwise(edges)]


@seeded
@given(head=heads, chunks=chunk_lists, ending=endings, version=versions, data=st.data())
def test_the_client_gets_the_workers_bytes(relay, head, chunks, ending, version, data):
    response = relay(split(data, [head, *frames_of(chunks), ending]), version)
    assert (response.status, response.ending) == (200, "complete")
    assert response.body == b"".join(payload for _, payload in chunks)


@settings(seeded, max_examples=60)
@given(head=heads, chunks=chunk_lists, ending=endings, version=versions, data=st.data())
def test_an_answer_cut_at_any_byte_never_looks_complete(relay, head, chunks, ending, version, data):
    body = b"".join(frames_of(chunks)) + ending
    kept = body[: data.draw(st.integers(0, len(body) - 1))]
    response = relay(split(data, [head, kept]), version)
    assert response.ending == ("closed" if version == "1.1" else "reset")


def test_every_single_split_and_single_bytes_give_the_same_body(relay):
    payloads = [b"data: 1\n\n", b"1\r\nx\r\n", wire.LAST_CHUNK, b"\r\n"]
    body = wire.chunked(payloads)
    splits = [[wire.STREAM_HEAD, body[:cut], body[cut:]] for cut in range(1, len(body))]
    for pieces in [*splits, [bytes([byte]) for byte in wire.STREAM_HEAD + body]]:
        response = relay(pieces)
        assert (response.body, response.ending) == (b"".join(payloads), "complete"), pieces


def test_chunks_around_the_size_of_the_read_buffer_arrive_whole(relay):
    for size in range(2**16 - 10, 2**16 + 2):
        payloads = [b"a" * size, b"b", b"c" * size]
        response = relay([wire.STREAM_HEAD, *map(wire.chunk, payloads), wire.LAST_CHUNK])
        assert response.body == b"".join(payloads)


def test_a_read_that_only_looks_like_a_chunk_is_not_taken_for_one(relay):
    inner = wire.chunk(b"x")
    for pieces, body in (
        ([b"%x\r\n" % len(inner), inner, b"\r\n"], inner),
        ([b"1", inner, b"y" * 14 + b"\r\n"], b"x\r\n" + b"y" * 14),
        ([b"%x;name\r\n" % len(inner), inner, b"\r\n"], inner),
        ([wire.chunk(b"a" * 5) + wire.chunk(b"b")], b"aaaaab"),
    ):
        response = relay([wire.STREAM_HEAD, *pieces, wire.LAST_CHUNK])
        assert (response.body, response.ending) == (body, "complete"), pieces
