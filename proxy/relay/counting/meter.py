"""Takes the usage out of a stream's events, and adds it up. No I/O."""

import re

import msgspec
from msgspec import Raw

from proxy.observe.asked import Asked
from proxy.observe.budget import MAX_ENTRIES
from proxy.observe.decoding import NULL, Shape, decode_or_none
from proxy.observe.reader import Envelope, TokenDetails, tokens_in
from proxy.relay.counting.asking import Change
from proxy.relay.events import blocks_of, fields_of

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

    def __init__(self, asked: Asked, change: Change) -> None:
        self._change = change
        self._choices, self._per_prompt = asked.choices or 0, asked.n
        self._is_simple = asked.choices == 1
        self._running: dict[int, bytes] = {}
        self._last: bytes | None = None
        self._finished: set[int] = set()
        self._held: tuple[bytes, bytes] | None = None
        self._unchanged: bytes | None = None
        """The held event with its usage, while that may be the only one that a client who asked gets."""

    @property
    def is_holding(self) -> bool:
        """The answer's last event waits for the usage chunk, which has taken some of its fields."""
        return self._held is not None

    def take(self, events: bytes) -> bytes:
        at = events.rfind(_USUAL_START)
        is_usual = at > 0 and self._is_simple and not self._held and events.find(b"\n") == len(events) - 2
        usage = _USUAL.match(events, at) if is_usual and _UNFINISHED in events else None
        if usage and usage[1] not in _BLANKS:
            self._running[0] = usage[1]
            return events[: at + 1] + events[usage.end() :] if self._change.hides_running_usage else events
        return b"".join(map(self._take_block, blocks_of(events)))

    def release(self, moved: bytes = b"") -> bytes:
        held, unchanged, self._held, self._unchanged = self._held, self._unchanged, None, None
        return unchanged or (moved.join(held) if held else b"")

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

    def _take_block(self, block: bytes) -> bytes:
        chunk = decode_or_none(_CHUNK, fields_of(block).get(b"data", b""))
        if chunk is None or chunk.error != NULL:
            return self.release() + block
        usage, change = bytes(chunk.usage), self._change
        if not chunk.choices:
            if usage == b"null":
                return self.release() + block
            self._last, self._unchanged = usage, None
            if change.hides_last_chunk:
                return self.release(self._moved_from(chunk))
            return self.release() + block
        return self._take_choices(block, chunk, chunk.choices)

    def _take_choices(self, block: bytes, chunk: _Chunk, choices: list[_Choice]) -> bytes:
        usage, change = bytes(chunk.usage), self._change
        is_blank, is_first = usage in _BLANKS, not self._running
        if not is_blank and len(self._running) < MAX_ENTRIES:
            self._running[choices[0].index] = usage
        for choice in choices:
            if choice.finish_reason and len(self._finished) < MAX_ENTRIES:
                self._finished.add(choice.index)
        earlier = self.release()
        # llama.cpp ends each choice of a completion with its usage and timings, asked or not.
        if not is_blank and chunk.timings != NULL and choices[0].finish_reason:
            return earlier + block
        # A client that asked for the last chunk would have got the blanks too.
        hides = change.hides_last_chunk if is_blank else change.hides_running_usage
        if hides and chunk.usage is not NULL:
            parts = _around_usage(block, usage)
        else:
            end = block.rfind(b"}")
            parts = block[:end], block[end:]
        has_place = parts[1] and not parts[0].endswith(b"{")
        # Only what follows shows whether this is a running usage, or the one that the client asked for.
        may_be_sum = hides and is_first and not change.hides_last_chunk
        if (change.hides_last_chunk or may_be_sum) and len(self._finished) == self._choices and has_place:
            self._held, self._unchanged = parts, block if may_be_sum else None
            return earlier
        return earlier + b"".join(parts)

    def _moved_from(self, chunk: _Chunk) -> bytes:
        held = b"".join(self._held or ())
        fields = ((b'"system_fingerprint"', chunk.system_fingerprint), (b'"timings"', chunk.timings))
        return b"".join(
            b",%b:%b" % (key, value) for key, value in fields if value != NULL and key not in held
        )
