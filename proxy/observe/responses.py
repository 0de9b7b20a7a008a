"""OpenAI's Responses dialect: items that are opened, added to and closed."""

import zlib

import msgspec

from proxy.observe.asked import Asked
from proxy.observe.budget import MAX_ENTRIES, Allowance
from proxy.observe.choice import MAX_REASON_CHARACTERS
from proxy.observe.decoding import Loose, MalformedError, Shape, decode, is_json
from proxy.observe.findings import Findings
from proxy.observe.reader import Envelope, Reader, Usage
from proxy.observe.rules import (
    EVENT_ORDER,
    FINAL_MISMATCH,
    FINISH_MISSING,
    TOOL_ARGS_INVALID,
    TOOL_HEADER_MISSING,
)
from proxy.observe.tools import MAX_ARGUMENT_BYTES

_TERMINAL = {"response.completed", "response.incomplete", "response.failed"}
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


class _Item(Shape):
    id: str | None = None
    type: str | None = None
    name: Loose = None
    call_id: Loose = None
    arguments: Loose = None


class _IncompleteDetails(Shape):
    reason: str | None = None


class _Response(Envelope):
    status: str | None = None
    incomplete_details: _IncompleteDetails | None = None
    output: list[_Item] | None = None
    usage: Usage | None = None


class _Event(Envelope):
    sequence_number: Loose = None
    item_id: str | None = None
    delta: str | None = None
    text: str | None = None
    refusal: str | None = None
    item: _Item | None = None
    response: _Response | None = None


_EVENT = msgspec.json.Decoder(_Event)
_RESPONSE = msgspec.json.Decoder(_Response)


class _Tracked:
    """An output item seen so far. It holds hashes, not text, so that the worker cannot make it grow."""

    __slots__ = ("call_id", "digests", "is_open", "type")

    def __init__(self, item: _Item) -> None:
        self.type = (item.type or "")[:MAX_REASON_CHARACTERS]
        self.call_id = hash(str(item.call_id)) if item.call_id else None
        self.is_open = True
        self.digests: dict[str, int | None] = {}


class ResponsesReader(Reader):
    dialect = "responses"
    names_events = True

    def __init__(self, asked: Asked, findings: Findings, allowance: Allowance) -> None:
        super().__init__(asked, findings, allowance)
        self._opened = False
        self._sequence_number = -1
        self._items: dict[int, _Tracked] = {}
        self._has_nameless_item = False
        self._bad_arguments_at: tuple[int, int] | None = None
        self._reason: str | None = None

    @property
    def finish_reasons(self) -> list[str]:
        return [self._reason] if self._reason else []

    def event(self, name: bytes, data: bytes) -> bool:
        try:
            event = decode(_EVENT, data)
        except MalformedError:
            if self.check_error_or_unknown(data, _KNOWN_TYPES):
                return False
            raise
        if self.check_error(event, data):
            return False
        kind = event.type if isinstance(event.type, str) else name.decode(errors="replace")
        self._check_order(kind, event.sequence_number)
        stream, _, step = kind.rpartition(".")
        if step == "delta":
            if stream in _ITEM_TYPE_BY_STREAM:
                self._add_delta(stream, event)
            self.generated |= bool(event.delta)
            return bool(event.delta)
        if stream == "response.output_item" and step in ("added", "done") and event.item:
            return self._open(event.item) if step == "added" else self._close(event.item)
        if step == "done":
            self._check_done(stream, event)
        elif kind in _TERMINAL:
            self._conclude(event.response or _Response(), step)
        return False

    def whole(self, data: bytes) -> None:
        response = decode(_RESPONSE, data)
        # A background response is rightly still queued or in progress.
        if not self.check_error(response, data) and f"response.{response.status}" in _TERMINAL:
            for item in (response.output or [])[:MAX_ENTRIES]:
                self._close(item)
            self._conclude(response, str(response.status))

    def end(self, *, streamed: bool, saw_done: bool) -> None:
        if streamed and not self.ended:
            self.findings.fire(FINISH_MISSING, "The stream ended cleanly without `response.completed`.")
        if self._bad_arguments_at and self._reason == "completed":
            self.findings.fire(TOOL_ARGS_INVALID, place=self._bad_arguments_at)
        super().end(streamed=streamed, saw_done=saw_done)

    def _check_order(self, kind: str, number: Loose) -> None:
        if not self._opened and kind in _KNOWN_TYPES:
            self._opened = True
            if kind not in ("response.created", "response.failed"):
                self.findings.fire(EVENT_ORDER, "The stream does not open with `response.created`.")
        if type(number) is int and kind != "ping":
            if number <= self._sequence_number:
                self.findings.fire(EVENT_ORDER, "A sequence number does not rise.")
            self._sequence_number = number

    def _open(self, item: _Item) -> bool:
        if not item.id:
            self._has_nameless_item = True
        elif self.track_one_more():
            self._items[hash(item.id)] = _Tracked(item)
        return item.type == "function_call"

    def _close(self, item: _Item) -> bool:
        self._check_call_id(item)
        if tracked := self._items.get(hash(item.id)):
            tracked.is_open = False
        if item.type == "function_call":
            if not (item.call_id and item.name):
                self.findings.fire(TOOL_HEADER_MISSING)
            text = item.arguments.strip().encode() if isinstance(item.arguments, str) else b""
            if 0 < len(text) <= MAX_ARGUMENT_BYTES and not is_json(text):
                self._bad_arguments_at = self._bad_arguments_at or self.findings.place
        return False

    def _check_call_id(self, item: _Item) -> None:
        tracked = self._items.get(hash(item.id))
        if tracked and tracked.call_id and item.call_id and tracked.call_id != hash(str(item.call_id)):
            self.findings.fire(FINAL_MISMATCH, "A call's `call_id` changed.")

    def _add_delta(self, stream: str, event: _Event) -> None:
        tracked = self._items.get(hash(event.item_id))
        if tracked is None or not tracked.is_open:
            if event.item_id and not self._has_nameless_item:
                self.findings.fire(EVENT_ORDER, "A delta is for an item that is not open.")
            return
        if tracked.type and tracked.type != _ITEM_TYPE_BY_STREAM[stream]:
            self.findings.fire(EVENT_ORDER, "A delta is for an item of another type.")
        text, digest = event.delta or "", tracked.digests.get(stream, 0)
        # A character that was split between deltas is whole again in the final text.
        comparable = digest is not None and "\ufffd" not in text
        tracked.digests[stream] = zlib.crc32(text.encode(), digest or 0) if comparable else None

    def _check_done(self, stream: str, event: _Event) -> None:
        tracked = self._items.get(hash(event.item_id))
        digest = tracked.digests.pop(stream, None) if tracked else None
        final = event.refusal if event.text is None else event.text
        if digest is not None and final is not None and zlib.crc32(final.encode()) != digest:
            self.findings.fire(FINAL_MISMATCH, "A `.done` event's text differs from its deltas.")

    def _conclude(self, response: _Response, status: str) -> None:
        self.ended = True
        details = response.incomplete_details
        self._reason = ((details and details.reason) or status)[:MAX_REASON_CHARACTERS]
        if response.usage:
            self.note_usage(response.usage)
        if status == "failed":
            self.fail(bytes(response.error))
        for item in (response.output or [])[:MAX_ENTRIES]:
            self._check_call_id(item)
