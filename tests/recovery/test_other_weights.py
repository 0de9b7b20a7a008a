"""No answer is continued by another model, though that is served under the same name."""

import contextlib

import psutil
import pytest

from proxy.relay.recovery.text.weights import Weights
from proxy.settings import Configuration
from proxy.worker.launch import Launch, Model
from tests.support.engine import ANSWER, json_response
from tests.support.process import STUB, attached, driven, environ_with, managed
from tests.support.recovering import ask, begin, crash, hear, shows_error, until_waiting
from tests.support.streams import MODEL

KEY = [("Authorization", "Bearer k")]


def serve_weights(engine, root):
    """As vLLM does, the engine shows its list only to a caller that has its key."""

    async def listing(call):
        if engine.key and call.header("Authorization") != f"Bearer {engine.key}":
            call.send(json_response({"error": "Unauthorized"}, "401 Unauthorized"))
        else:
            call.send(json_response({"data": [{"id": MODEL, "root": root, "owned_by": "vllm"}]}))

    engine.worker.probes["/v1/models"] = listing


@pytest.mark.parametrize("key", [None, "k"], ids=["open", "behind a key that tailrace lacks"])
@pytest.mark.parametrize(("root", "recovery"), [("a", "continued"), ("b", "unsupported")])
async def test_an_attached_worker_must_come_back_with_the_same_weights(start, engine, key, root, recovery):
    engine.key = key
    serve_weights(engine, "a")
    tailrace = await start(RECOVER="true")
    response, call = await begin(tailrace, engine, ask(headers=KEY), 6)
    crash(engine, call)
    await until_waiting(tailrace)
    serve_weights(engine, root)
    engine.come_back()

    assert shows_error(await response.read_to_end()) == (recovery == "unsupported")
    assert (await tailrace.request_line())["recovery"] == recovery
    assert len(engine.generations) == 1 + (recovery == "continued")


@pytest.mark.parametrize("through_tailrace", [False, True], ids=["bare", "peer"])
@pytest.mark.parametrize(("root", "via"), [("a", "url"), ("b", "worker")])
async def test_the_url_continues_only_with_the_same_weights(
    start, engine, other_engine, through_tailrace, root, via
):
    serve_weights(engine, "a")
    serve_weights(other_engine, root)
    async with contextlib.AsyncExitStack() as stack:
        url = other_engine.worker.url
        if through_tailrace:
            url = (await stack.enter_async_context(attached(other_engine.worker, RECOVER="true"))).process.url
        tailrace = await start(RECOVER="true", RECOVER_URL=url)
        response, call = await begin(tailrace, engine, ask(), 6)
        crash(engine, call)
        if via == "worker":
            await tailrace.wait_log(event="recover_url_unfit")
            engine.come_back()
        assert hear(await response.read_to_end()).text == ANSWER

    assert (await tailrace.request_line())["recovery_via"] == via
    assert len(other_engine.generations) == (via == "url")


@pytest.mark.parametrize(("version", "recovery"), [("v2", "continued"), ("v1", "unsupported")])
async def test_an_adapter_that_was_swapped_at_run_time_must_come_back_as_it_last_was(
    start, engine, version, recovery
):
    def serve_adapter(root):
        listed = [{"id": "base", "root": "a"}, {"id": MODEL, "root": root, "parent": "base"}]
        engine.worker.probes["/v1/models"] = json_response({"data": listed})

    serve_adapter("v1")
    tailrace = await start(RECOVER="true")
    serve_adapter("v2")
    response, call = await begin(tailrace, engine, ask(), 6)
    crash(engine, call)
    await until_waiting(tailrace)
    serve_adapter(version)
    engine.come_back()

    await response.read_to_end()
    assert (await tailrace.request_line())["recovery"] == recovery


async def test_an_answer_that_has_not_begun_may_come_from_other_weights(start, engine, other_engine):
    serve_weights(engine, "a")
    serve_weights(other_engine, "b")
    tailrace = await start(RECOVER="true", RECOVER_URL=other_engine.worker.url)
    response, call = await begin(tailrace, engine, ask(), 0)
    crash(engine, call)
    assert hear(await response.read_to_end()).text == ANSWER


@pytest.mark.parametrize(("change", "recovery"), [("MODEL=b", "unsupported"), ("MAX_QUEUE=7", "continued")])
async def test_no_stream_is_continued_across_a_changed_command(socket_dir, tmp_path, change, recovery):
    serve = f'{STUB} serve {MODEL} --uds "$0" --hold-until {tmp_path}/never'
    # The second model never becomes ready, so the client must be told without waiting for it.
    script = f"[ {{model}} = b ] && exec sleep 600; exec {serve}"
    async with driven(managed(socket_dir, script, MODEL="a", RECOVER="true", DRAIN_TIMEOUT=1)) as tailrace:
        cut = await (await tailrace.send(ask())).read_head()
        await cut.read_body(1)
        await tailrace.reload(change)
        psutil.Process((await tailrace.wait_log(event="worker_launched"))["pid"]).kill()

        line = await tailrace.request_line()
        assert line["recovery"] == recovery
        assert shows_error(await cut.read_to_end()) == (recovery == "unsupported")
        assert ("command" in (line["recovery_reason"] or "")) == (recovery == "unsupported")


BASE = Model(MODEL, "org/base")


def weights(command="vllm serve {model}", model="org/base", listing=(BASE,), asked=MODEL):
    environ = environ_with({"MODEL": model, "WORKER_COMMAND": f"{command} --port {{port}}"})
    launch = Launch.of(Configuration.read(environ).settings, environ, None)
    return Weights.of(listing, asked, launch)


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ({"command": "CUDA_VISIBLE_DEVICES=1 vllm serve {model} --gpu-memory-utilization 0.4"}, True),
        ({"command": "vllm serve org/base"}, True),
        ({"listing": [BASE, Model("sql", "/adapters/sql", MODEL)]}, True),
        ({"model": "org/tuned"}, False),
        ({"command": "vllm serve {model} --revision=abc"}, False),
        ({"command": "vllm serve {model} --chat_template mine.jinja"}, False),
        ({"command": "vllm serve {model} -q fp8"}, False),
        ({"listing": [BASE, Model("sql", "/adapters/sql", MODEL)], "asked": "sql"}, False),
        ({"listing": None}, False),
    ],
)
def test_replicas_may_differ_in_all_but_their_model(other, is_same):
    assert weights().match(weights(**other)) == weights(**other).match(weights()) == is_same


def test_two_unknown_lists_prove_nothing():
    assert not weights(listing=None).match(weights(listing=None))
