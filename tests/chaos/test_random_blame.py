"""Seeded faults around one deadly request. No other is refused, and no sound worker is restarted.

TEST_CHAOS_SEED draws others, and TEST_CHAOS_FAULTS more.
"""

import asyncio
import json
import math
import os
import random

import pytest

from tests.quarantine.test_innocents import kill, kill_engine_alone, lose_gpu, stop
from tests.support import wire
from tests.support.deadly import DeadlyEngine, asking
from tests.support.engine import ERROR, json_response, load_plugin
from tests.support.waiting import until

SEED = os.environ.get("TEST_CHAOS_SEED", "1")
CLIENTS, FAULTS_OF_EACH = 10, 25
ROUNDS = max(2, math.ceil(int(os.environ.get("TEST_CHAOS_FAULTS", 1)) / (CLIENTS * FAULTS_OF_EACH)))
GARBAGE = {
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "!" * 300}, "finish_reason": "length"}
    ]
}
ANSWERS = {
    "error": json_response(ERROR, "500 Internal Server Error"),
    "garbage": json_response(GARBAGE),
    "cut": wire.STREAM_HEAD,
}
"""What a living worker does with a request that asks for it. Clients repeat these, as they do any body."""


class Engine(DeadlyEngine):
    async def serve(self, call):
        fault = json.loads(call.body).get("user", "").partition(" ")[0]
        if fault in ANSWERS and not self.is_dead:
            call.send(ANSWERS[fault])
            call.close()
        else:
            await super().serve(call)


async def send_faults(tailrace, rng, name):
    for number in range(FAULTS_OF_EACH):
        fault = rng.choice([*ANSWERS, "stay"])
        for text in (f"{fault} {rng.randrange(3)}", f"sound {rng.randrange(3)}"):
            client = await tailrace.send(asking(f"{name}-{number}", text, stream=rng.random() < 0.5))
            # Whoever stays is at the worker for a while, and then leaves.
            await asyncio.wait(
                [reading := asyncio.ensure_future(client.read_response())], timeout=rng.random() / 4
            )
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
            client.close()
        await asyncio.sleep(rng.random() / 4)


async def harm_the_worker(tailrace, engine, rng):
    """Its own crash makes suspects of the innocent, and the rest comes during their trials."""
    from_outside = [kill, stop, kill_engine_alone, lose_gpu]
    for count, harm in enumerate([Engine.crash, rng.choice(from_outside)], 1):
        await tailrace.wait_log(count, event="worker_state", state="ready")
        await asyncio.sleep(rng.random())
        await harm(engine)
    await tailrace.wait_log(3, event="worker_state", state="ready")
    body = {"text": f"kill at {rng.choice([0, 4])}", "stream": True}
    for number in range(6):
        client = await tailrace.send(asking(f"deadly-{number}", **body))
        await until(lambda number=number: tailrace.log.find(request_id=f"deadly-{number}"), "its end", 120)
        if b'"quarantined"' in (await client.read_response()).body:
            return
        await until(lambda: not engine.is_dead, "the worker's exit")


@pytest.mark.timeout(240)
@pytest.mark.parametrize("turn", range(ROUNDS))
async def test_only_the_deadly_request_is_refused(worker, socket_dir, tmp_path, turn):
    rng, engine = random.Random(f"{SEED}-{turn}"), Engine(worker, tmp_path)
    engine.dumps = rng.random() < 0.5
    load_plugin(worker)
    async with engine.served(socket_dir, RECOVER=bool(turn % 2)) as tailrace, asyncio.TaskGroup() as group:
        for number in range(CLIENTS):
            group.create_task(send_faults(tailrace, random.Random(rng.random()), f"client-{number}"))
        group.create_task(harm_the_worker(tailrace, engine, rng))
    log = tailrace.log
    assert [line["request_id"] for line in log.find(event="request_quarantined")] == ["deadly-0"]
    assert all(line["request_id"].startswith("deadly") for line in log.find(reason="quarantined"))
    reasons = [line["reason"] for line in log.find(event="worker_state", state="stopping")]
    assert reasons == ["exit"] * 4 + [None]
