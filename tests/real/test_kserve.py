"""tritonclient, sync and aio, against a real vLLM."""

import asyncio
import re
import subprocess
import sys

import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio

from tests.real.load import PATIENCE_S
from tests.real.triton import is_final, joined, long_request, open_folded_call, open_stream, request
from tests.real.vllm import MODEL, generation_is_cut_short
from tests.support.process import ROOT

TOKENS = 12
prompts = pytest.mark.parametrize(
    "prompt", ["One, two, three,", "é ü 日本 é ü 日本 é ü"], ids=["ascii", "unicode"]
)


def over_http(vllm, prompt, tokens=TOKENS):
    answer = vllm.relayed.completions.create(model=MODEL, prompt=prompt, temperature=0, max_tokens=tokens)
    (choice,) = answer.choices
    assert choice.text
    return choice


def assert_same_as_over_http(vllm, prompt, results):
    choice = over_http(vllm, prompt)
    assert joined(results, "text_output") == choice.text
    assert joined(results, "finish_reason") == choice.finish_reason
    (request_id,) = {result.get_response().id for result in results}
    line = vllm.tailrace.wait_log(event="request", request_id=request_id)
    assert (line["protocol"], line["outcome"]) == ("grpc", "completed")


async def only(keywords):
    yield keywords


@prompts
def test_the_sync_client_gets_the_http_text_streamed_and_folded(vllm, prompt):
    with open_stream(
        vllm, request(f"sync-streamed-{len(prompt)}", prompt, True, max_tokens=TOKENS)
    ) as replies:
        streamed, error = replies.until_the_end()
    with triton.InferenceServerClient(vllm.grpc_address) as client:
        folded = client.infer(**request(f"sync-folded-{len(prompt)}", prompt, False, max_tokens=TOKENS))

    assert error is None
    assert len(streamed) > 1
    assert_same_as_over_http(vllm, prompt, streamed)
    assert_same_as_over_http(vllm, prompt, [folded])


@prompts
def test_the_aio_client_gets_the_http_text_streamed_and_folded(vllm, prompt):
    async def ask():
        async with triton_aio.InferenceServerClient(vllm.grpc_address) as client:
            keywords = request(f"aio-streamed-{len(prompt)}", prompt, True, max_tokens=TOKENS)
            replies = [reply async for reply in client.stream_infer(only(keywords))]
            keywords = request(f"aio-folded-{len(prompt)}", prompt, False, max_tokens=TOKENS)
            return replies, await client.infer(**keywords)

    replies, folded = asyncio.run(ask())
    streamed, errors = zip(*replies, strict=True)

    assert not any(errors)
    assert len(streamed) > 1
    assert [result for result in streamed if is_final(result)] == [streamed[-1]]
    assert_same_as_over_http(vllm, prompt, streamed)
    assert_same_as_over_http(vllm, prompt, [folded])


def test_cancelling_a_sync_stream_stops_the_generation(vllm):
    with (
        generation_is_cut_short(vllm, "left-sync-stream"),
        open_stream(vllm, long_request("left-sync-stream", True)) as replies,
    ):
        replies.wait_for_output()
        vllm.wait_running(1)


def test_cancelling_a_sync_folded_call_stops_the_generation(vllm):
    with (
        generation_is_cut_short(vllm, "left-sync-folded"),
        open_folded_call(vllm, long_request("left-sync-folded", False)),
    ):
        vllm.wait_running(1)


@pytest.mark.parametrize("stream", [False, True], ids=["folded", "streamed"])
def test_cancelling_an_aio_call_stops_the_generation(vllm, stream):
    request_id = f"left-aio-{stream}"

    async def leave():
        keywords = long_request(request_id, stream)
        async with triton_aio.InferenceServerClient(vllm.grpc_address) as client:
            call = (
                client.stream_infer(only(keywords))
                if stream
                else asyncio.create_task(client.infer(**keywords))
            )
            await asyncio.to_thread(vllm.wait_running, 1)
            call.cancel()
            # With the channel still open, so that the cancel alone is the cause.
            await asyncio.to_thread(vllm.wait_running, 0)

    with generation_is_cut_short(vllm, request_id):
        asyncio.run(leave())


def test_the_documented_client_prints_the_same_text_twice(vllm, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/kserve.md").read_text(), re.DOTALL)
    (tmp_path / "client.py").write_text(example)
    command = [sys.executable, "client.py", vllm.grpc_address, MODEL]

    run = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S, check=False
    )

    assert run.returncode == 0, run.stderr
    assert run.stdout == 2 * (over_http(vllm, "The capital of France is", 8).text + "\n")
