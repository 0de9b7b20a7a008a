"""Inference requests, the worker's answers to them, and readers of the replies."""

import json
import struct

import grpc
import pytest
from tritonclient.grpc import InferResult, service_pb2

from tests.support import wire
from tests.support.streams import DONE, MODEL, choice_event, completions_events
from tests.support.waiting import PATIENCE_S

ANSWER = wire.STREAM_HEAD + wire.chunked(completions_events())
TEXT = "Water flows downhill"


def prefixed(data):
    return struct.pack("<I", len(data)) + data


def request(prompt="Hi", *, raw=True, model=MODEL, request_id="", sampling=None, **inputs):
    if sampling is not None:
        inputs["sampling_parameters"] = json.dumps(sampling)
    message = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    for name, value in ({"text_input": prompt} | inputs).items():
        is_flag = isinstance(value, bool)
        data = value.encode() if isinstance(value, str) else value
        tensor = message.inputs.add(name=name, datatype="BOOL" if is_flag else "BYTES", shape=[1])
        if raw:
            message.raw_input_contents.append(bytes([data]) if is_flag else prefixed(data))
        else:
            (tensor.contents.bool_contents if is_flag else tensor.contents.bytes_contents).append(data)
    return message


def piece(text, finish_reason=None, index=0):
    return choice_event("text_completion", finish_reason, text=text, index=index)


def answer(*events):
    return wire.STREAM_HEAD + wire.chunked([*events, DONE])


def output(reply, name="text_output"):
    array = InferResult(getattr(reply, "infer_response", reply)).as_numpy(name)
    return None if array is None else [element.decode() for element in array]


def is_final(reply):
    return reply.infer_response.parameters["triton_final_response"].bool_param


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    return raised.value.code().name, raised.value.details()


async def stream_all(stub, *requests, **options):
    return [reply async for reply in stub.ModelStreamInfer(iter(requests), timeout=PATIENCE_S, **options)]
