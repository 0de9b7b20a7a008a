"""Streams as people paste them into a ticket."""

import json

import pytest

from proxy.diagnose.forms import UnreadableError
from proxy.diagnose.judging import judge
from proxy.diagnose.saved import parse_response
from proxy.observe.asked import Asked
from tests.diagnose.pastes import FORMS, MARGINS, SURROUNDINGS, VERBOSE, chunks, fence, without_blank_lines
from tests.diagnose.saved import PLAIN, summary
from tests.support import wire
from tests.support.streams import CHAT, EVENTS_BY_PATH, chat_events, event, request_body

WORDS = ["data: [DONE]", "\n```\n$ ", '} data: {"a', "* Connection #0 é"]
STREAMS = {path: b"".join(events(WORDS)).decode() for path, events in EVENTS_BY_PATH.items()}
TEXT = b"".join(chat_events()).decode()
SOUND = ("completed", "-")
each_dialect = pytest.mark.parametrize("path", STREAMS)


def judged(text):
    verdict, _ = judge(parse_response(text.encode()), Asked())
    return verdict.outcome, verdict.dialect, verdict.finish_reasons, [f.rule.name for f in verdict.findings]


def every_paste(text):
    for form, write in FORMS.items():
        for place, surround in SURROUNDINGS.items():
            yield (form, place), surround(write(text))


@each_dialect
@pytest.mark.parametrize("fault", ["none", "unfinished", "error"])
def test_every_form_in_every_surrounding_gets_the_verdict_of_the_stream(path, fault):
    events = EVENTS_BY_PATH[path](WORDS)
    error = event({"type": "error", "error": {"message": "no", "type": "api_error"}})
    text = b"".join({"none": events, "unfinished": events[:3], "error": [*events[:3], error]}[fault]).decode()
    expected = judged(text)
    assert expected[0] == {"none": "completed", "unfinished": "truncated", "error": "failed"}[fault]
    for how, paste in every_paste(text):
        assert judged(paste) == expected, how


@pytest.mark.parametrize("form", ["array", "indented array", "json lines"])
def test_chunks_alone_need_no_done_and_no_request_for_a_stream(form, check):
    paste = FORMS[form](TEXT).encode()
    assert summary(check(paste, request_body())) == summary(check(paste, request_body(stream=False))) == SOUND


def test_it_says_that_the_framing_could_not_be_judged(run, check):
    assert "framing could not be judged" in run(fence(TEXT).encode())[1]
    assert "framing could not be judged" in check(fence(TEXT).encode())["note"]
    assert "note" not in check(TEXT.encode())


@pytest.mark.parametrize("form", ["events", "curl -v", "array", "jq"])
@pytest.mark.parametrize("place", ["fence", "prompt", "journalctl"])
def test_a_paste_that_is_cut_before_its_finish_reason_is_truncated(form, place):
    text, outcomes = FORMS[form](TEXT), []
    for size in range(text.index("cmpl-1") + 60, text.index('"stop"') + 5, 7):
        try:
            outcomes.append(judged(SURROUNDINGS[place](text[:size] + "\n"))[0])
        except UnreadableError as error:
            outcomes.append("truncated" if "lone chunk" in str(error) else str(error))
    assert set(outcomes) == {"truncated"}


@pytest.mark.parametrize("place", SURROUNDINGS)
def test_a_plain_answer_is_read_in_any_surrounding(place, check):
    for text in (PLAIN.body.decode(), json.dumps(json.loads(PLAIN.body), indent=2)):
        assert summary(check(SURROUNDINGS[place](text).encode(), PLAIN.request)) == SOUND


def test_chunks_of_completions_that_all_have_usage_are_one_stream():
    usage = {"usage": {"prompt_tokens": 1, "completion_tokens": 4, "total_tokens": 5}}
    text = STREAMS["/v1/completions"]
    assert judged(json.dumps([chunk | usage for chunk in chunks(text)])) == judged(text)


def test_prose_is_no_cut_event_and_no_head():
    for form in ("events", "curl -i"):
        assert judged(FORMS[form](TEXT) + "Any idea?") == judged(TEXT)
    assert judged("I get\nHTTP/1.1 500 sometimes\n\n" + TEXT) == judged(TEXT)


def test_other_lines_of_a_log_are_passed_over():
    noise = 'INFO "POST /v1/chat/completions HTTP/1.1" 500\n{"level": "warn", "error": "slow"}\n'
    for form in ("events", "json lines"):
        lines = FORMS[form](TEXT).splitlines(keepends=True)
        assert judged(MARGINS["compose"](noise + noise.join(lines) + "\n" + noise)) == judged(TEXT)


def test_a_margin_on_the_first_line_alone_or_on_all_but_the_first():
    assert judged("INFO response: " + TEXT) == judged(TEXT)
    assert judged(MARGINS["kubectl"](TEXT).partition("Z ")[2]) == judged(TEXT)


def test_what_curl_writes_to_stderr_may_land_inside_an_event():
    meter = "\r100  1234    0  1138  100    96   5432    458 --:--:--  0:00:01 --:--:--  5890"
    assert judged(VERBOSE + TEXT[:90] + "{ [5 bytes data]\n" + TEXT[90:]) == judged(TEXT)
    assert judged("  % Total    % Received\n" + TEXT[:90] + meter + TEXT[90:] + meter) == judged(TEXT)


@pytest.mark.parametrize("body", ['{"error": {"message": "no"}}', "<html>Bad Gateway</html>\n"])
def test_the_status_that_curl_v_shows_counts(body, check):
    paste = VERBOSE.replace("200 OK", "502 Bad Gateway").replace("text/event-stream", "text/html") + body
    assert check(paste.encode())["reason"] == "worker_5xx"


@pytest.mark.parametrize("surrounding", [None, *SURROUNDINGS])
@pytest.mark.parametrize("head", ["", VERBOSE.replace("200 OK", "504 Gateway Time-out"), "openai.APIError: "])
def test_a_proxys_page_is_known_with_or_without_its_head(head, surrounding, check):
    page = head + "<html>\n<head><title>504 Gateway Time-out</title></head>\n<body></body>\n</html>\n"
    paste = SURROUNDINGS[surrounding](page) if surrounding else page
    assert summary(check(paste.encode())) == ("http_error", "proxy_error_page")


def test_a_break_that_curl_v_shows_counts(check):
    paste = VERBOSE + TEXT.replace("data: [DONE]", "* transfer closed with outstanding read data remaining")
    assert check(paste.encode())["reason"] == "upstream_closed"


def test_a_fault_inside_a_paste_is_still_found(check):
    role, first, *rest = (part.decode() for part in chat_events())
    for middle, name in [("data: oops\n\n", "bad_event"), (first[6:], "data_prefix_missing")]:
        paste = MARGINS["kubectl"](role + middle + "".join(rest))
        assert summary(check(paste.encode())) == ("completed", name)


def test_a_recording_keeps_its_framing_faults(check):
    lines = FORMS["json lines"](TEXT).encode() + b"\n"
    for response in (
        wire.STREAM_HEAD + wire.chunked([lines]),
        wire.STREAM_HEAD + lines,
        VERBOSE.encode() + lines,
    ):
        assert summary(check(response)) == ("truncated", "data_prefix_missing,finish_missing")
    assert summary(check(TEXT[:300].encode())) == ("truncated", "bad_event,finish_missing")
    indented = f"data: {json.dumps(chunks(TEXT)[0], indent=2)}\n\n".encode()
    assert "bad_event" in summary(check(wire.STREAM_HEAD + wire.chunked([indented])))[1]


@each_dialect
def test_events_without_blank_lines_are_said_to_lack_them(path, run):
    lines = without_blank_lines(STREAMS[path])
    for text, expected in [
        (lines, 1),
        (lines.replace("\n", "\r\n"), 1),
        (lines.replace("\n", " "), 1),
        (wire.STREAM_HEAD.decode() + lines, 1),
        (fence(lines), 0),
        (without_blank_lines(FORMS["curl -i"](lines)), 0),
        (fence(lines.replace("\n", " ")), 0),
        (MARGINS["journalctl"](lines), 0),
    ]:
        status, out, _ = run(text.encode())
        assert status == expected, text
        assert "no blank lines between them" in " ".join(out.split()), text
        assert "died" not in out


CHUNKS = chunks(TEXT)
UNJUDGEABLE = {
    "python": ("ChatCompletionChunk(id='c', choices=[Choice(delta=ChoiceDelta(content='A'))])\n" * 2, "SDK"),
    "anthropic": ("RawContentBlockDeltaEvent(delta=TextDelta(text='A'), index=0)\n" * 2, "SDK"),
    "dicts": ("\n".join(map(repr, CHUNKS)), "SDK"),
    "node": ("{\n  id: 'c',\n  object: 'chat.completion.chunk',\n  choices: [ [Object] ]\n}\n" * 2, "SDK"),
    "bytes": ("\n".join(map(repr, chat_events())), "quoted strings"),
    "named bytes": ("\n".join(map(repr, EVENTS_BY_PATH["/v1/messages"]())), "quoted strings"),
    "edited chunk": (FORMS["json lines"](TEXT).replace('"stop"', '"stop",'), "chunk 5 is not valid JSON"),
    "escaped": (json.dumps(TEXT), "quoted strings"),
    "one chunk": (json.dumps(CHUNKS[1]), "lone chunk"),
    "an array of one": (json.dumps(CHUNKS[-1:], indent=2), "lone chunk"),
    **{f"one of {path}": (json.dumps(chunks(text)[1]), "lone chunk") for path, text in STREAMS.items()},
    "re-indented": ("".join(f"data: {json.dumps(c, indent=2)}\n\n" for c in CHUNKS), "re-indented"),
    "one event": ("I get:\n" + event(CHUNKS[-1]).decode(), "lone chunk"),
    "curled quotes": (TEXT.replace('{"', "{\N{LEFT DOUBLE QUOTATION MARK}"), "curled quotes"),
    "html": (TEXT.replace('"', "&quot;"), "escapes"),
    "markdown": (TEXT.replace("_", "\\_"), "escapes"),
    "shortened": ("Log:\n" + "".join(f"{line[:50]}...\n\n" for line in TEXT.split("\n\n")), "shortened"),
}


@pytest.mark.parametrize("kind", UNJUDGEABLE)
def test_what_cannot_be_judged_exits_2_with_its_name_and_the_curl_line(kind, run):
    text, name = UNJUDGEABLE[kind]
    for paste in (text, fence(text), MARGINS["kubectl"](text), text.replace("\n", "\r\n")):
        status, out, err = run(paste.encode())
        assert (status, out) == (2, ""), paste
        assert name in err, paste
        assert "curl -isSN" in err


@each_dialect
@pytest.mark.parametrize("blank", [" ", "\N{NO-BREAK SPACE}", "^M", "$", "^M$"])
def test_what_a_page_or_a_pager_adds_to_each_line_makes_no_difference(path, blank):
    text = STREAMS[path]
    assert judged(text.replace("\n", f"{blank}\n")) == judged(text)


@each_dialect
@pytest.mark.parametrize("form", ["events", "jq"])
def test_no_break_spaces_are_spaces(path, form):
    text = STREAMS[path]
    assert judged(FORMS[form](text).replace(" ", "\N{NO-BREAK SPACE}")) == judged(text)


@each_dialect
def test_a_jira_block_is_a_fence(path):
    text = STREAMS[path]
    for paste in (f"{{noformat}}{text.strip()}{{noformat}}", f"{{code:json}}\n{text}{{code}}"):
        assert judged(paste) == judged(text)


@each_dialect
def test_a_stream_that_a_terminal_wrapped_is_refused(path, run):
    lines = STREAMS[path].splitlines()
    text = "".join(f"{line[at : at + 60]}\n" for line in lines for at in range(0, len(line) or 1, 60))
    for paste in (text, fence(text)):
        assert "wrapped at 60 columns" in run(paste.encode())[2]


def test_a_servers_stray_line_ends_are_not_taken_for_wrapping(check):
    stream = b"".join(chat_events(["\n", "\n", "a"])).replace(b"\\n", b"\n")
    assert summary(check(stream)) == ("completed", "bad_event")


@each_dialect
@pytest.mark.parametrize("gap", ["...", "\N{HORIZONTAL ELLIPSIS}", "[... 200 more lines ...]", "<snip>"])
def test_events_that_were_left_out_are_not_held_against_the_server(path, gap, run):
    text = b"".join(EVENTS_BY_PATH[path]()[:3]).decode() + f"{gap}\n"
    for paste in (text, fence(text), MARGINS["kubectl"](text)):
        assert "shortened stream" in run(paste.encode())[2]


def test_a_gap_hides_neither_a_sound_ending_nor_an_error(check):
    start = b"".join(chat_events()[:2]) + b"...\n\n"
    assert summary(check(start + b"".join(chat_events()[-2:]))) == SOUND
    assert summary(check(start + event({"error": {"message": "no"}}))) == ("failed", "inband_error")


@each_dialect
def test_two_streams_in_one_log_are_refused(path, run):
    assert "more than one stream" in run(MARGINS["kubectl"](STREAMS[path] * 2).encode())[2]


def test_one_late_event_in_a_paste_is_still_a_finding():
    assert judged(fence(TEXT + b"".join(chat_events()[-2:]).decode()))[3] == ["data_after_end"]


def test_two_pasted_streams_are_refused(run):
    status, _, err = run((fence(TEXT) + "\n" + fence(STREAMS[CHAT])).encode())
    assert status == 2
    assert "more than one stream" in err
    assert "more than one response" in run(PLAIN.body * 2)[2]


@pytest.mark.parametrize(
    "unit", [b"{", b'{"', b'{"a":1}', b"data: ", b"a data: {\n", b"* a", b" ", b"\n", b"a@", b"... "]
)
def test_a_long_run_of_one_thing_takes_no_quadratic_time(unit, run):
    """The test's timeout is the check."""
    assert run(b"Note < HTTP/ \n" + unit * (300_000 // len(unit)) + b"x")[0] in (1, 2)
