"""Refusing an innocent request is worse than a third crash."""

import asyncio
import signal

import psutil
import pytest

from tests.support.deadly import DEAD, asking
from tests.support.engine import ANSWER, ERROR, Engine, json_response, load_plugin
from tests.support.process import attached
from tests.support.recovering import hear
from tests.support.streams import CHAT
from tests.support.waiting import until


async def kill(engine):
    await engine.end_process(signal.SIGKILL)


async def stop(engine):
    await engine.end_process(signal.SIGTERM)


async def kill_engine_alone(engine):
    await engine.say([DEAD])
    await engine.end_process(signal.SIGHUP)


async def lose_gpu(engine):
    await engine.crash("RuntimeError: CUDA error: uncorrectable ECC error encountered")


async def freeze(engine):
    psutil.Process(engine.pid).suspend()


def nobody_is_refused(tailrace):
    return not tailrace.log.find(event="request_quarantined") + tailrace.log.find(reason="quarantined")


@pytest.mark.parametrize("harm", [kill, stop, kill_engine_alone, lose_gpu, freeze])
async def test_harm_from_outside_convicts_nobody_even_on_trial(engine, socket_dir, harm):
    settings = {"WORKER_STALL_TIMEOUT": 1, "STOP_TIMEOUT": "100ms"} if harm is freeze else {}
    async with engine.served(socket_dir, **settings) as tailrace:
        for number, one in enumerate([type(engine).crash, harm, harm], 1):
            client = await tailrace.send(asking(f"try-{number}", "stay"))
            await until(lambda number=number: len(engine.generations) == number, "it to reach the engine", 20)
            await one(engine)
            await tailrace.wait_log(number, event="worker_crashed")
            client.close()
        engine.lets_finish = True
        await tailrace.wait_log(4, event="worker_state", state="ready")
        assert hear(await tailrace.fetch(asking("last", "stay"))).text == ANSWER
        assert nobody_is_refused(tailrace)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("recovers", [False, True])
async def test_a_worker_that_dies_on_every_request_convicts_nobody(engine, socket_dir, recovers):
    async with engine.served(socket_dir, RECOVER=recovers, WORKER_STALL_TIMEOUT=20) as tailrace:
        assert hear(await tailrace.fetch(asking("before"))).text == ANSWER
        engine.kills_all = True
        for number in range(2 - recovers):
            client = await tailrace.send(asking(f"try-{number}", "the same", stream=False))
            await until(lambda number=number: tailrace.log.find(request_id=f"try-{number}"), "its end", 60)
            assert (await client.read_response()).status >= 500
        assert nobody_is_refused(tailrace)


async def test_a_suspect_is_not_blamed_for_a_deadly_request_that_came_with_it(engine, socket_dir):
    load_plugin(engine.worker)
    async with engine.served(socket_dir, RECOVER="true") as tailrace:
        innocent = await tailrace.send(asking("stay-innocent", stream=False))
        await engine.until_in_hand(1)
        await engine.crash()
        await tailrace.send(asking("deadly", "kill at 0", stream=False))
        await until(lambda: tailrace.log.find(event="request_quarantined"), "a verdict", 40)
        engine.lets_finish = True
        assert (await innocent.read_response()).status == 200
        assert [one["request_id"] for one in tailrace.log.find(event="request_quarantined")] == ["deadly"]


async def test_nor_for_one_that_is_slower_to_kill_a_new_worker(engine, socket_dir):
    async with engine.served(socket_dir, RECOVER="true") as tailrace:
        await tailrace.send(asking("deadly", "kill after 0.3 s, then 3.3 s", stream=False))
        await engine.until_in_hand(1)
        innocent = await tailrace.send(asking("stay-innocent", stream=False))
        await until(lambda: tailrace.log.find(event="request_quarantined"), "a verdict", 40)
        engine.lets_finish = True
        assert (await innocent.read_response()).status == 200
        assert [one["request_id"] for one in tailrace.log.find(event="request_quarantined")] == ["deadly"]


async def crash_with_a_suspect(engine, tailrace):
    await tailrace.send(asking("first", "stay"))
    await engine.until_in_hand(1)
    await engine.crash()
    await tailrace.wait_log(2, event="worker_state", state="ready")


async def test_nor_for_a_new_one_with_a_long_prefill(engine, socket_dir):
    async with engine.served(socket_dir) as tailrace:
        await crash_with_a_suspect(engine, tailrace)
        await tailrace.send(asking("deadly", "kill after 0 s, then 3.5 s"))
        await engine.until_in_hand(1)
        await tailrace.send(asking("again", "stay"))
        await tailrace.wait_log(3, event="worker_state", state="ready")
        assert (len(engine.generations), nobody_is_refused(tailrace)) == (3, True)


async def test_nor_for_a_crash_after_its_client_has_left(engine, socket_dir):
    async with engine.served(socket_dir) as tailrace:
        await crash_with_a_suspect(engine, tailrace)
        client = await tailrace.send(asking("again", "stay"))
        await client.read_head()
        client.close()
        await tailrace.request_line(request_id="again")
        await engine.crash()
        await tailrace.wait_log(3, event="worker_state", state="ready")
        assert nobody_is_refused(tailrace)


async def test_nor_for_a_question_of_the_answer_probe(engine, socket_dir):
    answer_probe = engine.worker.probes[CHAT]

    async def die_of_the_long_prompt(call):
        await (engine.until_in_hand(1) if len(call.body) > 1000 and not engine.deaths else asyncio.sleep(0.3))
        await (engine.crash() if len(call.body) > 1000 else answer_probe(call))

    engine.worker.probes[CHAT] = die_of_the_long_prompt
    async with engine.served(socket_dir, RECOVER="true") as tailrace:
        innocent = await tailrace.send(asking("stay-innocent", stream=False))
        assert "died twice" in (await tailrace.wait_log(event="answer_probe_off"))["message"]
        engine.lets_finish = True
        assert ((await innocent.read_response()).status, engine.deaths) == (200, 2)


async def test_a_suspect_that_has_had_its_answer_is_one_no_more(engine, socket_dir):
    async with engine.served(socket_dir, RECOVER="true") as tailrace:
        for number in range(3):
            engine.lets_finish = False
            client = await tailrace.send(asking(f"demo-{number}", "stay"))
            await until(lambda: any(engine.open.values()), "it to have output", 20)
            await engine.crash()
            engine.lets_finish = True
            await until(lambda number=number: tailrace.log.find(request_id=f"demo-{number}"), "its end", 20)
            assert hear(await client.read_response()).text == ANSWER
        assert nobody_is_refused(tailrace)


@pytest.mark.parametrize(("tells", "refused"), [(True, [3, 4]), (False, [])])
async def test_an_attached_worker_must_report_its_death_twice_in_a_trial(worker, tells, refused):
    engine = Engine(worker)
    worker.probes[CHAT] = json_response({"choices": [{"message": {"content": "six, seven"}}]})
    async with attached(worker) as tailrace:
        statuses = []
        for number in range(1, 5):
            engine.holds = True
            client = await tailrace.send(asking(f"try-{number}", "the same", stream=False))
            if 422 not in statuses:
                await until(lambda number=number: len(engine.generations) == number, "it to reach the engine")
                worker.stop_listening()
                engine.generations[-1].send(json_response(ERROR, "500 Internal Server Error") * tells)
                engine.generations[-1].close()
                await tailrace.wait_log(number, event="worker_crashed")
                await worker.listen()
                await tailrace.wait_log(number + 1, event="worker_state", state="ready")
            statuses.append((await client.read_response()).status)
        assert [number for number, status in enumerate(statuses, 1) if status == 422] == refused
