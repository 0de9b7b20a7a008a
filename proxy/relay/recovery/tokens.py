"""Goes on from a stream's token ids, which the plugin in the worker reports in comments."""

import re
from typing import Literal

from proxy.exchange import NOT_ACCEPTED, EndedError, Exchange
from proxy.gate.bodies import Kept
from proxy.observe.asked import Dialect
from proxy.plugin.protocol import (
    ABORTED,
    COMMENT,
    FAILED,
    FIELD,
    HEADER,
    OBSTACLES,
    ObstacleError,
    Prompt,
    obstacle_in,
)
from proxy.relay.body import JsonBody, Pieces, WorkerRequest, as_raw
from proxy.relay.events import Event
from proxy.relay.framing import Head
from proxy.relay.recovery.splice import Splice
from proxy.relay.recovery.way import OtherAnswerError, UnsupportedError
from proxy.runtime.address import Address
from proxy.worker.table import Worker

_BATCH_BYTES = 512
_ONE_OUTPUT = re.compile(rb"%b(\d++:[\d,]*+\n)" % COMMENT.encode())
# The last may be cut short by a crash.
_ANY_LINE = re.compile(rb"^%b([\w:, .]*+)(\n|\Z)" % COMMENT.encode(), re.MULTILINE)
_SAID = re.compile(rb"\n%b: ([ -~]*)\r\n" % HEADER.encode(), re.IGNORECASE)
ABORT = Event(b"", is_error=True)
"""Tells the later stages that the engine has given the request up, which the events may not show."""


def ask_for_tokens(for_worker: WorkerRequest, worker: Worker) -> None:
    """Only of a worker whose plugin has passed its trial, and only for a stream."""
    asked = for_worker.asked
    if for_worker.for_plugin != b"resume":
        is_wanted = asked.stream and asked.dialect and for_worker.method == "POST" and not asked.in_background
        for_worker.for_plugin = b"report" if is_wanted and worker.ability.by == "tokens" else None
    if for_worker.for_plugin:
        for_worker.replace_headers((), b"accept-encoding")  # we must read this answer


class Tokens:
    """The first stage. It takes the plugin's comments out, so that no client sees them."""

    def __init__(self, dialect: Dialect | None, kept: Kept | None = None) -> None:
        """Without `kept`, it only counts them."""
        self._dialect, self._kept = dialect, kept
        self._saved, self._unsaved = bytearray(), bytearray()
        self._count = 0
        self.prompt: Prompt | None = None
        self.obstacle: str | None = None
        self.end: Literal["lost"] | None = None

    def take(self, events: list[Event]) -> list[Event]:
        passed = []
        for event in events:
            if self.end:
                break
            if event.data is not None:
                passed.append(event)
            elif output := _ONE_OUTPUT.fullmatch(event.raw):
                self._unsaved += output[1]
            else:
                passed += self._take_lines(event)
        if len(self._unsaved) > _BATCH_BYTES:
            self._save()
        return passed

    def release(self, now: float) -> list[Event]:
        return []

    @property
    def can_go_on(self) -> bool:
        return self.prompt is not None and self.obstacle is None

    @property
    def has_finished(self) -> bool:
        """Whether the latest output had a finish reason."""
        return not (self._unsaved or self._saved).endswith(b",\n")

    def saved(self) -> str:
        self._save()
        return self._saved.decode()

    def count(self) -> int:
        return self._count + self._unsaved.count(b",")

    def forget(self) -> None:
        self._kept, self._saved = None, bytearray()

    def count_if_cut(self, exchange: Exchange) -> None:
        """These two dialects tell their usage only at the end."""
        is_cut = exchange.outcome != "completed" or exchange.output_tokens is None
        if is_cut and self._dialect in ("messages", "responses") and self.prompt and not self.obstacle:
            exchange.input_tokens, exchange.output_tokens = self.prompt.tokens, self.count()
            exchange.is_counted_by_ids = True

    def _take_lines(self, event: Event) -> list[Event]:
        rest = _ANY_LINE.sub(b"", event.raw)
        if COMMENT.encode().startswith(last_line := rest.rpartition(b"\n")[2]):
            rest = rest.removesuffix(last_line)
        passed = [Event(rest, None, event.is_error, event.is_piece)] if rest else []
        for line, is_whole in _ANY_LINE.findall(event.raw):
            if not is_whole:
                continue
            if line.decode() in (ABORTED, FAILED):
                # What follows an abort would end a Responses stream as `completed`.
                self.end = "lost" if (self._dialect, line.decode()) == ("responses", ABORTED) else None
                passed.append(ABORT)
            elif obstacle := obstacle_in(line.decode()):
                self.obstacle = obstacle
            else:
                self._unsaved += line + b"\n"
                self._note_prompt(line)
        return passed

    def _note_prompt(self, line: bytes) -> None:
        try:
            self.prompt = self.prompt or Prompt.read(line.decode())
        except ObstacleError:
            self.obstacle = OBSTACLES["fault"]

    def _save(self) -> None:
        batch, self._unsaved = self._unsaved, bytearray()
        self._count += batch.count(b",")
        if self._kept and self._kept.add(len(batch)):
            self._saved += batch


class ByTokens:
    """The plugin checks the weights and the prompt itself, against the digest that it reported."""

    by: Literal["tokens"] = "tokens"
    needs_same_model = True

    def __init__(self, body: JsonBody, saved: str, splice: Splice) -> None:
        self._body, self._saved, self._splice = body, as_raw(saved), splice

    async def body_for(self, worker: Worker, for_worker: WorkerRequest) -> Pieces:
        ability = await worker.learn_ability()
        if ability.by is None:
            raise EndedError(NOT_ACCEPTED)
        if ability.by != "tokens":
            raise UnsupportedError(f"The next worker cannot go on from token ids. {ability.sentence}")
        return await self.body_for_url(worker.address, for_worker)

    async def body_for_url(self, url: Address, for_peer: WorkerRequest) -> Pieces:
        for_peer.for_plugin = b"resume"
        return self._body.encode({FIELD: self._saved})

    def check(self, head: Head) -> None:
        said = found[1].decode() if (found := _SAID.search(head.lines)) else ""
        if said == "unable changed":
            raise OtherAnswerError(OBSTACLES["changed"])
        if obstacle := obstacle_in(said):
            raise UnsupportedError(obstacle)
        # Without the plugin, the worker has begun a second answer.
        if said != "resumed" and head.status < 500 and head.status != 429:
            raise UnsupportedError(f"The worker that would go on did not take the token ids ({head.status}).")

    def splice(self, head: Head) -> Splice:
        return self._splice
