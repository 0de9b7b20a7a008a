"""Decides how a request ended. No I/O, no clock and no state."""

from typing import Literal, NamedTuple

from proxy.exchange import (
    CLIENT_CLOSED,
    DRAIN_CUT,
    DRAINING,
    NO_ANSWER,
    NOT_READY,
    QUARANTINED,
    RESTART_CUT,
    SHUTDOWN,
    WORKER_HUNG,
    WORKER_LOST,
    Ending,
)
from proxy.observe.observer import Cut, Verdict

Phase = Literal[
    "receiving",
    "queued",
    "prefill",
    "connecting",
    "waiting",
    "relaying",
    "recovering",
    "flushing",
    "finished",
]
"""In `waiting`, the worker's head has not come. In `flushing`, the client has yet to take a whole answer."""
UNSEEN: frozenset[Phase] = frozenset({"receiving", "queued", "prefill", "connecting"})
"""Our worker cannot have seen the request, so a client may safely send it elsewhere."""

# These promise the client that the request can be sent again, which holds while the worker saw nothing.
_IF_UNSEEN = {
    SHUTDOWN: DRAINING,
    DRAIN_CUT: DRAINING,
    RESTART_CUT: DRAINING,
    WORKER_LOST: NOT_READY,
    WORKER_HUNG: NOT_READY,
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
        ending = NO_ANSWER
    # What the answer itself says comes first: an error in it, or that it was whole before the ending came.
    if verdict and (ending is None or not verdict.cut_short):
        return Decision(verdict.outcome, verdict.reason, ending)
    if ending is None:
        raise ValueError("a request with no answer must have an ending")
    if ending.outcome == "rejected" and phase not in UNSEEN and ending.reason != QUARANTINED.reason:
        raise ValueError("a request that the worker may have seen cannot be refused")
    return Decision(ending.outcome, ending.reason, ending)


def cut_by(phase: Phase, ending: Ending | None, *, client_paused: bool, tunnel: bool) -> Cut | None:
    """What the observer must know for its verdict: None if the ending took nothing from the client."""
    # What the worker ended is still flushed to the client; what we end may not be.
    delivered = not client_paused or ending is WORKER_LOST
    if ending is None or (phase == "flushing" and delivered) or (tunnel and ending is CLIENT_CLOSED):
        return None
    return Cut("truncated", ending.reason, delivered)
