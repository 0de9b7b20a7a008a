"""What a body's shape can make the hand-off and the screening spend."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.observe.document import MAX_FIELDS, MAX_NAME_CHARACTERS, read_fields
from proxy.relay.prefill import transfer_params
from proxy.relay.remote_hosts import KEPT_CHARACTERS, WINDOW_BYTES, names_remote_host, outline
from tests.prefill.phases import BODY, PARAMS, TEXT, reply, via
from tests.prefill.test_own_parameters import REMOTE, is_denied

MIB = 2**20


def keys(count):
    return b"{%b}" % b",".join(b'"%d":0' % number for number in range(count))


def peak_bytes(function, body):
    tracemalloc.start()
    try:
        function(body)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("function", [read_fields, transfer_params, names_remote_host])
def test_many_keys_cost_no_more_than_a_few_copies(function):
    body = bytearray(keys(300_000))
    assert peak_bytes(function, body) < 3 * len(body)


def test_screening_does_not_copy_a_long_string():
    body = bytearray(
        json.dumps({"kv_transfer_params": None, "prompt": "\U0001f600" + "a" * 8 * MIB}), "ascii"
    )
    assert peak_bytes(names_remote_host, body) < MIB


def test_the_limits_on_keys_are_exact():
    assert len(read_fields(keys(MAX_FIELDS))) == MAX_FIELDS
    assert read_fields(keys(MAX_FIELDS + 1)) is None
    assert read_fields(b"{%b}" % b",".join([b'"a":0'] * (MAX_FIELDS + 1))) is None
    assert read_fields(b'{"%b":0}' % (b"a" * MAX_NAME_CHARACTERS))
    assert read_fields(b'{"%b":0}' % (b"a" * (MAX_NAME_CHARACTERS + 1))) is None


async def test_too_many_keys_skip_the_hand_off_and_fail_a_reply(split, prefiller, worker):
    tailrace = await split()
    wide = json.loads(keys(MAX_FIELDS))
    body = json.dumps(json.loads(BODY) | wide).encode()
    assert (await tailrace.fetch(via(prefiller, body))).body == TEXT
    await tailrace.request_line(prefill="skipped")
    assert worker.calls[0].body == body
    for prefiller.script in (
        reply(kv_transfer_params=PARAMS, **wide),
        reply(kv_transfer_params=PARAMS | wide),
    ):
        assert (await tailrace.fetch(via(prefiller))).status == 502


def test_a_long_text_neither_counts_as_structure_nor_hides_a_host():
    start = json.dumps({"kv_transfer_params": None, "prompt": '{"a": [1, "\\\\"]},' * 400_000})[:-1]
    assert not is_denied(start + "}")
    assert is_denied(f"{start}, {REMOTE[1:]}")


def test_a_mention_is_found_across_two_windows():
    for padding in range(WINDOW_BYTES - 24, WINDOW_BYTES):
        assert is_denied(" " * padding + REMOTE)


TEXTS = st.builds(lambda text, times: text * times, st.text('a"\\\nu\x00,:', max_size=6), st.integers(0, 900))


@given(st.lists(TEXTS, max_size=8), st.integers(0, 3000), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_an_outline_is_the_document_with_its_strings_cut(texts, before_a_windows_end, encoding):
    body = " " * (WINDOW_BYTES - before_a_windows_end) + json.dumps(texts)
    cut = [text[:KEPT_CHARACTERS] for text in texts]
    assert json.loads(outline(body.encode(encoding))) == cut


def test_an_outline_of_broken_json_ends():
    for body in (b'"', b'"\\', b'"\\u12', b'["\\uzzzz", "a', b"\x00", b"\xff\xfe\x00"):
        assert outline(body) is not None
