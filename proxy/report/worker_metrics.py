"""The metrics of the worker and its GPUs, read when they are scraped."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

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
