"""Anthropic's Messages dialect: content blocks that are opened, added to and closed."""

import re
from typing import NamedTuple

import msgspec

from proxy.observe.asked import Asked
from proxy.observe.budget import MAX_ENTRIES, Allowance, Work, bounded
from proxy.observe.decoding import NULL, Anything, JsonBytes, Loose, Shape, decode
from proxy.observe.findings import Findings
from proxy.observe.output import OneOutputReader
from proxy.observe.reader import (
    MAX_REASON_CHARACTERS,
    OTHER_OUTPUT,
    Envelope,
    Piece,
    Pieces,
    Usage,
    tokens_in,
)
from proxy.observe.rules import BAD_EVENT, EVENT_ORDER, FIELD_MISSING, FINISH_MISSING, TOOL_HEADER_MISSING
from proxy.observe.text import JsonText
from proxy.observe.tools import is_program

KNOWN_TYPES = {
    "message_start",
    "message_delta",
    "message_stop",
    "content_block_start",
    "content_block_delta",
    "content_block_stop",
}
_BLOCK_TYPE_BY_DELTA = {
    "text_delta": "text",
    "citations_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "thinking",
    "input_json_delta": "tool_use",
}
_NO_INPUT = re.compile(rb'null|""|\{\s*\}')


class _Block(Shape):
    type: str | None = None
    id: Loose = None
    name: Loose = None
    text: Loose = None
    thinking: Loose = None
    input: msgspec.Raw = NULL
    caller: msgspec.Raw = NULL


class _Delta(Shape):
    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Message(Envelope):
    id: Anything = None
    role: Anything = None
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: Usage | None = None


class _Event(Envelope):
    index: int | None = None
    message: _Message | None = None
    content_block: _Block | None = None
    delta: _Delta | None = None
    usage: Usage | None = None


class _OpenBlock(NamedTuple):
    kind: str | None
    arguments: JsonText
    tool: int
    """The hash of its name, for a call whose input is to come in deltas, or else 0."""


_EVENT = msgspec.json.Decoder(_Event)
_MESSAGE = msgspec.json.Decoder(_Message)


class MessagesReader(OneOutputReader):
    dialect = "messages"

    def __init__(self, asked: Asked, findings: Findings, allowance: Allowance) -> None:
        super().__init__(asked, findings, allowance)
        self._open_blocks: dict[int | None, _OpenBlock] = {}
        self._prompt_parts: list[Loose] = [None, None, None]
        self._has_stopped = False
        """No block has begun since the reason came, which may be as early as `message_start`."""

    @property
    def finished(self) -> bool:
        return self.ended or self._has_stopped

    def event(self, name: bytes, data: JsonBytes) -> Pieces:
        if (event := (yield from self._decode(_EVENT, data, KNOWN_TYPES))) is None:
            return
        kind = event.type if isinstance(event.type, str) else name.decode(errors="replace")
        if kind not in KNOWN_TYPES:
            return
        if not self._opened and kind != "message_start":
            self.findings.fire(EVENT_ORDER, "The stream does not open with `message_start`.")
        elif self._opened and kind == "message_start":
            self.findings.fire(EVENT_ORDER, "A second `message_start` comes, as if two answers were joined.")
        self._opened = True
        event.index = event.index and int(bounded(event.index))
        if kind == "content_block_delta":
            if piece := self._read_delta(event.index, event.delta or _Delta()):
                yield piece
        elif kind == "content_block_start":
            yield from self._open(event.index, event.content_block or _Block())
        elif kind == "content_block_stop":
            yield from self._close(event.index)
        elif kind == "message_start":
            yield from self._begin(event.message or _Message())
        elif kind == "message_delta":
            self._conclude(event.delta.stop_reason if event.delta else None, event.usage)
        elif kind == "message_stop":
            self.ended = True
            self._finish()

    def whole(self, data: JsonBytes) -> Pieces:
        message = decode(_MESSAGE, data)
        yield len(data)
        if self.check_error(message, data):
            return
        if message.content is None and message.type != "message" and not message.stop_reason:
            self.note_no_answer()
            return
        yield from self._read_message(message)
        self._finish()

    def end(self, *, streamed: bool, saw_done: bool) -> None:
        if streamed and not self.ended:
            self.findings.fire(FINISH_MISSING, "The stream ended cleanly without `message_stop`.")
        if self._reason in ("tool_use", "end_turn"):
            self._output.blame_arguments()
        super().end(streamed=streamed, saw_done=saw_done)

    def cut(self) -> None:
        """A client may leave between the stop reason and `message_stop`."""
        if self._reason and self._has_stopped:
            self._output.finish(self._reason)
        super().cut()

    def close(self) -> None:
        super().close()
        self._open_blocks.clear()

    def _begin(self, message: _Message) -> Pieces:
        if lacking := [f"`{key}`" for key in ("type", "role", "usage") if not getattr(message, key)]:
            self.findings.fire(FIELD_MISSING, f"The opening message has no {' or '.join(lacking)}.")
        if message.usage and not message.stop_reason:
            message.usage.output_tokens = message.usage.total_tokens = None  # placeholders
        return self._read_message(message)

    def _finish(self) -> None:
        # An event that could not be read may have held the reason.
        is_unsure = self.findings.skipped_events or BAD_EVENT in self.findings.found
        if not (self._reason or self.error or is_unsure):
            self.abort("The answer ended with no stop reason.")
        self._output.finish(self._reason or "")

    def _read_message(self, message: _Message) -> Pieces:
        self.note_id(message.id)
        for block in (message.content or [])[:MAX_ENTRIES]:
            yield from self._read_block(block, whole=True)
        self._conclude(message.stop_reason, message.usage)

    def _read_block(self, block: _Block, *, whole: bool) -> Pieces:
        output, piece = self._output, OTHER_OUTPUT
        if block.type == "tool_use":
            self._read_call(block, whole=whole)
        elif (block.type or "").endswith("tool_use"):
            output.note_call(on_server=True)
        elif block.text and isinstance(block.text, str):
            piece = block.text, output.text()
        elif block.thinking and isinstance(block.thinking, str):
            piece = block.thinking, output.reasoning()
        elif block.type not in (None, "text", "thinking", "redacted_thinking"):
            output.has_other = True
        if block.text or block.thinking or block.name:
            self.generated = True
            yield piece
        yield len(block.input)

    def _read_call(self, block: _Block, *, whole: bool) -> None:
        self._output.note_call(by_program=is_program(block.caller))
        if not (block.id and block.name):
            self.findings.fire(TOOL_HEADER_MISSING)
        if isinstance(block.name, str) and block.name:
            self._output.check_name(hash(block.name))
        if block.id and isinstance(block.id, str):
            self._output.check_id(hash(block.id))
        # Here the arguments are an object, and not a string that holds one.
        given = bytes(block.input)
        if not _NO_INPUT.match(given) or (whole and given.startswith(b"{")):
            self._output.check_arguments(given, hash(str(block.name)))

    def _open(self, index: int | None, block: _Block) -> Pieces:
        yield from self._close(index)
        self._has_stopped = False
        if self.track_one_more():
            # Other kinds of block, such as a server's own tool, may take any delta.
            kind = block.type if block.type in _BLOCK_TYPE_BY_DELTA.values() else None
            awaits_input = kind == "tool_use" and _NO_INPUT.match(block.input)
            tool = hash(str(block.name)) if awaits_input else 0
            self._open_blocks[index] = _OpenBlock(kind, JsonText(self), tool)
        yield from self._read_block(block, whole=False)

    def _close(self, index: int | None) -> Work[None]:
        if (block := self._open_blocks.pop(index, None)) and (text := block.arguments.take()) is not None:
            # With no deltas, a client is left with an empty input.
            self._output.check_arguments(text or b"{}", block.tool)
            yield len(text)

    def _read_delta(self, index: int | None, delta: _Delta) -> Piece | None:
        text = delta.text or delta.thinking or delta.partial_json
        self.generated |= bool(text)
        if (block := self._open_blocks.get(index)) is None:
            self.findings.fire(EVENT_ORDER, "A delta is for a block that is not open.")
        elif block.kind and _BLOCK_TYPE_BY_DELTA.get(delta.type or "", block.kind) != block.kind:
            self.findings.fire(EVENT_ORDER, "A delta is for a block of another type.")
        elif delta.partial_json:
            self.piece = delta.partial_json, block.arguments
            return self.piece
        elif text:
            self.piece = text, self._output.text() if delta.text else self._output.reasoning()
            return self.piece
        return OTHER_OUTPUT if text else None

    def _conclude(self, reason: str | None, usage: Usage | None) -> None:
        if reason:
            self._reason, self._has_stopped = reason[:MAX_REASON_CHARACTERS], True
        if usage:
            self._note_with_cached(usage)

    def _note_with_cached(self, usage: Usage) -> None:
        """Its `input_tokens` leaves out what was cached, and a later usage need not repeat every part."""
        given = (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens)
        self._prompt_parts = [
            old if new is None else new for old, new in zip(self._prompt_parts, given, strict=True)
        ]
        uncached, *cached = self._prompt_parts
        parts = [tokens_in(uncached), *(tokens_in(part, 0) for part in cached)]
        self.note_usage(usage)
        if any(cached):
            self.input_tokens = None if None in parts else sum(filter(None, parts))
            usage.total_tokens = None  # nobody says whether it includes them
