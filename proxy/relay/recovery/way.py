"""What the ways to make a second attempt have in common."""

from typing import Literal, Protocol

from proxy.relay.body import JsonBody, Pieces, WorkerRequest
from proxy.relay.events import Stage
from proxy.relay.framing import Head
from proxy.runtime.address import Address
from proxy.worker.table import Worker


class UnsupportedError(Exception):
    """Its text says why a request cannot be recovered, and quotes nothing that a client sent."""


class OtherAnswerError(UnsupportedError):
    """The place would answer for another model or prompt, so no other way may be tried there."""


class MismatchError(Exception):
    """Its text says why the second attempt's events do not go on from the client's."""


class Joining(Stage, Protocol):
    """The stage that makes one answer of two attempts."""

    problem: str | None
    """Why it has ended the second."""

    @property
    def has_usage(self) -> bool:
        """False if it may have ended the answer before the worker told its usage."""


class Way(Protocol):
    """Its methods raise UnsupportedError if a place cannot go on so, and EndedError if it did not say."""

    @property
    def by(self) -> Literal["tokens", "text"] | None:
        """None for the same request again."""

    @property
    def needs_same_model(self) -> bool: ...

    async def body_for(self, worker: Worker, for_worker: WorkerRequest) -> Pieces:
        """It may change the headers too."""

    async def body_for_url(self, url: Address, for_peer: WorkerRequest) -> Pieces: ...

    def check(self, head: Head) -> None:
        """Whether the head shows that the request was taken as it was meant."""

    def splice(self, head: Head) -> Joining | None: ...


class Again:
    """The same request, for a client that has had no output. It may have had opening events."""

    by = None
    needs_same_model = False

    def __init__(self, body: JsonBody, splice: Joining | None = None) -> None:
        self._body, self._splice = body, splice

    async def body_for(self, worker: Worker, for_worker: WorkerRequest) -> Pieces:
        return self._body.encode()

    async def body_for_url(self, url: Address, for_peer: WorkerRequest) -> Pieces:
        return self._body.encode()

    def check(self, head: Head) -> None:
        """Any answer will do."""

    def splice(self, head: Head) -> Joining | None:
        return self._splice
