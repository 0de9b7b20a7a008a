"""What a client makes of the response to a mixed plan. It uses none of tailrace's code."""

import json
from dataclasses import dataclass, field

from tests.chaos.plans import plain_answer

LAST_TYPES = ("response.completed", "message_stop")


@dataclass
class Heard:
    """`is_whole` is what the client believes."""

    is_whole: bool = False
    shows_error: bool = False
    text: str = ""
    reasons: list = field(default_factory=list)
    usages: list = field(default_factory=list)


def hear(plan, response):
    if plan.protocol == "grpc":
        return Heard(not response.error, bool(response.error), response.text, response.reasons)
    is_broken = response.ending not in (None, "complete")
    if response.status != 200:
        return Heard(shows_error=is_broken or response.status >= 400)
    if plan.asked["stream"]:
        heard = _hear_events(plan, response.body)
        heard.shows_error |= is_broken
        return heard
    if is_broken:
        return Heard(shows_error=True)
    if plan.words:
        text = "".join(plan.words)
        assert response.body == plain_answer(plan.path, text)
        return Heard(is_whole=True, text=text)
    heard = Heard(is_whole=True)
    _take_choices(heard, response.json())
    return heard


def _hear_events(plan, body):
    """A worker's error after the last event takes nothing from the answer."""
    assert b": tok" not in body
    heard, answers, roles = Heard(), set(), 0
    for document in _documents_in(plan, body):
        if document == "[DONE]" or document.get("type") in LAST_TYPES:
            heard.is_whole = True
            break
        if "error" in document or document.get("type") == "error":
            heard.shows_error = True
            break
        if "choices" in document:
            answers.add((document["id"], document["created"]))
            roles += sum("role" in choice.get("delta", ()) for choice in document["choices"])
            _take_choices(heard, document)
        elif document["type"] == "response.output_text.delta":
            heard.text += document["delta"]
        elif document["type"] == "content_block_delta":
            heard.text += document["delta"]["text"]
    assert len(answers) <= 1, "the events belong to several answers"
    assert roles == bool(answers and "messages" in plan.asked), "the answer must begin once"
    return heard


def _documents_in(plan, body):
    for line in (line for block in body.split(b"\n\n")[:-1] for line in block.split(b"\n")):
        if line == b"data: [DONE]":
            yield "[DONE]"
        elif line.startswith(b"data: ?"):
            assert plan.fault == "garbage_event"
        elif line.startswith(b"data: "):
            yield json.loads(line[6:])
        else:
            assert line.startswith((b":", b"event: ")), line


def _take_choices(heard, document):
    for choice in document["choices"]:
        message = choice.get("delta", choice.get("message"))
        heard.text += choice["text"] if message is None else message.get("content", "")
        heard.reasons += filter(None, [choice["finish_reason"]])
    if "usage" in document:
        heard.usages.append(document["usage"])
