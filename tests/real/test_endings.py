"""What a departing client does to a real vLLM."""

import contextlib
import json
from http.client import HTTPConnection

from tests.real.vllm import LONG_ANSWER_TOKENS, MODEL, generation_is_cut_short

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
