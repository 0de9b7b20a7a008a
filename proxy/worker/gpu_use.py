"""Tells which of the watched cards are the worker's, so that it is never stopped for a neighbour's."""

from dataclasses import dataclass, field

from proxy.worker.gpu_plan import GpuPlan
from proxy.worker.nvml import Reading, is_named


@dataclass
class GpuUse:
    """Holds cards by their index. What NVML has seen of the worker outranks what was planned for it."""

    plan: GpuPlan
    named_by_operator: bool
    seen: set[str] = field(default_factory=set)
    """Where NVML has listed the processes of this run. A worker that is loading may take more."""
    seen_when_ready: set[str] = field(default_factory=set)
    """The same, for the last run that became ready."""

    def note_ready(self) -> None:
        """A worker that serves has taken every card that it needs."""
        self.seen_when_ready = set(self.seen)

    def surely(self, readings: list[Reading]) -> set[str]:
        return self.seen | (self.seen_when_ready or self._planned(readings) or set())

    def perhaps(self, readings: list[Reading]) -> set[str]:
        if self.seen_when_ready or self._planned(readings) is not None:
            return set()
        return {reading.index for reading in readings}

    def _planned(self, readings: list[Reading]) -> set[str] | None:
        indexes, count = [reading.index for reading in readings], self.plan.count
        if self.named_by_operator:
            visible = {
                reading.index
                for reading in readings
                if any(is_named(name, reading.index, reading.uuid) for name in self.plan.visible or ())
            }
            return visible or set(indexes)
        if count is None:
            return set(indexes) if len(indexes) == 1 else None
        # CUDA puts the fastest card first, and NVML does not say which that is.
        mixed = len({reading.name for reading in readings if reading.name}) > 1
        return None if mixed and 0 < count < len(indexes) else set(indexes[:count])
