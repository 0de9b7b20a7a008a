import pytest

from proxy.observe.observer import BROKEN, Cut
from tests.observe import answers as a
from tests.observe.answers import DONE, ROLE, SAY, STOP, chat, names, plain, reply, stream
from tests.observe.cases import COUNT, ERROR, GOOD, PAGES
from tests.observe.output_cases import closed_as

LEFT = Cut("cancelled", "client_closed")
OUTCOMES = [
    *((plain(b"", status=status), None, "http_error worker_overloaded") for status in (429, 503)),
    (plain({"error": ERROR}, status=400), None, "http_error worker_4xx"),
    (plain(b"<html>", status=500), BROKEN, "http_error worker_5xx"),
    (stream({"error": {"code": 400}}, DONE), None, "failed inband_4xx"),
    (stream({"object": "error", "code": "422"}), None, "failed inband_4xx"),
    (stream(ROLE, {"error": ERROR}), LEFT, "failed inband_error"),
    (stream(ROLE, a.delta("abort")), BROKEN, "failed engine_abort"),
    (a.messages(a.BLOCK, a.BLOCK_TEXT, reason=None), None, "failed engine_abort"),
    (closed_as("cancelled", a.ITEM, a.ITEM_TEXT), LEFT, "failed engine_abort"),
    (stream(ROLE, SAY), LEFT, "cancelled client_closed"),
    (stream(ROLE, SAY, STOP, n=2), LEFT, "cancelled client_closed"),
    (stream(ROLE, SAY, DONE), Cut("cancelled", "client_closed", False), "cancelled client_closed"),
    (stream(ROLE, SAY, STOP), Cut("cancelled", "shutdown"), "cancelled shutdown"),
    (stream(ROLE), Cut("timed_out", "worker_silent"), "timed_out worker_silent"),
    (stream(ROLE, SAY, STOP, b"data: [DO"), BROKEN, "truncated upstream_closed"),
    (plain(b'{"choices": ['), BROKEN, "truncated upstream_closed"),
    (stream(ROLE, SAY), None, "truncated unfinished"),
    (stream(ROLE, SAY, DONE), LEFT, "truncated unfinished"),
    (chat(SAY, n=2), None, "truncated unfinished"),
    (stream(ROLE, SAY, STOP, stream_options=COUNT), LEFT, "completed None"),
    *((GOOD, cut, "completed None") for cut in (None, LEFT, BROKEN)),
]


@pytest.mark.parametrize(("case", "cut", "expected"), OUTCOMES)
def test_outcome_and_reason(case, cut, expected):
    verdict = case.judge(cut=cut)
    assert f"{verdict.outcome} {verdict.reason}" == expected
    if verdict.reason != "unfinished":
        assert names(verdict) <= {"inband_error", "engine_abort"}


@pytest.mark.parametrize("route", ["own", "/invocations", None])
@pytest.mark.parametrize(
    ("case", "dialect", "reason"),
    [
        (chat(SAY, a.usage()), "chat", "stop"),
        (a.completion(a.text("a", "length"), a.usage()), "completions", "length"),
        (a.responses(a.ITEM, a.ITEM_TEXT), "responses", "completed"),
        (a.messages(a.BLOCK, a.BLOCK_TEXT), "messages", "end_turn"),
        (plain(a.usage() | reply()), "chat", "stop"),
    ],
)
def test_dialect_reasons_and_tokens_are_read_with_or_without_the_path(case, dialect, reason, route):
    verdict = (case if route == "own" else case.but(route=route)).judge()
    assert (verdict.dialect, verdict.finish_reasons, verdict.findings) == (dialect, [reason], [])
    assert (verdict.input_tokens, verdict.output_tokens) == (3, 2)


@pytest.mark.parametrize("proxy", PAGES)
def test_a_proxys_page_is_known_in_pieces_and_without_its_end(proxy):
    verdict = plain(b"", status=504).judge(a.in_pieces(PAGES[proxy], 1), BROKEN)
    assert (verdict.outcome, names(verdict)) == ("http_error", {"proxy_error_page"})


def test_only_a_saved_stream_may_lack_its_last_blank_line():
    case = a.messages()
    assert case.judge([case.body.rstrip()], saved=True).outcome == "completed"
    assert names(case.judge([case.body.rstrip()])) == {"bad_event", "finish_missing"}
