"""The answer probe's questions, and whether an answer to one is sound, and near an earlier one. No I/O."""

import json
import math
import re
import secrets
from difflib import SequenceMatcher
from typing import Any, Literal

import msgspec

from proxy.worker.probes import Miss, Reply

CHAT, COMPLETIONS, EMBEDDINGS = ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
SHORT = 0
LONG = (100, 25)
"""A prompt is known by its number of lines, each of about twelve tokens. The second fits a small context."""
_TOKENS, _CHOICES, _KEPT_NUMBERS, _KEPT_CHARACTERS = 12, 5, 64, 200
_CLOSE_LOGPROB = 2  # batching moves a logprob by far less
_ALIKE_TEXT, _ALIKE_VECTOR = 0.5, 0.9
_ONE_UNIT = re.compile(r"(.{1,20}?)\1{3,}", re.DOTALL)

NoAnswer = Literal["refused", "unanswered"]
"""The worker does not take the question; or it was busy, silent or gone."""


class Form(msgspec.Struct, frozen=True):
    """How a worker is asked."""

    route: str
    has_extras: bool
    """Whether it takes `cache_salt` and logprobs, which servers other than vLLM may refuse."""

    def body(self, model: str | None, lines: int, *, is_salted: bool) -> dict[str, object]:
        notes = "".join(f"Note {number}: the wheel turned all through the day.\n" for number in range(lines))
        text = f"{notes}Count on to twenty: one, two, three, four, five,"
        body: dict[str, object] = {"model": model} if model else {}
        if self.has_extras and is_salted:
            body["cache_salt"] = secrets.token_urlsafe(32)
        if self.route == EMBEDDINGS:
            return body | {"input": text}
        body |= {"temperature": 0, "max_tokens": _TOKENS}
        if self.route == COMPLETIONS:
            return body | {"prompt": text} | ({"logprobs": _CHOICES} if self.has_extras else {})
        logprobs = {"logprobs": True, "top_logprobs": _CHOICES} if self.has_extras else {}
        return body | {"messages": [{"role": "user", "content": text}]} | logprobs


class Answer(msgspec.Struct):
    flaw: str | None = None
    """What makes it wrong whatever the model. It completes "The worker gave ..."."""
    text: str = ""
    tokens: list[str] = []
    close_choices: list[list[str]] = []
    """For each token, those that were nearly as likely."""
    vector: list[float] = []

    def is_near(self, known: "Answer") -> bool:
        """Rounding can change a close choice, and all that follows from it."""
        if known.vector or self.vector:
            product = sum(one * other for one, other in zip(self.vector, known.vector, strict=False))
            return product >= _ALIKE_VECTOR * math.hypot(*self.vector) * math.hypot(*known.vector) > 0
        if SequenceMatcher(None, self.text, known.text).ratio() >= _ALIKE_TEXT:
            return True
        for token, known_token, close in zip(self.tokens, known.tokens, known.close_choices, strict=False):
            if token != known_token:
                return token in close
        return self.text.startswith(known.text[: len(known.text) // 4 + 1])


def read_answer(form: Form, reply: Reply | Miss) -> Answer | NoAnswer:
    if isinstance(reply, Miss) or reply.status in (408, 429, 502, 503, 504):
        return "unanswered"
    # That is how vLLM fails to write a NaN as JSON.
    if reply.status >= 400 and b"not JSON compliant" in reply.body[:1024]:
        return Answer("NaNs")
    if reply.status == 500:
        return Answer("a server error")
    try:
        # `json`, since a broken worker's NaN is what we look for.
        document = json.loads(reply.body) if reply.status == 200 else {}
        if form.route == EMBEDDINGS:
            return _read_vector(document["data"][0]["embedding"])
        return _read_choice(document["choices"][0])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return "refused"


def _read_vector(numbers: list[Any]) -> Answer:
    if not all(number is not None and math.isfinite(number) for number in numbers):
        return Answer("NaNs")
    kept = [float(number) for number in numbers[:_KEPT_NUMBERS]]
    return Answer(vector=kept) if any(kept) else Answer("a vector of zeros")


def _read_choice(choice: dict[str, Any]) -> Answer:
    message, logprobs = choice.get("message") or {}, choice.get("logprobs") or {}
    said = [message.get(name) for name in ("reasoning", "reasoning_content", "content")]
    text = "".join(dict.fromkeys(filter(None, [*said, choice.get("text")])))[:_KEPT_CHARACTERS]
    steps = [
        (step["token"], {one["token"]: one["logprob"] for one in reversed(step["top_logprobs"])})
        for step in logprobs.get("content") or ()
    ] or list(zip(logprobs.get("tokens") or (), logprobs.get("top_logprobs") or (), strict=False))
    # It is saved and shown, and half a character could be neither.
    answer = Answer(text=text.encode(errors="replace").decode())
    for token, likely in steps[:_TOKENS]:
        if any(value is None or math.isnan(value) for value in likely.values()):
            return Answer("NaNs")
        least = max(likely.values(), default=0) - _CLOSE_LOGPROB
        answer.tokens.append(ascii(token))
        answer.close_choices.append([ascii(other) for other, value in likely.items() if value >= least])
    if not text.strip() and len(set(answer.tokens)) > _TOKENS // 3:
        answer.text = "".join(answer.tokens)  # a parser has withheld them
    elif not text.strip():
        answer.flaw = "an empty answer"
    elif _ONE_UNIT.fullmatch(text) or _ONE_UNIT.fullmatch(f" {text.strip()}"):
        answer.flaw = "one token over and over"
    return answer
