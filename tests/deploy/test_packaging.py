"""What users install, run from outside the checkout."""

import json
import os
import subprocess
import sys

import openai
import pytest

from tests.support import stub_worker
from tests.support.process import ROOT, settings_environ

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


@pytest.mark.parametrize("source", [wheel, lambda _: f"git+file://{ROOT}"], ids=["wheel", "git"])
def test_an_installed_tailrace_streams_from_a_worker_that_it_starts(source, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    there = ["--python", tmp_path / "venv/bin/python"]
    pip(*there, "install", "--quiet", "--no-compile", source(tmp_path))
    installed = {package["name"].lower() for package in json.loads(pip(*there, "list", "--format=json"))}
    assert "tailrace" in installed
    assert not installed & {"grpcio", "numpy", "torch", "vllm"}

    command = [tmp_path / "venv/bin/tailrace", "serve", "--", *stub_worker.COMMAND, "--uds", "{socket}"]
    environ = settings_environ({}) | {"PATH": os.defpath}
    with subprocess.Popen(command, cwd=tmp_path, env=environ, stdout=subprocess.PIPE) as tailrace:
        try:
            lines = map(json.loads, tailrace.stdout)
            address = next(line["address"] for line in lines if line["event"] == "listening")
            next(line for line in lines if line.get("state") == "ready")
            with openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0) as client:
                chunks = client.chat.completions.create(
                    model="stub", messages=[{"role": "user", "content": "Hi"}], max_tokens=2, stream=True
                )
                assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == " t0 t1"
            assert next(line for line in lines if line["event"] == "request")["outcome"] == "completed"
        finally:
            tailrace.terminate()
            tailrace.communicate()
    assert tailrace.returncode == 0
