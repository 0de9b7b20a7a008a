"""Recovers a response, or what a request asked for, from the way it was saved.

h11 cannot read these heads and chunks: it refuses the line ends and sizes that editors and terminals leave.
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from proxy.diagnose import forms, pasted
from proxy.diagnose.forms import REQUEST_LINE, SAVE_AGAIN, STATUS_LINE, SavedResponse, UnreadableError
from proxy.gate.routes import KNOWN_ROUTES, route_of
from proxy.observe.asked import Asked, read_request
from proxy.observe.decoding import NULL, Shape, decode_or_none, is_json, is_null
from proxy.observe.dialects import clues_in
from proxy.relay.headers import Headers, is_compressed, is_event_stream, tokens, value_of

_MAX_HEAD_BYTES = 1024 * 1024
_EOL = rb"(?>\r\n|\n|\r)"
_BLANK_LINE = re.compile(_EOL + rb"[ \t]*" + _EOL)
_LINE_END = re.compile(_EOL)
_DOUBLED_CR = re.compile(rb"[^\r\n]*+\r\r\n")
_SIZE_LINE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;[^\r\n]*+)?(?:" + _EOL + rb"|\Z)")
_NOTHING_MORE = re.compile(rb"\s*+\Z")
_MAX_HEADS = 64
_BODILESS = (204, 205, 304)
# curl's stderr overtakes its buffered stdout, so the line can stand anywhere. Generated text never
# matches, since a quote closes its JSON string before the line ends.
_CURL_ERROR = re.compile(rb'curl: \(\d{1,3}\) [^"\r\n]{0,300}+(?:\r*+\n|\r|\Z)')
_CUT_STATUS_LINE = re.compile(rb"H|HT|HTT|HTTP|HTTP/[\d. ]{0,6}")
_INDENTED_HEAD = re.compile(rb"[^\r\n]*+[\r\n]{1,2}+[ \t]++[\w-]++:")
_ENDLESS_HEAD = re.compile(rb'(?:[^\r\n]++\r?\n){1,100}?data: ?\{"')
_REQUEST_KEY = re.compile(rb'"(?:messages|prompt|input)"')
_CAPTURE = re.compile(
    rb"HTTP/1\.1 (?:[^\r\n]++\r\n){1,32}?X-Tailrace-Capture: \d++\r\n"
    rb"X-Tailrace-Outcome: ([a-z_]{1,32}+)(?:/(\w{1,32}+))?\r\n"
)
_A_REQUEST = "it is a request. Give the response as FILE, and this file after --request."
_WHAT_A_REQUEST_IS = "--request takes a raw HTTP request, or the JSON object that was its body."


@dataclass(frozen=True, slots=True)
class _HttpMessage:
    """A saved HTTP request or response, split at the end of its head."""

    headers: Headers
    head_is_whole: bool
    rest: bytes
    """All that follows the head."""

    @property
    def says_chunked(self) -> bool:
        return b"chunked" in tokens(value_of(self.headers, b"transfer-encoding"))

    @property
    def has_chunks(self) -> bool:
        """curl takes the chunk sizes out and leaves the header in."""
        return self.says_chunked and bool(_SIZE_LINE.match(self.rest))

    @property
    def length(self) -> int | None:
        value = (value_of(self.headers, b"content-length") or b"").partition(b",")[0]
        return int(value) if value.isdigit() and len(value) < 20 and not self.says_chunked else None


class _Chunks(NamedTuple):
    """A saved chunked body, taken apart."""

    payloads: list[bytes]
    """Of the chunks whose size was right."""
    partial: bytes = b""
    """Of the chunk in which the file ends."""
    after_end: bytes | None = None
    """What follows the final chunk, if there is one."""
    misframed: bool = False

    @property
    def body(self) -> bytes:
        return b"".join([*self.payloads, self.partial])


def _split_message(data: bytes) -> _HttpMessage:
    if _DOUBLED_CR.match(data):
        # A converter put a CR before every LF, also where there was one.
        data = data.replace(b"\r\n", b"\n")
    blank = _BLANK_LINE.search(data, 0, _MAX_HEAD_BYTES)
    if not blank and len(data) > _MAX_HEAD_BYTES:
        raise UnreadableError("its HTTP head does not end within 1 MiB. A blank line must follow the head.")
    head, rest = (data[: blank.start()], data[blank.end() :]) if blank else (data, b"")
    fields = (line.partition(b":") for line in head.splitlines()[1:])
    return _HttpMessage([(name, value.strip()) for name, _, value in fields], bool(blank), rest)


def _dechunk(data: bytes) -> _Chunks:
    """Converted line ends falsify the sizes, so they are put back to whichever kind makes the sizes fit."""
    readings = []
    for line_end in (None, b"\n", b"\r\n"):
        chunks = _walk(_LINE_END.sub(line_end, data) if line_end else data)
        if chunks.after_end is not None:
            return chunks
        readings.append(chunks)
    best = max(readings, key=lambda chunks: (len(chunks.payloads), not chunks.misframed))
    if best.misframed:
        raise UnreadableError(
            f"chunk {len(best.payloads) + 1} does not have the size that its size line gives, so the file "
            "was edited or the server's framing is wrong. Save the response again with `curl -isSN`."
        )
    return best


def _walk(data: bytes) -> _Chunks:
    payloads: list[bytes] = []
    position = 0
    while size_line := _SIZE_LINE.match(data, position):
        start, size = size_line.end(), int(size_line[1], 16)
        if not size:
            return _Chunks(payloads, after_end=data[start:])
        end = min(start + size, len(data))
        line_end = _LINE_END.match(data, end)
        if _NOTHING_MORE.match(data, end) and not line_end:
            # An editor's final newline must not pass for the end of a cut event.
            return _Chunks(payloads, partial=data[start:end].rstrip())
        if not line_end:
            return _Chunks(payloads, misframed=True)
        position = line_end.end()
        if not (_SIZE_LINE.match(data, position) or _NOTHING_MORE.match(data, position)):
            return _Chunks(payloads, misframed=True)
        payloads.append(data[start:end])
    return _Chunks(payloads)


class _TopKeys(Shape):
    """The top-level keys that tell a JSON response from a request."""

    object: msgspec.Raw = NULL
    choices: msgspec.Raw = NULL
    error: msgspec.Raw = NULL
    messages: msgspec.Raw = NULL
    prompt: msgspec.Raw = NULL
    input: msgspec.Raw = NULL


_TOP_KEYS = msgspec.json.Decoder(_TopKeys)


def parse_response(data: bytes) -> SavedResponse:
    if capture := _CAPTURE.match(data):
        # No tool has touched it, so whatever looks like a paste or like curl's words is the answer's.
        logged = (capture[1].decode(), capture[2].decode()) if capture[2] else None
        return replace(_with_head(data), logged=logged)
    curl_error = _CURL_ERROR.search(data)
    if curl_error:
        data = _CURL_ERROR.sub(b"", data)
    start = data.lstrip()
    if not start and curl_error:
        said = curl_error[0].strip().decode(errors="replace")
        raise UnreadableError(f"it holds no response, only `{said}`. Check the URL and the server.")
    if not start:
        raise UnreadableError(f"it is empty. {SAVE_AGAIN}")
    saved = None if _is_as_sent(data) else pasted.read_paste(data)
    saved = saved or (_with_head(start) if STATUS_LINE.match(start) else _bare(data))
    return replace(saved, broken=True) if curl_error else saved


def _is_as_sent(data: bytes) -> bool:
    """Whether these can be the server's own bytes, in which a fault of framing must stay one."""
    start = data.lstrip()
    if STATUS_LINE.match(start):
        is_marked = _INDENTED_HEAD.match(start) or _ENDLESS_HEAD.match(start) or pasted.ends_as_paste(data)
        return not is_marked or _last_head(start)[1].has_chunks
    if forms.is_sse(data):
        # A stream may open with a line of bare JSON, but not with its own request.
        is_bare_line = forms.starts_as_json(start) and not _REQUEST_KEY.search(start, 0, start.find(b"data:"))
        return (forms.starts_as_sse(data) or is_bare_line) and not pasted.is_pasted_stream(data)
    return start.startswith(b"{") and (is_json(data) or forms.is_cut_json(data))


def _bare(data: bytes) -> SavedResponse:
    if REQUEST_LINE.match(data.lstrip()):
        raise UnreadableError(_A_REQUEST)
    if forms.is_sse(data):
        return SavedResponse(data, event_stream=True)
    if forms.starts_as_json(data) and (
        is_json(data) or not forms.why_printed(data) or forms.is_cut_json(data)
    ):
        return _bare_json(data)
    raise UnreadableError(
        forms.why_printed(data)
        or forms.why_foreign(data)
        or f"it is not an HTTP response, an event stream or JSON. {SAVE_AGAIN}"
    )


def _bare_json(data: bytes) -> SavedResponse:
    if forms.is_cut_json(data):
        return SavedResponse(data, broken=True, type_is_known=False)
    if forms.is_json_lines(data):
        raise UnreadableError(f"it is JSON lines (NDJSON), and not the chunks of a /v1/ route. {SAVE_AGAIN}")
    if not is_json(data):
        raise UnreadableError(
            f"it is not valid JSON: {forms.json_fault(data) or 'it is too deep'}. {SAVE_AGAIN}"
        )
    if forms.json_kind(data) == "chunk":
        raise UnreadableError(forms.LONE_CHUNK)
    keys, clues = decode_or_none(_TOP_KEYS, data) or _TopKeys(), clues_in(data)
    if not is_null(keys.error) or (clues and "error" in (clues.object, clues.type)):
        # Its status is lost, and a refusal is rightly JSON even when a stream was asked for.
        return SavedResponse(data, type_is_known=False)
    if (clues and clues.dialect) or not (is_null(keys.object) and is_null(keys.choices)):
        return SavedResponse(data)
    if not all(map(is_null, (keys.messages, keys.prompt, keys.input))):
        raise UnreadableError(_A_REQUEST)
    raise UnreadableError(f"it is JSON, but not an answer of an API that tailrace knows. {SAVE_AGAIN}")


def _with_head(data: bytes) -> SavedResponse:
    status, message = _last_head(data)
    body, framed_whole = _unframe(message)
    encoded = is_compressed(message.headers)
    decompressed = encoded and (forms.is_sse(body) or forms.starts_as_json(body))
    if decompressed and message.length is not None:
        # The length is that of the compressed bytes.
        body, framed_whole = message.rest, None
    event_stream = is_event_stream(message.headers)
    if status in _BODILESS:
        broken = False
    elif framed_whole is not None:
        broken = not framed_whole
    elif body.strip():
        broken = not event_stream and forms.is_cut_json(body)
    else:
        broken = message.says_chunked or not (event_stream and message.head_is_whole)
    return SavedResponse(
        body,
        status,
        event_stream,
        type_is_known=message.head_is_whole or event_stream,
        broken=broken,
        compressed=encoded and not decompressed,
        decompressed=decompressed,
        has_head=True,
    )


def _last_head(data: bytes) -> tuple[int, _HttpMessage]:
    """curl prints the heads of 100 Continue, a proxy's CONNECT and redirects, each without a body."""
    for _ in range(_MAX_HEADS):
        status_line = STATUS_LINE.match(data)
        assert status_line
        status, message = int(status_line[1]), _split_message(data)
        data = message.rest.lstrip()
        if STATUS_LINE.match(data):
            continue
        if status < 200 or _CUT_STATUS_LINE.fullmatch(data):
            raise UnreadableError(f"it ends before the final response's status line. {SAVE_AGAIN}")
        return status, message
    raise UnreadableError(f"it has over {_MAX_HEADS} heads. Save one response alone.")


def _unframe(message: _HttpMessage) -> tuple[bytes, bool | None]:
    """The body, and whether its framing says that it is whole: None when the file has no framing."""
    if message.has_chunks:
        chunks = _dechunk(message.rest)
        _refuse_another_response(chunks.after_end or b"")
        return chunks.body, chunks.after_end is not None
    body, length = message.rest, message.length
    if length is None:
        return body, None
    if len(body) >= length:
        _refuse_another_response(body[length:])
        if length == 0 or is_json(body[:length]):
            return body[:length], True
        # Line ends that grew to CRLF, or a newline at the end, can make up for missing bytes.
        may_have_grown = body.endswith(b"\n") or b"\r" in body
        return body, not (may_have_grown and forms.is_cut_json(body))
    # An editor can have taken a last line end, and a CR from each of the others.
    if length - len(body) <= 2 + body.count(b"\n") and forms.starts_as_json(body) and is_json(body):
        return body, True
    return body.rstrip(), False


def _refuse_another_response(rest: bytes) -> None:
    if STATUS_LINE.match(rest.lstrip()):
        raise UnreadableError("it holds more than one response. Save each in a file of its own.")


class SavedRequest(NamedTuple):
    asked: Asked
    fault: str | None = None
    """Where a raw request's body stops being JSON. It was sent that way, so the answer is still judged."""


def parse_request(whole: bytes) -> SavedRequest:
    data = whole.lstrip()
    if request_line := forms.REQUEST_LINE.match(data):
        return _raw_request(request_line[1].decode(), data)
    if not data:
        raise UnreadableError(f"it is empty. {_WHAT_A_REQUEST_IS}")
    if forms.STATUS_LINE.match(data) or forms.is_sse(data) or ((clues := clues_in(data)) and clues.dialect):
        raise UnreadableError(f"it is a response. {_WHAT_A_REQUEST_IS}")
    asked = read_request(None, "", data)
    if not asked.readable:
        fault = forms.json_fault(whole)
        why = f"it is not valid JSON: {fault}." if fault else "it is not a JSON object."
        raise UnreadableError(forms.why_foreign(data) or f"{why} {_WHAT_A_REQUEST_IS}")
    return SavedRequest(asked)


def _raw_request(target: str, data: bytes) -> SavedRequest:
    message = _split_message(data)
    path, _, query = target.partition("?")
    route = route_of(path)
    body = _dechunk(message.rest).body if message.has_chunks else message.rest
    # Gateways serve the same APIs under other paths, so there the answer's first event decides.
    asked = read_request(route if route in KNOWN_ROUTES else None, query, body)
    return SavedRequest(asked, None if asked.readable or not body.strip() else forms.json_fault(body))
