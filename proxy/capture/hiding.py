"""Keeps credentials out of a capture's heads, of which only what is known to be harmless is kept."""

import re
from urllib.parse import parse_qsl, quote, urlencode

from proxy.relay.headers import Headers
from proxy.runtime.secret_names import is_secret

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
# Anything shorter, such as `EMPTY`, guards nothing, and would be found in ordinary text.
# Stars in place of a quote or a backslash could break the JSON around them.
_CREDENTIAL = re.compile(rb'[^"\\]{8,}+\Z')
_MAX_CREDENTIALS = 8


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
    values = [value for name, value in (*headers, *parameters) if is_secret(name.decode("latin-1"))]
    words = (value.rpartition(b" ")[2] for value in values)
    return [word for word in words if _CREDENTIAL.match(word)][:_MAX_CREDENTIALS]
