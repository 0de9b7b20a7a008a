"""gRPC calls whose worker is lost."""

import re

import pytest

from tests.kserve.conftest import grpc_poller, serve  # noqa: F401 - fixtures
from tests.kserve.messages import failure, is_final, output, request
from tests.support import wire
from tests.support.engine import ANSWER, ERROR, json_response
from tests.support.recovering import DYING_WORDS, next_generation

TIMEOUT_S = 30


def inference(streams=False, **sampling):
    return request("Go<assistant>", stream=streams, sampling={"max_tokens": 100, **sampling})


@pytest.fixture
async def tailrace(serve, engine):  # noqa: F811
    engine.holds = True
    return await serve(RECOVER="true")


async def lose_worker(engine, events):
    """With None, it dies before its head."""
    call = await next_generation(engine, 1)
    engine.die()
    if events is None:
        call.send(json_response(ERROR, "500 Internal Server Error"))
    else:
        call.send(wire.STREAM_HEAD, *map(wire.chunk, engine.events_for(call)[:events]), DYING_WORDS)
    await call.wait_closed()
    engine.come_back()


CUTS = pytest.mark.parametrize(("events", "recovery"), [(None, "retried"), (0, "retried"), (5, "continued")])


@pytest.mark.parametrize("sampling", [{}, {"structured_outputs": {"regex": ".*"}}])
@pytest.mark.parametrize("events", [None, 0, 5, -1])
async def test_a_unary_call_is_retried_at_any_point(plugin, tailrace, engine, events, sampling):
    call = tailrace.stub.ModelInfer(inference(**sampling), timeout=TIMEOUT_S)
    await lose_worker(engine, events)
    assert output(await call) == [ANSWER]
    line = await tailrace.request_line()
    assert (line["protocol"], line["outcome"], line["recovery"]) == ("grpc", "completed", "retried")
    assert (line["findings"], engine.generations[1].body) == ([], engine.generations[0].body)


@CUTS
async def test_a_streaming_call_gets_each_piece_once_and_one_final_reply(tailrace, engine, events, recovery):
    call = tailrace.stub.ModelStreamInfer(iter([inference(streams=True)]), timeout=TIMEOUT_S)
    await lose_worker(engine, events)
    replies = [reply async for reply in call]
    assert "".join(output(reply)[0] for reply in replies) == ANSWER
    assert [is_final(reply) for reply in replies] == [False] * (len(replies) - 1) + [True]
    line = await tailrace.request_line()
    assert (line["outcome"], line["recovery"], len(engine.generations)) == ("completed", recovery, 2)


async def test_a_sampled_streaming_call_goes_on_from_its_token_ids(plugin, tailrace, engine):
    call = tailrace.stub.ModelStreamInfer(iter([inference(streams=True, temperature=1)]), timeout=TIMEOUT_S)
    await lose_worker(engine, 2)
    text = "".join([output(reply)[0] async for reply in call])
    [(_, answer)] = engine.runs.values()
    assert text == "".join(re.findall(r'"text": "(.*?)"', answer.decode()))
    line = await tailrace.request_line()
    assert (line["outcome"], line["recovery_by"]) == ("completed", "tokens")


async def test_a_unary_call_that_gets_no_worker_in_time_fails_without_its_text(serve, engine):  # noqa: F811
    engine.holds = True
    tailrace = await serve(RECOVER="true", RECOVER_TIMEOUT="300ms")
    call = tailrace.stub.ModelInfer(inference(), timeout=TIMEOUT_S)
    first = await next_generation(engine, 1)
    engine.die()
    first.send(wire.STREAM_HEAD, *map(wire.chunk, engine.events_for(first)[:5]), DYING_WORDS)
    assert (await failure(call))[0] == "INTERNAL"
    line = await tailrace.request_line()
    assert (line["outcome"], line["recovery"]) == ("failed", "failed")


async def test_a_cancelled_call_ends_its_wait(tailrace, engine):
    call = tailrace.stub.ModelInfer(inference(), timeout=TIMEOUT_S)
    first = await next_generation(engine, 1)
    engine.die()
    first.reset()
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    call.cancel()
    line = await tailrace.request_line()
    assert (line["outcome"], line["recovery"]) == ("cancelled", None)
