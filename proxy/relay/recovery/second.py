"""A second attempt's receiver: it sends the request, and gives the response what the client lacks."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from proxy.relay.attempt import Attempt
from proxy.relay.events import MAX_HELD_BYTES, WholeEvents
from proxy.relay.recovery import mark
from proxy.relay.recovery.proof import Seam
from proxy.relay.recovery.splice import MismatchError, Splice
from proxy.relay.response import Response
from proxy.relay.response_head import Head
from proxy.relay.response_reader import Parts, ResponseReader

# With these, RECOVER_URL has not run the request, or is not set up for it. Our own worker may still do so.
_NOT_TAKEN = frozenset({301, 302, 307, 308, 401, 403, 404, 405, 409, 413, 415, 421, 429, 503})

MakeSplice = Callable[[Seam | None], Splice | None]
"""Is given the seam that a peer reports. None stands for events that need no change."""


class Outgoing(NamedTuple):
    """The request as it is sent."""

    method: str
    head: bytes
    body: bytes | bytearray
    is_away: bool
    """It goes to RECOVER_URL, and not to our own worker."""


class SecondAttempt:
    def __init__(self, response: Response, outgoing: Outgoing, make_splice: MakeSplice) -> None:
        self._response = response
        self._pieces = [outgoing.head, outgoing.body]
        self._is_away = outgoing.is_away
        self._make_splice: MakeSplice | None = make_splice
        self._splice: Splice | None = None
        self._events: WholeEvents | None = None
        self._ends_by_closing = False
        self.attempt = Attempt(self, ResponseReader(outgoing.method))
        self.refusal: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        """The status with which RECOVER_URL turned it down, or None once its answer is the client's."""
        self.is_at_tailrace = self.has_answered = False
        self.problem: str | None = None

    @property
    def has_usage_of_its_own(self) -> bool:
        """Whether the second worker can have told its usage: the splice may end an answer before that."""
        return self._splice is None or self._splice.has_usage

    def close(self) -> None:
        self.attempt.close()
        self._make_splice = None

    def on_connected(self, attempt: Attempt) -> None:
        attempt.send(*self._pieces)
        self._pieces.clear()
        self._response.adopt(attempt, is_away=self._is_away)

    def on_worker_reading(self, reading: bool) -> None:
        """The request was handed over in one piece."""

    def on_fault(self, error: Exception) -> None:
        self._response.on_fault(error)

    def on_read(self, parts: Parts) -> None:
        try:
            head = parts.heads[-1] if parts.heads and parts.heads[-1].is_final else None
            if head and self._is_away and head.status in _NOT_TAKEN:
                self.close()
                self._settle(head.status)
                return
            parts.heads = self._begin(head) if head else ()
            if self._events:
                parts = self._splice_events(self._events, parts)
        except MismatchError as mismatch:
            self.problem, parts = str(mismatch), Parts(broken=True)
        self.has_answered |= bool(parts.payloads)
        self._response.on_read(parts)

    def _settle(self, refusal: int | None) -> None:
        if not self.refusal.done():
            self.refusal.set_result(refusal)

    def _begin(self, head: Head) -> tuple[Head, ...]:
        """Returns the head for the client, unless that has had one."""
        self._settle(None)
        head, seam = mark.take_from(head) if self._is_away else (head, None)
        has_head = self._response.has_head
        if has_head and (head.status != 200 or not head.event_stream or head.compressed):
            raise MismatchError(f"The second attempt got a {head.status}, and no readable stream.")
        self._splice = self._make_splice(seam) if self._make_splice else None
        self.is_at_tailrace = seam is not None
        if not has_head:
            return (head,)
        self._events, self._ends_by_closing = WholeEvents(), head.ends_by_closing
        return ()

    def _splice_events(self, whole: WholeEvents, parts: Parts) -> Parts:
        events, splice = whole.take(b"".join(parts.payloads)), self._splice
        if len(whole.held) > MAX_HELD_BYTES and splice:
            raise MismatchError("An event of the second attempt is too large to rewrite.")
        is_clean_end = parts.trailers is not None and not self._ends_by_closing
        if is_clean_end or len(whole.held) > MAX_HELD_BYTES:
            events += whole.take_rest()
        events = splice.rewrite(events) if splice else events
        payloads = [events] if events else []
        if splice and splice.has_ended:
            return Parts((), payloads, ())
        # Without framing, only the events show whether the worker was done.
        if parts.trailers is not None and self._ends_by_closing:
            self._response.on_read(Parts((), payloads))
            return Parts(trailers=()) if self._response.has_whole_stream(clean=True) else Parts(broken=True)
        return Parts((), payloads, parts.trailers, parts.broken)
