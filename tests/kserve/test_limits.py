"""What a gRPC client can make tailrace hold, and the verdict that it gets past each limit."""

import asyncio
import contextlib
import resource
import socket

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.kserve.messages import ANSWER, TEXT, answer, failure, output, piece, request, stream_all
from tests.support.process import TailraceProcess
from tests.support.waiting import PATIENCE_S, until

MIB = 2**20
INFER = "/inference.GRPCInferenceService/ModelInfer"
METHODS = {"unary": INFER, "stream": "/inference.GRPCInferenceService/ModelStreamInfer"}
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
# Far more than the client's window, and under the limit on one event.
LONG_ANSWER = answer(*[piece("x" * 32768)] * 24, piece("", "stop"))


def channel_to(address):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.aio.insecure_channel(address, options)


def ask(stub, kind, message):
    return stub.ModelInfer(message, timeout=PATIENCE_S) if kind == "unary" else stream_all(stub, message)


async def unread_call(tailrace, kind="unary"):
    """Opened as a stream, since a unary stub reads its reply by itself."""
    method = tailrace.channel.stream_stream(METHODS[kind])
    call = method(timeout=PATIENCE_S)
    await call.write(request().SerializeToString())
    await call.done_writing()
    return call


async def wait_for_client(tailrace):
    async def waits():
        return b'"waiting_for":"client"' in (await tailrace.admin("/status")).body

    await until(waits, "a request to wait for its client")


@contextlib.asynccontextmanager
async def as_process(worker, **settings):
    with contextlib.ExitStack() as stack:
        tailrace = stack.enter_context(
            TailraceProcess(WORKER_URL=worker.url, GRPC_LISTEN="127.0.0.1:0", **settings)
        )
        await asyncio.to_thread(tailrace.wait_ready)
        yield tailrace, tailrace.wait_log(event="listening")["grpc_address"]


@pytest.mark.parametrize("kind", ["unary", "stream"])
async def test_a_request_at_the_worker_keeps_no_copy_of_its_message(worker, kind):
    async def forget(call):
        call.raw.clear()
        call.body.clear()

    worker.script, asked = forget, request("x" * 2 * MIB)
    async with as_process(worker, BODY_BUDGET="16MiB") as (tailrace, address), channel_to(address) as channel:
        stub, process = service_pb2_grpc.GRPCInferenceServiceStub(channel), tailrace.relay
        before, calls = process.memory_info().rss, []
        for _ in range(24):
            calls.append(stub.ModelInfer(asked) if kind == "unary" else stub.ModelStreamInfer(iter([asked])))
            await worker.next_call()
        assert process.memory_info().rss - before < 32 * MIB


@pytest.mark.parametrize("kind", ["unary", "stream"])
async def test_a_message_over_max_body_gets_a_verdict_and_is_told_the_fix(serve, kind):
    tailrace = await serve(MAX_BODY="1KiB")
    code, message = await failure(ask(tailrace.stub, kind, request("x" * MIB)))
    assert (code, "TAILRACE_MAX_BODY" in message) == ("RESOURCE_EXHAUSTED", True)
    assert await tailrace.verdict() == (413, "rejected", "body_too_large")


@pytest.mark.parametrize("kind", ["unary", "stream"])
async def test_a_message_that_grpc_refuses_unread_gets_a_verdict(serve, kind):
    tailrace = await serve(MAX_BODY="1KiB")
    call = tailrace.channel.stream_stream(METHODS[kind])(iter([bytes(5 * MIB)]), timeout=PATIENCE_S)
    assert (await call.code()).name == "RESOURCE_EXHAUSTED"
    assert await tailrace.verdict() == (413, "rejected", "body_too_large")


async def test_a_message_over_max_body_harms_no_other_request_of_its_stream(serve, worker):
    stream = (await serve(MAX_BODY="1KiB")).stub.ModelStreamInfer(timeout=PATIENCE_S)
    for prompt in ("before", "x" * 2048, "after"):
        await stream.write(request(prompt))
    await stream.done_writing()
    assert "TAILRACE_MAX_BODY" in (await stream.read()).error_message
    for _ in range(2):
        (await worker.next_call()).send(ANSWER)
        assert output(await stream.read()) == [TEXT]
    assert (await stream.code()).name == "RESOURCE_EXHAUSTED"


async def test_a_message_that_is_broken_or_costly_to_decode_is_refused_with_a_verdict(serve, worker):
    tailrace = await serve()
    good = request().SerializeToString()
    numbers = request(raw=False)
    numbers.inputs[0].contents.int64_contents.extend([1] * (MIB + 1))
    table = [
        (b"\xff", "not valid protobuf"),
        (b"\xff" * 2 * MIB, "not valid protobuf"),
        (good + b"\x2a\0" * MIB, "apart from its text"),
        (numbers.SerializeToString(), "apart from its text"),
        (request(sampling={"stop": [[]] * 300_000}).SerializeToString(), "commas"),
        (request(sampling={"lora_name": "x" * 1025}).SerializeToString(), "lora_name"),
    ]
    for count, (data, words) in enumerate(table, 1):
        code, message = await failure(tailrace.channel.unary_unary(INFER)(data))
        assert (code, words in message) == ("INVALID_ARGUMENT", True), message
        assert await tailrace.verdict(count) == (400, "rejected", "bad_request")
    asked = tailrace.stub.ModelReady(service_pb2.ModelReadyRequest(name="x" * 20_000))
    assert (await failure(asked))[0] == "RESOURCE_EXHAUSTED"

    worker.script = ANSWER
    for raw in (True, False):
        assert output(await tailrace.stub.ModelInfer(request("x" * 2 * MIB, raw=raw))) == [TEXT]


async def test_calls_that_leave_before_their_message_have_cancelled(serve, worker):
    tailrace, worker.script = await serve(), ANSWER
    silent = [tailrace.channel.stream_unary(INFER)() for _ in range(20)]
    await tailrace.stub.ModelInfer(request())
    for call in silent:
        call.cancel()
    await tailrace.request_line(len(silent), outcome="cancelled", reason="client_closed")


async def test_a_call_whose_message_never_comes_is_cut_and_holds_up_no_other(serve, worker):
    tailrace, worker.script = await serve(BODY_TIMEOUT=0.3, BODY_BUDGET="1MiB"), ANSWER
    quiet = [tailrace.stub.ModelStreamInfer() for _ in range(4)]
    late = tailrace.channel.stream_unary(INFER)(timeout=PATIENCE_S)
    assert output(await tailrace.stub.ModelInfer(request(), timeout=PATIENCE_S)) == [TEXT]
    assert "TAILRACE_BODY_TIMEOUT" in (await failure(late))[1]
    assert await tailrace.verdict(status=408) == (408, "rejected", "body_timeout")
    await quiet[0].write(request())
    assert output(await quiet[0].read()) == [TEXT]


@pytest.mark.parametrize("kind", ["unary", "stream"])
async def test_a_folded_reply_that_is_never_read_is_not_completed(serve, worker, kind):
    tailrace, worker.script = await serve(CLIENT_STALL_TIMEOUT=0.3), LONG_ANSWER
    call = await unread_call(tailrace, kind)
    assert (await tailrace.verdict())[1:] == ("timed_out", "client_stall")
    await call.read()
    assert await failure(call.read()) == ("DEADLINE_EXCEEDED", "The client stopped reading.")


async def test_unread_replies_share_a_budget_until_their_calls_end(serve, worker):
    tailrace, worker.script = await serve(BODY_BUDGET="4MiB", CLIENT_STALL_TIMEOUT=0.3), LONG_ANSWER
    unread = await unread_call(tailrace)
    await tailrace.verdict(reason="client_stall")
    code, message = await failure(tailrace.stub.ModelInfer(request()))
    assert (code, "TAILRACE_BODY_BUDGET" in message) == ("RESOURCE_EXHAUSTED", True)
    assert (await tailrace.verdict(2))[1] == "failed"
    assert (await stream_all(tailrace.stub, request(stream=True)))[-1].error_message == ""
    worker.script = ANSWER
    assert output(await tailrace.stub.ModelInfer(request())) == [TEXT]

    unread.cancel()
    worker.script = LONG_ANSWER

    async def fits():
        return (await tailrace.stub.ModelInfer(request()).code()).name == "OK"

    await until(fits, "the unread reply's room to be freed")
    assert [await fits() for _ in range(2)] == [True, True]


async def test_a_client_that_leaves_its_reply_unread_has_cancelled(serve, worker):
    tailrace, worker.script = await serve(), LONG_ANSWER
    call = await unread_call(tailrace)
    await wait_for_client(tailrace)
    call.cancel()
    assert (await tailrace.verdict())[1:] == ("cancelled", "client_closed")


async def test_a_prompt_that_every_choice_repeats_is_charged_for_each(serve, worker):
    tailrace = await serve(BODY_BUDGET="4MiB")
    asked = request("x" * 65536, exclude_input_in_output=False, sampling={"n": 128})
    code, message = await failure(tailrace.stub.ModelInfer(asked, timeout=PATIENCE_S))
    assert (code, "exclude_input_in_output" in message) == ("RESOURCE_EXHAUSTED", True)
    assert not worker.calls


async def test_idle_connections_leave_descriptors_for_http_and_are_closed(serve, worker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(resource, "getrlimit", lambda _: (96, 96))
        tailrace = await serve(BODY_TIMEOUT=1)
    host, port = tailrace.grpc_address.split(":")
    worker.script = ANSWER

    async def is_greeted(greeting):
        reader, writer = await asyncio.open_connection(host, port)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(greeting)
            heard = b""
            while data := await reader.read(4096):
                heard += data
                for ping in heard.split(bytes([0, 0, 8, 6, 0, 0, 0, 0, 0]))[1:]:
                    writer.write(bytes([0, 0, 8, 6, 1, 0, 0, 0, 0]) + ping[:8])
            return bool(heard)
        return False

    async with asyncio.timeout(PATIENCE_S):
        greeted = await asyncio.gather(*map(is_greeted, [b"", HTTP2_GREETING] * 10))
    assert sum(greeted) == 96 // 4 // 3  # each takes three descriptors
    assert output(await tailrace.stub.ModelInfer(request(), wait_for_ready=True, timeout=PATIENCE_S)) == [
        TEXT
    ]


async def test_a_unix_socket_is_taken_over_only_when_nothing_listens_on_it(start, socket_dir):
    path = socket_dir / "grpc.sock"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    tailrace = await start(GRPC_LISTEN=f"unix:{path}")
    with TailraceProcess(WORKER_URL=tailrace.worker.url, GRPC_LISTEN=f"unix:{path}") as second:
        assert await asyncio.to_thread(second.wait)
    assert "GRPC_LISTEN: cannot listen on" in second.log.tail()
    async with channel_to(f"unix:{path}") as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert (await stub.ServerLive(service_pb2.ServerLiveRequest())).live
