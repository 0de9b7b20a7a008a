"""Fuzz target: the SSE splitter and the observer.

An input is a byte that picks the route, a byte that says how often each event is repeated, and a body.
"""

import json
import re
from itertools import accumulate

from proxy.observe.asked import read_request
from proxy.observe.budget import FREE_BYTES, Allowance, Budget
from proxy.observe.findings import Findings
from proxy.observe.observer import BROKEN, Answer, Observer, Policy
from proxy.observe.sse import Splitter
from tests.fuzz.splits import at_random, cut_at, rng_for
from tests.support.streams import CHAT, DONE, EVENTS_BY_PATH, choice_event, event, request_body

MAX_INPUT_BYTES = 2500
BOM = b"\xef\xbb\xbf"
ROUTES = [*EVENTS_BY_PATH, "/v1/unknown"]
# Stop strings and tools make the observer read the text, which takes another shortcut.
SCHEMA = {"type": "object", "required": ["a"], "additionalProperties": {"$ref": "#"}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
WATCHFUL = {"stop": ["END"], "tools": [TOOL], "echo": True}
REQUESTS = [
    (route, json.dumps(json.loads(request_body(route)) | extra).encode())
    for extra in ({}, WATCHFUL)
    for route in ROUTES
]
TOKENS = [
    *(b"data: ", b"event: ", b"error: ", b"id: ", b"retry: ", b"\n\n", b"\r\n", b"\r", BOM, DONE),
    *(b"null", b"true", b"[]", b"{}", b"-1", b"1e999", b"NaN", b'\\"', b"\\ud83d", b'","', b"END"),
    *(b"<|im_end|>", b"<|im_start|>", b"user", b"<tool_call>"),
    *(b'"%b":' % key for key in b"error usage index logprobs tool_calls reasoning type delta".split()),
]


def chat(*deltas, finish_reason="stop"):
    kind = "chat.completion.chunk"
    events = [choice_event(kind, delta=delta) for delta in ({"role": "assistant"}, *deltas)]
    return b"".join([*events, choice_event(kind, finish_reason, delta={}), DONE])


def call(**function):
    return {"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": function}]}


BODIES = [
    *((route, b"".join(events())) for route, events in EVENTS_BY_PATH.items()),
    (CHAT, chat(*({"content": text} for text in ("a", "E", "ND", "", '"', "水")))),
    (CHAT, chat(call(name="f"), call(arguments="["), call(arguments="]"), finish_reason="tool_calls")),
    (CHAT, chat(*({"content": text} for text in ("a", "<|im_end|>", "<|im_", "start|>", "user", "b")))),
    (CHAT, chat(call(name="f", arguments='{"a": {"a": 1}}'), finish_reason="tool_calls")),
    (CHAT, BOM + chat({"reasoning": "a"}).replace(b"\n", b"\r\n")),
    (CHAT, event({"choices": [], "usage": {"completion_tokens": 1}}) + event({"error": {"code": 400}})),
    ("/v1/unknown", b': hi\rid: 1\revent: a\rdata\rdata:  {\r\rerror: x\n{"a":1}\n\ndata:\n\ndata: [DONE]'),
]
SEEDS = [
    bytes([number, repeats]) + body
    for number, (route, _) in enumerate(REQUESTS)
    for for_route, body in BODIES
    for repeats in (0, 2)
    if route in (for_route, "/v1/unknown")
]


class Events(list):
    def on_event(self, name, data):
        self.append((name, data))

    def on_error_field(self, value):
        pass


def naive_events(body):
    events, name, data = [], b"", []
    for line in re.split(rb"\r\n|\r|\n", body.removeprefix(BOM))[:-1]:
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if not line:
            if b"".join(data).strip():
                events.append((name[:128], b"\n".join(data)))
            name, data = b"", []
        elif field == b"event":
            name = value
        elif field == b"data":
            data.append(value)
    return events


def split_events(reads):
    budget, events = Budget(), Events()
    allowance = Allowance(budget)
    # With the free part used up, every byte held shows in the budget.
    allowance.take(FREE_BYTES)
    before = budget.left_bytes
    splitter = Splitter(Findings(), allowance)
    for data in reads:
        splitter.feed(data, events)
        assert budget.left_bytes == before or not splitter.between_events, "memory is held between events"
    return events


def judge(request, batches, clean):
    route, body = request
    gaps = []
    policy = Policy(on_gaps=gaps.extend)
    before = policy.budget.left_bytes
    observer = Observer(policy, read_request(route, "", body), Answer(200, True))
    observer._allowance.take(FREE_BYTES)
    for batch in batches:
        observer.feed(*zip(*batch, strict=True))
    observer.end(clean=clean)
    verdict = observer.verdict(None if clean else BROKEN, 0)
    if observer.failure:
        raise observer.failure
    assert policy.budget.left_bytes == before, "the budget was not returned"
    return verdict, gaps


def near_copies(block, count, rng):
    """The shortcuts err on an event that is almost the one before, which blind mutation seldom makes."""
    for _ in range(count):
        at = rng.randrange(len(block))
        changed = block[:at] + rng.choice([*TOKENS, b"", b"1", b'"']) + block[at + 1 :]
        yield changed if rng.random() < 0.25 else block


def check(data):
    if len(data) < 3:
        return
    request, rng = REQUESTS[data[0] % len(REQUESTS)], rng_for(data)
    blocks = cut_at(data[2:], [found.end() for found in re.finditer(rb"\n\n", data[2:])])
    blocks = [copy for block in blocks for copy in (block, *near_copies(block, data[1] % 3, rng))]
    body, clean = b"".join(blocks), rng.random() < 0.8
    scattered = at_random(body, rng)

    assert split_events([body]) == split_events(scattered) == naive_events(body), "the events differ"

    whole = judge(request, [[(body, 0)]], clean)
    for reads in (scattered, blocks):
        assert judge(request, [[(read, 0)] for read in reads], clean) == whole, "the split matters"

    # As many reads as events, but some end early.
    ends = [end - (rng.random() < 0.2) * rng.randint(1, 80) for end in accumulate(map(len, blocks))]
    for reads in (blocks, cut_at(body, [end for end in ends[:-1] if end > 0])):
        timed = list(zip(reads, accumulate(rng.choices([0, 1, 40], [9, 9, 1], k=len(reads))), strict=True))
        one_by_one = judge(request, [[read] for read in timed], clean)
        assert judge(request, at_random(timed, rng, len(timed)), clean) == one_by_one, "the batching matters"
