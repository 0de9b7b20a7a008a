"""Rebuilds a response from the values that `scan` finds in pasted text."""

import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise

from proxy.diagnose import forms
from proxy.diagnose.forms import SAVE_AGAIN, SavedResponse, UnreadableError
from proxy.diagnose.scan import BORDER, Section, Value, scan
from proxy.observe.plain import PAGE_TAG
from proxy.observe.sse import DONE
from proxy.relay.headers import is_compressed, is_event_stream, value_of

_NOTE = "This was read as a paste, so its framing could not be judged."
_NO_BLANK_LINES = (
    " Its events have no blank lines between them, and were read as if they had. "
    "If the server sends them that way, clients cannot read them."
)
_SEVERAL_STREAMS = "it holds more than one stream. Put each in a file of its own."
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
# Colours, and line ends as a pager or `cat -A` shows them.
_TERMINAL_MARKS = re.compile(rb"\x1b\[[\d;]{0,20}+[mK]|\^M\$?$|\$(?<![^\n}\]]\$)$", re.MULTILINE)
# As with curl's error line, these can land inside an event, and generated text never matches.
_CURL_REMARK = re.compile(rb'[{}] \[\d++ bytes data\]\r?\n|\* [A-Za-z][^"\r\n]{0,300}+(?:\r?\n|\Z)')
_CURL_METER = re.compile(rb"\r?[ \d][ \d.kMG]{44}(?: [ \d-]{2}:[\d-]{2}:[\d-]{2}){3} [ \d.kMG]{5}\n?")
_CURL_BREAK = re.compile(rb"\* (?:transfer closed with|Recv failure|HTTP/2 stream \d+ was not closed)")
_STATUS = re.compile(
    rb"(?:\A[\s>]*+|< |[|:\]\dZ] ++)HTTP/\d(?:\.\d)? ([2-5]\d\d)(?: [A-Z][A-Za-z -]{0,40}+)? *+\Z"
)
_HEADER = re.compile(rb"(?i)(?<![\w-])(content-type|content-encoding): *+(\S.*)")

_STATUS_IN_TITLE = re.compile(rb"(?i)<(?:title|h1)>[^<]{0,200}?(?<![\w.-])(50[234])(?![\w.])")
_NO_HEAD = "The page was saved without its head, so the status is the one in its title."

_STARTS_BY_MARGIN = re.compile(rb'[\r\n](?!data:|:)[^\r\n{"]{1,400}?data: ?\{"')
_REINDENTED = re.compile(rb'data: ?\{[ \t]*+[\r\n]++[ \t]*+"')
_PADDED = re.compile(rb"\n(?:(?:[ \t]|\xc2\xa0|\^M|\$)++\r?\n(?:data|event):|data:\xc2\xa0)")
_ELLIPSIS = rb"(?:\.{3,6}+|\xe2\x80\xa6)"
_GAP = rb"(?:data: ?)?(?:[\[(<]? ?%b(?:[\w ]{1,60}+%b?)? ?[\])>]?|[\[(<]snip[\])>]),?" % (
    _ELLIPSIS,
    _ELLIPSIS,
)
_GAP_AFTER_MARGIN = re.compile(rb"(?<!\S)%b\s*+\Z" % _GAP)
_GAP_LINE = re.compile(rb"\n(?!data:)%b *+\r?$" % _GAP, re.MULTILINE)
# Curled quotes, HTML's escapes and Markdown's, each where generated text cannot stand.
_RETYPED = re.compile(
    rb'^[^"\r\n]{0,400}?data: ?\{(?:\xe2\x80\x9c|&quot;)|"(?:finish|message|content|sequence)\\_[a-z]++"',
    re.MULTILINE,
)
_SAMPLE_BYTES = 64 * 1024
_TERMINAL_TYPE = re.compile(rb'"type": *+"(?:message_stop|response\.(?:completed|incomplete|failed))"')
_STREAM_LINE = re.compile(rb'\s*+(?:(?:data|event|id|retry|error)?:|[{}\[\]"]|(?:d|da|dat|data)?\Z)')
_FIELD_OR_NOTHING = re.compile(r"(?:data|event):|\Z")
_ANSWER_KEY = re.compile(rb'"(?:choices|object)"\s*:|"type"\s*:\s*"(?:message|content_block|response\.)')


def ends_as_paste(data: bytes) -> bool:
    """Whether a prompt, a fence or a remark of curl's follows the last value, or prose the stream's end."""
    after_value = data[max(data.rfind(b"}") + 1, data.rfind(DONE) + len(DONE)) :].splitlines()
    if any(BORDER.match(line) or line.startswith(b"* Con") for line in after_value):
        return True
    # Left as it is, a last line with no line end would pass for a cut event.
    has_prose = len(after_value) > 1 and not (
        data.endswith((b"\n", b"\r")) or _STREAM_LINE.match(after_value[-1])
    )
    return has_prose and (DONE in data or bool(_TERMINAL_TYPE.search(data)))


def is_pasted_stream(data: bytes) -> bool:
    """For what starts as a bare stream. It is taken for the server's own bytes unless it shows otherwise."""
    signs = (_REINDENTED, _STARTS_BY_MARGIN, _PADDED, _GAP_LINE)
    return ends_as_paste(data) or any(sign.search(data) for sign in signs) or bool(_why_reworked(data))


def _why_reworked(data: bytes) -> str | None:
    """What an editor or a terminal did to every event, if it cannot be undone."""
    sample = data[:_SAMPLE_BYTES]
    if _RETYPED.search(sample):
        return forms.not_as_sent("events with curled quotes or a web page's escapes")
    lines = sample.decode(errors="replace").splitlines()
    width = max(map(len, lines), default=0)
    # A server's stray line end falls anywhere, and a terminal's at the greatest width.
    folds = sum(
        len(line) == width
        and line.startswith('data: {"')
        and line.count("{") > line.count("}")
        and not _FIELD_OR_NOTHING.match(after)
        for line, after in pairwise(lines)
    )
    return forms.not_as_sent(f"events wrapped at {width} columns") if folds > 1 else None


def read_paste(data: bytes) -> SavedResponse | None:
    """None if the text holds no response."""
    if why := _why_reworked(data):
        raise UnreadableError(why)
    data, broken = _TERMINAL_MARKS.sub(b"", data).replace(_NO_BREAK_SPACE, b" "), False
    if b"% Total" in data:
        data = _CURL_METER.sub(b"", data)
    if b"< HTTP/" in data:
        broken = any(_CURL_BREAK.match(remark[0]) for remark in _CURL_REMARK.finditer(data))
        data = _CURL_REMARK.sub(_line_end_after_margin, data)
    sections = scan(data)
    found = [(_of_the_response(section.values), section) for section in sections]
    if sum(len(values) > 1 for values, _ in found) > 1:
        raise UnreadableError(_SEVERAL_STREAMS)
    # Text around a paste may quote an event or an error, so the longest run is the response.
    values, section = max(reversed(found), key=lambda pair: len(pair[0]))
    saved: SavedResponse | None
    if values:
        has_gaps = any(_GAP_AFTER_MARGIN.search(line) for line in _lines_without_json(section))
        saved = replace(_rebuild(values, _head_in(section)), has_gaps=has_gaps)
    else:
        saved = next((head for head in map(_head_in, sections) if head and _says_enough(head, data)), None)
        saved = saved or _page_without_head(data)
    if saved is None:
        return None
    return replace(saved, broken=saved.broken or broken, paste_note=saved.paste_note or _NOTE)


def _lines_without_json(section: Section) -> list[bytes]:
    return section.other_lines + [value.text for value in section.values if b"{" not in value.text]


def _line_end_after_margin(remark: re.Match[bytes]) -> bytes:
    """A remark on a line of its own leaves that line's margin behind, which must not join the next."""
    before = remark.string[max(0, remark.start() - 400) : remark.start()].rpartition(b"\n")[2]
    return b"\n" if before.endswith(b" ") and b'"' not in before and b"data:" not in before else b""


def _head_in(section: Section) -> SavedResponse | None:
    status, page = None, b""
    headers: list[tuple[bytes, bytes]] = []
    for line in section.other_lines:
        if b"HTTP/" in line and (status_line := _STATUS.search(line)):
            status, headers, page = int(status_line[1]), [], b""
        elif start := PAGE_TAG.search(line):
            page = page or line[start.start() :]
        elif header := _HEADER.search(line):
            headers.append((header[1], header[2].strip()))
    if status is None:
        return None
    event_stream = is_event_stream(headers)
    return SavedResponse(
        page if status >= 400 else b"",
        status,
        event_stream,
        type_is_known=value_of(headers, b"content-type") is not None,
        broken=status == 200,
        decompressed=is_compressed(headers),
        has_head=True,
    )


def _page_without_head(data: bytes) -> SavedResponse | None:
    """curl without `-i`, and an SDK's exception, show a proxy's page alone."""
    title = None if forms.why_printed(data) else _STATUS_IN_TITLE.search(data, 0, _SAMPLE_BYTES)
    return SavedResponse(data[title.start() :], int(title[1]), paste_note=_NO_HEAD) if title else None


def _says_enough(head: SavedResponse, data: bytes) -> bool:
    """With no value after it, only a refusal, or a stream that never began, can be judged."""
    return head.status >= 400 or (head.event_stream and not head.decompressed and not forms.why_printed(data))


def _of_the_response(values: list[Value]) -> list[Value]:
    """Leaves out a request, other lines of a log, and what prose quotes."""
    events = [value for value in values if value.kind == b"data" and _starts_well(value)]
    objects = [value for value in values if not value.kind and _is_of_an_api(value)]
    is_stream = sum(value.text != DONE for value in events) >= min(2, len(objects))
    sure = events if is_stream else objects
    if not sure:
        return []
    margins = Counter(value.margin for value in sure if value.text != DONE)
    margin = margins.most_common(1)[0][0] if margins else sure[0].margin
    known = {id(value) for value in (events + objects if is_stream else objects)}
    places = [at for at, value in enumerate(values) if id(value) in known and value.margin == margin]
    kept = []
    for at, value in enumerate(values):
        if value.margin == margin:
            is_cut = value.depth > 0 and at == places[-1] + 1
            is_damaged = not value.is_whole and (is_cut or bool(_ANSWER_KEY.search(value.text)))
            belongs = id(value) in known or bool(value.kind) or (is_damaged and not is_stream)
        else:
            # A logger marks only the first line of a message, and a selection can start after the margin.
            is_near = at < places[-1] and (at > places[0] or (at == places[0] - 1 and _opens(value)))
            belongs = is_near and id(value) in known and value.kind == sure[0].kind
        if belongs:
            kept.append(value)
    return kept if margins or len(kept) > 1 else []


def _starts_well(value: Value) -> bool:
    return value.reindented or value.text == DONE or value.text.startswith((b'{"', b'{ "'))


def _opens(value: Value) -> bool:
    return value.text != DONE and not re.search(rb'"finish_reason": ?"|"error"', value.text)


def _is_terminal(value: Value) -> bool:
    return value.text == DONE or bool(_TERMINAL_TYPE.search(value.text))


def _is_of_an_api(value: Value) -> bool:
    if value.is_whole:
        return forms.json_kind(value.text) is not None
    return value.depth > 0 and bool(_ANSWER_KEY.search(value.text))


def _is_only_an_answer(value: Value) -> bool:
    """The chunks of completions can look like whole answers, and so can those of some providers."""
    return forms.json_kind(value.text) == "answer" and not re.search(
        rb'"delta"|"text_completion"', value.text
    )


def _rebuild(values: list[Value], head: SavedResponse | None) -> SavedResponse:
    last = values[-1]
    is_cut = not last.is_whole and (last.depth > 0 or not last.text.startswith(b"{"))
    _refuse_altered(values[:-1] if is_cut and not last.reindented else values)
    saved = replace(head or SavedResponse(b"", type_is_known=False), broken=is_cut)
    has_events = any(value.kind for value in values)
    if has_events and len(values) == 1 and not head and forms.json_kind(last.text) == "chunk":
        raise UnreadableError(forms.LONE_CHUNK)
    # One event between two ends is a server's fault. More are the next answer in the same log.
    ends = [at for at, value in enumerate(values) if _is_terminal(value)]
    if any(later - earlier > 2 for earlier, later in pairwise(ends)):
        raise UnreadableError(_SEVERAL_STREAMS)
    if not has_events and len(values) == 1:
        kind = forms.json_kind(last.text)
        if kind == "chunk" and not saved.event_stream:
            raise UnreadableError(forms.LONE_CHUNK)
        return replace(
            saved, body=last.text, type_is_known=saved.type_is_known or (not head and kind == "answer")
        )
    if not has_events and all(map(_is_only_an_answer, values)):
        raise UnreadableError("it holds more than one response. Put each in a file of its own.")
    # Under a head, lines of bare JSON are what the server sent, unless a tool has indented them.
    as_sent = has_events or (saved.type_is_known and all(len(value.lines) == 1 for value in values))
    body = b"".join(_event(value, as_sent=as_sent) for value in (values[:-1] if is_cut else values))
    is_joined = has_events and len(values) > 1 and not any(value.after_blank for value in values[1:])
    return replace(
        saved,
        body=body,
        event_stream=saved.event_stream or not saved.type_is_known,
        lacks_done=not as_sent,
        paste_note=_NOTE + _NO_BLANK_LINES * is_joined,
    )


def _refuse_altered(values: list[Value]) -> None:
    if values and values[0].margin.endswith((b"'", b"\\w:")):
        raise UnreadableError(forms.not_as_sent(forms.QUOTED))
    if any(value.reindented for value in values):
        raise UnreadableError(
            f"it is re-indented data: an event's JSON runs over lines that have no `data:`. {SAVE_AGAIN}"
        )
    for number, value in enumerate(values, 1):
        # An SDK had parsed this chunk, so the fault is the paste's and not the server's.
        if not (value.kind or value.is_whole):
            fault = forms.json_fault(b"\n".join(value.lines))
            raise UnreadableError(
                f"its chunk {number} is not valid JSON, at the chunk's {fault}. {SAVE_AGAIN}"
            )
    damaged = sum(not value.is_whole for value in values)
    if damaged > 1 and damaged * 2 >= len(values):
        raise UnreadableError(f"its events are wrapped, shortened or escaped, and are not JSON. {SAVE_AGAIN}")


def _event(value: Value, *, as_sent: bool) -> bytes:
    if not as_sent:
        return b"data: %b\n\n" % value.text
    if not value.kind:
        return value.text + b"\n"
    name = b"event: %b\n" % value.name if value.name else b""
    return b"%b%b: %b\n\n" % (name, value.kind, value.text)
