"""The metrics of tailrace itself: its release, its reloads and its relays."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from proxy.keeper.program import RELOAD_RESULTS
from proxy.report.metrics import PREFIX


def service_metrics(version: str, counts: Counter[str], old_relays: int) -> Iterator[Metric]:
    info = GaugeMetricFamily(f"{PREFIX}_info", "The release of the leading relay.", labels=["version"])
    info.add_metric([version], 1)
    reloads = CounterMetricFamily(f"{PREFIX}_reloads", "Reloads, by their result.", labels=["result"])
    for result in RELOAD_RESULTS.values():
        reloads.add_metric([result], counts[result])
    yield from (info, reloads)
    yield CounterMetricFamily(
        f"{PREFIX}_relay_restarts", "Relays started in place of a lost one.", value=counts["relay_restarts"]
    )
    yield GaugeMetricFamily(
        f"{PREFIX}_old_relays", "Relays that are finishing after a reload.", value=old_relays
    )
