"""A WebSocket's way to the worker. What comes back is relayed as any response's body is."""

from time import monotonic

from proxy.exchange import CLIENT_CLOSED
from proxy.relay.attempt import Attempt
from proxy.relay.request import Request


class Tunnel:
    """Passes the client's bytes on, and outlives the client for as long as the worker is taking them."""

    def __init__(self, request: Request, attempt: Attempt, patience_s: float) -> None:
        self._request = request
        self._attempt = attempt
        self._patience_s = patience_s
        self._has_all_input = False
        self._taken_bytes = self._moved_at = -1.0
        self.client_has_closed = False

    def send(self, data: bytes) -> None:
        self._request.exchange.bytes_in += len(data)
        self._attempt.send(data)

    def on_client_closed(self, *, has_all_input: bool) -> None:
        self.client_has_closed, self._has_all_input = True, has_all_input
        self.sweep(monotonic())

    def sweep(self, now: float) -> None:
        if not self.client_has_closed:
            return
        undelivered = self._attempt.undelivered_bytes()
        if (
            taken := self._request.exchange.bytes_in - undelivered
        ) != self._taken_bytes or self._moved_at < 0:
            self._taken_bytes, self._moved_at = taken, now
        if (self._has_all_input and not undelivered) or now - self._moved_at >= self._patience_s:
            self._request.end(CLIENT_CLOSED)
