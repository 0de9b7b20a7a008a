"""In a real vLLM, a request that kills the engine is stopped, and zeroed weights are found and replaced."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from tests.real.agents import CHAT, asking
from tests.real.test_plugin import EARLY, agents_at_work
from tests.real.vllm import (
    START_TIMEOUT_S,
    agent_model,
    free_ports,
    launched_vllm,
    wait_until_learned,
    write_vllm_plugin,
)
from tests.support.blocking import samples, status
from tests.support.waiting import eventually

DEADLY_SEED = 666_000
DEADLY = f"""
def load():
    from vllm.v1.worker.gpu_worker import Worker

    execute_model, steps_left = Worker.execute_model, {{}}

    def execute_or_die(worker, step):
        for new in step.scheduled_new_reqs:
            if (seed := new.sampling_params.seed or 0) >= {DEADLY_SEED}:
                steps_left[new.req_id] = seed - {DEADLY_SEED}
        for name in steps_left.keys() & step.num_scheduled_tokens.keys():
            if not steps_left[name]:
                raise IndexError("index 191000 is out of bounds")
            steps_left[name] -= 1
        return execute_model(worker, step)

    Worker.execute_model = execute_or_die
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = write_vllm_plugin(tmp_path_factory.mktemp("deadly"), "deadly", DEADLY)
    settings = {"RECOVER": "true", "HOLD_TIMEOUT": "10m", "COUNT_TOKENS": "true", "CLIENT_HEADER": "X-Team"}
    with launched_vllm(
        free_ports(1)[0],
        model=agent_model(),
        python_path=[folder],
        env={"VLLM_SERVER_DEV_MODE": "1"},
        **settings,
    ) as (tailrace, worker_url):
        tailrace.wait_ready(START_TIMEOUT_S)
        wait_until_learned(tailrace)
        yield tailrace, worker_url


@pytest.fixture(scope="module")
def undisturbed(served):
    with agents_at_work(served[1], EARLY) as calls:
        pass
    return {name: call.result() for name, call in calls.items()}


@pytest.fixture
def sdk(served):
    """With its default retries."""
    with openai.OpenAI(base_url=served[0].url + "/v1", api_key="unused", timeout=START_TIMEOUT_S) as client:
        yield client


def say_hello(sdk, **more):
    return sdk.chat.completions.create(**asking(CHAT, "hello", stream_options=None, max_tokens=60, **more))


def test_heavy_traffic_and_clients_garbage_never_fail_the_probe(served, sdk):
    tailrace, _ = served

    def ask(number):
        # Every third is made to say one thing over and over, which sets the probe off.
        return say_hello(sdk, logit_bias={"40": 100} if number % 3 == 0 else {})

    with ThreadPoolExecutor(64) as pool:
        while samples(tailrace, "tailrace_answer_probes_")["total", "passed"] < 4:
            list(pool.map(ask, range(128)))
    assert samples(tailrace, "tailrace_answer_probes_")["total", "failed"] == 0
    assert not tailrace.log.find(event="worker_state", state="stopping")


@pytest.mark.parametrize("tokens", [0, 5], ids=["in the prefill", "a few tokens in"])
def test_a_deadly_request_kills_twice_and_every_agent_gets_its_answer(served, undisturbed, sdk, tokens):
    tailrace, _ = served
    before, began_at = len(tailrace.log.find(event="worker_crashed")), time.monotonic()
    deadly = {
        "seed": DEADLY_SEED + tokens,
        "extra_headers": {"X-Request-Id": f"deadly-{tokens}", "X-Team": "evals"},
    }
    with agents_at_work(tailrace.url, EARLY) as calls:
        for _ in range(3):
            with pytest.raises(openai.UnprocessableEntityError, match=f"as request deadly-{tokens}"):
                say_hello(sdk, **deadly)
        print(f"refused after {time.monotonic() - began_at:.1f} s")

    for name, call in calls.items():
        assert call.result() == undisturbed[name], name
        assert call.numbers == list(range(len(call.numbers)))
        assert tailrace.wait_log(event="request", request_id=call.request_id)["recovery"] == "continued"
    first, _ = tailrace.log.find(event="worker_crashed")[before:]
    assert (first["suspects"][0], "IndexError" in first["worker_error"]) == (f"deadly-{tokens}", True)
    assert status(tailrace)["quarantine"][0]["client"] == "evals"


def test_right_answers_come_back_by_themselves_after_the_weights_are_zeroed(served, sdk):
    tailrace, worker_url = served
    right = say_hello(sdk).choices[0].message
    wait_until_learned(tailrace)
    httpx2.post(f"{worker_url}/weight_checker", json={"action": "reset"}).raise_for_status()
    began_at = time.monotonic()
    assert (say_hello(sdk).choices[0].message != right, httpx2.get(f"{worker_url}/health").status_code) == (
        True,
        200,
    )

    eventually(lambda: say_hello(sdk).choices[0].message == right, "a right answer", START_TIMEOUT_S)
    line = tailrace.wait_log(event="worker_state", state="stopping", reason="wrong_answer")
    print(f"right again after {time.monotonic() - began_at:.1f} s: {line['evidence']}")
