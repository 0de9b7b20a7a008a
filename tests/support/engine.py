"""A deterministic stand-in for vLLM's generation and tokenizer, as a FakeWorker's script."""

import asyncio
import itertools
import json
import re

from tests.support import wire
from tests.support.streams import CHAT, DONE, MODEL, event

ANSWER = 'Water flows downhill.\n\nDie Mühle 水車 turns 🌊, says "error" and data: abort. The END is near.'
ERROR = {"error": {"message": "The engine is dead.", "type": "InternalServerError", "code": 500}}
UNHEALTHY = wire.response(b"", (), "503 Service Unavailable")
HEALTHY = wire.response(b"", ())
_TOKEN = re.compile(r"<\w+>| ?\w+|.", re.DOTALL)
_VOCABULARY = {}
_numbers = itertools.count(1)


def split(text):
    return _TOKEN.findall(text)


def token_ids(text):
    return [_VOCABULARY.setdefault(token, len(_VOCABULARY)) for token in split(text)]


def text_of(ids):
    tokens = list(_VOCABULARY)
    return "".join(tokens[number] for number in ids)


def json_response(document, status="200 OK"):
    return wire.response(json.dumps(document).encode(), status=status)


class Engine:
    """It says ANSWER after `<assistant>`, and goes astray if its prompt ends inside one of ANSWER's tokens.

    `template` is "open", "trims" (white space), "closes" (it ignores `continue_final_message`) or "wraps".
    While `holds` is set, generations are left for the test to answer, with `answer_to`.
    """

    def __init__(self, worker, template="open"):
        self.worker, self.template = worker, template
        self.holds = False
        self.holds_back_stops = True
        self.generations = []
        self.key = None
        self.default_tokens = 16
        worker.script = self.serve

    def die(self):
        """As vLLM's server does in the moments before it exits."""
        self.worker.probes["/health"] = UNHEALTHY

    def come_back(self):
        self.holds = False
        self.worker.probes["/health"] = HEALTHY

    async def serve(self, call):
        asked = json.loads(call.body or "{}")
        if call.target == "/tokenize":
            call.send(json_response({"tokens": token_ids(self.render(asked))}))
        elif call.target == "/detokenize":
            call.send(json_response({"prompt": text_of(asked["tokens"])}))
        elif self.key and call.header("Authorization") != f"Bearer {self.key}":
            call.send(json_response({"error": "Unauthorized"}, "401 Unauthorized"))
        else:
            self.generations.append(call)
            if not self.holds:
                call.send(self.answer_to(call))
                await asyncio.sleep(0)

    def render(self, asked):
        if "messages" not in asked:
            return asked["prompt"] if isinstance(asked["prompt"], str) else self._listed(asked["prompt"])
        turns = [(message["role"], message["content"]) for message in asked["messages"]]
        if self.template == "trims":
            turns = [(role, text.rstrip()) for role, text in turns]
        if self.template == "wraps":
            turns = [(role, f"[{text}") for role, text in turns]
        prompt = "".join(f"<{role}>{text}<end>" for role, text in turns)
        if asked.get("continue_final_message") and self.template != "closes":
            return prompt.removesuffix("<end>")
        return prompt + "<assistant>"

    def _listed(self, prompt):
        return text_of(prompt) if isinstance(prompt[0], int) else prompt[0]

    def generate(self, asked):
        """The pieces of text as they are streamed, the finish reason and the usage."""
        prompt = self.render(asked)
        had, tokens = split(prompt.rpartition("<assistant>")[2]), split(ANSWER)
        rest = tokens[len(had) :] if tokens[: len(had)] == had else ["astray"]
        limit = asked.get("max_completion_tokens") or asked.get("max_tokens")
        limit = limit or (None if "messages" in asked else self.default_tokens)
        stops = asked.get("stop") or []
        includes = asked.get("include_stop_str_in_output")
        late = max(map(len, stops)) - 1 if stops and not includes and self.holds_back_stops else 0
        pieces, text, sent, reason = [], "", 0, None
        for count, token in enumerate([*rest, ""], 1):
            text += token
            if stop := next((stop for stop in stops if stop in text), None):
                text, reason = text[: text.index(stop) + (len(stop) if includes else 0)], "stop"
            elif not token or count == int(limit or 0):
                reason = "length" if token else "stop"
            end = len(text) if reason else max(sent, len(text) - late)
            pieces.append(text[sent:end])
            sent = end
            if reason:
                break
        given = len(split(prompt))
        usage = {
            "prompt_tokens": given,
            "completion_tokens": len(pieces),
            "total_tokens": given + len(pieces),
        }
        return pieces, reason, usage

    def events_for(self, call):
        asked, number = json.loads(call.body), next(_numbers)
        pieces, reason, usage = self.generate(asked)
        is_chat, options = call.target == CHAT, asked.get("stream_options") or {}
        kind = "chat.completion.chunk" if is_chat else "text_completion"
        common = {"id": f"cmpl-{number}", "object": kind, "created": number, "model": MODEL}

        def chunk(output, made, finish_reason=None):
            document = common | {"choices": [{"index": 0, **output, "finish_reason": finish_reason}]}
            if options.get("include_usage") and options.get("continuous_usage_stats"):
                so_far = {"completion_tokens": made, "total_tokens": usage["prompt_tokens"] + made}
                document["usage"] = usage | so_far
            return event(document)

        events = [chunk({"delta": {"role": "assistant", "content": ""}}, 0)] if is_chat else []
        for made, piece in enumerate(pieces, 1):
            output = {"delta": {"content": piece}} if is_chat else {"text": piece}
            events.append(chunk(output, made, reason if made == len(pieces) else None))
        if options.get("include_usage"):
            events.append(event(common | {"choices": [], "usage": usage}))
        return [*events, DONE]

    def answer_to(self, call):
        asked = json.loads(call.body)
        if asked.get("stream"):
            return wire.STREAM_HEAD + b"".join(map(wire.chunk, self.events_for(call))) + wire.LAST_CHUNK
        pieces, reason, usage = self.generate(asked)
        text = "".join(pieces)
        output = (
            {"message": {"role": "assistant", "content": text}} if call.target == CHAT else {"text": text}
        )
        choice = {"index": 0, **output, "finish_reason": reason}
        return json_response({"id": "cmpl-0", "model": MODEL, "choices": [choice], "usage": usage})
