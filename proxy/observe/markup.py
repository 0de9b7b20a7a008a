"""The tokens of tool parsers and chat templates, which an answer's text should not show."""

import re
from collections.abc import Iterable

# One row for each format that vLLM 0.35 has a parser for. Tags that ordinary text has too are left out,
# such as `[ARGS]`, `<escape>` and `<parameter name=`.
_FORMATS = (
    ("<tool_call>", "</tool_call>", "<function=", "<parameter=", "<arg_key>"),  # Hermes, Qwen, GLM and more
    ("<tool_calls>", "<tool_call:", "<tool_calls:", "<tool_sep"),  # Hunyuan
    ("<function_call>", "<function_calls>", "<function name=", "<invoke name="),
    ("<|function_call|>", "function call<|role_sep|>"),  # GigaChat
    ("<|python_tag|>", "<|python_start|>", "<|python_end|>"),  # Llama
    ("<\uff5ctool\u2581", "<\uff5ctool_", "<steptml:"),  # DeepSeek, Step
    ("\uff5cDSML\uff5c",),  # DeepSeek, whose models do not always write the rest of the tag right
    # Harmony. The last is what is left when its special tokens are skipped.
    ("<|channel|>", "<|constrain|>", "<|call|>", " to=functions."),
    ("<|tool_call>", "<tool_call|>", '<|"|>', "<start_function_call>", "<end_function_call>"),  # Gemma
    ("<|tool_calls_section_", "<|tool_call_", "<|open|>tools"),  # Kimi, LFM
    ("[TOOL_CALLS]",),  # Mistral
    ("functools[",),  # Phi
    ("<|tool_call|>",),  # Granite
    ("<|tools_prefix|>", "<|tools_suffix|>"),  # Apertus
    ("<|START_ACTION|>", "<|END_ACTION|>"),  # Cohere
    ("<|action_start|>", "<|action_end|>"),  # InternLM
    ("<minimax:tool_call>", "<]minimax[>"),
    ("<atem:function_calls>", "<atem:invoke"),  # Muse
    ("<|content_invoke_tool",),  # Inkling
    ("<seed:tool_call>",),
    ("<longcat_tool_call>",),
    ("<zyphra_tool_call>",),
    ("<dots_function_call>",),
    ("<ifm|tool_call",),
    ("<|plamo:begin_tool_",),
)
_FORMAT_BY_MARKER = {marker: markers for markers in _FORMATS for marker in markers}
LONGEST_MARKER = max(map(len, _FORMAT_BY_MARKER))

# A model with the wrong template mixes families, so any end may come before any start.
_TURN_ENDS = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<|end|>", "<|return|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>", "<turn|>", "<|END_OF_TURN_TOKEN|>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<seed:eos>"),
)
_TEXT_STARTS = ("<s>", "<bos>", "<|begin_of_text|>", "<\uff5cbegin\u2581of\u2581sentence\uff5c>")
_TURN_STARTS = (
    *("<|im_start|>", "<|start_header_id|>", "<|header_start|>", "<start_of_turn>", "<|turn>"),
    *("<|start|>", "<|start_of_role|>", "<|START_OF_TURN_TOKEN|>", "<seed:bos>"),
)
_ROLES = (
    *("user", "assistant", "system", "developer", "model", "tool", "ipython"),
    *("<|USER_TOKEN|>", "<|CHATBOT_TOKEN|>", "<|SYSTEM_TOKEN|>"),
)
_STARTS_WITH_ROLE = (
    *("<|user|>", "<|assistant|>", "<|system|>", "<|observation|>", "[INST]"),
    *("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<|im_user|>", "<|im_assistant|>"),
)
LONGEST_TURN_CHANGE = 128
# Harmony goes from its reasoning to its answer in this way, within one turn.
_NEXT_MESSAGE = "<|end|><|start|>assistant"


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, tokens))


_TOKENS = frozenset({*_FORMAT_BY_MARKER, *_TURN_ENDS, *_TURN_STARTS, *_STARTS_WITH_ROLE})
# As a request writes them. PHP escapes the slash.
_UNESCAPED = {'<|\\"|>': '<|"|>', "<\\/s>": "</s>", "<\\/tool_call>": "</tool_call>"}
_AFTER_BRACKET = sorted(token[1:] for token in (*_TOKENS, *_UNESCAPED) if token.startswith("<"))
# A pattern is quick only if it starts with one given character. The look-ahead spares most brackets from
# being compared with every token.
_BRACKETED = re.compile(
    f"<(?=[{re.escape(''.join({rest[0] for rest in _AFTER_BRACKET}))}])(?:{_any_of(_AFTER_BRACKET)})"
)
_MARKERS_IN_WORDS = [marker for marker in _FORMAT_BY_MARKER if not marker.startswith("<")]
TURN_END = re.compile(_any_of(_TURN_ENDS))
_TURN_CHANGE = re.compile(
    rf"({TURN_END.pattern})\s{{0,16}}+(?:(?:{_any_of(_TEXT_STARTS)})\s{{0,8}}+)?"
    rf"(?:({_any_of(_TURN_STARTS)})\s?(?:{_any_of(_ROLES)})|({_any_of(_STARTS_WITH_ROLE)}))"
)

_MAX_REQUEST_BYTES = 8 * 1024 * 1024
_MAX_BRACKETS = 50_000
# Python escapes what is not ASCII, and Go and .NET the brackets.
_ESCAPE = re.compile(r"\\u(003[cCeE]|0022|ff5c|FF5C|2581)")


def held_by(request: bytes | bytearray, *, has_tools: bool) -> frozenset[str]:
    """The tokens that a model may rightly repeat: all of them, for a request too large to search."""
    if len(request) > _MAX_REQUEST_BYTES:
        return _TOKENS
    text, escapes = request.decode(errors="replace"), 0
    if "\\u" in text:
        text, escapes = _ESCAPE.subn(lambda escape: chr(int(escape[1], 16)), text, _MAX_BRACKETS)
    found = ["[INST]"] if "[INST]" in text else []
    if "<" in text:
        if escapes + text.count("<") >= _MAX_BRACKETS:
            return _TOKENS
        found += (_UNESCAPED.get(token, token) for token in set(_BRACKETED.findall(text)))
    if has_tools:
        found += filter(text.__contains__, _MARKERS_IN_WORDS)
    # Asked about one marker, a model shows the rest of its format too.
    return frozenset(found).union(*filter(None, map(_FORMAT_BY_MARKER.get, found))) if found else frozenset()


def has_markup(text: str, held: frozenset[str]) -> bool:
    found = (*_BRACKETED.findall(text), *filter(text.__contains__, _MARKERS_IN_WORDS))
    return any(token in _FORMAT_BY_MARKER and token not in held for token in found)


def has_turn_change(text: str, held: frozenset[str]) -> bool:
    changes = _TURN_CHANGE.finditer(text)
    return any(held.isdisjoint(change.groups()) and change[0] != _NEXT_MESSAGE for change in changes)
