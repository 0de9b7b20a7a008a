import asyncio
import contextlib

import grpc
import pytest
from tritonclient.grpc import service_pb2_grpc


@pytest.fixture(scope="session", autouse=True)
def grpc_poller():
    """gRPC's poller has a socket pair for the whole process, which would count as one test's leak."""

    async def hold():
        grpc.aio.init_grpc_aio()

    asyncio.run(hold())


@pytest.fixture
async def serve(start):
    """As `start`, with `grpc_address`, `channel` and `stub` on the result."""
    async with contextlib.AsyncExitStack() as stack:

        async def serve(**settings):
            tailrace = await start(GRPC_LISTEN="127.0.0.1:0", **settings)
            tailrace.grpc_address = (await tailrace.wait_log(event="listening"))["grpc_address"]
            # A window that does not grow, so that a client that stops reading is felt soon.
            options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
            channel = grpc.aio.insecure_channel(tailrace.grpc_address, options)
            tailrace.channel = await stack.enter_async_context(channel)
            tailrace.stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            return tailrace

        yield serve
