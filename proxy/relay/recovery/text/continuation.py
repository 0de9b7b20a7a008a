"""The client's request: whether its text can be continued, and how to ask for the rest. No I/O."""

import re
import unicodedata
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from proxy.observe.asked import Asked, read_flag, read_number
from proxy.observe.decoding import NULL
from proxy.observe.document import Fields, read_fields
from proxy.relay.body import JsonBody, as_raw
from proxy.relay.recovery.way import UnsupportedError

T = TypeVar("T")

TEXT_DIALECTS = ("chat", "completions")
OTHER_DIALECT = "Only chat and completions streams can go on from their text."
_COMPLETIONS_DEFAULT_TOKENS = 16
_MAX_STOP_BYTES = 16 * 1024
# Such a prompt is decoded and written again, and no stream moves meanwhile.
_MAX_PROMPT_BYTES = 8 * 1024 * 1024
_MAX_MADE_AGAIN = 256  # characters
_NEUTRAL = re.compile(rb'null|false|""|\[\s*\]|\{\s*\}')
_LAST_WORD = re.compile(r"(?:\s+|\A)\S{0,32}\Z")
_LAST_BLANKS = re.compile(r"\s{2,}\Z")
_PER_TOKEN = ("logprobs", "logprob_token_ids", "return_token_ids")
# The first attempt's share of these would be lost, repeated, or left out of account.
_CANNOT_GO_ON_WITH = (
    *("echo", *_PER_TOKEN, "prompt_logprobs", "return_prompt_text"),
    *("use_beam_search", "truncate_prompt_tokens", "prompt_embeds", "suffix", "kv_transfer_params"),
)
# A grammar starts afresh in the second attempt. The last four are other servers' names.
_STRUCTURED = (
    *("structured_outputs", "structural_tag", "guided_json", "guided_regex", "guided_choice"),
    *("guided_grammar", "grammar", "json_schema", "regex", "ebnf"),
)
# What vLLM's /tokenize needs to render the prompt as the generating route does.
_RENDERING = (
    *("model", "prompt", "messages", "tools", "documents", "reasoning_effort", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message", "chat_template", "chat_template_kwargs"),
    *("mm_processor_kwargs", "media_io_kwargs"),
)


class _Format(msgspec.Struct):
    type: str = "text"


class _StreamOptions(msgspec.Struct):
    include_usage: Raw = NULL


def before_last_marks(text: str) -> str:
    """Less the punctuation and white space at its end. Llama 3 and Qwen join those to a newline."""
    end = len(text)
    while end > max(0, len(text) - _MAX_MADE_AGAIN) and unicodedata.category(text[end - 1])[0] in "PSZC":
        end -= 1
    return text[:end]


class Continuation:
    """Asks for the rest of an answer, from the fields of its request. Its methods raise UnsupportedError."""

    def __init__(self, asked: Asked, body: JsonBody) -> None:
        if (fields := body.fields()) is None:
            raise UnsupportedError("The request's body could not be read.")
        self.fields: Fields = fields
        self.asked = asked
        self.is_chat = asked.dialect == "chat"

    def flag(self, name: str) -> bool:
        return read_flag(self.fields.get(name, NULL))

    def number(self, name: str) -> int | None:
        return read_number(self.fields.get(name, NULL))

    def read(self, name: str, kind: type[T] | Any) -> T:
        try:
            value: T = msgspec.json.decode(self.fields.get(name, NULL), type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise UnsupportedError(f"The request's `{name}` has a form that cannot be continued.") from None
        return value

    def max_tokens(self, generated_tokens: int) -> int | None:
        if self.is_chat:
            return self.number("max_completion_tokens") or self.number("max_tokens")
        if self._is_set("max_tokens"):
            return self.number("max_tokens")
        # Older vLLMs take null for no limit, which shows once the answer has passed the default.
        has_no_limit = "max_tokens" in self.fields and generated_tokens > _COMPLETIONS_DEFAULT_TOKENS
        return None if has_no_limit else _COMPLETIONS_DEFAULT_TOKENS

    @property
    def wants_usage(self) -> bool:
        options: _StreamOptions | None = self.read("stream_options", _StreamOptions | None)
        return options is not None and read_flag(options.include_usage)

    @property
    def stops(self) -> list[str]:
        if len(self.fields.get("stop", NULL)) > _MAX_STOP_BYTES:
            raise UnsupportedError("The request's stop strings are too long to watch for.")
        stop: str | list[str] | None = self.read("stop", str | list[str] | None)
        return list(filter(None, [stop] if isinstance(stop, str) else stop or ()))

    @property
    def prompt_token_ids(self) -> list[int] | None:
        prompt = None if self.is_chat else self._prompt()
        return prompt if isinstance(prompt, list) else None

    def check_one_choice(self) -> None:
        if self.asked.choices != 1 or (self.number("best_of") or 1) > 1:
            raise UnsupportedError("The request asks for several choices.")

    def check_can_go_on(self) -> None:
        if self.asked.dialect not in TEXT_DIALECTS:
            raise UnsupportedError(OTHER_DIALECT)
        self.check_one_choice()
        if len(self.fields.get("prompt", NULL)) > _MAX_PROMPT_BYTES:
            raise UnsupportedError("The prompt is too long to add the text to.")
        response_format: _Format | None = self.read("response_format", _Format | None)
        if any(map(self._is_set, _STRUCTURED)) or (response_format and response_format.type != "text"):
            raise UnsupportedError("The request asks for structured output.")
        if self.asked.forces_tool:
            raise UnsupportedError("The request requires a tool call.")
        # A tool parser starts afresh too, and can swallow the rest of the text or take it for a call.
        if self.asked.offers_tools:
            raise UnsupportedError("The request offers tools.")
        self._check_lacks(_CANNOT_GO_ON_WITH)
        if self._is_off("include_reasoning"):
            raise UnsupportedError("The request hides the reasoning, so the text is not all that was made.")
        if self._is_off("add_generation_prompt") and not self.flag("continue_final_message"):
            raise UnsupportedError("The request turns `add_generation_prompt` off.")

    def check_asks_for_text_alone(self) -> None:
        """An answer with no text yet starts afresh, which would repeat what else its tokens came with."""
        self._check_lacks(_PER_TOKEN)

    def point_to_go_on_from(self, text: str) -> str:
        """Leaves out an end that would not read back as the tokens that made it.

        With stop strings, vLLM sends its text some characters late, so the text may end inside a token. And
        a tokenizer splits a run of white space by what follows it: two newlines may be one token at the end.
        A greedy model makes that end again, and then goes on exactly as it would have.
        """
        is_greedy = bool(re.fullmatch(rb'"?0(?:\.0*)?"?', self.fields.get("temperature", NULL)))
        is_late = any(len(stop) > 1 for stop in self.stops) and not self.flag("include_stop_str_in_output")
        unsure = _LAST_WORD if is_late else _LAST_BLANKS
        end = unsure.search(text, max(0, len(text) - _MAX_MADE_AGAIN)) if is_greedy else None
        if end is None:
            return text
        sure = text[: end.start()]
        return before_last_marks(sure) if end[0].startswith(("\r", "\n")) else sure

    def with_text(self, text: str) -> Fields:
        """The request, with this text as the start of its answer."""
        if not self.is_chat:
            return self.fields | {"prompt": as_raw(f"{self._prompt()}{text}")}
        messages: list[Raw] = self.read("messages", list[Raw])
        last: dict[str, Any] = {"role": "assistant", "content": ""}
        if self.flag("continue_final_message") and messages:
            last = _read_message(messages.pop())
        last["content"] += text
        ours = {"messages": [*messages, last], "continue_final_message": True, "add_generation_prompt": False}
        return self.fields | {name: as_raw(value) for name, value in ours.items()}

    def with_token_ids(self, token_ids: Raw) -> Fields:
        return self.fields | {"prompt": token_ids}

    def to_tokenize(self, fields: Fields) -> bytes:
        other = "prompt" if self.is_chat else "messages"
        kept = {name: fields[name] for name in _RENDERING if name in fields and name != other}
        if "prompt" in kept and fields is self.fields:
            kept["prompt"] = as_raw(self._prompt())  # it takes no list, even of one
        return msgspec.json.encode({name: value for name, value in kept.items() if value != NULL})

    def for_the_rest(self, fields: Fields, generated_tokens: int) -> Fields:
        """The second attempt's body. With no token left it asks for one, which the client does not get."""
        limits = {}
        if (max_tokens := self.max_tokens(generated_tokens)) is not None:
            named = [name for name in ("max_tokens", "max_completion_tokens") if self._is_set(name)]
            limits = dict.fromkeys(named or ["max_tokens"], max(1, max_tokens - generated_tokens))
        if min_tokens := self.number("min_tokens"):
            limits["min_tokens"] = max(0, min_tokens - generated_tokens)
        return fields | {name: as_raw(limit) for name, limit in limits.items()}

    def _prompt(self) -> str | list[int]:
        prompt: str | list[int | str | list[int]] = self.read("prompt", str | list[int | str | list[int]])
        if isinstance(prompt, str):
            return prompt
        if len(prompt) == 1 and not isinstance(prompt[0], int):
            return prompt[0]
        return self.read("prompt", list[int])

    def _check_lacks(self, names: tuple[str, ...]) -> None:
        if name := next(filter(self._is_set, names), None):
            raise UnsupportedError(f"The request has `{name}`.")

    def _is_set(self, name: str) -> bool:
        return not _NEUTRAL.fullmatch(self.fields.get(name, NULL))

    def _is_off(self, name: str) -> bool:
        return self.fields.get(name, NULL) != NULL and not self.flag(name)


def _read_message(message: Raw) -> dict[str, Any]:
    fields: dict[str, Any] = dict(read_fields(bytes(message)) or {})
    try:
        return fields | {"content": msgspec.json.decode(fields.get("content", NULL), type=str)}
    except (msgspec.DecodeError, ValueError):
        raise UnsupportedError("The message that the request continues is not plain text.") from None
