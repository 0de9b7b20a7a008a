"""OpenAI's Responses dialect: items that are opened, added to and closed."""

import zlib

import msgspec

from proxy.observe.asked import Asked
from proxy.observe.budget import MAX_ENTRIES, Allowance, Work
from proxy.observe.decoding import (
    HALF_A_CHARACTER,
    NULL,
    Anything,
    JsonBytes,
    Loose,
    Shape,
    decode,
    decode_or_none,
)
from proxy.observe.findings import Findings
from proxy.observe.output import OneOutputReader
from proxy.observe.reader import (
    MAX_REASON_CHARACTERS,
    OTHER_OUTPUT,
    Envelope,
    Follower,
    Pieces,
    Usage,
    tokens_in,
)
from proxy.observe.rules import (
    EVENT_ORDER,
    FINAL_MISMATCH,
    FINISH_MISSING,
    TOOL_HEADER_MISSING,
    TOOL_ID_DUPLICATE,
)
from proxy.observe.text import REPLACEMENT
from proxy.observe.tools import is_program

_TERMINAL = {"response.completed", "response.incomplete", "response.failed"}
_LAST_STATUSES = {"completed", "incomplete", "failed", "cancelled"}
_STATUSES = {"queued", "in_progress", *_LAST_STATUSES}
_ITEM_TYPE_BY_STREAM = {
    "response.output_text": "message",
    "response.refusal": "message",
    "response.reasoning_text": "reasoning",
    "response.reasoning_summary_text": "reasoning",
    "response.function_call_arguments": "function_call",
}
_KNOWN_TYPES = {
    *_TERMINAL,
    *(f"{stream}.{step}" for stream in _ITEM_TYPE_BY_STREAM for step in ("delta", "done")),
    "response.created",
    "response.output_item.added",
    "response.output_item.done",
}
_CALL_ID_CHANGED = "A call's `call_id` changed."


class _Part(Shape):
    text: Loose = None
    refusal: Loose = None


class _Item(Shape):
    id: str | None = None
    type: str | None = None
    name: Loose = None
    call_id: Loose = None
    # An unknown type of item may use these keys for anything.
    arguments: Anything = None
    namespace: Anything = None
    caller: msgspec.Raw = NULL
    content: msgspec.Raw = NULL
    summary: msgspec.Raw = NULL

    @property
    def is_call(self) -> bool:
        return (self.type or "").endswith("_call")

    @property
    def size(self) -> int:
        """Of the JSON in it that has yet to be decoded."""
        arguments = self.arguments if isinstance(self.arguments, str) else ""
        return len(self.content) + len(self.summary) + len(arguments)


class _IncompleteDetails(Shape):
    reason: str | None = None


class _Response(Envelope):
    id: Anything = None
    status: str | None = None
    background: Anything = None
    max_output_tokens: Loose = None
    incomplete_details: _IncompleteDetails | None = None
    output: list[_Item] | None = None
    usage: Usage | None = None


class _Event(Envelope):
    sequence_number: Loose = None
    item_id: str | None = None
    content_index: Anything = None
    delta: str | None = None
    text: str | None = None
    refusal: str | None = None
    item: _Item | None = None
    response: _Response | None = None


_EVENT = msgspec.json.Decoder(_Event)
_RESPONSE = msgspec.json.Decoder(_Response)
_PARTS = msgspec.json.Decoder(list[_Part] | str | None)


def _parts_in(listed: msgspec.Raw) -> list[_Part]:
    parts = None if listed is NULL else decode_or_none(_PARTS, listed)
    return [_Part(parts)] if isinstance(parts, str) else (parts or [])[:MAX_ENTRIES]


class _Tracked:
    """An output item seen so far. It holds hashes, not text, so that the worker cannot make it grow."""

    __slots__ = ("call_id", "digests", "first_parts", "is_open", "parts", "type")

    def __init__(self, item: _Item) -> None:
        self.type = (item.type or "")[:MAX_REASON_CHARACTERS]
        self.call_id = hash(str(item.call_id)) if item.call_id else None
        self.is_open = True
        self.parts, self.first_parts = 0, len(_parts_in(item.content))
        self.digests: dict[str, int | None] = {}

    def add(self, stream: str, text: str) -> None:
        digest = self.digests.get(stream, 0)
        # A character that was split between deltas is whole again in the final text.
        comparable = digest is not None and REPLACEMENT not in text and HALF_A_CHARACTER not in text
        self.digests[stream] = zlib.crc32(text.encode(), digest or 0) if comparable else None


class ResponsesReader(OneOutputReader):
    dialect = "responses"

    def __init__(self, asked: Asked, findings: Findings, allowance: Allowance) -> None:
        super().__init__(asked, findings, allowance)
        self._in_background = asked.in_background
        self._sequence_number = -1
        self._items: dict[int, _Tracked] = {}
        self._call_ids: set[int] = set()
        """The hashes of those that calls were opened with."""
        self._open_calls = 0
        self._has_nameless_item = False

    def event(self, name: bytes, data: JsonBytes) -> Pieces:
        if (event := (yield from self._decode(_EVENT, data, _KNOWN_TYPES))) is None:
            return
        kind = event.type if isinstance(event.type, str) else name.decode(errors="replace")
        self._check_order(kind, event.sequence_number)
        if event.response:
            self._read_state(event.response)
        stream, _, step = kind.rpartition(".")
        if step == "delta":
            follower = self._read_delta(stream, event) if stream in _ITEM_TYPE_BY_STREAM else None
            if event.delta:
                self.generated = True
                yield event.delta, follower
        elif kind == "response.output_item.added" and event.item:
            self._open(event.item)
            if event.item.type == "function_call":
                yield OTHER_OUTPUT
        elif kind == "response.output_item.done" and event.item:
            self._close(event.item)
        elif kind == "response.content_part.added":
            self._add_part(event)
        elif step == "done":
            self._check_done(stream, event)
        elif kind in _TERMINAL:
            yield from self._conclude(event.response or _Response(), step)

    def whole(self, data: JsonBytes) -> Pieces:
        response = decode(_RESPONSE, data)
        yield len(data)
        self.check_error(response, data)
        self._read_state(response)
        if self.error:
            return
        if response.status not in _STATUSES and response.output is None and response.object != "response":
            self.note_no_answer()
        # A background response is rightly still queued or in progress.
        elif response.status in _LAST_STATUSES:
            for item in (response.output or [])[:MAX_ENTRIES]:
                yield from self._follow_whole(item)
            yield from self._conclude(response, str(response.status))

    def end(self, *, streamed: bool, saw_done: bool) -> None:
        if streamed and not self.ended:
            self.findings.fire(FINISH_MISSING, "The stream ended cleanly without `response.completed`.")
        if self._reason == "completed":
            self._output.blame_arguments()
        super().end(streamed=streamed, saw_done=saw_done)

    def _read_state(self, response: _Response) -> None:
        self.note_id(response.id)
        self.token_limit = tokens_in(response.max_output_tokens) or self.token_limit
        # Only a response in the background can be cancelled by its client.
        self._in_background |= response.background is True
        if response.status == "cancelled" and not (self._in_background or self.error):
            self.abort("The response ended with the status `cancelled`.")

    def _check_order(self, kind: str, number: Loose) -> None:
        if self._opened and kind == "response.created":
            self.findings.fire(
                EVENT_ORDER, "A second `response.created` comes, as if two answers were joined."
            )
        if not self._opened and kind in _KNOWN_TYPES:
            self._opened = True
            if kind not in ("response.created", "response.failed"):
                self.findings.fire(EVENT_ORDER, "The stream does not open with `response.created`.")
        if type(number) is int and kind != "ping":
            if number <= self._sequence_number:
                self.findings.fire(EVENT_ORDER, "A sequence number does not rise.")
            self._sequence_number = number

    def _open(self, item: _Item) -> None:
        self._note_kind(item)
        if item.type == "message":
            self._output.begin_message()
        if not item.id:
            self._has_nameless_item = True
        known = self._items.get(hash(item.id))
        # An item that is announced again while it is open is still one call.
        if item.is_call and item.call_id and not (known and known.is_open):
            self._output.check_id(hash(str(item.call_id)))
        if self.track_one_more():
            if item.id:
                self._items[hash(item.id)] = _Tracked(item)
            if item.type == "function_call" and item.call_id:
                self._call_ids.add(hash(str(item.call_id)))
                self._open_calls += 1

    def _close(self, item: _Item) -> None:
        tracked = self._items.get(hash(item.id))
        if item.type == "function_call" and self._open_calls:
            self._open_calls -= 1
            if not tracked and item.call_id and hash(str(item.call_id)) not in self._call_ids:
                self.findings.fire(FINAL_MISMATCH, _CALL_ID_CHANGED)
        if tracked:
            tracked.is_open = False
        self._check_whole(item)

    def _note_kind(self, item: _Item) -> None:
        if item.is_call:
            self._output.note_call(by_program=is_program(item.caller), on_server=item.type != "function_call")
        elif item.type not in ("message", "reasoning"):
            # Such as a request for approval, which stands for a call.
            self._output.note_call(on_server=True)

    def _follow_whole(self, item: _Item) -> Pieces:
        """In a stream, the deltas have brought this text."""
        if item.type == "message":
            self._output.begin_message()
        parts = _parts_in(item.content) + _parts_in(item.summary)
        for text in (part.text for part in parts if part.text and isinstance(part.text, str)):
            yield text, self._output.text() if item.type == "message" else self._output.reasoning()
        self._note_kind(item)
        yield item.size

    def _check_whole(self, item: _Item) -> None:
        self._check_call_id(item)
        output = self._output
        if item.type == "message":
            for part in _parts_in(item.content):
                output.is_refusal |= bool(part.refusal)
                # A server may give the text here alone, where the rules on it do not look.
                output.has_other |= not output.has_text and bool(str(part.text or "").strip())
        elif item.type != "reasoning" and not output.has_call:
            self._note_kind(item)
        if item.type != "function_call":
            return
        if not (item.call_id and item.name):
            self.findings.fire(TOOL_HEADER_MISSING)
        if isinstance(item.name, str) and item.name:
            output.check_name(hash(item.name))
        # A namespace's tool is not the request's own tool of that name.
        output.check_arguments(item.arguments, 0 if item.namespace else hash(str(item.name)))

    def _check_call_id(self, item: _Item) -> None:
        tracked = self._items.get(hash(item.id))
        if tracked and tracked.call_id and item.call_id and tracked.call_id != hash(str(item.call_id)):
            self.findings.fire(FINAL_MISMATCH, _CALL_ID_CHANGED)

    def _add_part(self, event: _Event) -> None:
        if tracked := self._items.get(hash(event.item_id)):
            # Some servers open an item with its first part in it, and then add that part or the next.
            is_next = event.content_index in (tracked.parts, tracked.parts + tracked.first_parts)
            if type(event.content_index) is int and not is_next:
                self.findings.fire(EVENT_ORDER, "A new part's `content_index` is not its item's next.")
            tracked.parts += 1

    def _read_delta(self, stream: str, event: _Event) -> Follower | None:
        """Returns where its text goes."""
        tracked, kind = self._items.get(hash(event.item_id)), _ITEM_TYPE_BY_STREAM[stream]
        if tracked and tracked.is_open:
            tracked.add(stream, event.delta or "")
            if tracked.type not in ("", kind):
                self.findings.fire(EVENT_ORDER, "A delta is for an item of another type.")
                return None
        elif event.item_id and not self._has_nameless_item:
            self.findings.fire(EVENT_ORDER, "A delta is for an item that is not open.")
        self._output.is_refusal |= stream == "response.refusal"
        if stream == "response.output_text":
            return self._output.text()
        return self._output.reasoning() if kind == "reasoning" else None

    def _check_done(self, stream: str, event: _Event) -> None:
        tracked = self._items.get(hash(event.item_id))
        digest = tracked.digests.pop(stream, None) if tracked else None
        final = event.refusal if event.text is None else event.text
        if digest is not None and final is not None and zlib.crc32(final.encode()) != digest:
            self.findings.fire(FINAL_MISMATCH, "A `.done` event's text differs from its deltas.")

    def _conclude(self, response: _Response, status: str) -> Work[None]:
        self.ended = True
        details = response.incomplete_details
        # vLLM closes an aborted answer with `response.completed` too.
        was_cut = status == "completed" and response.status in ("incomplete", "cancelled")
        reason = (details and details.reason) or (was_cut and response.status) or status
        self._reason = reason[:MAX_REASON_CHARACTERS]
        if response.usage:
            self.note_usage(response.usage)
        if status == "failed":
            self.fail(response.error)
        items = (response.output or [])[:MAX_ENTRIES]
        streamed_call = self._output.has_call
        for item in items:
            self._check_whole(item)
            yield item.size
        call_ids = [str(item.call_id) for item in items if item.is_call and item.call_id]
        if len(set(call_ids)) < len(call_ids):
            self.findings.fire(TOOL_ID_DUPLICATE)
        # The items' own ids may have changed too, so a call is known by one id going and another coming.
        listed = {hash(str(item.call_id)) for item in items if item.type == "function_call" and item.call_id}
        if listed - self._call_ids and self._call_ids - listed:
            self.findings.fire(FINAL_MISMATCH, _CALL_ID_CHANGED)
        if status != "failed":
            self._output.finish(self._reason, lists_output=bool(items), streamed_call=streamed_call)
