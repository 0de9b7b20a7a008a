"""The stage that takes the usage out of a stream's events, and adds it up. No I/O."""

import math
import re
from time import monotonic

import msgspec
from msgspec import Raw

from proxy.observe.asked import Asked
from proxy.observe.budget import MAX_ENTRIES
from proxy.observe.decoding import NULL, Shape, decode_or_none
from proxy.observe.document import read_fields
from proxy.observe.reader import Envelope, TokenDetails, tokens_in
from proxy.relay.events import Event

# The usage chunk or the end follows the last event at once, unless the worker is very busy or hangs.
_HOLD_S = 0.5
# As vLLM writes it, just after the choices. The details are objects one level down.
_USUAL_START = b'],"usage":{'
_USUAL = re.compile(rb'\],"usage":(\{[^{}]*+(?:\{[^{}]*+\}[^{}]*+)*+\})')
# Inside a string its quotes would be escaped, so this can only be a key.
_KEY = re.compile(rb'"usage"\s*:\s*')
_UNFINISHED = b'"finish_reason":null'
# Ollama's completions have these in each event until the last, once usage is asked for.
_BLANKS = (b"null", b'{"prompt_tokens":0,"completion_tokens":0,"total_tokens":0}')


class _Choice(Shape):
    index: int = 0
    finish_reason: str | None = None


class _Chunk(Envelope):
    choices: list[_Choice] | None = None
    usage: Raw = NULL
    # A server puts these on whichever chunk is its last.
    system_fingerprint: Raw = NULL
    timings: Raw = NULL


class _Usage(Shape):
    prompt_tokens: int
    completion_tokens: int


class _Details(Shape):
    prompt_tokens_details: TokenDetails | None = None


_CHUNK = msgspec.json.Decoder(_Chunk)
_USAGE = msgspec.json.Decoder(_Usage)
_DETAILS = msgspec.json.Decoder(_Details)


def _around_usage(block: bytes, usage: bytes) -> tuple[bytes, bytes]:
    """The event before and after its usage, so that all else keeps its bytes."""
    keys = [key for key in _KEY.finditer(block) if block.startswith(usage, key.end())]
    if not keys:
        return block, b""  # it is spread over several lines
    before, after = block[: keys[-1].start()], block[keys[-1].end() + len(usage) :]
    if before.rstrip().endswith(b","):
        return before.rstrip()[:-1], after
    return before, after.lstrip(b", ")


class Meter:
    """vLLM's running usage is that of one choice. Only its last chunk has the sums."""

    end = None

    def __init__(self, asked: Asked, *, hides_running_usage: bool, hides_last_chunk: bool) -> None:
        self._hides_running_usage, self._hides_last_chunk = hides_running_usage, hides_last_chunk
        self._choices, self._per_prompt = asked.choices or 0, asked.n
        self._is_simple = asked.choices == 1
        self._running: dict[int, bytes] = {}
        self._last: bytes | None = None
        self._finished: set[int] = set()
        self._held: tuple[bytes, bytes] | None = None
        """The answer's last event waits for the usage chunk, which has taken some of its fields."""
        self._held_at = 0.0
        self._with_usage: Event | None = None
        """That event as it came, while its usage may be the only one that a client who asked gets."""

    def take(self, events: list[Event]) -> list[Event]:
        if len(events) == 1 and self._is_simple and not (self._held or self._with_usage):
            raw = events[0].raw
            at = raw.rfind(_USUAL_START)
            usage = _USUAL.match(raw, at) if at > 0 and events[0].data and raw.find(_UNFINISHED) > 0 else None
            if usage and usage[1] not in _BLANKS:
                self._running[0] = usage[1]
                return [Event(raw[: at + 1] + raw[usage.end() :])] if self._hides_running_usage else events
        return [Event(raw) for event in events if (raw := self._take_one(event))]

    def release(self, now: float) -> list[Event]:
        if now - self._held_at < _HOLD_S:
            return []
        # Until the end the usage stays behind, or a usage chunk that is only late would repeat it.
        rest = self._flush() if now == math.inf else self._let_go()
        return [Event(rest)] if rest else []

    def totals(self) -> tuple[int, int] | None:
        """The prompt's tokens and the generated ones, as far as the worker had told them."""
        if self._last and (last := decode_or_none(_USAGE, self._last)):
            return last.prompt_tokens, last.completion_tokens
        running = {
            index: usage for index, raw in self._running.items() if (usage := decode_or_none(_USAGE, raw))
        }
        prompts = {index // self._per_prompt: usage.prompt_tokens for index, usage in running.items()}
        made = sum(usage.completion_tokens for usage in running.values())
        return (sum(prompts.values()), made) if running else None

    def cached_tokens(self) -> int | None:
        usage = decode_or_none(_DETAILS, self._last) if self._last else None
        details = usage.prompt_tokens_details if usage else None
        return tokens_in(details.cached_tokens) if details else None

    def _let_go(self, moved: bytes = b"") -> bytes:
        held, self._held = self._held, None
        return moved.join(held) if held else b""

    def _flush(self) -> bytes:
        """No usage chunk has followed the last event."""
        last, self._with_usage, held = self._with_usage, None, self._let_go()
        if last is None or held:
            return last.raw if last else held
        fields = read_fields(last.data or b"") or {}
        return Event.of(msgspec.json.encode(fields | {"choices": []})).raw

    def _take_one(self, event: Event) -> bytes:
        chunk = decode_or_none(_CHUNK, event.data) if event.data else None
        if chunk is None or chunk.error != NULL or (not chunk.choices and chunk.usage == NULL):
            return event.raw if event.is_comment else self._flush() + event.raw
        if chunk.choices:
            return self._take_choices(event, chunk, chunk.choices)
        self._last, self._with_usage = bytes(chunk.usage), None
        return self._let_go(self._moved_from(chunk)) if self._hides_last_chunk else self._let_go() + event.raw

    def _take_choices(self, event: Event, chunk: _Chunk, choices: list[_Choice]) -> bytes:
        raw, usage = event.raw, bytes(chunk.usage)
        is_blank, is_first = usage in _BLANKS, not self._running
        if not is_blank and len(self._running) < MAX_ENTRIES:
            self._running[choices[0].index] = usage
        for choice in choices:
            if choice.finish_reason and len(self._finished) < MAX_ENTRIES:
                self._finished.add(choice.index)
        earlier = self._flush()
        # llama.cpp ends each choice of a completion with its usage and timings, asked or not.
        if not is_blank and chunk.timings != NULL and choices[0].finish_reason:
            return earlier + raw
        # A client that asked for the last chunk would have got the blanks too.
        hides = self._hides_last_chunk if is_blank else self._hides_running_usage
        if hides and chunk.usage is not NULL:
            halves = _around_usage(raw, usage)
        else:
            end = raw.rfind(b"}")
            halves = raw[:end], raw[end:]
        has_place = halves[1] and not halves[0].endswith(b"{")
        # Only what follows shows whether this is a running usage, or the one that the client asked for.
        may_be_sum = hides and is_first and not self._hides_last_chunk
        if (self._hides_last_chunk or may_be_sum) and len(self._finished) == self._choices and has_place:
            self._held, self._held_at, self._with_usage = halves, monotonic(), event if may_be_sum else None
            return earlier
        return earlier + b"".join(halves)

    def _moved_from(self, chunk: _Chunk) -> bytes:
        held = b"".join(self._held or ())
        fields = ((b'"system_fingerprint"', chunk.system_fingerprint), (b'"timings"', chunk.timings))
        return b"".join(
            b",%b:%b" % (key, value) for key, value in fields if value != NULL and key not in held
        )
