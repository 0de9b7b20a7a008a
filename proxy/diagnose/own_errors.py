"""Tells tailrace's own errors from a worker's. Workers use the same keys and codes, so the words decide."""

import re

import msgspec

from proxy import exchange
from proxy.exchange import Ending, Side
from proxy.observe.decoding import Shape, decode_or_none
from proxy.relay.notices import error_body, error_event

_MAX_ERROR_BYTES = 4096
_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
# tailrace sends nothing after its event, so other lines there are a ticket's or a shell's.
_LAST_EVENT = re.compile(
    rb"(?<![^\r\n])(?:event: ?error[\r\n]++)?data: ?(\{[^\r\n]*+)(?:[\r\n]++(?!data:)[^\r\n]++)*+\Z"
)

# The endings that are made where they happen, each with words that its message always has.
# 400 stands for any 4xx.
PHRASES: dict[tuple[Side, str, int], tuple[str, ...]] = {
    ("client", "bad_request", 400): (
        "tailrace speaks HTTP/1.1 and HTTP/1.0 only.",
        "tailrace is not a forward proxy.",
        "The request target has a fragment.",
        "The Host header is not a host.",
        "The body's length is ambiguous.",
        "Send fewer or shorter headers, and put long data in the body.",
        "This is not an HTTP/1.1 request.",
        "The chunked body is malformed.",
        "An HTTP/1.1 request needs a Host header.",
        "A header that may appear once, such as Host or Content-Type, is repeated.",
        "The request head is malformed.",
        "This answer cannot be continued.",
    ),
    ("client", "route", 400): ("tailrace does not relay this path.", "and tailrace will check it."),
    ("client", "content_type", 400): ("takes JSON. Add the header Content-Type: application/json",),
    ("client", "body_too_large", 400): ("The request body is over the limit of",),
    ("client", "body_timeout", 400): (
        "The request body stopped, or came at",
        "within TAILRACE_BODY_TIMEOUT.",
    ),
    ("client", "prefill_denied", 400): ("may not name a remote host", "PREFILL_ALLOW lists."),
    ("tailrace", "overloaded", 503): ("TAILRACE_MAX_QUEUE", "TAILRACE_BODY_BUDGET", "limit on open files."),
    ("tailrace", "queue_timeout", 503): ("TAILRACE_QUEUE_TIMEOUT",),
    ("worker", "not_ready", 503): ("The worker is not ready.", "This instance has lost its worker."),
    ("worker", "upstream_closed", 502): ("The worker broke off without a valid answer.",),
    ("worker", "prefill_failed", 502): ("The prefill worker ",),
}


class _Error(Shape):
    message: str


class _Body(Shape):
    error: _Error


_BODY = msgspec.json.Decoder(_Body)
_ANY = msgspec.json.Decoder()


def _declared() -> list[Ending]:
    """A client that has left or stalled is sent nothing."""
    endings = (value for value in vars(exchange).values() if isinstance(value, Ending))
    return [ending for ending in endings if ending.side != "client"]


def split_own_event(stream: bytes) -> tuple[bytes, Ending | None]:
    """The worker's part of a stream, and the ending that tailrace put after it, if it did."""
    text = stream.rstrip()
    last = _LAST_EVENT.search(text, max(0, len(text) - _MAX_ERROR_BYTES))
    said = last and decode_or_none(_ANY, last[1])
    if not (last and said):
        return stream, None
    for ending in _declared():
        events = (error_event(ending, route).partition(b"data: ")[2] for route in _ROUTES)
        # A 503 is only ever given in place of a head.
        if ending.status != 503 and said in map(_ANY.decode, events):
            return text[: last.start()], ending
    return stream, None


def own_answer(body: bytes) -> Ending | None:
    """The ending that this plain body tells of, if tailrace wrote it."""
    said = decode_or_none(_BODY, body) if len(body) <= _MAX_ERROR_BYTES else None
    if said is None:
        return None
    message = said.error.message
    phrased = [Ending(*key, message) for key, words in PHRASES.items() if any(w in message for w in words)]
    fields = decode_or_none(_ANY, body)
    return next((end for end in _declared() + phrased if _ANY.decode(error_body(end)) == fields), None)
