"""A worker that answers wrongly under a green health route is replaced, and no client can cause that."""

import contextlib
import json
import shlex

import pytest

from proxy.worker.answers import CHAT, COMPLETIONS, EMBEDDINGS, ROUTES
from tests.support import wire
from tests.support.engine import ERROR, json_response
from tests.support.process import SERVE, attached, driven, managed
from tests.support.waiting import until

RIGHT = " six, seven, eight, nine, ten"
SERVER_ERROR = json_response(ERROR, "500 Internal Server Error")


def saying(text, route=CHAT, logprobs=None):
    if route == EMBEDDINGS:
        return json_response({"data": [{"embedding": text}]})
    said = {"message": {"role": "assistant", "content": text}} if route == CHAT else {"text": text}
    return json_response({"choices": [{"index": 0, **said, "finish_reason": "length", "logprobs": logprobs}]})


def chosen(*tokens, rival_by):
    """Logprobs in which "Sure" was the second choice for each token."""
    return {
        "content": [
            {
                "token": one,
                "top_logprobs": [{"token": one, "logprob": -1}, {"token": "Sure", "logprob": -1 - rival_by}],
            }
            for one in tokens
        ]
    }


class Model:
    """`fault` is given each request's fields, and returns the bytes of a wrong answer or None."""

    def __init__(self, worker, route=CHAT, right=None):
        self.worker, self.route, self.fault, self.questions = worker, route, None, []
        self.right = right or saying([0.6, 0.8] if route == EMBEDDINGS else RIGHT, route)
        worker.probes[route], worker.script = self._answer_probe, self._answer

    async def _answer_probe(self, call):
        self.questions.append(json.loads(call.body))
        await self._answer(call)

    async def _answer(self, call):
        call.send((self.fault and self.fault(json.loads(call.body))) or self.right)

    @property
    def script(self):
        return f"{SERVE} --pass-to {self.worker.url.removeprefix('unix:')}"

    @contextlib.asynccontextmanager
    async def served(self, folder, state="on", **settings):
        async with driven(managed(folder, self.script, WORKER_STALL_TIMEOUT=2, **settings)) as self.tailrace:
            await self.until_state(state)
            yield self.tailrace

    async def until_state(self, state):
        async def probe():
            found = (await self.tailrace.status())["answer_probe"]
            return found["state"] == state and found

        return await until(probe, f"the probe to be {state}", 20)

    async def ask(self, times=3):
        for _ in range(times):
            await self.tailrace.fetch(wire.post(self.route, json.dumps({"client": "x" * 2000}).encode()))

    async def until_checked(self, result, count):
        await until(lambda: self._has_count(result, count), f"{count} probes that {result}", 20)

    async def _has_count(self, result, count):
        return await self.tailrace.metric("tailrace_answer_probes_total", result=result) >= count


def but_for_the_probe(answer):
    """Clients get errors, which make tailrace ask."""
    return lambda asked: SERVER_ERROR if "client" in asked else answer


@pytest.mark.parametrize(
    ("route", "fault", "words"),
    [
        (CHAT, lambda _: SERVER_ERROR, "a server error"),
        (CHAT, lambda _: saying("!!!!!!!!"), "one token over and over"),
        (CHAT, lambda _: saying(""), "an empty answer"),
        (CHAT, lambda _: saying("\ufffd qz\ufffdKw \ufffd中"), "another answer"),
        (COMPLETIONS, lambda _: saying(" the the the the the", COMPLETIONS), "one token over and over"),
        (EMBEDDINGS, lambda _: saying([None, None], EMBEDDINGS), "NaNs"),
        (EMBEDDINGS, but_for_the_probe(saying([0.8, -0.6], EMBEDDINGS)), "another answer"),
        (CHAT, lambda asked: "cache_salt" not in asked and saying("!!!!"), "a short prompt."),
        (CHAT, lambda asked: len(json.dumps(asked)) > 1000 and saying("!!!!"), "a long prompt"),
    ],
)
async def test_a_worker_that_goes_wrong_is_replaced(worker, socket_dir, route, fault, words):
    model = Model(worker, route)
    async with model.served(socket_dir) as tailrace:
        # Only the first worker has the fault.
        model.fault = lambda asked: len(tailrace.log.find(event="worker_launched")) == 1 and fault(asked)
        await model.ask()
        line = await tailrace.wait_log(event="worker_state", state="stopping")
        assert (line["reason"], words in line["evidence"]) == ("wrong_answer", True)
        await model.until_checked("passed", 2)
        assert await tailrace.metric("tailrace_worker_restarts_total", reason="wrong_answer") == 1
        assert len(tailrace.log.find(event="request")) == 3


@pytest.mark.parametrize(
    ("right", "drifted"),
    [
        (None, saying(" six, seven, eight and so on")),
        (
            saying("Here it is", logprobs=chosen("Here", rival_by=0.3)),
            saying("Sure, 6 7 8", logprobs=chosen("Sure", rival_by=0)),
        ),
        (None, json_response(ERROR, "503 Service Unavailable")),
        (None, json_response(ERROR, "401 Unauthorized")),
        (None, None),
    ],
    ids=["another end", "a close choice", "busy", "another key", "only clients' errors"],
)
async def test_drift_and_a_clients_errors_restart_nothing(worker, socket_dir, right, drifted):
    model = Model(worker, right=right)
    async with model.served(socket_dir) as tailrace:
        model.fault, learned = but_for_the_probe(drifted), len(model.questions)
        await model.ask(200)
        await until(lambda: len(model.questions) >= learned + 4, "a check")
        assert await tailrace.metric("tailrace_answer_probes_total", result="failed") == 0
        assert len(model.questions) <= learned + 4 * 8
        assert not tailrace.log.find(event="worker_state", state="stopping")


async def test_a_choice_that_was_not_close_is_no_drift(worker, socket_dir):
    model = Model(worker, right=saying("Here it is", logprobs=chosen("Here", rival_by=9)))
    async with model.served(socket_dir) as tailrace:
        model.fault = but_for_the_probe(saying("Sure, 6 7 8", logprobs=chosen("Sure", rival_by=0)))
        await model.ask()
        await tailrace.wait_log(event="worker_state", reason="wrong_answer")


async def test_what_a_restart_does_not_cure_gives_an_alert_and_no_loop(worker, socket_dir):
    model = Model(worker)
    async with model.served(socket_dir) as tailrace:
        model.fault = lambda _: saying("!!!!")
        await model.ask()
        assert "has not cured" in (await model.until_state("failing"))["message"]
        await tailrace.reload()
        await model.ask()
        await model.until_checked("failed", 9)
        assert (await tailrace.status())["notices"][0]["title"] == "The worker answers wrongly"
        assert await tailrace.metric("tailrace_worker_answers_wrongly") == 1
        assert [
            len(tailrace.log.find(event=one)) for one in ("worker_launched", "wrong_answers_persist")
        ] == [2, 1]

        model.fault = but_for_the_probe(None)
        await model.ask()
        await model.until_state("on")


@pytest.mark.parametrize(
    ("answers", "state", "words"),
    [
        ([json_response(ERROR, "400 Bad Request")], "off", "refuses"),
        ([saying("qwertz uiop"), saying("1234567")], "off", "no stable answer"),
        ([saying("!!!!")], "off", "no stable answer"),
        ([SERVER_ERROR], "failing", "since its start"),
    ],
)
async def test_a_first_start_never_fails_by_it(worker, socket_dir, answers, state, words):
    model = Model(worker)
    model.fault = lambda _: answers[len(model.questions) % len(answers)]
    async with model.served(socket_dir, state) as tailrace:
        assert words in (await model.until_state(state))["message"]
        await tailrace.wait_log(event="answer_probe_off")
        await model.ask()
        assert (await tailrace.status())["ready"]


async def test_a_server_that_refuses_the_salt_and_the_long_prompt_is_probed_without(worker, socket_dir):
    model = Model(worker, COMPLETIONS)
    refusal = json_response(ERROR, "400 Bad Request")
    model.fault = lambda asked: ("logprobs" in asked or len(asked["prompt"]) > 2000) and refusal
    async with model.served(socket_dir) as tailrace:
        model.fault = lambda asked: len(json.dumps(asked)) > 500 and SERVER_ERROR
        await model.ask()
        assert (
            "long prompt"
            in (await tailrace.wait_log(event="worker_state", reason="wrong_answer"))["evidence"]
        )


@pytest.mark.parametrize(
    ("answer", "is_reverted"),
    [
        (SERVER_ERROR, True),
        (saying("!!!!!!!!"), True),
        (saying("six", logprobs=chosen("six", rival_by=float("nan"))), True),
        (saying("Another model says something else."), False),
        (json_response(ERROR, "400 Bad Request"), False),
    ],
    ids=["errors", "one token", "NaNs", "another model", "refuses"],
)
async def test_a_changed_command_that_answers_wrongly_is_rolled_back(worker, socket_dir, answer, is_reverted):
    model = Model(worker)
    async with model.served(socket_dir) as tailrace:
        model.fault = lambda _: len(tailrace.log.find(event="worker_launched")) == 2 and answer
        await tailrace.reload(
            f"WORKER_COMMAND={shlex.join(['sh', '-c', model.script + ' --pace 1', '{socket}'])}"
        )
        await tailrace.post("/restart")
        await tailrace.wait_log(2, event="worker_state", state="ready")
        reverted = tailrace.log.find(event="worker_command_reverted")
        assert ["answer probe" in one["evidence"] for one in reverted] == [True] * is_reverted


async def test_an_attached_worker_leaves_the_service_until_it_is_right_again(worker):
    model = Model(worker)
    async with attached(worker, WORKER_STALL_TIMEOUT=2) as model.tailrace:
        await model.until_state("on")
        model.fault = lambda _: saying("!!!!")
        await model.ask()
        assert (
            "wrong answers"
            in (await model.tailrace.wait_log(event="worker_state", state="blocked"))["evidence"]
        )
        assert (await model.tailrace.status())["worker"]["hung"]
        model.fault = None
        await model.tailrace.wait_log(2, event="worker_state", state="ready")


async def test_it_can_be_turned_off(worker, socket_dir):
    model = Model(worker)
    for route in ROUTES:
        worker.probes[route] = worker.probes[CHAT]
    model.fault = lambda _: SERVER_ERROR
    async with model.served(socket_dir, "off", ANSWER_PROBE="false"):
        await model.ask(10)
    assert not model.questions
