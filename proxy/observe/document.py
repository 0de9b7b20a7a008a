"""A JSON body as its top-level fields. Each is a view of its bytes, so an image is never copied."""

import codecs
import itertools
from contextlib import suppress

import msgspec
from msgspec import Raw

from proxy.observe.decoding import OversizedError, repair

Fields = dict[str, Raw]

MAX_FIELDS = 1024
MAX_NAME_CHARACTERS = 1024
_SMALL_BYTES = 5 * MAX_FIELDS  # too few for more fields than that
_MAX_REPAIR_BYTES = 1024 * 1024
_WINDOW_BYTES = 16 * 1024
_SAMPLE_BYTES = 128
_UNTOUCHED_BYTES = 1024 * 1024
_MAX_KEPT_BYTES = 24 * 1024 * 1024
_MAX_VALUES = 2_000_000
_NOT_IN_BASE64 = b', "'
_decode_small = msgspec.json.Decoder(Fields).decode


class Document(msgspec.Struct, frozen=True, gc=False):
    fields: Fields
    text: bytes | bytearray
    """The body, less the middle of its base64 if it is large."""
    is_exact: bool
    """Whether the fields have the body's own bytes, so that it can be written again from them."""


class _Name:
    """msgspec calls a hook for each key of a type that it does not know, and the hook can stop it."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_document(body: bytes | bytearray) -> Document | None:
    """Takes what Python's JSON reader does, as the worker will, and is quick even for a large body."""
    if (text := _skim(body)) is None:
        return None
    if (fields := read_fields(text)) is not None:
        return Document(fields, text, text is body)
    with suppress(OversizedError):
        if len(text) <= _MAX_REPAIR_BYTES and (fields := read_fields(repair(bytes(text)))) is not None:
            return Document(fields, text, is_exact=False)
    return None


def read_fields(body: bytes | bytearray) -> Fields | None:
    """None unless it is a JSON object within the limits. Millions of keys would stall the loop."""
    text = memoryview(body)[3:] if body.startswith(codecs.BOM_UTF8) else body
    try:
        fields = _decode_small(text) if len(body) <= _SMALL_BYTES else _decode_large(text)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    is_long = len(body) > MAX_NAME_CHARACTERS and max(map(len, fields), default=0) > MAX_NAME_CHARACTERS
    return None if is_long else fields


def _decode_large(text: bytes | bytearray | memoryview) -> Fields:
    """It stops at the limits, at the price of a call for each key."""
    count = itertools.count(1)

    def take_name(_: type, name: str) -> _Name:
        if next(count) > MAX_FIELDS or len(name) > MAX_NAME_CHARACTERS:
            raise ValueError
        return _Name(name)

    fields = msgspec.json.decode(text, type=dict[_Name, Raw], dec_hook=take_name)
    return {name.text: value for name, value in fields.items()}


def _skim(body: bytes | bytearray) -> bytes | bytearray | None:
    """Returns `body` itself, a copy less the middle of its base64 strings, or None if too much is left."""
    if len(body) <= _UNTOUCHED_BYTES:
        return body
    starts = range(0, len(body), _WINDOW_BYTES)
    kept: list[int] = []
    values = 0
    in_blob = False
    for start in starts:
        end = start + _WINDOW_BYTES
        was_in_blob = in_blob
        in_blob = all(body.find(byte, start, end) < 0 for byte in _NOT_IN_BASE64)
        # The first window of a run stays, so that the string keeps its start. No cut may split an escape.
        if in_blob and was_in_blob and _is_plain(body, start) and _is_plain(body, end) and end < len(body):
            continue
        kept.append(start)
        values += body.count(b",", start, start + _SAMPLE_BYTES) * (_WINDOW_BYTES // _SAMPLE_BYTES)
        if values > _MAX_VALUES or len(kept) * _WINDOW_BYTES > _MAX_KEPT_BYTES:
            return None
    if len(kept) == len(starts):
        return body
    view = memoryview(body)
    return b"".join(view[start : start + _WINDOW_BYTES] for start in kept)


def _is_plain(body: bytes | bytearray, at: int) -> bool:
    """Twelve bytes hold the longest escape, a surrogate pair."""
    return body.find(b"\\", at - 12, at) < 0
