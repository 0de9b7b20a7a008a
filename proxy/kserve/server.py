"""The gRPC server, on the relay's own event loop, with standard health checking."""

import asyncio
import os
import resource
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from proxy.kserve.call import SERVICE
from proxy.kserve.front import GrpcParts, InferenceService
from proxy.kserve.inbox import max_message_bytes
from proxy.runtime.address import Address, TcpAddress, UnixAddress, listen
from proxy.runtime.ticker import retrying
from proxy.settings import PREFIX, Settings, SettingsError

_HEALTH_SERVICES = ("", SERVICE)
_GRACE_S = 1
_FOR_EVER_S = 10**8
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
        "grpc.so_reuseport": 1,
    }
    return [(name, min(value, _MAX_OPTION)) for name, value in limits.items()]


class GrpcServer:
    """grpcio binds its port for itself, so each relay does, and for a moment two share it."""

    def __init__(self, address: Address, parts: GrpcParts, *, is_first: bool) -> None:
        self._parts = parts
        self._server = grpc.aio.server(
            handlers=[InferenceService(parts).handler()], options=_options(parts.settings)
        )
        self._checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._checks, self._server)
        self._reporter: asyncio.Task[None] | None = None
        self._draft: Path | None = None
        self._is_old = False
        try:
            self.address = self._bind(address, is_first)
        except (RuntimeError, OSError):
            raise SettingsError(
                f"{PREFIX}GRPC_LISTEN: cannot listen on {address}. "
                f"Free that address or choose another, as in {PREFIX}GRPC_LISTEN=127.0.0.1:8001"
            ) from None

    async def accept(self) -> None:
        self._reporter = asyncio.get_running_loop().create_task(
            retrying(lambda: _report_health(self._checks, self._parts)), name="gRPC health"
        )
        await self._server.start()
        if self._draft and isinstance(self.address, UnixAddress):
            self._draft.replace(self.address.path)

    async def until_finished(self) -> None:
        """For an old relay: sends its clients to the new one, and returns when its calls have ended."""
        self._is_old = True
        await self._server.stop(_FOR_EVER_S)

    async def close(self) -> None:
        if self._reporter:
            self._reporter.cancel()
            await asyncio.wait([self._reporter])
            if isinstance(self.address, UnixAddress) and not self._is_old:
                self.address.path.unlink(missing_ok=True)
        await self._server.stop(_GRACE_S)

    def _bind(self, address: Address, is_first: bool) -> Address:
        if is_first:
            # With SO_REUSEPORT, a second tailrace would share the address without a word.
            for listening in listen(address, 0o600):
                listening.close()
        if isinstance(address, TcpAddress):
            return replace(address, port=int(self._server.add_insecure_port(str(address))))
        # gRPC removes the file that it bound when it stops, by when that may be the next relay's.
        self._draft = address.path.with_name(f".{os.getpid()}")
        self._server.add_insecure_port(str(UnixAddress(self._draft)))
        return address


async def _report_health(checks: Any, parts: GrpcParts) -> None:
    statuses = health_pb2.HealthCheckResponse
    while True:
        ready = parts.is_ready()
        for service in _HEALTH_SERVICES:
            await checks.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)
        await parts.changes.until(parts.is_ready if not ready else lambda: not parts.is_ready())
