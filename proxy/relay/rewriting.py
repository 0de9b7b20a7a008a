"""The seam at which the worker's events can change."""

from typing import Protocol

from proxy.exchange import Exchange
from proxy.relay.response_reader import Parts


class Filter(Protocol):
    """Made for one response. It stands before the observer, which so judges what the client gets."""

    def filter(self, parts: Parts) -> Parts:
        """What the response gets in place of one read."""

    def filter_payload(self, payload: bytes) -> bytes:
        """The same, for a read that is one small chunk of whole events."""

    def conclude(self, exchange: Exchange) -> None:
        """Adds what only the filter knows to the request's record."""
