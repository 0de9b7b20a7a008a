"""The inference service. Each request takes the same way through the relay as one over HTTP."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from grpc import StatusCode
from tritonclient.grpc import service_pb2, service_pb2_grpc

from proxy.exchange import CLIENT_STALL, MAX_LOGGED_CHARACTERS, EndedError, Exchange, refusal
from proxy.gate.admission import Admission
from proxy.gate.screen import Screen
from proxy.kserve import replies
from proxy.kserve.inputs import MAX_NAME_CHARACTERS, read_inference
from proxy.kserve.outbox import Outbox
from proxy.kserve.replies import Problem, Replies
from proxy.kserve.sink import GrpcSink
from proxy.observe.budget import Budget
from proxy.relay import headers
from proxy.relay.relay import Relay
from proxy.relay.request import Request
from proxy.relay.worker_request import WorkerRequest
from proxy.runtime.tasks import Changes, first
from proxy.settings import Settings
from proxy.worker.probes import Probes

_ROUTE = "/v1/completions"
_SERVICE = "/inference.GRPCInferenceService"
_PASSED_ON = ("authorization", "traceparent", "tracestate")
_MAX_OPEN_LISTINGS = 4
# Without a header of the caller's, the probes would send tailrace's own key.
_NO_KEY = "Bearer"


@dataclass(frozen=True)
class GrpcParts:
    """What the gRPC front end needs of the rest of tailrace."""

    settings: Settings
    relay: Relay
    admission: Admission
    probes: Probes
    models: set[str]
    is_ready: Callable[[], bool]
    changes: Changes
    """Announces each change of `is_ready`."""
    budget: Budget


class _Call:
    """What the requests of one call share."""

    def __init__(self, context: Any, method: str, outbox: Outbox | None = None) -> None:
        self.metadata = {
            key: value
            for key, value in context.invocation_metadata()
            # Some go into the worker's head, where a line break would begin another header.
            if isinstance(value, str) and value.isascii() and value.isprintable()
        }
        kind, _, address = unquote(context.peer()).partition(":")
        self.peer = "unix" if kind == "unix" else address.rpartition(":")[0].strip("[]")
        self.path = f"{_SERVICE}/{method}"
        self.outbox = outbox
        self.live: set[Request] = set()

    def loggable(self, key: str | None) -> str | None:
        return self.metadata.get((key or "").lower(), "")[:MAX_LOGGED_CHARACTERS] or None


class InferenceService(service_pb2_grpc.GRPCInferenceServiceServicer):  # type: ignore[misc]  # generated, untyped
    def __init__(self, parts: GrpcParts) -> None:
        self._parts = parts
        self._screen = Screen(parts.settings)
        self._listings = asyncio.Semaphore(_MAX_OPEN_LISTINGS)

    async def ServerLive(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerReadyResponse(ready=self._parts.is_ready())

    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerMetadataResponse(
            name="tailrace", version=version("tailrace"), extensions=["model_configuration"]
        )

    async def ModelReady(self, request: Any, context: Any) -> Any:
        ready = self._parts.is_ready() and not await self._model_problem(request, context)
        return service_pb2.ModelReadyResponse(ready=ready)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        if problem := await self._model_problem(request, context):
            await context.abort(problem.code, problem.message)
        return replies.model_metadata(request.name)

    async def ModelConfig(self, request: Any, context: Any) -> Any:
        if problem := await self._model_problem(request, context):
            await context.abort(problem.code, problem.message)
        return replies.model_config(request.name)

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        _, result = await self._infer(_Call(context, "ModelInfer"), request)
        if isinstance(result, Problem):
            await context.abort(result.code, result.message)
        return result.infer_response

    async def ModelStreamInfer(self, requests: AsyncIterator[Any], context: Any) -> None:
        outbox = Outbox()
        call = _Call(context, "ModelStreamInfer", outbox)
        problem = await first(
            self._serve_all(call, requests),
            outbox.write_all(context.write),
            self._until_stalled(call, outbox),
        )
        if problem:
            await context.abort(problem.code, problem.message)

    async def _serve_all(self, call: _Call, requests: AsyncIterator[Any]) -> Problem | None:
        """Returns once the client has sent its last request and all are answered."""
        settings = self._parts.settings
        # One more than can be admitted or queued, so that the excess is refused and not left to wait.
        places = asyncio.Semaphore(settings.max_inflight + settings.max_queue + 1)
        fatal: asyncio.Future[Problem] = asyncio.get_running_loop().create_future()

        async def serve(request: Any) -> None:
            sink, result = await self._infer(call, request)
            if not isinstance(result, Problem):
                sink.send(result)
            elif call.metadata.get("triton_grpc_error") != "true":
                sink.send(sink.replies.error(result))
            elif not fatal.done():
                fatal.set_result(result)
            await sink.flushed()
            places.release()

        async def read() -> Problem | None:
            async with asyncio.TaskGroup() as tasks:
                async for request in requests:
                    tasks.create_task(serve(request), name="inference")
                    await places.acquire()
            return fatal.result() if fatal.done() else None

        async def until_fatal() -> Problem | None:
            return await fatal

        return await first(read(), until_fatal())

    async def _until_stalled(self, call: _Call, outbox: Outbox) -> Problem | None:
        await outbox.until_stalled(self._parts.settings.client_stall_timeout_s)
        for live in call.live:
            live.end(CLIENT_STALL)
        return Problem(StatusCode.DEADLINE_EXCEEDED, CLIENT_STALL.message)

    async def _infer(self, call: _Call, request: Any) -> tuple[GrpcSink, Any]:
        exchange = Exchange(
            request_id=headers.request_id_from(request.id),
            started_at=time.monotonic(),
            protocol="grpc",
            peer=call.peer,
            client=call.loggable(self._parts.settings.client_header),
            user_agent=call.loggable("user-agent"),
            method="POST",
            path=call.path,
            route=_ROUTE,
            model=request.model_name[:MAX_LOGGED_CHARACTERS],
        )
        reply_id = request.id[:MAX_NAME_CHARACTERS] or exchange.request_id
        refusals = Replies(request.model_name[:MAX_NAME_CHARACTERS], reply_id)
        sink = GrpcSink(refusals, call.outbox, self._parts.budget)
        try:
            await self._parts.relay.serve(
                exchange, sink, functools.partial(self._receive, call, request, sink), call.metadata
            )
        finally:
            call.live.discard(sink.request)
            result = sink.conclude(exchange)
        return sink, result

    async def _receive(self, call: _Call, request: Any, sink: GrpcSink, live: Request) -> WorkerRequest:
        call.live.add(live)
        sink.request = live
        self._screen.check_route(_ROUTE)
        self._parts.admission.check()
        inference = read_inference(request, may_stream=call.outbox is not None)
        live.body.add(inference.body)
        for name in dict.fromkeys((request.model_name, inference.model)):
            await self._check_model(call, name, request.model_version)
        reply_id = request.id or live.exchange.request_id
        sink.begin(inference, Replies(request.model_name, reply_id, inference.outputs, inference.n))
        fields = [headers.DEFAULT_HOST, (b"Content-Type", b"application/json")]
        fields += [(key.encode(), call.metadata[key].encode()) for key in _PASSED_ON if key in call.metadata]
        return WorkerRequest("POST", _ROUTE.encode(), fields, has_body=True, generates=True, needs_slot=True)

    async def _model_problem(self, request: Any, context: Any) -> Problem | None:
        try:
            if not await self._check_model(_Call(context, ""), request.name, request.version):
                return Problem(StatusCode.UNAVAILABLE, "The worker did not list its models. Retry shortly.")
        except EndedError as ended:
            return Problem.of_ending(ended.ending)
        return None

    async def _check_model(self, call: _Call, name: str, model_version: str) -> bool:
        """Refuses a model that the worker lacks. False means that the worker gave no list."""
        if model_version not in ("", replies.VERSION):
            raise refusal(
                404, "route", f"Each model has version {replies.VERSION} alone. Leave the version out."
            )
        if name in self._parts.models:
            return True
        # The list may be stale, or closed to us and open to this caller's key.
        async with self._listings:
            listed = await self._parts.probes.models_for(call.metadata.get("authorization") or _NO_KEY)
        if listed in (401, 403):
            raise refusal(
                401, "bad_request", "The worker needs its API key: send `authorization: Bearer KEY`."
            )
        if isinstance(listed, list) and name not in listed:
            raise refusal(
                404, "route", f"The worker has no model {name[:128]!r}. It has: {', '.join(listed[:8])}"
            )
        return isinstance(listed, list)
