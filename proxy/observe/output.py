"""What one choice or message says, and the rules about it that all dialects share."""

from collections.abc import Container
from typing import TypeVar

import msgspec

from proxy.observe.asked import Asked
from proxy.observe.budget import MAX_ENTRIES, Allowance, Work
from proxy.observe.decoding import Anything, JsonBytes, MalformedError, decode, is_json
from proxy.observe.findings import Finding, Findings, Rule
from proxy.observe.reader import ENVELOPE, Envelope, Reader
from proxy.observe.rules import (
    JSON_INVALID,
    OUTPUT_LOOP,
    REASONING_ONLY,
    SCHEMA_MISMATCH,
    TOOL_ARGS_INVALID,
    TOOL_CHOICE_IGNORED,
    TOOL_FINISH_MISMATCH,
    TOOL_ID_DUPLICATE,
    TOOL_MARKUP_LEAKED,
    TOOL_UNKNOWN,
)
from proxy.observe.text import FOUND_LOOP_CHARACTERS, MAX_JSON_BYTES, Text

E = TypeVar("E", bound=Envelope)

# Finish reasons, in the words of all four dialects.
_BY_ITSELF = frozenset({"stop", "end_turn", "completed"})
_FOR_A_CALL = frozenset({"tool_calls", "tool_use"})
_CUT_OFF = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "incomplete", "cancelled"}
)


class ModelOutput:
    __slots__ = (
        "_argument_faults",
        "_call_ids",
        "_has_client_call",
        "_is_over",
        "_latest",
        "_reader",
        "_reasoning",
        "_text",
        "has_call",
        "has_other",
        "has_server_call",
        "is_refusal",
    )

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._text: Text | None = None
        self._reasoning: Text | None = None
        self._latest: Text | None = None
        """Only what was being written at the end can have been left in a loop."""
        self._call_ids: set[int] | None = None
        self._argument_faults: tuple[Finding, ...] = ()
        self._is_over = self._has_client_call = False
        self.has_call = self.has_server_call = self.is_refusal = False
        self.has_other = False
        """It has output that is not followed here, such as audio."""

    def text(self) -> Text:
        """Where the text that comes next is to be added."""
        text = self._text = self._latest = self._text or Text(self._reader, is_reasoning=False)
        return text

    def reasoning(self) -> Text:
        text = self._reasoning = self._latest = self._reasoning or Text(self._reader, is_reasoning=True)
        return text

    @property
    def has_text(self) -> bool:
        return self._text is not None and not self._text.is_blank

    @property
    def json_bytes(self) -> int:
        """How much `finish` may have to check."""
        return self._text.json.size if self._text and self._text.json else 0

    def begin_message(self) -> None:
        """Of several messages, only the last one need be the JSON that was asked for."""
        if self._text and self._text.json:
            self._text.json.clear()

    def note_call(self, *, by_program: bool = False, on_server: bool = False) -> None:
        self._latest, self.has_call = None, True
        self.has_server_call |= on_server
        self._has_client_call |= not (on_server or by_program)
        self._reader.has_call_by_program |= by_program

    def check_name(self, *hashes: int) -> None:
        """Of each way in which one call's name can be read."""
        if (known := self._reader.asked.tool_names) and known.isdisjoint(hashes):
            self._reader.findings.fire(TOOL_UNKNOWN)

    def check_id(self, hashed: int) -> None:
        """Once for each call."""
        ids = self._call_ids = self._call_ids or set()
        if hashed in ids:
            self._reader.findings.fire(TOOL_ID_DUPLICATE)
        elif len(ids) < MAX_ENTRIES:
            ids.add(hashed)

    def check_arguments(self, arguments: Anything | bytes, *names: int) -> None:
        """They must be a string that holds a JSON object, unless there are none."""
        if not isinstance(arguments, str | bytes):
            if arguments is not None:
                self.note_bad_arguments()
            return
        text = (arguments.encode() if isinstance(arguments, str) else arguments).strip()
        if text in (b"", b"null") or len(text) > MAX_JSON_BYTES:
            return
        schema = next(filter(None, map(self._reader.asked.tool_schemas.get, names)), None)
        if not (text.startswith(b"{") and is_json(text)):
            self.note_bad_arguments()
        elif schema and (keyword := self._reader.checker.broken_keyword(text, schema)):
            self.note_bad_arguments(SCHEMA_MISMATCH, f"A call's arguments break `{keyword}` in its schema.")

    def note_bad_arguments(self, rule: Rule = TOOL_ARGS_INVALID, detail: str = "") -> None:
        if all(fault.rule is not rule for fault in self._argument_faults):
            self._argument_faults += (Finding(rule, *self._reader.findings.place, detail),)

    def blame_arguments(self) -> None:
        """Their faults count only once it is known that no limit cut them."""
        for fault in self._argument_faults:
            self._reader.findings.fire(fault.rule, fault.message, (fault.event, fault.offset))

    def is_in_loop(self, characters: int) -> bool:
        latest = None if self._is_over or self._reader.asked.ignores_eos else self._latest
        return latest is not None and latest.ends_in_loop(characters)

    def cut(self) -> None:
        """It did not stop by itself."""
        if self.is_in_loop(FOUND_LOOP_CHARACTERS):
            self._reader.findings.fire(OUTPUT_LOOP)
        self._is_over = True

    def finish(self, reason: str, *, lists_output: bool = True, streamed_call: bool = True) -> None:
        """The options are for the closing object of Responses, which may list no output at all, or list a
        call that the stream did not have."""
        asked, findings = self._reader.asked, self._reader.findings
        if self._is_over:
            return
        if not (self.has_call or self.has_other or self.is_refusal):
            self._reader.looks_broken |= self._latest is None or self._latest.is_dull
        if reason in _CUT_OFF or self._reader.error or self._reader.aborted:
            # A working parser, too, leaves the markup of a call that max_tokens cut.
            self.cut()
            return
        if reason == "content_filter":
            self.cut()
        self._is_over = True
        if reason == "repetition" and not asked.ignores_eos:
            findings.fire(OUTPUT_LOOP, "The engine ended the answer because it repeats itself.")
        self._check_calls(reason)
        texts, may_leak = (
            (self._text, self._reasoning),
            asked.offers_tools and not (self.has_call and streamed_call),
        )
        if may_leak and any(text and text.has_markup for text in texts):
            findings.fire(TOOL_MARKUP_LEAKED)
        if reason not in _BY_ITSELF or self.has_call or self.is_refusal or not asked.readable:
            return
        if asked.requires_call and lists_output and not asked.may_stop_at_once:
            findings.fire(TOOL_CHOICE_IGNORED)
        if self.has_other:
            return
        if self._reasoning and not self._reasoning.is_blank and not self.has_text:
            if not (asked.may_stop_at_once or self._reader.is_at_limit):
                findings.fire(REASONING_ONLY)
        elif self._text and self._text.json and (written := self._text.json.take()):
            self._check_json(written)

    def _check_json(self, text: bytes) -> None:
        asked, findings = self._reader.asked, self._reader.findings
        if not is_json(text):
            if not asked.may_stop_at_once:
                findings.fire(JSON_INVALID)
        elif asked.json_schema and (keyword := self._reader.checker.broken_keyword(text, asked.json_schema)):
            findings.fire(SCHEMA_MISMATCH, f"The JSON text breaks `{keyword}` in its schema.")

    def _check_calls(self, reason: str) -> None:
        asked, findings = self._reader.asked, self._reader.findings
        if reason in _FOR_A_CALL and not self.has_call:
            findings.fire(TOOL_FINISH_MISMATCH, f"The reason is `{reason}`, and there was no call.")
        is_free = asked.readable and not asked.forces_tool and not self.has_server_call
        if reason in ("stop", "end_turn") and self._has_client_call and is_free:
            findings.fire(TOOL_FINISH_MISMATCH, f"Calls were made, and the reason is `{reason}`.")


class OneOutputReader(Reader):
    """The base of Responses and Messages, whose answers have one output, and whose events have types."""

    names_events = True

    def __init__(self, asked: Asked, findings: Findings, allowance: Allowance) -> None:
        super().__init__(asked, findings, allowance)
        self._output = ModelOutput(self)
        self._opened = False
        self._reason: str | None = None

    @property
    def finish_reasons(self) -> list[str]:
        return [self._reason] if self._reason else []

    def is_in_loop(self, characters: int) -> bool:
        return self._output.is_in_loop(characters)

    def cut(self) -> None:
        self._output.cut()

    def close(self) -> None:
        super().close()
        del self._output

    def _decode(
        self, decoder: "msgspec.json.Decoder[E]", data: JsonBytes, known_types: Container[str]
    ) -> Work[E | None]:
        """None for an error, and for an event of an unknown type, since those may have any shape."""
        try:
            event = decode(decoder, data)
        except MalformedError:
            yield len(data)
            envelope = decode(ENVELOPE, data)
            yield len(data)
            if self.check_error(envelope, data) or str(envelope.type) not in known_types:
                return None
            raise
        yield len(data)
        return None if self.check_error(event, data) else event
