"""Prometheus metrics. Every label has a bounded set of values."""

from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from proxy.exchange import Exchange

_PREFIX = "tailrace"
_WAIT_BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_DURATION_BUCKETS = tuple(0.01 * 2**doublings for doublings in range(19))

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]  # it lacks annotations


class _ReadCounter(Collector):
    """A counter whose owner keeps the count."""

    def __init__(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self._name, self._meaning, self._read = name, meaning, read

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(f"{_PREFIX}_{self._name}", self._meaning, value=self._read())


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._requests = self._counter(
            "requests", "Requests, by how they ended.", "route", "model", "outcome", "reason"
        )
        self._duration = self._histogram(
            "request_duration_seconds", "From a request's head to its end.", _DURATION_BUCKETS
        )
        self._queue = self._histogram("queue_seconds", "Time spent waiting for a slot.", _WAIT_BUCKETS)

    def watch_gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace=_PREFIX, registry=self._registry).set_function(read)

    def watch_counter(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self._registry.register(_ReadCounter(name, meaning, read))

    def count_request(self, exchange: Exchange) -> None:
        self._requests.labels(exchange.route, "other", exchange.outcome, exchange.reason or "").inc()
        if exchange.duration_s is not None:
            self._duration.observe(exchange.duration_s)
        if exchange.queue_s is not None:
            self._queue.observe(exchange.queue_s)

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace=_PREFIX, registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(name, meaning, namespace=_PREFIX, registry=self._registry, buckets=buckets)
