"""A worker and its HTTP and gRPC clients, for the one scenario that the C generator cannot play.

It takes a window's length as its argument, and is driven as loadgen/main.c is. Its plans are PROTOCOLS.
"""

import asyncio
import functools
import json
import math
import os
import random
import selectors
import socket
import sys
import time
from collections.abc import AsyncIterator

import aiohttp
import grpc
import msgspec
from aiohttp import web
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.bench import shapes
from tests.bench.generator import BenchError, Reading, Series, cpu_ns
from tests.bench.loads import TICK_S
from tests.bench.protocols import PROTOCOLS, STREAMS

# Five ticks have no factor in common with STREAMS, so the streams land on evenly spaced phases.
RAMP_S = 5 * TICK_S
SETTLE_S = 0.1
GRACE_S = 5
AUTHORIZATION = f"Bearer {shapes.API_KEY}"
# A connection for each client, as over HTTP, and none through a proxy named in the environment.
CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


async def sleep_until(moment: float) -> None:
    await asyncio.sleep(moment - time.monotonic())


class Load:
    """Stream `n` has the prompt `n`, by which the worker knows what to answer."""

    def __init__(self, window_s: float, session: aiohttp.ClientSession) -> None:
        self._window_s, self._session = window_s, session
        self._length = math.ceil((RAMP_S + SETTLE_S + window_s) / TICK_S) + 2
        self._texts = [shapes.token_texts(random.Random(seed), self._length) for seed in range(STREAMS)]
        self._events = [shapes.completion_events(f"{n:016x}", text) for n, text in enumerate(self._texts)]
        self._channels: dict[tuple[int, int], grpc.aio.Channel] = {}
        self._began = 0.0
        self._delivered = 0

    def _planned_start(self, number: int) -> float:
        return self._began + number * RAMP_S / STREAMS

    async def answer(self, request: web.Request) -> web.StreamResponse:
        if request.path == "/health":
            return web.Response()
        if request.path == "/v1/models":
            return web.json_response(shapes.MODEL_LIST)
        prompt = (await request.json())["prompt"] if request.path == "/v1/completions" else ""
        if not prompt.isdecimal():  # tailrace's own probes, which the C worker also answers so
            raise web.HTTPNotFound
        number = int(prompt)
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        # A late request slips by whole ticks, so that it keeps its phase.
        now = time.monotonic()
        tick_zero = now - (now - self._planned_start(number)) % TICK_S
        for tick, event in enumerate(self._events[number], 1):
            await sleep_until(tick_zero + min(tick, self._length) * TICK_S)
            await response.write(event)
        return response

    async def _over_http(self, port: int, number: int) -> AsyncIterator[tuple[str, str]]:
        body = {"model": shapes.MODEL, "prompt": str(number), "max_tokens": self._length, "stream": True}
        async with self._session.post(
            f"http://127.0.0.1:{port}/v1/completions",
            json=body | {"stream_options": {"include_usage": True}},  # as a gRPC request does
            headers={"authorization": AUTHORIZATION},
            raise_for_status=True,
        ) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line.removeprefix(b"data: ")).get("choices", ()):
                        yield choice["text"], choice["finish_reason"] or ""

    async def _over_grpc(self, port: int, number: int) -> AsyncIterator[tuple[str, str]]:
        if (port, number) not in self._channels:
            self._channels[port, number] = grpc.aio.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS)
        request = service_pb2.ModelInferRequest(model_name=shapes.MODEL)
        request.parameters["max_tokens"].int64_param = self._length
        prompt = request.inputs.add(name="text_input", datatype="BYTES", shape=[1])
        prompt.contents.bytes_contents.append(b"%d" % number)
        request.inputs.add(name="stream", datatype="BOOL", shape=[1]).contents.bool_contents.append(True)
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channels[port, number])
        metadata = [("authorization", AUTHORIZATION)]
        async for reply in stub.ModelStreamInfer(iter([request]), metadata=metadata, wait_for_ready=True):
            if reply.error_message:
                raise BenchError(reply.error_message)
            # Each output is one element, after its 4-byte length.
            text, reason = (raw[4:].decode() for raw in reply.infer_response.raw_output_contents)
            yield text, reason

    async def _follow(self, protocol: str, port: int, number: int) -> None:
        await sleep_until(self._planned_start(number))
        client = self._over_grpc if protocol == "grpc" else self._over_http
        texts, reasons = [], []
        async for text, reason in client(port, number):
            self._delivered += 1
            texts.append(text)
            reasons.append(reason)
        if texts != self._texts[number] or reasons[-1] != "length":
            raise BenchError(
                f"stream {number} is not what the worker sent: {len(texts)} of {self._length} events came"
            )

    def _counters(self, pids: list[int]) -> list[int]:
        return [time.monotonic_ns(), sum(map(cpu_ns, pids)), time.process_time_ns(), self._delivered]

    async def _measure(self, pids: list[int]) -> list[int]:
        await sleep_until(self._began + RAMP_S + SETTLE_S)
        before = self._counters(pids)
        await sleep_until(self._began + RAMP_S + SETTLE_S + self._window_s)
        return [after - earlier for after, earlier in zip(self._counters(pids), before, strict=True)]

    async def run(self, protocol: str, port: int, pids: list[int]) -> Reading:
        self._began, self._delivered = time.monotonic(), 0
        streams = [self._follow(protocol, port, number) for number in range(STREAMS)]
        async with asyncio.timeout(self._length * TICK_S + GRACE_S):
            window, *_ = await asyncio.gather(self._measure(pids), *streams)
        *times_ns, events = window
        return Reading(*times_ns, Series(self._delivered, events), Series(0, 0), Series(0, 0))


async def main(window_s: float) -> None:
    async with aiohttp.ClientSession() as session:
        load = Load(window_s, session)
        listener = socket.create_server(("127.0.0.1", 0))
        await asyncio.get_running_loop().create_server(web.Server(load.answer), sock=listener)
        print(listener.getsockname()[1], flush=True)
        while command := await asyncio.to_thread(sys.stdin.readline):
            index, port, *pids = map(int, command.split())
            try:
                reading = await load.run(PROTOCOLS[index], port, pids)
            except (BenchError, TimeoutError, aiohttp.ClientError, grpc.RpcError) as error:
                cause = str(error) or "some streams were unfinished at the deadline"
                print(f"over {PROTOCOLS[index]}: {cause}", file=sys.stderr, flush=True)
                os._exit(1)  # unwinding the open streams would bury the cause under their errors
            print(msgspec.json.encode(reading).decode(), flush=True)


if __name__ == "__main__":
    # epoll rounds a wait up to a millisecond, which would bunch the events. select does not.
    loop_factory = functools.partial(asyncio.SelectorEventLoop, selectors.SelectSelector())
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(main(float(sys.argv[1])))
