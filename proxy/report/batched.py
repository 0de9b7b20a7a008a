"""A counter and a histogram for one thread. The client library's cost several µs a value, for their locks."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Tally(Collector):
    """A labelled counter."""

    def __init__(self, name: str, meaning: str, labels: tuple[str, ...]) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self.counts = Counter[tuple[str, ...]]({} if labels else {(): 0})

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, count in self.counts.items():
            family.add_metric(values, count)
        yield family


class BatchedHistogram(Collector):
    def __init__(self, name: str, meaning: str, bounds: tuple[float, ...]) -> None:
        self._name, self._meaning = name, meaning
        self._at_most = dict.fromkeys((*bounds, float("inf")), 0)
        self._sum = 0.0
        self.pending: list[float] = []

    def fold(self) -> None:
        """Must be called often, since it is what bounds `pending`."""
        if not self.pending:
            return
        self.pending.sort()
        for bound in self._at_most:
            self._at_most[bound] += bisect_right(self.pending, bound)
        self._sum += sum(self.pending)
        self.pending.clear()

    def collect(self) -> Iterator[Metric]:
        self.fold()
        buckets = [(floatToGoString(bound), count) for bound, count in self._at_most.items()]  # type: ignore[no-untyped-call]  # it lacks annotations
        yield HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)
