"""Ordinary traffic to a real vLLM has no finding, and the logged token counts are vLLM's own."""

import json
import uuid
from urllib.request import Request, urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.real.vllm import MODEL

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

COUNT = "Count from one to ten, with commas."
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
# Without `strict`, vLLM lets so small a model ramble in the arguments until its tokens run out.
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": CITY, "strict": True}
TALK = {"messages": [{"role": "user", "content": COUNT}], "max_tokens": 8}
ASK_WEATHER = {"messages": [{"role": "user", "content": "What is the weather in Paris?"}], "max_tokens": 48}
CHAT_TOOLS = ASK_WEATHER | {"tools": [{"type": "function", "function": WEATHER}]}
CHAT_CALL = CHAT_TOOLS | {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}}
PROMPT = {"prompt": "One, two, three,", "max_tokens": 8}

TRAFFIC = {
    "chat": (CHAT, TALK),
    "chat, two choices": (CHAT, TALK | {"n": 2, "temperature": 1, "top_k": 1, "max_tokens": 2}),
    "chat, stop string": (CHAT, TALK | {"stop": [","], "max_tokens": 64}),
    "chat, logprobs": (CHAT, TALK | {"logprobs": True, "top_logprobs": 2}),
    "chat, tools offered": (CHAT, CHAT_TOOLS | {"max_tokens": 8}),
    "chat, named tool": (CHAT, CHAT_CALL),
    "chat, named tool cut by length": (CHAT, CHAT_CALL | {"max_tokens": 24}),
    "chat, required tool": (CHAT, CHAT_TOOLS | {"tool_choice": "required"}),
    "chat, a whole answer": (
        CHAT,
        {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 48},
    ),
    "chat, a schema": (
        CHAT,
        ASK_WEATHER
        | {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}},
    ),
    "completions": (COMPLETIONS, PROMPT),
    "completions, echo and logprobs": (COMPLETIONS, PROMPT | {"echo": True, "logprobs": 0}),
    "completions, two prompts": (COMPLETIONS, PROMPT | {"prompt": ["One, two,", "Καλημέρα 🌊"]}),
    "responses": (RESPONSES, {"input": COUNT, "max_output_tokens": 8}),
    "responses, named tool": (
        RESPONSES,
        {
            "input": "What is the weather in Paris?",
            "max_output_tokens": 48,
            "tools": [{"type": "function", **WEATHER}],
            "tool_choice": {"type": "function", "name": "get_weather"},
        },
    ),
    "messages": (MESSAGES, TALK),
    "messages, named tool": (
        MESSAGES,
        ASK_WEATHER
        | {
            "tools": [
                {"name": "get_weather", "description": "The weather", "input_schema": CITY, "strict": True}
            ],
            "tool_choice": {"type": "tool", "name": "get_weather"},
        },
    ),
}


def exchange(vllm, path, options, stream):
    """The JSON documents of one answer, and its log line."""
    body = {"model": MODEL, "temperature": 0, "stream": stream} | options
    if stream and path in (CHAT, COMPLETIONS):
        body["stream_options"] = {"include_usage": True}
    request_id = uuid.uuid4().hex
    headers = {"Content-Type": "application/json", "X-Request-Id": request_id}
    with urlopen(Request(vllm.tailrace.url + path, json.dumps(body).encode(), headers), timeout=90) as answer:
        text = answer.read()
    parts = [line[6:] for line in text.split(b"\n") if line.startswith(b"data: {")] if stream else [text]
    return list(map(json.loads, parts)), vllm.tailrace.wait_log(event="request", request_id=request_id)


def usage_in(documents):
    usage = {}
    for document in documents:
        holder = document.get("response") or document.get("message") or document
        usage |= holder.get("usage") or {}
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], usage["completion_tokens"]
    return usage["input_tokens"], usage["output_tokens"]


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("kind", TRAFFIC)
def test_ordinary_traffic_has_no_finding_and_the_token_counts_of_its_usage(vllm, kind, stream):
    documents, line = exchange(vllm, *TRAFFIC[kind], stream)

    assert (line["outcome"], line["findings"]) == ("completed", []), documents
    assert (line["input_tokens"], line["output_tokens"]) == usage_in(documents)
    assert line["output_tokens"] > 0
    assert (line["model"], line["stream"]) == (MODEL, stream)
    if kind == "chat, named tool":
        assert line["finish_reasons"] in (["stop"], ["tool_calls"]), "the call should be whole"
    if stream:
        assert 0 < line["ttft_s"] <= line["duration_s"]


def test_tokens_are_counted_under_the_model_that_vllm_lists(vllm):
    def total(name, **labels):
        with urlopen(vllm.tailrace.admin_url + "/metrics", timeout=30) as answer:
            families = text_string_to_metric_families(answer.read().decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def totals():
        return (
            total("tailrace_requests_total", model=MODEL, route=CHAT, outcome="completed"),
            total("tailrace_input_tokens_total"),
            total("tailrace_output_tokens_total"),
        )

    before = totals()
    documents, _ = exchange(vllm, CHAT, TALK, stream=True)
    assert [now - then for now, then in zip(totals(), before, strict=True)] == [1, *usage_in(documents)]
