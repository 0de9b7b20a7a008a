"""Keeps credentials out of captures. Of a head, only what is known to be harmless is kept."""

import re
import time
from collections.abc import Iterator, Sequence
from urllib.parse import parse_qsl, quote, urlencode

from proxy.relay.headers import Headers

_KEPT_HEADERS = frozenset(
    {
        *(b"accept", b"accept-encoding", b"anthropic-beta", b"anthropic-version", b"openai-beta"),
        *(b"content-encoding", b"content-type", b"date", b"retry-after", b"server", b"user-agent"),
    }
)
_KEPT_PARAMETERS = ("stream", "beta", "starting_after")
# The history keeps the target and the headers too, and long ones would leave it room for fewer requests.
_MAX_PATH_BYTES, _MAX_PARAMETER_CHARACTERS = 512, 32
_PLAIN_VALUE = re.compile(rb"[ -~]{1,256}")
_CREDENTIAL_NAME = re.compile(rb"auth|key|token|secret|password|cookie", re.IGNORECASE)
# Anything shorter, such as `EMPTY`, guards nothing, and would be found in ordinary text.
# Stars in place of a quote or a backslash could break the JSON around them.
_CREDENTIAL = re.compile(rb'[^"\\]{8,4096}+\Z')
_MAX_CREDENTIALS = 8
# Requests name MCP servers with their keys, and Responses repeats them in its answers.
_KEY_ENDINGS = (
    *(b"authorization", b"api_key", b"apikey", b"secret", b"password", b"cookie", b"-key", b"-token"),
    *(b"access_token", b"auth_token", b"authorization_token", b"refresh_token"),
)
_STRING_AFTER_KEY = re.compile(rb'"\s{0,8}:\s{0,8}"((?:[^"\\\n]|\\.){1,4096}+)')
# A search holds the interpreter's lock, so the event loop gets it back between two windows.
_WINDOW_BYTES = 32 * 1024
_LONGEST_MATCH_BYTES = 9 * 1024


def harmless_headers(headers: Headers, also: bytes | None = None) -> list[tuple[str, str]]:
    """Of a name that is repeated, the last value."""
    kept = {
        name.lower(): (name.decode(), value.decode())
        for name, value in headers
        if (name.lower() in _KEPT_HEADERS or name.lower() == also) and _PLAIN_VALUE.fullmatch(value)
    }
    return list(kept.values())


def harmless_target(target: bytes) -> str:
    path, _, query = target.partition(b"?")
    pairs = parse_qsl(query[:1024].decode("latin-1"))
    kept = {name: value[:_MAX_PARAMETER_CHARACTERS] for name, value in pairs if name in _KEPT_PARAMETERS}
    return quote(path[:_MAX_PATH_BYTES], safe="/%:@=+,") + (f"?{urlencode(kept)}" if kept else "")


def credentials_in(headers: Headers, target: bytes) -> list[bytes]:
    """The request's own, which a worker's refusal may quote."""
    parameters = (pair.partition(b"=")[::2] for pair in target.partition(b"?")[2].split(b"&"))
    values = [value for name, value in (*headers, *parameters) if _CREDENTIAL_NAME.search(name)]
    words = (value.rpartition(b" ")[2] for value in values)
    return [word for word in words if _CREDENTIAL.match(word)][:_MAX_CREDENTIALS]


def _places(word: bytes, window: bytes) -> Iterator[int]:
    at = -1
    while 0 <= (at := window.find(word, at + 1)) < _WINDOW_BYTES:
        yield at


def _spans(window: bytes, credentials: Sequence[bytes]) -> Iterator[tuple[int, int]]:
    for credential in credentials:
        yield from ((at, at + len(credential)) for at in _places(credential, window))
    lowered = window.lower()
    for ending in _KEY_ENDINGS:
        values = (_STRING_AFTER_KEY.match(window, at + len(ending)) for at in _places(ending, lowered))
        yield from (value.span(1) for value in values if value)


def with_stars(body: memoryview, credentials: Sequence[bytes]) -> Iterator[bytes | memoryview]:
    """The body in pieces, with a star for each byte of a credential, so that all offsets hold."""
    done = 0
    for at in range(0, len(body), _WINDOW_BYTES):
        window = bytes(body[at : at + _WINDOW_BYTES + _LONGEST_MATCH_BYTES])
        for start, end in sorted(_spans(window, credentials)):
            if at + end > done:
                yield body[done : at + start]
                yield b"*" * (at + end - max(at + start, done))
                done = at + end
        time.sleep(0)
    yield body[done:]
