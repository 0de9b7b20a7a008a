"""The request_id annotation, as openai-python meets it ahead of a real vLLM's stream."""

import json

import pytest

from tests.real.vllm import MODEL

ANNOTATED = {"nvext": {"annotations": ["unknown", "request_id"]}}
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 6, "stream": True}

both_apis = pytest.mark.parametrize("api", ["chat", "completions"])


def ask(client, api, extra_body):
    if api == "chat":
        messages = [{"role": "user", "content": "Count from one to ten."}]
        return client.chat.completions.create(messages=messages, extra_body=extra_body, **GREEDY)
    return client.completions.create(prompt="One, two,", extra_body=extra_body, **GREEDY)


def text_of(client, api, extra_body):
    with ask(client, api, extra_body) as stream:
        choices = [event.choices[0] for event in stream]
    return "".join(choice.delta.content or "" if api == "chat" else choice.text for choice in choices)


def lines_of(client, api, extra_body):
    with ask(client.with_streaming_response, api, extra_body) as response:
        return [line for line in response.iter_lines() if line]


@both_apis
def test_openai_python_reads_an_annotated_stream(vllm, api):
    assert text_of(vllm.relayed, api, ANNOTATED) == text_of(vllm.direct, api, None) != ""


@both_apis
def test_the_logged_request_id_comes_first_and_only_when_asked_for(vllm, api):
    first, *rest = lines_of(vllm.relayed, api, ANNOTATED)

    assert first.startswith(": request_id ")
    request_id = json.loads(first.removeprefix(": request_id "))
    assert vllm.tailrace.wait_log(event="request", request_id=request_id)["outcome"] == "completed"
    for lines in (rest, lines_of(vllm.relayed, api, None)):
        assert {line.partition(":")[0] for line in lines} == {"data"}
