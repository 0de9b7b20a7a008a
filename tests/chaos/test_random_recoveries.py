"""Seeded faults with RECOVER on. TEST_CHAOS_SEED draws others, and TEST_CHAOS_FAULTS more."""

import json
import math
import os
import random
from collections import Counter

import pytest

from tests.chaos.recovery_stage import Stage, draw
from tests.recovery.rig import hear, shows_error
from tests.support.fake_worker import FakeWorker

SEED = os.environ.get("TEST_CHAOS_SEED", "1")
WAVES, FAULTS, HEALTHY = 2, ["victim"] * 16 + ["cut", "error"] * 2, ["whole"] * 5
SETTINGS = {
    "death": {},
    "kill": {},
    "blip": {},
    "hang": {"WORKER_STALL_TIMEOUT": "400ms"},
    "restart": {"DRAIN_TIMEOUT": "50ms", "WORKER_RESTART_COMMAND": "true"},
}
SCENES = [*((outage, "worker") for outage in SETTINGS), ("death", "url"), ("restart", "url")]
# In the others, a busy machine decides whether the loss is seen, or sets off a second one.
SURE_TO_RECOVER = ("death", "kill", "restart")
ROUNDS = math.ceil(int(os.environ.get("TEST_CHAOS_FAULTS", 1)) / (len(SCENES) * WAVES * len(FAULTS)))


@pytest.fixture
async def other_worker():
    async with FakeWorker() as other:
        yield other


def whole_events(response):
    blocks = response.body.split(b"\n\n")[:-1]
    return [block.removeprefix(b"data: ") for block in blocks if not block.startswith(b":")]


def assert_is_right(stage, plan, response, line):
    """The client has the whole answer, or a start of it and an error. The log says which."""
    pieces, reason, usage = stage.engine.generate(plan.asked)
    text, streams = "".join(pieces), plan.fields["stream"]
    assert response.status == line["status"]
    # What a restart ends while it is on its way to a slow client is not counted, though it may arrive.
    has_arrived = line["reason"] == "shutdown" and response.status == 200 and response.ending == "complete"
    is_whole = line["outcome"] == "completed" or (has_arrived and not shows_error(response))
    if is_whole and streams:
        events = whole_events(response)
        # A living worker's error or cut after its [DONE] is passed on, and takes nothing from the answer.
        response.body = b"".join(b"data: %b\n\n" % data for data in events[: events.index(b"[DONE]") + 1])
        heard = hear(response)
        wants_usage = "stream_options" in plan.fields
        assert (heard.text, heard.reasons, heard.usage) == (text, [reason], usage if wants_usage else None)
    elif is_whole:
        [choice] = response.json()["choices"]
        assert (choice.get("text") or choice["message"]["content"], response.ending) == (text, "complete")
    elif response.status == 200 and streams:
        chunks = [json.loads(data) for data in whole_events(response) if data != b"[DONE]"]
        choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
        had = "".join(
            choice["delta"]["content"] if "delta" in choice else choice["text"] for choice in choices
        )
        assert text.startswith(had)
        assert len({chunk["id"] for chunk in chunks if "id" in chunk}) <= 1
        assert response.ending != "complete" or "error" in chunks[-1], "a cut answer looks complete"
    else:
        assert response.status >= 500 or response.ending != "complete"


def must_complete(plan, line):
    is_covered = "echo" not in plan.fields and "usage was lost" not in (line["recovery_reason"] or "")
    # A restart's timeout turns away what is just connecting, and ends what only a slow client holds up.
    is_cut = line["outcome"] == "rejected" or (plan.client == "slow" and line["reason"] == "shutdown")
    return is_covered and not is_cut and plan.first in ("victim", "whole") and plan.second == "whole"


@pytest.mark.parametrize(("outage", "via"), SCENES)
@pytest.mark.parametrize("turn", range(ROUNDS))
async def test_no_answer_is_wrong_or_doubled_and_no_request_has_a_third_attempt(
    other_worker, start, worker, socket_dir, record_property, outage, via, turn
):
    rng = random.Random(f"{SEED}-{outage}-{via}-{turn}")
    tailrace = await start(
        RECOVER="true",
        RECOVER_URL=other_worker.url if via == "url" else None,
        LISTEN=f"unix:{socket_dir}/front.sock",
        HOLD_TIMEOUT=30,
        STRICT=str(rng.random() < 0.3),
        **SETTINGS[outage],
    )
    stage = Stage(tailrace, [worker, other_worker])
    for wave in range(WAVES):
        await stage.play(
            [draw(rng, f"{wave}-{n}", how) for n, how in enumerate(FAULTS + HEALTHY)], outage, rng
        )
    await tailrace.wait_idle()
    for call in other_worker.calls:
        await call.wait_closed()
    samples = await tailrace.samples("tailrace_recoveries_total")
    # The log keeps its order, so no second verdict is still on its way behind this line.
    tailrace.request_stop()
    await tailrace.wait_log(event="worker_state", state="stopped")
    await tailrace.task

    lines = tailrace.log.find(event="request")
    assert sorted(line["request_id"] for line in lines) == sorted(stage.plans)
    results = Counter(line["recovery"] for line in lines if line["recovery"])
    assert Counter({sample.labels["result"]: sample.value for sample in samples}) == results
    for line in lines:
        plan, response = stage.plans[line["request_id"]], stage.responses.get(line["request_id"])
        try:
            assert stage.attempts[plan.request_id] <= (1 if line["recovery_s"] is None else 2)
            if response:
                assert_is_right(stage, plan, response, line)
                if outage in SURE_TO_RECOVER and must_complete(plan, line):
                    assert line["outcome"] == "completed"
        except Exception as error:
            error.add_note(f"seed {SEED}: {plan}\n{line}\n{response and response.body[-600:]}")
            raise
    if outage in SURE_TO_RECOVER:
        assert via in {line["recovery_via"] for line in lines if line["outcome"] == "completed"}
    record_property(
        "verdicts", json.dumps(Counter(f"{line['outcome']}/{line['recovery']}" for line in lines))
    )
