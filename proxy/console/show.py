"""`tailrace show`: what happened to a request."""

import json
import shlex
from collections.abc import Iterator

from proxy.console.arguments import CommandError
from proxy.console.ids import look_up, readings_of
from proxy.console.instance import Instance
from proxy.console.terminal import counted, duration, labelled, printable, prose_width
from proxy.console.words import moment, verdict, worker_state
from proxy.exchange import JsonObject

_LABEL_CELLS = 11


async def show(instance: Instance, pasted: str, *, as_json: bool) -> None:
    wanted, found = await look_up(instance, readings_of(pasted))
    requests = found["requests"]
    if as_json:
        print(json.dumps(found))
    elif requests:
        print("\n".join(_matches(found, prose_width())))
    if not requests:
        search = f"grep -F -- {shlex.quote(wanted)}"
        raise CommandError(
            found["error"]["message"],
            f"Under systemd: journalctl -u 'tailrace*' | {search}",
            "If there are other replicas, ask each of them too.",
        )


def _matches(found: JsonObject, width: int) -> Iterator[str]:
    requests = found["requests"]
    for number, request in enumerate(requests, 1):
        if len(requests) > 1:
            yield from [""] * (number > 1)
            yield f"--- Match {number} of {len(requests)} ---"
        yield from account(request, width)
    if found["more"]:
        yield from ["", "More requests have this id. These are the latest, and the log has them all."]


def account(request: JsonObject, width: int) -> Iterator[str]:
    def rows(values: dict[str, str | None]) -> Iterator[str]:
        for label, text in values.items():
            if text:
                yield from labelled(f"  {label:<{_LABEL_CELLS}}", text, width)

    live = request["live"]
    state = f"live, waiting for {live['waiting_for']}" if live else verdict(request)
    yield printable(f"Request {request['request_id']}: {state}")
    yield from rows(_facts(request))
    yield from ["", "Timeline"]
    steps = [(step["after_s"], step["what"]) for step in request["timeline"]]
    if live:
        steps.append((live["age_s"], f"Now: {_so_far(live)}."))
    for after_s, what in steps:
        yield from labelled(f"  {after_s:>8.3f}s  ", what, width)
    for told in request["explanations"]:
        yield from ["", printable(told["name"])]
        yield from rows({"Meaning": told["meaning"], "Cause": told["cause"], "Fix": told["fix"]})
    if request["worker"]:
        yield from ["", "The worker at that time"]
    for change in request["worker"]:
        after_s = change["at"] - request["started_at"]
        when = f"{after_s:>8.3f}s" if after_s >= 0 else f"{'before':>9}"
        yield from labelled(f"  {when}  ", f"{worker_state(change)}: {change['evidence']}", width)
    yield from _capture(request, width)


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _facts(request: JsonObject) -> dict[str, str | None]:
    def number(key: str, form: str) -> str | None:
        return None if request[key] is None else form.format(request[key])

    peer = request["peer"] != request["caller"] and request["peer"]
    kind = request["protocol"] != "http" and request["protocol"]
    tokens = _joined(
        number("input_tokens", "{:,} in"),
        number("cached_tokens", "{:,} of them cached"),
        number("output_tokens", "{:,} out"),
    )
    return {
        "Message": request["message"],
        "Worker": request["worker_then"],
        "Started": moment(request["started_at"]),
        "Caller": _joined(request["caller"], peer and f"from {peer}", request["user_agent"]),
        "Call": _joined(
            " ".join(filter(None, [request["method"], request["path"]])),
            kind,
            request["model"] and f"model {request['model']}",
            request["stream"] and "streamed",
        ),
        "Sampling": " ".join(f"{name}={value}" for name, value in request["sampling"].items())
        or "none recorded",
        "Answer id": request["response_id"],
        "Answer": _joined(
            number("status", "status {}"),
            request["events"] and counted(request["events"], "event"),
            request["bytes_out"] and counted(request["bytes_out"], "byte"),
            request["finish_reasons"] and f"finish reason {' '.join(request['finish_reasons'])}",
            number("error_type", "error type {}"),
            number("error_code", "error code {}"),
        ),
        "Tokens": tokens or (None if request["live"] else "not reported"),
        "Times": _joined(
            number("ttft_s", "first output {:.3f}s"),
            number("max_gap_s", "longest gap {:.3f}s"),
            request["client_stall_s"] and number("client_stall_s", "client stalled {:.3f}s"),
        ),
        "Recovery": _joined(
            request["recovery"], number("recovery_via", "via {}"), request["recovery_reason"]
        ),
        "Prefill": _joined(request["prefill"], request["prefill_target"]),
        "Trace": request["trace_id"],
    }


def _so_far(live: JsonObject) -> str:
    if live["silent_s"] is None:
        return f"it waits for {live['waiting_for']}"
    return f"{counted(live['events'], 'event')} so far, the last {duration(live['silent_s'])} ago"


def _capture(request: JsonObject, width: int) -> Iterator[str]:
    """Paths and commands are never wrapped, so that they can be copied."""
    if not (capture := request.get("capture")):
        return
    yield from ["", "Capture"]
    if capture["problem"]:
        yield from labelled("  ", capture["problem"], width)
    lines = {"Request": capture["request"], "Response": capture["response"]}
    if capture["request"] and capture["response"] and not capture["problem"]:
        lines["Judge it"] = shlex.join(
            ["tailrace", "check", capture["response"], "--request", capture["request"]]
        )
    for label, text in (lines | {"Send again": capture["curl"]}).items():
        if text:
            yield f"  {label:<{_LABEL_CELLS}}{printable(text)}"
