"""A request that has passed the gate, as the worker is to get it."""

import msgspec

from proxy.exchange import Exchange
from proxy.observe.asked import Asked, read_request
from proxy.relay.headers import Headers, head_for_worker, without


class WorkerRequest(msgspec.Struct, gc=False):
    method: str
    target: bytes
    headers: Headers
    has_body: bool
    generates: bool
    needs_slot: bool
    websocket: bool = False
    wants_timing: bool = False
    own_id: str | None = None
    """The id for the worker, where that is not the one in the log."""
    recovery_mark: str | None = None
    """Another instance sent this as a second attempt."""
    _asked: Asked | None = None

    @property
    def asked(self) -> Asked:
        return self._asked or Asked()

    def read(self, exchange: Exchange, body: bytearray) -> Asked:
        """Reads what was asked, the first time that it is called. It must be, before the body is let go."""
        if self._asked is None:
            # A GET on a dialect's route lists what is stored, unless it asks for a stream.
            route = exchange.route if self.generates else "other"
            self._asked = read_request(route, self.target.partition(b"?")[2].decode("latin-1"), body)
            exchange.model, exchange.stream = self._asked.model, self._asked.stream
            exchange.choice_count, exchange.sampling = self._asked.n, self._asked.sampling
        return self._asked

    def replace_headers(self, ours: Headers, *names: bytes) -> None:
        """Drops the client's headers of these names, given in lower case, and adds ours."""
        self.headers = [*without(self.headers, *names), *ours]

    def head(self, request_id: str, body_bytes: int) -> bytes:
        request_id = self.own_id or request_id
        length = body_bytes if self.has_body else None
        return head_for_worker(
            self.method, self.target, self.headers, request_id, length, websocket=self.websocket
        )
