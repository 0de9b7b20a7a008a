"""COUNT_TOKENS beside the prefill hand-off and RECOVER, and what it leaves in memory."""

import asyncio
import gc
import json

import pytest

from tests.callers.test_counting import BOTH, REFUSED, anonymous, captured, counts
from tests.prefill.phases import PARAMS, PREFILLED, address_of, via
from tests.support import wire
from tests.support.engine import Engine
from tests.support.fake_worker import FakeWorker
from tests.support.recovering import ask, begin, crash
from tests.support.waiting import until

SENT = captured("vllm-0.35.0", "chat_stream_continuous_usage")


async def test_a_handed_off_request_is_counted_and_keeps_its_blocks_when_sent_again(start):
    async with FakeWorker() as prefiller:
        prefiller.script = PREFILLED
        tailrace = await start(COUNT_TOKENS="true", PREFILL_ALLOW=address_of(prefiller))
        client, call = await tailrace.begin(via(prefiller))
        assert "stream_options" not in json.loads(prefiller.calls[0].body)
        call.send(wire.STREAM_HEAD, wire.chunk(SENT), wire.LAST_CHUNK)
        would_get = captured("vllm-0.35.0", "chat_stream")
        assert anonymous((await client.read_response()).body) == anonymous(would_get)
        assert await counts(tailrace) == (33, 8)

        _, call = await tailrace.begin(via(prefiller))
        call.send(REFUSED)
        first, again = json.loads(call.body), json.loads((await tailrace.worker.next_call()).body)
        assert (first, again["kv_transfer_params"]) == (again | {"stream_options": BOTH}, PARAMS)


async def test_a_prefill_workers_refusal_reaches_the_client_as_it_is(start):
    async with FakeWorker() as prefiller:
        prefiller.script = REFUSED
        tailrace = await start(COUNT_TOKENS="true", RECOVER="true", PREFILL_ALLOW=address_of(prefiller))
        response = await tailrace.fetch(via(prefiller))
        assert (response.status, response.json()) == (400, {"error": {"message": "Unknown field"}})
        line = await tailrace.request_line()
        assert (line["outcome"], line["reason"]) == ("http_error", "worker_4xx")
        assert (len(prefiller.calls), tailrace.worker.calls) == (1, [])


async def test_a_stream_that_is_cancelled_in_its_second_attempt_counts_both(start, worker):
    engine, tailrace = Engine(worker), await start(COUNT_TOKENS="true", RECOVER="true")
    client, call = await begin(tailrace, engine, ask())
    call.send(wire.STREAM_HEAD, *map(wire.chunk, engine.events_for(call)[:4]))
    crash(engine, call)
    await call.wait_closed()
    engine.come_back()
    engine.holds = True
    await until(lambda: len(engine.generations) == 2, "the second attempt")
    second = engine.generations[1]
    second.send(wire.STREAM_HEAD, *map(wire.chunk, engine.events_for(second)[:3]))
    response = await client.read_head()
    while response.body.count(b"\n\ndata:") < 5:
        await response.read_body(len(response.body) + 1)
    client.close()
    assert b"usage" not in response.body
    assert await counts(tailrace) == (4, 5)


@pytest.mark.parametrize("recover", ["false", "true"])
async def test_counted_and_repeated_requests_leave_no_garbage_for_the_collector(start, worker, recover):
    tailrace = await start(COUNT_TOKENS="true", RECOVER=recover, CLIENTS="*:priority=1")
    held = SENT[: SENT.index(b"\n\n", SENT.index(b'"length"')) + 2]
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for count, is_refused in enumerate((False, True), 1):
            client, call = await tailrace.begin(ask())
            if is_refused:
                call.send(REFUSED)
                call = await worker.next_call()
            call.send(wire.STREAM_HEAD, wire.chunk(held))
            await (await client.read_head()).read_body(1)
            client.close()
            await tailrace.request_line(count)
        await until(lambda: not tailrace.service.wiring.http.open, "the connections to close")
        await asyncio.sleep(0)
        gc.collect()
        kinds = {type(left) for left in gc.garbage if type(left).__module__.startswith("proxy.")}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not kinds


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/v1/score"])
async def test_embeddings_and_scores_are_counted_by_their_usage(tailrace, path):
    answer = {"data": [], "usage": {"prompt_tokens": 7, "total_tokens": 7}}
    await tailrace.relay(wire.post(path, b'{"input": "a"}'), wire.response(json.dumps(answer).encode()))
    assert await counts(tailrace) == (7, 0)
    assert await tailrace.metric("tailrace_client_input_tokens_total") == 7
    assert await tailrace.metric("tailrace_client_uncounted_total") == 0
