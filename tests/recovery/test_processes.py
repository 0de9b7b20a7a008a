"""Recovery with real processes: a managed worker that is killed, and relays that are replaced."""

import json
import shlex
import time

import psutil
import pytest

from proxy.plugin.protocol import OUTDATED
from tests.support import wire
from tests.support.client import fetch
from tests.support.engine import ANSWER, json_response, load_plugin
from tests.support.process import SERVE, STUB, attached, driven, managed, until_gone
from tests.support.recovering import (
    USAGE,
    ask,
    assert_is_latest_answer,
    begin,
    crash,
    hear,
    next_generation,
    shows_error,
    until_waiting,
)
from tests.support.streams import MODEL
from tests.support.waiting import until
from tests.traces.receiver import Receiver, attributes


def named(request_id, **fields):
    return ask(headers=[("X-Request-Id", request_id)], **fields)


async def test_the_requests_of_a_killed_worker_finish_on_the_next_one(socket_dir, tmp_path):
    script = f'exec {STUB} serve {MODEL} --uds "$0" --hold-after 2 --hold-until {tmp_path}/killed'
    whole = " t0 t1 t2 t3"
    async with driven(managed(socket_dir, script, RECOVER="true", DRAIN_TIMEOUT=1)) as tailrace:
        stream = await (await tailrace.send(named("stream", max_tokens=4, **USAGE))).read_head()
        await stream.read_body(1)
        plain = await tailrace.send(named("plain", stream=False))
        worker_address = (await tailrace.wait_log(event="listening"))["worker_address"]

        async def has_both():
            return (await fetch(worker_address, wire.get("/stub/state"))).json()["answering"] == 2

        await until(has_both, "the plain request to reach the worker")

        psutil.Process((await tailrace.wait_log(event="worker_launched"))["pid"]).kill()
        await tailrace.wait_log(event="worker_state", state="stopping")
        (tmp_path / "killed").touch()
        await tailrace.request_line(2)

        assert hear(await stream.read_to_end()).text == whole
        assert (await plain.read_response()).json()["choices"][0]["message"]["content"] == whole
        lines = tailrace.log.find(event="request", outcome="completed")
        results = {line["request_id"]: line["recovery"] for line in lines}
        assert results == {"stream": "continued", "plain": "retried"}
        assert await tailrace.metric("tailrace_worker_restarts_total", reason="exit") == 1


async def test_a_request_that_waits_through_a_reload_goes_ahead_of_the_new_relays_queue(worker, engine):
    async with attached(worker, RECOVER="true", MAX_INFLIGHT=1, HOLD_TIMEOUT=60) as tailrace:
        response, call = await begin(tailrace, engine, named("cut"), 4)
        worker.stop_listening()
        call.reset()
        await until_waiting(tailrace)
        old = await tailrace.reload()
        queued = await tailrace.send(named("queued"))
        await tailrace.wait_metric("tailrace_requests_queued", 2)
        engine.come_back()
        await worker.listen()
        await tailrace.request_line(2)

        assert hear(await response.read_to_end()).text == hear(await queued.read_response()).text == ANSWER
        assert [call.header("X-Request-Id") for call in engine.generations] == ["cut", "cut", "queued"]
        tailrace.close_clients()
        await until_gone(old)
        assert await tailrace.metric("tailrace_recoveries_total", result="continued") == 1
        await tailrace.wait_idle()


async def test_an_old_relay_recovers_from_an_error_that_only_it_has_seen(worker, engine):
    async with attached(worker, RECOVER="true") as tailrace:
        response, call = await begin(tailrace, engine, ask(), 4)
        await tailrace.reload("TAILRACE_RECOVER=false")
        crash(engine, call)
        await until_waiting(tailrace)
        engine.come_back()
        assert (await tailrace.request_line())["recovery"] == "continued"
        assert hear(await response.read_to_end()).text == ANSWER


async def test_a_restart_recovers_what_an_old_relay_has_open(worker, engine, tmp_path):
    restarted = tmp_path / "restarted"
    settings = {"RECOVER": "true", "DRAIN_TIMEOUT": "100ms", "WORKER_RESTART_COMMAND": f"touch {restarted}"}
    async with attached(worker, **settings) as tailrace:
        response, _ = await begin(tailrace, engine, ask(), 4)
        await tailrace.reload()
        await tailrace.post("/restart")
        await tailrace.wait_log(2, event="worker_state", state="ready")

        second = await next_generation(engine, 2)
        assert restarted.exists()
        second.send(engine.answer_to(second))
        assert hear(await response.read_to_end()).text == ANSWER


@pytest.mark.parametrize(
    ("hindrance", "is_in_old_relay"),
    [
        *(
            (hindrance, is_in_old_relay)
            for hindrance in (None, "no ids")
            for is_in_old_relay in (False, True)
        ),
        ("another command", True),
        ("new files", False),
        ("an adapter", False),
    ],
)
async def test_a_restart_waits_only_for_streams_that_it_could_not_continue(
    plugin, worker, engine, socket_dir, hindrance, is_in_old_relay
):
    script = f"{SERVE} --pass-to {worker.url.removeprefix('unix:')}"
    timeout_s = 4 if hindrance else 600
    if hindrance == "an adapter":
        listed = [{"id": "base", "root": "a"}, {"id": MODEL, "root": "b", "parent": "base"}]
        worker.probes["/v1/models"] = json_response({"data": listed})
    async with driven(managed(socket_dir, script, RECOVER="true", DRAIN_TIMEOUT=timeout_s)) as tailrace:
        response, _ = await begin(tailrace, engine, ask("/v1/messages", temperature=1), 3)
        if hindrance == "no ids":
            engine.obstacle = "unable logprobs"
            await begin(tailrace, engine, ask(), 3)
            engine.obstacle = None
        if hindrance == "new files":
            load_plugin(worker, OUTDATED)
        if is_in_old_relay:
            command = shlex.join(["sh", "-c", f"{script} --pace 1", "{socket}"])
            await tailrace.reload(*[f"WORKER_COMMAND={command}"] * (hindrance == "another command"))
        engine.holds, began_at = False, time.monotonic()
        await tailrace.post("/restart")
        await tailrace.wait_log(event="drained")

        assert time.monotonic() - began_at >= timeout_s or not hindrance
        await response.read_to_end()
        if hindrance == "another command":
            assert shows_error(response)
        else:
            assert_is_latest_answer(response, engine)


async def test_one_span_covers_both_attempts_and_tells_of_the_recovery(worker, engine):
    with Receiver() as receiver:
        async with attached(
            worker, RECOVER="true", env={"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        ) as tailrace:
            await tailrace.fetch(named("undisturbed"))
            response, first = await begin(tailrace, engine, named("continued"), 4)
            _, other = await begin(tailrace, engine, named("unsupported", echo=True), 4)
            crash(engine, first, other)
            await until_waiting(tailrace)
            engine.come_back()
            await tailrace.request_line(3)
            assert hear(await response.read_to_end()).text == ANSWER

    spans = {attributes(span)["tailrace.request_id"]: attributes(span) for span in receiver.spans}
    assert len(spans) == len(receiver.spans) == 3
    assert "tailrace.recovery" not in json.dumps(spans["undisturbed"])
    continued, unsupported = spans["continued"], spans["unsupported"]
    assert (continued["tailrace.recovery"], continued["tailrace.recovery_via"]) == ("continued", "worker")
    assert continued["tailrace.recovery_s"] > 0
    assert unsupported["tailrace.recovery"] == "unsupported"
    assert "`echo`" in unsupported["tailrace.recovery_reason"]
    assert engine.generations[-1].header("traceparent") == first.header("traceparent") is not None
