"""Shortens the strings of a JSON body, so that what is left can be parsed in bounded time and memory."""

import codecs
import json
import re
from collections.abc import Iterator

KEPT_CHARACTERS = 256
MAX_OUTLINE_BYTES = 16 * 1024 * 1024
WINDOW_BYTES = 64 * 1024
"""A search holds the interpreter's lock, and so the event loop, even from a thread. None may be longer."""

_UP_TO_KEPT = b"{0,%d}+" % KEPT_CHARACTERS
_WITHOUT_ESCAPES = rb'[^"\\]%b(?!\\)' % _UP_TO_KEPT  # only a shortcut
_WITH_ESCAPES = rb'(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\[^u])%b' % _UP_TO_KEPT
_STRING_START = rb'"(?>%b|%b)' % (_WITHOUT_ESCAPES, _WITH_ESCAPES)
_UP_TO_LONG_STRING = re.compile(rb'(?:[^"]++|%b")*+' % _STRING_START)
_KEPT_OF_STRING = re.compile(_STRING_START)
_REST_OF_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)


def outline(body: bytes | bytearray) -> str | None:
    """The body with each string cut to `KEPT_CHARACTERS`, or None if too much is left.

    Only its ASCII is true to the body. One wide character would make the whole text four times as large.
    """
    encoding = json.detect_encoding(body[:4])
    if not encoding.startswith("utf-8"):
        body = b"".join(_as_ascii(body, encoding))
    kept = bytearray()
    at = len(codecs.BOM_UTF8) if encoding == "utf-8-sig" else 0
    while at < len(body):
        end = _end_of(_UP_TO_LONG_STRING, body, at)
        if end > at:
            kept += body[at:end]
            at = end
        else:
            end = _end_of(_KEPT_OF_STRING, body, at)
            kept += body[at:end] + b'"'
            while (at := _end_of(_REST_OF_STRING, body, end)) > end:
                end = at
            at += 1
        if len(kept) > MAX_OUTLINE_BYTES:
            return None
    return kept.decode("latin-1")


def _end_of(pattern: re.Pattern[bytes], body: bytes | bytearray, at: int) -> int:
    match = pattern.match(body, at, at + WINDOW_BYTES)
    return match.end() if match else at


def _as_ascii(body: bytes | bytearray, encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    for start in range(0, len(body), WINDOW_BYTES):
        yield decoder.decode(body[start : start + WINDOW_BYTES]).encode("ascii", "replace")
