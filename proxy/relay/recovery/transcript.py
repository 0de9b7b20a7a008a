"""The stage on a first attempt: what the client has had of a stream, up to the first sign of a failure."""

import functools
import re
from typing import Any, Literal

import msgspec

from proxy.gate.bodies import Kept
from proxy.observe import repeat
from proxy.observe.asked import Dialect
from proxy.observe.decoding import NULL, Loose, Shape, decode_or_none
from proxy.observe.reader import Envelope
from proxy.relay.events import Event

TEXT_DIALECTS = ("chat", "completions")
OTHER_DIALECT = "Only chat and completions streams can go on from their text."
# Events are read in batches for the same reason as the observer's, and only their text is kept.
_BATCH_BYTES = 8 * 1024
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


class _LastChoice(Shape):
    finish_reason: str | None = None


class _Report(Envelope):
    choices: list[_LastChoice] | None = None
    status: Loose = None
    stop_reason: Loose = None

    @property
    def was_aborted(self) -> bool:
        """The last two are how a plain Responses or Messages answer shows it."""
        return (
            any(choice.finish_reason in ("abort", "error") for choice in self.choices or ())
            or (self.object == "response" and self.status == "cancelled")
            or (self.type == "message" and not self.stop_reason)
        )


_REPORT = msgspec.json.Decoder(_Report)
_without_usage = functools.partial(re.compile(rb',"usage":\{[^{}]*+\}\}\n\n\Z').sub, b"}\n\n")
_decode_chunks = msgspec.json.Decoder(list[_Chunk]).decode


def reports_failure(document: bytes) -> bool:
    """Of an event's data, or a plain answer."""
    report = decode_or_none(_REPORT, document)
    return report is not None and (
        report.error != NULL
        or report.object == "error"
        or report.type in ("error", "response.failed")
        or report.was_aborted
    )


class Transcript:
    """Call `catch_up` before reading it."""

    def __init__(self, dialect: Dialect | None, kept: Kept) -> None:
        self.dialect = dialect
        self._kept = kept
        self.end: Literal["lost"] | None = None
        self._is_watching = True
        self._withheld: list[Event] = []
        self._unread: list[Event] = []
        self._unread_bytes = 0
        self._has_running_usage = False
        self.text = bytearray()
        self.identity: Identity | None = None
        self.has_events = self.has_role = self.is_finished = self.has_last_usage = False
        self._chunk_count = 0
        self._repeat: repeat.Repeat | None = None
        self.obstacle: str | None = None
        """Why the answer cannot go on from its text."""

    @property
    def has_tokens(self) -> bool:
        """More than a role has come. With stop strings, the first tokens come with no text."""
        return self._chunk_count > self.has_role

    def take(self, events: list[Event]) -> list[Event]:
        """A dying engine's error is withheld, with all that follows, in case a second attempt can go on."""
        if not self._is_watching:
            events, self._withheld = self._withheld + events, []
            return events
        for count, event in enumerate(events):
            raw = event.raw
            # `find` takes half the time of `in`, and this runs for every event.
            may_fail = raw.find(b"error") >= 0 or raw.find(b"abort") >= 0
            if self.end or event.is_error or (may_fail and reports_failure(event.data or b"")):
                self.end = "lost"
                self._withheld += events[count:]
                return events[:count]
            self._unread.append(event)
            self._unread_bytes += len(raw)
        # The first two teach it the form of the rest, and without that a whole batch would go the slow way.
        if self._unread_bytes >= _BATCH_BYTES or (self._chunk_count < 2 and not self.obstacle):
            self.catch_up()
        return events

    def release(self, now: float) -> list[Event]:
        return []

    def stop_watching(self) -> None:
        """The next `take` gives what was withheld."""
        self._is_watching, self.end = False, None

    def catch_up(self) -> None:
        events, known = self._unread, self._repeat
        self._unread, self._unread_bytes = [], 0
        if self.obstacle or not events:
            return
        raws = [event.raw for event in events]
        if self._has_running_usage:
            raws = list(map(_without_usage, raws))  # its numbers would make each event a new one
        if known and known.run_length(raws) == len(raws) and (text := known.text_of_all(raws)):
            self._chunk_count += len(raws)
            self._keep(text)
            return
        try:
            last_text = self._read(self._chunks_in(events))
        except _UNREADABLE:
            self.give_up("An event could not be read.")
            return
        can_repeat = events[-1].data is not None and not (self.obstacle or self.is_finished)
        self._repeat = (repeat.learn(raws[-1], (last_text, None)) or known) if can_repeat else None

    def give_up(self, obstacle: str) -> None:
        self.obstacle, self.text = self.obstacle or obstacle, bytearray()

    def _chunks_in(self, events: list[Event]) -> list[_Chunk]:
        events = [event for event in events if not event.is_comment]
        self.has_events |= bool(events)
        if events and self.dialect not in TEXT_DIALECTS:
            self.give_up(OTHER_DIALECT)
        elif any(event.is_piece for event in events):
            self.give_up("Half an event has been sent, since it was too large to hold.")
        if self.obstacle:
            return []
        documents = [event.data or b"?" for event in events if not event.is_done]
        chunks = _decode_chunks(b"[%b]" % b",".join(documents))
        for document, chunk in zip(documents, chunks, strict=True):
            if chunk.choices and not self.identity:
                self.identity = msgspec.json.decode(document, type=Identity)
        return chunks

    def _read(self, chunks: list[_Chunk]) -> str:
        """Returns the text of the last chunk, if that has one choice."""
        pieces = []
        self._chunk_count += len(chunks)
        for chunk in chunks:
            for choice in chunk.choices:
                if delta := choice.delta:
                    pieces.append(delta.pop("content", None) or "")
                    if delta:
                        self._read_other(delta)
                else:
                    pieces.append(choice.text or "")
                if choice.index:
                    self.give_up("The answer has several choices.")
                if choice.finish_reason:
                    self.is_finished = True
            if chunk.usage != NULL:
                # A running usage is followed by a chunk of its own, with no choices.
                self._has_running_usage |= not self.is_finished
                self.has_last_usage |= self.is_finished and not (chunk.choices and self._has_running_usage)
        if not all(type(piece) is str for piece in pieces):
            self.give_up("The answer's content is not plain text.")
        if self.obstacle:
            return ""
        self._keep("".join(pieces))
        return str(pieces[-1]) if chunks and len(chunks[-1].choices) == 1 else ""

    def _keep(self, text: str) -> None:
        if self._kept.add(len(encoded := text.encode())):
            self.text += encoded

    def _read_other(self, delta: dict[str, Any]) -> None:
        self.has_role |= bool(delta.pop("role", None))
        if delta.get("tool_calls") or delta.get("function_call"):
            self.give_up("A tool call has been sent.")
        elif has_reasoning(delta):
            self.give_up("Reasoning has been sent.")
        elif any(delta.values()):
            self.give_up("Output other than text has been sent.")


def has_reasoning(delta: dict[str, Any]) -> bool:
    return any(value for name, value in delta.items() if name.startswith("reasoning"))
