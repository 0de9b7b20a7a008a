"""The forms in which a response is saved, and how to tell them by their start."""

import json
import re
from dataclasses import dataclass
from typing import Literal

import msgspec

from proxy.observe.decoding import (
    ANY_JSON,
    NULL,
    MalformedError,
    OversizedError,
    Shape,
    decode,
    decode_or_none,
    is_json,
    is_null,
)
from proxy.observe.dialects import clues_in

STATUS_LINE = re.compile(rb"HTTP/\d(?:\.\d)? +([1-9]\d\d)(?!\S)")
REQUEST_LINE = re.compile(rb"[A-Z]{3,10} +([!-~]++) +HTTP/\d")
SAVE_AGAIN = (
    "Save the response with "
    "`curl -isSN URL -H 'Content-Type: application/json' -d @request.json > response.txt 2>&1`."
)
QUOTED = "a stream printed as quoted strings"
LONE_CHUNK = f"it is one lone chunk of a stream, which says nothing about the rest. {SAVE_AGAIN}"

_JSON_START = re.compile(rb'\s*+(?:\{\s*+(?:["}]|\Z)|\[\s*+(?:[{\]]|\Z))')
_SSE_START = re.compile(rb"\s*+(?:data|event|id|retry|error)?:")
_DATA_LINE = re.compile(rb"(?:\A|[\r\n])data:")
_OTHER_START = re.compile(rb"\s*+(?:\{|[\w-]++:)")
_JSON_DATA_LINE = re.compile(rb"[\r\n]data: ?[{\[]")
_NO_EVENT_YET = re.compile(rb"(?:\s*+(?:event|id|retry|)(?::[^\r\n]*+))++\s*+(?:d|da|dat|data)?\Z")
_ERROR_FIELD = re.compile(rb"\s*+error: ?\{")

_ERROR_FIRST = re.compile(rb'\s*+\{\s*+"error"')

_SNIFFED_BYTES = 4096
_FOREIGN = [
    (rb"\x1f\x8b", "it is gzip data. Unpack it with gunzip, or save it with `curl --compressed`."),
    (
        rb"\xff\xfe|\xfe\xff",
        "it is UTF-16, as PowerShell's `>` writes. Convert it: `iconv -f UTF-16 -t UTF-8`.",
    ),
    (rb"(?s).*[\x00-\x08]", "it is binary, or text that is not UTF-8. Give the exchange as UTF-8 text."),
    (rb"\s*<[!?a-zA-Z]", f"it is HTML or XML, perhaps a proxy's error page without its head. {SAVE_AGAIN}"),
    (rb"\s*% Total", f"it holds curl's progress meter, and no response. {SAVE_AGAIN}"),
    (
        rb"\s*(?:\* |< HTTP/|Note: )",
        f"it looks like the log of `curl -v`, with no answer in it. {SAVE_AGAIN}",
    ),
]
_PRINTED = [
    (
        rb"(?:Chunk|Completion|Event|Message|Response|Stream|Choices?)\((?:\s*+\w++=)|<OpenAIObject "
        rb"|\b(?:choices=\[|choices: \[|object: '|type: '(?:message|content_block|response)|finish_reason=)"
        rb"|'(?:choices|object)': |'type': '(?:message|content_block|response)",
        "an SDK's printed objects",
    ),
    (rb"""b['"](?:data|event): |data: ?\{\\"|\}\\n\\n""", QUOTED),
]
_PRINTED_WITHIN_BYTES = 64 * 1024


class UnreadableError(Exception):
    """Its text says why the input cannot be judged, and what to do."""


@dataclass(frozen=True, slots=True)
class SavedResponse:
    """A response as a file gave it."""

    body: bytes
    status: int = 200
    event_stream: bool = False
    type_is_known: bool = True
    """Whether `event_stream` may be held against what the request asked for."""
    broken: bool = False
    compressed: bool = False
    decompressed: bool = False
    """The head names an encoding that the body no longer has."""
    has_head: bool = False
    paste_note: str | None = None
    """For a body that was rebuilt from pasted text: what could not be judged."""
    logged: tuple[str, str] | None = None
    """For a capture of an answer that was not whole: the outcome and reason in the log."""
    has_gaps: bool = False
    """The paste shows that lines were left out of it."""
    lacks_done: bool = False
    """An SDK gave these chunks, and it keeps `[DONE]` to itself."""


class _Choice(Shape):
    delta: msgspec.Raw = NULL
    message: msgspec.Raw = NULL
    finish_reason: msgspec.Raw = NULL


class _Answer(Shape):
    """The keys that tell a chunk from a whole answer."""

    choices: list[_Choice] | None = None
    usage: msgspec.Raw = NULL
    data: msgspec.Raw = NULL


_ANSWER = msgspec.json.Decoder(_Answer)


def is_sse(data: bytes) -> bool:
    if _SSE_START.match(data):
        return bool(_DATA_LINE.search(data) or _NO_EVENT_YET.match(data) or _ERROR_FIELD.match(data))
    return bool(_OTHER_START.match(data) and _JSON_DATA_LINE.search(data))


def starts_as_sse(data: bytes) -> bool:
    return bool(_SSE_START.match(data))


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


def json_kind(data: bytes) -> Literal["chunk", "answer", "error"] | None:
    """What this JSON is to one of the APIs, if anything."""
    clues, keys = clues_in(data), decode_or_none(_ANSWER, data)
    if not (clues and keys):
        return None
    # A log's own lines have `error` keys too, but neither first nor with an object.
    has_error = not is_null(clues.error) and (bytes(clues.error)[:1] == b"{" or _ERROR_FIRST.match(data))
    if has_error or "error" in (clues.object, clues.type):
        return "error"
    first = keys.choices[0] if keys.choices else _Choice()
    if clues.dialect == "completions":
        # Its chunks and its answers have one shape.
        return "chunk" if is_null(first.finish_reason) and is_null(keys.usage) else "answer"
    if clues.type == "message" or clues.object == "response" or not is_null(first.message):
        return "answer"
    if clues.object == "chat.completion" and is_null(first.delta):
        return "answer"
    if clues.dialect or clues.type == "ping" or keys.choices is not None:
        return "chunk"
    return "answer" if clues.object == "list" and not is_null(keys.data) else None


def json_fault(data: bytes) -> str | None:
    """Where the text stops being JSON, and why."""
    try:
        json.loads(data.decode().replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        return f"byte {error.start + 1} is not UTF-8"
    except json.JSONDecodeError as error:
        return f"line {error.lineno}, column {error.colno}: {error.msg.removesuffix(' at')}"
    except (RecursionError, ValueError):
        pass
    return None


def not_as_sent(form: str) -> str:
    return f"it holds {form}, not what the server sent. {SAVE_AGAIN}"


def why_printed(data: bytes) -> str | None:
    for pattern, form in _PRINTED:
        if re.search(pattern, data[:_PRINTED_WITHIN_BYTES]):
            return not_as_sent(form)
    return None


def why_foreign(data: bytes) -> str | None:
    """What is wrong with a file that is neither a request nor a response, if it is of a known kind."""
    return next((why for start, why in _FOREIGN if re.match(start, data[:_SNIFFED_BYTES])), None)
