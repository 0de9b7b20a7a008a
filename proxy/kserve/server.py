"""The gRPC server, on the relay's own event loop, with standard health checking."""

import asyncio
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from proxy.kserve.call import SERVICE
from proxy.kserve.front import GrpcParts, InferenceService
from proxy.kserve.inbox import max_message_bytes
from proxy.runtime.address import Address, TcpAddress, UnixAddress, remove_stale_socket
from proxy.runtime.ticker import retrying
from proxy.settings import PREFIX, Settings, SettingsError

_HEALTH_SERVICES = ("", SERVICE)
_GRACE_S = 1
_MAX_OPTION = 2**31 - 2  # the next means "no limit"
_WINDOW_BYTES = 64 * 1024
_SPARE_CALLS = 128
_PING_MS = 60_000


def _options(settings: Settings) -> list[tuple[str, int]]:
    idle_ms = max(1000, round(settings.body_timeout_s * 1000))
    limits = {
        "grpc.max_receive_message_length": max_message_bytes(settings),
        # With probing, the window grows to megabytes, which each call may fill before we read it.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": _WINDOW_BYTES,
        # More than can be admitted or queued, so that the excess is refused and not left to wait.
        "grpc.max_concurrent_streams": settings.max_inflight + settings.max_queue + _SPARE_CALLS,
        # Idle HTTP connections can take half of the descriptors, and requests need the rest.
        "grpc.max_allowed_incoming_connections": resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4,
        "grpc.server_handshake_timeout_ms": idle_ms,
        "grpc.max_connection_idle_ms": idle_ms,
        # Only the end of its connection frees a reply that a frozen or vanished client never takes.
        "grpc.keepalive_time_ms": _PING_MS,
        "grpc.keepalive_timeout_ms": _PING_MS,
        # By default a second server would share the port without a word.
        "grpc.so_reuseport": 0,
    }
    return [(name, min(value, _MAX_OPTION)) for name, value in limits.items()]


def _bind(server: Any, address: Address) -> int:
    with suppress(RuntimeError, OSError):
        if isinstance(address, UnixAddress):
            remove_stale_socket(address.path)
        # gRPC would unlink a socket that another server listens on.
        if isinstance(address, TcpAddress) or not address.path.exists():
            return int(server.add_insecure_port(str(address)))
    raise SettingsError(
        f"{PREFIX}GRPC_LISTEN: cannot listen on {address}. "
        f"Free that address or choose another, as in {PREFIX}GRPC_LISTEN=127.0.0.1:8001"
    )


@asynccontextmanager
async def serving(address: Address, parts: GrpcParts) -> AsyncIterator[Address]:
    """Yields the address that was bound."""
    server = grpc.aio.server(handlers=[InferenceService(parts).handler()], options=_options(parts.settings))
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    port = _bind(server, address)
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
