"""Callers who share the real vLLM through a second, attached tailrace."""

import contextlib
import itertools
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real.load import wait_until
from tests.real.vllm import LONG_ANSWER_TOKENS, MODEL, client
from tests.support.process import TailraceProcess
from tests.worker.managed_rig import samples

STORY = [{"role": "user", "content": "Tell me a story about a mill."}]


@pytest.fixture
def shared(vllm):
    vllm.wait_running(0)
    with TailraceProcess(
        WORKER_URL=vllm.worker_url,
        MAX_INFLIGHT=4,
        QUEUE_TIMEOUT="10m",
        DRAIN_TIMEOUT=0,
        CLIENT_HEADER="X-Caller",
        CLIENTS="chat:priority=0 batch:priority=10,max_inflight=2",
        COUNT_TOKENS="true",
    ) as tailrace:
        tailrace.wait_ready(60)
        with client(tailrace.url) as api:
            yield tailrace, api
    vllm.wait_running(0)


def stream(api, caller, tokens, **options):
    return api.chat.completions.create(
        model=MODEL,
        messages=STORY,
        max_tokens=tokens,
        temperature=0,
        stream=True,
        extra_headers={"X-Caller": caller},
        extra_body={"ignore_eos": True},
        **options,
    )


def test_chat_gets_its_answer_without_waiting_for_any_batch_request_to_end(vllm, shared):
    tailrace, api = shared

    def batch():
        # Each one is cut or refused when tailrace stops.
        with contextlib.suppress(Exception), stream(api, "batch", LONG_ANSWER_TOKENS) as chunks:
            list(chunks)

    with ThreadPoolExecutor(24) as pool:
        try:
            for _ in range(24):
                pool.submit(batch)
            wait_until(
                lambda: samples(tailrace, "tailrace_client_")["requests_queued", "batch"] == 22,
                "the batch to queue",
                60,
            )
            vllm.wait_running(2)
            assert "".join(chunk.choices[0].delta.content for chunk in stream(api, "chat", 4))
            tailrace.wait_log(event="request", client="chat", outcome="completed")
            assert not tailrace.log.find(event="request", client="batch")
        finally:
            tailrace.send_signal(signal.SIGTERM)


def test_the_callers_sums_are_vllms_own(vllm, shared):
    tailrace, api = shared

    def counted_by_vllm():
        vllm.wait_running(0)
        return [vllm.metric(f"vllm:{kind}_tokens_total") for kind in ("prompt", "generation")]

    def counted_for(caller):
        found = samples(tailrace, "tailrace_client_")
        return [found[f"{kind}_tokens_total", caller] for kind in ("input", "output")]

    before = counted_by_vllm()
    for options in ({}, {"stream_options": {"include_usage": True}}):
        list(stream(api, "chat", 9, **options))
    list(
        api.completions.create(
            model=MODEL, prompt=["A", "B b"], max_tokens=5, stream=True, extra_headers={"X-Caller": "chat"}
        )
    )
    api.chat.completions.create(model=MODEL, messages=STORY, max_tokens=3, extra_headers={"X-Caller": "chat"})
    tailrace.wait_log(count=4, event="request")
    whole = counted_by_vllm()
    assert counted_for("chat") == [now - then for now, then in zip(whole, before, strict=True)]

    with stream(api, "batch", LONG_ANSWER_TOKENS) as chunks:
        heard = sum(bool(chunk.choices[0].delta.content) for chunk in itertools.islice(chunks, 12))
    tailrace.wait_log(event="request", client="batch", outcome="cancelled")
    given, made = (now - then for now, then in zip(counted_by_vllm(), whole, strict=True))
    assert counted_for("batch")[0] == given
    assert 0 < heard <= counted_for("batch")[1] <= made
    assert sum(samples(tailrace, "tailrace_client_uncounted").values()) == 0


@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}])
def test_a_counted_stream_has_the_bytes_of_one_that_is_not(vllm, shared, options):
    def bodies(api):
        asked = {"model": MODEL, "max_tokens": 6, "temperature": 0, "stream": True, **options}
        for route, prompt in (
            (api.chat.completions, {"messages": STORY}),
            (api.completions, {"prompt": "A mill"}),
        ):
            with route.with_streaming_response.create(**asked, **prompt) as response:
                yield re.sub(rb'"(id|created)":("[^"]*"|\d+)', b"", response.read())

    assert list(bodies(shared[1])) == list(bodies(vllm.direct))
