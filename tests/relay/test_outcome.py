"""The outcome function, without a socket or a clock."""

import pytest

from proxy import exchange as causes
from proxy.exchange import refusal
from proxy.observe.observer import Verdict
from proxy.relay.outcome import decide


def verdict(outcome, reason=None, cut_short=False):
    return Verdict(outcome, reason, "chat", 1, [], [], None, None, None, None, None, None, cut_short)


CUT = verdict("truncated", "upstream_closed", cut_short=True)
# Outcome, reason and status: before the worker saw the request, before its head, and after that.
TABLE = {
    "CLIENT_CLOSED": ["cancelled client_closed 499"] * 3,
    "CLIENT_STALL": ["timed_out client_stall 504"] * 3,
    "OPERATOR": ["cancelled operator 502"] * 3,
    "OWN_FAULT": ["failed internal_error 500"] * 3,
    "SHUTDOWN": ["rejected draining 503", "cancelled shutdown 502", "cancelled shutdown 502"],
    "WORKER_HUNG": ["rejected not_ready 503", "timed_out worker_hung 504", "timed_out worker_hung 504"],
    "WORKER_LOST": ["rejected not_ready 503", "failed upstream_closed 502", "truncated upstream_closed 502"],
}
COLUMN = dict.fromkeys(["receiving", "queued", "prefill", "connecting"], 0) | {"waiting": 1, "relaying": 2}


@pytest.mark.parametrize("phase", COLUMN)
@pytest.mark.parametrize("cause", TABLE)
def test_a_cause_means_what_its_phase_makes_of_it(cause, phase):
    decision = decide(phase, getattr(causes, cause), CUT if phase == "relaying" else None)
    assert f"{decision.outcome} {decision.reason} {decision.error.status}" == TABLE[cause][COLUMN[phase]]


@pytest.mark.parametrize("cause", TABLE)
@pytest.mark.parametrize(
    "said", [("completed", None), ("failed", "inband_error"), ("http_error", "worker_5xx")], ids=str
)
def test_what_the_answer_said_before_the_cause_comes_first(cause, said):
    assert decide("relaying", getattr(causes, cause), verdict(*said))[:2] == said


def test_with_no_cause_the_verdict_stands_and_the_client_is_told_nothing():
    assert decide("flushing", None, verdict("truncated", "unfinished")) == ("truncated", "unfinished", None)


def test_a_refusal_is_rejected_and_a_failed_prefill_is_not():
    assert decide("receiving", refusal(413, "body_too_large", "").ending, None).outcome == "rejected"
    assert decide("prefill", causes.PREFILL_FAILED, None).outcome == "failed"


def test_a_request_that_the_worker_may_have_seen_cannot_be_refused():
    with pytest.raises(ValueError, match="cannot be refused"):
        decide("waiting", causes.NOT_READY, None)


def test_a_request_cannot_end_for_no_reason():
    with pytest.raises(ValueError, match="must have an ending"):
        decide("waiting", None, None)
