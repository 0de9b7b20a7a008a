"""openai-python gets the same answer through tailrace as from vLLM itself."""

from collections import defaultdict

import openai
import pytest

from tests.real.vllm import MODEL

PROMPT = "One, two, three,"
MESSAGES = [{"role": "user", "content": "Count from one to ten, with commas."}]
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 12}
# vLLM refuses n > 1 at temperature 0. Sampling from the one best token is just as repeatable.
TWO_CHOICES = {"n": 2, "temperature": 1, "extra_body": {"top_k": 1}}

plain_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


def ask(client, api, stream, options):
    """One answer, with a stream's events joined: vLLM merges tokens into events as its timing has it."""
    if api == "chat":
        response = client.chat.completions.create(messages=MESSAGES, stream=stream, **GREEDY | options)
    else:
        response = client.completions.create(prompt=PROMPT, stream=stream, **GREEDY | options)
    choices = defaultdict(lambda: {"text": "", "tokens": [], "logprobs": [], "finish_reason": None})
    usage = None
    for event in response if stream else [response]:
        assert event.model == MODEL
        usage = event.usage or usage
        for part in event.choices:
            choice = choices[part.index]
            choice["finish_reason"] = part.finish_reason or choice["finish_reason"]
            if api == "chat":
                choice["text"] += (part.delta if stream else part.message).content or ""
                for token in part.logprobs.content if part.logprobs else []:
                    choice["tokens"].append(token.token)
                    choice["logprobs"].append((token.logprob, token.top_logprobs))
            else:
                choice["text"] += part.text
                if found := part.logprobs:
                    choice["tokens"] += found.tokens
                    choice["logprobs"] += zip(found.token_logprobs, found.top_logprobs, strict=True)
    return dict(choices), usage


def same_answer(vllm, api, stream, **options):
    relayed = ask(vllm.relayed, api, stream, options)
    assert relayed == ask(vllm.direct, api, stream, options)
    return relayed


@plain_and_streamed
@pytest.mark.parametrize("api", ["chat", "completions"])
class TestEachApi:
    def test_text_and_usage_equal_the_direct_answer(self, vllm, api, stream):
        options = {"stream_options": {"include_usage": True}} if stream else {}
        # Where the model would stop by itself depends on the processor's arithmetic.
        options["extra_body"] = {"min_tokens": GREEDY["max_tokens"]}
        choices, usage = same_answer(vllm, api, stream, **options)
        assert choices[0]["text"].strip()
        assert choices[0]["finish_reason"] == "length"
        assert usage.completion_tokens == GREEDY["max_tokens"]

    def test_every_choice_equals_the_direct_answer(self, vllm, api, stream):
        choices, _ = same_answer(vllm, api, stream, **TWO_CHOICES)
        assert sorted(choices) == [0, 1]
        assert all(choice["text"].strip() and choice["finish_reason"] for choice in choices.values())

    def test_a_stop_string_ends_the_text_where_it_does_directly(self, vllm, api, stream):
        choices, _ = same_answer(vllm, api, stream, stop=[","], max_tokens=64)
        assert choices[0]["finish_reason"] == "stop"
        assert choices[0]["text"].strip()
        assert "," not in choices[0]["text"]

    def test_logprobs_equal_the_direct_answer(self, vllm, api, stream):
        options = {"logprobs": True, "top_logprobs": 2} if api == "chat" else {"logprobs": 2}
        choices, _ = same_answer(vllm, api, stream, **options)
        assert len(choices[0]["logprobs"]) == GREEDY["max_tokens"]


@plain_and_streamed
def test_an_echoed_prompt_equals_the_direct_answer(vllm, stream):
    choices, _ = same_answer(vllm, "completions", stream, echo=True)
    assert choices[0]["text"].startswith(PROMPT)
    assert len(choices[0]["text"]) > len(PROMPT)


@pytest.mark.parametrize("options", [{"n": 2}, {"suffix": "ten"}], ids=["greedy n", "suffix"])
def test_a_refusal_by_vllm_arrives_unchanged(vllm, options):
    refusals = []
    for client in (vllm.relayed, vllm.direct):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(client, "completions", False, options)
        refusals.append(refusal.value.response.content)
    assert refusals[0] == refusals[1]
