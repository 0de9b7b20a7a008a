"""What the relay needs from a front end."""

from collections.abc import Callable
from typing import Protocol

from proxy.exchange import Ending
from proxy.relay.headers import Headers
from proxy.relay.response_head import Head
from proxy.relay.shortcut import Outlet


class Sink(Protocol):
    """Where a response goes: to an HTTP client, or into gRPC replies."""

    http10: bool

    @property
    def gone(self) -> bool:
        """Whether the client's connection is known to be closed."""

    @property
    def write_chunk(self) -> Callable[[bytes], object]:
        """As `write`, for bytes that are still in HTTP's chunked framing."""

    @property
    def outlet(self) -> Outlet | None:
        """Where such bytes may be written without `write_chunk`, if anywhere."""

    def start(self, head: Head) -> None:
        """The head leaves with the next `write`, so that one read costs one system call."""

    def write(self, payload: bytes) -> None:
        """The payload may be empty."""

    def end(self, trailers: Headers) -> None: ...

    async def flushed(self) -> None:
        """Returns once nothing written is left in this process."""

    def fail(self, ending: Ending, *, between_events: bool) -> None:
        """Tells the client, in whatever way is still open, that there is no whole answer."""

    def take_back(self) -> bool:
        """Forgets the head and all that was written, if the client has had none of it yet."""

    def open_tunnel(self, to_worker: Callable[[bytes], object]) -> None: ...

    def set_reading(self, reading: bool) -> None:
        """Backpressure on the client's side of a tunnel."""
