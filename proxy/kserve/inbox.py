"""Takes request messages from gRPC, which hands each over whole and says nothing of it before."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from proxy.exchange import CLIENT_CLOSED, EndedError, Ending
from proxy.kserve.structure import MAX_STRUCTURE_BYTES, has_too_much_structure
from proxy.settings import Settings

_MAX_TURN_S = 0.25
_MAX_WAIT_FOR_TURN_S = 1
_SPARE_BYTES = 4 * 1024 * 1024
_MAX_MESSAGE_BYTES = 2**31 - 1

_UNDECODABLE = Ending(
    "client", "bad_request", 400, "The message is not valid protobuf for this call. Use a KServe v2 client."
)
_TOO_MUCH_STRUCTURE = Ending(
    "client",
    "bad_request",
    400,
    f"The message has over {MAX_STRUCTURE_BYTES} bytes, or too many fields, apart from its text. "
    "Send the prompt and the sampling parameters as one BYTES element each.",
)
_LATE = Ending(
    "client",
    "body_timeout",
    408,
    "The request message did not arrive in time. Send it at once, or raise TAILRACE_BODY_TIMEOUT.",
)


def max_message_bytes(settings: Settings) -> int:
    """Above MAX_BODY, because gRPC does not tell us when it refuses a message itself."""
    return min(2 * settings.max_body_bytes + _SPARE_BYTES, _MAX_MESSAGE_BYTES)


class Arrival:
    """A message, or the reason why there is none. Callers hold this, so that `take` frees the message."""

    def __init__(self, message: Any = None, ending: Ending | None = None) -> None:
        self.message = message
        self.ending = ending

    def names(self, max_characters: int) -> tuple[str, str]:
        """An inference request's id and model."""
        if self.ending:
            return "", ""
        return self.message.id[:max_characters], self.message.model_name[:max_characters]

    def take(self) -> Any:
        if self.ending:
            raise EndedError(self.ending)
        message, self.message = self.message, None
        return message


class Inbox:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._turns = asyncio.Semaphore(max(2, settings.body_budget_bytes // settings.max_body_bytes))

    async def read_only(self, context: Any, kind: Any, max_bytes: int | None = None) -> Arrival:
        """The one message of a unary call."""
        try:
            async with self._turn(), asyncio.timeout(self._settings.body_timeout_s):
                data = await context.read()
        except TimeoutError:
            return Arrival(ending=_LATE)
        if data is grpc.aio.EOF:
            return Arrival(ending=CLIENT_CLOSED)
        if max_bytes and len(data) > max_bytes:
            message = f"This call's message may have at most {max_bytes} bytes. Send a model's name alone."
            return Arrival(ending=Ending("client", "body_too_large", 413, message))
        return self._decode(data, kind)

    async def read_first(self, context: Any, kind: Any) -> Arrival | None:
        async with self._turn():
            return await self.read_next(context, kind)

    async def read_next(self, context: Any, kind: Any) -> Arrival | None:
        """None at the end of the stream, which may rightly be quiet for any time before that."""
        data = await context.read()
        return None if data is grpc.aio.EOF else self._decode(data, kind)

    def _decode(self, data: bytes, kind: Any) -> Arrival:
        if len(data) > (limit := self._settings.max_body_bytes):
            message = (
                f"The message is over the limit of {limit} bytes. Send less, or raise TAILRACE_MAX_BODY."
            )
            return Arrival(ending=Ending("client", "body_too_large", 413, message))
        try:
            if has_too_much_structure(data, kind.DESCRIPTOR):
                return Arrival(ending=_TOO_MUCH_STRUCTURE)
            return Arrival(kind.FromString(data))
        except DecodeError:
            return Arrival(ending=_UNDECODABLE)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Makes a burst of calls upload a few at a time: until it is read, a call can send one window.

        A large upload looks just like a silent call, so both a turn and the wait for one run out.
        """
        held = False

        def release() -> None:
            nonlocal held
            if held:
                held = False
                self._turns.release()

        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_WAIT_FOR_TURN_S):
                held = await self._turns.acquire()
        expiry = asyncio.get_running_loop().call_later(_MAX_TURN_S, release)
        try:
            yield
        finally:
            expiry.cancel()
            release()
