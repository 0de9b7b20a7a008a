"""Text goes on in a real vLLM whose plugin cannot work: on its successor, and on a replica behind nginx."""

import contextlib
import itertools
import signal
import statistics
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from tests.deploy.nginx_site import site
from tests.real.load import PATIENCE_S, wait_until
from tests.real.test_faults import Fault
from tests.real.triton import joined, open_stream, request
from tests.real.vllm import (
    MODEL,
    STALL_TIMEOUT_S,
    START_TIMEOUT_S,
    connected,
    free_ports,
    launched_vllm,
    write_vllm_plugin,
)
from tests.support.blocking import admin, reload, samples, status

# An answer goes on exactly only if its text so far reads back as the tokens that made it, and no two tokens
# nearly tie. These answers meet both at every cut. `ignore_eos` would not: it makes tokens without text.
QUESTION = {"messages": [{"role": "user", "content": "Why is the sky blue? Answer briefly."}]}
STORY = {"prompt": "Once upon a time, in a small village by the sea,"}
STORY_TOKENS = 52
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
# Each with its finish reason.
ASKS = {
    "chat": (QUESTION | STREAMED, "stop"),
    "chat-stop": (QUESTION | STREAMED | {"stop": ["which means"]}, "stop"),
    "completions-limit": (STORY | STREAMED | {"max_tokens": STORY_TOKENS}, "length"),
    "plain-chat": (QUESTION | {"max_tokens": 60}, "length"),
    "plain-completions": (STORY | {"max_tokens": STORY_TOKENS}, "length"),
}
# Early, so that every answer has some forty tokens to go.
PIECES_BEFORE_THE_FAULT = 4
RENAMING = """
def load():
    from vllm.v1.engine.core_client import EngineCoreClient

    del EngineCoreClient.add_request_async
"""


class Answer:
    """One call, read in a thread. A plain answer counts as one event."""

    def __init__(self, pool, client, name):
        self.name, self.request_id = name, f"{name}-{uuid.uuid4().hex[:8]}"
        self.fields, self.expected_finish = ASKS[name]
        self.is_stream = "stream" in self.fields
        self.events, self.pieces, self.arrivals, self.roles, self.finishes = [], [], [], [], []
        self.future = pool.submit(self._read, client)

    def _read(self, client):
        api = client.chat.completions if "messages" in self.fields else client.completions
        answer = api.create(
            model=MODEL,
            temperature=0,
            extra_headers={"X-Request-Id": self.request_id},
            # A plain answer is silent for as long as the next worker loads.
            timeout=START_TIMEOUT_S + PATIENCE_S,
            **self.fields,
        )
        with answer if self.is_stream else contextlib.nullcontext([answer]) as events:
            for event in events:
                self.events.append(event)
                for choice in event.choices:
                    self._note(choice)

    def _note(self, choice):
        message = getattr(choice, "delta", None) or getattr(choice, "message", None)
        if text := message.content if message else choice.text:
            self.pieces.append(text)
            self.arrivals.append(time.monotonic())
        if message and message.role:
            self.roles.append(message.role)
        if choice.finish_reason:
            self.finishes.append(choice.finish_reason)

    @property
    def text(self):
        return "".join(self.pieces)

    @property
    def usage(self):
        (usage,) = [event.usage for event in self.events if event.usage]
        return usage


@contextlib.contextmanager
def asking(client):
    """Leaving the block waits for the answers, and raises what a client raised."""
    with ThreadPoolExecutor(len(ASKS)) as pool:
        answers = [Answer(pool, client, name) for name in ASKS]
        yield answers
    for answer in answers:
        answer.future.result()


def wait_until_under_way(vllm, answers, others=0):
    vllm.wait_running(len(answers) + others, PATIENCE_S)
    streams = [answer for answer in answers if answer.is_stream]
    wait_until(lambda: all(len(one.pieces) >= PIECES_BEFORE_THE_FAULT for one in streams), "text", PATIENCE_S)


def counts(tailrace):
    return Counter(samples(tailrace, "tailrace_"))


def assert_logged_as_recovered(tailrace, request_id, recovery, via):
    line = tailrace.wait_log(PATIENCE_S, event="request", request_id=request_id)
    assert (line["outcome"], line["recovery"], line["recovery_via"]) == ("completed", recovery, via), line
    assert line["recovery_by"] == ("text" if recovery == "continued" else None)
    # The wait for the next worker is a gap like any other.
    assert not line["findings"] or (line["findings"] == ["long_silence"] and line["max_gap_s"] > 30)
    assert recovery == "retried" or line["max_gap_s"] >= line["recovery_s"]
    assert len(tailrace.log.find(event="request", request_id=request_id)) == 1
    return line


def assert_recovered(tailrace, answers, undisturbed, via):
    for answer in answers:
        recovery = "continued" if answer.is_stream else "retried"
        line = assert_logged_as_recovered(tailrace, answer.request_id, recovery, via)
        usage, usual = answer.usage, undisturbed[answer.name]
        print(f"{answer.name}: recovery_s {line['recovery_s']}", end=", ")
        print(f"{usage.completion_tokens} of {usual.usage.completion_tokens} tokens")
        if gaps := [later - earlier for earlier, later in itertools.pairwise(answer.arrivals)]:
            print(f"  longest gap {max(gaps):.2f} s, median {statistics.median(gaps):.3f} s")

        assert answer.text == usual.text
        assert len({(event.id, event.created) for event in answer.events}) == 1
        assert answer.roles == (["assistant"] if "messages" in answer.fields else [])
        assert answer.finishes == [answer.expected_finish]
        assert usage.prompt_tokens == usual.usage.prompt_tokens
        assert abs(usage.completion_tokens - usual.usage.completion_tokens) <= 1
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
        assert (line["input_tokens"], line["output_tokens"]) == (usage.prompt_tokens, usage.completion_tokens)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    # Another plugin, which vLLM loads first, takes away a name that vLLM's own classes override.
    folder = write_vllm_plugin(tmp_path_factory.mktemp("other_vllm"), "renaming", RENAMING)
    settings = {"RECOVER": "true", "WORKER_STALL_TIMEOUT": STALL_TIMEOUT_S, "GRPC_LISTEN": "127.0.0.1:0"}
    first, second = (launched_vllm(port, python_path=[folder], **settings) for port in free_ports(2))
    with first as ours, second as other:
        for tailrace, _ in (ours, other):
            tailrace.wait_ready(START_TIMEOUT_S)
        yield ours, other


@pytest.fixture(scope="module")
def undisturbed(replicas):
    with connected(*replicas[0]) as vllm, asking(vllm.direct) as answers:
        pass
    by_name = {answer.name: answer for answer in answers}
    assert by_name["chat"].text.startswith(by_name["chat-stop"].text + "which means")
    return by_name


@pytest.fixture
def vllm(replicas):
    with connected(*replicas[0]) as running:
        yield running


@pytest.fixture
def other(replicas):
    return replicas[1][0]


@pytest.fixture
async def front(socket_dir, vllm, other):
    async with site(socket_dir, [vllm.tailrace.address, other.address]) as address:
        yield address


def test_a_vllm_that_lacks_a_name_serves_and_says_why_it_continues_only_text(vllm, undisturbed):
    recovery = status(vllm.tailrace)["recovery"]
    assert recovery["by"] == "text"
    assert "EngineCoreClient.add_request_async" in recovery["message"]
    assert vllm.tailrace.wait_log(event="recovery_ready")["message"] == recovery["message"]
    answer = vllm.relayed.chat.completions.create(model=MODEL, temperature=0, **QUESTION)
    assert answer.choices[0].message.content == undisturbed["chat"].text


@pytest.mark.parametrize(
    ("victim", "number", "reason"),
    [
        pytest.param("engine", signal.SIGKILL, "exit", id="killed-engine"),
        pytest.param("server", signal.SIGKILL, "exit", id="killed-api-process"),
        pytest.param("engine", signal.SIGSTOP, "hung", id="frozen-engine"),
    ],
)
def test_the_next_worker_finishes_every_open_answer(vllm, undisturbed, victim, number, reason):
    tailrace, fault, before = vllm.tailrace, Fault(vllm), counts(vllm.tailrace)
    grpc_id = f"grpc-{uuid.uuid4().hex[:8]}"
    keywords = request(grpc_id, STORY["prompt"], True, max_tokens=STORY_TOKENS)
    with open_stream(vllm, keywords) as grpc_stream:
        with asking(vllm.relayed) as answers:
            first, error = grpc_stream.next()
            assert error is None
            wait_until_under_way(vllm, answers, others=1)
            fault.send(getattr(fault, victim), number)
        rest, error = grpc_stream.until_the_end()

    assert_recovered(tailrace, answers, undisturbed, via="worker")
    assert error is None
    assert joined([first, *rest], "text_output") == undisturbed["completions-limit"].text
    assert joined([first, *rest], "finish_reason") == "length"
    assert_logged_as_recovered(tailrace, grpc_id, "continued", "worker")
    risen = counts(tailrace) - before
    assert {key: count for key, count in risen.items() if key[0] == "worker_restarts_total"} == {
        ("worker_restarts_total", reason): 1
    }
    assert (risen["recoveries_total", "continued"], risen["recoveries_total", "retried"]) == (4, 2)


# Last, so that nothing waits for the killed worker's successor.
def test_answers_go_on_in_the_other_replica_behind_nginx_and_count_once(vllm, other, front, undisturbed):
    ours = vllm.tailrace
    for tailrace in (ours, other):
        reload(tailrace, f"RECOVER_URL={front}")
        tailrace.wait_log(PATIENCE_S, event="old_relay_finished")
    # A worker's first request is slow, which would pass for part of the pause.
    with connected(other, other.url) as warm:
        warm.relayed.chat.completions.create(model=MODEL, max_tokens=1, **QUESTION)
    other.wait_log(PATIENCE_S, event="request")
    fault, before = Fault(vllm), counts(ours) + counts(other)
    http_client = httpx2.Client(transport=httpx2.HTTPTransport(uds=front.removeprefix("unix:")))
    client = openai.OpenAI(
        base_url="http://localhost/v1", api_key="unused", max_retries=0, http_client=http_client
    )

    # Otherwise nginx would share the requests out, and chance would decide which of them lose their worker.
    assert admin(other, "/drain?wait", "POST")[0] == 200
    with client, asking(client) as answers:
        wait_until_under_way(vllm, answers)
        assert admin(other, "/resume", "POST")[0] == 200
        fault.send(fault.engine, signal.SIGKILL)

    assert_recovered(ours, answers, undisturbed, via="url")
    for answer in answers:
        other.wait_log(PATIENCE_S, event="request", request_id=answer.request_id, outcome="completed")
    fault.wait_state("starting", PATIENCE_S)  # by then the restart is counted
    risen = counts(ours) + counts(other) - before
    assert risen["input_tokens_total",] == sum(answer.usage.prompt_tokens for answer in answers)
    assert risen["output_tokens_total",] == sum(answer.usage.completion_tokens for answer in answers)
    assert risen["worker_restarts_total", "exit"] == 1
