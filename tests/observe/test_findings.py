from itertools import accumulate

import pytest

from proxy.observe.chat import ChatReader
from proxy.observe.observer import BROKEN, Policy
from proxy.observe.rules import RULES
from tests.observe.answers import PRIVATE, ROLE, SAY, chat, delta, names, sse
from tests.observe.cases import FIRES, GOOD, LOOK_ALIKES
from tests.support.generated import assert_generated

# The gaps before each output event, what else happened, and the finding.
TIMED = [
    ([1] + [0.0001] * 19, {}, "burst_delivery"),
    ([1] + [0.0001] * 18, {}, None),
    ([0.9] + [0.0001] * 19, {}, None),
    ([1] + [0.0003] * 19, {}, None),
    ([1] + [0.0001] * 300, {}, None),
    ([1] + [0.0001] * 19, {"paused_s": 0.0001}, None),
    ([1] + [0.0001] * 19, {"lag_s": 1}, None),
    ([1, 31], {}, "long_silence"),
    ([60, 30], {}, None),
    ([1, 31], {"paused_s": 20}, None),
]


def rows(table):
    return [
        pytest.param(name, case, id=f"{name}-{number}")
        for name, cases in table.items()
        for number, case in enumerate(cases)
    ]


@pytest.mark.parametrize(("name", "case"), rows(FIRES))
def test_a_fault_gives_its_finding_alone_and_quotes_no_text(name, case):
    verdict = case.judge()
    assert names(verdict) == {name}
    assert PRIVATE not in verdict.findings[0].message + repr(verdict.error)
    assert not case.judge(policy=Policy(ignored={name})).findings


@pytest.mark.parametrize(("name", "case"), rows(LOOK_ALIKES))
def test_a_look_alike_gives_no_finding(name, case):
    verdict = case.judge()
    assert names(verdict) == set()
    assert verdict.outcome == ("completed" if case.answer.status < 400 else "http_error")


@pytest.mark.parametrize(("gaps", "also", "name"), TIMED)
def test_timing_findings(gaps, also, name):
    observer = GOOD.start()
    observer.feed([sse(ROLE)], [0])
    for number, now in enumerate(accumulate(gaps)):
        if number == 1 and "paused_s" in also:
            observer.timing.resumed(also["paused_s"], now)
        observer.feed([sse(delta(content=f" {number}"))], [now])
    assert names(observer.verdict(BROKEN, also.get("lag_s", 0))) == {name} - {None}


@pytest.mark.parametrize(("cut", "outcome"), [(None, "completed"), (BROKEN, "truncated")])
def test_a_fault_in_the_observer_leaves_the_outcome_to_http(monkeypatch, cut, outcome):
    monkeypatch.setattr(ChatReader, "event", None)
    observer = GOOD.start()
    observer.feed([sse(ROLE)], [0])
    observer.end(clean=not cut)
    verdict = observer.verdict(cut)
    assert (verdict.outcome, names(verdict)) == (outcome, {"observer_failed"})


def test_every_rule_has_a_firing_case():
    assert {*FIRES, *(name for *_, name in TIMED if name), "observer_failed"} == set(RULES)


def test_a_finding_is_given_once_at_its_first_place():
    [finding] = chat(b": hi\n\n", SAY, b"data: {\n\n", b"data: {\n\n").judge().findings
    assert (finding.event, finding.offset) == (3, len(sse(ROLE, b": hi\n\n", SAY)))


def test_docs_list_every_finding():
    parts = []
    for group in ("Framing", "Ending", "Content", "Output", "Tools", "Responses and Messages", "Timing"):
        parts.append(f"### {group}\n\n")
        for name, rule in sorted(RULES.items()):
            if rule.group == group:
                marks = " (R)" * rule.needs_request + " (T)" * rule.truncates
                parts.append(f"- **`{name}`**{marks}: {rule.meaning} *{rule.cause}* {rule.fix}\n")
        parts.append("\n")
    assert len(parts) == len(RULES) + 14
    assert_generated("docs/findings.md", "".join(parts))
