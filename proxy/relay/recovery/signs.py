"""What an event of any dialect shows: a failure, an opening, an end, and values that vary. No I/O."""

import re
from typing import Any

import msgspec

from proxy.observe.decoding import NULL, Loose, Shape, decode_or_none
from proxy.observe.reader import Envelope
from proxy.observe.sse import DONE

# Inside a string the quotes would be escaped, so these can only be keys.
RANDOM_VALUE = re.compile(
    rb'"(id|item_id|call_id|created|created_at|signature|system_fingerprint|max_output_tokens)": ?'
    rb'("[^"\\]{1,256}+"|\d{1,20}+)'
)
"""What a worker chooses anew on each run. The last depends on the room in its context."""
SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,12})')
_OPENINGS = ("message_start", "response.created", "response.queued", "response.in_progress")
_ENDS = ("message_stop", "response.completed", "response.incomplete")


class _Choice(Shape):
    index: Loose = 0
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Report(Envelope):
    choices: list[_Choice] | None = None
    status: Loose = None
    stop_reason: Loose = None

    @property
    def was_aborted(self) -> bool:
        """The last two are how a plain Responses or Messages answer shows it."""
        return (
            any(choice.finish_reason in ("abort", "error") for choice in self.choices or ())
            or (self.object == "response" and self.status == "cancelled")
            or (self.type == "message" and not self.stop_reason)
        )


_REPORT = msgspec.json.Decoder(_Report)


def reports_failure(document: bytes) -> bool:
    """Of an event's data, or a plain answer."""
    report = decode_or_none(_REPORT, document)
    return report is not None and (
        report.error != NULL
        or report.object == "error"
        or report.type in ("error", "response.failed")
        or report.was_aborted
    )


def opening_of(data: bytes) -> str | None:
    """A name for an event that opens an answer and has none of it, such as chat's role."""
    if (report := decode_or_none(_REPORT, data)) is None:
        return None
    if report.type in _OPENINGS:
        return str(report.type)
    if not report.choices or len(report.choices) > 1 or (choice := report.choices[0]).finish_reason:
        return None
    said = {name for name, value in (choice.delta or {}).items() if value}
    return f"role {choice.index}" if said == {"role"} else None


def is_end(data: bytes) -> bool:
    if data.strip() == DONE:
        return True
    may_be = b"message_stop" in data or b"response.completed" in data or b"response.incomplete" in data
    report = decode_or_none(_REPORT, data) if may_be else None
    return report is not None and report.type in _ENDS
