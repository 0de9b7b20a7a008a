"""Streams that a test writes token by token, so that they last through a reload."""

import json

from tests.support import wire

COMPLETIONS = "/v1/completions"
DONE = wire.chunk(b"data: [DONE]\n\n") + wire.LAST_CHUNK


def ask(request_id, padding=0, **fields):
    body = json.dumps({"prompt": "x" * padding, "stream": True, **fields}).encode()
    return wire.post(COMPLETIONS, body, [("X-Request-Id", request_id)])


def token(text, finish_reason=None):
    choice = {"index": 0, "text": text, "finish_reason": finish_reason}
    event = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "m", "choices": [choice]}
    return wire.chunk(b"data: %b\n\n" % json.dumps(event).encode())


async def finish(call, response):
    call.send(token("end", "stop"), DONE)
    await response.read_to_end()
    assert (response.ending, response.body.endswith(b"[DONE]\n\n")) == ("complete", True)
