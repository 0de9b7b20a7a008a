"""Tells what a file holds by how it starts."""

import re

from proxy.observe.decoding import ANY_JSON, MalformedError, OversizedError, decode, is_json

STATUS_LINE = re.compile(rb"HTTP/\d(?:\.\d)? +([1-9]\d\d)(?!\S)")
REQUEST_LINE = re.compile(rb"[A-Z]{3,10} +([!-~]++) +HTTP/\d")
SAVE_AGAIN = "Save the response with `curl -isSN URL ... > FILE`."

_JSON_START = re.compile(rb'\s*+(?:\{\s*+(?:["}]|\Z)|\[\s*+(?:[{\]]|\Z))')
_SSE_START = re.compile(rb"\s*+(?:data|event|id|retry|error)?:")
_DATA_LINE = re.compile(rb"(?:\A|[\r\n])data:")
_OTHER_START = re.compile(rb"\s*+(?:\{|[\w-]++:)")
_JSON_DATA_LINE = re.compile(rb"[\r\n]data: ?[{\[]")
_NO_EVENT_YET = re.compile(rb"(?:\s*+(?:event|id|retry|)(?::[^\r\n]*+))++\s*+(?:d|da|dat|data)?\Z")
_ERROR_FIELD = re.compile(rb"\s*+error: ?\{")

_SNIFFED_BYTES = 4096
_FOREIGN = [
    (rb"\x1f\x8b", "it is gzip data. Unpack it with gunzip, or save it with `curl --compressed`."),
    (
        rb"\xff\xfe|\xfe\xff",
        "it is UTF-16, as PowerShell's `>` writes. Convert it: `iconv -f UTF-16 -t UTF-8`.",
    ),
    (rb"(?s).*[\x00-\x08]", "it is binary, or text that is not UTF-8. Give the exchange as UTF-8 text."),
    (rb"\s*<[!?a-zA-Z]", f"it is HTML or XML, perhaps a proxy's error page without its head. {SAVE_AGAIN}"),
    (rb"\s*% Total", "it holds curl's progress meter. Save it again with `curl -isSN`."),
    (rb"\s*(?:\* |< HTTP/|Note: )", "it looks like the log of `curl -v`. Save it again with `curl -isSN`."),
]


def is_sse(data: bytes) -> bool:
    if _SSE_START.match(data):
        return bool(_DATA_LINE.search(data) or _NO_EVENT_YET.match(data) or _ERROR_FIELD.match(data))
    return bool(_OTHER_START.match(data) and _JSON_DATA_LINE.search(data))


def starts_as_json(data: bytes) -> bool:
    return bool(_JSON_START.match(data))


def is_cut_json(data: bytes) -> bool:
    try:
        decode(ANY_JSON, data.rstrip())
    except MalformedError as malformed:
        return malformed.cut_short and starts_as_json(data)
    except OversizedError:
        return not data.rstrip().endswith(b"}")
    return False


def is_json_lines(data: bytes) -> bool:
    lines = data.strip().replace(b"\r", b"\n").split(b"\n", 1)
    return len(lines) == 2 and is_json(lines[0]) and starts_as_json(lines[1])


def why_foreign(data: bytes) -> str | None:
    """What is wrong with a file that is neither a request nor a response, if it is of a known kind."""
    return next((why for start, why in _FOREIGN if re.match(start, data[:_SNIFFED_BYTES])), None)
