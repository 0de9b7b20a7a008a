"""Adds the usage options to a request, and learns which of them this worker takes. No I/O."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from proxy.gate.bodies import Body
from proxy.observe.asked import Asked, read_flag
from proxy.observe.decoding import NULL
from proxy.relay.fields import read_fields

# From the most that can be asked to nothing. Only the first also counts a stream that is cut short.
_LEVELS = (("include_usage", "continuous_usage_stats"), ("include_usage",), ())
_RETRY_S = 300
_KEY = b'"stream_options"'
_COLON = re.compile(rb"\s{0,64}:\s{0,64}")


@dataclass(frozen=True, slots=True)
class Change:
    """What was done to one request's body. The rest of it keeps its bytes."""

    level: int
    theirs: bytes
    ours: bytes
    hides_running_usage: bool
    hides_last_chunk: bool

    def undo(self, body: Body) -> None:
        if (start := body.data.rfind(self.ours)) >= 0:
            body.splice(start, start + len(self.ours), self.theirs)


NO_CHANGE = Change(0, b"", b"", hides_running_usage=False, hides_last_chunk=False)


def _span_of(options: bytes, data: bytearray) -> tuple[int, int] | None:
    """Where the client's options are, with their key. None if it takes a parser to tell."""
    start = data.find(_KEY)
    if start < 0 or data.find(_KEY, start + 1) >= 0:
        return None
    colon = _COLON.match(data, start + len(_KEY))
    return (start, colon.end() + len(options)) if colon and data.startswith(options, colon.end()) else None


class Asking:
    def __init__(self, worker_lost_at: Callable[[], float]) -> None:
        self._worker_lost_at = worker_lost_at
        self._level = 0
        self._is_proven = False
        self._learned_at = 0.0

    def change(self, asked: Asked, body: Body, now: float) -> Change | None:
        """None for a request that is no chat or completions stream, or whose options cannot be read."""
        if asked.dialect not in ("chat", "completions") or asked.stream_options is None:
            return None
        options = {} if asked.stream_options in (b"", b"null") else read_fields(asked.stream_options)
        if options is None:
            return None
        wants_last = asked.include_usage
        wants_running = wants_last and read_flag(options.get("continuous_usage_stats", NULL))
        self._forget_if_old(now)
        if all(read_flag(options.get(name, NULL)) for name in _LEVELS[self._level]):
            return NO_CHANGE
        ours = _KEY + b":" + msgspec.json.encode(options | dict.fromkeys(_LEVELS[self._level], True))
        data = body.data
        if asked.stream_options and (span := _span_of(asked.stream_options, data)):
            start, end = span
        else:
            # Of two fields with one name, the last counts.
            start = end = data.rfind(b"}")
            ours = b"," + ours
        theirs = bytes(data[start:end])
        if len(ours) == len(theirs):
            ours += b" "  # only a change of length is made to a copy, and a capture needs the client's bytes
        body.splice(start, end, ours)
        return Change(self._level, theirs, ours, not wants_running, not wants_last)

    def note_taken(self, change: Change, now: float) -> None:
        """If it is more than is being asked, what looked like a refusal was a passing error."""
        if change.level < self._level or (change.level == self._level and not self._is_proven):
            self._level, self._is_proven, self._learned_at = change.level, True, now

    def note_refused(self, change: Change, now: float) -> bool:
        """The worker refused a request with the change, and took it without. Returns whether that is news.

        Once it has taken the options, one odd request must not turn the counting off for everyone.
        """
        if change.level != self._level or self._is_proven:
            return False
        self._level, self._learned_at = self._level + 1, now
        return True

    def _forget_if_old(self, now: float) -> None:
        is_other_worker = self._worker_lost_at() > self._learned_at
        if is_other_worker or (self._level and now - self._learned_at > _RETRY_S):
            self._level, self._is_proven = 0, False
