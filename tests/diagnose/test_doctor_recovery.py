"""What `doctor` says that an endpoint could recover."""

import pytest
from aiohttp import web

from tests.diagnose.targets import Worker, doctor, nginx_before, report, serving
from tests.support.process import TailraceProcess


def worker_with(hello=None, tokenize=404, refusal=None):
    def intercept(request, _):
        if request.headers.get("X-Tailrace-Plugin") == "hello" and (hello or refusal):
            return web.json_response(
                {}, status=refusal or 200, headers=hello and {"X-Tailrace-Plugin": hello}
            )
        return web.json_response({}, status=tokenize) if request.path == "/tokenize" else None

    return Worker(intercept=intercept)


@pytest.mark.parametrize(
    ("traits", "by", "words"),
    [
        ({"hello": "ready 1 0.35.0"}, "tokens", "in vLLM 0.35.0. That needs a tailrace with RECOVER"),
        ({"hello": "unable trial"}, "text", "The plugin's trial did not resume"),
        ({"tokenize": 200}, "text", "`tailrace plugin DIR` adds the rest"),
        ({}, None, "could only retry"),
    ],
)
def test_a_bare_worker_is_told_what_recovery_would_bring_and_is_not_at_fault(traits, by, words):
    with serving(worker_with(**traits)) as url:
        status, [target], _ = report(url)
    recovery = target["recovery"]
    assert (status, recovery["on"], recovery["by"]) == (0, False, by)
    assert words in recovery["message"]


def test_nothing_is_claimed_of_an_endpoint_that_refuses_the_question():
    with serving(worker_with(refusal=403)) as url:
        status, out, _ = doctor(url)
    assert (status, "Recovery" in out) == (0, False)


@pytest.mark.parametrize(
    ("recover", "line"),
    [
        ("true", "Streams of every API can be continued, by the plugin in vLLM 0.35.0."),
        ("false", "A crash cuts the open requests, since TAILRACE_RECOVER is off."),
    ],
)
def test_a_tailrace_answers_for_its_worker_also_behind_nginx(recover, line):
    with (
        serving(worker_with("ready 1 0.35.0")) as worker_url,
        TailraceProcess(WORKER_URL=worker_url, RECOVER=recover) as tailrace,
    ):
        tailrace.wait_ready()
        with nginx_before(tailrace.url) as url:
            assert f"\nRecovery: {line}\n" in doctor(url)[1]
