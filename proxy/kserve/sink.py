"""Turns the worker's completions stream into replies. It decodes for itself, apart from the observer."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from proxy.exchange import NO_ANSWER, UNFINISHED, Ending, Exchange, refusal
from proxy.kserve.inputs import Inference
from proxy.kserve.replies import Outbox, Problem, Replies
from proxy.observe.budget import Allowance, Budget
from proxy.observe.decoding import NULL, Loose, Shape, decode_or_none, is_null
from proxy.observe.findings import Findings
from proxy.observe.sse import DONE, Splitter
from proxy.relay.framing import Head
from proxy.relay.request import Request

MAX_FOLDED_CHARACTERS = 16 * 1024 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_MAX_UNWRITTEN_REPLIES = 16
# A client may cancel on reading its last reply, before gRPC has told us that the reply was written.
_WRITE_REPORT_S = 0.05
_UNREADABLE = NO_ANSWER.saying("The worker's answer is not a readable completions stream.")
# The worker has done nothing wrong, so these must cast no doubt on it.
_TOO_LONG = replace(NO_ANSWER, side="tailrace").saying(
    "The answer is too long to fold into one reply. Stream it.", 413
)
_NO_ROOM = _TOO_LONG.saying(
    "Too much text is held for folded replies. Stream the answer, retry, or raise TAILRACE_BODY_BUDGET.", 429
)


class _Choice(Shape):
    index: int = 0
    text: str | None = None
    finish_reason: str | None = None


class _Event(Shape):
    choices: list[_Choice] | None = None
    object: Loose = None
    error: msgspec.Raw = NULL
    message: Loose = None
    code: Loose = None


_EVENT = msgspec.json.Decoder(_Event)


def _read_error(data: bytes, status: object = None) -> Problem:
    event = decode_or_none(_EVENT, data) or _Event()
    error = decode_or_none(_EVENT, bytes(event.error)) or event
    said = error.message if isinstance(error.message, str) else data[:200].decode(errors="replace")
    return Problem.of_status(status or error.code, f"The worker answered: {said}")


class GrpcSink:
    http10 = False
    outlet = None
    gone = False  # a call that ends cancels its requests

    def __init__(self, replies: Replies, outbox: Outbox, budget: Budget, folding_budget: Budget) -> None:
        self._replies = replies
        self._outbox = outbox
        self._findings = Findings()
        self._allowance = Allowance(budget)
        self._splitter = Splitter(self._findings, self._allowance)
        self.request: Request | None = None
        self._streams = False
        self._echo = b""
        self._texts: list[bytearray] = []
        self._folded = Allowance(folding_budget)
        self._sent_last = False
        self._has_done = False
        """What follows [DONE] is no part of the answer, as the verdict has it."""
        self._reasons: list[str] = []
        self._folded_characters = 0
        self._status = 0
        self._error_body = b""
        self._problem: Problem | None = None
        self._unwritten = 0
        self._written = asyncio.Event()
        self._written.set()

    def begin(self, inference: Inference, replies: Replies) -> None:
        echo = inference.echo.encode()
        if not self._folded.take(len(echo) * inference.n):
            raise refusal(
                503,
                "overloaded",
                "There is no room to repeat this prompt in the reply. "
                "Set exclude_input_in_output, retry, or raise TAILRACE_BODY_BUDGET.",
            )
        self._streams, self._replies, self._echo = inference.streams, replies, echo
        self._texts = [bytearray() for _ in range(inference.n)]
        self._reasons = [""] * inference.n

    def conclude(self, exchange: Exchange) -> Problem | None:
        """What went wrong, now that the verdict is known."""
        self.request = None
        if self._status >= 300:
            return _read_error(self._error_body, self._status)
        if self._problem:
            return self._problem
        if exchange.reason == "engine_abort":
            return Problem.of_status(500, "The worker's engine aborted the request.")
        if exchange.outcome != "completed" or not all(self._reasons):
            return Problem.of_ending(UNFINISHED)
        return None

    async def finish(self, problem: Problem | None) -> None:
        """Sends the last reply, unless `flushed` has, and waits until all are written."""
        if not self._sent_last:
            self._send_last(problem)
        await self._written.wait()
        self.close()

    def close(self) -> None:
        self.request = None
        self._allowance.close()
        self._folded.close()

    def _send_last(self, problem: Problem | None) -> None:
        self._sent_last = True
        if problem:
            self._drop_text()
            self._send(self._replies.error(problem))
        else:
            texts, echo, self._texts, self._echo = self._texts, self._echo, [], b""
            self._send(self._replies.data((echo + text for text in texts), self._reasons, final=True))

    def _drop_text(self) -> None:
        self._texts, self._echo = [], b""
        self._folded.close()

    def _send(self, message: bytes) -> None:
        self._unwritten += 1
        self._written.clear()
        self._outbox.put(message, self._on_written)
        if self._unwritten == _MAX_UNWRITTEN_REPLIES and self.request:
            self.request.set_client_reading(False)

    def start(self, head: Head) -> None:
        self._status = head.status
        if 200 <= self._status < 300 and (not head.event_stream or head.compressed):
            self._give_up(_UNREADABLE)

    def write(self, payload: bytes) -> None:
        if self._status >= 300:
            self._error_body = (self._error_body + payload)[:_MAX_ERROR_BYTES]
            return
        self._splitter.feed(payload, self)
        if self._findings.skipped_events and not self._has_done:
            self._give_up(_UNREADABLE)

    def on_event(self, name: bytes, data: bytes) -> None:
        if self._findings.skipped_events:
            return  # `write` gives up, even if the same chunk has [DONE]
        self._has_done |= data.strip() == DONE
        if self._problem or self._has_done or name not in (b"", b"message", b"error"):
            return
        event = decode_or_none(_EVENT, data)
        if name == b"error" or (event and (event.object == "error" or not is_null(event.error))):
            self.on_error_field(data)
        elif event is None or any(
            not 0 <= choice.index < len(self._reasons) for choice in event.choices or ()
        ):
            self._give_up(_UNREADABLE)
        elif event.choices:
            self._take(event.choices)

    def on_error_field(self, value: bytes) -> None:
        if not self._has_done:
            self._problem = self._problem or _read_error(value)

    def end(self, trailers: Sequence[tuple[bytes, bytes]]) -> None:
        pass

    async def flushed(self) -> None:
        """A good answer's last reply leaves before the verdict, so that one which is never read shows."""
        request = self.request
        if not request or not request.response:
            return
        # A final flag must never precede an error.
        if self._status < 300 and not self._problem and all(self._reasons) and request.response.is_sound:
            self._send_last(None)
        pause = asyncio.get_running_loop().call_later(_WRITE_REPORT_S, request.set_client_reading, False)
        try:
            await self._written.wait()
        finally:
            pause.cancel()

    def fail(self, ending: Ending, *, between_events: bool) -> None:
        if self.request and not self._status:
            self.request.exchange.status = None if ending.reason == "client_closed" else ending.status
        self._problem = self._problem or Problem.of_ending(ending)

    def take_back(self) -> bool:
        if self._streams or self._problem:
            return False
        self._folded.give_back(sum(map(len, self._texts)))
        self._texts, self._reasons = [bytearray() for _ in self._texts], [""] * len(self._reasons)
        self._status = self._folded_characters = 0
        self._has_done = False
        self._allowance.close()
        self._splitter = Splitter(self._findings, self._allowance)
        return True

    def open_tunnel(self, to_worker: Callable[[bytes], object]) -> None:
        self._give_up(_UNREADABLE)

    def set_reading(self, reading: bool) -> None:
        pass

    def _take(self, choices: list[_Choice]) -> None:
        added_bytes = 0
        for choice in choices:
            self._reasons[choice.index] = self._reasons[choice.index] or choice.finish_reason or ""
            if choice.text:
                self._texts[choice.index] += (text := choice.text.encode())
                self._folded_characters += len(choice.text)
                added_bytes += len(text)
        if self._streams and not all(self._reasons):
            texts = self._texts
            self._texts, self._folded_characters = [bytearray() for _ in texts], 0
            self._send(self._replies.data(texts, self._reasons, final=False))
        elif self._folded_characters > MAX_FOLDED_CHARACTERS:
            self._give_up(_TOO_LONG)
        elif not self._folded.take(added_bytes):
            self._give_up(_NO_ROOM)

    def _give_up(self, ending: Ending) -> None:
        self._problem = self._problem or Problem.of_ending(ending)
        self._drop_text()  # at once, so that the other answers in this turn of the loop have the room
        self.cut(ending)

    def cut(self, ending: Ending) -> None:
        """Ends the request as one whose client lacks some of the answer, even if the worker sent it all."""
        if self.request:
            self.request.set_client_reading(False)
            self.request.end(ending)

    def _on_written(self) -> None:
        self._unwritten -= 1
        if not self._unwritten:
            self._written.set()
            if self.request:
                self.request.set_client_reading(True)
