"""The classifier and the blame, on made-up arrivals."""

import random

import pytest

from proxy.diagnose.delivery import InnerTiming, inner_timing, judge
from proxy.diagnose.doctor import Target, find_culprit
from proxy.diagnose.doctor_report import as_text, draw
from proxy.diagnose.endpoint import TimedRead


def bunches(sizes, every_s, first_s):
    return [TimedRead(first_s + n * every_s, size * 256, size) for n, size in enumerate(sizes)]


STEADY, LUMP = bunches([1] * 96, 0.05, 0.1), bunches([96], 0, 0.9)


@pytest.mark.parametrize(
    ("arrivals", "one_token_s", "pattern", "lump_bytes"),
    [
        (STEADY, 0.1, "streaming", None),
        (bunches([1] * 96, 0.002, 0.02), 0.02, "streaming", None),
        pytest.param(bunches([3] * 32, 0.03, 0.1), 0.1, "streaming", None, id="speculative decoding"),
        pytest.param(bunches([1] * 96, 0.02, 9), 0.1, "streaming", None, id="after a queue"),
        (LUMP, 0.1, "one_lump", None),
        (bunches([16] * 6, 0.8, 0.8), 0.1, "lumps", 4096),
        pytest.param(bunches([16] * 6, 0.04, 0.06), 0.02, "lumps", 4096, id="a fast worker, buffered"),
        (bunches([9, 40, 20, 27], 0.5, 0.5), 0.1, "lumps", None),
        (bunches([96], 0, 0.01), 0.005, "too_fast", None),
        pytest.param(bunches([96], 0, 0.42), 0.4, "too_fast", None, id="fast and far away"),
        pytest.param(bunches([32] * 3, 0.02, 0.01), 0.005, "too_fast", 8192, id="fast, on a busy machine"),
        (bunches([11], 0, 5), 0.1, "too_short", None),
        ([], None, "too_short", None),
    ],
)
def test_patterns(arrivals, one_token_s, pattern, lump_bytes):
    judged = judge(arrivals, one_token_s, None, burst=False)
    assert (judged.pattern, judged.lump_bytes) == (pattern, lump_bytes)
    assert judged.buffered == (pattern in ("one_lump", "lumps"))


def test_jitter_is_not_buffering():
    for seed in range(200):
        chance = random.Random(seed)
        gap_s = chance.choice([0.002, 0.01, 0.05, 0.2])
        times = sorted(0.1 + n * gap_s + chance.expovariate(1 / 0.01) for n in range(96))
        assert (
            judge([TimedRead(at_s, 256, 1) for at_s in times], 0.1, None, burst=False).pattern == "streaming"
        )


def test_a_short_stream_keeps_its_true_span():
    assert judge(bunches([1] * 5, 1, 1), 1, None, burst=False).span_s == 4


@pytest.mark.parametrize(
    ("arrivals", "inner", "path_s", "held_by"),
    [
        (LUMP, InnerTiming(0.1, 0.8, 96), 0, "between"),
        (LUMP, InnerTiming(0.89, 0.001, 96), 0, "worker"),
        (bunches([16] * 6, 0.3, 0.6), InnerTiming(0.1, 1.8, 96), 0.2, "between"),
        pytest.param(bunches([16] * 6, 0.3, 0.6), InnerTiming(0.4, 1.5, 96), 0.2, "worker", id="far away"),
        (STEADY, InnerTiming(0.1, 4.7, 96), 0, None),
        (LUMP, None, 0, None),
    ],
)
def test_which_side_of_tailrace_held_it(arrivals, inner, path_s, held_by):
    assert judge(arrivals, 0.1 + path_s, inner, burst=False, path_s=path_s).held_by == held_by


@pytest.mark.parametrize("comment", [b"{}", b"{no}", b'{"first_output_s":"\xff","span_s":1,"outputs":1}'])
def test_a_garbled_timing_comment_is_ignored(comment):
    assert inner_timing(b": tailrace_timing %b\n" % comment) is None


def layers(*arrivals):
    return [
        Target(f"layer{n}", delivery=None if each is None else judge(each, 0.1, None, burst=False))
        for n, each in enumerate(arrivals)
    ]


def test_the_innermost_layer_with_lumps_is_named():
    assert find_culprit(layers(LUMP, LUMP, STEADY)).url == "layer1"
    assert "event loop" in find_culprit(layers(LUMP, LUMP, LUMP)).cure
    assert find_culprit(layers(STEADY, STEADY)) is None


@pytest.mark.parametrize("innermost", [None, STEADY[:3]], ids=["unreachable", "too short"])
def test_a_layer_that_was_not_judged_is_neither_cleared_nor_replaced(innermost):
    culprit = find_culprit(layers(LUMP, LUMP, innermost))
    assert "layer1, or something behind it" in culprit.fault
    assert "event loop" not in culprit.cure


def test_the_drawing_shows_the_wait_and_the_lump():
    assert draw(judge(LUMP, 0.1, None, burst=False)) == f"0 s |{'·' * 63}▇| 0.90 s"
    assert "about 4096 bytes, the size of a buffer" in as_text(layers(bunches([16] * 6, 0.8, 0.8)))
