"""Loops against a plain search, the memory of long texts, and counts and errors in Messages."""

import random
import time

import pytest

from proxy.observe.budget import FREE_BYTES, Budget
from proxy.observe.observer import BROKEN, Cut, Policy
from proxy.observe.text import ends_in_loop
from tests.observe.answers import (
    BLOCK,
    BLOCK_TEXT,
    DONE,
    ITEM,
    ITEM_TEXT,
    MESSAGES,
    OPENING,
    RESPONSES,
    ROLE,
    SAY,
    START,
    STOP,
    chat,
    delta,
    messages,
    names,
    plain,
    reply,
    responses,
    sse,
    stream,
    typed,
    usage,
)
from tests.observe.cases import HUGE
from tests.observe.output_cases import FAILURE, JSON, tools


def test_a_loop_is_found_exactly_where_trying_every_unit_finds_one():
    chance, found = random.Random(0), []
    for _ in range(1500):
        unit = "".join(chance.choices("ab", k=chance.choice([1, 2, 5, 31, 33, 100, 256, 257])))
        unit = chance.choice([unit, "a" * (len(unit) - 1) + "b"])
        least = max(256, 8 * len(unit))
        text = "start" + (unit * 300)[: least + chance.randint(-2, 2)]
        runs = (
            (size, text[-max(256, 8 * size) :]) for size in range(1, 257) if max(256, 8 * size) <= len(text)
        )
        found.append(any(run[size:] == run[:-size] for size, run in runs))
        assert ends_in_loop(text, 256) == found[-1], unit
    assert 300 < sum(found) < 1200


@pytest.mark.parametrize("cut", [BROKEN, Cut("cancelled", "client_closed")])
def test_an_answer_that_is_cut_off_in_a_loop_or_in_garbage_has_its_findings(cut):
    assert names(stream(ROLE, delta(content="\ufffd" * 300)).judge(cut=cut)) == {
        "output_loop",
        "text_garbled",
    }


def test_a_messages_stream_that_vllm_ends_for_repeating_itself_has_its_loop_found():
    """vLLM has no word for `repetition` in Messages, so it looks like an abort."""
    case = messages(BLOCK, BLOCK_TEXT | {"delta": typed("text_delta", text="!" * 300)}, reason=None)
    assert names(case.judge()) == {"engine_abort", "output_loop"}


@pytest.mark.parametrize("lost", [b"data: {\n\n", HUGE], ids=len)
def test_a_stop_reason_that_may_be_in_an_unread_event_is_no_abort(lost):
    assert messages(BLOCK, BLOCK_TEXT, lost, reason=None).judge().outcome == "completed"


def test_a_change_of_turn_is_found_wherever_events_and_the_kept_end_divide_it():
    change = "<|eot_id|>\n<|start_header_id|>assistant"
    for before in range(200, 270):
        letters = [sse(delta(content=letter)) for letter in "".join(map(str, range(200)))[:before] + change]
        pieces = [sse(ROLE), *letters, sse(SAY, STOP, DONE)]
        [finding] = chat().judge(pieces).findings
        assert (finding.rule.name, finding.event) == ("template_token_leaked", 1 + len(letters))


@pytest.mark.parametrize("fault", [("</th", "ink", ">"), ("<|im_end|>", "<|im_start|>", "user")])
def test_a_finding_in_the_text_is_placed_at_its_event_in_a_batch_too(fault):
    events = [sse(delta(content=piece)) for piece in ["a", "b", "c", *fault, "d", "e"]]
    case = chat(*events)
    [finding] = case.judge([sse(ROLE), *events, case.body[len(sse(ROLE, *events)) :]]).findings
    assert (finding.event, finding.offset) == (7, len(sse(ROLE, *events[:5])))


def test_a_long_text_takes_nothing_from_the_shared_budget():
    observer = stream(**tools()[0]).start(Policy(budget=Budget(0)))
    events = [sse(ROLE), *(sse(delta(content=f"\U0001f30a {number}" * 9)) for number in range(5000))]
    observer.feed(events, [0.0] * len(events))
    text = observer.stream.reader._choices[0].output.text()
    assert 4 * len(text._end + text._new) < FREE_BYTES
    assert observer.verdict(BROKEN).read_whole


def test_the_verdict_says_when_a_limit_kept_part_of_the_answer_from_the_rules():
    long = "x" * (2**20 + 1)
    assert not chat(delta(content=long), **JSON[0]).judge().read_whole
    assert not plain(reply(content=long)).judge(policy=Policy(budget=Budget(0))).read_whole
    assert plain(reply(content=long)).judge().read_whole


@pytest.mark.parametrize(
    ("count", "tokens"), [(float("nan"), None), (2.5, None), ("2", None), (True, None), (2.0, 2)]
)
def test_a_count_that_is_not_a_whole_number_is_unknown(count, tokens):
    verdict = chat(SAY, usage(made=1), usage(made=count)).judge()
    assert (verdict.input_tokens, verdict.output_tokens, verdict.findings) == (3, tokens, [])


CACHED = {"input_tokens": 8, "cache_read_input_tokens": 9000, "cache_creation_input_tokens": 992}


@pytest.mark.parametrize(
    ("first", "last", "tokens"),
    [
        (CACHED, {}, 10_000),
        (CACHED, {"input_tokens": 9}, 10_001),
        ({}, CACHED, 10_000),
        (CACHED, {"cache_read_input_tokens": 0.5}, None),
    ],
)
def test_the_input_of_messages_includes_cached_tokens(first, last, tokens):
    end = typed("message_delta", delta={"stop_reason": "end_turn"}, usage=last | {"output_tokens": 2})
    events = typed("message_start", message={"usage": first}), BLOCK, BLOCK_TEXT, end, typed("message_stop")
    assert stream(*events, route=MESSAGES).judge().input_tokens == tokens
    assert plain(typed("message", usage=first | last), MESSAGES).judge().input_tokens == tokens


def test_a_stop_reason_in_message_start_is_kept():
    start = typed("message_start", message={"content": [typed("text", text="No")], "stop_reason": "refusal"})
    assert stream(start, typed("message_stop"), route=MESSAGES).judge().finish_reasons == ["refusal"]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("invalid_request_error", "inband_4xx"),
        ("rate_limit_error", "inband_4xx"),
        ("overloaded_error", "inband_error"),
    ],
)
def test_an_error_of_messages_is_blamed_by_its_type(kind, reason):
    assert stream(START, typed("error", error=typed(kind)), route=MESSAGES).judge().reason == reason


def test_a_whole_plain_answer_without_a_finish_reason_is_not_truncated_but_a_cut_one_is():
    whole = plain(reply(None))
    assert [case.judge().outcome for case in (whole, whole.but(body=whole.body[:-3]))] == [
        "completed",
        "truncated",
    ]


@pytest.mark.parametrize(
    "case",
    [messages(BLOCK, BLOCK_TEXT, FAILURE, **JSON[1]), responses(ITEM, ITEM_TEXT, FAILURE, **JSON[2])],
)
def test_an_answer_that_is_closed_after_an_error_did_not_stop_by_itself(case):
    assert names(case.judge()) == {"inband_error"}


def test_a_stop_reason_in_message_start_does_not_finish_the_blocks_that_follow():
    start = typed("message_start", message=OPENING | {"stop_reason": "end_turn"})
    case = stream(start, BLOCK, BLOCK_TEXT, route=MESSAGES, **JSON[1])
    verdict = case.judge(cut=Cut("cancelled", "client_closed"))
    assert (verdict.outcome, verdict.findings) == ("cancelled", [])


@pytest.mark.parametrize("odd", ["x", 1, ["x"], [[1]], {"text": [1]}, [{"text": [1], "refusal": [1]}]])
def test_an_unknown_kind_of_item_or_block_may_use_known_keys_in_its_own_way(odd):
    item = typed("novel", id="n", content=odd, summary=odd, caller=odd, arguments=odd)
    assert not responses(typed("response.output_item.added", item=item)).judge().findings
    assert not plain({"status": "completed", "output": [item]}, RESPONSES).judge().findings
    message = typed("message", content=[typed("novel", caller=odd)], stop_reason="end_turn")
    assert not plain(message, MESSAGES).judge().findings


@pytest.mark.parametrize(("status", "found"), [("ok", {"bad_event"}), ("queued", set())])
def test_a_status_alone_is_an_answer_only_if_responses_has_that_status(status, found):
    assert names(plain({"status": status}, RESPONSES).judge()) == found


def test_a_text_full_of_brackets_is_searched_for_markup_quickly():
    case = plain(reply(content="<" * 8_000_000), **tools()[0])
    before_s = time.process_time()
    assert not case.judge().findings
    assert time.process_time() - before_s < 1


def test_a_list_of_tools_with_too_many_objects_is_not_decoded():
    listed = [{"name": "f", "examples": [{}] * 100_000}]
    assert not chat(tools=listed).start().stream.reader.asked.tool_names


@pytest.mark.parametrize("last", [FAILURE, typed("message_delta", delta={"stop_reason": "end_turn"})])
def test_a_stream_that_has_failed_or_finished_is_not_caught_in_its_loop(last):
    observer = stream(route=MESSAGES).start()
    observer.feed([sse(START, BLOCK, BLOCK_TEXT | {"delta": typed("text_delta", text="!" * 5000)})], [0])
    assert observer.is_caught_in_loop
    observer.feed([sse(last)], [0])
    assert not observer.is_caught_in_loop
