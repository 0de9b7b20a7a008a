"""What the four dialects share: errors, usage, and the rules about both."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import msgspec

from proxy.observe.asked import Asked, Dialect
from proxy.observe.budget import STEP_BYTES, TURN_BYTES, Allowance, Work
from proxy.observe.decoding import NULL, AnyList, Anything, JsonBytes, Loose, Shape, decode_or_none
from proxy.observe.findings import Findings
from proxy.observe.rules import BAD_EVENT, ENGINE_ABORT, INBAND_ERROR, REASONING_ONLY, USAGE_INCONSISTENT
from proxy.observe.schemas import Checker

MAX_ID_CHARACTERS = 256
MAX_REASON_CHARACTERS = 64
# The rules on text take about eight times as long over a character as msgspec does.
_TEXT_COST = 8
_CHARACTERS_AT_ONCE = TURN_BYTES // _TEXT_COST
_ERROR = re.compile(b"error")
_IDENTIFIER = re.compile(r"[\w.:-]{1,64}", re.ASCII)
# The types of error that Anthropic's API sends with a 4xx.
_CALLERS_MISTAKES = frozenset(
    {
        *("invalid_request_error", "authentication_error", "billing_error", "permission_error"),
        *("not_found_error", "request_too_large", "rate_limit_error"),
    }
)


class TokenDetails(Shape):
    cached_tokens: Loose = None


class Usage(Shape):
    prompt_tokens: Loose = None
    completion_tokens: Loose = None
    input_tokens: Loose = None
    output_tokens: Loose = None
    total_tokens: Loose = None
    cache_read_input_tokens: Loose = None
    cache_creation_input_tokens: Loose = None
    prompt_tokens_details: TokenDetails | None = None
    input_tokens_details: TokenDetails | None = None


class Envelope(Shape):
    """The keys by which any event can say that it is an error."""

    error: msgspec.Raw = NULL
    object: Loose = None
    type: Loose = None


@dataclass(slots=True)
class _InnerError:
    type: Anything = None
    code: Anything = None


class _ErrorFields(Shape):
    error: _InnerError | AnyList | str | int | float | bool | None = None
    type: Anything = None
    code: Anything = None


ENVELOPE = msgspec.json.Decoder(Envelope)
_ERROR_FIELDS = msgspec.json.Decoder(_ErrorFields)


@dataclass(frozen=True, slots=True)
class ReportedError:
    """The type and code of an error that the worker reported. It is not an exception."""

    type: str | None = None
    code: str | int | None = None

    @property
    def is_4xx(self) -> bool:
        return self.type in _CALLERS_MISTAKES or bool(re.fullmatch(r"4\d\d", str(self.code)))


def read_error(data: JsonBytes) -> ReportedError:
    """Keeps only what looks like an identifier: free text may quote the prompt."""
    if (outer := decode_or_none(_ERROR_FIELDS, data)) is None:
        return ReportedError()
    fields = outer.error if isinstance(outer.error, _InnerError) else outer
    kind, code = fields.type, None if isinstance(fields.code, bool) else fields.code
    return ReportedError(
        kind if isinstance(kind, str) and _IDENTIFIER.fullmatch(kind) else None,
        code if isinstance(code, str | int) and _IDENTIFIER.fullmatch(str(code)) else None,
    )


def tokens_in(*counts: Loose) -> int | None:
    """The first count that is given. One that is not a whole number is unknown."""
    for given in counts:
        if given is not None:
            count = int(given) if type(given) is float and given.is_integer() else given
            return count if type(count) is int and 0 <= count < 2**53 else None
    return None


class Follower(Protocol):
    """What must be told of generated text."""

    def add(self, text: str) -> None: ...

    def takes_at_once(self, text: str) -> bool:
        """Whether several events' text may be added as one, since no finding needs a place in it."""


Piece = tuple[str, Follower | None]
"""Generated output: its text, which may be empty, and what must be told of that."""
Pieces = Iterator[Piece | int]
"""A reader's output in order, and between the pieces what `Work` yields."""
OTHER_OUTPUT: Piece = "", None


def follow(pieces: Pieces) -> Work[bool]:
    """Gives each piece to its follower before the reader goes on. Returns whether there was any."""
    has_output, done_bytes = False, 0
    for piece in pieces:
        if isinstance(piece, int):
            done_bytes += STEP_BYTES + piece
        else:
            has_output, (text, follower) = True, piece
            if follower and len(text) <= _CHARACTERS_AT_ONCE:
                follower.add(text)
            elif follower:
                for start in range(0, len(text), _CHARACTERS_AT_ONCE):
                    follower.add(text[start : start + _CHARACTERS_AT_ONCE])
                    yield TURN_BYTES
            done_bytes += STEP_BYTES + _TEXT_COST * len(text)
        # A yield passes through every caller, so small amounts are added up first.
        if done_bytes >= TURN_BYTES // 8:
            yield done_bytes
            done_bytes = 0
    yield done_bytes
    return has_output


class Reader:
    """The base of each dialect's reader. `event` and `whole` raise what `decoding.decode` does."""

    dialect: Dialect | None = None
    names_events = False

    def __init__(self, asked: Asked, findings: Findings, allowance: Allowance) -> None:
        self.asked = asked
        self.findings = findings
        self.allowance = allowance
        self.error: ReportedError | None = None
        self.aborted = False
        self.ended = False
        """The dialect's own terminal event has come."""
        self.generated = self.has_call_by_program = False
        self.looks_broken = False
        """An output was blank, or ended in a few characters over and over. It is no finding."""
        self.response_id: str | None = None
        self.input_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.output_tokens: int | None = None
        self.token_limit = asked.sampling.get("max_tokens") if asked.sampling else None
        self.piece: Piece | None = None
        """Set by `event` if the same event with other text would need nothing done but this."""
        self._usage: tuple[Usage, tuple[int, int]] | None = None

    @property
    def finish_reasons(self) -> list[str]:
        return []

    @property
    def finished(self) -> bool:
        """Whether a client that left now would have the whole answer."""
        return self.ended

    @property
    def width(self) -> int:
        """How many choices are generated side by side."""
        return 1

    @property
    def is_at_limit(self) -> bool:
        """Some servers report an answer that their limit cut as one that stopped by itself."""
        return bool(self.token_limit and (self.output_tokens or 0) >= self.token_limit)

    @cached_property
    def checker(self) -> Checker:
        return Checker(self.findings)

    def event(self, name: bytes, data: JsonBytes) -> Pieces:
        """With no dialect, it can only be an error."""
        if _ERROR.search(data) and (envelope := decode_or_none(ENVELOPE, data)):
            yield len(data)
            self.check_error(envelope, data)

    def whole(self, data: JsonBytes) -> Pieces:
        """Reads a plain body."""
        return iter(())

    def end(self, *, streamed: bool, saw_done: bool) -> None:
        """Runs the rules about what is missing, at a clean end."""
        if self._usage and (problem := self._usage_problem(self._usage[0])):
            self.findings.fire(USAGE_INCONSISTENT, problem, self._usage[1])

    def cut(self) -> None:
        """Whatever has not finished by now did not stop by itself."""

    def is_in_loop(self, characters: int) -> bool:
        """Whether what is still being written ends in a loop of that length."""
        return False

    def close(self) -> None:
        """Drops what points back at the reader, which would wait for the garbage collector."""
        self.piece = None

    def note_no_answer(self) -> None:
        self.findings.fire(BAD_EVENT, "The body is JSON, but not an answer of this API.")

    def fail(self, data: JsonBytes) -> None:
        if self.error is None:
            self.error = read_error(data)
            self.findings.fire(INBAND_ERROR)

    def abort(self, detail: str) -> None:
        self.aborted = True
        self.findings.fire(ENGINE_ABORT, detail)

    def check_error(self, envelope: Envelope, data: JsonBytes) -> bool:
        failed = envelope.object == "error" or envelope.type == "error" or envelope.error != NULL
        if failed:
            self.fail(data)
        return failed

    def track_one_more(self) -> bool:
        if self.allowance.take_entry():
            return True
        self.findings.skipped_events = True
        return False

    def note_id(self, given: Anything) -> None:
        if not self.response_id and given and isinstance(given, str | int):
            self.response_id = str(given)[:MAX_ID_CHARACTERS]

    def note_usage(self, usage: Usage) -> None:
        given = tokens_in(usage.prompt_tokens, usage.input_tokens, self.input_tokens)
        self.input_tokens = given
        self.output_tokens = tokens_in(usage.completion_tokens, usage.output_tokens, self.output_tokens)
        details = usage.prompt_tokens_details or usage.input_tokens_details
        cached = details.cached_tokens if details else None
        self.cached_tokens = tokens_in(cached, usage.cache_read_input_tokens, self.cached_tokens)
        self._usage = usage, self.findings.place
        if self.is_at_limit:
            self.findings.found.pop(REASONING_ONLY, None)  # in chat, the usage follows the finish reason

    def _usage_problem(self, usage: Usage) -> str | None:
        given, made = self.input_tokens, self.output_tokens
        details = usage.prompt_tokens_details or usage.input_tokens_details
        cached = tokens_in(details.cached_tokens) if details else None
        total = tokens_in(usage.total_tokens)
        if total is not None and total < (given or 0) + (made or 0):
            return f"The total is {total} tokens, below {given} in and {made} out."
        if cached is not None and given is not None and cached > given:
            return f"{cached} tokens are cached, of a prompt of {given}."
        if self.has_call_by_program:
            return None
        if made == 0 and self.generated:
            return "Text was generated, but the usage counts no output token."
        if given == 0 and made:
            return f"The usage counts {made} tokens out, and none in."
        return None
