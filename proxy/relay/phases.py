"""A request's phases, every move between them, and what follows from each. No I/O."""

from typing import Literal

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

MOVES: dict[Phase, frozenset[Phase]] = {
    # The client is sending its request.
    "receiving": frozenset({"queued", "finished"}),
    # The request is whole, and waits for a slot.
    "queued": frozenset({"prefill", "connecting", "finished"}),
    # Another worker computes the prompt. If that worker refuses the request, its answer is relayed.
    "prefill": frozenset({"queued", "connecting", "relaying", "finished"}),
    # With HOLD_TIMEOUT, a request that does not reach the worker waits again.
    "connecting": frozenset({"queued", "waiting", "finished"}),
    # The request has been sent, and the worker's head has not come. If the worker refuses the option that
    # COUNT_TOKENS added, the request has not run, and is sent again without it.
    "waiting": frozenset({"connecting", "relaying", "recovering", "finished"}),
    "relaying": frozenset({"recovering", "flushing", "finished"}),
    # With RECOVER, the worker may be lost. The request goes back with a second attempt, or with its error.
    "recovering": frozenset({"waiting", "relaying", "finished"}),
    # The worker's answer is whole, and the client has yet to take the last of it.
    "flushing": frozenset({"finished"}),
    "finished": frozenset(),
}

UNSEEN: frozenset[Phase] = frozenset({"receiving", "queued", "prefill", "connecting"})
"""Our worker cannot have seen the request, so a client may safely send it elsewhere."""
ADMITTED: frozenset[Phase] = frozenset(
    {"prefill", "connecting", "waiting", "relaying", "recovering", "flushing"}
)
"""The request has passed the queue, so a drain lets it finish."""
AT_WORKER: frozenset[Phase] = frozenset({"waiting", "relaying"})

WAITING_FOR: dict[Phase, str] = {
    "receiving": "upload",
    "queued": "queue",
    "prefill": "prefill",
    "recovering": "recovery",
}
"""What /status shows. In the later phases, the response knows more."""


class IllegalMoveError(Exception):
    pass
