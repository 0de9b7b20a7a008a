"""Takes request messages from gRPC, which hands each over whole and says nothing of it before."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakSet

import grpc
from google.protobuf.message import DecodeError

from proxy.exchange import BAD_REQUEST, BODY_TIMEOUT, BODY_TOO_LARGE, CLIENT_CLOSED, EndedError, Ending
from proxy.kserve.call import Call
from proxy.settings import Settings

MAX_STRUCTURE_BYTES = 1024 * 1024
_MAX_FIELDS = 4096
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_FAILED_READ_LINE = "Failed to receive any message from Core"
_grpc_logger = logging.getLogger("grpc._cython.cygrpc")
_failed_readers: WeakSet[asyncio.Task[object]] = WeakSet()


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError


def has_too_much_structure(data: bytes, descriptor: Any) -> bool:
    """Weighs a message before it is decoded: two bytes of an empty tensor become about a hundred in memory.

    Structure is all but the contents of string and bytes fields, which decode to their own size.
    """
    structure_bytes, fields = len(data), 0
    unread = [(memoryview(data), descriptor)]
    while unread and structure_bytes > MAX_STRUCTURE_BYTES:
        message, kind = unread.pop()
        at = 0
        while at < len(message):
            if (fields := fields + 1) > _MAX_FIELDS:
                return True
            tag, at = _varint(message, at)
            if tag & 7 in _FIXED_BYTES:
                at += _FIXED_BYTES[tag & 7]
                continue
            if tag & 7 not in (_VARINT, _SIZED):
                raise DecodeError
            size, at = _varint(message, at)
            if tag & 7 == _VARINT:
                continue
            value, at = message[at : at + size], at + size
            field = kind.fields_by_number.get(tag >> 3) if tag < 2**32 else None
            if field and field.message_type:
                unread.append((value, field.message_type))
            elif field and field.type in (field.TYPE_STRING, field.TYPE_BYTES):
                structure_bytes -= len(value)
    return structure_bytes > MAX_STRUCTURE_BYTES


def _note_failed_read(record: logging.LogRecord) -> bool:
    if str(record.msg).startswith(_FAILED_READ_LINE) and (task := asyncio.current_task()):
        _failed_readers.add(task)
    return record.levelno >= logging.getLogger("grpc").getEffectiveLevel()


def _watch_for_failed_reads() -> None:
    """grpcio returns EOF both for a message that it refused and at the end of a stream.

    Only a line of its debug log differs. A test fails if that line changes.
    """
    _grpc_logger.addFilter(_note_failed_read)
    _grpc_logger.setLevel(logging.DEBUG)


_MAX_TURN_S = 0.25
_MAX_WAIT_FOR_TURN_S = 1
_SPARE_BYTES = 4 * 1024 * 1024
_MAX_MESSAGE_BYTES = 2**31 - 1
_RAISE_MAX_BODY = "Send less, or raise TAILRACE_MAX_BODY."

_UNDECODABLE = BAD_REQUEST.saying("The message is not valid protobuf for this call. Use a KServe v2 client.")
_TOO_MUCH_STRUCTURE = BAD_REQUEST.saying(
    f"The message has over {MAX_STRUCTURE_BYTES} bytes, or too many fields, apart from its text. "
    "Send the prompt and the sampling parameters as one BYTES element each.",
)
_LATE = BODY_TIMEOUT.saying(
    "The request message did not arrive in time. Send it at once, or raise TAILRACE_BODY_TIMEOUT.",
)


def max_message_bytes(settings: Settings) -> int:
    """A little above MAX_BODY, so that a near miss gets our error, which names the setting."""
    return min(settings.max_body_bytes + _SPARE_BYTES, _MAX_MESSAGE_BYTES)


class Arrival:
    """A message, or the reason why there is none. Callers hold this, so that `take` frees the message."""

    def __init__(self, message: Any = None, ending: Ending | None = None) -> None:
        self.message = message
        self.ending = ending
        self.is_last = False
        """gRPC has ended the call over it."""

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


def _too_large(limit_bytes: int, fix: str) -> Arrival:
    message = f"The message is over the limit of {limit_bytes} bytes. {fix}"
    return Arrival(ending=BODY_TOO_LARGE.saying(message))


class Inbox:
    """Reads and decodes the messages of all calls."""

    def __init__(self, settings: Settings) -> None:
        _watch_for_failed_reads()
        self._settings = settings
        self._turns = asyncio.Semaphore(max(2, settings.body_budget_bytes // settings.max_body_bytes))

    async def read_only(self, call: Call, kind: Any, max_bytes: int | None = None) -> Arrival:
        """The one message of a unary call. One that must be small, such as a probe's, waits for no turn."""
        turn = nullcontext() if max_bytes else self._turn()
        try:
            async with turn, asyncio.timeout(self._settings.body_timeout_s):
                return await self.read_next(call, kind, max_bytes) or Arrival(ending=CLIENT_CLOSED)
        except TimeoutError:
            return Arrival(ending=_LATE)

    async def read_first(self, call: Call, kind: Any) -> Arrival | None:
        async with self._turn():
            return await self.read_next(call, kind)

    async def read_next(self, call: Call, kind: Any, max_bytes: int | None = None) -> Arrival | None:
        """None at the end of the stream, which may rightly be quiet for any time before that."""
        data = await call.context.read()
        if data is grpc.aio.EOF:
            # A read also fails if the client had left before it began.
            if asyncio.current_task() not in _failed_readers or call.is_cancelled:
                return None
            refused = _too_large(self._settings.max_body_bytes, _RAISE_MAX_BODY)
            refused.is_last = True
            return refused
        if max_bytes and len(data) > max_bytes:
            return _too_large(max_bytes, "Send a model's name alone.")
        if len(data) > self._settings.max_body_bytes:
            return _too_large(self._settings.max_body_bytes, _RAISE_MAX_BODY)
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
