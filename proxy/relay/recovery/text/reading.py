"""The text that a client has had of a chat or completions stream. No I/O."""

import functools
import re
from typing import Any

import msgspec

from proxy.gate.bodies import Kept
from proxy.observe import repeat
from proxy.observe.decoding import NULL
from proxy.relay.events import Event

_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice]
    usage: msgspec.Raw = NULL


class Identity(msgspec.Struct):
    """What every chunk of one answer repeats."""

    id: str | int | None = None
    object: str | None = None
    created: int | float | None = None
    model: str | None = None


_without_usage = functools.partial(re.compile(rb',"usage":\{[^{}]*+\}\}\n\n\Z').sub, b"}\n\n")
_decode_chunks = msgspec.json.Decoder(list[_Chunk]).decode


class SentText:
    """It is given whole events, in batches."""

    def __init__(self, kept: Kept) -> None:
        self._kept = kept
        self._has_running_usage = False
        self._repeat: repeat.Repeat | None = None
        self.encoded = bytearray()
        self.identity: Identity | None = None
        self.has_role = self.is_finished = self.has_last_usage = False
        self.obstacle: str | None = None
        """Why the answer cannot go on from its text."""

    def read(self, events: list[Event]) -> None:
        if self.obstacle:
            return
        raws, known = [event.raw for event in events], self._repeat
        if self._has_running_usage:
            raws = list(map(_without_usage, raws))  # its numbers would make each event a new one
        if known and known.run_length(raws) == len(raws) and (text := known.text_of_all(raws)):
            self._keep(text)
            return
        try:
            last_text = self._read(self._chunks_in(events))
        except _UNREADABLE:
            self._give_up("An event could not be read.")
            return
        can_repeat = events[-1].data is not None and not (self.obstacle or self.is_finished)
        self._repeat = (repeat.learn(raws[-1], (last_text, None)) or known) if can_repeat else None

    def _give_up(self, obstacle: str) -> None:
        self.obstacle, self.encoded = self.obstacle or obstacle, bytearray()

    def _chunks_in(self, events: list[Event]) -> list[_Chunk]:
        documents = [event.data or b"?" for event in events if not event.is_done]
        chunks = _decode_chunks(b"[%b]" % b",".join(documents))
        for document, chunk in zip(documents, chunks, strict=True):
            if chunk.choices and not self.identity:
                self.identity = msgspec.json.decode(document, type=Identity)
        return chunks

    def _read(self, chunks: list[_Chunk]) -> str:
        """Returns the text of the last chunk, if that has one choice."""
        pieces = []
        for chunk in chunks:
            for choice in chunk.choices:
                if delta := choice.delta:
                    pieces.append(delta.pop("content", None) or "")
                    if delta:
                        self._read_other(delta)
                else:
                    pieces.append(choice.text or "")
                if choice.index:
                    self._give_up("The answer has several choices.")
                if choice.finish_reason:
                    self.is_finished = True
            if chunk.usage != NULL:
                # A running usage is followed by a chunk of its own, with no choices.
                self._has_running_usage |= not self.is_finished
                self.has_last_usage |= self.is_finished and not (chunk.choices and self._has_running_usage)
        if not all(type(piece) is str for piece in pieces):
            self._give_up("The answer's content is not plain text.")
        if self.obstacle:
            return ""
        self._keep("".join(pieces))
        return str(pieces[-1]) if chunks and len(chunks[-1].choices) == 1 else ""

    def _keep(self, text: str) -> None:
        if self._kept.add(len(encoded := text.encode())):
            self.encoded += encoded

    def _read_other(self, delta: dict[str, Any]) -> None:
        self.has_role |= bool(delta.pop("role", None))
        if delta.get("tool_calls") or delta.get("function_call"):
            self._give_up("A tool call has been sent.")
        elif has_reasoning(delta):
            self._give_up("Reasoning has been sent.")
        elif any(delta.values()):
            self._give_up("Output other than text has been sent.")


def has_reasoning(delta: dict[str, Any]) -> bool:
    return any(value for name, value in delta.items() if name.startswith("reasoning"))
