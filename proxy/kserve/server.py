"""The gRPC server, on the relay's own event loop, with standard health checking."""

import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import grpc
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from proxy.kserve.bridge import Bridge
from proxy.kserve.call import SERVICE
from proxy.kserve.front import GrpcOptions, InferenceService
from proxy.kserve.inbox import max_message_bytes
from proxy.runtime.tasks import Changes, within
from proxy.settings import PREFIX, Settings, SettingsError

_SERVICES = ("", SERVICE)
_GRACE_S = 1
_HEEDING_S = 5  # for a GOAWAY to reach a client, and the calls that crossed it to reach us
_FOR_EVER_S = 10**8
_MAX_OPTION = 2**31 - 2  # the next means "no limit"
_WINDOW_BYTES = 64 * 1024
_SPARE_CALLS = 128
_PING_MS = 60_000


class HealthService:
    """The calls of grpc.health.v1.Health. The library's own servicer has no way to end a `Watch`."""

    def __init__(self, is_ready: Callable[[], bool], changes: Changes) -> None:
        self._is_ready = is_ready
        self._changes = changes
        self._is_retired = False

    def handler(self) -> Any:
        """The library's own way to register wants a method for every call that its release knows."""
        coding = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        methods = {
            "Check": grpc.unary_unary_rpc_method_handler(self.Check, *coding),
            "Watch": grpc.unary_stream_rpc_method_handler(self.Watch, *coding),
        }
        return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)

    def retire(self) -> None:
        """Ends each `Watch`, which would keep an old relay for ever. Its client is to call again."""
        self._is_retired = True
        self._changes.announce()

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service not in _SERVICES:
            await context.abort(StatusCode.NOT_FOUND)
        return HealthCheckResponse(status=self._status(request.service))

    async def Watch(self, request: Any, context: Any) -> None:
        told = None

        def has_news() -> bool:
            return self._is_retired or self._status(request.service) != told

        while not self._is_retired:
            told = self._status(request.service)
            await context.write(HealthCheckResponse(status=told))
            await self._changes.until(has_news)
        await context.abort(StatusCode.UNAVAILABLE, "tailrace was reloaded. Call Watch again.")

    def _status(self, service: str) -> Any:
        if service not in _SERVICES:
            return HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse.SERVING if self._is_ready() else HealthCheckResponse.NOT_SERVING


def _channel_options(settings: Settings) -> list[tuple[str, int]]:
    idle_ms = max(1000, round(settings.body_timeout_s * 1000))
    limits = {
        "grpc.max_receive_message_length": max_message_bytes(settings),
        # With probing, the window grows to megabytes, which each call may fill before we read it.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": _WINDOW_BYTES,
        # More than can be admitted or queued, so that the excess is refused and not left to wait.
        "grpc.max_concurrent_streams": settings.max_inflight + settings.max_queue + _SPARE_CALLS,
        "grpc.server_handshake_timeout_ms": idle_ms,
        "grpc.max_connection_idle_ms": idle_ms,
        # Only the end of its connection frees a reply that a frozen or vanished client never takes.
        "grpc.keepalive_time_ms": _PING_MS,
        "grpc.keepalive_timeout_ms": _PING_MS,
    }
    return [(name, min(value, _MAX_OPTION)) for name, value in limits.items()]


class GrpcServer:
    """Serves on the keeper's sockets, where connections wait while no relay accepts them."""

    def __init__(self, ports: list[socket.socket], options: GrpcOptions) -> None:
        self._health = HealthService(options.is_ready, options.changes)
        handlers = [InferenceService(options).handler(), self._health.handler()]
        self._server = grpc.aio.server(handlers=handlers, options=_channel_options(options.settings))
        with ExitStack() as held:
            self._bridge = Bridge(ports, self._bind(held), send_timeout_s=2 * _PING_MS / 1000)
            self._held = held.pop_all()

    async def accept(self) -> None:
        await self._server.start()
        self._bridge.accept()

    async def until_finished(self) -> None:
        """For an old relay: sends its clients to the new one, and returns when its calls have ended."""
        self._bridge.retire()
        self._health.retire()
        # Most clients close when their last call ends. grpcio's stop closes the connections of the rest.
        await within(_HEEDING_S, self._bridge.until_finished())
        await self._server.stop(_FOR_EVER_S)
        await self._bridge.until_finished()

    async def close(self) -> None:
        with self._held:
            self._bridge.retire()
            await self._server.stop(_GRACE_S)
            await within(_GRACE_S, self._bridge.until_finished())
            await self._bridge.close()

    def _bind(self, held: ExitStack) -> str:
        """Returns a path to grpcio's socket that only this process has.

        The socket's file is removed at once, so nobody can go round the bridge, and a kill leaves nothing.
        """

        def pin(path: str) -> str:
            descriptor = os.open(path, os.O_PATH)
            held.callback(os.close, descriptor)
            return f"/proc/self/fd/{descriptor}"

        for parent in (None, "/dev/shm"):  # a container with a read-only root still has the second
            with suppress(OSError, RuntimeError), tempfile.TemporaryDirectory(dir=parent) as folder:
                path = f"{pin(folder)}/grpc.sock"  # short enough for a socket, whatever TMPDIR is
                self._server.add_insecure_port(f"unix:{path}")
                return pin(path)
        raise SettingsError(
            f"{PREFIX}GRPC_LISTEN needs a temporary folder for a socket. "
            "Set TMPDIR to a folder that this user can write to."
        )
