"""OpenAI's chat and completions dialects: answers made of choices."""

import re

import msgspec

from proxy.observe.asked import Asked, Dialect
from proxy.observe.budget import MAX_ENTRIES, Allowance, bounded
from proxy.observe.choice import Choice
from proxy.observe.decoding import NULL, Loose, OversizedError, Shape, decode
from proxy.observe.findings import Findings
from proxy.observe.output import Output
from proxy.observe.reader import Envelope, Piece, Reader, Usage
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
    return len(choices) + sum(len(delta.tool_calls or ()) for delta in deltas)


def _note_other_output(delta: _Delta, output: Output) -> bool:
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
    if not isinstance(thought, str):
        return "", None
    (reasoning := choice.output.reasoning()).add(thought)
    return thought, reasoning


class CompletionsReader(Reader):
    dialect: Dialect | None = "completions"

    def __init__(self, asked: Asked, findings: Findings, allowance: Allowance) -> None:
        super().__init__(asked, findings, allowance)
        self._choices: dict[int, Choice] = {}
        self._id: str | int | None = None
        self._lacks_logprobs = asked.logprobs_flag if self.dialect == "chat" else asked.logprobs_count
        self._has_text = False
        self._has_choices_key = False

    @property
    def finish_reasons(self) -> list[str]:
        return [choice.reason for _, choice in sorted(self._choices.items()) if choice.reason]

    @property
    def finished(self) -> bool:
        return bool(self._choices) and not self._unfinished() and not self._absent()

    @property
    def width(self) -> int:
        return len(self._choices) or 1

    def event(self, name: bytes, data: bytes) -> bool:
        return self._read(data, whole=False)

    def whole(self, data: bytes) -> None:
        self._read(data, whole=True)

    def end(self, *, streamed: bool, saw_done: bool) -> None:
        findings = self.findings
        if not (streamed or self._has_choices_key):
            self.note_no_answer()
            return
        if not streamed:
            findings.spared = FINISH_MISSING  # the body is whole, so nothing of the answer was lost
        unfinished, absent = self._unfinished(), self._absent()
        if not self._choices:
            findings.fire(FINISH_MISSING, "The answer ended cleanly, and no choice had appeared.")
        elif unfinished:
            findings.fire(FINISH_MISSING, f"The answer ended cleanly with choice {unfinished[0]} unfinished.")
        if self._choices and absent:
            findings.fire(CHOICE_MISSING, f"{absent} of {self.asked.choices} choices never appeared.")
        if streamed and not saw_done and self.finished:
            findings.fire(DONE_MISSING)
        if self.asked.include_usage and self.input_tokens is None and self.output_tokens is None:
            findings.fire(USAGE_MISSING)
        if self._lacks_logprobs and self._has_text and self.generated:
            findings.fire(LOGPROBS_MISSING)
        super().end(streamed=streamed, saw_done=saw_done)

    def close(self) -> None:
        super().close()
        self._choices.clear()

    def _unfinished(self) -> list[int]:
        return [index for index, choice in self._choices.items() if choice.reason is None]

    def _absent(self) -> int:
        expected = self.asked.choices or 0
        return expected - sum(index < expected for index in self._choices)

    def _read(self, data: bytes, *, whole: bool) -> bool:
        chunk = decode(_CHUNK, data)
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
            return False
        if len(data) > MAX_ENTRIES and _entries(chunk.choices) > MAX_ENTRIES:
            raise OversizedError
        self._has_choices_key = True
        several = len(chunk.choices) > 1
        output = False
        for position, update in enumerate(chunk.choices):
            index = update.index
            if type(index) is not int or index not in self._choices:
                index = self._meet(index, position, several)
            if choice := self._choices.get(index):
                output |= self._update(choice, update, whole)
        # The shortcut would not move the place of the last usage.
        if several or chunk.usage:
            self.piece = None
        return output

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
            else:
                self.findings.skipped_events = True
        return index

    def _update(self, choice: Choice, update: _ChoiceDelta, whole: bool) -> bool:
        pieces = self._content(choice, update, whole)
        if self._lacks_logprobs and _ANY_NUMBER.search(update.logprobs):
            self._lacks_logprobs = False
        if pieces:
            choice.has_output = True
            if choice.reason:
                self.findings.fire(FINISH_DUPLICATE)
        if update.finish_reason:
            choice.finish(update.finish_reason)
        elif len(pieces) == 1 and not choice.reason:
            self.piece = pieces[0]
        return bool(pieces)

    def _content(self, choice: Choice, update: _ChoiceDelta, whole: bool) -> list[Piece]:
        if not update.text:
            return []
        # Without the request, any text might be an echo.
        self.generated |= self.asked.readable and not self.asked.echo
        return [self._text(choice, update.text)]

    def _text(self, choice: Choice, text: str) -> Piece:
        self._has_text = True
        if follower := choice.follower():
            follower.add(text)
        return text, follower


class ChatReader(CompletionsReader):
    dialect = "chat"

    def _content(self, choice: Choice, update: _ChoiceDelta, whole: bool) -> list[Piece]:
        delta = update.message if whole else update.delta
        if delta is None:
            return []
        if delta.role:
            choice.has_role = True
        pieces: list[Piece] = []
        if thought := delta.reasoning or delta.reasoning_content:
            pieces.append(_thought(choice, thought))
        if isinstance(delta.content, list):
            pieces += self._parts(choice, delta.content)
        elif delta.content:
            pieces.append(self._text(choice, delta.content))
        if delta.tool_calls:
            choice.calls = choice.calls or Calls(self, choice.output)
            pieces += filter(None, [choice.calls.add(call, whole=whole) for call in delta.tool_calls])
        rare = delta.refusal or delta.reasoning_details or delta.images or delta.audio or delta.function_call
        if rare and _note_other_output(delta, choice.output):
            pieces.append(("", None))
        if pieces and not self.asked.echo:
            self.generated = True
        return pieces

    def _parts(self, choice: Choice, parts: list[_Part]) -> list[Piece]:
        pieces: list[Piece] = []
        said = [part for part in parts if part.type not in _THOUGHT_PARTS]
        if thought := _text_of([part for part in parts if part.type in _THOUGHT_PARTS]):
            pieces.append(_thought(choice, thought))
        if text := _text_of(said):
            pieces.append(self._text(choice, text))
        if any(part.text != "" for part in parts):
            choice.output.has_other |= any(part.text is None for part in said)
            choice.output.is_refusal |= any(part.type == "refusal" for part in said)
            pieces.append(("", None))
        return pieces
