"""What tailrace changes in a head. All else keeps its order, case and repeats."""

import os
import re
from collections.abc import Iterable, Sequence

from proxy.plugin.protocol import HEADER

Headers = Sequence[tuple[bytes, bytes]]

# RFC 9110 section 7.6.1, and the two that speak to a proxy (section 11.7).
_HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"transfer-encoding",
        b"upgrade",
    }
)
_PLUGIN = HEADER.encode()
# tailrace answers Expect itself, an upload's trailers end with its chunks, and only we may ask the plugin.
_NOT_FOR_THE_WORKER = _HOP_BY_HOP | {b"expect", b"trailer", _PLUGIN.lower()}
# Naming these in Connection must not unframe a message.
_ALWAYS_KEPT = frozenset({b"content-length", b"host"})
DEFAULT_HOST = b"Host", b"localhost"
"""HTTP/1.1 needs one, and neither HTTP/1.0 nor gRPC does."""
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


def request_id_from(offered: str | None) -> str:
    return offered if offered and _REQUEST_ID.fullmatch(offered) else os.urandom(16).hex()


def value_of(headers: Headers, wanted: bytes) -> bytes | None:
    """The values of a header, given in lower case, joined as RFC 9110 section 5.3 allows."""
    found = [value for name, value in headers if name.lower() == wanted]
    return b", ".join(found) if found else None


def without(headers: Headers, *unwanted: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in unwanted]


def tokens(value: bytes | None) -> set[bytes]:
    return {token.strip() for token in value.lower().split(b",")} if value else set()


def is_event_stream(headers: Headers) -> bool:
    content_type = value_of(headers, b"content-type") or b""
    return content_type.partition(b";")[0].strip().lower() == b"text/event-stream"


def is_compressed(headers: Headers) -> bool:
    return bool(tokens(value_of(headers, b"content-encoding")) - {b"identity", b""})


def _rewrite(
    headers: Headers, dropped: frozenset[bytes], ours: dict[bytes, tuple[bytes, bytes]]
) -> list[tuple[bytes, bytes]]:
    """Drops hop-by-hop headers. Each of `ours`, keyed in lower case, replaces its namesakes or goes last."""
    kept, replaced, named = [], [], None
    for header in headers:
        name = header[0].lower()
        if name in ours:
            kept.append((header[0], ours.pop(name)[1]))
            replaced.append(name)
        elif name not in dropped:
            if name not in replaced:
                kept.append(header)
        elif name == b"connection" and header[1].lower() not in (b"close", b"keep-alive"):
            named = tokens(value_of(headers, b"connection"))
    if named:
        kept = list(without(kept, *named.difference(_ALWAYS_KEPT, replaced)))
    kept += ours.values()
    return kept


def serialize(first_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])


def head_for_worker(
    method: str,
    target: bytes,
    headers: Headers,
    request_id: str,
    body_bytes: int | None,
    *,
    websocket: bool,
    for_plugin: bytes | None = None,
) -> bytes:
    ours = {b"x-request-id": (b"X-Request-Id", request_id.encode())}
    if body_bytes is not None:
        ours[b"content-length"] = b"Content-Length", b"%d" % body_bytes
    rewritten = _rewrite(headers, _NOT_FOR_THE_WORKER, ours)
    if for_plugin:
        rewritten.append((_PLUGIN, for_plugin))
    if websocket:
        rewritten += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return serialize(b"%b %b HTTP/1.1" % (method.encode(), target), rewritten)


def headers_for_client(headers: Headers, request_id: bytes) -> list[tuple[bytes, bytes]]:
    """The worker's headers, less its framing if that is chunked. The caller adds this hop's."""
    ours = {b"x-request-id": (b"X-Request-Id", request_id)}
    if is_event_stream(headers):
        ours[b"x-accel-buffering"] = b"X-Accel-Buffering", b"no"
    dropped = _HOP_BY_HOP
    if value_of(headers, b"transfer-encoding"):
        dropped |= {b"content-length"}  # RFC 9112 section 6.3
    return _rewrite(headers, dropped, ours)
