"""The settings and parts that all responses share."""

import math
from dataclasses import dataclass
from typing import Self

from proxy.observe.observer import Policy
from proxy.relay.cutoff import Cutoff
from proxy.runtime.activity import Activity
from proxy.settings import Settings
from proxy.worker.evidence import LostTime


@dataclass(frozen=True, slots=True)
class ResponseOptions:
    policy: Policy
    activity: Activity
    lost_s: LostTime
    cutoff: Cutoff
    heartbeat_s: float
    idle_timeout_s: float
    stall_timeout_s: float
    max_duration_s: float
    max_unobserved_s: float
    """How long a slow stream's events may wait for the observer."""

    @classmethod
    def of(cls, settings: Settings, policy: Policy, lost_s: LostTime) -> Self:
        idle_s = settings.idle_timeout_s
        max_unobserved_s = min(1, idle_s / 4, settings.worker_stall_timeout_s / 8)
        return cls(
            policy,
            Activity(),
            lost_s,
            Cutoff(settings.strict, settings.stop_loops),
            settings.heartbeat_s,
            idle_s,
            settings.client_stall_timeout_s,
            settings.max_duration_s or math.inf,
            max_unobserved_s,
        )
