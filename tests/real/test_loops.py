"""A real vLLM that is forced to repeat one token."""

import json
from urllib.request import Request, urlopen

import openai
import pytest

from tests.real.vllm import LONG_ANSWER_TOKENS, MODEL, client
from tests.support.process import TailraceProcess


@pytest.fixture
def in_a_loop(vllm):
    """A long token, so that the loop reaches its length in few steps."""
    body = json.dumps({"prompt": "-" * 64}).encode()
    asking = Request(vllm.worker_url + "/tokenize", body, {"Content-Type": "application/json"})
    with urlopen(asking, timeout=30) as answer:
        token = json.load(answer)["tokens"][0]
    messages = [{"role": "user", "content": "Hi"}]
    return {"model": MODEL, "messages": messages, "temperature": 0, "logit_bias": {str(token): 100}}


def test_a_loop_that_runs_into_its_limit_is_found(vllm, in_a_loop):
    vllm.relayed.chat.completions.create(**in_a_loop, max_tokens=40, extra_headers={"X-Request-Id": "loop"})
    line = vllm.tailrace.wait_log(event="request", request_id="loop")
    assert (line["outcome"], line["findings"]) == ("completed", ["output_loop"])


def test_stop_loops_ends_the_stream_and_the_generation(vllm, in_a_loop):
    vllm.wait_running(0)
    before = vllm.metric("vllm:generation_tokens_total")
    with TailraceProcess(WORKER_URL=vllm.worker_url, STOP_LOOPS="true") as tailrace:
        tailrace.wait_ready(60)
        with client(tailrace.url) as api, pytest.raises(openai.APIError, match="TAILRACE_STOP_LOOPS"):
            list(api.chat.completions.create(**in_a_loop, max_tokens=LONG_ANSWER_TOKENS, stream=True))
        line = tailrace.wait_log(event="request")
    assert (line["outcome"], line["reason"], line["findings"]) == (
        "cancelled",
        "output_loop",
        ["output_loop"],
    )
    vllm.wait_running(0)
    assert vllm.metric("vllm:generation_tokens_total") - before < LONG_ANSWER_TOKENS / 2
