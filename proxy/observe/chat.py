"""OpenAI's chat and completions dialects: answers made of choices."""

import re
from collections.abc import Iterator

import msgspec

from proxy.observe.asked import Asked, Dialect
from proxy.observe.budget import MAX_ENTRIES, Allowance, bounded
from proxy.observe.choice import Choice
from proxy.observe.decoding import NULL, JsonBytes, Loose, OversizedError, Shape, decode
from proxy.observe.findings import Findings
from proxy.observe.output import ModelOutput
from proxy.observe.reader import OTHER_OUTPUT, Envelope, Piece, Pieces, Reader, Usage
from proxy.observe.rules import (
    CHOICE_INDEX,
    CHOICE_MISSING,
    DONE_MISSING,
    FINISH_DUPLICATE,
    FINISH_MISSING,
    ID_CHANGED,
    LOGPROBS_MISSING,
    USAGE_MISSING,
)
from proxy.observe.tools import CallDelta, Calls, Function

_ANY_NUMBER = re.compile(rb"\d")
_THOUGHT_PARTS = ("thinking", "reasoning")


class _Part(Shape):
    """One element of a `content` that is a list."""

    text: Loose = None
    type: Loose = None


class _Audio(Shape):
    data: msgspec.Raw = NULL
    transcript: Loose = None


class _Delta(Shape):
    role: str | None = None
    content: str | list[_Part] | None = None
    reasoning: Loose = None
    reasoning_content: Loose = None
    reasoning_details: list[Shape] | Loose = None
    refusal: Loose = None
    audio: _Audio | None = None
    images: list[Shape] | None = None
    tool_calls: list[CallDelta] | None = None
    function_call: Function | None = None


class _ChoiceDelta(Shape):
    index: Loose = None
    text: str | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    logprobs: msgspec.Raw = NULL
    finish_reason: str | None = None


class _Chunk(Envelope):
    """One event of a stream, which OpenAI calls a chunk, or a plain body."""

    id: str | int | None = None
    choices: list[_ChoiceDelta] | None = None
    usage: Usage | None = None


_CHUNK = msgspec.json.Decoder(_Chunk)


def _entries(choices: list[_ChoiceDelta]) -> int:
    if len(choices) > MAX_ENTRIES:
        return len(choices)
    deltas = (delta for choice in choices for delta in (choice.delta, choice.message) if delta)
    lists = (part for delta in deltas for part in (delta.tool_calls, delta.content) if isinstance(part, list))
    return len(choices) + sum(map(len, lists))


def _note_other_output(delta: _Delta, output: ModelOutput) -> bool:
    """Returns whether the delta has any."""
    audio, legacy = delta.audio, delta.function_call
    has_media = bool(
        delta.images or (audio and (audio.transcript or audio.data not in (NULL, msgspec.Raw(b'""'))))
    )
    is_call = bool(legacy and (legacy.name or legacy.arguments))
    output.is_refusal |= bool(delta.refusal)
    output.has_other |= has_media
    if is_call:
        output.note_call(on_server=True)  # the old API's calls have no finish reason to match
    return bool(delta.refusal or delta.reasoning_details or has_media or is_call)


def _text_of(parts: list[_Part]) -> str:
    return "".join(part.text for part in parts if isinstance(part.text, str))


def _thought(choice: Choice, thought: Loose) -> Piece:
    return (thought, choice.output.reasoning()) if isinstance(thought, str) else OTHER_OUTPUT


class CompletionsReader(Reader):
    dialect: Dialect | None = "completions"

    def __init__(self, asked: Asked, findings: Findings, allowance: Allowance) -> None:
        super().__init__(asked, findings, allowance)
        self._choices: dict[int, Choice] = {}
        self._unfinished = 0
        self._absent = asked.choices or 0
        self._latest: Choice | None = None
        self._written: set[Choice] = set()
        """Those that may have changed since `is_in_loop` cleared them."""
        self._id: str | int | None = None
        self._lacks_logprobs = asked.logprobs_flag if self.dialect == "chat" else asked.logprobs_count
        self._has_text = False
        self._has_choices_key = False

    @property
    def finish_reasons(self) -> list[str]:
        return [choice.reason for _, choice in sorted(self._choices.items()) if choice.reason]

    @property
    def finished(self) -> bool:
        return bool(self._choices) and not self._unfinished and not self._absent

    @property
    def width(self) -> int:
        return len(self._choices) or 1

    def event(self, name: bytes, data: JsonBytes) -> Pieces:
        return self._read(data, whole=False)

    def whole(self, data: JsonBytes) -> Pieces:
        return self._read(data, whole=True)

    def end(self, *, streamed: bool, saw_done: bool) -> None:
        findings = self.findings
        if not (streamed or self._has_choices_key):
            self.note_no_answer()
            return
        if not streamed:
            findings.spared = FINISH_MISSING  # the body is whole, so nothing of the answer was lost
        if not self._choices:
            findings.fire(FINISH_MISSING, "The answer ended cleanly, and no choice had appeared.")
        elif self._unfinished:
            index = next(index for index, choice in self._choices.items() if choice.reason is None)
            findings.fire(FINISH_MISSING, f"The answer ended cleanly with choice {index} unfinished.")
        if self._choices and self._absent:
            findings.fire(CHOICE_MISSING, f"{self._absent} of {self.asked.choices} choices never appeared.")
        if streamed and not saw_done and self.finished:
            findings.fire(DONE_MISSING)
        if self.asked.include_usage and self.input_tokens is None and self.output_tokens is None:
            findings.fire(USAGE_MISSING)
        if self._lacks_logprobs and self._has_text and self.generated:
            findings.fire(LOGPROBS_MISSING)
        super().end(streamed=streamed, saw_done=saw_done)

    def cut(self) -> None:
        for choice in self._choices.values():
            choice.output.cut()

    def is_in_loop(self, characters: int) -> bool:
        """STOP_LOOPS asks after each read, so a look at every choice would take time by the square of `n`."""
        if any(choice.output.is_in_loop(characters) for choice in self._written):
            return True
        # The shortcut goes on adding to the latest, unseen.
        self._written = {self._latest} if self._latest else set()
        return False

    def close(self) -> None:
        super().close()
        self._choices, self._written, self._latest = {}, set(), None

    def _read(self, data: JsonBytes, *, whole: bool) -> Pieces:
        chunk = decode(_CHUNK, data)
        yield len(data)
        if chunk.error is not NULL or chunk.type is not None or chunk.object == "error":
            self.check_error(chunk, data)
        if chunk.id != self._id and chunk.id:
            if self._id:
                self.findings.fire(ID_CHANGED)
            elif self.allowance.take(len(str(chunk.id))):
                self._id = chunk.id
                self.note_id(chunk.id)
        if chunk.usage:
            self.note_usage(chunk.usage)
        if chunk.choices is None:
            return
        if len(data) > MAX_ENTRIES and _entries(chunk.choices) > MAX_ENTRIES:
            raise OversizedError
        self._has_choices_key = True
        several = len(chunk.choices) > 1
        for position, update in enumerate(chunk.choices):
            index = update.index
            if type(index) is not int or index not in self._choices:
                index = self._meet(index, position, several)
            if choice := self._choices.get(index):
                yield from self._update(choice, update, whole)
            if several:
                yield 0
        # The shortcut would not move the place of the last usage.
        if several or chunk.usage:
            self.piece = None

    def _meet(self, given: Loose, position: int, several: bool) -> int:
        """Checks an index that is new or odd. An unusable one stands for the choice's position."""
        expected = self.asked.choices
        index = position
        if isinstance(given, int | float) and not isinstance(given, bool) and given >= 0 and given % 1 == 0:
            index = int(bounded(given))
            if expected is not None and index >= expected:
                self.findings.fire(CHOICE_INDEX, f"An index is not below the {expected} choices asked for.")
        elif given is not None or several or (expected or 1) > 1:
            self.findings.fire(CHOICE_INDEX, "An index is missing, or is not a whole number from 0 up.")
        if index not in self._choices and self.track_one_more():
            choice = Choice(self, index)
            if self.allowance.take(choice.window_bytes):
                self._choices[index] = choice
                self._unfinished += 1
                self._absent -= index < (expected or 0)
            else:
                self.findings.skipped_events = True
        return index

    def _update(self, choice: Choice, update: _ChoiceDelta, whole: bool) -> Pieces:
        if choice is not self._latest:
            self._latest = choice
            self._written.add(choice)
        count = 0
        for piece in self._content(choice, update, whole):
            count += 1
            yield piece
        if self._lacks_logprobs and _ANY_NUMBER.search(update.logprobs):
            self._lacks_logprobs = False
        if count:
            choice.has_output = True
            # Without the request, any text of a completion might be an echo.
            self.generated |= (self.asked.readable or self.dialect == "chat") and not self.asked.echo
            if choice.reason:
                self.findings.fire(FINISH_DUPLICATE)
        if update.finish_reason:
            self._unfinished -= choice.reason is None
            yield from choice.finish(update.finish_reason)
        elif count == 1 and not choice.reason:
            self.piece = piece

    def _content(self, choice: Choice, update: _ChoiceDelta, whole: bool) -> Iterator[Piece]:
        if update.text:
            yield self._text(choice, update.text)

    def _text(self, choice: Choice, text: str) -> Piece:
        self._has_text = True
        return text, choice.follower()


class ChatReader(CompletionsReader):
    dialect = "chat"

    def _content(self, choice: Choice, update: _ChoiceDelta, whole: bool) -> Iterator[Piece]:
        delta = update.message if whole else update.delta
        if delta is None:
            return
        if delta.role:
            choice.has_role = True
        if thought := delta.reasoning or delta.reasoning_content:
            yield _thought(choice, thought)
        if isinstance(delta.content, list):
            yield from self._parts(choice, delta.content)
        elif delta.content:
            yield self._text(choice, delta.content)
        if delta.tool_calls:
            calls = choice.calls = choice.calls or Calls(self, choice.output)
            yield from filter(None, (calls.add(call, whole=whole) for call in delta.tool_calls))
        rare = delta.refusal or delta.reasoning_details or delta.images or delta.audio or delta.function_call
        if rare and _note_other_output(delta, choice.output):
            yield OTHER_OUTPUT

    def _parts(self, choice: Choice, parts: list[_Part]) -> Iterator[Piece]:
        said = [part for part in parts if part.type not in _THOUGHT_PARTS]
        if thought := _text_of([part for part in parts if part.type in _THOUGHT_PARTS]):
            yield _thought(choice, thought)
        if text := _text_of(said):
            yield self._text(choice, text)
        if any(part.text != "" for part in parts):
            choice.output.has_other |= any(part.text is None for part in said)
            choice.output.is_refusal |= any(part.type == "refusal" for part in said)
            yield OTHER_OUTPUT
