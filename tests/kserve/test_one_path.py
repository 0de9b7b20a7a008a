"""What holds for a request over HTTP holds for one over gRPC."""

import pytest

from tests.kserve.messages import ANSWER, TEXT, answer, failure, output, piece, request, stream_all
from tests.support import wire
from tests.support.client import fetch
from tests.support.streams import MODEL, event
from tests.support.waiting import within


async def test_the_id_and_key_reach_the_worker_and_the_request_is_logged_and_counted(serve, worker):
    tailrace = await serve()
    usage = event({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 1}})
    worker.script = answer(piece("a", "stop"), usage)
    reply = await tailrace.stub.ModelInfer(
        request(request_id="r-1"), metadata=[("authorization", "Bearer k3y")]
    )
    assert reply.id == worker.calls[0].header("X-Request-Id") == "r-1"
    assert worker.calls[0].header("Authorization") == "Bearer k3y"
    line = await tailrace.request_line(request_id="r-1")
    expected = {"protocol": "grpc", "outcome": "completed", "model": MODEL, "input_tokens": 3}
    assert expected.items() <= line.items()
    assert "k3y" not in str(line)
    assert await tailrace.metric("tailrace_requests_total", outcome="completed", model=MODEL) == 1

    reply = await tailrace.stub.ModelInfer(request())
    assert worker.calls[1].header("Authorization") is None
    assert (await tailrace.request_line(2))["request_id"] == reply.id
    assert (await tailrace.stub.ModelInfer(request(request_id="a\r\nEvil: 1"))).id == "a\r\nEvil: 1"
    assert not worker.saw(b"Evil")


async def test_slots_are_shared_with_http_and_a_drain_lets_open_requests_finish(serve, worker):
    tailrace = await serve(MAX_INFLIGHT=1, MAX_QUEUE=1)
    stub = tailrace.stub
    running = stub.ModelInfer(request())
    call = await worker.next_call()
    queued = stub.ModelInfer(request())
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    assert (await failure(stub.ModelInfer(request())))[0] == "RESOURCE_EXHAUSTED"
    assert (await tailrace.fetch(wire.post("/v1/completions"))).status == 503

    tailrace.request_stop()
    assert (await failure(queued))[0] == "UNAVAILABLE"
    [refused] = await stream_all(stub, request())
    assert "UNAVAILABLE: tailrace is draining" in refused.error_message
    call.send(ANSWER)
    assert output(await running) == [TEXT]
    assert await tailrace.task == 0


async def test_a_cancel_or_a_deadline_closes_the_workers_connection(serve, worker):
    tailrace = await serve()
    stream = tailrace.stub.ModelStreamInfer(iter([request(stream=True)] * 2))
    calls = [await worker.next_call(), await worker.next_call()]
    calls[0].send(wire.STREAM_HEAD, wire.chunk(piece("a")))
    await stream.read()
    stream.cancel()
    assert await within(0.1, lambda: all(call.closed for call in calls))

    unary = tailrace.stub.ModelInfer(request())
    call = await worker.next_call()
    unary.cancel()
    assert await within(0.1, lambda: call.closed)

    unary = tailrace.stub.ModelInfer(request(), timeout=1.5)  # it has to reach the worker first
    call = await worker.next_call()
    assert (await failure(unary))[0] == "DEADLINE_EXCEEDED"
    assert await within(0.1, lambda: call.closed)
    await tailrace.request_line(4, outcome="cancelled", reason="client_closed")


async def flooded(tailrace):
    """A stream whose client has read nothing, once the worker can send no more."""
    stream = tailrace.stub.ModelStreamInfer(timeout=10)
    await stream.write(request(stream=True))
    await stream.done_writing()
    call = await tailrace.worker.next_call()
    call.send(wire.STREAM_HEAD)
    sent = await call.flood(lambda data: wire.chunk(piece(data.decode())))
    return stream, call, sent.decode()


async def test_a_client_that_stops_reading_pauses_the_worker_and_loses_nothing(serve):
    tailrace = await serve()
    stream, call, sent = await flooded(tailrace)
    call.send(wire.chunked([piece("", "stop"), b"data: [DONE]\n\n"]))
    assert "".join([output(reply)[0] async for reply in stream]) == sent

    stream, call, _ = await flooded(tailrace)
    stream.cancel()
    assert await within(0.1, lambda: call.closed)
    assert (await tailrace.verdict(2))[1:] == ("cancelled", "client_closed")


async def test_a_client_that_never_reads_again_is_cut(serve):
    tailrace = await serve(CLIENT_STALL_TIMEOUT=0.3)
    stream, call, _ = await flooded(tailrace)
    await call.wait_closed()
    assert (await tailrace.verdict())[1:] == ("timed_out", "client_stall")

    async def read_on():
        return [reply async for reply in stream]

    assert await failure(read_on()) == ("DEADLINE_EXCEEDED", "The client stopped reading.")


@pytest.mark.parametrize("call", ["unary", "stream"])
async def test_a_message_over_max_body_is_refused(serve, worker, call):
    stub = (await serve(MAX_BODY="1KiB")).stub
    asked = request("x" * 2048)
    code, _ = await failure(stub.ModelInfer(asked) if call == "unary" else stream_all(stub, asked))
    assert code == "RESOURCE_EXHAUSTED"
    assert not worker.calls


async def test_a_request_that_a_hung_worker_leaves_waiting_is_evidence_of_the_hang(serve, worker):
    tailrace = await serve(WORKER_STALL_TIMEOUT=0.3)

    async def silence(call):
        pass

    worker.probes["/health_generate"] = worker.other_probes = silence
    code, message = await failure(tailrace.stub.ModelInfer(request(), timeout=5))
    assert (code, "hung" in message) == ("DEADLINE_EXCEEDED", True)
    assert (await tailrace.verdict())[1:] == ("timed_out", "worker_hung")


async def test_an_operators_cancel_and_a_hurried_stop_each_end_a_request_with_an_error(serve, worker):
    tailrace = await serve()
    stream = tailrace.stub.ModelStreamInfer(timeout=5)
    for name in "ab":
        await stream.write(request(request_id=name))
        await worker.next_call()
    await fetch(tailrace.admin_address, wire.post("/requests/a/cancel"))
    assert (await stream.read()).error_message.startswith("[request id: a] ABORTED")
    tailrace.request_stop()
    tailrace.request_stop()
    assert (await stream.read()).error_message.startswith("[request id: b] UNAVAILABLE")
    await stream.done_writing()
    assert await tailrace.task == 0
