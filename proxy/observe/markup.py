"""How a tool call begins in each format that vLLM 0.35 has a parser for."""

import re

_MARKERS = (
    "<tool_call>",  # Hermes, Qwen, GLM and many more
    *("<tool_calls>", "<tool_call:", "<tool_calls:"),  # Hunyuan
    *("<function=", "<function name=", "<function_call>", "<function_calls>", "<invoke name="),
    "[TOOL_CALLS]",  # Mistral
    *("<|python_tag|>", "<|python_start|>"),  # Llama
    *("<\uff5cDSML\uff5c", "<\uff5ctool\u2581call", "<\uff5ctool_call"),  # DeepSeek, Step
    "<|channel|>commentary",  # Harmony
    *("<|tool_call>", "<start_function_call>"),  # Gemma
    *("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|open|>tools"),  # Kimi
    *("<|tool_call|>", "<|tool_call_start|>", "<|tools_prefix|>", "<|START_ACTION|>", "<|action_start|>"),
    *("<minimax:tool_call>", "<seed:tool_call>", "<longcat_tool_call>", "<zyphra_tool_call>"),
    *("<dots_function_call>", "<atem:function_calls>", "<ifm|tool_call", "<|plamo:begin_tool_request"),
    "<|content_invoke_tool",  # Inkling
)
# Harmony's is what remains when its special tokens are skipped. The other is Phi's.
_IN_WORDS = (" to=functions.", "functools[")
_ANY_MARKER = re.compile("|".join(map(re.escape, _MARKERS)))
LONGEST_MARKER = max(map(len, _MARKERS))


def has_markup(text: str) -> bool:
    has_bracket = "<" in text or "[" in text
    return any(words in text for words in _IN_WORDS) or (has_bracket and bool(_ANY_MARKER.search(text)))
