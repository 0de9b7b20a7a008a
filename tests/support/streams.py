"""Well-formed requests and finished event streams in the four dialects, as lists of events."""

import json

MODEL = "test-model"
DONE = b"data: [DONE]\n\n"
WORDS = ("Water", " flows", " downhill")


def event(data, name=None):
    named = f"event: {name}\n" if name else ""
    return f"{named}data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def typed_event(name, **fields):
    return event({"type": name, **fields}, name)


def choice_event(kind, finish_reason=None, **fields):
    choice = {"index": 0, **fields, "finish_reason": finish_reason}
    return event({"id": "cmpl-1", "object": kind, "created": 1, "model": MODEL, "choices": [choice]})


def chat_events(words=WORDS):
    kind = "chat.completion.chunk"
    return [
        choice_event(kind, delta={"role": "assistant", "content": ""}),
        *(choice_event(kind, delta={"content": word}) for word in words),
        choice_event(kind, "stop", delta={}),
        DONE,
    ]


def completions_events(words=WORDS):
    kind = "text_completion"
    return [*(choice_event(kind, text=word) for word in words), choice_event(kind, "stop", text=""), DONE]


def responses_events(words=WORDS):
    part = {"type": "output_text", "text": "", "annotations": []}
    whole_part = part | {"text": "".join(words)}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "in_progress", "content": []}
    whole_item = item | {"status": "completed", "content": [whole_part]}
    opened = {"id": "resp_1", "object": "response", "model": MODEL, "status": "in_progress", "output": []}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    steps = [
        ("created", {"response": opened}),
        ("output_item.added", {"output_index": 0, "item": item}),
        ("content_part.added", place | {"part": part}),
        *(("output_text.delta", place | {"delta": word}) for word in words),
        ("output_text.done", place | {"text": whole_part["text"]}),
        ("content_part.done", place | {"part": whole_part}),
        ("output_item.done", {"output_index": 0, "item": whole_item}),
        ("completed", {"response": opened | {"status": "completed", "output": [whole_item]}}),
    ]
    return [
        typed_event(f"response.{name}", sequence_number=number, **fields)
        for number, (name, fields) in enumerate(steps)
    ]


def messages_events(words=WORDS):
    usage = {"input_tokens": 3, "output_tokens": 0}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL, "content": []}
    return [
        typed_event("message_start", message=message | {"usage": usage}),
        typed_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(
            typed_event("content_block_delta", index=0, delta={"type": "text_delta", "text": w})
            for w in words
        ),
        typed_event("content_block_stop", index=0),
        typed_event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": len(words)}),
        typed_event("message_stop"),
    ]


CHAT = "/v1/chat/completions"
EVENTS_BY_PATH = {
    CHAT: chat_events,
    "/v1/completions": completions_events,
    "/v1/responses": responses_events,
    "/v1/messages": messages_events,
}


def request_body(path=CHAT, prompt="Say something", stream=True):
    messages = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 16}
    asked = {"/v1/completions": {"prompt": prompt}, "/v1/responses": {"input": prompt}}.get(path, messages)
    return json.dumps({"model": MODEL, "stream": stream, **asked}).encode()


def only_event(data):
    """The name and the JSON of `data`, which must be exactly one whole event."""
    assert data.endswith(b"\n\n"), data
    assert data.count(b"\n\n") == 1, data
    fields = dict(line.split(": ", 1) for line in data.decode().strip().split("\n"))
    return fields.get("event"), json.loads(fields["data"])
