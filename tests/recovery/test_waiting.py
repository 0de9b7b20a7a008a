"""The time between a lost worker and the second attempt."""

import json

from tests.support import wire
from tests.support.engine import ANSWER, ERROR
from tests.support.recovering import (
    ask,
    begin,
    crash,
    events_in,
    hear,
    hold_proof,
    next_generation,
    until_waiting,
)
from tests.support.streams import DONE, event
from tests.support.waiting import until

KEEP_ALIVE = b": keep-alive\n\n"


async def test_a_waiting_stream_gets_heartbeats_and_then_its_answer(tailrace, engine):
    response, call = await begin(tailrace, engine, ask(), 4)
    had = len(response.body)
    crash(engine, call)
    assert (await response.read_body(had + 1))[had:] == KEEP_ALIVE
    engine.come_back()
    assert hear(await response.read_to_end()).text == ANSWER


async def test_a_client_that_leaves_ends_the_wait(tailrace, engine):
    response, call = await begin(tailrace, engine, ask(), 4)
    crash(engine, call)
    await until_waiting(tailrace)
    response.client.close()
    line = await tailrace.request_line()
    assert (line["outcome"], line["reason"], line["recovery"]) == ("cancelled", "client_closed", None)
    await tailrace.wait_idle()


async def test_with_no_worker_in_time_the_client_gets_the_first_error(start, engine):
    tailrace = await start(RECOVER="true", RECOVER_TIMEOUT="300ms")
    response, call = await begin(tailrace, engine, ask(), 4)
    crash(engine, call)
    assert (await response.read_to_end()).body.endswith(event(ERROR) + DONE)
    line = await tailrace.request_line()
    assert (line["outcome"], line["recovery"]) == ("failed", "failed")
    assert "RECOVER_TIMEOUT" in line["recovery_reason"]


async def test_a_request_that_the_worker_saw_is_never_given_a_503(tailrace, engine):
    client, call = await begin(tailrace, engine, ask(stream=False))
    engine.die()
    call.reset()
    await until_waiting(tailrace)
    tailrace.request_stop()
    tailrace.request_stop()
    response = await client.read_response()
    assert (response.status, response.json()["error"]["code"]) == (502, "shutdown")


async def test_an_operator_can_cancel_a_waiting_stream(tailrace, engine):
    response, call = await begin(tailrace, engine, ask(headers=[("X-Request-Id", "x")]), 4)
    crash(engine, call)
    await until_waiting(tailrace)
    await tailrace.post("/cancel?id=x")
    assert json.loads(events_in((await response.read_to_end()).body)[-1])["error"]["code"] == "operator"


async def test_second_attempts_go_ahead_of_the_queue_and_keep_to_the_slots(start, engine):
    tailrace = await start(RECOVER="true", MAX_INFLIGHT=1, MAX_QUEUE=1, HOLD_TIMEOUT=30)
    response, call = await begin(tailrace, engine, ask(headers=[("X-Request-Id", "cut")]), 4)
    queued = await tailrace.send(ask(headers=[("X-Request-Id", "queued")]))
    await tailrace.wait_metric("tailrace_requests_queued", 1)
    crash(engine, call)
    await until_waiting(tailrace)
    engine.come_back()
    engine.holds = True

    second = await next_generation(engine, 2)
    assert (second.header("X-Request-Id"), await tailrace.metric("tailrace_requests_queued")) == ("cut", 1)
    engine.holds = False
    second.send(engine.answer_to(second))
    assert hear(await response.read_to_end()).text == hear(await queued.read_response()).text == ANSWER


async def test_a_stream_on_a_hung_worker_goes_on_when_that_works_again(start, engine, worker):
    tailrace = await start(RECOVER="true", WORKER_STALL_TIMEOUT="500ms")
    response, _ = await begin(tailrace, engine, ask(), 4)
    passes = worker.probes["/health_generate"]
    worker.probes["/health_generate"] = wire.response(b'{"reason":"probe_timeout"}', status="503 Unavailable")
    await tailrace.wait_log(event="worker_state", state="blocked")
    await until_waiting(tailrace)
    worker.probes["/health_generate"] = passes
    engine.come_back()
    assert hear(await response.read_to_end()).text == ANSWER
    assert await tailrace.metric("tailrace_worker_restarts_total", reason="hung") == 1


async def test_the_second_attempt_is_not_spent_on_a_worker_that_was_given_up_during_its_proof(start, engine):
    tailrace = await start(RECOVER="true", WORKER_STALL_TIMEOUT="500ms")
    response, call = await begin(tailrace, engine, ask(), 4)
    crash(engine, call)
    await call.wait_closed()
    engine.come_back()
    question = await hold_proof(engine)
    engine.die()
    await until(lambda: not tailrace.service.wiring.life.serving, "the worker to be given up")
    await engine.serve(question)

    await until_waiting(tailrace)
    assert len(engine.generations) == 1
    engine.come_back()
    assert hear(await response.read_to_end()).text == ANSWER


async def test_a_restart_recovers_what_is_open_at_its_drain_timeout(start, engine, tmp_path):
    restarted = tmp_path / "restarted"
    tailrace = await start(RECOVER="true", DRAIN_TIMEOUT="100ms", WORKER_RESTART_COMMAND=f"touch {restarted}")
    stream, _ = await begin(tailrace, engine, ask(), 4)
    plain, _ = await begin(tailrace, engine, ask(stream=False))
    unsupported, _ = await begin(tailrace, engine, ask(echo=True), 4)
    await tailrace.post("/restart")

    for count in (4, 5):
        second = await next_generation(engine, count)
        assert restarted.exists()
        second.send(engine.answer_to(second))
    assert hear(await stream.read_to_end()).text == ANSWER
    assert (await plain.read_response()).json()["choices"][0]["message"]["content"] == ANSWER
    assert json.loads(events_in((await unsupported.read_to_end()).body)[-1])["error"]["code"] == "shutdown"


async def test_a_drain_waits_for_a_request_that_waits_for_its_second_attempt(tailrace, engine):
    response, call = await begin(tailrace, engine, ask(), 4)
    crash(engine, call)
    await until_waiting(tailrace)
    await tailrace.post("/drain")
    await tailrace.wait_status(drain_phase="closed")
    engine.come_back()
    assert hear(await response.read_to_end()).text == ANSWER
    await tailrace.wait_status(drain_phase="drained")


async def test_kept_bodies_give_way_so_that_no_request_is_refused(start, engine):
    tailrace = await start(RECOVER="true", BODY_BUDGET="1MiB", MAX_BODY="512KiB")
    large = ask(user="x" * 400_000)
    streams = [await begin(tailrace, engine, large, 4) for _ in range(4)]
    assert 400_000 < await tailrace.metric("tailrace_body_bytes") <= 2**20 * 7 / 8
    crash(engine, *(call for _, call in streams))
    await until(lambda: all(call.closed for _, call in streams), "the first attempts to close")
    engine.come_back()

    await tailrace.request_line(4)
    lines = tailrace.log.find(event="request")
    assert sorted(line["recovery"] for line in lines) == ["continued"] * 2 + ["unsupported"] * 2
    assert all("BODY_BUDGET" in line["recovery_reason"] for line in lines if line["outcome"] == "failed")


async def test_text_past_the_budget_is_relayed_without_protection(start, engine):
    tailrace = await start(RECOVER="true", BODY_BUDGET="32KiB", MAX_BODY="16KiB")
    word = event({"id": "1", "choices": [{"index": 0, "delta": {"content": "x" * 1000}}]})
    response, call = await begin(tailrace, engine, ask(), [word] * 50)
    assert await tailrace.metric("tailrace_body_bytes") == 0
    crash(engine, call)
    assert (await response.read_to_end()).body == word * 50 + event(ERROR) + DONE
    assert "BODY_BUDGET" in (await tailrace.request_line())["recovery_reason"]
