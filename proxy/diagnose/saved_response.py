"""Recovers a response's head, body and ending from the way it was saved."""

import re
from dataclasses import replace

import msgspec

from proxy.diagnose import forms, pasted
from proxy.diagnose.files import UnreadableError
from proxy.diagnose.forms import REQUEST_LINE, SAVE_AGAIN, STATUS_LINE
from proxy.diagnose.framing import Message, dechunk, split_message
from proxy.diagnose.saved import SavedResponse
from proxy.observe.decoding import NULL, Shape, decode_or_none, is_json, is_null
from proxy.observe.dialects import clues_in
from proxy.relay.headers import is_compressed, is_event_stream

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


def _last_head(data: bytes) -> tuple[int, Message]:
    """curl prints the heads of 100 Continue, a proxy's CONNECT and redirects, each without a body."""
    for _ in range(_MAX_HEADS):
        status_line = STATUS_LINE.match(data)
        assert status_line
        status, message = int(status_line[1]), split_message(data)
        data = message.rest.lstrip()
        if STATUS_LINE.match(data):
            continue
        if status < 200 or _CUT_STATUS_LINE.fullmatch(data):
            raise UnreadableError(f"it ends before the final response's status line. {SAVE_AGAIN}")
        return status, message
    raise UnreadableError(f"it has over {_MAX_HEADS} heads. Save one response alone.")


def _unframe(message: Message) -> tuple[bytes, bool | None]:
    """The body, and whether its framing says that it is whole: None when the file has no framing."""
    if message.has_chunks:
        chunks = dechunk(message.rest)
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
