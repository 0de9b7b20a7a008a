import json
import re
import sys

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import aio as triton
from tritonclient.grpc import service_pb2

from proxy.report.log import Log
from proxy.settings import load_settings
from tests.kserve.messages import ANSWER, failure, request
from tests.support import wire
from tests.support.inprocess import Tailrace
from tests.support.process import environ_with
from tests.support.streams import MODEL
from tests.support.waiting import until


async def test_tritonclient_reads_the_metadata_and_health_follows_a_drain(serve):
    tailrace = await serve(DRAIN_DELAY=60)
    health = health_pb2_grpc.HealthStub(tailrace.channel)

    async def is_serving(service=""):
        reply = await health.Check(health_pb2.HealthCheckRequest(service=service))
        return reply.status == reply.SERVING

    async def stopped_serving():
        return not await is_serving()

    async with triton.InferenceServerClient(tailrace.grpc_address) as client:
        assert await client.is_server_ready()
        assert (await client.get_server_metadata()).name == "tailrace"
        assert await client.is_model_ready(MODEL, "1")
        metadata = await client.get_model_metadata(MODEL)
        assert (metadata.inputs[0].name, metadata.inputs[0].datatype) == ("text_input", "BYTES")
        assert [tensor.name for tensor in metadata.outputs] == ["text_output", "finish_reason"]
        config = (await client.get_model_config(MODEL)).config
        assert [tensor.name for tensor in config.input if not tensor.optional] == ["text_input"]
        for unknown in [("other", ""), (MODEL, "2"), ("", "")]:
            assert not await client.is_model_ready(*unknown)
            for ask in (client.get_model_metadata, client.get_model_config):
                with pytest.raises(triton.InferenceServerException, match="NOT_FOUND"):
                    await ask(*unknown)
        await until(is_serving, "health to be SERVING")
        assert await is_serving("inference.GRPCInferenceService")

        tailrace.request_stop()
        await until(stopped_serving, "health to be NOT_SERVING")
        assert await client.is_server_live()
        assert not await client.is_server_ready()
        assert not await client.is_model_ready(MODEL)


async def test_only_what_the_worker_lists_to_this_caller_is_a_model(serve, worker, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    listed = [MODEL]

    async def listing(call):
        if call.header("Authorization") == "Bearer secret":
            call.send(wire.response(json.dumps({"data": [{"id": name} for name in listed]}).encode()))
        else:
            call.send(wire.response(status="401 Unauthorized"))

    worker.probes["/v1/models"], worker.script = listing, ANSWER
    stub = (await serve()).stub
    key = [("authorization", "Bearer secret")]
    code, message = await failure(stub.ModelInfer(request(model="other")))
    assert code == "UNAUTHENTICATED"
    assert MODEL not in message

    listed.append("adapter")
    await stub.ModelInfer(request(sampling={"lora_name": "adapter"}), metadata=key)
    assert json.loads(worker.calls[0].body)["model"] == "adapter"
    for model, adapter in [("other", None), ("other", "adapter"), (MODEL, "other")]:
        asked = request(model=model, sampling={"lora_name": adapter})
        assert (await failure(stub.ModelInfer(asked, metadata=key)))[0] == "NOT_FOUND"

    worker.probes["/v1/models"] = wire.response(status="500 Internal Server Error")
    assert not (await stub.ModelReady(service_pb2.ModelReadyRequest(name="other"))).ready
    code, _ = await failure(stub.ModelMetadata(service_pb2.ModelMetadataRequest(name="other")))
    assert code == "UNAVAILABLE"


async def test_without_the_extra_the_start_fails_with_the_install_command(worker, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("proxy.kserve.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "grpc", None)
    environ = environ_with({"WORKER_URL": worker.url, "GRPC_LISTEN": "127.0.0.1:0"})
    with Log(load_settings(environ), sys.__stdout__.fileno()) as log:
        tailrace = Tailrace(environ, log, None, worker)
        assert await tailrace.task == 2
    assert re.search(r"GRPC_LISTEN needs the grpc extra.*pip install '\.\[grpc\]'", tailrace.ending.message)
