"""What a request asked for, as far as the rules need to know. It keeps no reference to the body."""

import re
from typing import Literal, TypeVar
from urllib.parse import parse_qs

import msgspec
from msgspec import Raw

from proxy.observe import markup, offered
from proxy.observe.decoding import NULL, Shape, is_null
from proxy.observe.document import Document, Fields, read_document

T = TypeVar("T")
Dialect = Literal["chat", "completions", "responses", "messages"]

DIALECT_BY_ROUTE: dict[str, Dialect] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}
_POOLING_ROUTES = frozenset(
    {
        *("/v1/embeddings", "/v2/embed", "/pooling", "/classify"),
        *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    }
)
ECHO_CHARACTERS = 256
STOP_END_CHARACTERS = 32
_MAX_MODEL_CHARACTERS = _MAX_USER_CHARACTERS = 256
_MAX_STOPS = 64
_MAX_ECHOES = 1024
_MAX_FIELD_BYTES = 16 * 1024
_MAX_PROMPT_LIST_BYTES = 1024 * 1024
_MAX_NUMBER_BYTES = 32
_ANY_LIST = re.compile(rb"\[")
_TOKEN_IDS = re.compile(rb"\[\s*\d")
_ANY_TOKEN_IDS = re.compile(rb"(?:\[\s*){1,2}\d")
_EMPTY_LIST = re.compile(rb"\[\s*\]")
_ESCAPED_REPLACEMENT = re.compile(rb"\\u(?:fffd|FFFD)")
# The spellings that pydantic, and so vLLM, takes for true.
_TRUE = {"1", "1.0", "on", "t", "true", "y", "yes"}
# No rule reads these: they are for whoever must reproduce an answer. Of two names for one, the later wins.
_SAMPLING = {
    **dict.fromkeys(("max_tokens", "max_output_tokens", "max_completion_tokens"), "max_tokens"),
    **{name: name for name in ("min_tokens", "n", "temperature", "top_p", "top_k", "min_p", "seed")},
    **{name: name for name in ("presence_penalty", "frequency_penalty", "repetition_penalty")},
}


class Asked(msgspec.Struct, gc=False):
    """What a request asked for. The defaults make every rule that needs the request stay silent."""

    dialect: Dialect | None = None
    any_dialect: bool = True
    """The path did not choose, so the answer's first event does."""
    readable: bool = False
    stream: bool | None = None
    model: str | None = None
    n: int = 1
    choices: int | None = None
    include_usage: bool = False
    logprobs_flag: bool = False
    logprobs_count: bool = False
    echo: bool = False
    echoes: tuple[tuple[str, int], ...] = ()
    """For each text prompt that must be echoed: how it starts, and its length."""
    may_stop_at_once: bool = False
    hidden_stops: tuple[str, ...] = ()
    """Stop strings that must not show in the text."""
    stop_ends: tuple[str, ...] = ()
    """How each of those ends."""
    offers_tools: bool = False
    forces_tool: bool = False
    requires_call: bool = False
    """It forces a call, and has tools to call."""
    has_server_tool: bool = False
    tool_names: frozenset[int] = frozenset()
    """Their hashes. It is empty if a call might rightly have another name."""
    tool_schemas: dict[int, bytes] = msgspec.field(default_factory=dict)
    """By the same hashes. A schema is parsed only when a call needs it."""
    wants_json: bool = False
    json_schema: bytes = b""
    wants_vectors: bool = False
    ignores_eos: bool = False
    has_replacement: bool = False
    has_bpe_space: bool = False
    has_think_tag: bool = False
    held_tokens: frozenset[str] = frozenset()
    """Those of tool parsers and chat templates that the request itself holds."""
    may_show_turns: bool = False
    in_background: bool = False
    follows_stored: bool = False
    wants_id_annotation: bool = False
    sampling: dict[str, int | float] | None = None
    user: str | None = None


class _Body(Shape):
    """The fields that the rules need."""

    n: Raw = NULL
    min_tokens: Raw = NULL
    stream_options: Raw = NULL
    prompt: Raw = NULL
    prompt_embeds: Raw = NULL
    echo: Raw = NULL
    truncate_prompt_tokens: Raw = NULL
    logprobs: Raw = NULL
    stop: Raw = NULL
    stop_token_ids: Raw = NULL
    include_stop_str_in_output: Raw = NULL
    tools: Raw = NULL
    tool_choice: Raw = NULL
    mcp_servers: Raw = NULL
    stop_sequences: Raw = NULL
    ignore_eos: Raw = NULL
    skip_special_tokens: Raw = NULL
    background: Raw = NULL
    previous_response_id: Raw = NULL
    continue_final_message: Raw = NULL
    response_format: Raw = NULL
    structured_outputs: Raw = NULL
    text: Raw = NULL
    output_format: Raw = NULL
    output_config: Raw = NULL


class _Extensions(Shape):
    """The request's `nvext` object."""

    annotations: list[Raw] | None = None


class _Metadata(Shape):
    user_id: Raw = NULL


class _StreamOptions(Shape):
    include_usage: Raw = NULL


_NAMES = frozenset(_Body.__struct_fields__)
_NUMBER = msgspec.json.Decoder(int | float, strict=False)  # vLLM takes numbers in quotes too
_SCALAR = msgspec.json.Decoder(str | int | float | bool | Shape | None)
_STOPS = msgspec.json.Decoder(str | list[str])
_OPTIONS = msgspec.json.Decoder(_StreamOptions)
_EXTENSIONS = msgspec.json.Decoder(_Extensions)
_METADATA = msgspec.json.Decoder(_Metadata)
_LIST = msgspec.json.Decoder(list[Raw])
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


def _read(decoder: "msgspec.json.Decoder[T]", raw: Raw, max_bytes: int = _MAX_FIELD_BYTES) -> T | None:
    if raw is NULL or len(raw) > max_bytes:
        return None
    try:
        return decoder.decode(raw)
    except _UNREADABLE:
        return None


def read_flag(raw: Raw) -> bool:
    return raw is not NULL and str(_read(_SCALAR, raw)).lower() in _TRUE


def read_number(raw: Raw) -> int | None:
    value = _read(_SCALAR, raw)
    try:
        return int(float(value)) if isinstance(value, str | int | float) else None
    except (ValueError, OverflowError):
        return None


def _is_given(raw: Raw) -> bool:
    return not is_null(raw) and not _EMPTY_LIST.match(raw)


def _prompts(body: _Body) -> list[Raw] | None:
    if not is_null(body.prompt_embeds):
        return None
    if not _ANY_LIST.match(body.prompt) or _TOKEN_IDS.match(body.prompt):
        return [body.prompt]
    return _read(_LIST, body.prompt, _MAX_PROMPT_LIST_BYTES)


def _echoes(prompts: list[Raw]) -> tuple[tuple[str, int], ...]:
    texts = (_read(_SCALAR, prompt, len(prompt)) for prompt in prompts[:_MAX_ECHOES])
    return tuple((text[:ECHO_CHARACTERS], len(text)) for text in texts if isinstance(text, str))


def read_request(route: str | None, query: str, body: bytes | bytearray) -> Asked:
    """`route` is None when only the body is known."""
    return asked_in(route, query, read_document(body), len(body))


def asked_in(route: str | None, query: str, document: Document | None, body_bytes: int) -> Asked:
    # vLLM's /invocations picks its API from the body.
    asked = Asked(DIALECT_BY_ROUTE.get(route or ""), any_dialect=route in (None, "/invocations"))
    asked.wants_vectors = route in _POOLING_ROUTES
    if query and parse_qs(query).get("stream", [""])[-1].lower() in _TRUE:
        asked.stream = True
    if document is None:
        return asked
    given, skimmed = document.fields, document.text
    asked.readable = True
    if isinstance(model := _read(_SCALAR, given.get("model", NULL)), str):
        asked.model = model[:_MAX_MODEL_CHARACTERS]
    if "user" in given or "metadata" in given:
        asked.user = _read_user(given)
    if read_flag(given.get("stream", NULL)):
        asked.stream = True
    if extensions := _read(_EXTENSIONS, given.get("nvext", NULL)):
        asked.wants_id_annotation = any(
            _read(_SCALAR, name) == "request_id" for name in extensions.annotations or ()
        )
    if asked.dialect or asked.any_dialect:
        fields = _Body(**{name: given[name] for name in _NAMES.intersection(given)})
        asked.stream = bool(asked.stream)
        asked.sampling = _read_sampling(given)
        asked.in_background = read_flag(fields.background)
        asked.follows_stored = asked.dialect == "responses" and not is_null(fields.previous_response_id)
        _read_choices(asked, fields)
        _read_tools(asked, fields, skimmed)
        _read_format(asked, fields)
        _read_look_alikes(asked, fields, skimmed)
    if len(skimmed) < body_bytes:
        asked.echoes = ()  # a prompt may have lost some of its length
    return asked


def _read_user(fields: Fields) -> str | None:
    if name := _read_name(fields.get("user", NULL)):
        return name
    metadata = _read(_METADATA, fields.get("metadata", NULL))
    return _read_name(metadata.user_id) if metadata else None


def _read_name(raw: Raw) -> str | None:
    return (as_kept(str(name)) or None) if isinstance(name := _read(_SCALAR, raw), (str, int)) else None


def as_kept(user: str) -> str:
    return user.strip()[:_MAX_USER_CHARACTERS].rstrip()


def _read_sampling(fields: Fields) -> dict[str, int | float]:
    """Those that the request gives as numbers."""
    sampling = {}
    for name in filter(fields.__contains__, _SAMPLING):
        number = _read(_NUMBER, fields[name], _MAX_NUMBER_BYTES)
        if number is not None and abs(number) < 2**64:  # which NaN is not
            sampling[_SAMPLING[name]] = number
    return sampling


def _read_choices(asked: Asked, body: _Body) -> None:
    n = 1 if is_null(body.n) else read_number(body.n)
    prompts = [NULL] if asked.dialect == "chat" else _prompts(body)
    if n and n > 0 and prompts:
        asked.n, asked.choices = n, n * len(prompts)
    asked.echo = read_flag(body.echo)
    if asked.echo and prompts and asked.choices and is_null(body.truncate_prompt_tokens):
        asked.echoes = _echoes(prompts)

    options = _read(_OPTIONS, body.stream_options)
    asked.include_usage = options is not None and read_flag(options.include_usage)
    asked.logprobs_flag = read_flag(body.logprobs)
    asked.logprobs_count = read_number(body.logprobs) is not None and body.logprobs != Raw(b"false")

    stop = _read(_STOPS, body.stop) or []
    stops = tuple(filter(None, [stop] if isinstance(stop, str) else stop))
    asked.may_stop_at_once = (
        bool(stops)
        or len(body.stop) > _MAX_FIELD_BYTES
        or _is_given(body.stop_token_ids)
        or _is_given(body.stop_sequences)
    )
    # Until min_tokens is reached, vLLM lets a stop string pass.
    if not read_flag(body.include_stop_str_in_output) and not read_number(body.min_tokens):
        asked.hidden_stops = stops[:_MAX_STOPS]
        asked.stop_ends = tuple(stop[-STOP_END_CHARACTERS:] for stop in asked.hidden_stops)


def _read_tools(asked: Asked, body: _Body, written: bytes | bytearray) -> None:
    choice = _read(offered.TOOL_CHOICE, body.tool_choice, offered.MAX_TOOLS_BYTES)
    asked.forces_tool = (
        choice.is_forcing if isinstance(choice, offered.ToolChoice) else choice in ("required", "any")
    )
    if not _is_given(body.tools):
        return
    asked.offers_tools = getattr(choice, "type", choice) != "none"
    asked.requires_call = asked.forces_tool
    listed = bytes(body.tools) if len(body.tools) <= offered.MAX_TOOLS_BYTES else b""
    if not 0 < listed.count(b"{") <= offered.MAX_TOOLS_OBJECTS:
        return
    tools = _read(offered.TOOLS, body.tools, len(listed)) or []
    asked.has_server_tool = offered.has_server_tool(tools)
    asked.tool_schemas = offered.schemas_of(tools)
    if not _is_given(body.mcp_servers) and not offered.are_added_to(listed, written):
        asked.tool_names = offered.names_of(tools)


def _read_format(asked: Asked, body: _Body) -> None:
    for raw in (
        body.response_format,
        body.structured_outputs,
        body.text,
        body.output_format,
        body.output_config,
    ):
        if raw is not NULL and (wanted := _read(offered.FORMAT, raw, len(raw))) and wanted.is_json:
            # Of two formats, the server may follow either.
            asked.json_schema = b"" if asked.wants_json else wanted.written_schema
            # The start of such a text would be the request's own.
            asked.wants_json = not asked.echo and not read_flag(body.continue_final_message)


def _read_look_alikes(asked: Asked, body: _Body, written: bytes | bytearray) -> None:
    """What would be a fault in the answer, had the request not led to it."""
    asked.ignores_eos = read_flag(body.ignore_eos)
    # As UTF-8, and as JSON writers escape them.
    has_escapes = b"\\u" in written
    asked.has_replacement = b"\xef\xbf\xbd" in written or (
        has_escapes and bool(_ESCAPED_REPLACEMENT.search(written))
    )
    asked.has_bpe_space = b"\xc4\xa0" in written or (has_escapes and b"\\u0120" in written)
    # A prompt that is not text may well end in the tag, as those of RL trainers do.
    is_opaque = bool(_ANY_TOKEN_IDS.match(body.prompt)) or not is_null(body.prompt_embeds)
    asked.has_think_tag = is_opaque or b"think>" in written or (has_escapes and b"think\\u003" in written)
    keeps_tokens = not is_null(body.skip_special_tokens) and not read_flag(body.skip_special_tokens)
    asked.may_show_turns = is_opaque or keeps_tokens or asked.ignores_eos or asked.echo
    asked.held_tokens = markup.held_by(written, has_tools=asked.offers_tools)
