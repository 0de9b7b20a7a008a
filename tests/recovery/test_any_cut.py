"""Seeded property tests: wherever the worker's bytes stop or split, the client is never misled."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from proxy.gate.bodies import BodyBudget, Kept
from proxy.relay.events import Stages
from proxy.relay.recovery.text.reading import SentText
from proxy.relay.recovery.transcript import Transcript
from proxy.settings import Settings
from tests.support import wire
from tests.support.recovering import COMPLETIONS, DYING_WORDS, USAGE, ask, begin, hear, shows_error
from tests.support.streams import EVENTS_BY_PATH, chat_events, completions_events, request_body
from tests.support.waiting import until

REQUESTS = [
    ask(max_tokens=11, **USAGE),
    ask(COMPLETIONS, max_tokens=11),
    ask(stop=["水車 turns"], temperature=0),
]
AT_ONCE = 100


def pieces_of(data, chance):
    cuts = sorted(chance.sample(range(1, len(data)), min(len(data) - 1, chance.randrange(12))))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("request_", REQUESTS, ids=["chat", "completions", "stop"])
@pytest.mark.parametrize("after_events", [None, 9], ids=["in the answer", "in the error"])
async def test_a_cut_at_any_byte_gives_the_whole_answer_or_a_visible_error(
    tailrace, engine, request_, after_events
):
    undisturbed = hear(await tailrace.fetch(request_))
    answer = engine.answer_to(engine.generations[0])
    first_cut = 0
    if after_events:
        answer = wire.STREAM_HEAD + b"".join(
            map(wire.chunk, engine.events_for(engine.generations[0])[:after_events])
        )
        first_cut, answer = len(answer), answer + DYING_WORDS
    # Only between the finish reason and the usage is something lost that no second attempt brings.
    usage_at = answer.find(b'"choices": []')
    lossy = (
        range(answer.rfind(b"\n\n", 0, usage_at) + 2, answer.find(b"\n\n", usage_at) + 2)
        if usage_at > 0
        else ()
    )

    # All three are cut by the same code, so one gets every byte and the others every seventh.
    places = range(first_cut, len(answer) + 1, 1 if request_ is REQUESTS[0] else 7)
    for start in range(0, len(places), AT_ONCE):
        cuts = places[start : start + AT_ONCE]
        engine.holds, engine.generations = True, []
        clients = {
            cut: await tailrace.send(request_.replace(b"\r\n", b"\r\nX-Cut: %d\r\n" % cut, 1)) for cut in cuts
        }
        await until(lambda cuts=cuts: len(engine.generations) == len(cuts), "all to be at the worker")
        engine.die()
        for call in engine.generations:
            call.send(answer[: int(call.header("X-Cut"))])
            call.close()
        await tailrace.wait_metric("tailrace_requests_inflight", 0)
        engine.come_back()
        responses = await asyncio.gather(*(client.read_response() for client in clients.values()))
        for cut, response in zip(cuts, responses, strict=True):
            assert shows_error(response) if cut in lossy else hear(response) == undisturbed, cut
        assert len(engine.generations) <= 2 * len(cuts)
        tailrace.close_clients()


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("path", EVENTS_BY_PATH)
async def test_with_no_failure_both_sides_get_each_others_bytes(tailrace, engine, path, line_end):
    chance = random.Random(path)
    events = EVENTS_BY_PATH[path](["An error", " 水", " abort"])
    body = b"".join([b"\xef\xbb\xbf: ping\n", *events[:2], b": ping\n\n", *events[2:]]).replace(
        b"\n", line_end
    )
    for count in range(1, 11):
        client, call = await begin(tailrace, engine, wire.post(path, request_body(path)))
        await call.send_apart([wire.STREAM_HEAD, *map(wire.chunk, pieces_of(body, chance)), wire.LAST_CHUNK])
        response = await client.read_response()
        assert (call.body, response.body, response.ending) == (request_body(path), body, "complete")
        line = await tailrace.request_line(count)
        assert (line["outcome"], line["recovery"], line["findings"]) == ("completed", None, [])


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_an_event_is_passed_on_as_soon_as_it_is_whole_and_no_sooner(line_end):
    blocks = [b"data: 1\n\n", b"event: a\ndata: 2\n: inside\ndata:3\n\n", b"data: 4\n\n"]
    blocks = [block.replace(b"\n", line_end) for block in blocks]
    seen = []
    stage = SimpleNamespace(end=None, take=lambda events: seen.extend(events) or events)
    stream, whole, passed = b"".join(blocks), Stages([stage]), b""
    # An event that ends in CRLF is whole at its last CR.
    ends = {len(b"".join(blocks[:count])) - late for count in (1, 2, 3) for late in range(len(line_end))}
    for at in range(len(stream)):
        passed += whole.take(stream[at : at + 1])
        assert passed == stream[: max((end for end in ends if end <= at + 1), default=0)]
    assert [event.data for event in seen if not event.is_comment] == [b"1", b"2\n3", b"4"]


@pytest.mark.parametrize("seed", range(20))
def test_the_transcript_has_the_text_however_its_events_are_batched(seed):
    chance = random.Random(seed)
    words = chance.choices(["word", " 水", "\n", '"', "", "\\", "test-model", 'a","b', "data: "], k=400)
    events = chance.choice([chat_events, completions_events])(words)[:-2]
    if seed % 2:
        usage = b'],"usage":{"prompt_tokens":3,"completion_tokens":%d}}\n\n'
        events = [event.rpartition(b"]")[0] + usage % made for made, event in enumerate(events)]
    kept = Kept(BodyBudget(Settings()), lambda: None)
    transcript, text = Transcript("chat", kept), SentText(kept)
    transcript.read_text = text.read
    stages = Stages([transcript])
    while events:
        count = chance.choice([1] * 200 + [2, 3])
        stages.take(b"".join(events[:count]))
        del events[:count]
        if chance.random() < 0.2:
            transcript.catch_up()
    transcript.catch_up()
    assert (text.encoded.decode(), text.obstacle) == ("".join(words), None)
