"""Finds what in a client's request would make the worker dial a peer, or wait for one.

It must read every spelling that the worker does, and repeated keys too, so it does not use `JsonBody`.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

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

MAX_SEPARATORS = 1_000_000
MAX_KEYS = 200_000
PEER_IN_ID = "___decode_addr_"
"""vLLM's MoRI-IO connector takes both peers' addresses from a request id that holds this."""

_KEYS = ("kv_transfer_params", "ec_transfer_params")
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|6[1-9a-fA-F]|7[0-9aA])")
_MENTIONS_PARAMS = re.compile(rb"_transfer_params")
_MENTIONS_ID = re.compile(PEER_IN_ID.encode())
_MENTIONS_HOST = re.compile(rb"remote_|peer_host|receiver_host|consumer_zmq")
_LONGEST_MENTION_BYTES = 32
# An id this long may have been cut, and its end is unseen. A pair of escapes can be one character.
_CUT_ID_CHARACTERS = KEPT_CHARACTERS // 2
# `remote_` is for NIXL, Mooncake, MoRI-IO and the p2p tier, and `receiver_` for LMCache. The other two
# are for the encoder cache.
_NAMES_A_HOST = re.compile(r"(?:remote|receiver|peer)_\w{0,32}(?:host|addr|url|ip)|consumer_zmq")


class _Object(NamedTuple):
    """What is kept of a JSON object."""

    is_remote: bool
    """If it is the parameters."""
    holds_address: bool
    """If it is anywhere inside them."""
    has_malformed_params: bool
    has_peer_in_id: bool


def _holds(body: bytearray, *patterns: re.Pattern[bytes]) -> bool:
    return any(
        pattern.search(body, start, start + WINDOW_BYTES + _LONGEST_MENTION_BYTES)
        for start in range(0, len(body), WINDOW_BYTES)
        for pattern in patterns
    )


def might_name_remote_host(body: bytearray) -> bool:
    """Quick, and false for nearly every body. A NUL is UTF-16 or UTF-32, which the worker reads too."""
    return 0 in body[:8] or _holds(body, _MENTIONS_PARAMS, _MENTIONS_ID, _ESCAPED_LETTER)


class _Search:
    """Is shown every object of one body, innermost first."""

    def __init__(self) -> None:
        self.found = False

    def inspect(self, pairs: list[tuple[str, Any]]) -> _Object:
        is_remote = holds_address = malformed = peer_in_id = False
        for key, value in pairs:
            inner = value if isinstance(value, _Object) else None
            holds_address |= bool(inner and inner.holds_address)
            if key in _KEYS and inner:
                self.found |= inner.is_remote
            elif key in _KEYS and value is not None:
                malformed = True
                self.found |= isinstance(value, str) and bool(_NAMES_A_HOST.search(value))
            elif key == "vllm_xargs" and inner:
                # vLLM hands these to its scheduler unchecked, which takes the parameters for an object.
                self.found |= inner.has_malformed_params
            elif key == "do_remote_prefill":
                # Without a host, it reaches an assertion in vLLM's scheduler.
                is_remote |= bool(value)
            elif key == "request_id" and isinstance(value, str):
                peer_in_id |= PEER_IN_ID in value or len(value) >= _CUT_ID_CHARACTERS
            elif _NAMES_A_HOST.match(key) and value not in (None, ""):
                is_remote = True
                holds_address |= not inner  # a tool's schema has an object under such a name
        return _Object(is_remote or holds_address, holds_address, malformed, peer_in_id)


def _is_not_zero(number: str) -> bool:
    """All that is kept of a number. Each call also lets the event loop have its turn."""
    return bool(float(number))  # the worker's limit on an integer's digits may be higher than ours


def names_remote_host(body: bytearray) -> bool:
    """Parses as the worker does, so no spelling can differ between us. Slow on a large body."""
    text = outline(body)
    if text is None or sum(map(text.count, ",[{")) > MAX_SEPARATORS or text.count(":") > MAX_KEYS:
        return True  # parsing it would take memory that no budget counts
    search = _Search()
    try:
        whole = json.loads(
            text, object_pairs_hook=search.inspect, parse_int=_is_not_zero, parse_float=_is_not_zero
        )
    except RecursionError:
        return True  # and its stack may be deeper
    except ValueError:
        # Not JSON, so perhaps a form with such a field.
        in_params = _holds(body, _MENTIONS_PARAMS) and _holds(body, _MENTIONS_HOST)
        return search.found or in_params or _holds(body, _MENTIONS_ID)
    return search.found or (isinstance(whole, _Object) and whole.has_peer_in_id)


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
