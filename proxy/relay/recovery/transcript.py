"""What the client has had of a stream, as far as a second attempt must know. No I/O."""

from contextlib import suppress
from typing import Any

import msgspec

from proxy.gate.bodies import Kept
from proxy.observe import repeat
from proxy.observe.asked import Dialect
from proxy.observe.decoding import NULL
from proxy.observe.sse import DONE
from proxy.relay.events import blocks_of, fields_of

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


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_decode_chunks = msgspec.json.Decoder(list[_Chunk]).decode


class Transcript:
    """Call `catch_up` before reading it."""

    def __init__(self, dialect: Dialect | None, kept: Kept) -> None:
        self.dialect = dialect
        self._kept = kept
        self._unread: list[bytes] = []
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

    def add(self, events: bytes) -> None:
        self._unread.append(events)
        self._unread_bytes += len(events)
        # The first two teach it the form of the rest, and without that a whole batch would go the slow way.
        if self._unread_bytes >= _BATCH_BYTES or (self._chunk_count < 2 and not self.obstacle):
            self.catch_up()

    def catch_up(self) -> None:
        reads, known = self._unread, self._repeat
        self._unread, self._unread_bytes = [], 0
        if self.obstacle or not reads:
            return
        if known and known.run_length(reads) == len(reads) and (text := known.text_of_all(reads)):
            self._chunk_count += len(reads)
            self._keep(text)
            return
        try:
            last_text = self._read(self._chunks_in(b"".join(reads)))
        except _UNREADABLE:
            self.give_up("An event could not be read.")
            return
        is_lone_event = reads[-1].startswith(b"data: {") and reads[-1].count(b"\n") == 2
        can_repeat = is_lone_event and not (self.obstacle or self.is_finished)
        self._repeat = (repeat.learn(reads[-1], (last_text, None)) or known) if can_repeat else None

    def give_up(self, obstacle: str) -> None:
        self.obstacle, self.text = self.obstacle or obstacle, bytearray()

    def _chunks_in(self, events: bytes) -> list[_Chunk]:
        if self.identity and events.startswith(b"data: "):
            # No JSON string holds a line feed, so this is a list only if each event is one line of data.
            with suppress(*_UNREADABLE):
                return _decode_chunks(b"[%b]" % events[6:].replace(b"\n\ndata: ", b"\n,"))
        chunks = []
        for fields in filter(None, map(fields_of, blocks_of(events))):
            self.has_events = True
            if self.dialect not in TEXT_DIALECTS:
                self.give_up(OTHER_DIALECT)
                return []
            if (data := fields.get(b"data", b"")).strip() != DONE:
                chunks.append(_decode_chunk(data))
                if chunks[-1].choices and not self.identity:
                    self.identity = msgspec.json.decode(data, type=Identity)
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
