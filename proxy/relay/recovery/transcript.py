"""The stage on an attempt that may be lost: what the client has had, up to the first sign of a failure."""

import hashlib
from collections.abc import Callable
from typing import Literal

from proxy.gate.bodies import Kept
from proxy.observe.asked import Dialect
from proxy.relay.events import Event
from proxy.relay.notices import heartbeat_event
from proxy.relay.recovery.signs import RANDOM_VALUE, SEQUENCE_NUMBER, opening_of, reports_failure

# Events are read in batches for the same reason as the observer's.
_BATCH_BYTES = 8 * 1024
_VALUE_BYTES = 128  # what Python needs to hold one, besides its length


class Transcript:
    """It keeps a digest of the events, and the values in them that a second attempt would choose anew.

    Call `catch_up` before reading it.
    """

    def __init__(self, dialect: Dialect | None, kept: Kept | None = None) -> None:
        """Without `kept`, it only withholds."""
        self.dialect, self._kept = dialect, kept
        self.read_text: Callable[[list[Event]], None] | None = None
        self.keeps_digest = False
        self.end: Literal["lost"] | None = None
        self._is_watching, self._follows_splice = True, False
        self._withheld: list[Event] = []
        self._unread: list[Event] = []
        self._unread_bytes = 0
        self.count = 0
        self.digest = hashlib.sha256()
        self.values: dict[bytes, bytes] = {}
        """Each with the key that it first had, in their order."""
        self.openings: set[str] | None = set()
        """None once there has been any other event."""
        self.next_number: int | None = None
        self.is_waiting = False
        """From the loss of its worker until the next one's first new event."""
        self.obstacle: str | None = None
        """Why nothing can be added to what the client has."""

    def take(self, events: list[Event]) -> list[Event]:
        """A dying engine's error is withheld, with all that follows, in case a second attempt can go on."""
        if not self._is_watching:
            events, self._withheld = self._withheld + events, []
            return events
        for count, event in enumerate(events):
            raw = event.raw
            # `partition` is the quickest way to look, and this runs for every event.
            may_fail = raw.partition(b"error")[1] or raw.partition(b"abort")[1]
            if self.end or event.is_error or (may_fail and reports_failure(event.data or b"")):
                self.end = "lost"
                self._withheld += events[count:]
                return events[:count]
            self._unread.append(event)
            self._unread_bytes += len(raw)
        # The first two teach the text's reader the form of the rest, or a whole batch would go the slow way.
        if self._unread_bytes >= _BATCH_BYTES or self.count < 2:
            self.catch_up()
        return events

    def release(self, now: float) -> list[Event]:
        return []

    def stop_watching(self) -> None:
        """The next `take` gives what was withheld."""
        self._is_watching, self.end = False, None
        # A splice has given these their numbers, which are free again.
        if (
            self._follows_splice
            and self._withheld
            and (numbers := SEQUENCE_NUMBER.findall(self._withheld[0].raw))
        ):
            self.next_number = int(numbers[-1])

    def watch_again(self) -> None:
        """For an attempt that goes on from what the client has had."""
        self._is_watching, self._follows_splice, self._withheld = True, True, []

    def comparable(self, data: bytes) -> bytes:
        """Our heartbeats shift the numbers, so they are no part of the digest."""
        return SEQUENCE_NUMBER.sub(b"", data) if self.dialect == "responses" else data

    def heartbeat(self) -> bytes | None:
        """An event for a stream that waits, since coding agents do not take a comment for a sign of life."""
        # OpenAI's SDK refuses any event before `response.created`.
        is_due = self.is_waiting and (self.count or self.dialect == "messages")
        event = heartbeat_event(self.dialect, self.next_number) if is_due else None
        if event and self.next_number is not None:
            self.next_number += 1
        return event

    def catch_up(self) -> None:
        events = [event for event in self._unread if event.data is not None or not event.is_comment]
        self._unread, self._unread_bytes = [], 0
        if not events:
            return
        self.count += len(events)
        if any(event.is_piece for event in events):
            self.obstacle = "Half an event has been sent, since it was too large to hold."
        if self.obstacle:
            return
        if self.keeps_digest or self.openings is not None:
            self._add([event.data or b"?" for event in events])
        if self.read_text:
            self.read_text(events)

    def _add(self, documents: list[bytes]) -> None:
        sent = b"\n".join([*documents, b""])
        self.digest.update(self.comparable(sent))
        for key, value in dict.fromkeys(RANDOM_VALUE.findall(sent)):
            if value not in self.values and self._kept and self._kept.add(len(value) + _VALUE_BYTES):
                self.values[value] = key
        if self.dialect == "responses" and (numbers := SEQUENCE_NUMBER.findall(documents[-1])):
            self.next_number = int(numbers[-1]) + 1
        for document in documents:
            if self.openings is None or (opening := opening_of(document)) is None:
                self.openings = None
                break
            self.openings.add(opening)
