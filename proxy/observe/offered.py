"""The tools and the format of the answer that a request asks for, in any dialect's words."""

import msgspec

from proxy.observe.decoding import Loose, Shape

MAX_TOOLS_BYTES = 4 * 1024 * 1024
MAX_TOOLS_OBJECTS = 100_000
_MAX_TOOLS = 4096


class _Named(Shape):
    name: Loose = None
    mode: Loose = None


class _Tool(_Named):
    type: Loose = None
    function: _Named | None = None
    namespace: Loose = None
    input_schema: Shape | None = None


class ToolChoice(_Named):
    type: Loose = None
    allowed_tools: _Named | None = None
    function: Shape | None = None

    @property
    def is_forcing(self) -> bool:
        if self.type == "allowed_tools":
            return (self.allowed_tools or self).mode == "required"
        return self.type not in (None, "auto", "none") or (self.type is None and self.function is not None)


class _Kind(Shape):
    type: Loose = None


class Format(_Kind):
    """`response_format` and `output_format`, or `text` and `output_config`, which hold one."""

    format: _Kind | None = None
    json: Loose = None
    json_object: Loose = None

    @property
    def is_json(self) -> bool:
        is_vllms = self.json is not None or self.json_object is True  # in `structured_outputs`
        return is_vllms or (self.format or self).type in ("json_object", "json_schema")


TOOLS = msgspec.json.Decoder(list[_Tool])
TOOL_CHOICE = msgspec.json.Decoder(str | ToolChoice)
FORMAT = msgspec.json.Decoder(Format)


def has_server_tool(tools: list[_Tool]) -> bool:
    return any(tool.type not in (None, "function", "custom", "namespace") for tool in tools[:_MAX_TOOLS])


def are_added_to(tools: bytes, request: bytes | bytearray) -> bool:
    """Whether a message or an input item may bring more tools. In a string, these quotes would be escaped."""
    return request.count(b'"tools"') > tools.count(b'"tools"') + 1 or b'"tool_addition"' in request


def names_of(tools: list[_Tool]) -> frozenset[int]:
    """Their hashes, so that a request cannot make this large. Empty unless every tool is a plain function."""
    if len(tools) > _MAX_TOOLS:
        return frozenset()
    names = [(tool.function or tool).name for tool in tools]
    # In Messages, `custom` is the type of a plain function.
    are_plain = all(
        (tool.type in (None, "function") or tool.input_schema) and not tool.namespace for tool in tools
    )
    return (
        frozenset(map(hash, names)) if are_plain and all(type(name) is str for name in names) else frozenset()
    )
