"""Gauges of how full the slots and the queue are, in all and for each caller."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from proxy.report.metrics import PREFIX


def load_metrics(
    max_inflight: int, labels: list[str], inflight: Counter[str], queued: Counter[str]
) -> Iterator[Metric]:
    saturation = (inflight.total() + queued.total()) / max_inflight
    for name, meaning, value in (
        ("requests_inflight", "Requests that hold a slot.", inflight.total()),
        ("requests_queued", "Requests waiting for a slot.", queued.total()),
        ("max_inflight", "The slots at the worker.", max_inflight),
        ("saturation", "Requests that hold a slot or wait for one, over the slots.", saturation),
    ):
        yield GaugeMetricFamily(f"{PREFIX}_{name}", meaning, value=value)
    for name, meaning, counts in (
        ("client_requests_inflight", "Each caller's requests that hold a slot.", inflight),
        ("client_requests_queued", "Each caller's requests that wait for a slot.", queued),
    ):
        family = GaugeMetricFamily(f"{PREFIX}_{name}", meaning, labels=["client"])
        for label in labels:
            family.add_metric([label], counts[label])
        yield family
