"""Typed JSON decoding that takes what Python's servers really write, in bounded time and memory."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import msgspec

T = TypeVar("T")

# 16 MiB of logprobs has about 300,000 objects. More than this is not an answer, and would stall the loop.
MAX_OBJECTS = 400_000
_MAX_REPAIRS = 40_000
NULL = msgspec.Raw(b"null")
HALF_A_CHARACTER = "\ufffc"
"""What `repair` makes of a lone surrogate."""

_UP_TO_CONSTANT = re.compile(
    rb"""((?:[^"NI-]++|"(?:[^"\\]++|\\.)*+"|-(?!I))*+)(?:(NaN|-?Infinity)|(.*))""", re.DOTALL
)
_UP_TO_LONE_SURROGATE = re.compile(
    rb"((?:[^\\]++|\\ud[89ab]..\\ud[c-f]..|\\(?!ud[89a-f]).)*+)(?:(\\ud[89a-f]..)|(.*))",
    re.DOTALL | re.IGNORECASE,
)


class Shape(msgspec.Struct, gc=False):
    """The keys read from a JSON object. Others are skipped unbuilt, so a bare `Shape` fits any object."""


Loose = str | int | float | bool | Shape | None


class _AnyList(Shape, array_like=True):
    """Fits any list, and builds none of its elements."""


@dataclass(slots=True)
class _AnyObject:
    """As `Shape`. msgspec allows only one untagged Struct in a union."""


Anything = str | int | float | bool | _AnyList | _AnyObject | None


class MalformedError(Exception):
    """The bytes are not UTF-8 JSON of the expected shape."""

    def __init__(self, *, cut_short: bool = False) -> None:
        self.cut_short = cut_short


class OversizedError(Exception):
    """Reading this JSON would stall the event loop."""


def is_null(raw: msgspec.Raw) -> bool:
    return raw is NULL or raw == NULL


def _replace(pattern: re.Pattern[bytes], stand_in: bytes, data: bytes) -> bytes:
    data, count = pattern.subn(lambda m: m[1] + (stand_in if m[2] else m[3]), data, _MAX_REPAIRS)
    if count == _MAX_REPAIRS:
        raise OversizedError
    return data


def repair(data: bytes) -> bytes:
    """`json.dumps` writes NaN, Infinity and lone surrogates, and msgspec refuses them.

    The stand-ins are a number that is no count, and a character that is no sign of garbled text.
    """
    if b"NaN" in data or b"Infinity" in data:
        data = _replace(_UP_TO_CONSTANT, b"0.5", data)
    if b"\\ud" in data or b"\\uD" in data:
        data = _replace(_UP_TO_LONE_SURROGATE, rb"\ufffc", data)
    return data


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes) -> T:
    if len(data) > MAX_OBJECTS and data.count(b"{") > MAX_OBJECTS:
        raise OversizedError
    try:
        if not data.isascii():
            data.decode()  # msgspec does not check the strings that it skips
        try:
            return decoder.decode(data)
        except msgspec.DecodeError:
            if (repaired := repair(data)) == data:
                raise
            return decoder.decode(repaired)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        cut_short = "truncated" in str(error) or "unexpected end" in str(error)
        raise MalformedError(cut_short=cut_short) from None


def decode_or_none(decoder: "msgspec.json.Decoder[T]", data: bytes) -> T | None:
    with suppress(MalformedError, OversizedError):
        return decode(decoder, data)
    return None


ANY_JSON = msgspec.json.Decoder(msgspec.Raw)


def is_json(data: bytes) -> bool:
    return decode_or_none(ANY_JSON, data) is not None
