"""One gRPC call, and what its requests share."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import grpc

from proxy.exchange import CLIENT_STALL, MAX_LOGGED_CHARACTERS
from proxy.kserve.bridge import peer_of
from proxy.kserve.replies import Outbox, Problem
from proxy.kserve.sink import GrpcSink
from proxy.runtime.tasks import first

SERVICE = "inference.GRPCInferenceService"


def metadata_of(context: Any) -> dict[str, str]:
    return {
        key: value
        for key, value in context.invocation_metadata()
        # Some go into the worker's head, where a line break would begin another header.
        if isinstance(value, str) and value.isascii() and value.isprintable()
    }


class Call:
    def __init__(self, context: Any, *, unary: bool) -> None:
        self.context = context
        self.unary = unary
        self._task = asyncio.current_task()
        self.metadata = metadata_of(context)
        self.peer = peer_of(context)
        self.path = f"/{SERVICE}/{'ModelInfer' if unary else 'ModelStreamInfer'}"
        self.outbox = Outbox()
        self._head: asyncio.Task[None] | None = None
        self.sinks: set[GrpcSink] = set()
        """Of the requests that are live, or have a reply unwritten."""

    @property
    def is_cancelled(self) -> bool:
        return bool(self._task and self._task.cancelling())

    def loggable(self, key: str | None) -> str | None:
        return self.metadata.get((key or "").lower(), "")[:MAX_LOGGED_CHARACTERS] or None

    async def run(self, serving: Coroutine[Any, Any, Problem | None], stall_timeout_s: float) -> None:
        """Writes the replies while `serving` runs. A problem becomes the call's status."""
        try:
            if problem := await first(serving, self._write_all(), self._until_stalled(stall_timeout_s)):
                self.outbox.clear()
                if self._head:
                    await asyncio.wait([self._head])
                # gRPC cannot take a reply back, and the status waits behind it. So it is still charged.
                with suppress(grpc.aio.InternalError):  # the client has gone
                    await self.context.abort(problem.code, problem.message)
        finally:
            self._task = None
            for sink in self.sinks:
                sink.close()
            if self._head and not self._head.cancel() and not self._head.cancelled():
                self._head.exception()  # only that the client has gone

    async def _write_all(self) -> Problem | None:
        # A write can learn that the client has gone before the call is cancelled.
        with suppress(grpc.aio.InternalError):
            await self.outbox.write_all(self._write)
        return None

    async def _write(self, message: bytes) -> None:
        # Left to gRPC, the head counts as unsent until the first reply is read, and a status then fails.
        # It is not sent sooner, because a client's retry policy applies only to a call that has had none.
        if self._head is None:
            sending = self.context.send_initial_metadata(())
            self._head = asyncio.get_running_loop().create_task(sending, name="gRPC head")
            await asyncio.shield(self._head)
        await self.context.write(message)

    async def _until_stalled(self, timeout_s: float) -> Problem | None:
        await self.outbox.until_stalled(timeout_s)
        for sink in self.sinks:
            sink.cut(CLIENT_STALL)
        return Problem.of_ending(CLIENT_STALL)
