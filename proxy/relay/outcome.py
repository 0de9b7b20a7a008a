"""The one function that decides how a request ended. No I/O, no clock and no state."""

from typing import NamedTuple

from proxy.exchange import DRAINING, NOT_READY, SHUTDOWN, WORKER_HUNG, WORKER_LOST, Ending, Outcome
from proxy.observe.observer import Verdict
from proxy.relay.phases import UNSEEN, Phase

_NO_ANSWER = Ending(
    "worker", "upstream_closed", 502, "The worker broke off without a valid answer. See the worker's log."
)
# These promise the client that the request can be sent again, which holds while the worker saw nothing.
_IF_UNSEEN = {SHUTDOWN: DRAINING, WORKER_LOST: NOT_READY, WORKER_HUNG: NOT_READY}
# Every other reason is one for refusing a request.
_OUTCOME_BY_REASON: dict[str, Outcome] = {
    "upstream_closed": "failed",
    "prefill_failed": "failed",
    "internal_error": "failed",
    "client_closed": "cancelled",
    "operator": "cancelled",
    "shutdown": "cancelled",
    "client_stall": "timed_out",
    "worker_silent": "timed_out",
    "worker_hung": "timed_out",
    "unfinished": "truncated",
}


class Decision(NamedTuple):
    """The outcome and reason for the log, and the error for a client that lacks a whole answer."""

    outcome: str
    reason: str | None
    error: Ending | None


def decide(phase: Phase, ending: Ending | None, verdict: Verdict | None) -> Decision:
    """`ending` is the first cause that ended the request, and `phase` is where the request stood then.

    There is a verdict once the worker's head has come. Without one, there must be an ending.
    """
    if ending and phase in UNSEEN:
        ending = _IF_UNSEEN.get(ending, ending)
    elif ending is WORKER_LOST and phase == "waiting":
        ending = _NO_ANSWER
    # What the answer itself says comes first: an error in it, or that it was whole before the ending came.
    if verdict and (ending is None or not verdict.cut_short):
        return Decision(verdict.outcome, verdict.reason, ending)
    if ending is None:
        raise ValueError("a request with no answer must have an ending")
    if ending is WORKER_LOST:
        return Decision("truncated", ending.reason, ending)
    return Decision(_OUTCOME_BY_REASON.get(ending.reason, "rejected"), ending.reason, ending)
