"""Builds answers in the four dialects, and runs the observer on them."""

import json
from dataclasses import dataclass

from proxy.observe.asked import Asked, read_request
from proxy.observe.observer import Answer, Observer, Policy

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
DONE = b"data: [DONE]\n\n"
PRIVATE = "s\u00e9cret"
"""Stands for prompt and output text."""


def dumps(value):
    return json.dumps(value, ensure_ascii=False).encode()


def sse(*events):
    return b"".join(e if isinstance(e, bytes) else b"data: %b\n\n" % dumps(e) for e in events)


def chunk(*choices, **keys):
    return {"id": "c1", "choices": list(choices), **keys}


def delta(finish=None, index=0, logprobs=None, **keys):
    return chunk({"index": index, "delta": keys, "logprobs": logprobs, "finish_reason": finish})


def text(value, finish=None, index=0, **keys):
    return chunk({"index": index, "text": value, "finish_reason": finish, **keys})


def call(arguments="{}", call_id="a", name="f", index=0):
    return {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}


def usage(given=3, made=2, total=5, **keys):
    return chunk(usage={"prompt_tokens": given, "completion_tokens": made, "total_tokens": total, **keys})


def typed(kind, **keys):
    return {"type": kind, **keys}


ROLE, SAY, STOP = delta(role="assistant", content=""), delta(content=PRIVATE), delta("stop")
CREATED = typed("response.created", response={"error": None})
COMPLETED = typed("response.completed", response={"usage": {"input_tokens": 3, "output_tokens": 2}})
ITEM = typed("response.output_item.added", item={"id": "m", "type": "message"})
ITEM_TEXT = typed("response.output_text.delta", item_id="m", delta=PRIVATE)
OPENING = typed("message", role="assistant", usage={"input_tokens": 3, "output_tokens": 1})
START = typed("message_start", message=OPENING)
BLOCK = typed("content_block_start", index=0, content_block=typed("text", text=""))
BLOCK_TEXT = typed("content_block_delta", index=0, delta=typed("text_delta", text=PRIVATE))
BLOCK_STOP = typed("content_block_stop", index=0)


@dataclass
class Case:
    route: str | None
    body: bytes
    request: dict | bytes | None
    answer: Answer
    query: str = ""

    def start(self, policy=None):
        body = dumps(self.request) if isinstance(self.request, dict) else self.request or b"?"
        asked = read_request(self.route, self.query, body) if self.route else Asked()
        return Observer(policy or Policy(), asked, self.answer)

    def judge(self, pieces=None, cut=None, policy=None, saved=False):
        observer = self.start(policy)
        pieces = [self.body] if pieces is None else pieces
        observer.feed(pieces, [0.0] * len(pieces))
        observer.end(clean=cut is None, saved=saved)
        if observer.failure:
            raise observer.failure
        return observer.verdict(cut)

    def but(self, **changes):
        return Case(**vars(self) | changes)


def stream(*events, route=CHAT, **request):
    return Case(route, sse(*events), {"stream": True, "prompt": PRIVATE, **request}, Answer(200, True))


def chat(*events, finish="stop", **request):
    return stream(ROLE, *events, delta(finish), DONE, **request)


def calling(*calls, finish="tool_calls", **request):
    return chat(*(delta(tool_calls=[one]) for one in calls), finish=finish, **request)


def completion(*events, **request):
    return stream(*events, DONE, route=TEXT, **request)


def responses(*events, end=COMPLETED, **request):
    return stream(CREATED, *events, end, route=RESPONSES, **request)


def messages(*events, reason="end_turn", **request):
    last = typed("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": 2})
    return stream(START, *events, last, typed("message_stop"), route=MESSAGES, **request)


def plain(body, route=CHAT, status=200, **request):
    data = body if isinstance(body, bytes) else dumps(body)
    return Case(route, data, {"prompt": PRIVATE, **request}, Answer(status, False))


def reply(finish="stop", index=0, **keys):
    message = {"role": "assistant", "content": PRIVATE, **keys}
    return chunk({"index": index, "message": message, "finish_reason": finish})


def names(verdict):
    return {finding.rule.name for finding in verdict.findings}


def in_pieces(data, size=256 * 1024):
    return [data[start : start + size] for start in range(0, len(data), size)]
