"""Typed JSON decoding that takes what Python's servers really write, in bounded time and memory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from proxy.observe.budget import Work

T = TypeVar("T")

# 16 MiB of logprobs has about 300,000 objects. More than this is not an answer, and would stall the loop.
MAX_OBJECTS = 400_000
WINDOW_BYTES = 64 * 1024
"""More JSON than this is looked through in parts before it is decoded."""
NULL = msgspec.Raw(b"null")
HALF_A_CHARACTER = "\ufffc"
"""What `repair` makes of a lone surrogate."""

JsonBytes = bytes | msgspec.Raw
"""A `Raw` over WINDOW_BYTES must come from `prepare`, or be a part of one that does."""

_LONE_SURROGATE = re.compile(
    rb"\\u[dD] (?: [89abAB].. (?!\\u[dD][c-fC-F]) | [c-fC-F] (?<!\\u[dD][89abAB]..\\u..) .. )", re.VERBOSE
)
# A constant, an escape or a surrogate pair that the next window may go on with.
_OPEN_END = re.compile(
    rb"(?: Na?N? | I[a-z]{0,7} | (?:\\u[dD][89abAB]..)? (?:\\(?:u.{0,3})?)? ) \Z", re.VERBOSE
)
_SURROGATE_PAIR_BYTES = 12


class Shape(msgspec.Struct, gc=False):
    """The keys read from a JSON object. Others are skipped unbuilt, so a bare `Shape` fits any object."""


Loose = str | int | float | bool | Shape | None


class AnyList(Shape, array_like=True):
    """Fits any list, and builds none of its elements."""


@dataclass(slots=True)
class _AnyObject:
    """As `Shape`. msgspec allows only one untagged Struct in a union."""


Anything = str | int | float | bool | AnyList | _AnyObject | None


class MalformedError(Exception):
    """The bytes are not UTF-8 JSON of the expected shape."""

    def __init__(self, *, cut_short: bool = False) -> None:
        self.cut_short = cut_short


class OversizedError(Exception):
    """Reading this JSON would stall the event loop."""


def is_null(raw: msgspec.Raw) -> bool:
    return raw is NULL or raw == NULL


def _repaired_windows(data: bytes) -> Iterator[bytes]:
    """The stand-ins are a number that is no count, and a character that is no sign of garbled text."""
    at, is_in_string = 0, False
    while at < len(data):
        # Now each quote opens or closes a string, and each backslash begins an escape. UTF-8 lacks these two.
        window = data[at : at + WINDOW_BYTES].replace(b"\\\\", b"\xfe\xfe").replace(b'\\"', b"\xff\xff")
        if at + len(window) < len(data) and (
            cut := _OPEN_END.search(window, len(window) - _SURROGATE_PAIR_BYTES)
        ):
            window = window[: cut.start()]
        at += len(window)
        if b"NaN" in window or b"Infinity" in window:
            parts = window.split(b'"')
            outside = b'"'.join(parts[is_in_string::2])
            if outside:
                parts[is_in_string::2] = (
                    outside.replace(b"NaN", b"0.5").replace(b"Infinity", b"0.5").split(b'"')
                )
            window = b'"'.join(parts)
        is_in_string ^= window.count(b'"') % 2 == 1
        window = _LONE_SURROGATE.sub(rb"\\ufffc", window)
        yield window.replace(b"\xfe\xfe", b"\\\\").replace(b"\xff\xff", b'\\"')


def repair(data: bytes) -> bytes:
    """`json.dumps` writes NaN, Infinity and lone surrogates, and msgspec refuses them."""
    return b"".join(_repaired_windows(data))


def _check(data: bytes) -> None:
    if len(data) > MAX_OBJECTS and data.count(b"{") > MAX_OBJECTS:
        raise OversizedError
    if not data.isascii():
        data.decode()  # msgspec does not check the strings that it skips


def prepare(data: bytes) -> Work[JsonBytes]:
    """Does all that `decode` would for a large document, but for the one call of msgspec."""
    if len(data) <= WINDOW_BYTES:
        return data
    yield len(data)
    try:
        _check(data)
    except UnicodeDecodeError:
        return data
    yield len(data)
    if not is_json(prepared := msgspec.Raw(data)):
        yield len(data)
        windows = []
        for window in _repaired_windows(data):
            windows.append(window)
            yield len(window)
        prepared = msgspec.Raw(b"".join(windows))
    yield len(data)
    return prepared


def decode(decoder: "msgspec.json.Decoder[T]", data: JsonBytes) -> T:
    try:
        if isinstance(data, msgspec.Raw):
            if len(data) > WINDOW_BYTES:
                return decoder.decode(data)
            data = bytes(data)
        _check(data)
        try:
            return decoder.decode(data)
        except msgspec.DecodeError as error:
            if isinstance(error, msgspec.ValidationError) or (repaired := repair(data)) == data:
                raise
            return decoder.decode(repaired)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        cut_short = "truncated" in str(error) or "unexpected end" in str(error)
        raise MalformedError(cut_short=cut_short) from None


def decode_or_none(decoder: "msgspec.json.Decoder[T]", data: JsonBytes) -> T | None:
    try:
        return decode(decoder, data)
    except (MalformedError, OversizedError):
        return None


ANY_JSON = msgspec.json.Decoder(msgspec.Raw)


def is_json(data: JsonBytes) -> bool:
    return decode_or_none(ANY_JSON, data) is not None
