"""`tailrace show` and `tailrace cancel`."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.console.commands import HOSTILE, is_plain, on_one_line
from tests.support.blocking import send, status
from tests.support.waiting import eventually


def test_a_stream_cut_by_a_crash_is_explained_and_can_be_judged_again(served, streams, ask):
    streams.open("cut", temperature=0.7, seed=7)
    served.worker_processes()[0].kill()
    shown = eventually(lambda: "Judge it" in (out := ask("show", "cut").out) and "signal 9" in out and out)
    assert shown.startswith("Request cut: truncated/upstream_closed\n")
    for part in [
        "Caller chat",
        "temperature=0.7 seed=7",
        "first output came",
        "Cause The worker",
        "Fix ",
        "curl ",
    ]:
        assert part in on_one_line(shown)
    judged = ask(*shlex.split(re.search("Judge it +tailrace (.*)", shown)[1]))
    assert judged.out.startswith("truncated")
    Path(json.loads(ask("show", "cut", "--json").out)["requests"][0]["capture"]["response"]).unlink()
    problem = json.loads(ask("show", "cut", "--json").out)["requests"][0]["capture"]["problem"]
    shown = on_one_line(ask("show", "cut").out)
    assert (problem in shown, "Judge it" in shown) == (True, False)
    eventually(lambda: status(served)["ready"])
    assert re.search("Last failure, .* ago: The worker was ended by signal 9", ask("status").out)
    ran = ask("cancel", "cut")
    assert (ran.status, "already ended" in ran.err, "truncated" in ran.err) == (1, True, True)


@pytest.mark.parametrize(
    ("request_id", "pasted"),
    [
        ("a1", " a1\r\n"),
        ("a2", "'a2'"),
        ("a3", "\u201ca3\u201d"),
        ("a4", '"request_id": "a4",'),
        ("a5", "X-Request-Id: a5"),
        ("a8", "request_id=a8"),
        ("a9", "a9,"),
        ("-a6", "-a6"),
        ('"a7",', '"a7",'),
        ("../a+8&b=%41#", "../a+8&b=%41#"),
    ],
)
def test_an_id_works_as_it_is_pasted(streams, ask, request_id, pasted):
    streams.open(request_id)
    shown = ask("show", "--", pasted).out
    assert shown.startswith(f"Request {request_id}: live")
    assert re.search(r"\d+ events? so far", shown)
    assert ask("cancel", "--", pasted).status == 0
    eventually(lambda: not streams.live())


def test_every_match_is_shown_and_a_clients_text_stays_text(streams, ask):
    streams.open("twice", "chat", model=HOSTILE)
    streams.open("twice", "e\u202evals\x9b")
    shown, as_json = ask("show", "twice").out, ask("show", "twice", "--json").out
    assert re.findall("(?m)^--- Match (.*) ---", shown) == ["1 of 2", "2 of 2"]
    assert r"\x1b[2J" in shown
    assert is_plain(shown + as_json + ask("status").out + ask("cancel", "twice").err)
    assert len(json.loads(as_json)["requests"]) == 2


def test_a_body_that_was_never_read_is_not_said_to_lack_sampling_parameters(served, ask):
    with send(served.address, "POST", "/nowhere", {"temperature": 0.7}) as answer:
        request_id = answer.headers["X-Request-Id"]
    assert "Sampling none recorded" in on_one_line(eventually(lambda: ask("show", request_id).out))


def test_an_unknown_id_says_how_far_the_history_goes_and_how_to_search_the_log(ask):
    ran = ask("show", "$(not) here")
    assert (ran.status, ran.out, "The history" in ran.err) == (1, "", True)
    assert "grep -F -- '$(not) here'" in ran.err
    ran = ask("show", "unknown", "--json")
    assert (ran.status, json.loads(ran.out)["requests"]) == (1, [])
    assert ask("cancel", "unknown").status == 1


def test_an_id_that_callers_share_ends_nothing_until_one_is_named(streams, ask):
    streams.open("-same", "chat")
    streams.open("-same", "night job")
    streams.open("other", "night job")
    refused = ask("cancel", "--", "-same")
    assert (refused.status, ask("cancel", "--client", "nobody", "--", "-same").status) == (1, 1)
    assert len(streams.live()) == 3
    assert ask(*shlex.split(re.search("tailrace (cancel.*night.*)", refused.err)[1])).status == 0
    eventually(lambda: streams.live() == [("-same", "chat"), ("other", "night job")])


def test_another_caller_cannot_hide_behind_more_matches_than_are_listed(streams, ask):
    for _ in range(21):
        streams.open("many", "evals", pace=0.05)
    streams.open("many", "chat")
    assert (ask("cancel", "many").status, len(streams.live())) == (1, 22)
    assert "Cancelled 21 requests" in ask("cancel", "many", "--client", "evals").out
    eventually(lambda: streams.live() == [("many", "chat")])


def test_an_answers_own_id_cancels_its_request(streams, ask):
    streams.open("mine", "chat")
    streams.open("theirs", "evals")
    assert ask("cancel", "cmpl-stub", "--client", "chat").status == 0
    eventually(lambda: streams.live() == [("theirs", "evals")])


def test_a_callers_requests_are_all_cancelled_and_an_unknown_one_gets_the_names(streams, ask):
    for request_id, caller in [("a", "chat"), ("b", "evals"), ("c", "evals")]:
        streams.open(request_id, caller)
    ran = ask("cancel", "--client", "eval")
    assert (ran.status, "evals, chat" in ran.err) == (1, True)
    assert "Cancelled 2 requests of evals" in ask("cancel", "--client", "evals").out
    eventually(lambda: streams.live() == [("a", "chat")])


def test_a_callers_name_works_in_the_c_locale(streams, ask):
    streams.open("a", "团队")
    assert ask("cancel", "--client", "团队".encode().decode("ascii", "surrogateescape")).status == 0
