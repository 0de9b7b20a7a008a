"""Finds an error of tailrace's own at the end of a saved response."""

import re
from typing import NamedTuple

import msgspec

from proxy.diagnose.saved import SavedResponse
from proxy.exchange import ENDINGS, WORKER_LOST, Ending
from proxy.observe.decoding import Shape, decode_or_none
from proxy.relay.notices import SOURCE

_MAX_ERROR_BYTES = 4096
# tailrace sends nothing after its event, so other lines there are a ticket's or a shell's.
_LAST_EVENT = re.compile(
    rb"(?<![^\r\n])(?:event: ?error[\r\n]++)?data: ?(\{[^\r\n]*+)(?:[\r\n]++(?!data:)[^\r\n]++)*+\Z"
)
# Two endings have the code of a lost worker, and `decide` knows which of them it is.
_BY_CODE = {ending.reason: ending for ending in (*ENDINGS.values(), WORKER_LOST)}


class _Error(Shape):
    message: str
    code: str
    source: str | None = None


class _Body(Shape):
    error: _Error


_BODY = msgspec.json.Decoder(_Body)


class OwnError(NamedTuple):
    ending: Ending
    message: str
    before: bytes = b""
    """The worker's part of a stream."""


def own_error(saved: SavedResponse) -> OwnError | None:
    """The marker tells. In a capture the head does, since earlier releases wrote no marker."""
    if saved.event_stream and saved.status < 300:
        return _last_event(saved)
    may_be_error = (saved.status >= 400 or not saved.has_head) and len(saved.body) <= _MAX_ERROR_BYTES
    if may_be_error and (error := _error_in(saved.body)):
        is_ours = error.code == saved.logged[1] if saved.logged else error.source == SOURCE
        return OwnError(_BY_CODE[error.code], error.message) if is_ours else None
    return None


def _last_event(saved: SavedResponse) -> OwnError | None:
    text = saved.body.rstrip()
    last = _LAST_EVENT.search(text, max(0, len(text) - _MAX_ERROR_BYTES))
    if not (last and (error := _error_in(last[1]))):
        return None
    ending, is_ours = _BY_CODE[error.code], saved.broken if saved.logged else error.source == SOURCE
    # A refusal is only ever given in place of a head.
    is_ours = is_ours and ending.outcome != "rejected"
    return OwnError(ending, error.message, text[: last.start()]) if is_ours else None


def _error_in(data: bytes) -> _Error | None:
    body = decode_or_none(_BODY, data)
    return body.error if body and body.error.code in _BY_CODE else None
