"""vLLM 0.11 and 0.13 fail a request whose X-Request-Id is that of a live one."""

import pytest

from tests.kserve.messages import ANSWER, TEXT, failure, output, request
from tests.support import wire
from tests.support.client import fetch


@pytest.mark.parametrize("shared", ["1", "x" * 128])
async def test_equal_ids_differ_at_the_worker_and_nowhere_else(serve, worker, shared):
    tailrace = await serve()
    asked = [tailrace.stub.ModelInfer(request(request_id=shared)) for _ in range(3)]
    calls = [await worker.next_call() for _ in asked]
    seen = {call.header("X-Request-Id") for call in calls}
    assert len(seen) == 3
    assert shared in seen
    assert all(each.startswith(shared[:100]) and len(each) <= 128 for each in seen)
    for call in calls:
        call.send(ANSWER)
    for reply in [await each for each in asked]:
        assert (reply.id, output(reply)) == (shared, [TEXT])
    await tailrace.request_line(3, request_id=shared, outcome="completed")


async def test_a_cancel_ends_all_with_that_id_and_the_engine_does_not_see_it_again(serve, worker):
    tailrace = await serve()
    asked = [tailrace.stub.ModelInfer(request(request_id="1")) for _ in range(2)]
    for _ in asked:
        await worker.next_call()
    await fetch(tailrace.admin_address, wire.post("/requests/1/cancel"))
    assert [(await failure(each))[0] for each in asked] == ["ABORTED"] * 2

    worker.script = ANSWER
    assert (await tailrace.stub.ModelInfer(request(request_id="1"))).id == "1"
    assert len({call.header("X-Request-Id") for call in worker.calls}) == 3


async def test_the_id_of_a_live_http_request_is_not_repeated(serve, worker):
    tailrace = await serve()
    await tailrace.begin(wire.post("/v1/completions", b"{}", [("X-Request-Id", "1")]))
    worker.script = ANSWER
    await tailrace.stub.ModelInfer(request(request_id="1"))
    assert worker.calls[1].header("X-Request-Id").startswith("1-")
