"""What users install, run from outside the checkout."""

import contextlib
import json
import os
import subprocess
import sys

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2_grpc

from tests.kserve import messages
from tests.support import stub_worker
from tests.support.process import ROOT, settings_environ
from tests.traces.receiver import Receiver, attributes

pytestmark = [
    pytest.mark.skipif(os.environ.get("REQUIRE_TOOLS") != "1", reason="slow installs; set REQUIRE_TOOLS=1"),
    pytest.mark.timeout(600),
]


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def wheel(folder):
    pip("wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("tailrace-*.whl"))


def install(folder, source):
    """Without the lock, so with the newest releases that pyproject.toml allows. Returns their names."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    there = ["--python", folder / "venv/bin/python"]
    pip(*there, "install", "--quiet", "--no-compile", source)
    return {package["name"].lower() for package in json.loads(pip(*there, "list", "--format=json"))}


@contextlib.contextmanager
def serving(folder, **variables):
    """Yields the `listening` line, and the log from the worker's readiness on."""
    command = [folder / "venv/bin/tailrace", "serve", "--", *stub_worker.COMMAND, "--uds", "{socket}"]
    environ = settings_environ({}) | {"PATH": os.defpath} | variables
    with subprocess.Popen(command, cwd=folder, env=environ, stdout=subprocess.PIPE) as tailrace:
        try:
            lines = map(json.loads, tailrace.stdout)
            listening = next(lines)
            assert listening["event"] == "listening", listening
            next(line for line in lines if line.get("state") == "ready")
            yield listening, lines
        finally:
            tailrace.terminate()
            tailrace.communicate()
    assert tailrace.returncode == 0


def assert_streams(listening, lines):
    base_url = f"http://{listening['address']}/v1"
    with openai.OpenAI(base_url=base_url, api_key="unused", max_retries=0) as client:
        chunks = client.chat.completions.create(
            model="stub", messages=[{"role": "user", "content": "Hi"}], max_tokens=2, stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " t0 t1"
    assert next(line for line in lines if line["event"] == "request")["outcome"] == "completed"


@pytest.mark.parametrize("source", [wheel, lambda _: f"git+file://{ROOT}"], ids=["wheel", "git"])
def test_an_installed_tailrace_streams_from_a_worker_that_it_starts(source, tmp_path):
    installed = install(tmp_path, source(tmp_path))
    assert "tailrace" in installed
    assert not installed & {"grpcio", "numpy", "torch", "vllm"}
    with serving(tmp_path) as served:
        assert_streams(*served)


def test_each_extra_serves_a_request_with_the_newest_dependencies(tmp_path):
    install(tmp_path, f"{ROOT}[grpc,otel]")
    with Receiver() as receiver:
        extras = {"TAILRACE_GRPC_LISTEN": "127.0.0.1:0", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        with serving(tmp_path, **extras) as (listening, lines):
            assert_streams(listening, lines)
            with grpc.insecure_channel(listening["grpc_address"], [("grpc.enable_http_proxy", 0)]) as channel:
                health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
                assert health.status == health.SERVING
                asked = messages.request(
                    model="stub", sampling={"max_tokens": 2}, exclude_input_in_output=True
                )
                reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(asked)
                assert messages.output(reply) == [" t0 t1"]
    assert [attributes(span)["tailrace.outcome"] for span in receiver.spans] == ["completed"] * 2
