"""A stream that loses its worker goes on from its text, and the client sees one answer."""

import json
import re

import pytest

from tests.support import wire
from tests.support.engine import ANSWER, ERROR, split, token_ids
from tests.support.recovering import (
    COMPLETIONS,
    TOOLS,
    USAGE,
    ask,
    begin,
    crash,
    cut_and_recover,
    events_in,
    hear,
    next_generation,
    shows_error,
)
from tests.support.streams import CHAT, DONE, choice_event, event, messages_events

BEGUN = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Water flows"}]
REQUESTS = {
    "chat": ask(**USAGE),
    "no usage": ask(),
    "usage on every chunk": ask(stream_options={"include_usage": True, "continuous_usage_stats": True}),
    "max_tokens": ask(max_tokens=12, **USAGE),
    "max_tokens as text": ask(max_tokens="12", **USAGE),
    "max_completion_tokens": ask(max_completion_tokens=12, max_tokens=3, **USAGE),
    "tools that may not be called": ask(tools=TOOLS, tool_choice="none", **USAGE),
    "no tools": ask(tools=[], **USAGE),
    "options that are off": ask(n=1, echo=False, logprobs=None, response_format={"type": "text"}, **USAGE),
    "a begun answer": ask(messages=BEGUN, continue_final_message=True, add_generation_prompt=False, **USAGE),
    "greedy with a stop string": ask(stop=[" END is"], temperature=0, **USAGE),
    "completions": ask(COMPLETIONS, **USAGE),
    "the default limit of completions": ask(COMPLETIONS, max_tokens=..., **USAGE),
    "a null limit on completions": ask(COMPLETIONS, max_tokens=None, **USAGE),
    "a list of one prompt": ask(COMPLETIONS, prompt=["Go<assistant>"], **USAGE),
    "token ids": ask(COMPLETIONS, prompt=token_ids("Go<assistant>"), **USAGE),
}


@pytest.mark.parametrize("events", [1, 9])
@pytest.mark.parametrize("name", REQUESTS)
async def test_the_client_gets_the_answer_of_an_undisturbed_run(tailrace, engine, name, events):
    undisturbed = hear(await tailrace.fetch(REQUESTS[name]))
    response = await cut_and_recover(tailrace, engine, REQUESTS[name], events)

    assert hear(response) == undisturbed
    first, line = await tailrace.request_line(1), await tailrace.request_line(2)
    # A role alone is no output.
    result, by = (
        ("retried", None) if events == 1 and CHAT.encode() in REQUESTS[name] else ("continued", "text")
    )
    assert (line["outcome"], line["recovery"], line["recovery_via"]) == ("completed", result, "worker")
    assert line["recovery_by"] == by
    for field in ("findings", "finish_reasons", "input_tokens", "output_tokens"):
        assert line[field] == first[field]
    assert (first["recovery"], first["recovery_s"]) == (None, None)
    assert line["recovery_s"] > 0
    assert line["bytes_out"] == len(response.body)
    assert await tailrace.metric("tailrace_recoveries_total", result=result) == 1


async def test_a_greedy_answer_goes_back_over_a_run_of_white_space(tailrace, engine):
    assert hear(await cut_and_recover(tailrace, engine, ask(temperature=0), 7)).text == ANSWER
    assert json.loads(engine.generations[1].body)["messages"][-1]["content"] == "Water flows downhill"


@pytest.mark.parametrize("template", ["open", "trims"])
@pytest.mark.parametrize("fields", [{}, {"temperature": 0}, {"temperature": 0, "stop": ["xy"]}], ids=str)
@pytest.mark.parametrize("answer", ["Done.\n\nNext", "Do (it):\nNext", "One\n\n---\n\nTwo", "**\n\nTwo"])
async def test_no_text_ends_between_punctuation_and_the_newline_in_its_token(
    tailrace, engine, monkeypatch, template, fields, answer
):
    llama_3 = re.compile(r"<\w+>| ?\w+| ?[^\s\w<]+\n*|\n+|.")
    monkeypatch.setattr("tests.support.engine._TOKEN", llama_3)
    monkeypatch.setattr("tests.support.engine.ANSWER", answer)
    engine.template = template
    request = ask(**fields, **USAGE)
    undisturbed = hear(await tailrace.fetch(request))
    assert hear(await cut_and_recover(tailrace, engine, request, len(split(answer)))) == undisturbed


async def test_a_sampled_answer_need_not_make_punctuation_again_that_is_a_token_of_its_own(tailrace, engine):
    engine.template = "trims"
    await cut_and_recover(tailrace, engine, ask(), 7)
    assert json.loads(engine.generations[1].body)["messages"][-1]["content"].rstrip().endswith(".")


async def test_a_null_limit_is_none_on_a_worker_that_has_gone_past_the_default(tailrace, engine):
    engine.default_tokens = None
    assert hear(await cut_and_recover(tailrace, engine, ask(COMPLETIONS, max_tokens=None), 20)).text == ANSWER


async def test_a_stream_with_tools_starts_afresh_if_it_has_no_text(tailrace, engine):
    assert hear(await cut_and_recover(tailrace, engine, ask(tools=TOOLS), 1)).text == ANSWER


async def test_a_long_prompt_is_counted_exactly(tailrace, engine):
    request = ask(messages=[{"role": "user", "content": " word" * 5000}], **USAGE)
    undisturbed = hear(await tailrace.fetch(request))
    assert hear(await cut_and_recover(tailrace, engine, request, 5)) == undisturbed


async def test_it_works_under_strict(start, engine):
    tailrace = await start(RECOVER="true", STRICT="true")
    assert hear(await cut_and_recover(tailrace, engine, ask(), 5)).text == ANSWER


async def test_min_tokens_counts_the_first_attempts_too(tailrace, engine):
    await cut_and_recover(tailrace, engine, ask(min_tokens=10, max_tokens=20), 5)
    second = json.loads(engine.generations[1].body)
    assert (second["min_tokens"], second["max_tokens"]) == (6, 16)


async def test_white_space_that_the_template_trims_is_neither_lost_nor_doubled(tailrace, engine):
    engine.template = "trims"
    undisturbed = hear(await tailrace.fetch(ask(**USAGE)))
    assert "".join(split(ANSWER)[:6]).endswith(".\n\n")
    assert hear(await cut_and_recover(tailrace, engine, ask(**USAGE), 7)) == undisturbed


@pytest.mark.parametrize(("includes", "text"), [(True, "Water flows downhill"), (False, "Water flows")])
async def test_a_stop_string_that_begins_before_the_cut_ends_the_answer(tailrace, engine, includes, text):
    engine.holds_back_stops = False
    request = ask(stop=["flows downhill"], include_stop_str_in_output=includes, **USAGE)
    undisturbed = hear(await tailrace.fetch(request))
    heard = hear(await cut_and_recover(tailrace, engine, request, 3))
    assert (heard.text, heard.reasons, heard.usage) == (text, ["stop"], undisturbed.usage)


async def test_an_answer_that_has_used_its_tokens_gets_no_more(tailrace, engine):
    whole = ask(max_tokens=2, **USAGE)
    unfinished = [
        choice_event("chat.completion.chunk", delta={"role": "assistant", "content": "Water flows"})
    ]
    heard = hear(await cut_and_recover(tailrace, engine, whole, unfinished))
    assert (heard.text, heard.reasons, heard.usage["completion_tokens"]) == ("Water flows", ["length"], 2)


async def test_a_finished_answer_gets_its_end_without_another_attempt(tailrace, engine):
    response, call = await begin(tailrace, engine, ask(), -1)
    engine.die()
    call.reset()
    assert hear(await response.read_to_end()).text == ANSWER
    assert (await tailrace.request_line())["recovery"] == "continued"
    assert len(engine.generations) == 1


def delta(**fields):
    return choice_event("chat.completion.chunk", delta={"role": "assistant", **fields})


TEXT = [delta(content="Water")]
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}
UNSUPPORTED = {
    "A tool call has been sent": (ask(), [delta(tool_calls=[CALL])]),
    "Reasoning has been sent": (ask(), [delta(reasoning_content="Hm")]),
    "Output other than text": (ask(), [delta(refusal="No")]),
    "not plain text": (ask(), [delta(content=[{"type": "text", "text": "Water"}])]),
    "broken character": (ask(), [delta(content="Wat\ufffd")]),
    "could not be read": (ask(), [*TEXT, b"data: {oops\n\n"]),
    "structured output": (ask(response_format={"type": "json_object"}), TEXT),
    "asks for structured": (ask(structured_outputs={"regex": "a+"}), TEXT),
    "requires a tool call": (ask(tool_choice="required"), TEXT),
    "offers tools": (ask(tools=TOOLS), TEXT),
    "several choices": (ask(n="2"), TEXT),
    "asks for several": (ask(COMPLETIONS, prompt=["a", "b"]), [choice_event("text_completion", text="a")]),
    "`logprobs`": (ask(COMPLETIONS, logprobs=0), [choice_event("text_completion", text="a")]),
    "`return_token_ids`": (
        ask(COMPLETIONS, return_token_ids=True, stop=["held back"]),
        [choice_event("text_completion", text="", token_ids=[7])],
    ),
    "`echo`": (ask(echo=True), TEXT),
    "hides the reasoning": (ask(include_reasoning=False), TEXT),
    "Only chat and completions": (ask("/v1/messages"), messages_events()[:3]),
    "usage was lost": (ask(**USAGE), [*TEXT, choice_event("chat.completion.chunk", "stop", delta={})]),
}


@pytest.mark.parametrize("why", UNSUPPORTED)
async def test_what_cannot_be_continued_gets_the_workers_error_without_a_wait(tailrace, engine, why):
    request, sent = UNSUPPORTED[why]
    response, call = await begin(tailrace, engine, request, sent)
    crash(engine, call)

    await response.read_to_end()
    assert (response.body, response.ending) == (b"".join([*sent, event(ERROR), DONE]), "complete")
    line = await tailrace.request_line()
    assert (line["outcome"], line["reason"], line["recovery"]) == ("failed", "inband_error", "unsupported")
    assert why in line["recovery_reason"]
    assert len(engine.generations) == 1


@pytest.mark.parametrize("template", ["closes", "wraps"])
async def test_a_worker_that_would_not_go_on_from_the_text_is_never_asked_to(tailrace, engine, template):
    engine.template = template
    response = await cut_and_recover(tailrace, engine, ask(), 4)
    assert shows_error(response)
    line = await tailrace.request_line()
    assert (line["recovery"], len(engine.generations)) == ("unsupported", 1)
    assert "template" in line["recovery_reason"]


async def test_a_worker_without_a_tokenizer_route_proves_nothing(tailrace, engine, worker):
    response, call = await begin(tailrace, engine, ask(), 4)
    worker.script = wire.response(status="404 Not Found")
    crash(engine, call)
    await call.wait_closed()
    engine.come_back()
    assert shows_error(await response.read_to_end())
    assert "/tokenize answered 404" in (await tailrace.request_line())["recovery_reason"]
    assert [call.target for call in worker.calls] == [CHAT, "/tokenize"]


def stream_of(*events):
    return wire.STREAM_HEAD + b"".join(map(wire.chunk, events)) + wire.LAST_CHUNK


BAD_SECOND_ANSWERS = {
    "for reasoning": stream_of(delta(reasoning="WRONG")),
    "another model": stream_of(delta(content="WRONG").replace(b"test-model", b"other")),
    "did not make the end": stream_of(delta(content="WRONG")),
    "could not be read": stream_of(b"data: WRONG\n\n"),
    "got a 400": wire.response(b'{"error":"WRONG"}', status="400 Bad Request"),
    "failed too": wire.STREAM_HEAD + wire.chunk(b'data: {"WRONG'),
}


async def crash_and_hold_the_second(engine, call):
    """Returns the second attempt's call, for the test to answer."""
    crash(engine, call)
    await call.wait_closed()
    engine.come_back()
    engine.holds = True
    return await next_generation(engine, 2)


@pytest.mark.parametrize("why", BAD_SECOND_ANSWERS)
async def test_a_second_answer_in_doubt_gives_an_error_and_none_of_its_text(tailrace, engine, why):
    engine.template = "trims"
    response, call = await begin(tailrace, engine, ask(), 7)
    second = await crash_and_hold_the_second(engine, call)
    second.send(BAD_SECOND_ANSWERS[why])
    second.close()

    await response.read_to_end()
    assert (response.ending, b"WRONG" in response.body) == ("closed", False)
    assert json.loads(events_in(response.body)[-1])["error"]["code"] == "upstream_closed"
    line = await tailrace.request_line()
    assert (line["outcome"], line["recovery"]) == ("truncated", "failed")
    assert why in line["recovery_reason"]


async def test_a_request_that_kills_the_second_worker_too_gets_no_third(tailrace, engine):
    response, call = await begin(tailrace, engine, ask(), 4)
    second = await crash_and_hold_the_second(engine, call)
    second.send(wire.STREAM_HEAD)
    crash(engine, second)

    assert (await response.read_to_end()).body.endswith(event(ERROR) + DONE)
    line = await tailrace.request_line()
    assert (line["outcome"], line["recovery"], len(engine.generations)) == ("failed", "failed", 2)


async def test_a_second_attempt_has_failed_though_its_client_leaves_at_the_error(tailrace, engine):
    response, call = await begin(tailrace, engine, ask(), 4)
    second = await crash_and_hold_the_second(engine, call)
    had_bytes = len(response.body)
    second.send(wire.STREAM_HEAD, wire.chunk(event(ERROR)))
    await response.read_body(had_bytes + len(event(ERROR)))
    response.client.close()

    line = await tailrace.request_line()
    assert (line["outcome"], line["recovery"]) == ("failed", "failed")
    assert await tailrace.metric("tailrace_recoveries_total", result="continued") == 0


@pytest.mark.parametrize(("events", "recovery"), [(0, None), (3, "continued")])
async def test_a_stream_whose_client_leaves_counts_as_continued_only_if_it_went_on(
    tailrace, engine, events, recovery
):
    response, call = await begin(tailrace, engine, ask(), 4)
    second = await crash_and_hold_the_second(engine, call)
    had_bytes = len(response.body)
    second.send(wire.STREAM_HEAD, *map(wire.chunk, engine.events_for(second)[:events]))
    await response.read_body(had_bytes + bool(events))
    response.client.close()

    line = await tailrace.request_line()
    assert (line["reason"], line["recovery"]) == ("client_closed", recovery)


@pytest.mark.parametrize("events", [5, -2], ids=["in the text", "after the text"])
async def test_the_pause_is_the_streams_longest_gap_and_is_explained(tailrace, engine, events):
    await cut_and_recover(tailrace, engine, ask(headers=[("X-Request-Id", "cut")]), events)
    line = await tailrace.request_line()
    assert line["recovery_s"] <= line["max_gap_s"] <= line["duration_s"]
    [account] = (await tailrace.admin("/requests?id=cut")).json()["requests"]
    assert [told["name"] for told in account["explanations"]] == ["recovered"]


async def test_a_second_attempt_that_is_aborted_repeats_no_text(tailrace, engine):
    engine.template = "trims"
    response, call = await begin(tailrace, engine, ask(), 7)
    second = await crash_and_hold_the_second(engine, call)
    aborted = choice_event("chat.completion.chunk", "abort", delta={"content": "\n\nDie"})
    second.send(stream_of(aborted, DONE))

    heard = hear(await response.read_to_end())
    assert (heard.text, heard.reasons) == ("Water flows downhill.\n\nDie", ["abort"])
    assert (await tailrace.request_line())["recovery"] == "failed"


async def test_an_http_1_0_client_gets_the_whole_answer_and_a_clean_close(tailrace, engine):
    request = ask().replace(b" HTTP/1.1", b" HTTP/1.0", 1)
    assert hear(await cut_and_recover(tailrace, engine, request, 5)).text == ANSWER
