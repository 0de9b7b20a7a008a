"""The gRPC server, on the relay's own event loop, with standard health checking."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2_grpc

from proxy.kserve.front import GrpcParts, InferenceService
from proxy.runtime.address import Address, TcpAddress
from proxy.runtime.ticker import retrying
from proxy.settings import PREFIX, SettingsError

_HEALTH_SERVICES = ("", "inference.GRPCInferenceService")
_GRACE_S = 1
_MAX_MESSAGE_BYTES = 2**31 - 1


@asynccontextmanager
async def serving(address: Address, parts: GrpcParts) -> AsyncIterator[Address]:
    """Yields the address that was bound."""
    settings = parts.settings
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", min(settings.max_body_bytes, _MAX_MESSAGE_BYTES)),
            # By default a second server would share the port without a word.
            ("grpc.so_reuseport", 0),
        ]
    )
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(InferenceService(parts), server)
    try:
        port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise SettingsError(
            f"{PREFIX}GRPC_LISTEN: cannot listen on {address}. "
            f"Free that address or choose another, as in {PREFIX}GRPC_LISTEN=127.0.0.1:8001"
        ) from None
    reporter = asyncio.get_running_loop().create_task(
        retrying(lambda: _report_health(checks, parts)), name="gRPC health"
    )
    try:
        await server.start()
        yield replace(address, port=port) if isinstance(address, TcpAddress) else address
    finally:
        reporter.cancel()
        await asyncio.wait([reporter])
        await server.stop(_GRACE_S)


async def _report_health(checks: Any, parts: GrpcParts) -> None:
    statuses = health_pb2.HealthCheckResponse
    while True:
        ready = parts.is_ready()
        for service in _HEALTH_SERVICES:
            await checks.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)
        await parts.changes.until(parts.is_ready if not ready else lambda: not parts.is_ready())
