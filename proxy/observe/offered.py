"""The tools and the format of the answer that a request asks for, in any dialect's words."""

import msgspec

from proxy.observe.decoding import NULL, Loose, Shape, decode_or_none, is_null

MAX_TOOLS_BYTES = 4 * 1024 * 1024
MAX_TOOLS_OBJECTS = 100_000
MAX_SCHEMAS_BYTES = 256 * 1024
"""Schemas are kept, unparsed, for as long as their request runs."""
_MAX_TOOLS = 4096


class _Allowed(Shape):
    mode: Loose = None


class _Function(Shape):
    name: Loose = None
    parameters: msgspec.Raw = NULL


class _Tool(_Function):
    type: Loose = None
    function: _Function | None = None
    namespace: Loose = None
    input_schema: msgspec.Raw = NULL


class ToolChoice(_Allowed):
    type: Loose = None
    allowed_tools: _Allowed | None = None
    function: Shape | None = None

    @property
    def is_forcing(self) -> bool:
        if self.type == "allowed_tools":
            return (self.allowed_tools or self).mode == "required"
        return self.type not in (None, "auto", "none") or (self.type is None and self.function is not None)


class _Kind(Shape):
    type: Loose = None
    schema: msgspec.Raw = NULL


class Format(_Kind):
    """`response_format` and `output_format`, or `text` and `output_config`, which hold one."""

    format: _Kind | None = None
    json_schema: _Kind | None = None
    json: msgspec.Raw = NULL
    json_object: Loose = None

    @property
    def is_json(self) -> bool:
        is_vllms = not is_null(self.json) or self.json_object is True  # in `structured_outputs`
        return is_vllms or (self.format or self).type in ("json_object", "json_schema")

    @property
    def written_schema(self) -> bytes:
        """Empty if there is none to keep."""
        kind = self.format or self
        raw = (self.json_schema or kind).schema if kind.type == "json_schema" else self.json
        if is_null(raw) or len(raw) > MAX_SCHEMAS_BYTES:
            return b""
        # vLLM also takes a string that holds the schema.
        quoted = decode_or_none(_STRING, bytes(raw))
        return quoted.encode() if quoted else bytes(raw)


TOOLS = msgspec.json.Decoder(list[_Tool])
TOOL_CHOICE = msgspec.json.Decoder(str | ToolChoice)
FORMAT = msgspec.json.Decoder(Format)
_STRING = msgspec.json.Decoder(str)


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
        (tool.type in (None, "function") or not is_null(tool.input_schema)) and not tool.namespace
        for tool in tools
    )
    return (
        frozenset(map(hash, names)) if are_plain and all(type(name) is str for name in names) else frozenset()
    )


def schemas_of(tools: list[_Tool]) -> dict[int, bytes]:
    """The schema of each tool's arguments, by the hash of its name."""
    schemas: dict[int, bytes] = {}
    room = MAX_SCHEMAS_BYTES
    for tool in tools[:_MAX_TOOLS]:
        function = tool.function or tool
        raw = tool.input_schema if function.parameters is NULL else function.parameters
        if isinstance(function.name, str):
            name = hash(function.name)
            # Of two tools with one name, a call may mean either.
            schemas[name] = schema = bytes(raw) if len(raw) <= room and name not in schemas else b""
            room -= len(schema)
    return schemas
