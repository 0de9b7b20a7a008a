"""The sentences in /status, which the page and the terminal both show. No I/O."""

import shlex
from collections.abc import Iterator

from proxy.exchange import JsonObject
from proxy.runtime.values import PREFIX, counted, duration, parse_duration

_MAX_CULPRITS = 5
_ASKED_FOR = (None, "operator", "idle")
_CRASH_NOTICE_S = 900
# Of WORKER_STALL_TIMEOUT, which an operator with slow prefills has raised.
_SILENT_SHARE, _LEAST_SILENCE_S = 1 / 8, 10


def with_words(status: JsonObject) -> JsonObject:
    gpus = [gpu | {"errors": _gpu_errors(gpu)} for gpu in status["gpus"]]
    status = status | {"streams_silent_s": _streams_silent_s(status)}
    return status | {
        "state": _state(status),
        "last_failure": _last_failure(status["worker"]),
        "notices": [{"tone": tone, "title": title, "text": text} for tone, title, text in _notices(status)],
        "gpus": gpus,
    }


def _state(status: JsonObject) -> dict[str, str]:
    if not status["draining"]:
        if status["ready"]:
            return {"name": "serving", "text": ""}
        return {"name": "not ready", "text": "there is no worker to serve requests"}
    if status["drain_phase"] == "drained":
        way_back = " `tailrace resume` ends it." if status["draining"] == ["operator"] else ""
        return {"name": "drained", "text": f"takes no requests.{way_back}"}
    if status["drain_phase"] == "announced":
        return {"name": "draining", "text": "not ready, but serving until DRAIN_DELAY is over"}
    return {"name": "draining", "text": f"{counted(status['live'], 'request')} still open"}


def _last_failure(worker: JsonObject) -> JsonObject | None:
    """A new worker takes minutes to start, and its state may say nothing of why the last one went."""
    for change in worker["history"]:
        if change["state"] == "stopping" and change["reason"] not in _ASKED_FOR:
            is_told = (change["worker_error"] or change["evidence"]) in worker["evidence"]
            shown = {name: change[name] for name in ("at", "evidence", "cause", "fix")}
            return None if is_told and not change["cause"] else shown
    return None


def _stall_timeout_s(status: JsonObject) -> float:
    return parse_duration(status["settings"][f"{PREFIX}WORKER_STALL_TIMEOUT"])


def _streams_silent_s(status: JsonObject) -> float | None:
    """For how long the worker has given no stream anything, once that is worth a warning."""
    worker, series, longest_s = status["worker"], status["series"], status["longest_silence_s"]
    if worker["state"] != "ready" or not longest_s:
        return None
    # A completed request is no sign of life, since vLLM answers /v1/models while its engine hangs.
    outputs = [one["at"] for one in series["points"] if one["events"]]
    heard_at = max(worker["at"], max(outputs, default=0) + series["step_s"])
    silent_s: float = min(longest_s, series["now"] - heard_at)
    is_long = silent_s >= max(_LEAST_SILENCE_S, _SILENT_SHARE * _stall_timeout_s(status))
    return round(silent_s, 3) if is_long else None


def _history_notices(history: JsonObject, now: float) -> Iterator[tuple[str, str, str]]:
    if crashes := [crash for crash in history["relay_crashes"] if now - crash["at"] < _CRASH_NOTICE_S]:
        lost = sum(crash["lost"] for crash in crashes)
        times = f"{len(crashes)} times, the last " if len(crashes) > 1 else ""
        losses = f"{counted(lost, 'request')}, which `tailrace requests --outcome relay_lost` lists"
        yield (
            "bad",
            "tailrace's relay crashed",
            f"It was replaced {times}{duration(now - crashes[0]['at'])} ago. "
            + (f"That cut at least {losses}." if lost else "No request is known to have been cut."),
        )
    if history["problem"]:
        yield "warn", "The history has a problem", history["problem"]


def _notices(status: JsonObject) -> Iterator[tuple[str, str, str]]:
    """The tone is `bad`, `warn` or `calm`."""
    worker = status["worker"]
    if silent_s := status["streams_silent_s"]:
        yield (
            "warn",
            "Every stream is silent",
            f"None has had output for {duration(silent_s)}. The worker may be hung, or busy with a long "
            "prompt or with other requests. It counts as hung only after WORKER_STALL_TIMEOUT "
            f"({duration(_stall_timeout_s(status))}) without progress.",
        )
    yield from _history_notices(status["history"], status["series"]["now"])
    if problem := worker["restart_problem"]:
        yield "bad", "The last restart failed", problem
    if status["answer_probe"]["state"] == "failing":
        yield "bad", "The worker answers wrongly", status["answer_probe"]["message"]
    for culprit in status["quarantine"][:_MAX_CULPRITS]:
        command = shlex.join(
            ["tailrace", "release", *["--"] * culprit["request_id"].startswith("-"), culprit["request_id"]]
        )
        yield "warn", "A request is quarantined", f"{culprit['message']} `{command}` lets it in again."
    if (more := len(status["quarantine"]) - _MAX_CULPRITS) > 0:
        yield "warn", f"{more} more are quarantined", "`tailrace status --json` lists them all."
    if (standby := status["standby"])["problem"] and standby["state"] == "none":
        yield "warn", "There is no standby", standby["problem"]
    if (problem := status["sleep_problem"]) and problem != standby["problem"]:
        yield "warn", "The worker cannot sleep", problem
    if status["engine"] and (advice := status["engine"]["advice"]):
        yield "warn", "Requests keep waiting inside the worker", advice
    if fallback := worker["fallback"]:
        yield "warn", "The changed worker command failed, so the last good one is used", fallback["evidence"]
    elif worker["next_command"]:
        yield "calm", "The worker's command has changed", "`tailrace restart` applies it."
    if old := status["old_relays"]:
        yield "calm", "tailrace was reloaded", f"{counted(len(old), 'old relay')} still finishing."
    if problem := status["gpu_problem"]:
        earlier = " Their readings are from before." if status["gpus"] else ""
        yield "bad", "The GPUs cannot be read", problem + earlier


def _gpu_errors(gpu: JsonObject) -> str:
    errors = [f"LOST: {gpu['fault'] or 'no cause is known'}"] if gpu["lost"] else []
    if gpu["ecc_uncorrected"]:
        errors.append(f"{gpu['ecc_uncorrected']} ECC")
    return ", ".join([*errors, *(f"Xid {xid} x{count}" for xid, count in gpu["xids"].items())])
