"""Requests and responses in the shape that vLLM 0.35 puts on the wire."""

import base64
import dataclasses
import json
import random
import secrets
import struct
from collections.abc import Iterable

from proxy.plugin.protocol import COMMENT, HEADER, VERSION, ChoiceOutput, Prompt
from tests.bench.plan import REQUEST_ID, REQUEST_LABEL, Piece, Script

MODEL = "bench"
MODEL_LIST = {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]}
# Every request carries it, as real ones do. LiteLLM does not start without a key.
API_KEY = f"sk-{secrets.token_hex(24)}"
CREATED = 1798188632
VOCABULARY = 151_936  # Qwen3's
PROMPT = f"Write a reply to {REQUEST_LABEL}."
MESSAGES = [{"role": "user", "content": PROMPT}]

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
PLAIN_HEAD = (
    b"HTTP/1.1 200 OK\r\n"
    b"date: Fri, 25 Dec 2026 08:50:31 GMT\r\n"
    b"server: uvicorn\r\n"
    b"content-length: %d\r\n"
    b"content-type: application/json\r\n"
    b"vary: Origin\r\n\r\n"
)


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


def _json_message(start: str, body: bytes) -> bytes:
    return f"{start}\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


PROBE_ROUTES = {
    b"GET /health ": b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n",
    b"GET /v1/models ": _json_message("HTTP/1.1 200 OK", _json(MODEL_LIST)),
    b"": _json_message("HTTP/1.1 404 Not Found", _json({"detail": "Not Found"})),
}
PLUGIN_ROUTES = {
    b"GET /version ": _json_message(f"HTTP/1.1 200 OK\r\n{HEADER}: ready {VERSION} 0.35.0", b"{}"),
    **PROBE_ROUTES,
}


def _post(path: str, request: object, close: bool = False) -> bytes:
    start = f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {API_KEY}"
    return _json_message(start + ("\r\nconnection: close" if close else ""), _json(request))


def stream_script(path: str, request: object, events: Iterable[tuple[int, bytes]]) -> Script:
    """Each event, given with its tick, is one HTTP chunk and one write, as uvicorn sends it."""
    chunks = [Piece(b"%x\r\n" % len(event), event, b"\r\n", tick) for tick, event in events]
    return Script(
        request=_post(path, request),
        response=[Piece(STREAM_HEAD), *chunks, Piece(b"0\r\n\r\n", tick=chunks[-1].tick)],
    )


def _token(rng: random.Random) -> str:
    return rng.choice(AWKWARD_TOKENS if rng.random() < AWKWARD_SHARE else PLAIN_TOKENS)


def _data(value: object, name: str = "") -> bytes:
    return (f"event: {name}\n" if name else "").encode() + b"data: " + _json(value) + b"\n\n"


def _chat_event(choice: dict[str, object], **tail: object) -> bytes:
    head = {"id": f"chatcmpl-{REQUEST_ID}", "object": "chat.completion.chunk", "created": CREATED}
    choices = [{"index": 0, "delta": {}, "logprobs": None, "finish_reason": None} | choice]
    return _data({**head, "model": MODEL, "choices": choices, **tail})


def _chat_script(choices: list[dict[str, object]], reason: str = "length", **options: object) -> Script:
    """Role events, one of `choices` a tick with the finish reason on each index's last, and [DONE]."""
    count = options.get("n", 1)
    role = {"delta": {"role": "assistant", "content": ""}}
    events = [
        (0, _chat_event({**role, "index": index}, prompt_token_ids=None, prompt_text=None))
        for index in range(count)
    ]
    finish = {"finish_reason": reason, "stop_reason": None, "token_ids": None, "weight_versions": None}
    for tick, choice in enumerate(choices, 1):
        last = tick > len(choices) - count
        tail = {"system_fingerprint": "vllm-0.35.0-4420436d"} if last else {}
        whole = {"index": tick % count} | choice | (finish if last else {"token_ids": None})
        events.append((tick, _chat_event(whole, **tail, kv_transfer_params=None)))
    request = {"model": MODEL, "messages": MESSAGES, "max_tokens": len(choices), "stream": True} | options
    return stream_script("/v1/chat/completions", request, [*events, (len(choices), b"data: [DONE]\n\n")])


def _text(rng: random.Random, tokens: int) -> str:
    return "".join(_token(rng) for _ in range(tokens))


def chat(rng: random.Random, tokens: int, per_event: int = 1, **options: object) -> Script:
    return _chat_script([{"delta": {"content": _text(rng, per_event)}} for _ in range(tokens)], **options)


def _as_sent(piece: Piece, sent: bytes) -> Piece:
    return dataclasses.replace(piece, before=b"%x\r\n" % len(sent), sent=sent)


def counted_chat(rng: random.Random, tokens: int) -> Script:
    """The client gets the events of `chat`. The worker sends them as it does when it is asked for usage."""
    script = chat(rng, tokens)
    head, *events, done, end = script.response
    fingerprint = b',"system_fingerprint":"vllm-0.35.0-4420436d"'

    def usage(made: int, **details: object) -> bytes:
        counts = {"prompt_tokens": 33, "total_tokens": 33 + made, "completion_tokens": made}
        return b'],"usage":' + _json(counts | details)

    counted = []
    for made, piece in enumerate(events):
        before, _, after = piece.event.replace(fingerprint, b"").rpartition(b"]")
        counted.append(_as_sent(piece, before + usage(made, completion_tokens_details=None) + after))
    last = events[-1].event.partition(b"[")[0] + b"[" + usage(tokens) + fingerprint + b"}\n\n"
    hidden = _as_sent(dataclasses.replace(done, event=b""), last)
    return dataclasses.replace(script, response=[head, *counted, hidden, done, end])


def with_ids(script: Script, rng: random.Random) -> Script:
    """A chat stream as the plugin reports it: each token's id is a comment in its event's chunk."""
    head, role, *rest = script.response
    events = [piece for piece in rest if piece.event.startswith(b"data: {")]
    outputs = [ChoiceOutput(0, [rng.randrange(VOCABULARY)]) for _ in events]
    outputs[-1] = outputs[-1]._replace(finish_reason="length")

    def reported(piece: Piece, *facts: Prompt | ChoiceOutput) -> Piece:
        comments = "".join(f"{COMMENT}{fact.line()}\n" for fact in facts)
        return _as_sent(piece, comments.encode() + (piece.sent or piece.event))

    # vLLM sends the role only once it has the first token, so that token's id comes before the role.
    opening = [reported(role, Prompt(33, 0, 0, rng.randbytes(32).hex()), outputs[0]), events[0]]
    later = map(reported, events[1:], outputs[1:])
    return dataclasses.replace(script, response=[head, *opening, *later, *rest[len(events) :]])


def token_texts(rng: random.Random, tokens: int) -> list[str]:
    return [_token(rng) for _ in range(tokens)]


def completion_events(request_id: str, texts: list[str]) -> list[bytes]:
    """An event for each text, with the finish reason on the last, then the usage and [DONE]."""
    head = {"id": f"cmpl-{request_id}", "object": "text_completion", "created": CREATED, "model": MODEL}
    rest = dict.fromkeys(("logprobs", "finish_reason", "stop_reason", "prompt_token_ids", "token_ids"))
    choices = [{"index": 0, "text": text, **rest} for text in texts]
    choices[-1]["finish_reason"] = "length"
    usage = {"prompt_tokens": 1, "total_tokens": 1 + len(texts), "completion_tokens": len(texts)}
    events = [_data(head | {"choices": [choice], "usage": None}) for choice in choices]
    return [*events, _data(head | {"choices": [], "usage": usage}), b"data: [DONE]\n\n"]


def four_choices(rng: random.Random, tokens: int) -> Script:
    return chat(rng, tokens, n=4)


def long_prompt(rng: random.Random, tokens: int, size: int) -> Script:
    passage = _text(rng, 400)
    prompt = (passage * (size // len(passage) + 1))[:size]
    return chat(rng, tokens, messages=[{"role": "system", "content": prompt}, *MESSAGES])


def image(rng: random.Random, tokens: int, size: int) -> Script:
    url = "data:image/png;base64," + base64.b64encode(rng.randbytes(size * 3 // 4)).decode()
    content = [{"type": "text", "text": PROMPT}, {"type": "image_url", "image_url": {"url": url}}]
    return chat(rng, tokens, messages=[{"role": "user", "content": content}])


def embedding(rng: random.Random, dimensions: int, own_connection: bool = False) -> Script:
    """A plain answer. Its head and its body are a write each, as uvicorn sends them."""
    tokens = rng.randint(4, 24)
    # vLLM prints 32-bit floats with all the digits of 64-bit ones.
    vector = [struct.unpack("f", struct.pack("f", rng.gauss(0, 0.1)))[0] for _ in range(dimensions)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
    answer = {"id": f"embd-{REQUEST_ID}", "object": "list", "created": CREATED, "model": MODEL}
    answer["data"] = [{"index": 0, "object": "embedding", "embedding": vector}]
    answer["usage"] = usage | {"prompt_tokens_details": None}
    body = _json(answer)
    request = {"model": MODEL, "input": f"{REQUEST_LABEL}:{_text(rng, tokens)}"}
    return Script(
        request=_post("/v1/embeddings", request, close=own_connection),
        response=[Piece(PLAIN_HEAD % len(body)), Piece(event=body)],
        own_connection=own_connection,
    )


def tool_calls(rng: random.Random, tokens: int) -> Script:
    fragments = ['{"text": "', *(_json(_token(rng)).decode()[1:-1] for _ in range(tokens - 4)), '"}']
    calls = [
        {"id": f"chatcmpl-tool-{REQUEST_ID}", "type": "function", "index": 0, "function": {"name": "note"}},
        *({"index": 0, "function": {"arguments": fragment}} for fragment in fragments),
    ]
    schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
    return _chat_script(
        [*({"delta": {"content": None, "tool_calls": [call]}} for call in calls), {}],
        "tool_calls",
        tools=[{"type": "function", "function": {"name": "note", "parameters": schema}}],
    )


def logprobs(rng: random.Random, tokens: int) -> Script:
    def scored(logprob: float) -> dict[str, object]:
        token = _token(rng)
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    def choice() -> dict[str, object]:
        best = scored(-rng.random())
        entry = best | {"top_logprobs": [best, scored(-1 - 3 * rng.random())]}
        return {"delta": {"content": best["token"]}, "logprobs": {"content": [entry]}}

    return _chat_script([choice() for _ in range(tokens)], logprobs=True, top_logprobs=2)


def _named_script(path: str, request: dict, events: list[dict], opening: int, tokens: int) -> Script:
    """The `opening` events leave at once, then one a tick, and the closing ones with the last token."""
    ticks = (min(max(place - opening + 1, 0), tokens) for place in range(len(events)))
    wire = (_data(event, event["type"]) for event in events)
    return stream_script(path, {"model": MODEL, **request, "stream": True}, zip(ticks, wire, strict=True))


def responses(rng: random.Random, tokens: int) -> Script:
    texts = [_token(rng) for _ in range(tokens)]
    place = {"content_index": 0, "item_id": f"msg_{REQUEST_ID}", "output_index": 0}
    part = {"annotations": [], "text": "".join(texts), "type": "output_text", "logprobs": None}
    item = {
        "id": place["item_id"],
        "content": [],
        "role": "assistant",
        "status": "in_progress",
        "type": "message",
    }
    whole_item = item | {"content": [part], "status": "completed"}
    begun = {"id": f"resp_{REQUEST_ID}", "created_at": CREATED, "incomplete_details": None, "model": MODEL}
    begun |= {"object": "response", "output": [], "status": "in_progress", "usage": None}
    usage = {"input_tokens": 33, "output_tokens": tokens, "total_tokens": 33 + tokens}
    steps = [
        ("created", {"response": begun}),
        ("in_progress", {"response": begun}),
        ("output_item.added", {"item": item, "output_index": 0}),
        ("content_part.added", place | {"part": part | {"text": "", "logprobs": []}}),
        *(("output_text.delta", place | {"delta": text, "logprobs": []}) for text in texts),
        ("output_text.done", place | {"logprobs": [], "text": part["text"]}),
        ("content_part.done", place | {"part": part}),
        ("output_item.done", {"item": whole_item, "output_index": 0}),
        ("completed", {"response": begun | {"output": [whole_item], "status": "completed", "usage": usage}}),
    ]
    events = [
        dict(sorted((fields | {"sequence_number": number, "type": f"response.{name}"}).items()))
        for number, (name, fields) in enumerate(steps)
    ]
    return _named_script("/v1/responses", {"input": PROMPT}, events, 4, tokens)


def messages(rng: random.Random, tokens: int) -> Script:
    usage = {"input_tokens": 33, "output_tokens": 0}
    message = {"id": f"chatcmpl-{REQUEST_ID}", "type": "message", "role": "assistant", "content": []}
    message |= {"model": MODEL, "stop_reason": None, "stop_sequence": None, "usage": usage}
    deltas = [{"type": "text_delta", "text": _token(rng)} for _ in range(tokens)]
    ending = {"stop_reason": "max_tokens", "stop_sequence": None}
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "content_block": {"type": "text", "text": ""}, "index": 0},
        *({"type": "content_block_delta", "delta": delta, "index": 0} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": ending, "usage": usage | {"output_tokens": tokens}},
        {"type": "message_stop"},
    ]
    return _named_script("/v1/messages", {"messages": MESSAGES, "max_tokens": tokens}, events, 2, tokens)
