"""What the four dialects share: errors, usage, and the rules about both."""

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import msgspec

from proxy.observe.asked import Asked, Dialect
from proxy.observe.budget import Allowance
from proxy.observe.decoding import NULL, Anything, Loose, Shape, decode, decode_or_none, is_null
from proxy.observe.findings import Findings
from proxy.observe.rules import BAD_EVENT, ENGINE_ABORT, INBAND_ERROR, REASONING_ONLY, USAGE_INCONSISTENT
from proxy.observe.schemas import Checker

if TYPE_CHECKING:
    from proxy.observe.output import Output

MAX_ID_CHARACTERS = 256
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


class _ErrorFields(Envelope):
    code: Loose = None


_ENVELOPE = msgspec.json.Decoder(Envelope)
_ERROR_FIELDS = msgspec.json.Decoder(_ErrorFields)


@dataclass(frozen=True, slots=True)
class ReportedError:
    """The type and code of an error that the worker reported. It is not an exception."""

    type: str | None = None
    code: str | int | None = None

    @property
    def is_4xx(self) -> bool:
        return self.type in _CALLERS_MISTAKES or bool(re.fullmatch(r"4\d\d", str(self.code)))


def read_error(data: bytes) -> ReportedError:
    """Keeps only what looks like an identifier: free text may quote the prompt."""
    fields = decode_or_none(_ERROR_FIELDS, data)
    if fields and not is_null(fields.error):
        fields = decode_or_none(_ERROR_FIELDS, bytes(fields.error)) or fields
    if fields is None:
        return ReportedError()
    kind, code = fields.type, None if isinstance(fields.code, bool) else fields.code
    return ReportedError(
        kind if isinstance(kind, str) and _IDENTIFIER.fullmatch(kind) else None,
        code if isinstance(code, str | int) and _IDENTIFIER.fullmatch(str(code)) else None,
    )


def tokens_in(*counts: Loose) -> int | None:
    """The first count that is given. One that is not a whole number is unknown."""
    count = next((count for count in counts if count is not None), None)
    if not isinstance(count, int | float) or isinstance(count, bool):
        return None
    return int(count) if 0 <= count < 2**53 and count % 1 == 0 else None


class Follower(Protocol):
    """What must be told of generated text."""

    def add(self, text: str) -> None: ...

    def takes_at_once(self, text: str) -> bool:
        """Whether several events' text may be added as one, since no finding needs a place in it."""


Piece = tuple[str, Follower | None]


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
        self.outputs: list[Output] = []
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

    def event(self, name: bytes, data: bytes) -> bool:
        """Returns whether the event held generated output. With no dialect, it can only be an error."""
        if b"error" in data and (envelope := decode_or_none(_ENVELOPE, data)):
            self.check_error(envelope, data)
        return False

    def whole(self, data: bytes) -> None:
        """Reads a plain body."""

    def end(self, *, streamed: bool, saw_done: bool) -> None:
        """Runs the rules about what is missing, at a clean end."""
        if self._usage and (problem := self._usage_problem(self._usage[0])):
            self.findings.fire(USAGE_INCONSISTENT, problem, self._usage[1])

    def cut(self) -> None:
        """Whatever has not finished by now did not stop by itself."""
        for output in self.outputs:
            output.cut()

    def close(self) -> None:
        """Drops what points back at the reader, which would wait for the garbage collector."""
        self.piece = None
        self.outputs.clear()

    def note_no_answer(self) -> None:
        self.findings.fire(BAD_EVENT, "The body is JSON, but not an answer of this API.")

    def fail(self, data: bytes) -> None:
        if self.error is None:
            self.error = read_error(data)
            self.findings.fire(INBAND_ERROR)

    def abort(self, detail: str) -> None:
        self.aborted = True
        self.findings.fire(ENGINE_ABORT, detail)

    def check_error(self, envelope: Envelope, data: bytes) -> bool:
        failed = envelope.object == "error" or envelope.type == "error" or envelope.error != NULL
        if failed:
            self.fail(data)
        return failed

    def check_error_or_unknown(self, data: bytes, known_types: Container[str]) -> bool:
        """Whether an event that failed to decode is an error or of an unknown type, which have any shape."""
        envelope = decode(_ENVELOPE, data)
        return self.check_error(envelope, data) or str(envelope.type) not in known_types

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
