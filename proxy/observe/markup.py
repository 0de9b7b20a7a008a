"""How a tool call begins in each format that vLLM 0.35 has a parser for."""

import re

_MARKERS = (
    "<tool_call>",  # Hermes, Qwen, GLM and many more
    *("<tool_calls>", "<tool_call:", "<tool_calls:"),  # Hunyuan
    *("<function=", "<function name=", "<function_call>", "<function_calls>", "<invoke name="),
    "<|function_call|>",  # GigaChat
    *("<|python_tag|>", "<|python_start|>"),  # Llama
    *("<\uff5ctool\u2581call", "<\uff5ctool_call"),  # DeepSeek, Step
    "<|channel|>commentary",  # Harmony
    *("<|tool_call>", "<start_function_call>"),  # Gemma
    *("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|open|>tools"),  # Kimi
    *("<|tool_call|>", "<|tool_call_start|>", "<|tools_prefix|>", "<|START_ACTION|>", "<|action_start|>"),
    *("<minimax:tool_call>", "<seed:tool_call>", "<longcat_tool_call>", "<zyphra_tool_call>"),
    *("<dots_function_call>", "<atem:function_calls>", "<ifm|tool_call", "<|plamo:begin_tool_request"),
    "<|content_invoke_tool",  # Inkling
)
_IN_WORDS = (
    "[TOOL_CALLS]",  # Mistral
    "\uff5cDSML\uff5c",  # DeepSeek, whose models do not always write the rest of the tag right
    " to=functions.",  # Harmony, when its special tokens are skipped
    "functools[",  # Phi
    "function call<|role_sep|>",  # GigaChat
)
# The look-ahead spares most brackets from being compared with every marker.
_SECOND_CHARACTERS = "".join(sorted({re.escape(marker[1]) for marker in _MARKERS}))
_ANY_MARKER = re.compile(
    f"<(?=[{_SECOND_CHARACTERS}])(?:{'|'.join(re.escape(marker[1:]) for marker in _MARKERS)})"
)
LONGEST_MARKER = max(map(len, _MARKERS + _IN_WORDS))


def has_markup(text: str) -> bool:
    return any(words in text for words in _IN_WORDS) or bool(_ANY_MARKER.search(text))
