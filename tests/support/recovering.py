"""Requests to the fake engine, ways for it to die, and a client's reading of what it got."""

import json
import re
from dataclasses import dataclass

from tests.support import wire
from tests.support.dialects import COMPLETIONS, RESPONSES
from tests.support.engine import ERROR
from tests.support.streams import CHAT, DONE, MODEL, event
from tests.support.waiting import until

DYING_WORDS = wire.chunk(event(ERROR)) + wire.chunk(DONE) + wire.LAST_CHUNK
USAGE = {"stream_options": {"include_usage": True}}
TOOLS = [{"type": "function", "name": "f", "function": {"name": "f"}}]
_REPORTS = re.compile(rb"(?m)^: tokens .*\n")
_FRESH = re.compile(r"\b\d{7}\b")


def ask(path=CHAT, headers=(), **fields):
    prompt = {"messages": [{"role": "user", "content": "Go"}]}
    if path == COMPLETIONS:
        prompt = {"prompt": "Go<assistant>", "max_tokens": 100}
    elif path == RESPONSES:
        prompt = {"input": "Go"}
    asked = {"model": MODEL, "stream": True} | prompt | fields
    body = json.dumps({name: value for name, value in asked.items() if value is not ...})
    return wire.post(path, body.encode(), headers)


def sampled(path):
    """The fields for an answer that no second run would repeat, with all that the dialect can have."""
    tools = {} if path == COMPLETIONS else {"tools": TOOLS}
    return {"temperature": 1} | tools | (USAGE if path in (CHAT, COMPLETIONS) else {})


def gist(body):
    """The whole events, less heartbeats and running usage. Ids are numbered as they appear."""
    assert b": tok" not in body
    seen, blocks = {}, body.rpartition(b"\n\n")[0].decode().split("\n")
    documents = [json.loads(line[6:].replace("[DONE]", "{}")) for line in blocks if line.startswith("data: ")]
    numbers = [document.pop("sequence_number") for document in documents if "sequence_number" in document]
    assert numbers == [*range(len(numbers))]
    return [
        _FRESH.sub(
            lambda found: str(seen.setdefault(found[0], len(seen))),
            json.dumps(document | ({"usage": None} if document.get("choices") else {})),
        )
        for document in documents
        if document.get("type") not in ("ping", "keepalive")
    ]


def latest_answer(engine, request_id):
    return gist(without_reports(engine.runs[request_id][-1]))


def without_reports(body):
    return _REPORTS.sub(b"", body)


def assert_is_latest_answer(response, engine):
    """The client has each event of the engine's latest run once, and nothing of any other."""
    assert gist(response.body) == latest_answer(engine, response.header("X-Request-Id"))
    assert (response.status, response.ending, response.header("X-Tailrace-Plugin")) == (200, "complete", None)


@dataclass
class Heard:
    text: str
    reasons: list
    usage: dict | None


def events_in(body):
    blocks = body.decode().split("\n\n")
    return [block.removeprefix("data: ") for block in blocks if block and not block.startswith(":")]


def hear(response):
    """Fails unless the client got one whole answer."""
    assert (response.status, response.ending) == (200, "complete"), response.body[-500:]
    *events, last = events_in(response.body)
    assert last == "[DONE]"
    chunks = [json.loads(data) for data in events]
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    if "delta" in choices[0]:
        assert [at for at, choice in enumerate(choices) if "role" in choice["delta"]] == [0]
    text = "".join(
        choice["delta"].get("content", "") if "delta" in choice else choice["text"] for choice in choices
    )
    reasons = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    return Heard(text, reasons, chunks[-1].get("usage"))


def shows_error(response):
    return response.status >= 500 or response.ending != "complete" or b'"error": {' in response.body


async def next_generation(engine, count):
    await until(lambda: len(engine.generations) >= count, "a generation to begin")
    return engine.generations[count - 1]


async def begin(tailrace, engine, request, events=None):
    """Returns the client and the worker's call. With `events`, the client has had that many."""
    engine.holds, count = True, len(engine.generations)
    client = await tailrace.send(request)
    call = await next_generation(engine, count + 1)
    if events is None:
        return client, call
    sent = engine.events_for(call)[:events] if isinstance(events, int) else events
    call.send(wire.STREAM_HEAD, *map(wire.chunk, sent))
    response = await client.read_head()
    await read_events(response, sent)
    response.client = client
    return response, call


async def read_events(response, sent):
    """They are counted, since tailrace may take something out of them."""
    while response.body.count(b"\n\n") < b"".join(sent).count(b"\n\n") and not response.ending:
        await response.read_body(len(response.body) + 1)


def crash(engine, *calls):
    engine.die()
    for call in calls:
        call.send(DYING_WORDS)


async def until_waiting(tailrace, count=1):
    """Until that many requests have left the worker and wait for a second attempt."""

    async def are_waiting():
        waiting = [row["waiting_for"] for row in (await tailrace.status())["requests"]].count("recovery")
        return waiting == count and not await tailrace.metric("tailrace_requests_inflight")

    await until(are_waiting, "the requests to wait for a second attempt")


async def hold_proof(engine):
    """Returns the first /detokenize from now on, which is left for `engine.serve`."""
    held = []

    async def serve(call):
        if call.target == "/detokenize" and not held:
            held.append(call)
        else:
            await engine.serve(call)

    engine.worker.script = serve
    return (await until(lambda: held, "a proof to begin"))[0]


async def cut_and_recover(tailrace, engine, request, events):
    response, call = await begin(tailrace, engine, request, events)
    crash(engine, call)
    await call.wait_closed()
    engine.come_back()
    return await response.read_to_end()
