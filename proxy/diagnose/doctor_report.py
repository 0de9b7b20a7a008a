"""What `tailrace doctor` prints."""

from collections.abc import Sequence
from dataclasses import asdict

import msgspec

from proxy.console.terminal import printable
from proxy.diagnose import explain
from proxy.diagnose.delivery import Delivery
from proxy.diagnose.doctor import Target, find_culprit

_WIDTH = 64
_BARS = "·▁▂▃▄▅▆▇█"
_MAX_QUOTED_BYTES = 300
_PATTERNS = {
    "streaming": "real streaming",
    "one_lump": "one lump",
    "lumps": "lumps",
    "too_fast": "all at once, but with no wait: the worker is just fast",
    "too_short": "too few events to judge",
}


def draw(delivery: Delivery) -> str:
    """Time runs left to right, and a taller bar is more events at that moment."""
    total_s = max((arrival.at_s for arrival in delivery.arrivals), default=0) or 1e-9
    counts = [0] * _WIDTH
    for arrival in delivery.arrivals:
        counts[min(_WIDTH - 1, int(arrival.at_s / total_s * _WIDTH))] += arrival.outputs
    bars = "".join(_BARS[min(len(_BARS) - 1, count.bit_length())] for count in counts)
    return f"0 s |{bars}| {total_s:.2f} s"


def _describe(delivery: Delivery) -> list[str]:
    pattern = _PATTERNS[delivery.pattern]
    if delivery.pattern == "lumps" and delivery.lump_bytes:
        pattern += f" of about {delivery.lump_bytes} bytes, the size of a buffer"
    lines = [f"Delivery: {pattern}", f"  {draw(delivery)}"]
    if delivery.first_output_s is not None:
        lines.append(
            f"  here:        {delivery.outputs} events, the first after {delivery.first_output_s:.2f} s, "
            f"the rest over {delivery.span_s:.2f} s"
        )
    if inner := delivery.at_tailrace:
        lines.append(
            f"  at tailrace: {inner.outputs} events, the first after {inner.first_output_s:.2f} s, "
            f"the rest over {inner.span_s:.2f} s"
        )
    return lines


def _section(target: Target) -> list[str]:
    lines = [printable(f"== {target.url}" + (f" (model {target.model})" if target.model else ""))]
    if target.delivery:
        lines += _describe(target.delivery)
    if sample := target.sample:
        lines.append(explain.as_text(sample.verdict, []))
        if sample.status >= 300:
            said = sample.body[:_MAX_QUOTED_BYTES].decode(errors="replace")
            lines.append(printable(f"It answered {sample.status}: {' '.join(said.split())}"))
    if target.error:
        lines.append(printable(target.error))
    if target.checks:
        lines.append("Conformance:")
        lines += [
            printable(f"  {check.name:<21}{check.result:<9}{check.detail}".rstrip())
            for check in target.checks
        ]
    if target.recovery:
        lines.append(printable(f"Recovery: {target.recovery.sentence}"))
    return [*lines, ""]


def as_text(targets: Sequence[Target]) -> str:
    lines = [line for target in targets for line in _section(target)]
    if culprit := find_culprit(targets):
        lines += [printable(f"Diagnosis: {culprit.fault}"), f"Cure: {culprit.cure}"]
    elif any(target.delivery and target.delivery.pattern != "too_short" for target in targets):
        lines.append("Diagnosis: no layer that was timed holds the stream back.")
    return "\n".join(lines).rstrip()


def _as_object(target: Target) -> dict[str, object]:
    judged = explain.as_object(target.sample.verdict) if target.sample else {"outcome": None, "findings": []}
    timed = target.delivery
    return {
        "url": target.url,
        **judged,
        "model": target.model,
        "status": target.sample.status if target.sample else None,
        "error": target.error,
        "delivery": timed
        and {
            "pattern": timed.pattern,
            "compressed": target.compressed,
            "outputs": timed.outputs,
            "first_output_s": timed.first_output_s,
            "span_s": timed.span_s,
            "lump_bytes": timed.lump_bytes,
            "held_by": timed.held_by,
            "at_tailrace": msgspec.to_builtins(timed.at_tailrace),
        },
        "checks": [asdict(check) for check in target.checks],
        "recovery": target.recovery and target.recovery.describe(),
    }


def as_object(targets: Sequence[Target]) -> dict[str, object]:
    culprit = find_culprit(targets)
    return {"targets": [_as_object(target) for target in targets], "culprit": culprit and asdict(culprit)}
