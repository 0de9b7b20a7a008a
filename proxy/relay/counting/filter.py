"""The filter on one counted request."""

import asyncio
import re
from time import monotonic

import msgspec
import structlog

from proxy.exchange import Exchange
from proxy.observe.asked import Asked
from proxy.relay.counting.asking import NO_CHANGE, Asking, Change
from proxy.relay.counting.meter import Meter
from proxy.relay.events import MAX_HELD_BYTES, WholeEvents
from proxy.relay.response import Response
from proxy.relay.response_head import Head
from proxy.relay.response_reader import Parts
from proxy.settings import PREFIX

log = structlog.get_logger()

_REFUSALS = (400, 422)
# The usage chunk or the end follows the last event at once, unless the worker is very busy or hangs.
_HOLD_S = 0.5
_LENGTH_LINE = re.compile(rb"(?im)^content-length:.*\n")


def _without_length(head: Head) -> Head:
    """Something in front of the worker has buffered the stream, which gets shorter here."""
    if head.length is None:
        return head
    return msgspec.structs.replace(head, length=None, chunked=True, lines=_LENGTH_LINE.sub(b"", head.lines))


class Counting:
    """With `refused`, this is the client's own request again, after the worker refused that change."""

    def __init__(
        self, response: Response, asking: Asking, asked: Asked, change: Change, refused: Change | None = None
    ) -> None:
        self._response = response
        self._asking = asking
        self._change, self._refused = change, refused
        self._meter = Meter(asked, change)
        self._events: WholeEvents | None = None
        self._timer: asyncio.TimerHandle | None = None
        response.keeps_body = change is not NO_CHANGE

    def filter_payload(self, payload: bytes) -> bytes:
        if (whole := self._events) is None:
            return payload
        events = whole.take(payload)
        events = events and self._meter.take(events)
        if len(whole.held) > MAX_HELD_BYTES:
            events += self._meter.release() + whole.take_rest()
        if self._meter.is_holding and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_HOLD_S, self._stop_holding)
        return events

    def filter(self, parts: Parts) -> Parts:
        if parts.heads and parts.heads[-1].is_final and not self._begin(parts.heads[-1]):
            return Parts()
        if self._events is None:
            return parts
        payloads = list(map(self.filter_payload, parts.payloads))
        if parts.broken or parts.trailers is not None:
            payloads += self._meter.release(), self._events.take_rest()
        heads = tuple(map(_without_length, parts.heads))
        return Parts(heads, list(filter(None, payloads)), parts.trailers, parts.broken)

    def conclude(self, exchange: Exchange) -> None:
        if self._timer:
            self._timer.cancel()
        if totals := self._meter.totals():
            exchange.input_tokens, exchange.output_tokens = totals
            if (cached := self._meter.cached_tokens()) is not None:
                exchange.cached_tokens = cached
        elif exchange.input_tokens == 0:
            exchange.input_tokens = exchange.output_tokens = None  # the observer saw only blanks

    def _begin(self, head: Head) -> bool:
        """Returns False if the request is sent again."""
        change = self._change
        if head.status in _REFUSALS and change is not NO_CHANGE and self._response.send_again():
            return False
        if head.status != 200:
            return True
        if change is not NO_CHANGE:
            self._asking.note_taken(change, monotonic())
        elif self._refused and self._asking.note_refused(self._refused, monotonic()):
            message = f"The worker refuses an option that {PREFIX}COUNT_TOKENS adds, so less is counted."
            log.warning("usage_refused", message=message)
        if head.event_stream and not head.compressed:
            self._events = WholeEvents()
        return True

    def _stop_holding(self) -> None:
        self._timer = None
        if held := self._meter.release():
            self._response.write_held(held)
