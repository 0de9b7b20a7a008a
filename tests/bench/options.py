"""The scenarios that set tailrace with an option on beside tailrace with its defaults."""

import contextlib

from tests.bench import loads, shapes
from tests.bench.comparisons import CPU, add_cpu_per_event
from tests.bench.plan import Plan
from tests.bench.report import Report
from tests.bench.rig import Rig, check_recovery, turns

LIMIT = 1.5
RATIO = "Ratio to the default"


def _beside_default(rig: Rig, report: Report, plan: Plan, *names: str) -> None:
    has_ids = plan.routes is shapes.PLUGIN_ROUTES
    setting = " and ".join(names) + (" with ids" if has_ids else "")
    report.load = f"{loads.STREAMS} chat streams of 50 events/s"
    plans = {"default": loads.steady(shapes.chat, rig.window_s), setting: plan}
    readings = {name: [] for name in plans}
    with contextlib.ExitStack() as stack:
        lanes = {
            name: stack.enter_context(rig.lane("tailrace", [plans[name]], name, **settings))
            for name, settings in (("default", {}), (setting, {f"TAILRACE_{name}": "true" for name in names}))
        }
        for name in turns(list(lanes), rig.rounds):
            readings[name].append(lanes[name].run())
    if "RECOVER" in names:
        check_recovery((rig.folder / setting / "tailrace.log").read_text(), "tokens" if has_ids else "text")
    add_cpu_per_event(report, plans, readings)
    ratio = report.rows[setting][RATIO] = report.rows[setting][CPU] / report.rows["default"][CPU]
    report.judge(f"CPU per event at most {LIMIT} times the default's", ratio.median, LIMIT, tuple(plans))


def recover(rig: Rig, report: Report) -> None:
    _beside_default(rig, report, loads.steady(shapes.chat, rig.window_s), "RECOVER")


def count_tokens(rig: Rig, report: Report) -> None:
    _beside_default(rig, report, loads.steady(shapes.counted_chat, rig.window_s), "COUNT_TOKENS")


def recover_and_count(rig: Rig, report: Report) -> None:
    _beside_default(rig, report, loads.steady(shapes.counted_chat, rig.window_s), "RECOVER", "COUNT_TOKENS")


def recover_with_ids(rig: Rig, report: Report) -> None:
    _beside_default(rig, report, loads.with_plugin(loads.steady(shapes.chat, rig.window_s)), "RECOVER")


def count_with_ids(rig: Rig, report: Report) -> None:
    plan = loads.with_plugin(loads.steady(shapes.counted_chat, rig.window_s))
    _beside_default(rig, report, plan, "RECOVER", "COUNT_TOKENS")
