import json
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.observe import repeat
from proxy.observe.observer import BROKEN, Cut
from tests.observe import answers as a
from tests.observe.cases import GOOD, HUGE, SECOND, SMALL, TOOLS, tool_block

BOM = b"\xef\xbb\xbf"
STREAMS = [case for case in SMALL if case.answer.event_stream]


def split_at_random(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=12))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


@pytest.mark.parametrize(("start", "ending"), [(b"", b"\n"), (BOM, b"\r\n"), (b"", b"\r"), (BOM * 2, b"\n")])
def test_the_verdict_does_not_depend_on_the_split(start, ending):
    rng = random.Random(1)
    for case in STREAMS:
        body = start + case.body.removeprefix(BOM).replace(b"\n", ending)
        whole = case.judge([body])
        if start != BOM * 2:
            assert a.names(whole) == a.names(case.judge())
        assert case.judge(a.in_pieces(body, 1)) == whole
        assert case.judge(split_at_random(body, rng)) == whole
        assert case.judge([event + ending * 2 for event in body.split(ending * 2)]) == case.judge(
            [body + ending * 2]
        )


def test_an_empty_read_inside_crlf_changes_nothing():
    body = b"event: message\r\n" + GOOD.body
    assert GOOD.judge([body[:15], b"", body[15:]]) == GOOD.judge([body])


@pytest.mark.parametrize("line", [b":" + HUGE, a.sse(a.SAY).replace(a.PRIVATE.encode(), HUGE[:-2])], ids=len)
def test_the_size_limit_does_not_depend_on_the_split(line):
    pieces = [a.sse(a.ROLE), a.sse(a.SAY), line, a.sse(a.STOP, a.DONE)]
    verdict = GOOD.judge(pieces)
    assert a.names(verdict) == {"event_too_large"}
    assert verdict == GOOD.judge(a.in_pieces(b"".join(pieces)))


@pytest.mark.parametrize("cut", [None, BROKEN, Cut("cancelled", "client_closed")])
@pytest.mark.parametrize(
    ("case", "last_reason"),
    [
        (GOOD, b'"stop"'),
        (GOOD.but(route=None), b'"stop"'),
        (a.chat(SECOND, a.SAY, n=2), b'"stop"'),
        (a.completion(a.text("a"), a.text("b", "length")), b'"length"'),
        (a.responses(a.ITEM, a.ITEM_TEXT), b"response.completed"),
        (a.messages(a.BLOCK, a.BLOCK_TEXT), b'"end_turn"'),
    ],
)
def test_a_stream_cut_before_its_last_finish_reason_is_never_completed(case, last_reason, cut):
    assert case.judge().outcome == "completed"
    for size in range(case.body.rindex(last_reason) + len(last_reason)):
        assert case.judge([case.body[:size]], cut, saved=size % 2).outcome != "completed", size


# As they stand between the quotes, so some break out of the string.
TEXTS = [
    *(json.dumps(text)[1:-1].encode() for text in ("\n", '"', "\\", "\u00e9", "\ud83d", "")),
    *b"a E ND END <tool _call> { } 1 content c1 , : assistant <|im_end|> <|im_start|>".split(),
    *(b"\xc3\xa9", b"\xff", b"\\", b'"', b"\n\n", b'a", "error": "x', b'a"}, "finish_reason": "stop'),
]
SHAPES = [
    lambda n: a.chat(*[a.delta(content="@")] * n, stop="END", tools=TOOLS),
    lambda n: a.chat(*[a.delta(reasoning="@")] * n),
    lambda n: a.chat(*[a.delta(content="@") | {"usage": {"completion_tokens": 0}}] * n),
    lambda n: a.calling(a.call(""), *[a.call("@", None, None)] * n),
    lambda n: a.completion(a.text(""), *[a.text("@")] * n, a.usage(made=0), echo=True, prompt="aaE"),
    lambda n: a.messages(a.BLOCK, *[a.BLOCK_TEXT | {"delta": a.typed("text_delta", text="@")}] * n),
    lambda n: a.messages(tool_block("")[0], *[tool_block("@")[1]] * n, a.BLOCK_STOP),
]


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(st.lists(st.sampled_from(TEXTS), min_size=2, max_size=10))
def test_the_shortcut_agrees_with_the_full_decoder(texts):
    for shape in SHAPES:
        case, left = shape(len(texts)), list(texts)
        events = [event + b"\n\n" for event in case.body.split(b"\n\n")[:-1]]
        events = [event.replace(b"@", left.pop(0)) if b"@" in event else event for event in events]
        assert case.judge(events) == case.judge([b"".join(events)])


def test_the_usual_event_takes_the_shortcut(monkeypatch):
    taken = []
    monkeypatch.setattr(repeat, "_decode_string", lambda data: taken.append(data) or "x")
    monkeypatch.setattr(repeat, "_decode_strings", lambda data: taken.append(data) or ["x", "x"])
    for letters in "xy", "xyz":
        GOOD.judge([a.sse(a.ROLE), *(a.sse(a.delta(content=letter)) for letter in letters)])
    assert taken == [b'"y"', b'["y"\n,"z"]'], "one alone, and then a run"
