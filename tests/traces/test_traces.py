"""Each test runs a process of its own, since imports, exporter threads and the exit are under test."""

import asyncio
import contextlib
import json
import socket

import grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from tritonclient.grpc import service_pb2_grpc

from tests.kserve import messages
from tests.kserve.conftest import grpc_poller  # noqa: F401 - a fixture
from tests.support import wire
from tests.support.client import fetch
from tests.support.process import TailraceProcess
from tests.support.streams import CHAT, DONE, MODEL, chat_events, event, request_body
from tests.support.waiting import until
from tests.traces.receiver import Receiver, attributes

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"
USAGE = event({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}})
WHOLE = [*chat_events(("SECRET-output", "b", "c"))[:-1], USAGE, DONE]


@contextlib.asynccontextmanager
async def running(worker, env, **settings):
    with TailraceProcess(env=env, stop_timeout=8, WORKER_URL=worker.url, **settings) as tailrace:
        await asyncio.to_thread(tailrace.wait_ready)
        yield tailrace
    assert tailrace.returncode == 0


async def ask(tailrace, request_id, *headers, target=CHAT, body=None):
    body = body or request_body(prompt="SECRET-prompt")
    lines = [f"POST {target} HTTP/1.1", "Host: h", "Content-Type: application/json"]
    lines += [f"Content-Length: {len(body)}", f"X-Request-Id: {request_id}", *headers, "", ""]
    return await fetch(tailrace.address, "\r\n".join(lines).encode("latin-1") + body)


async def test_each_request_gives_one_span_in_the_callers_trace(worker):
    with Receiver() as receiver:
        # Nothing is exported before the exit, so all spans share a batch, and the last flush is tested.
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "60000"}
        async with running(worker, env, GRPC_LISTEN="127.0.0.1:0") as tailrace:
            worker.script = wire.STREAM_HEAD + wire.chunked(WHOLE)
            traced = (f"TraceParent: {TRACEPARENT}", "tracestate: a=1", "tracestate: b=2")
            key = "Authorization: Bearer SECRET-key"
            await ask(tailrace, "whole", *traced, key, target=f"{CHAT}?q=SECRET-query")
            await ask(tailrace, "unsampled", f"traceparent: {TRACEPARENT[:-1]}0", "tracestate: junk")
            odd_body = json.dumps({"model": "\ud800", "stream": True, "n": 10**30}).encode()
            huge_usage = event({"choices": [], "usage": {"prompt_tokens": 10**30, "completion_tokens": 3}})
            worker.script = wire.STREAM_HEAD + wire.chunked([*chat_events()[:-1], huge_usage, DONE])
            await ask(tailrace, "odd", "traceparent: junk", "User-Agent: \xff", body=odd_body)
            worker.script = wire.STREAM_HEAD + wire.chunked(chat_events()[:2])
            await ask(tailrace, "cut")
            await ask(tailrace, "refused", target="/sleep")
            await fetch(tailrace.address, b"not http\r\n\r\n")
            await fetch(tailrace.address, wire.get("/health"))
            worker.script = messages.ANSWER
            address = tailrace.wait_log(event="listening")["grpc_address"]
            async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                await service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
                    messages.request("SECRET-prompt", request_id="grpc"),
                    metadata=[("traceparent", TRACEPARENT), ("authorization", "Bearer SECRET-key")],
                )

    lines = {line["request_id"]: line for line in tailrace.log.find(event="request")}
    spans = {attributes(span)["tailrace.request_id"]: span for span in receiver.spans}
    calls = {call.header("X-Request-Id"): call for call in worker.calls}
    assert len(lines) == 7
    assert len(receiver.spans) == 6
    assert spans.keys() == lines.keys() - {"unsampled"}
    assert b"SECRET" not in receiver.raw
    assert not tailrace.log.find(event="library_message")
    assert receiver.resources[0]["service.name"] == "tailrace"
    for name, span in spans.items():
        assert span.kind == Span.SPAN_KIND_SERVER
        assert lines[name]["trace_id"] == span.trace_id.hex()
        assert attributes(span)["tailrace.outcome"] == lines[name]["outcome"]
        assert (span.trace_id.hex() == TRACE_ID) == (name in ("whole", "grpc"))
        assert span.parent_span_id.hex() == (PARENT_ID if name in ("whole", "grpc") else "")
        if name in calls:
            [passed_on] = calls[name].values("traceparent")
            assert passed_on.startswith(f"00-{span.trace_id.hex()}-{span.span_id.hex()}-")
    assert calls["whole"].values("tracestate") == ["a=1,b=2"]
    assert calls["unsampled"].header("traceparent").endswith("-00")

    assert (spans["whole"].name, spans["whole"].status.code) == (f"chat {MODEL}", Status.STATUS_CODE_UNSET)
    assert (
        attributes(spans["whole"]).items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "vllm",
            "gen_ai.request.model": MODEL,
            "gen_ai.request.stream": True,
            "gen_ai.response.finish_reasons": ["stop"],
            "gen_ai.usage.input_tokens": 5,
            "gen_ai.usage.output_tokens": 3,
            "tailrace.outcome": "completed",
        }.items()
    )
    assert attributes(spans["whole"])["gen_ai.response.time_to_first_chunk"] > 0
    assert attributes(spans["cut"])["tailrace.findings"] == ["finish_missing"]
    for name, reason in (("cut", "unfinished"), ("refused", "route")):
        assert attributes(spans[name])["error.type"] == reason
        assert spans[name].status.code == Status.STATUS_CODE_ERROR
    assert spans["grpc"].name == f"text_completion {MODEL}"
    assert attributes(spans["grpc"])["tailrace.protocol"] == "grpc"


async def test_a_collector_that_is_down_and_then_silent_holds_up_neither_streams_nor_the_exit(worker):
    worker.script = wire.STREAM_HEAD + wire.chunked(WHOLE)
    with socket.socket() as collector, contextlib.ExitStack() as stack:
        collector.bind(("127.0.0.1", 0))
        collector.setblocking(False)
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
            "OTEL_BSP_MAX_QUEUE_SIZE": "4",
        }
        async with running(worker, env) as tailrace:

            async def streams_are_whole():
                for number in range(10):
                    response = await ask(tailrace, number)
                    assert (response.body, response.ending) == (b"".join(WHOLE), "complete")

            await streams_are_whole()
            await until(
                lambda: any("exporter" in line.get("logger", "") for line in tailrace.lines),
                "an export to fail",
            )
            collector.listen()
            async with asyncio.timeout(10):
                stack.enter_context((await asyncio.get_running_loop().sock_accept(collector))[0])
            await streams_are_whole()
    assert len(tailrace.log.find(event="request", outcome="completed")) == 20


async def test_with_traces_off_the_headers_pass_and_nothing_is_imported(worker):
    worker.script = wire.STREAM_HEAD + wire.chunked(WHOLE)
    async with running(worker, {"PYTHONPROFILEIMPORTTIME": "1"}) as tailrace:
        await ask(tailrace, "off", f"TraceParent: {TRACEPARENT}", "tracestate: a=1 , junk")
    assert worker.saw(f"TraceParent: {TRACEPARENT}\r\ntracestate: a=1 , junk\r\n".encode())
    assert tailrace.wait_log(event="request")["trace_id"] is None
    imports = "\n".join(line["text"] for line in tailrace.log.find(event="not_json"))
    assert "proxy.report.traces" in imports
    assert "opentelemetry" not in imports
