"""`Case.judge` raises whatever made the observer fail."""

import json
import random
import re
import tracemalloc

import pytest

from proxy.observe.budget import SHARED_BYTES, Budget
from proxy.observe.observer import BROKEN, Policy
from tests.observe import answers as a
from tests.observe.cases import GOOD, SMALL

MIB = 1024 * 1024
WRONG = [None, True, -1, 0.5, 10**400, 1e308, float("nan"), "", "x", "\ud83d", [], [None], [[]], {}, {"a": 1}]
FIELDS = (
    "model stream stream_options n prompt prompt_embeds echo truncate_prompt_tokens logprobs stop "
    "stop_token_ids include_stop_str_in_output min_tokens tools tool_choice "
    "skip_special_tokens background max_tokens response_format structured_outputs"
)


def spoiled(value):
    """Every way to put one wrong value somewhere in `value`."""
    yield from WRONG
    if isinstance(value, dict):
        yield from (value | {key: bad} for key in value for bad in spoiled(value[key]))
    elif isinstance(value, list) and value:
        yield from ([bad, *value[1:]] for bad in spoiled(value[0]))


def test_a_wrong_type_in_any_field_of_an_answer_is_survived():
    seen = set()
    for case in SMALL:
        for line in case.body.split(b"\n"):
            data = line.removeprefix(b"data: ")
            try:
                value = json.loads(data)
            except ValueError:
                continue
            keys = case.route, *re.findall(rb'"(\w+)":', data)
            if keys not in seen:
                seen.add(keys)
                for bad in spoiled(value):
                    body = case.body.replace(data, json.dumps(bad).encode(), 1)
                    assert "observer_failed" not in a.names(case.judge([body]))
    assert len(seen) > 40


@pytest.mark.parametrize("case", [GOOD, a.completion(a.text("a", "stop")), GOOD.but(route="/invocations")])
def test_a_wrong_type_in_any_field_of_a_request_is_survived(case):
    for field in FIELDS.split():
        for bad in WRONG:
            request = json.dumps({"stream": True, "echo": True, "prompt": "a", field: bad}).encode()
            assert case.but(request=request).judge().outcome in ("completed", "truncated")


def test_damaged_bytes_are_survived():
    rng = random.Random(2)
    for case in SMALL * 4:
        at = rng.randrange(len(case.body) + 1)
        damage = rng.choice([b"\xff", b"\0", b"\r", b"\n\n", b'"', b"\\ud8", b"NaN", b'"a":' + b"[" * 50_000])
        assert "observer_failed" not in a.names(case.judge([case.body[:at], damage, case.body[at:]]))


def many(template, count):
    return (template % number for number in range(count))


CHOICE = b'{"index":%d}'
CALL = b'{"index":%d,"id":"a"}'
IN_CHOICES = b'data: {"choices":[%b]}\n\n'
IN_CALLS = IN_CHOICES % b'{"delta":{"tool_calls":[%b]}}'
FLOODS = {
    "endless line": lambda: [b"x" * MIB] * 40,
    "endless event": lambda: [b"data: " + b"x" * MIB + b"\n"] * 40,
    "long text": lambda: [a.sse(a.delta(content="x" * MIB))] * 20,
    "long arguments": lambda: [a.sse(a.delta(tool_calls=[a.call("x" * (MIB // 2))]))] * 20,
    "deep nesting": lambda: [b'data: {"a":' + b"[" * MIB + b"\n\n"],
    "choices in one event": lambda: [IN_CHOICES % (b"{}," * 10**6 + b"{}")],
    "calls in one event": lambda: [IN_CALLS % (b"{}," * 10**6 + b"{}")],
    "choices across events": lambda: across(IN_CHOICES, CHOICE),
    "calls across events": lambda: across(IN_CALLS, CALL),
}


def across(event, entry):
    entries = list(many(entry, 40_000))
    return [event % b",".join(entries[start : start + 1000]) for start in range(0, len(entries), 1000)]


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_leaves_little_in_memory_and_the_budget_whole(flood):
    policy, pieces = Policy(), FLOODS[flood]()
    observer = a.chat(stop="END").start(policy)
    tracemalloc.start()
    try:
        observer.feed(pieces, [0] * len(pieces))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "observer_failed" not in a.names(observer.verdict(BROKEN))
    assert held < 6 * MIB
    assert peak < 24 * MIB
    assert policy.budget.left_bytes == SHARED_BYTES


@pytest.mark.parametrize("case", [a.chat(a.delta(content="x" * MIB)), a.plain(a.reply(content="x" * MIB))])
def test_past_the_shared_budget_the_worker_is_not_blamed(case):
    policy = Policy(budget=Budget(1000))
    verdict = case.judge(a.in_pieces(case.body), policy=policy)
    assert (verdict.outcome, verdict.findings, policy.budget.left_bytes) == ("completed", [], 1000)


def test_an_ordinary_stream_is_read_when_the_budget_is_spent():
    assert GOOD.judge(policy=Policy(budget=Budget(0))).finish_reasons == ["stop"]
