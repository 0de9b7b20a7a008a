"""A stand-in for vLLM's generation, its tokenizer and tailrace's plugin, as a FakeWorker's script."""

import asyncio
import hashlib
import json
import random
import re
from collections import Counter, defaultdict

from proxy.plugin.protocol import COMMENT, FIELD, HEADER, VERSION, ChoiceOutput, Prompt
from tests.support import wire
from tests.support.dialects import EVENTS_OF, Step, chunks
from tests.support.streams import CHAT, MODEL

ANSWER = 'Water flows downhill.\n\nDie Mühle 水車 turns 🌊, says "error" and data: abort. The END is near.'
ERROR = {"error": {"message": "The engine is dead.", "type": "InternalServerError", "code": 500}}
UNHEALTHY = wire.response(b"", (), "503 Service Unavailable")
HEALTHY = wire.response(b"", ())
_TOKEN = re.compile(r"<\w+>| ?\w+|.", re.DOTALL)
_VOCABULARY = {}
# Each token's kind and text. None is a sampled word.
_WITH_TOOLS = [
    *[("reasoning", None)] * 3,
    *[("text", None)] * 3,
    *((call, text) for call in (0, 1) for text in ('{"word": "', None, '"}')),
]


def split(text):
    return _TOKEN.findall(text)


def _id_of(token):
    return _VOCABULARY.setdefault(token, len(_VOCABULARY))


def token_ids(text):
    return [*map(_id_of, split(text))]


def text_of(ids):
    tokens = list(_VOCABULARY)
    return "".join(tokens[number] for number in ids)


def json_response(document, status="200 OK"):
    return wire.response(json.dumps(document).encode(), status=status)


def load_plugin(worker, remark=""):
    """Call it before tailrace starts, which asks only now and then."""
    worker.probes["/version"] = wire.response(headers=[(HEADER, f"ready {VERSION} 0.35.0{remark}")])


class Engine:
    """It says ANSWER after `<assistant>`, and goes astray if its prompt ends inside one of ANSWER's tokens.

    `template` is "open", "trims" (white space), "closes" (it ignores `continue_final_message`) or "wraps".
    While `holds` is set, generations are left for the test to answer, with `answer_to`.
    With a `temperature` of 1 a stream is sampled, and with `tools` too it reasons and makes two calls.
    `min_tokens` makes it that much longer.
    """

    def __init__(self, worker, template="open", seed=0):
        self.worker, self.template, self.chance = worker, template, random.Random(seed)
        self.weights = "the usual"
        self.obstacle = None
        """The plugin's line in place of any ids, such as `unable logprobs`."""
        self.runs = defaultdict(list)
        """By request id, the whole of each stream that it had in mind."""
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
        if "input" in asked:
            return f"<user>{asked['input']}<end><assistant>"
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
        limit = limit or (self.default_tokens if "prompt" in asked else None)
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
        """Each comes behind the plugin's lines for it, if those were asked for."""
        asked, wish, unsent = json.loads(call.body), self._wish_of(call), []
        given, events = len(split(self.render(asked))), []
        saved = asked[FIELD].splitlines()[1:] if wish == "resume" else []

        def steps():
            unsent.append(self.obstacle or Prompt(given, 0, 0, self._digest(asked)).line())
            for output, step in self._steps(asked, map(ChoiceOutput.read, saved)):
                unsent.extend([] if self.obstacle else [output.line()])
                yield step

        for one in EVENTS_OF.get(call.target, chunks)(call.target, asked, steps(), given):
            events.append("".join(f"{COMMENT}{line}\n" for line in unsent if wish).encode() + one)
            unsent.clear()
        self.runs[call.header("X-Request-Id")].append(b"".join(events))
        return events

    def _steps(self, asked, saved):
        """The saved outputs, and then new ones. A sampled answer's have one token or two, of any choice."""
        pieces, reason, _ = self.generate(asked)
        is_sampled, made = asked.get("temperature") == 1, Counter()
        form = [("text", piece) for piece in pieces]
        if is_sampled:
            form = _WITH_TOOLS if asked.get("tools") else [("text", None)] * 6
            form = [("reasoning" if asked.get("tools") else "text", None)] * asked.get("min_tokens", 0) + form
            reason = "stop"
        while going := [one for one in range(int(asked.get("n") or 1)) if made[one] < len(form)]:
            if (output := next(saved, None)) is None:
                choice = self.chance.choice(going)
                due = form[made[choice] :][: self.chance.randint(1, 1 + is_sampled)]
                ids = [_id_of(self._sample() if text is None else text) for _, text in due]
                output = ChoiceOutput(choice, ids, reason if made[choice] + len(ids) == len(form) else None)
            parts = {}
            for (part, _), one in zip(form[made[output.choice] :], output.ids, strict=False):
                parts[part] = parts.get(part, "") + text_of([one])
            made[output.choice] += len(output.ids)
            yield output, Step(output.choice, [*parts.items()], output.finish_reason, made[output.choice])

    def _sample(self):
        return f" {self.chance.choice(['water', 'ροή', '🌊', 'error', 'abort'])}{self.chance.randrange(30)}"

    def _wish_of(self, call):
        return call.header(HEADER) if "/version" in self.worker.probes else None

    def _digest(self, asked):
        return hashlib.sha256(f"{self.weights} {self.render(asked)}".encode()).hexdigest()

    def headers_for(self, call):
        return [(HEADER, "resumed")] if self._wish_of(call) == "resume" else []

    def answer_to(self, call):
        asked = json.loads(call.body)
        if self.headers_for(call) and Prompt.read(asked[FIELD].split("\n")[0]).digest != self._digest(asked):
            return wire.response(headers=[(HEADER, "unable changed")], status="409 Conflict")
        if asked.get("stream"):
            head = wire.response_head([wire.SSE, wire.CHUNKED, *self.headers_for(call)])
            return head + wire.chunked(self.events_for(call))
        pieces, reason, usage = self.generate(asked)
        text = "".join(pieces)
        output = (
            {"message": {"role": "assistant", "content": text}} if call.target == CHAT else {"text": text}
        )
        choice = {"index": 0, **output, "finish_reason": reason}
        return json_response({"id": "cmpl-0", "model": MODEL, "choices": [choice], "usage": usage})
