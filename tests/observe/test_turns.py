"""No answer makes one call of the observer long. Work is counted, and never timed."""

import json
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.observe.budget import SHARED_BYTES
from proxy.observe.decoding import WINDOW_BYTES, repair
from proxy.observe.observer import BROKEN, Policy
from tests.observe import answers as a
from tests.observe.cases import SMALL, TOOLS

MIB = 1024 * 1024
NAN = float("nan")
LOGPROBS = {"prompt_logprobs": [{"7": {"logprob": -1.5, "decoded_token": "水"}}] * 40_000 + [NAN]}
CHOICES = [{"index": index, "message": {"content": "a"}, "finish_reason": "stop"} for index in range(8000)]
LONG_JSON = json.dumps({"a": "x" * (MIB - 100)})
BLOCKS = [a.typed("tool_use", id=str(number), name="f", input={"a": 1}) for number in range(8000)]
ITEMS = [a.typed("message", content=[{"text": "a"}] * 4)] * 4000
HEAVY = {
    "an event that needs repair": lambda: a.chat(a.SAY | LOGPROBS),
    "an event of no known dialect": lambda: a.chat(a.SAY | LOGPROBS).but(route="/invocations"),
    "a malformed event": lambda: a.messages(a.BLOCK | LOGPROBS | {"index": "x"}),
    "an error event": lambda: a.stream({"error": LOGPROBS | {"code": 400}}),
    "a long text": lambda: a.chat(a.delta(content="word " * MIB + "END"), stop="END", tools=TOOLS),
    "a long Responses delta": lambda: a.responses(a.ITEM, a.ITEM_TEXT | {"delta": "word " * MIB}),
    "many small events": lambda: a.chat(b"data:{}\n\n" * 4000),
    "many lines": lambda: a.chat(b"data:\r" * 15_000 + b"\r"),
    "many calls": lambda: a.chat(a.delta(tool_calls=[a.call("{}", str(n), index=n) for n in range(8000)])),
    "long calls that end at once": lambda: a.calling(*(a.call(LONG_JSON, str(n), index=n) for n in range(4))),
    "a plain answer": lambda: a.plain(a.reply() | LOGPROBS),
    "a plain answer with many choices": lambda: a.plain(a.chunk(*CHOICES), n=8000),
    "a plain answer with many blocks": lambda: a.plain(a.typed("message", content=BLOCKS), a.MESSAGES),
    "a plain answer with many items": lambda: a.plain({"status": "completed", "output": ITEMS}, a.RESPONSES),
    "an error's body": lambda: a.plain({"error": LOGPROBS | {"code": 400}}, status=400),
}
LIMITS = {"calls": 60_000, "large decodes": 1, "characters": 128 * 1024}


@contextmanager
def counting():
    work = Counter()

    def count(frame, event, called):
        work["calls"] += event in ("call", "c_call")
        if event == "c_call" and called.__qualname__ == "Decoder.decode":
            work["large decodes"] += len(frame.f_locals.get("data", b"")) > MIB // 2
        elif event == "call" and frame.f_code.co_qualname == "Text.add":
            work["characters"] += len(frame.f_locals["text"])

    sys.setprofile(count)
    try:
        yield work
    finally:
        sys.setprofile(None)


def start_in_turns(case, policy=None):
    observer = case.start(policy or Policy())
    observer.in_turns = True
    return observer


def judge_in_turns(case):
    """The verdict, and the work of each call."""
    observer, turns = start_in_turns(case), []

    def call(method, *arguments, **options):
        with counting() as work:
            method(*arguments, **options)
        turns.append(work)

    for piece in [*a.in_pieces(case.body), None]:
        call(observer.feed, [piece], [0.0]) if piece else call(observer.end, clean=True)
        while observer.is_behind:
            call(observer.take_turn)
    return observer.verdict(None), turns


@pytest.mark.parametrize("name", HEAVY)
def test_a_heavy_answer_is_read_whole_in_short_turns(name):
    case = HEAVY[name]()
    verdict, turns = judge_in_turns(case)
    assert verdict == case.judge()
    assert verdict.read_whole
    for kind, limit in LIMITS.items():
        assert max(work[kind] for work in turns) <= limit, kind


def test_an_ordinary_answer_leaves_no_work():
    for case in SMALL:
        if len(case.body) < 8192:
            observer = start_in_turns(case)
            observer.feed([case.body], [0.0])
            assert not observer.is_behind
            observer.end(clean=True)
            assert not observer.is_behind


def test_what_comes_while_work_is_left_waits_its_turn():
    case = HEAVY["a long text"]()
    observer = start_in_turns(case)
    for piece in a.in_pieces(case.body):
        observer.feed([piece], [0.0])
    observer.end(clean=True)
    assert observer.is_behind
    while observer.is_behind:
        observer.take_turn()
    assert observer.verdict(None) == case.judge()


def test_a_verdict_gives_up_the_work_that_is_left_and_says_so():
    case, policy = HEAVY["a long text"](), Policy()
    observer = start_in_turns(case, policy)
    observer.feed([case.body], [0.0])
    with counting() as work:
        verdict = observer.verdict(BROKEN)
    assert (verdict.outcome, verdict.read_whole, work["calls"] < 100) == ("truncated", False, True)
    assert policy.budget.left_bytes == SHARED_BYTES


def test_watching_for_loops_costs_no_more_with_many_choices():
    def calls_for_one_event(n):
        observer = a.stream(n=n).start()
        observer.feed([a.sse(*(a.delta(content="a", index=index) for index in range(n)))], [0.0])
        assert not observer.is_caught_in_loop
        with counting() as work:
            observer.feed([a.sse(a.delta(content="b"))], [0.0])
            assert not observer.is_caught_in_loop
            assert not observer.stream.reader.finished
        return work["calls"]

    assert calls_for_one_event(2000) == calls_for_one_event(20)


def test_a_loop_is_caught_whichever_choice_wrote_last():
    observer = a.stream(n=2).start()
    for events, is_caught in [
        ([a.delta(content="ab"), a.delta(content="ab")], False),
        ([*[a.delta(content="ab" * 300)] * 7, a.delta(content="x", index=1)], True),
    ]:
        observer.feed([a.sse(event) for event in events], [0.0] * len(events))
        assert observer.is_caught_in_loop == is_caught


ODD_TEXT = st.lists(st.sampled_from(["NaN", "Infinity", '"', "\\", "\\ud83d", "\ud83d", "\udc00", "😀", "a"]))
ODD_VALUES = st.lists(ODD_TEXT.map("".join) | st.sampled_from([NAN, float("inf"), -float("inf")]), max_size=4)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(ODD_VALUES, st.integers(0, 60))
def test_a_repair_changes_only_constants_and_lone_surrogates_wherever_a_window_ends(values, margin):
    written = b" " * (WINDOW_BYTES - margin) + json.dumps(values).encode()
    meant = [
        value.translate(dict.fromkeys(range(0xD800, 0xE000), "\ufffc")) if isinstance(value, str) else value
        for value in json.loads(written, parse_constant=lambda name: -0.5 if name[0] == "-" else 0.5)
    ]
    assert json.loads(repair(written)) == meant


def test_a_lone_surrogate_in_a_large_event_is_no_fault():
    event = b"data: %b\n\n" % json.dumps(a.delta(content="a\ud83d") | {"more": "x" * WINDOW_BYTES}).encode()
    assert a.chat(event).judge().findings == []
