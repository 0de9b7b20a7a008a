"""The stage on a second attempt that sends its whole stream again. It serves every dialect. No I/O."""

import hashlib
import re
from collections import deque
from typing import Literal

from proxy.relay.events import MAX_HELD_BYTES, Event
from proxy.relay.recovery.signs import RANDOM_VALUE, SEQUENCE_NUMBER, is_end, opening_of, reports_failure
from proxy.relay.recovery.transcript import Transcript
from proxy.relay.recovery.way import MismatchError

_DIFFERS = "The second attempt did not send again what the client has had."


class Splice:
    """Drops the events that the client has, and gives the rest the ids and numbers that it expects.

    A worker chooses its random values in the same order on each run, which is how they are matched. Nothing
    passes until the dropped events, with the first attempt's values in them, have the transcript's digest.
    If the client has had only opening events, those are dropped unchecked, and any worker may answer.
    """

    has_usage = True

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._openings = transcript.openings or set()
        self._left = 0 if self._openings else transcript.count
        self._digest = hashlib.sha256()
        self._unmatched = deque(transcript.values.items())
        self._first_value_of: dict[bytes, bytes] = {}
        self.end: Literal["lost"] | None = None
        self.problem: str | None = None

    def take(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            try:
                passed += () if self.end else self._take_one(event)
            except MismatchError as mismatch:
                self.end, self.problem = "lost", str(mismatch)
        return passed

    def release(self, now: float) -> list[Event]:
        return []

    def _take_one(self, event: Event) -> list[Event]:
        if event.is_piece:
            if len(event.raw) > MAX_HELD_BYTES:
                raise MismatchError("An event of the second attempt is too large to rewrite.")
            return []
        if self._left:
            self._compare(event)
            return []
        if event.data is None:
            return [event]
        data = RANDOM_VALUE.sub(self._as_at_first, event.data)
        if self._transcript.is_waiting:
            if opening_of(event.data) in self._openings:
                return []
            self._transcript.is_waiting = False
            self._unmatched.clear()
        if self._transcript.next_number is not None:
            data = self._numbered(data, self._transcript.next_number)
        return [Event(event.raw.replace(event.data, data, 1), data, event.is_error)]

    def _compare(self, event: Event) -> None:
        data = event.data or b"?"
        if event.is_error or ((b"error" in data or b"abort" in data) and reports_failure(data)):
            raise MismatchError("The second attempt failed too.")
        if event.is_comment:
            return
        self._left -= 1
        self._digest.update(self._transcript.comparable(RANDOM_VALUE.sub(self._as_at_first, data)) + b"\n")
        if is_end(data) or not (self._left or self._digest.digest() == self._transcript.digest.digest()):
            raise MismatchError(_DIFFERS)

    def _as_at_first(self, found: re.Match[bytes]) -> bytes:
        whole, key, value = found[0], found[1], found[2]
        if value not in self._first_value_of and self._unmatched and self._unmatched[0][1] == key:
            self._first_value_of[value] = self._unmatched.popleft()[0]
        return whole[: -len(value)] + self._first_value_of.get(value, value)

    def _numbered(self, data: bytes, number: int) -> bytes:
        """Our heartbeats have taken numbers too. A schema in the event may have the same key, earlier."""
        if not (found := [*SEQUENCE_NUMBER.finditer(data)]):
            return data
        self._transcript.next_number = number + 1
        return b"%b%d%b" % (data[: found[-1].start(1)], number, data[found[-1].end(1) :])
