"""What must hold at the end of a soak. Each check gives whether it passed, and its figures."""

from collections import Counter
from statistics import median

WARM_UP_SHARE = 0.3
# About 50 bytes for each request of a ten-minute run.
MEMORY_SLACK = 512 * 1024


def back_at_start(name, start, end):
    return start == end, f"{name}: {start:g} at the start, {end:g} at the end"


def flat_memory(samples):
    """Compares the first and last fifth of the resident sizes that follow the warm-up."""
    warm = samples[int(len(samples) * WARM_UP_SHARE) :]
    fifth = max(1, len(warm) // 5)
    early, late = median(warm[:fifth]), median(warm[-fifth:])
    figures = f"memory: {early / 1024:.0f} KiB after warm-up, {late / 1024:.0f} KiB at the end"
    return late - early <= MEMORY_SLACK, f"{figures} (may grow by {MEMORY_SLACK // 1024} KiB)"


def one_verdict_each(sent, logged, counted):
    missing, extra = Counter(sent) - Counter(logged), Counter(logged) - Counter(sent)
    figures = f"verdicts: {len(sent)} requests, {len(logged)} log lines, {counted:g} in requests_total"
    if missing or extra:
        figures += f"; missing {list(missing)[:5]}, extra {list(extra)[:5]}"
    return not missing and not extra and counted == len(sent), figures


def none_of(name, found):
    return not found, f"{name}: {len(found)} {found[:3] or ''}".rstrip()
