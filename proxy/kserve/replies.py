"""The messages that go back: tensors, metadata, and the status for each way of failing."""

import asyncio
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from grpc import StatusCode
from tritonclient.grpc import model_config_pb2, service_pb2

from proxy.exchange import Ending
from proxy.kserve.inputs import INPUT_TYPES, OUTPUTS

VERSION = "1"
PLATFORM = "tailrace"
_CODE_BY_REASON = {
    "overloaded": StatusCode.RESOURCE_EXHAUSTED,
    "queue_timeout": StatusCode.RESOURCE_EXHAUSTED,
    "operator": StatusCode.ABORTED,
    "shutdown": StatusCode.UNAVAILABLE,
}
_CODE_BY_STATUS = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    422: StatusCode.INVALID_ARGUMENT,
    429: StatusCode.RESOURCE_EXHAUSTED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# A status travels in a trailer, percent-encoded, and clients refuse more than 8 KiB of those.
_MAX_MESSAGE_CHARACTERS = 500


@dataclass(frozen=True, slots=True)
class Problem:
    """A gRPC status that is not OK."""

    code: StatusCode
    message: str

    @classmethod
    def of_status(cls, status: object, message: str) -> "Problem":
        code = (
            _CODE_BY_STATUS.get(status, StatusCode.INTERNAL)
            if isinstance(status, int)
            else StatusCode.INTERNAL
        )
        return cls(code, message[:_MAX_MESSAGE_CHARACTERS])

    @classmethod
    def of_ending(cls, ending: Ending) -> "Problem":
        if ending.reason in _CODE_BY_REASON:
            return cls(_CODE_BY_REASON[ending.reason], ending.message)
        return cls.of_status(ending.status, ending.message)


def _raw(elements: Iterable[bytes | bytearray]) -> bytes:
    """Raw, because tritonclient's `as_numpy` cannot read typed BYTES under numpy 2."""
    return b"".join(struct.pack("<I", len(data)) + data for data in elements)


class Replies:
    """One request's replies. Each has an element for every choice, so its position is the choice's index."""

    def __init__(
        self, model_name: str, request_id: str, outputs: Sequence[str] = (), n: int = 0, *, unary: bool
    ) -> None:
        self._unary = unary
        self._outputs = outputs
        self._template = service_pb2.ModelStreamInferResponse()
        reply = self._template.infer_response
        reply.model_name, reply.model_version, reply.id = model_name, VERSION, request_id
        reply.parameters["triton_final_response"].bool_param = False
        for name in outputs:
            reply.outputs.add(name=name, datatype="BYTES", shape=[n])

    def data(self, texts: Iterable[bytes | bytearray], reasons: Sequence[str], *, final: bool) -> bytes:
        message = self._copy(final=final)
        message.infer_response.raw_output_contents.extend(
            [_raw(texts if name == "text_output" else map(str.encode, reasons)) for name in self._outputs]
        )
        return self._encode(message)

    def error(self, problem: Problem) -> bytes:
        message = self._copy(final=True)
        del message.infer_response.outputs[:]
        # tritonclient drops the rest of a reply that has an error, so the id is in the text too.
        message.error_message = (
            f"[request id: {message.infer_response.id}] {problem.code.name}: {problem.message}"
        )
        return self._encode(message)

    def _encode(self, message: Any) -> bytes:
        encoded: bytes = (message.infer_response if self._unary else message).SerializeToString()
        return encoded

    def _copy(self, *, final: bool) -> Any:
        message = service_pb2.ModelStreamInferResponse()
        message.CopyFrom(self._template)
        if final:
            message.infer_response.parameters["triton_final_response"].bool_param = True
        return message


def model_metadata(name: str) -> Any:
    reply = service_pb2.ModelMetadataResponse(name=name, versions=[VERSION], platform=PLATFORM)
    for input_name, datatype in INPUT_TYPES.items():
        reply.inputs.add(name=input_name, datatype=datatype, shape=[1])
    for output_name in OUTPUTS:
        reply.outputs.add(name=output_name, datatype="BYTES", shape=[-1])
    return reply


def model_config(name: str) -> Any:
    config = model_config_pb2.ModelConfig(name=name, platform=PLATFORM, backend=PLATFORM)
    config.model_transaction_policy.decoupled = True
    for input_name, datatype in INPUT_TYPES.items():
        kind = model_config_pb2.TYPE_BOOL if datatype == "BOOL" else model_config_pb2.TYPE_STRING
        config.input.add(name=input_name, data_type=kind, dims=[1], optional=input_name != "text_input")
    for output_name in OUTPUTS:
        config.output.add(name=output_name, data_type=model_config_pb2.TYPE_STRING, dims=[-1])
    return service_pb2.ModelConfigResponse(config=config)


class Outbox:
    """The replies that one call has yet to write. gRPC takes one write at a time.

    Each sender bounds its own share, by pausing its worker connection.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[bytes, Callable[[], None]]] = deque()
        self._filled = asyncio.Event()
        self.writing_since: float | None = None

    def put(self, message: bytes, on_written: Callable[[], None]) -> None:
        self._pending.append((message, on_written))
        self._filled.set()

    def clear(self) -> None:
        self._pending.clear()

    async def write_all(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        now = asyncio.get_running_loop().time
        while True:
            await self._filled.wait()
            self._filled.clear()
            while self._pending:
                message, on_written = self._pending.popleft()
                self.writing_since = now()
                await write(message)
                on_written()
                del message  # or a quiet call would keep its last reply
            self.writing_since = None

    async def until_stalled(self, timeout_s: float) -> None:
        """Returns when one write has waited that long. Cheaper than a timer for each."""
        now = asyncio.get_running_loop().time
        while (left_s := timeout_s - (now() - (self.writing_since or now()))) > 0:  # noqa: ASYNC110  # a deadline
            await asyncio.sleep(left_s)
