"""The inference service. Each request takes the same way through the relay as one over HTTP."""

import asyncio
import functools
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import grpc
from grpc import StatusCode
from tritonclient.grpc import service_pb2

from proxy.exchange import CLIENT_CLOSED, MAX_LOGGED_CHARACTERS, EndedError, Exchange, refusal
from proxy.gate.admission import Admission
from proxy.gate.routes import Screen
from proxy.kserve import replies
from proxy.kserve.call import SERVICE, Call, metadata_of
from proxy.kserve.inbox import Arrival, Inbox
from proxy.kserve.inputs import MAX_NAME_CHARACTERS, read_inference
from proxy.kserve.replies import Problem, Replies
from proxy.kserve.sink import GrpcSink
from proxy.observe.budget import Budget
from proxy.relay import headers
from proxy.relay.body import WorkerRequest
from proxy.relay.request import Request
from proxy.relay.serve import Relay
from proxy.runtime.tasks import Changes, first
from proxy.settings import Settings
from proxy.worker.table import Workers

_MAX_REMEMBERED_IDS = 4096
_MAX_KEPT_ID_CHARACTERS = 111  # with the suffix, the 128 that any request id may have
_ROUTE = "/v1/completions"
_QUESTIONS = ("ServerLive", "ServerReady", "ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig")
_MAX_QUESTION_BYTES = 16 * 1024
_PASSED_ON = ("authorization", "traceparent", "tracestate")
_MAX_OPEN_LISTINGS = 4
# Without a header of the caller's, the probes would send tailrace's own key.
_NO_KEY = "Bearer"


class WorkerIds:
    """vLLM 0.11 and 0.13 fail a request whose id is a live one's, and Triton's clients all count from 1."""

    def __init__(self, live: Iterable[Request]) -> None:
        self._live = live
        self._used: OrderedDict[str, None] = OrderedDict()

    def choose(self, exchange: Exchange) -> str:
        """The request's own id where that is safe, so that one search finds it in both logs."""
        own = exchange.request_id
        # A finished request counts too: the engine drops a cancelled one a little later than we do.
        taken = own in self._used or any(
            other.exchange.request_id == own and other.exchange is not exchange and other.for_worker
            for other in self._live
        )
        self._used[own] = None
        self._used.move_to_end(own)
        if len(self._used) > _MAX_REMEMBERED_IDS:
            self._used.popitem(last=False)
        return f"{own[:_MAX_KEPT_ID_CHARACTERS]}-{os.urandom(8).hex()}" if taken else own


@dataclass(frozen=True)
class GrpcOptions:
    """What the gRPC front end needs of the rest of tailrace."""

    settings: Settings
    relay: Relay
    admission: Admission
    workers: Workers
    models: set[str]
    is_ready: Callable[[], bool]
    changes: Changes
    """Announces each change of `is_ready`."""
    budget: Budget


class InferenceService:
    """The KServe v2 calls, under their names in the .proto file."""

    def __init__(self, options: GrpcOptions) -> None:
        self._options = options
        self._screen = Screen(options.settings)
        self._listings = asyncio.Semaphore(_MAX_OPEN_LISTINGS)
        self._inbox = Inbox(options.settings)
        self._worker_ids = WorkerIds(options.relay.live)
        # Apart from the bodies' own, so that clients who read nothing cannot keep requests out.
        self._folding_budget = Budget(options.settings.body_budget_bytes // 4)

    def handler(self) -> Any:
        """Every call is read as a stream, which is the same on the wire.

        For a unary one, gRPC would read the message at once, keep it to the end, and write the reply unseen.
        """
        methods = {name: self._answering(name) for name in _QUESTIONS}
        methods["ModelInfer"] = grpc.stream_stream_rpc_method_handler(self.ModelInfer)
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self.ModelStreamInfer)
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _answering(self, name: str) -> Any:
        kind, method = getattr(service_pb2, f"{name}Request"), getattr(self, name)

        async def answer(_: Any, context: Any) -> Any:
            arrival = await self._inbox.read_only(Call(context, unary=True), kind, _MAX_QUESTION_BYTES)
            if arrival.ending:
                problem = Problem.of_ending(arrival.ending)
                await context.abort(problem.code, problem.message)
            return await method(arrival.take(), context)

        return grpc.stream_unary_rpc_method_handler(answer, None, lambda reply: reply.SerializeToString())

    async def ServerLive(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerReadyResponse(ready=self._options.is_ready())

    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        return service_pb2.ServerMetadataResponse(
            name="tailrace", version=version("tailrace"), extensions=["model_configuration"]
        )

    async def ModelReady(self, request: Any, context: Any) -> Any:
        ready = self._options.is_ready() and not await self._model_problem(request, context)
        return service_pb2.ModelReadyResponse(ready=ready)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        if problem := await self._model_problem(request, context):
            await context.abort(problem.code, problem.message)
        return replies.model_metadata(request.name)

    async def ModelConfig(self, request: Any, context: Any) -> Any:
        if problem := await self._model_problem(request, context):
            await context.abort(problem.code, problem.message)
        return replies.model_config(request.name)

    async def ModelInfer(self, _: Any, context: Any) -> None:
        call = Call(context, unary=True)
        await call.run(self._serve_one(call), self._options.settings.client_stall_timeout_s)

    async def ModelStreamInfer(self, _: Any, context: Any) -> None:
        call = Call(context, unary=False)
        await call.run(self._serve_all(call), self._options.settings.client_stall_timeout_s)

    async def _serve_one(self, call: Call) -> Problem | None:
        try:
            arrival = await self._inbox.read_only(call, service_pb2.ModelInferRequest)
        except asyncio.CancelledError:
            await self._infer(call, Arrival(ending=CLIENT_CLOSED))  # for its verdict; it does not wait
            raise
        return await self._infer(call, arrival)

    async def _serve_all(self, call: Call) -> Problem | None:
        """Returns once the client has sent its last request and all are answered."""
        settings, kind = self._options.settings, service_pb2.ModelInferRequest
        # One more than can be admitted or queued, so that the excess is refused and not left to wait.
        places = asyncio.Semaphore(settings.max_inflight + settings.max_queue + 1)
        fatal: asyncio.Future[Problem] = asyncio.get_running_loop().create_future()

        async def serve(arrival: Arrival) -> None:
            if (problem := await self._infer(call, arrival)) and not fatal.done():
                fatal.set_result(problem)
            places.release()

        async def read() -> Problem | None:
            undecoded = None
            async with asyncio.TaskGroup() as tasks:
                arrival = await self._inbox.read_first(call, kind)
                while arrival:
                    tasks.create_task(serve(arrival), name="inference")
                    undecoded = undecoded or arrival.ending
                    await places.acquire()
                    arrival = None if arrival.is_last else await self._inbox.read_next(call, kind)
            if fatal.done():
                return fatal.result()
            # Its error reply could not name such a message's id, so the call's status says it too.
            return Problem.of_ending(undecoded) if undecoded else None

        async def until_fatal() -> Problem | None:
            return await fatal

        return await first(read(), until_fatal())

    async def _infer(self, call: Call, arrival: Arrival) -> Problem | None:
        """Serves one request, and returns its problem if that is to end the call."""
        offered_id, model = arrival.names(MAX_NAME_CHARACTERS)
        exchange = Exchange(
            request_id=headers.request_id_from(offered_id),
            started_at=time.monotonic(),
            protocol="grpc",
            peer=call.peer,
            client=call.loggable(self._options.settings.client_header),
            user_agent=call.loggable("user-agent"),
            method="POST",
            path=call.path,
            route=_ROUTE,
            model=None if arrival.ending else model[:MAX_LOGGED_CHARACTERS],
        )
        refusals = Replies(model, offered_id or exchange.request_id, unary=call.unary)
        sink = GrpcSink(refusals, call.outbox, self._options.budget, self._folding_budget)
        call.sinks.add(sink)
        await self._options.relay.serve(
            exchange, sink, functools.partial(self._receive, call, arrival, sink), call.metadata
        )
        problem = sink.conclude(exchange)
        if problem and (call.unary or call.metadata.get("triton_grpc_error") == "true"):
            return problem
        await sink.finish(problem)
        call.sinks.discard(sink)
        return None

    async def _receive(self, call: Call, arrival: Arrival, sink: GrpcSink, live: Request) -> WorkerRequest:
        sink.request = live
        names, model_version, has_id = self._unpack(call, arrival.take(), sink, live)
        for name in names:
            await self._check_model(call.metadata, name, model_version)
        fields = [headers.DEFAULT_HOST, (b"Content-Type", b"application/json")]
        fields += [(key.encode(), call.metadata[key].encode()) for key in _PASSED_ON if key in call.metadata]
        return WorkerRequest(
            "POST",
            _ROUTE.encode(),
            fields,
            has_body=True,
            generates=True,
            needs_slot=True,
            own_id=self._worker_ids.choose(live.exchange) if has_id else None,
        )

    def _unpack(self, call: Call, request: Any, sink: GrpcSink, live: Request) -> tuple[list[str], str, bool]:
        """Fills the body. It does not wait, so the copies that no budget counts are gone when it returns.

        Returns the models to check, their version, and whether the client gave an id.
        """
        self._screen.check_route(_ROUTE)
        self._options.relay.check_before_body()
        inference = read_inference(request, may_stream=not call.unary)
        live.body.add(inference.body)
        reply_id = request.id or live.exchange.request_id
        sink.begin(
            inference, Replies(request.model_name, reply_id, inference.outputs, inference.n, unary=call.unary)
        )
        names = list(dict.fromkeys((request.model_name, inference.model)))
        return names, request.model_version[:MAX_NAME_CHARACTERS], bool(request.id)

    async def _model_problem(self, request: Any, context: Any) -> Problem | None:
        try:
            if not await self._check_model(metadata_of(context), request.name, request.version):
                return Problem(StatusCode.UNAVAILABLE, "The worker did not list its models. Retry shortly.")
        except EndedError as ended:
            return Problem.of_ending(ended.ending)
        return None

    async def _check_model(self, metadata: dict[str, str], name: str, model_version: str) -> bool:
        """Refuses a model that the worker lacks. False means that the worker gave no list."""
        if model_version not in ("", replies.VERSION):
            raise refusal(
                404, "route", f"Each model has version {replies.VERSION} alone. Leave the version out."
            )
        if name in self._options.models:
            return True
        # The list may be stale, or closed to us and open to this caller's key.
        async with self._listings:
            listed = await self._options.workers.serving.models_for(metadata.get("authorization") or _NO_KEY)
        if listed in (401, 403):
            raise refusal(
                401, "bad_request", "The worker needs its API key: send `authorization: Bearer KEY`."
            )
        if isinstance(listed, list) and name not in listed:
            raise refusal(
                404, "route", f"The worker has no model {name[:128]!r}. It has: {', '.join(listed[:8])}"
            )
        return isinstance(listed, list)
