"""Standard health checking. The library's own servicer has no way to end a `Watch`."""

from collections.abc import Callable
from typing import Any

import grpc
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from proxy.kserve.call import SERVICE
from proxy.runtime.tasks import Changes

_SERVICES = ("", SERVICE)


class HealthService:
    """The calls of grpc.health.v1.Health, under their names in the .proto file."""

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
