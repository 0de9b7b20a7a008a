"""Picks the reader for an answer."""

import msgspec

from proxy.observe import messages
from proxy.observe.asked import Dialect
from proxy.observe.chat import ChatReader, CompletionsReader
from proxy.observe.decoding import NULL, JsonBytes, Shape, decode_or_none
from proxy.observe.reader import Envelope, Reader
from proxy.observe.responses import ResponsesReader

READERS: dict[Dialect | None, type[Reader]] = {
    "chat": ChatReader,
    "completions": CompletionsReader,
    "responses": ResponsesReader,
    "messages": messages.MessagesReader,
    None: Reader,
}


class _ChoiceKeys(Shape):
    """The keys of a choice that tell chat from completions."""

    delta: msgspec.Raw = NULL
    message: msgspec.Raw = NULL
    text: msgspec.Raw = NULL


class Clues(Envelope):
    """The keys of an event or body that give away its dialect."""

    choices: list[_ChoiceKeys] | None = None

    @property
    def is_speech(self) -> bool:
        """A transcription's events have deltas as chat's do, but follow none of its rules."""
        return str(self.object).startswith(("transcription", "translation"))

    @property
    def dialect(self) -> Dialect | None:
        kind, what = str(self.type), str(self.object)
        first = self.choices[0] if self.choices else _ChoiceKeys()
        if what.startswith("chat.completion") or first.delta is not NULL or first.message is not NULL:
            return "chat"
        if what == "text_completion" or first.text is not NULL:
            return "completions"
        if kind.startswith("response.") or what == "response":
            return "responses"
        return "messages" if kind in messages.KNOWN_TYPES or kind == "message" else None


_CLUES = msgspec.json.Decoder(Clues)


def clues_in(data: JsonBytes) -> Clues | None:
    return decode_or_none(_CLUES, data)
