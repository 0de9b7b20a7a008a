"""The metrics that are read from their owners at each scrape."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from proxy.keeper.program import RELOAD_RESULTS
from proxy.report.metrics import PREFIX
from proxy.worker.gpus import Gpus
from proxy.worker.lifecycle import STATES, Lifecycle

_GPU_GAUGES = {
    "lost": "1 if the driver has lost the GPU, or asks for a reset or a reboot.",
    "recovery_action": "NVML's number for what the GPU needs in order to recover. 0 is nothing.",
    "memory_used_bytes": "GPU memory in use, by any process.",
    "memory_total_bytes": "GPU memory.",
    "utilization_ratio": "Share of the time in which a kernel ran.",
    "temperature_celsius": "GPU temperature.",
    "power_watts": "GPU power draw.",
}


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


def worker_metrics(life: Lifecycle) -> Iterator[Metric]:
    states = GaugeMetricFamily(f"{PREFIX}_worker_state", "1 for the worker's state.", labels=["state"])
    for state in STATES:
        states.add_metric([state], state == life.state)
    restarts = CounterMetricFamily(f"{PREFIX}_worker_restarts", "Restarts of the worker.", labels=["reason"])
    for reason, count in life.restarts.items():
        restarts.add_metric([reason], count)
    yield from (states, restarts)
    yield GaugeMetricFamily(f"{PREFIX}_worker_hung", "1 while the worker is judged hung.", value=life.hung)
    yield GaugeMetricFamily(
        f"{PREFIX}_worker_failed_starts", "Starts that have failed in a row.", value=life.failed_starts
    )


def gpu_metrics(gpus: Gpus) -> Iterator[Metric]:
    readings, labels = gpus.readings, ["gpu", "uuid"]
    if not readings:
        return
    for name, meaning in _GPU_GAUGES.items():
        gauge = GaugeMetricFamily(f"{PREFIX}_gpu_{name}", meaning, labels=labels)
        for reading in readings:
            if (value := getattr(reading, name)) is not None:
                gauge.add_metric([reading.index, reading.uuid], value)
        yield gauge
    ecc = CounterMetricFamily(
        f"{PREFIX}_gpu_ecc_errors", "ECC errors since the driver was loaded.", labels=[*labels, "kind"]
    )
    xids = CounterMetricFamily(f"{PREFIX}_gpu_xid_errors", "Xid errors.", labels=[*labels, "xid"])
    for reading in readings:
        for kind, count in (("corrected", reading.ecc_corrected), ("uncorrected", reading.ecc_uncorrected)):
            if count is not None:
                ecc.add_metric([reading.index, reading.uuid, kind], count)
        for xid, count in reading.xids.items():
            xids.add_metric([reading.index, reading.uuid, str(xid)], count)
    yield from (ecc, xids)
