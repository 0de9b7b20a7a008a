"""What one choice or message says, and the rules about it that all dialects share."""

from proxy.observe import loops
from proxy.observe.reader import Reader
from proxy.observe.rules import (
    JSON_INVALID,
    OUTPUT_LOOP,
    REASONING_ONLY,
    TOOL_CHOICE_IGNORED,
    TOOL_FINISH_MISMATCH,
    TOOL_MARKUP_LEAKED,
    TOOL_UNKNOWN,
)
from proxy.observe.text import Text

# Finish reasons, in the words of all four dialects.
_BY_ITSELF = frozenset({"stop", "end_turn", "completed"})
_FOR_A_CALL = frozenset({"tool_calls", "tool_use"})
_CUT_OFF = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "incomplete", "cancelled"}
)
# In Messages, vLLM gives no reason where chat has `repetition`.
_MAY_HIDE_A_LOOP = ("content_filter", "")


class Output:
    __slots__ = (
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
        self._is_over = self._has_client_call = False
        self.has_call = self.has_server_call = self.is_refusal = False
        self.has_other = False
        """It has output that is not followed here, such as audio."""
        reader.outputs.append(self)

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

    def is_in_loop(self, characters: int) -> bool:
        latest = None if self._is_over or self._reader.asked.ignores_eos else self._latest
        return latest is not None and latest.ends_in_loop(characters)

    def cut(self) -> None:
        """It did not stop by itself."""
        if self.is_in_loop(loops.FOUND_CHARACTERS):
            self._reader.findings.fire(OUTPUT_LOOP)
        self._is_over = True

    def finish(self, reason: str, *, lists_output: bool = True) -> None:
        """Without `lists_output`, the answer's last word on what it holds is missing."""
        asked, findings = self._reader.asked, self._reader.findings
        if self._is_over:
            return
        if reason in _CUT_OFF or self._reader.error:
            # A working parser, too, leaves the markup of a call that max_tokens cut.
            self.cut()
            return
        if reason in _MAY_HIDE_A_LOOP:
            self.cut()
        self._is_over = True
        if reason == "repetition" and not asked.ignores_eos:
            findings.fire(OUTPUT_LOOP, "The engine ended the answer because it repeats itself.")
        self._check_calls(reason)
        if reason not in _BY_ITSELF or self.has_call or self.is_refusal or not asked.readable:
            return
        if asked.requires_call and lists_output:
            findings.fire(TOOL_CHOICE_IGNORED)
        if asked.may_stop_at_once or self.has_other:
            return
        if self._reasoning and not self._reasoning.is_blank and not self.has_text:
            findings.fire(REASONING_ONLY)
        elif self._text and self._text.json and not self._text.json.is_json():
            findings.fire(JSON_INVALID)

    def _check_calls(self, reason: str) -> None:
        asked, findings = self._reader.asked, self._reader.findings
        if reason in _FOR_A_CALL and not self.has_call:
            findings.fire(TOOL_FINISH_MISMATCH, f"The reason is `{reason}`, and there was no call.")
        is_free = asked.readable and not asked.forces_tool and not self.has_server_call
        if reason in ("stop", "end_turn") and self._has_client_call and is_free:
            findings.fire(TOOL_FINISH_MISMATCH, f"Calls were made, and the reason is `{reason}`.")
        if not self.has_call and any(text and text.has_markup for text in (self._text, self._reasoning)):
            findings.fire(TOOL_MARKUP_LEAKED)
