"""Tool calls, put together from their deltas."""

import msgspec

from proxy.observe.budget import Work, bounded
from proxy.observe.decoding import Anything, Loose, Shape, decode_or_none, is_null
from proxy.observe.output import ModelOutput
from proxy.observe.reader import OTHER_OUTPUT, Piece, Reader
from proxy.observe.rules import TOOL_HEADER_MISSING, TOOL_INDEX_REUSED
from proxy.observe.text import JsonText

_MAX_NAME_CHARACTERS = 256


class Function(Shape):
    """The `function` object of a tool call."""

    name: str | None = None
    arguments: Anything = None


class _Caller(Shape):
    type: Loose = None


_CALLER = msgspec.json.Decoder(_Caller)


def is_program(caller: msgspec.Raw) -> bool:
    """Whether a call came from a program that the model wrote. No tokens are generated for such a call."""
    named = None if is_null(caller) else decode_or_none(_CALLER, caller)
    return named is not None and named.type not in (None, "direct")


class CallDelta(Shape):
    index: Loose = None
    id: str | int | None = None
    type: Loose = None
    function: Function | None = None
    custom: Function | None = None


class _Call:
    """What one tool call's deltas have given so far."""

    __slots__ = ("arguments", "has_arguments", "has_odd_arguments", "id", "joined_name", "last_name")

    def __init__(self, reader: Reader) -> None:
        self.id = 0
        """A hash, as `last_name` is."""
        # Some servers send a name in pieces, and others repeat it in every delta.
        self.joined_name = ""
        self.last_name = 0
        self.arguments = JsonText(reader)
        self.has_arguments = self.has_odd_arguments = False


class Calls:
    """The calls of one chat choice."""

    __slots__ = ("_by_index", "_made", "_output", "_reader")

    def __init__(self, reader: Reader, output: ModelOutput) -> None:
        self._reader = reader
        self._output = output
        self._by_index: dict[int | float, _Call] = {}
        self._made: list[_Call] = []

    def add(self, delta: CallDelta, *, whole: bool) -> Piece | None:
        """Returns None for a delta that holds nothing."""
        function = delta.function or delta.custom or Function()
        call_id = hash(str(delta.id)) if delta.id else 0
        if not (call_id or function.name or function.arguments):
            return None
        is_builtin = delta.type not in (None, "", "function", "custom")
        self._output.note_call(on_server=is_builtin or self._reader.asked.has_server_tool)
        index = bounded(delta.index) if isinstance(delta.index, int | float) else None
        if index is None and not whole:
            self._reader.findings.fire(TOOL_HEADER_MISSING, "A tool call's delta has no index.")
        # Without an index, a delta continues the last call unless its id is new.
        call = (self._made[-1] if self._made else None) if index is None else self._by_index.get(index)
        if call and call.id and call_id and call.id != call_id:
            if index is not None and not whole:
                self._reader.findings.fire(TOOL_INDEX_REUSED)
            call = None
        if call is None or whole:
            if not self._reader.track_one_more():
                return OTHER_OUTPUT
            call = _Call(self._reader)
            self._made.append(call)
            if index is not None:
                self._by_index[index] = call
        if call_id and not call.id:
            call.id = call_id
            self._output.check_id(call_id)
        if function.name:
            call.joined_name = (call.joined_name + function.name)[:_MAX_NAME_CHARACTERS]
            call.last_name = hash(function.name)
        if function.arguments:
            call.has_arguments = True
        if not isinstance(function.arguments, str):
            call.has_odd_arguments |= function.arguments is not None
            return OTHER_OUTPUT
        return function.arguments, call.arguments

    def end(self, reason: str) -> Work[None]:
        findings = self._reader.findings
        for call in self._made:
            if not (call.id and call.joined_name):
                findings.fire(TOOL_HEADER_MISSING)
            names = hash(call.joined_name), call.last_name
            # Until the arguments begin, a limit may have cut the name.
            if call.joined_name and (reason != "length" or call.has_arguments):
                self._output.check_name(*names)
            self._output.check_arguments(arguments := call.arguments.take(), *names)
            if call.has_odd_arguments:
                self._output.note_bad_arguments()
            yield len(arguments or b"")
        if reason != "length":
            self._output.blame_arguments()
