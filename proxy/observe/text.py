"""Follows generated text in bounded memory, and fires the rules that one character or tag decides."""

import re

from proxy.observe import markup
from proxy.observe.reader import Reader
from proxy.observe.rules import REASONING_LEAKED, TEMPLATE_TOKEN_LEAKED, TEXT_GARBLED

_MAX_UNIT_CHARACTERS = 256
_MIN_REPEATS = 8
FOUND_LOOP_CHARACTERS = 256
"""A loop that has run this far is a finding."""
STOPPED_LOOP_CHARACTERS = 4096
"""STOP_LOOPS ends a stream whose loop has run this far."""
_PROBE_CHARACTERS = 32
MAX_JSON_BYTES = 1024 * 1024
REPLACEMENT = "\ufffd"
BPE_SPACE = "\u0120"
"""What a byte-level tokenizer's vocabulary has for a space."""
_GARBLED_FROM = 3
_BETWEEN_LETTERS = re.compile(rf"{BPE_SPACE}(?<=[^\W\d_{BPE_SPACE}].)(?=[^\W\d_{BPE_SPACE}])")
_THINK_TAG = re.compile("<(/?)think>")
_TAG_CHARACTERS = len("</think>")
# New text is joined to the kept end only now and then, since that copies the end.
_NEW_CHARACTERS = 256
_END_BYTES = 4 * (STOPPED_LOOP_CHARACTERS + _NEW_CHARACTERS)


def ends_in_loop(text: str, characters: int) -> bool:
    """Whether at least that much of its end is one short unit, over and over."""
    size = len(text)
    if size < characters:
        return False
    # A unit's length is a distance at which the text's last characters come again. Prose has none.
    probe, earliest = text[-_PROBE_CHARACTERS:], max(0, size - _PROBE_CHARACTERS - _MAX_UNIT_CHARACTERS)
    end = size - 1
    while (at := text.rfind(probe, earliest, end)) >= 0:
        unit = size - _PROBE_CHARACTERS - at
        run = max(characters, unit * _MIN_REPEATS)
        if run <= size and text.endswith(text[size - run : size - unit]):
            return True
        end = at + _PROBE_CHARACTERS - 1
    return False


class JsonText:
    """Text that should be JSON, kept only as long as it can still be checked."""

    __slots__ = ("_reader", "_text")

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._text: bytearray | None = bytearray()

    @property
    def size(self) -> int:
        return len(self._text or b"")

    def takes_at_once(self, text: str) -> bool:
        return True

    def add(self, text: str) -> None:
        if self._text is None:
            return
        data = text.encode()
        if len(self._text) + len(data) <= MAX_JSON_BYTES and self._reader.allowance.take(len(data)):
            self._text += data
        else:
            self.take()
            self._reader.findings.skipped_text = True

    def clear(self) -> None:
        self.take()
        self._text = bytearray()

    def take(self) -> bytes | None:
        """Lets the text go. None if it was too long to keep."""
        text, self._text = self._text, None
        if text is None:
            return None
        self._reader.allowance.give_back(len(text))
        return bytes(text)


class Text:
    """The text or the reasoning of one choice. Only its end is kept."""

    __slots__ = (
        "_after_bpe_space",
        "_after_turn_end",
        "_bpe_spaces_left",
        "_end",
        "_has_markup",
        "_kept_characters",
        "_new",
        "_reader",
        "_replacements_left",
        "_watches_tags",
        "_watches_turns",
        "is_blank",
        "json",
    )

    def __init__(self, reader: Reader, *, is_reasoning: bool) -> None:
        asked = reader.asked
        is_judged = asked.readable and not is_reasoning
        self._reader = reader
        self._new = self._end = ""
        self._kept_characters = 0
        self._has_markup = self._after_bpe_space = self._after_turn_end = False
        # A model rightly repeats what its request holds.
        self._replacements_left = _GARBLED_FROM if is_judged and not asked.has_replacement else 0
        self._bpe_spaces_left = _GARBLED_FROM if is_judged and not asked.has_bpe_space else 0
        self._watches_tags = is_judged and not asked.has_think_tag
        self._watches_turns = is_judged and not asked.may_show_turns
        self.is_blank = True
        self.json = JsonText(reader) if is_judged and asked.wants_json else None

    def takes_at_once(self, text: str) -> bool:
        """Whether no rule could fire inside this text, so that it need not come event by event."""
        return not (
            (self._replacements_left and REPLACEMENT in text)
            or (self._bpe_spaces_left and (self._after_bpe_space or BPE_SPACE in text))
            or self._after_turn_end
            or (">" in text and (self._watches_tags or self._watches_turns))
        )

    def add(self, text: str) -> None:
        if not self.takes_at_once(text):
            self._inspect(text)
        if self.is_blank:
            self.is_blank = not text or text.isspace()
        if self.json:
            self.json.add(text)
        self._new += text
        if len(self._new) > _NEW_CHARACTERS:
            self._join_new()

    @property
    def is_dull(self) -> bool:
        end = (self._end[-_PROBE_CHARACTERS:] + self._new)[-_PROBE_CHARACTERS:]
        return self.is_blank or 4 * len(set(end)) <= len(end)

    @property
    def has_markup(self) -> bool:
        return self._has_markup or self._finds_markup()

    def ends_in_loop(self, characters: int) -> bool:
        if len(self._end) + len(self._new) < characters:
            return False
        end = self._end + self._new
        # A limit on tokens can cut the last character in two.
        is_cut = end.endswith(REPLACEMENT)
        return ends_in_loop(end, characters) or (is_cut and ends_in_loop(end[:-1], characters))

    def _finds_markup(self) -> bool:
        asked = self._reader.asked
        recent = self._end[-markup.LONGEST_MARKER :] + self._new
        return asked.offers_tools and markup.has_markup(recent, asked.held_tokens)

    def _join_new(self) -> None:
        self._has_markup = self.has_markup
        if not self._kept_characters:
            has_room = self._reader.allowance.take(_END_BYTES)
            self._kept_characters = STOPPED_LOOP_CHARACTERS if has_room else markup.LONGEST_TURN_CHANGE
            self._reader.findings.skipped_text |= not has_room
        self._end, self._new = (self._end + self._new)[-self._kept_characters :], ""

    def _inspect(self, text: str) -> None:
        before = (self._end[-_TAG_CHARACTERS:] + self._new)[1 - _TAG_CHARACTERS :]
        findings = self._reader.findings
        if self._replacements_left:
            self._replacements_left = max(0, self._replacements_left - text.count(REPLACEMENT))
            if not self._replacements_left:
                findings.fire(TEXT_GARBLED, "The text has three or more U+FFFD replacement characters.")
        if self._bpe_spaces_left:
            self._after_bpe_space = (text or before).endswith(BPE_SPACE)
            for _ in _BETWEEN_LETTERS.finditer(before[-2:] + text):
                self._bpe_spaces_left -= 1
                if not self._bpe_spaces_left:
                    findings.fire(TEXT_GARBLED, "The text has a tokenizer's own sign in place of spaces.")
                    break
        if self._watches_tags and (tag := _THINK_TAG.search(before + text)):
            self._watches_tags = False
            if tag[1]:
                findings.fire(REASONING_LEAKED)
        if self._watches_turns:
            self._inspect_turns(text)

    def _inspect_turns(self, text: str) -> None:
        reach = markup.LONGEST_TURN_CHANGE
        recent = (self._end[-reach:] + self._new)[-reach:] + text
        # The role that completes a change of turn has no bracket to announce it.
        self._after_turn_end = bool(markup.TURN_END.search(recent))
        if self._after_turn_end and markup.has_turn_change(recent, self._reader.asked.held_tokens):
            self._watches_turns = self._after_turn_end = False
            self._reader.findings.fire(TEMPLATE_TOKEN_LEAKED)
