"""Tool calls, put together from their deltas."""

from proxy.observe.budget import bounded
from proxy.observe.decoding import Loose, Shape, is_json
from proxy.observe.reader import Piece, Reader
from proxy.observe.rules import TOOL_ARGS_INVALID, TOOL_HEADER_MISSING, TOOL_INDEX_REUSED

MAX_ARGUMENT_BYTES = 1024 * 1024
_MAX_ID_CHARACTERS = 128


class Function(Shape):
    """The `function` object of a tool call."""

    name: str | None = None
    arguments: str | Shape | None = None


class CallDelta(Shape):
    index: Loose = None
    id: str | int | None = None
    function: Function | None = None
    custom: Function | None = None


class Arguments:
    """A call's arguments, kept only as long as they can still be checked."""

    __slots__ = ("_reader", "_text")

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._text: bytearray | None = bytearray()

    def add(self, text: str) -> None:
        if self._text is None:
            return
        data = text.encode()
        if len(self._text) + len(data) <= MAX_ARGUMENT_BYTES and self._reader.allowance.take(len(data)):
            self._text += data
        else:
            self._let_go()

    def end(self) -> bool:
        """Returns False only for arguments that are known to be bad."""
        text = self._let_go()
        return not text.strip() or is_json(text)

    def _let_go(self) -> bytes:
        text, self._text = bytes(self._text or b""), None
        self._reader.allowance.give_back(len(text))
        return text


class _Call:
    """What one tool call's deltas have given so far."""

    __slots__ = ("arguments", "id", "named")

    def __init__(self, reader: Reader) -> None:
        self.id = ""
        self.named = False
        self.arguments = Arguments(reader)


class Calls:
    """The calls of one chat choice."""

    __slots__ = ("_by_index", "_reader", "made")

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._by_index: dict[int | float, _Call] = {}
        self.made: list[_Call] = []

    def add(self, delta: CallDelta, *, whole: bool) -> Piece | None:
        """Returns None for a delta that holds nothing."""
        function = delta.function or delta.custom or Function()
        call_id = str(delta.id or "")[:_MAX_ID_CHARACTERS]
        if not (call_id or function.name or function.arguments):
            return None
        index = bounded(delta.index) if isinstance(delta.index, int | float) else None
        # Without an index, a delta continues the last call unless its id is new.
        call = (self.made[-1] if self.made else None) if index is None else self._by_index.get(index)
        if call and call.id and call_id and call.id != call_id:
            if index is not None and not whole:
                self._reader.findings.fire(TOOL_INDEX_REUSED)
            call = None
        if call is None or whole:
            if not self._reader.track_one_more():
                return "", None
            call = _Call(self._reader)
            self.made.append(call)
            if index is not None:
                self._by_index[index] = call
        call.id = call.id or call_id
        call.named |= bool(function.name)
        if not isinstance(function.arguments, str):
            return "", None
        call.arguments.add(function.arguments)
        return function.arguments, call.arguments.add

    def end(self, reason: str) -> None:
        for call in self.made:
            if not (call.id and call.named):
                self._reader.findings.fire(TOOL_HEADER_MISSING)
            if not call.arguments.end() and reason != "length":
                self._reader.findings.fire(TOOL_ARGS_INVALID)
