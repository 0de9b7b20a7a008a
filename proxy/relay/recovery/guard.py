"""The filter on a first attempt. It lets through only what a second attempt could build on. No I/O."""

from collections.abc import Callable

import msgspec

from proxy.exchange import Exchange
from proxy.gate.bodies import Kept
from proxy.observe.decoding import NULL, Loose, Shape, decode_or_none
from proxy.observe.reader import Envelope
from proxy.observe.sse import DONE
from proxy.relay.events import MAX_HELD_BYTES, WholeEvents, blocks_of, fields_of
from proxy.relay.recovery.transcript import Transcript
from proxy.relay.response_head import Head
from proxy.relay.response_reader import Parts


class _Choice(Shape):
    finish_reason: str | None = None


class _Event(Envelope):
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


_EVENT = msgspec.json.Decoder(_Event)


def reports_failure(block: bytes) -> bool:
    fields = fields_of(block)
    if b"error" in fields or fields.get(b"event") == b"error":
        return True
    return _is_failure(fields.get(b"data", b""))


def _is_failure(document: bytes) -> bool:
    event = decode_or_none(_EVENT, document)
    return event is not None and (
        event.error != NULL
        or event.object == "error"
        or event.type in ("error", "response.failed")
        or event.was_aborted
    )


class Guard:
    """From the first sign that the worker may be dying, it withholds everything and calls `on_doubt`."""

    def __init__(self, transcript: Transcript, kept: Kept, on_doubt: Callable[[], None]) -> None:
        self._transcript = transcript
        self._kept = kept
        self._on_doubt: Callable[[], None] | None = on_doubt
        self._events: WholeEvents | None = None
        self._last_events = b""
        self._gathers = False
        self._withheld = Parts()
        self._charged_bytes = 0
        self.withheld_bytes = 0
        self.head: Head | None = None
        self.is_in_doubt = self.saw_failure = False
        self.obstacle: str | None = None
        """Why nothing can be added to what the client has."""

    @property
    def has_ended_cleanly(self) -> bool:
        return self._withheld.trailers is not None and not self.saw_failure

    def filter_payload(self, payload: bytes) -> bytes:
        if self._events is None or self.is_in_doubt:
            return b"".join(self.filter(Parts(payloads=[payload])).payloads)
        events = self._events.take(payload)
        # `find` takes half the time of `in`, and this runs for every event.
        if events.find(b"error") >= 0 or events.find(b"abort") >= 0:
            events = self._up_to_failure(events)
        if events:
            self._last_events = events
            self._transcript.add(events)
        if self.is_in_doubt:
            self._withhold(Parts())
        elif (self._events.held or self._charged_bytes) and not self._charge(len(self._events.held)):
            events += self._events.take_rest()
            self._events, self.obstacle = None, "Half an event has been sent, since it was too large to hold."
        return events

    def filter(self, parts: Parts) -> Parts:
        if self._on_doubt is None:
            return parts
        if parts.heads and parts.heads[-1].is_final:
            self._begin(parts.heads[-1])
        if self.is_in_doubt:
            return self._withhold(parts)
        if self._gathers:
            return self._gather(parts)
        payloads = parts.payloads
        if self._events and payloads:
            events = self.filter_payload(body := b"".join(payloads))
            payloads = payloads if events is body else [events] if events else []
        if self.is_in_doubt or parts.broken or (parts.trailers is not None and self._ends_early()):
            self._withhold(Parts(trailers=parts.trailers, broken=parts.broken))
            return Parts(parts.heads, payloads)
        if parts.trailers is not None and self._events and self._events.held:
            payloads = [*payloads, self._events.take_rest()]
        return Parts(parts.heads, payloads, parts.trailers)

    def conclude(self, exchange: Exchange) -> None:
        """It is the protection that knows how a recovery went."""

    def stand_down(self) -> Parts:
        """Returns all that the client has not had. Whatever comes after this passes untouched."""
        withheld, self._withheld = self._withheld, Parts()
        if self._events and self._events.held:
            withheld.payloads.append(self._events.take_rest())
        self._on_doubt, self._events, self.is_in_doubt = None, None, False
        return withheld

    def _begin(self, head: Head) -> None:
        self.head = head
        if head.status >= 500:
            self.is_in_doubt = self.saw_failure = True
        elif head.status == 200 and head.event_stream and head.length is None and not head.compressed:
            self._events = WholeEvents()
        elif head.length and not head.event_stream and self._charge(head.length):
            self._gathers = True
        else:
            self.obstacle = "The client has had the start of an answer that cannot be added to."

    def _gather(self, parts: Parts) -> Parts:
        """A plain answer is of no use to its client until it is whole, so until then it can be replaced."""
        if parts.broken:
            return self._withhold(parts)
        self._add(parts)
        if parts.trailers is None:
            return Parts()
        # An engine that is told to stop aborts its requests, and their answers still come as a 200.
        is_generated = self._transcript.dialect and self.head and self.head.status == 200
        if is_generated and _is_failure(b"".join(self._withheld.payloads)):
            self.saw_failure = True
            return self._withhold(Parts())
        return self.stand_down()

    def _ends_early(self) -> bool:
        return self._events is not None and not self._last_events[-16:].rstrip().endswith(DONE)

    def _up_to_failure(self, events: bytes) -> bytes:
        offset = 0
        for block in blocks_of(events):
            if (b"error" in block or b"abort" in block) and reports_failure(block):
                self.is_in_doubt = self.saw_failure = True
                self._add(Parts(payloads=[events[offset:]]))
                return events[:offset]
            offset += len(block)
        return events

    def _charge(self, held_bytes: int) -> bool:
        more_bytes, self._charged_bytes = held_bytes - self._charged_bytes, held_bytes
        return held_bytes <= MAX_HELD_BYTES and self._kept.add(more_bytes)

    def _withhold(self, parts: Parts) -> Parts:
        self.is_in_doubt = True
        if self._events and self._events.held:
            self._add(Parts(payloads=[self._events.take_rest()]))
        self._add(parts)
        if self._on_doubt:
            self._on_doubt()
        return Parts()

    def _add(self, parts: Parts) -> None:
        withheld = self._withheld
        if withheld.broken or withheld.trailers is not None:
            return  # the connection's close adds nothing to an answer that has ended
        withheld.heads += parts.heads
        withheld.payloads += parts.payloads
        withheld.trailers, withheld.broken = parts.trailers, parts.broken
        self.withheld_bytes += sum(map(len, parts.payloads))
