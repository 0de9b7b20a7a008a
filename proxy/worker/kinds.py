"""What the supervisor needs from a worker, whoever runs it."""

from typing import Any, Protocol

from proxy.worker.diagnosis import FailedStart
from proxy.worker.lifecycle import Failure
from proxy.worker.probes import Canary


class Runner(Protocol):
    """A managed or an attached worker. All that differs between the two is behind these names."""

    starting_evidence: str
    """What the `starting` state says that tailrace is doing."""
    start_timeout_s: float | None
    """A start that takes longer has failed. None waits without limit."""
    start_silence_timeout_s: float | None
    """A starting worker that gives no answer for longer is hung. None never concludes that."""
    refusal_means_exit: bool
    """Whether one refused health probe is taken for an exit, since nothing else would show one."""
    stop_ends_hang: bool
    """Whether a hang is over once `stop` returns, even if something stands in the way of a new start."""
    can_idle: bool
    """Whether it may be stopped while nobody needs it."""

    @property
    def pid(self) -> int | None: ...

    @property
    def restart_problem(self) -> str | None:
        """What went wrong with the last run of the restart command, for a worker that has one."""

    @property
    def failed_restart(self) -> str | None:
        """Says so if the restart command was to end this run, and failed."""

    def save(self) -> Any: ...

    def restore(self, saved: Any) -> None: ...

    def begin_run(self, run: str) -> None:
        """The calls that follow are about this run. After a reload, any of them may come a second time."""

    def ends_requests_after(self, failure: Failure) -> bool:
        """Whether open requests are ended, or left for the worker to finish."""

    def backs_off_after(self, failure: Failure) -> bool:
        """Whether the next start waits for the back-off."""

    async def launch(self) -> Failure | None: ...

    async def until_exited(self) -> Failure: ...

    async def check_identity(self) -> Failure | None:
        """Something answers at the address. Is it our worker?"""

    async def stop(self, failure: Failure | None, canary: Canary | None) -> str | None:
        """No failure means that tailrace is leaving. Returns what still stands in the way of a new start."""

    async def until_unblocked(self) -> None: ...

    def overlook_obstacle(self) -> None: ...

    async def diagnose_start(self) -> FailedStart:
        """Why the last start failed, if that shows, with the worker's error and its last lines."""
