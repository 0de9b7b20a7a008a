"""The client of one plan, over HTTP or gRPC. Its `response` fills as it reads."""

from dataclasses import dataclass, field

import grpc

from tests.kserve import messages
from tests.support.client import Response
from tests.support.waiting import PATIENCE_S


class HttpClient:
    def __init__(self, tailrace, plan):
        self._tailrace, self._plan = tailrace, plan

    async def begin(self):
        """A slow upload lacks its last bytes until `finish_upload`."""
        self._client = await self._tailrace.connect(receive_buffer=2**14)
        self._client.patience_s = 3 * PATIENCE_S  # a trial may wait for a suspect that is told to stall
        self.response = Response(self._client, "POST")
        await self._client.send(self._plan.request[: -5 if self._plan.uploads_slowly else None])

    async def finish_upload(self):
        await self._client.send(self._plan.request[-5:])

    async def read_last_event(self):
        response = self.response
        while not (response.ending or self._plan.last_event in response.body):
            await response.read_body(len(response.body) + 1)

    async def read_to_end(self):
        await self.response.read_to_end()
        self._client.close()

    def leave(self):
        self._client.reset() if self._plan.by_reset else self._client.close()


@dataclass
class Replies:
    text: str = ""
    reasons: list = field(default_factory=list)
    error: str | None = None


class GrpcClient:
    def __init__(self, tailrace, plan):
        self._stub, self._plan, self.response = tailrace.stub, plan, Replies()

    async def begin(self):
        plan, sampling = self._plan, self._plan.asked
        prompt, stream = sampling.pop("prompt"), sampling.pop("stream")
        del sampling["model"]
        request = messages.request(prompt, request_id=plan.request_id, sampling=sampling, stream=stream)
        options = {
            "metadata": [(name.lower(), value) for name, value in plan.headers],
            "timeout": 3 * PATIENCE_S,
        }
        if stream:
            self._call = self._stub.ModelStreamInfer(iter([request]), **options)
        else:
            self._call = self._stub.ModelInfer(request, **options)

    async def read_to_end(self):
        try:
            if self._plan.asked["stream"]:
                async for reply in self._call:
                    self._take(reply)
            else:
                self._take(await self._call)
        except grpc.aio.AioRpcError as error:
            self.response.error = f"{error.code().name}: {error.details()}"

    def leave(self):
        self._call.cancel()

    def _take(self, reply):
        replies = self.response
        assert replies.error is None, "a reply followed the error"
        if error := getattr(reply, "error_message", None):
            replies.error = error
        else:
            replies.text += "".join(messages.output(reply) or ())
            replies.reasons += filter(None, messages.output(reply, "finish_reason") or ())
