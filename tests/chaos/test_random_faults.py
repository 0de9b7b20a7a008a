"""Seeded faults among healthy requests. TEST_CHAOS_SEED draws others, and TEST_CHAOS_FAULTS more."""

import math
import os
import random
from dataclasses import dataclass

import pytest

from tests.chaos import mixed_plans
from tests.chaos.agreement import assert_agrees
from tests.chaos.plans import CUT, EVERYDAY, NO_ANSWER, NOT_READY, draw
from tests.chaos.stage import Stage
from tests.support.dialects import EVENTS_OF
from tests.support.engine import load_plugin
from tests.support.recovering import gist, shows_error, without_reports

SEED = os.environ.get("TEST_CHAOS_SEED", "1")
WAVES, FAULTS_PER_WAVE, HEALTHY_PER_WAVE = 2, 20, 5


@dataclass
class Scene:
    """Each has only the short deadlines that it needs, so a busy machine cannot set off the others."""

    settings: dict
    faults: list
    """In every wave; the rest are drawn from the everyday ones."""
    outage: str | None = None
    side_effects: tuple = ()
    """Verdicts that any request may get here, depending on timing. They too must agree with the client."""


SCENES = {
    "everyday": Scene({}, EVERYDAY),
    "deadlines": Scene(
        {"IDLE_TIMEOUT": "400ms", "CLIENT_STALL_TIMEOUT": "400ms"},
        ["silence"] * 4 + ["no_head"] * 2 + ["stall"] * 2,
        side_effects=(("timed_out", "worker_silent"),),
    ),
    "hang": Scene(
        {"WORKER_STALL_TIMEOUT": "400ms"},
        ["hang"] * 5 + ["during_hang"] * 2,
        "hang",
        (("timed_out", "worker_hung"), NOT_READY),
    ),
    "drain": Scene(
        {"DRAIN_TIMEOUT": "50ms"},
        ["drain"] * 5 + ["during_drain"] * 2,
        "drain",
        (("cancelled", "shutdown"), ("rejected", "draining")),
    ),
    "crash": Scene({}, ["crash"] * 4 + ["during_crash"] * 3, "crash", (NOT_READY, NO_ANSWER)),
    "held crash": Scene(
        {"HOLD_TIMEOUT": 30}, ["crash"] * 4 + ["during_brief_crash"] * 3, "crash", (NO_ANSWER,)
    ),
    "hung rank": Scene(
        {"WORKER_STALL_TIMEOUT": "400ms"},
        ["hung_rank"] * 5,
        "hung_rank",
        (("timed_out", "worker_hung"), NOT_READY),
    ),
    "sickness": Scene(
        {"WORKER_STALL_TIMEOUT": "400ms"},
        ["sickness"] * 5 + ["during_sickness"] * 2,
        "sickness",
        (NOT_READY, NO_ANSWER, CUT),
    ),
    "pause": Scene({"BODY_TIMEOUT": 1}, ["pause"] * 4, "pause"),
}
ROUNDS = math.ceil(int(os.environ.get("TEST_CHAOS_FAULTS", 1)) / (len(SCENES) * WAVES * FAULTS_PER_WAVE))


# Only TCP has resets, and only a Unix socket's address is sure to be free again after a crash.
@pytest.mark.parametrize(
    ("name", "worker"), [(name, "unix" if "crash" in name else "tcp") for name in SCENES], indirect=["worker"]
)
@pytest.mark.parametrize("turn", range(ROUNDS))
async def test_each_request_has_one_verdict_and_it_agrees_with_what_its_client_received(
    start, worker, name, turn
):
    scene, rng = SCENES[name], random.Random(f"{SEED}-{name}-{turn}")
    stage = Stage(await start(**scene.settings))
    for wave in range(WAVES):
        faults = scene.faults + rng.choices(EVERYDAY, k=FAULTS_PER_WAVE - len(scene.faults))
        faults += ["none"] * HEALTHY_PER_WAVE
        plans = [draw(rng, f"{wave}-{n}", fault) for n, fault in enumerate(faults)]
        await stage.play(plans, scene.outage, is_brief="HOLD_TIMEOUT" in scene.settings)
    _, lines = await stage.finish()

    took_effect = set()
    for line in lines:
        plan, response = stage.plans[line["request_id"]], stage.responses[line["request_id"]]
        verdict = line["outcome"], line["reason"]
        try:
            assert_agrees(plan, response, line, len(stage.calls[plan.request_id]))
            assert verdict in {*plan.expected, *scene.side_effects}
        except AssertionError as error:
            error.add_note(f"seed {SEED}: {plan}\n{line}\n{response.ending}: {response.body[-400:]}")
            raise
        if verdict in plan.expected:
            took_effect.add(plan.fault)
    assert took_effect >= set(scene.faults)


LOSSES = {
    "crash": {},
    "death": {},
    "blip": {},
    "hang": {"WORKER_STALL_TIMEOUT": "400ms"},
    "restart": {"DRAIN_TIMEOUT": "50ms", "WORKER_RESTART_COMMAND": "true"},
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("turn", range(ROUNDS))
async def test_no_sampled_answer_of_any_dialect_is_wrong_or_doubled(start, worker, loss, turn):
    rng, features = random.Random(f"{SEED}-{loss}-{turn}"), frozenset({"recover", "plugin", "sampled"})
    load_plugin(worker)
    stage = Stage(await start(RECOVER="true", HOLD_TIMEOUT=30, HEARTBEAT="10ms", **LOSSES[loss]))
    for wave in range(WAVES):
        faults = [loss] * 2 * FAULTS_PER_WAVE + ["cut", "inband_error", "unfinished", "none"] * 2
        plans = [
            mixed_plans.draw(rng, f"{wave}-{n}", one, features, "ab", loss) for n, one in enumerate(faults)
        ]
        await stage.play(plans, loss, is_brief=True)
    _, lines = await stage.finish()

    for line in lines:
        plan, response = stage.plans[line["request_id"]], stage.responses[line["request_id"]]
        if plan.stream and response.status == 200 and not plan.leaves:
            events = gist(response.body)
            heard = [one for one in events if '"error": ' not in one and one != "{}"]
            # If the second attempt failed, the client may have had nothing of it.
            runs = [gist(without_reports(run)) for run in stage.engine.runs[plan.request_id]]
            note = f"seed {SEED}: {plan}\n{line}\n{response.body[-900:]}"
            assert any(heard == run[: len(heard)] for run in runs), note
            is_whole = any(events[: len(run)] == run for run in runs)
            assert is_whole or (shows_error(response) and line["outcome"] != "completed"), note
    continued = [line for line in lines if (line["outcome"], line["recovery_by"]) == ("completed", "tokens")]
    assert loss == "blip" or {stage.plans[line["request_id"]].path for line in continued} == {*EVENTS_OF}
