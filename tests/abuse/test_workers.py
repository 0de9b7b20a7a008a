"""A worker whose answer is garbage, has no end, or floods."""

import http.client
import json
import random
import re

import pytest

from tests.abuse.rig import MIB, heavy, read_head
from tests.support import wire

pytestmark = [pytest.mark.xdist_group("abuse"), pytest.mark.timeout(300)]

BLOCK_BYTES = 60_000
# A start, what repeats after it, and for how many blocks. Each stops, so that a missing limit fails a test.
ANSWERS = {
    "garbage": (b"", random.Random(1).randbytes(1000), 100),
    "endless_header": (b"HTTP/1.1 200 OK\r\nX: ", b"a", 100),
    "endless_head": (b"HTTP/1.1 200 OK\r\n", b"X: y\r\n", 100),
    "endless_100": (b"", b"HTTP/1.1 100 Continue\r\n\r\n", 10),
    "endless_103": (b"", b"HTTP/1.1 103 Early Hints\r\n\r\n", 10),
    "garbage_in_stream": (wire.STREAM_HEAD, b"\xff\x00\r\n", 100),
    "endless_size_line": (wire.STREAM_HEAD + b"1;", b"a", 100),
    "endless_trailers": (wire.STREAM_HEAD + b"0\r\n", b"X: y\r\n", 100),
    "endless_line": (wire.STREAM_HEAD + wire.chunk(b"data: "), wire.chunk(b"a" * 50_000), 6000),
    "tiny_chunks": (wire.STREAM_HEAD, wire.chunk(b"a"), 50),
    "tiny_events": (wire.STREAM_HEAD, wire.chunk(b"data: {}\n\n"), 50),
    "tiny_extended_chunks": (wire.STREAM_HEAD, b"1;x\r\na\r\n", 10),
}
FLOODS = ("endless_line", "tiny_chunks", "tiny_events", "tiny_extended_chunks")


def ask_for(rig, name):
    start, unit, times = ANSWERS[name]
    # But for a flood, the worker stays open, so only tailrace can end the request.
    end = wire.LAST_CHUNK if name in FLOODS else b""
    parts = {"start": start, "block": unit * (BLOCK_BYTES // len(unit)), "end": end}
    body = json.dumps({part: data.decode("latin-1") for part, data in parts.items()} | {"times": times})
    return rig.connect(wire.post("/v1/stub/raw", body.encode(), [("Connection", "close")]))


@pytest.mark.parametrize("name", ["garbage", "endless_header", "endless_head", "endless_100", "endless_103"])
def test_an_answer_with_no_valid_head_becomes_a_502(rig, name):
    with rig.under_load(), ask_for(rig, name).makefile("rb") as answer:
        received = answer.read()
        interim = [b"103"] * 100 if name == "endless_103" else []
        assert re.findall(rb"HTTP/1.1 (\d+)", received) == [*interim, b"502"]
        assert b'"upstream_closed"' in received


@pytest.mark.parametrize("name", ["garbage_in_stream", "endless_size_line", "endless_trailers"])
def test_a_stream_with_broken_framing_is_cut_with_an_error(rig, name):
    with rig.under_load(), read_head(ask_for(rig, name)) as response:
        with pytest.raises(http.client.IncompleteRead) as cut:
            response.read()
        assert b'"upstream_closed"' in cut.value.partial


@heavy
@pytest.mark.parametrize(
    ("name", "start_bytes", "unit_bytes"),
    [
        ("endless_line", 6, 50_000),
        ("tiny_chunks", 0, 1),
        ("tiny_events", 0, 10),
        ("tiny_extended_chunks", 0, 1),
    ],
)
def test_a_flood_is_relayed_whole(rig, name, start_bytes, unit_bytes):
    _, unit, blocks = ANSWERS[name]
    with rig.under_load(), read_head(ask_for(rig, name)) as response:
        received = sum(map(len, iter(lambda: response.read(MIB), b"")))
        assert received == start_bytes + blocks * (BLOCK_BYTES // len(unit)) * unit_bytes
