"""What tailrace itself says in a response: errors that the official clients raise on, and SSE comments."""

import msgspec

from proxy.exchange import Ending
from proxy.observe.timing import Timing

SOURCE = "tailrace"
"""Marks an error as ours. Workers use the same keys and codes, and a pasted error has lost its head."""


def _error(ending: Ending) -> dict[str, object]:
    kind = "invalid_request_error" if ending.status < 500 else "server_error"
    return {"message": ending.message, "type": kind, "param": None, "code": ending.reason, "source": SOURCE}


def error_body(ending: Ending) -> bytes:
    return msgspec.json.encode({"error": _error(ending)})


def error_event(ending: Ending, route: str) -> bytes:
    error = _error(ending)
    if route == "/v1/messages":
        event: dict[str, object] = {"type": "error", "error": error | {"type": "api_error"}}
    elif route == "/v1/responses":
        # The API puts the fields at the top, but openai-python raises only on an `error` key.
        event = error | {"type": "error", "error": error}
    else:
        return b"data: %b\n\n" % error_body(ending)
    return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event)


def request_id_comment(request_id: str) -> bytes:
    """A comment, since openai-python raises on Dynamo's `event: request_id` with no data."""
    return b": request_id %b\n\n" % msgspec.json.encode(request_id)


def heartbeat_comment(*, after_id: bool) -> bytes:
    """Once it has seen an `id:`, openai-python takes a comment and a blank line for an empty event."""
    return b": keep-alive\n" if after_id else b": keep-alive\n\n"


def heartbeat_event(dialect: str | None, sequence_number: int | None) -> bytes | None:
    """As Anthropic's and OpenAI's own servers send them. Chat and completions have none."""
    if dialect == "messages":
        return b'event: ping\ndata: {"type":"ping"}\n\n'
    if dialect != "responses":
        return None
    number = b"" if sequence_number is None else b',"sequence_number":%d' % sequence_number
    return b'event: keepalive\ndata: {"type":"keepalive"%b}\n\n' % number


def timing_comment(timing: Timing) -> bytes:
    """Lets `tailrace doctor` compare what it got with what we got."""
    if timing.wait_s is None:
        return b""
    seen = {"first_output_s": timing.wait_s, "span_s": timing.span_s, "outputs": timing.outputs}
    return b": tailrace_timing %b\n" % msgspec.json.encode(seen)
