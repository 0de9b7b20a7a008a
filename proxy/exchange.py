"""The one record of a request, and the ways in which a request can end early."""

from dataclasses import dataclass
from typing import Literal

import msgspec

MAX_LOGGED_CHARACTERS = 256
"""Of any text that a client chooses."""
MAX_LOGGED_CHOICES = 256

Outcome = Literal["rejected", "http_error", "failed", "cancelled", "timed_out", "truncated", "completed"]
Side = Literal["client", "worker", "operator", "tailrace"]
Recovery = Literal["retried", "continued", "unsupported", "failed"]
CaptureResult = Literal["written", "too_large", "no_memory", "slow_disk", "disk_error"]
Prefill = Literal["handed_off", "skipped", "refused", "failed", "fell_back", "unfinished"]


@dataclass(frozen=True, slots=True, eq=False)
class Ending:
    """What ended a request before its answer was whole. `relay/outcome.py` turns it into an outcome."""

    side: Side
    reason: str
    status: int
    """What the client gets if it has had no head yet. 503 promises that the worker saw nothing."""
    message: str


class EndedError(Exception):
    """Ends the request whose task raises it."""

    def __init__(self, ending: Ending) -> None:
        super().__init__(ending.reason)
        self.ending = ending


def refusal(status: int, reason: str, message: str) -> EndedError:
    return EndedError(Ending("client" if status < 500 else "tailrace", reason, status, message))


CLIENT_CLOSED = Ending("client", "client_closed", 499, "The client closed its connection.")
CLIENT_STALL = Ending("client", "client_stall", 504, "The client stopped reading.")

DRAINING = Ending("operator", "draining", 503, "tailrace is draining. Retry, or use another replica.")
SHUTDOWN = Ending(
    "operator", "shutdown", 502, "tailrace stopped before the answer was complete. Send the request again."
)
DRAIN_CUT = Ending(
    "operator",
    "shutdown",
    502,
    "An operator drained tailrace, and the answer was not complete within TAILRACE_DRAIN_TIMEOUT. "
    "Send the request to another replica.",
)
RESTART_CUT = Ending(
    "operator",
    "shutdown",
    502,
    "An operator restarted the worker before the answer was complete. Send the request again.",
)
OPERATOR = Ending("operator", "operator", 502, "An operator cancelled this request.")

NOT_READY = Ending(
    "worker", "not_ready", 503, "The worker is not ready. It is being restarted, so retry shortly."
)
NOT_ACCEPTED = Ending("worker", "not_ready", 503, "The worker did not accept the connection. Retry shortly.")
WORKER_LOST = Ending("worker", "upstream_closed", 502, "The worker broke off before the answer was complete.")
WORKER_HUNG = Ending("worker", "worker_hung", 504, "The worker is hung. Send the request again.")
WORKER_SILENT = Ending(
    "worker", "worker_silent", 504, "The worker sent no event within TAILRACE_IDLE_TIMEOUT."
)
UNFINISHED = Ending(
    "worker", "unfinished", 502, "The worker ended the stream before the answer was complete."
)

IN_A_LOOP = Ending(
    "operator",
    "output_loop",
    502,
    "The answer kept repeating itself, so TAILRACE_STOP_LOOPS ended it. Raise the temperature or a penalty.",
)
TOO_LONG = Ending(
    "operator",
    "max_duration",
    504,
    "The request was at the worker for longer than TAILRACE_MAX_DURATION. Ask for fewer tokens, or raise it.",
)

OWN_FAULT = Ending(
    "tailrace", "internal_error", 500, "tailrace failed while relaying. Its log has an internal_error line."
)


class Capture(msgspec.Struct, gc=False):
    """Where a request was stored, and how to send it again."""

    path: str
    """Of both files, less the suffix."""
    method: str
    target: str
    headers: list[tuple[str, str]]
    had_key: bool
    body_at: int | None = None


class Exchange(msgspec.Struct, eq=False, gc=False, omit_defaults=True):
    """What is reported of a request. Times are from `time.monotonic`. None means unknown, or not reached."""

    request_id: str
    started_at: float
    protocol: str = "http"
    peer: str | None = None
    client: str | None = None
    user_agent: str | None = None
    method: str | None = None
    path: str | None = None
    route: str = "other"
    reported: bool = True
    """False for a scrape of the worker's metrics, which is neither logged nor counted."""

    received_at: float | None = None
    """When the request's body was whole."""
    prefill: Prefill | None = None
    prefill_target: str | None = None
    prefill_s: float | None = None
    recovery: Recovery | None = None
    lost_worker_at: float | None = None
    recovery_s: float | None = None
    recovery_reason: str | None = None
    recovery_via: Literal["worker", "url"] | None = None
    is_counted_by_peer: bool = False
    """Another tailrace ran the second attempt, and has counted the whole answer's tokens."""
    queue_s: float | None = None
    was_admitted: bool = False
    client_stall_s: float = 0.0
    duration_s: float | None = None
    bytes_in: int = 0
    bytes_out: int = 0

    status: int | None = None
    """What the client got."""
    stream: bool | None = None
    """Whether a stream was asked for, or given."""
    outcome: str | None = None
    reason: str | None = None
    message: str | None = None
    """What tailrace told the client, if it ended the request."""

    model: str | None = None
    sampling: dict[str, int | float] | None = None
    response_id: str | None = None
    choice_count: int = 1
    trace_id: str | None = None
    error_type: str | None = None
    error_code: str | int | None = None
    findings: list[str] | None = None
    read_whole: bool | None = None
    finish_reasons: list[str] | None = None
    events: int | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    ttft_s: float | None = None
    max_gap_s: float | None = None
    per_token_s: float | None = None
    capture: Capture | None = None
    capture_problem: str | None = None
    is_uncounted: bool = False
    """The engine worked for it, and its tokens are unknown or incomplete."""

    @property
    def caller(self) -> str:
        return self.client or self.peer or ""
