"""Requests and responses in the shape that vLLM 0.35 puts on the wire."""

import json
import random
from collections.abc import Iterable

from tests.bench.plan import REQUEST_ID, REQUEST_LABEL, Piece, Script

MODEL = "bench"
CREATED = 1798188632

PROSE = (
    "The river leaves the turbine through a channel that engineers keep wide and smooth because any "
    "water standing there pushes back on the wheel and wastes part of its fall"
)
PLAIN_TOKENS = [f" {word}" for word in PROSE.split()] + [",", ".", "ing", "ed", "'s", " 1", "0", " ("]
# JSON escapes and multi-byte characters, which a proxy's fast path may find harder.
AWKWARD_TOKENS = ["\n", "\n\n", ".\n", ' "', '",', "\\", "\t", " café", " über", "—", "水", "流れ", " 🌊"]
AWKWARD_SHARE = 0.1

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\n"
    b"date: Fri, 25 Dec 2026 08:50:31 GMT\r\n"
    b"server: uvicorn\r\n"
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"vary: Origin\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _json_message(start: str, body: bytes) -> bytes:
    return f"{start}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


PROBE_ROUTES = {
    b"GET /health ": b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n",
    b"GET /v1/models ": _json_message(
        "HTTP/1.1 200 OK",
        _json({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]}),
    ),
    b"": _json_message("HTTP/1.1 404 Not Found", _json({"detail": "Not Found"})),
}


def stream_script(path: str, request: object, events: Iterable[tuple[int, bytes]]) -> Script:
    """Each event, given with its tick, is one HTTP chunk and one write, as uvicorn sends it."""
    chunks = [Piece(b"%x\r\n" % len(event), event, b"\r\n", tick) for tick, event in events]
    return Script(
        request=_json_message(f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1", _json(request)),
        response=[Piece(STREAM_HEAD), *chunks, Piece(b"0\r\n\r\n", tick=chunks[-1].tick)],
    )


def _token(rng: random.Random) -> str:
    return rng.choice(AWKWARD_TOKENS if rng.random() < AWKWARD_SHARE else PLAIN_TOKENS)


def _chat_event(delta: dict[str, str], choice_tail: dict[str, object], **tail: object) -> bytes:
    chunk = {
        "id": f"chatcmpl-{REQUEST_ID}",
        "object": "chat.completion.chunk",
        "created": CREATED,
        "model": MODEL,
        "choices": [{"index": 0, "delta": delta, "logprobs": None, **choice_tail}],
        **tail,
    }
    return b"data: " + _json(chunk) + b"\n\n"


def chat(rng: random.Random, tokens: int) -> Script:
    """A role event, one token a tick with the finish reason on the last, and [DONE]."""
    role = _chat_event(
        {"role": "assistant", "content": ""}, {"finish_reason": None}, prompt_token_ids=None, prompt_text=None
    )
    texts = [
        _chat_event(
            {"content": _token(rng)}, {"finish_reason": None, "token_ids": None}, kv_transfer_params=None
        )
        for _ in range(tokens - 1)
    ]
    finish = _chat_event(
        {"content": _token(rng)},
        {"finish_reason": "length", "stop_reason": None, "token_ids": None, "weight_versions": None},
        system_fingerprint="vllm-0.35.0-4420436d",
        kv_transfer_params=None,
    )
    request = {
        "model": MODEL,
        "messages": [{"role": "user", "content": f"Write a reply to {REQUEST_LABEL}."}],
        "max_tokens": tokens,
        "stream": True,
    }
    events = [*enumerate([role, *texts, finish]), (tokens, b"data: [DONE]\n\n")]
    return stream_script("/v1/chat/completions", request, events)
