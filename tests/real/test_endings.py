"""What a departing client does to a real vLLM."""

import contextlib
import json
from http.client import HTTPConnection

from tests.real.vllm import MODEL

LONG_ANSWER_TOKENS = 1900
COUNTING = {"model": MODEL, "prompt": "One, two,", "temperature": 0}


def test_closing_an_openai_stream_stops_the_generation(vllm):
    with generation_is_cut_short(vllm, "left-stream"):
        stream = vllm.relayed.completions.create(
            **COUNTING,
            max_tokens=LONG_ANSWER_TOKENS,
            stream=True,
            extra_body={"ignore_eos": True},
            extra_headers={"X-Request-Id": "left-stream"},
        )
        with stream:
            next(stream)
            vllm.wait_running(1)


def test_leaving_before_a_plain_answer_stops_the_generation(vllm):
    body = json.dumps(COUNTING | {"max_tokens": LONG_ANSWER_TOKENS, "ignore_eos": True})
    headers = {"Content-Type": "application/json", "X-Request-Id": "left-plain"}
    with (
        generation_is_cut_short(vllm, "left-plain"),
        contextlib.closing(HTTPConnection(vllm.tailrace.address)) as connection,
    ):
        connection.request("POST", "/v1/completions", body, headers)
        vllm.wait_running(1)


@contextlib.contextmanager
def generation_is_cut_short(vllm, request_id):
    vllm.wait_running(0)
    before = vllm.metric("vllm:generation_tokens_total")
    yield
    vllm.wait_running(0)
    # On a fast machine the count of running requests would also reach 0 by finishing the answer.
    assert vllm.metric("vllm:generation_tokens_total") - before < LONG_ANSWER_TOKENS
    line = vllm.tailrace.wait_log(event="request", request_id=request_id)
    assert (line["outcome"], line["reason"]) == ("cancelled", "client_closed")
