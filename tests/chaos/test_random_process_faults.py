"""Seeded reloads, kills, drains and restarts that overlap, done to real processes under load.

The seed fixes the faults and their delays, but not the scheduler, so a failure prints what happened when.
TEST_CHAOS_SEED draws others, and TEST_CHAOS_FAULTS more.
"""

import contextlib
import json
import math
import os
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.chaos.crowd import PATIENCE_S, Crowd
from tests.chaos.episode import IDLE_STOP_S, KILLS, MAX_INFLIGHT, THREAD_NAMES, Episode, worker_command
from tests.support.one_gpu import ONLY_ONE, ROOM_FOR_TWO, OneGpu
from tests.support.process import TailraceProcess
from tests.support.waiting import eventually
from tests.support.wire import reserved_address

SEED = os.environ.get("TEST_CHAOS_SEED", "1")
# A fault here costs as much as a hundred of those among requests.
ROUNDS = math.ceil(int(os.environ.get("TEST_CHAOS_FAULTS", 1)) / 2500)
MAX_KILLS = 4  # a fifth failure in a row rightly ends the service
RELOADS = ("reload", "reload_bad_value", "reload_limits", "reload_command")
REPLACEMENTS = ("reload", "reload_limits", "reload_command", "terminate_relay")
BROKEN = {"unanswered", "cut"}
WORKER_AWAY = {"draining", "not_ready", "shutdown", "upstream_closed"}


@dataclass
class Scene:
    """A wave's faults overlap. In one more wave, SIGTERM to the keeper races two of them."""

    waves: list
    """Each fault is given by its name, or by several to draw from."""
    settings: dict = field(default_factory=dict)
    harm: set = field(default_factory=set)
    """The verdicts, besides "completed", that a request may get before the stop."""


ANY = (*RELOADS, *KILLS, "terminate_relay", "drain", "resume", "restart", "crash_worker", "lull")
RACES = (*REPLACEMENTS, "kill_leader", "drain", "restart", "nap", "crash_standby")
RESTING = {"IDLE_SLEEP": IDLE_STOP_S, "STANDBY_REBUILD": IDLE_STOP_S, "HOLD_TIMEOUT": PATIENCE_S}
SCENES = {
    "reloads": Scene(
        [["reload_thrice"], [REPLACEMENTS, "reload_bad_value", "terminate_relay"]],
    ),
    "held restarts": Scene(
        [["reload_broken_command", ("restart", "resume")], [REPLACEMENTS, "lull", ("restart", "resume")]],
        {"HOLD_TIMEOUT": PATIENCE_S, "IDLE_STOP": IDLE_STOP_S},
    ),
    "kills": Scene(
        [["kill_starting", ("kill_leader", "terminate_relay")], ["kill_old", "kill_leader"]], harm=BROKEN
    ),
    "everything": Scene(
        [[REPLACEMENTS, "crash_worker", "drain", ANY], [KILLS, "restart", ANY, ANY]],
        {"IDLE_STOP": IDLE_STOP_S, "DRAIN_TIMEOUT": 0.5},
        BROKEN | WORKER_AWAY,
    ),
    **{
        f"held restarts and naps {mode}": Scene(
            [
                ["reload_broken_command", REPLACEMENTS],
                ["nap", REPLACEMENTS, "restart"],
                ["nap", "crash_standby"],
            ],
            {"STANDBY": mode, **RESTING},
        )
        for mode in ("beside", "asleep")
    },
    **{
        f"takeovers {mode}": Scene(
            [
                ["spoil_wake", RACES, RACES],
                ["nap", "spoil_wake", RACES],
                [REPLACEMENTS, "crash_serving", RACES],
            ],
            {"STANDBY": mode, "DRAIN_TIMEOUT": 0.5, **RESTING},
            BROKEN | WORKER_AWAY,
        )
        for mode in ("beside", "asleep")
    },
}


def draw_waves(scene, rng, turn):
    """Turns after the first also have a wave of any five of the scene's faults."""
    choices = [[(each,) if isinstance(each, str) else each for each in wave] for wave in scene.waves]
    any_fault = sorted({fault for wave in choices for names in wave for fault in names})
    choices += [[any_fault] * 5] * bool(turn)
    while True:
        waves = [[rng.choice(names) for names in wave] for wave in rng.sample(choices, len(choices))]
        waves.append([*rng.choices(any_fault, k=2), "stop"])
        if sum(fault in KILLS for wave in waves for fault in wave) <= MAX_KILLS:
            return waves


@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", SCENES)
@pytest.mark.parametrize("turn", range(ROUNDS))
def test_overlapping_faults_harm_only_what_they_must_and_leave_nothing_behind(socket_dir, name, turn):
    scene, seed = SCENES[name], f"{SEED}-{name}-{turn}"
    rng = random.Random(seed)
    *waves, last_wave = draw_waves(scene, rng, turn)
    with staged(scene, socket_dir, seed) as episode:
        wait_for_standby(episode)
        baseline = episode.keepers_resources()
        for wave in waves:
            episode.play(wave, rng)
        wait_until_settled(episode, baseline)
        if not episode.done(*KILLS):
            assert_metrics_count_every_answer(episode)
        episode.play(last_wave, rng)
        assert episode.tailrace.wait(PATIENCE_S) == 0
        episode.crowd.disperse()

        assert not episode.tailrace.descendants()
        assert not list(socket_dir.glob("tailrace-*/*"))
        assert f"/{episode.tailrace.pid}/" not in "".join(abstract_sockets())
        assert_commands_got_their_answers(episode)
        assert_requests_were_harmed_only_by_faults(episode, scene)
        assert_log_agrees_with_clients(episode)
        assert_worker_ran_each_request_once_and_within_the_limit(episode)
        if "STANDBY" in scene.settings:
            # Under `asleep` the GPU has room for one, and otherwise for two.
            assert (episode.gpu.overflows(), episode.gpu.held()) == ([], {})
        else:
            assert_each_launch_had_a_cause(episode, scene)


@contextlib.contextmanager
def staged(scene, folder, seed):
    (folder / "journal").touch()
    gpu, takes = (
        OneGpu(folder),
        {"asleep": ONLY_ONE, "beside": ROOM_FOR_TWO}.get(scene.settings.get("STANDBY")),
    )
    flags = f"--enable-sleep-mode {gpu.flags(takes)}" if takes else ""
    # The ports stay ours after the exit, so that a late request cannot reach a stranger.
    with (
        reserved_address() as address,
        reserved_address() as admin_address,
        TailraceProcess(
            "serve",
            env=gpu.env | {"PYTHONPATH": f"{THREAD_NAMES}:{gpu.env['PYTHONPATH']}"},
            LISTEN=address,
            ADMIN_LISTEN=admin_address,
            WORKER_COMMAND=worker_command(folder, "first", flags),
            MAX_INFLIGHT=MAX_INFLIGHT,
            **scene.settings,
        ) as tailrace,
    ):
        tailrace.wait_ready(PATIENCE_S)
        with Crowd(address, seed) as crowd:
            episode = Episode(tailrace, crowd, gpu, flags)
            try:
                yield episode
            finally:
                print(f"seed {seed}", *history(episode), sep="\n")


def history(episode):
    """pytest shows it after a failure."""
    yield Counter(call.verdict for call in episode.crowd.calls)
    yield from sorted(episode.deeds, key=lambda deed: deed.began_at)
    yield from episode.journal("launched")
    yield f"The log's clock is ahead by {time.time() - time.monotonic():.3f} s."
    yield from (json.dumps(line) for line in episode.tailrace.lines if line["event"] != "request")


def abstract_sockets():
    return [name for name in Path("/proc/net/unix").read_text().split() if name.startswith("@tailrace/")]


def wait_for_standby(episode):
    """Whatever has happened, there is one again in the end. A restart need not wait for a quiet spell."""

    def has_standby():
        now = episode.status()
        standby = now.get("standby", {})
        if (
            now.get("ready")
            and (standby["mode"], standby["state"]) == ("asleep", "none")
            and not standby["is_restarting"]
        ):
            episode.reload_command(random.Random(0), "first")
            episode.ask("POST", "/restart?wait")
        return standby.get("mode") == "off" or (standby.get("state") == "ready" and now["ready"])

    eventually(has_standby, timeout=PATIENCE_S)


def wait_until_settled(episode, baseline):
    wait_for_standby(episode)
    began_at = time.monotonic()

    def is_settled():
        status = episode.status()
        is_alone = status.get("ready") and not status["old_relays"]
        return is_alone and episode.crowd.is_served_since(began_at)

    eventually(is_settled, timeout=PATIENCE_S)

    def has_only_what_it_had():
        wait_for_standby(episode)  # the last wave's kill of one may have been noticed only now
        return episode.keepers_resources() == baseline

    with contextlib.suppress(AssertionError):
        eventually(has_only_what_it_had, timeout=PATIENCE_S)
        return
    assert episode.keepers_resources() == baseline


def assert_metrics_count_every_answer(episode):
    def counted():
        families = text_string_to_metric_families(episode.ask("GET", "/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == "tailrace_requests_total")

    with episode.crowd.paused():
        answers = sum(call.status is not None for call in episode.crowd.calls)
        with contextlib.suppress(AssertionError):
            eventually(lambda: counted() >= answers)
        assert counted() == answers


def assert_commands_got_their_answers(episode):
    for deed in episode.done(*RELOADS):
        is_disturbed = any(other.began_at < deed.ended_at for other in episode.done(*KILLS, "stop"))
        assert deed.status in {2 if deed.name == "reload_bad_value" else 0, *[1] * is_disturbed}, deed
        assert "Traceback" not in deed.output
    for deed in episode.done("drain", "resume", "restart"):
        assert deed.status in (None, 200, 202, 409) or deed.ended_at > episode.stopped_at, deed


def assert_requests_were_harmed_only_by_faults(episode, scene):
    for call in episode.crowd.calls:
        allowed = {"completed", *scene.harm}
        if call.ended_at > episode.stopped_at:
            allowed |= {"draining", "refused", "unanswered"}
        assert call.verdict in allowed, call
        if call.verdict == "cut":
            assert b"[DONE]" not in call.body or call.is_whole(), call
    if scene.harm == BROKEN:
        # A kill breaks a client's one connection at most. Its next one waits for the next relay.
        calls = [call for call in episode.crowd.calls if call.ended_at < episode.stopped_at]
        broken = Counter(call.request_id.partition("-")[0] for call in calls if call.verdict in BROKEN)
        assert max(broken.values(), default=0) <= len(episode.done(*KILLS))


def assert_log_agrees_with_clients(episode):
    log, has_kills = episode.tailrace.log, episode.done(*KILLS)
    assert not log.find(event="internal_error")
    assert not log.find(event="not_json")
    assert len(log.find(event="relay_restarted") + log.find(event="old_relay_lost")) <= len(has_kills)
    lines = {line["request_id"]: line for line in log.find(event="request")}
    assert len(lines) == len(log.find(event="request")), "a request was logged twice"
    assert lines.keys() <= {call.request_id for call in episode.crowd.calls}
    for call in episode.crowd.calls:
        # A relay's last lines die with it.
        if not (
            call.status and (line := lines.get(call.request_id) if has_kills else lines[call.request_id])
        ):
            continue
        if line["reason"] == "relay_lost":
            # It knows neither the last status nor an end just before the kill.
            assert any(call.began_at < kill.ended_at < call.ended_at + 0.5 for kill in has_kills), call
        else:
            assert line["status"] == call.status, call
            assert (line["outcome"] == "completed") == (call.status == 200 and call.is_whole()), call


def assert_worker_ran_each_request_once_and_within_the_limit(episode):
    calls = {call.request_id: call for call in episode.crowd.calls}
    entries = episode.journal("request")
    times = Counter(entry["request_id"] for entry in entries)
    assert max(times.values()) == 1
    for call in calls.values():
        if call.verdict in ("completed", "refused", "draining", "not_ready"):
            assert times[call.request_id] == (call.verdict == "completed"), call
    for entry in entries:
        assert entry["inflight"] <= highest_limit(episode, calls[entry["request_id"]].began_at, entry["at"])
    assert max(entry["inflight"] for entry in entries) >= 2, "the load never tried the limit"


def highest_limit(episode, since, until):
    """Of the values of MAX_INFLIGHT that can have held in that time."""
    changes = episode.done("reload_limits")
    settled = [deed.began_at for deed in changes if deed.status == 0 and deed.ended_at < since]
    limits = [
        deed.detail for deed in changes if deed.began_at < until and deed.ended_at > max(settled, default=0)
    ]
    return max(limits if settled else [MAX_INFLIGHT, *limits])


def assert_each_launch_had_a_cause(episode, scene):
    assert not episode.journal("second_worker")
    launches, work = episode.journal("launched"), episode.journal("request")
    causes = len(episode.done("restart", "crash_worker"))
    if "IDLE_STOP" in scene.settings:
        for end in episode.journal("terminated"):
            used_at = max((each["at"] for each in launches + work if each["pid"] == end["pid"]), default=0)
            causes += end["at"] - used_at >= IDLE_STOP_S and end["at"] < episode.stopped_at
    broken = sum(launch["variant"] == "broken" for launch in launches)
    assert len(launches) - broken <= 1 + causes
    assert broken <= causes
