"""Gives a saved response the verdict that the relay gave it, or would have."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import msgspec

from proxy.diagnose import forms
from proxy.diagnose.forms import SavedResponse
from proxy.exchange import ENDINGS, UNFINISHED, WORKER_LOST, Ending
from proxy.observe.asked import Asked
from proxy.observe.decoding import Shape, decode_or_none
from proxy.observe.findings import Finding
from proxy.observe.observer import BROKEN, Answer, Cut, Observer, Policy, Verdict
from proxy.observe.rules import (
    BAD_EVENT,
    CHOICE_MISSING,
    COMPRESSED_STREAM,
    DONE_MISSING,
    FINISH_MISSING,
    RULES,
)
from proxy.relay.notices import SOURCE
from proxy.relay.outcome import cut_by, decide

_MAX_ERROR_BYTES = 4096
# tailrace sends nothing after its event, so other lines there are a ticket's or a shell's.
_LAST_EVENT = re.compile(
    rb"(?<![^\r\n])(?:event: ?error[\r\n]++)?data: ?(\{[^\r\n]*+)(?:[\r\n]++(?!data:)[^\r\n]++)*+\Z"
)
# Two endings have the code of a lost worker, and `decide` knows which of them it is.
_BY_CODE = {ending.reason: ending for ending in (*ENDINGS.values(), WORKER_LOST)}
_PIECE_BYTES = 64 * 1024
_MAX_FIRST_EVENT_BYTES = 1024 * 1024
_TO_DATA = re.compile(r"(?:event: ?\S++ ++|(?:event|id|retry|):[^\r\n]*+(?:\r\n|\r|\n))*+data: ?")
_NEXT_EVENT = re.compile(r"[ \t]*+(?:\r\n|\r|\n)?+(?:(?:event|id|retry): ?\S*+(?:\r\n|\s))*+data:")
_JOINED_CAUSE = "Copying dropped the blank lines between the events, or the server does not send them."
_JOINED_FIX = f"{forms.SAVE_AGAIN} If that has none either, have the server end each event with a blank line."
_JOINED_MESSAGES = {
    BAD_EVENT: "The events have no blank lines between them, so they are read as one.",
    FINISH_MISSING: "No end of the answer could be read, for want of blank lines between the events.",
}


class _Error(Shape):
    message: str
    code: str
    source: str | None = None


class _Body(Shape):
    error: _Error


_BODY = msgspec.json.Decoder(_Body)


class _OwnError(NamedTuple):
    ending: Ending
    message: str
    before: bytes = b""
    """The worker's part of a stream."""


def _own_error(saved: SavedResponse) -> _OwnError | None:
    """Its marker tells an error of ours. In a capture the head does, since earlier releases wrote none."""
    if saved.event_stream and saved.status < 300:
        return _last_event(saved)
    may_be_error = (saved.status >= 400 or not saved.has_head) and len(saved.body) <= _MAX_ERROR_BYTES
    if may_be_error and (error := _error_in(saved.body)):
        is_ours = error.code == saved.logged[1] if saved.logged else error.source == SOURCE
        return _OwnError(_BY_CODE[error.code], error.message) if is_ours else None
    return None


def _last_event(saved: SavedResponse) -> _OwnError | None:
    text = saved.body.rstrip()
    last = _LAST_EVENT.search(text, max(0, len(text) - _MAX_ERROR_BYTES))
    if not (last and (error := _error_in(last[1]))):
        return None
    ending, is_ours = _BY_CODE[error.code], saved.broken if saved.logged else error.source == SOURCE
    # A refusal is only ever given in place of a head.
    is_ours = is_ours and ending.outcome != "rejected"
    return _OwnError(ending, error.message, text[: last.start()]) if is_ours else None


def _error_in(data: bytes) -> _Error | None:
    body = decode_or_none(_BODY, data)
    return body.error if body and body.error.code in _BY_CODE else None


def judge(saved: SavedResponse, asked: Asked, ignored: Collection[str] = ()) -> tuple[Verdict, str | None]:
    """The verdict, and the message if the response holds an error of tailrace's own."""
    if not saved.type_is_known:
        asked = msgspec.structs.replace(asked, stream=None)
    # With no request to hold it against, a wrong Content-Type must not let a cut stream go unread.
    if asked.stream is None and forms.is_sse(saved.body):
        saved = replace(saved, event_stream=True)
    if saved.lacks_done:
        ignored = {*ignored, DONE_MISSING.name}
    if own := _own_error(saved):
        if saved.event_stream and saved.status < 300:
            return _ended_by_us(replace(saved, body=own.before), asked, ignored, own.ending), own.message
        return _answered_by_us(asked, own.ending), own.message
    # Where no error of ours could be sent, as inside an event, only a capture's head says who cut it.
    cut = Cut(*saved.logged) if saved.logged else BROKEN
    return _observe(saved, asked, ignored, cut if saved.broken else None), None


def _observe(saved: SavedResponse, asked: Asked, ignored: Collection[str], cut: Cut | None) -> Verdict:
    observer = Observer(Policy(ignored), asked, Answer(saved.status, saved.event_stream, saved.compressed))
    for start in range(0, len(saved.body), _PIECE_BYTES):
        observer.feed([saved.body[start : start + _PIECE_BYTES]], [0.0])
    observer.end(clean=cut is None, saved=True)
    verdict = observer.verdict(cut)
    if saved.decompressed and observer.stream and COMPRESSED_STREAM.name not in ignored:
        message = "The event stream has a Content-Encoding. It was saved decompressed, so it could be read."
        verdict.findings.insert(0, Finding(COMPRESSED_STREAM, 0, 0, message))
    if any(
        found.rule is BAD_EVENT and _runs_into_next(saved.body, found.offset) for found in verdict.findings
    ):
        verdict.findings = [_blame_blank_lines(found) for found in verdict.findings]
    return verdict


def _ended_by_us(saved: SavedResponse, asked: Asked, ignored: Collection[str], ending: Ending) -> Verdict:
    """`saved` lacks our event, which the relay's observer never saw either."""
    if ending is UNFINISHED:
        # The relay acts on a clean end, and takes out any `[DONE]`.
        verdict = _observe(saved, asked, {*ignored, DONE_MISSING.name}, None)
        verdict.cut_short = verdict.outcome == "completed"
        # If all in the file is finished, STRICT missed a choice that only the request tells of.
        cause = CHOICE_MISSING if verdict.cut_short and FINISH_MISSING.name not in ignored else None
    else:
        verdict = _observe(
            saved, asked, ignored, cut_by("relaying", ending, client_paused=False, tunnel=False)
        )
        # An ending that is named after a rule came about because that rule fired.
        cause = RULES.get(ending.reason)
    if cause and cause.name not in ignored and all(found.rule is not cause for found in verdict.findings):
        verdict.findings.append(Finding(cause, (verdict.events or 0) + 1, len(saved.body), cause.meaning))
    verdict.outcome, verdict.reason, _ = decide("relaying", ending, verdict)
    return verdict


def _answered_by_us(asked: Asked, ending: Ending) -> Verdict:
    verdict = Observer(Policy(), asked, Answer(ending.status, event_stream=False)).verdict(None)
    is_refusal = ending.outcome == "rejected"
    verdict.outcome, verdict.reason, _ = decide("queued" if is_refusal else "waiting", ending, None)
    return verdict


def _runs_into_next(body: bytes, offset: int) -> bool:
    """Whether the event at this offset is whole JSON, with another event after it and no blank line."""
    text = body[offset : offset + _MAX_FIRST_EVENT_BYTES].decode(errors="replace")
    if not (start := _TO_DATA.match(text)):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(text, start.end())
    except (ValueError, RecursionError):
        return False
    return bool(_NEXT_EVENT.match(text, end))


def _blame_blank_lines(found: Finding) -> Finding:
    if found.rule not in _JOINED_MESSAGES:
        return found
    rule = replace(found.rule, cause=_JOINED_CAUSE, fix=_JOINED_FIX)
    return replace(found, rule=rule, message=_JOINED_MESSAGES[found.rule])
