"""What the supervisor needs from a worker, whoever runs it."""

from typing import Protocol

from proxy.worker.diagnosis import Diagnosis
from proxy.worker.lifecycle import Failure
from proxy.worker.probes import Canary


class Worker(Protocol):
    pid: int | None
    environ: dict[str, str]
    """For commands that run beside the worker."""

    async def launch(self) -> Failure | None: ...

    async def until_exited(self) -> Failure: ...

    async def check_identity(self) -> Failure | None:
        """Something answers at the address. Is it our worker?"""

    async def stop(self, failure: Failure | None, canary: Canary | None) -> str | None:
        """No failure means that tailrace is leaving. Returns what still stands in the way of a new start."""

    async def until_unblocked(self) -> None: ...

    def overlook_obstacle(self) -> None: ...

    async def post_mortem(self) -> tuple[Diagnosis | None, list[str]]:
        """Why the last start failed, if that shows, and the worker's last lines."""
