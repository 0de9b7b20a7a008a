"""A worker whose answer is garbage, has no end, or floods."""

import http.client
import re

import pytest

from tests.abuse.rig import MIB, heavy, read_head
from tests.abuse.unruly_worker import ANSWERS, BLOCK_BYTES
from tests.support import wire

pytestmark = [pytest.mark.xdist_group("abuse"), pytest.mark.timeout(300)]


def ask_for(rig, name):
    return rig.connect(wire.post(f"/v1/bad/{name}", headers=[("Connection", "close")]))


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
