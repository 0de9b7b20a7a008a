"""Reads an event stream: splits it, hands each event to the dialect, and finds its end."""

import re
from collections.abc import Sequence

from proxy.observe import repeat
from proxy.observe.budget import Work
from proxy.observe.chat import ChatReader
from proxy.observe.decoding import WINDOW_BYTES, JsonBytes, MalformedError, OversizedError, is_json, prepare
from proxy.observe.dialects import READERS, clues_in
from proxy.observe.findings import Rule
from proxy.observe.reader import Reader, follow
from proxy.observe.rules import BAD_EVENT, DATA_AFTER_END
from proxy.observe.sse import DONE, Splitter
from proxy.observe.timing import Timing

# Streams whose events never repeat, such as those with logprobs, soon stop paying for the attempt.
_TRIES_TO_LEARN = 8
_LONGEST_RUN = 64
_FINISH_REASON = re.compile(rb'"finish_reason":\s*"\w')


class EventStream:
    """Passes each event of a streamed body to the dialect's reader, and notes where the answer ends."""

    __slots__ = (
        "_foreign",
        "_found",
        "_now",
        "_repeat",
        "_timing",
        "_tries_left",
        "_undecided",
        "_unreadable_at",
        "end_at",
        "end_rules",
        "reader",
        "saw_done",
        "splitter",
    )

    def __init__(self, reader: Reader, timing: Timing) -> None:
        self.reader = reader
        self.splitter = Splitter(reader.findings, reader.allowance)
        self._timing = timing
        self._now = 0.0
        self._found: list[tuple[bytes | None, bytes]] = []
        """What the splitter has just given: an event's name and data, or None and an `error` field."""
        self._repeat: repeat.Repeat | None = None
        self._tries_left = _TRIES_TO_LEARN
        self._undecided = reader.asked.any_dialect
        self._foreign = False
        self._unreadable_at: tuple[int, int] | None = None
        self.saw_done = False
        self.end_at: int | None = None
        """The offset of the terminal event."""
        self.end_rules: set[Rule] = set()
        """What was found missing at the end. It holds only if the client got that far."""

    @property
    def could_end_here(self) -> bool:
        return self.splitter.between_events or self.end_at is not None or self.reader.finished

    def feed(self, payloads: Sequence[bytes], times: Sequence[float]) -> Work[None]:
        splitter, at = self.splitter, 0
        while at < len(payloads):
            known = self._repeat
            end = at + (known.run_length(payloads[at : at + _LONGEST_RUN]) if known else 0)
            if known and end > at + 1 and self._pass_over(known, payloads[at:end], times[at:end]):
                at = end
                yield 0
                continue
            start, at = at, max(end, at + 1)
            for index in range(start, at):
                data, self._now = payloads[index], times[index]
                if self._repeat and self._pass_over_one(self._repeat, data):
                    yield 0
                    continue
                self._repeat = self.reader.piece = None
                if splitter.take_lone_event(data, self):
                    yield from self._read(*self._found.pop())
                    self._learn(data)
                else:
                    yield from self._split(data)

    def _pass_over(self, known: repeat.Repeat, payloads: Sequence[bytes], times: Sequence[float]) -> bool:
        """Takes all of these at once, if each is the known event again."""
        splitter, findings = self.splitter, self.reader.findings
        text, follower = known.text_of_all(payloads), known.follower
        if not text or (follower and not follower.takes_at_once(text)) or not self._timing.output_all(times):
            return False
        if follower:
            follower.add(text)
        splitter.pass_over(sum(map(len, payloads)), len(payloads))
        findings.event, findings.offset = splitter.events, splitter.offset - len(payloads[-1])
        self._tries_left = _TRIES_TO_LEARN
        return True

    def _pass_over_one(self, known: repeat.Repeat, data: bytes) -> bool:
        splitter, findings = self.splitter, self.reader.findings
        if not (text := known.text_of(data)):
            return False
        findings.event, findings.offset = splitter.events + 1, splitter.offset
        splitter.pass_over(len(data))
        if known.follower:
            known.follower.add(text)
        self._timing.output(self._now)
        self._tries_left = _TRIES_TO_LEARN
        return True

    def _learn(self, event: bytes) -> None:
        if self.reader.piece and self._tries_left:
            self._tries_left -= 1
            self._repeat = repeat.learn(event, self.reader.piece)

    def _split(self, data: bytes) -> Work[None]:
        """The splitter cannot be put off, so it must never get past an event that has yet to be read."""
        *events, rest = data.split(b"\n\n")
        parts = [event + b"\n\n" for event in events] + ([rest] if rest else [])
        if len(parts) > 1:
            yield from self.feed(parts, [self._now] * len(parts))
            return
        splitter, offset, count = self.splitter, self.splitter.offset, self.splitter.events
        # At offset 0 there may be a BOM, which would not be one the second time.
        is_alone = splitter.between_events and offset > 0
        for line in data.splitlines(keepends=True):
            splitter.feed(line, self)
            yield len(line)
            if self._found:
                yield from self._read(*self._found.pop())
        if is_alone and splitter.events == count + 1 and self.reader.findings.offset == offset:
            self._learn(data)

    def on_event(self, name: bytes, data: bytes) -> None:
        self._found.append((name, data))

    def on_error_field(self, value: bytes) -> None:
        self._found.append((None, value))

    def end(self, *, clean: bool, saved: bool) -> Work[None]:
        """Only a saved file can have lost its last blank line to an editor."""
        if not (clean or saved):
            return
        self._repeat = None
        inside = self.splitter.end(self, lambda data: data.strip() == DONE or (saved and is_json(data)))
        while self._found:
            yield from self._read(*self._found.pop(0))
        if inside and clean:
            self.reader.findings.fire(BAD_EVENT, "The stream ends inside an event.")
        if clean and self.end_at is None:
            self.reader.findings.event = self.splitter.events
            self._run_end_rules()

    def _read(self, name: bytes | None, written: bytes) -> Work[None]:
        findings = self.reader.findings
        if self.end_at is not None or (written[:1] != b"{" and written.strip() == DONE and name is not None):
            self._read_at_end(name, written)
            return
        data: JsonBytes = written
        try:
            if len(written) > WINDOW_BYTES:
                data = yield from prepare(written)
            if self._undecided and name is not None:
                yield from self._sniff(data, is_object=written.startswith(b"{"))
            if name is None or name == b"error":
                self.reader.fail(data)
            elif (yield from follow(self.reader.event(name, data))):
                self._timing.output(self._now)
        except OversizedError:
            findings.skipped_events = True
            if name in (None, b"error"):
                self.reader.fail(b"")
        except MalformedError:
            yield len(written)
            # In chat and completions every named event is of an unknown type, which is allowed.
            if name in (b"", b"message") or (self.reader.names_events and name != b"ping"):
                findings.fire(BAD_EVENT)
                # One odd field must not get an answer cut that its client can see to be finished.
                findings.skipped_events |= bool(_FINISH_REASON.search(written)) and is_json(data)
        if self.reader.ended:
            self._run_end_rules(at=findings.offset)

    def _read_at_end(self, name: bytes | None, data: bytes) -> None:
        """For `[DONE]`, and for whatever follows the terminal event."""
        is_done = data.strip() == DONE
        if self.end_at is None:
            self.saw_done = True
            self._run_end_rules(at=self.reader.findings.offset)
        elif name is not None:
            if self.saw_done or not is_done:
                self.reader.findings.fire(DATA_AFTER_END)
            self.saw_done |= is_done

    def _sniff(self, data: JsonBytes, *, is_object: bool) -> Work[None]:
        """Some providers open with an event that fits every dialect, so the first telling one decides."""
        clues = clues_in(data)
        yield len(data)
        if clues is None:
            self._unreadable_at = self._unreadable_at or self.reader.findings.place
            self._foreign |= not is_object
        elif clues.is_speech:
            self._undecided = False
        elif clues.dialect:
            self._settle_on(READERS[clues.dialect])
        elif not self.reader.check_error(clues, data):
            self._foreign |= clues.choices is None and clues.type != "ping"

    def _settle_on(self, kind: type[Reader]) -> None:
        before = self.reader
        self.reader = kind(before.asked, before.findings, before.allowance)
        self.reader.error = before.error
        self._undecided = False
        if self._unreadable_at:
            before.findings.fire(BAD_EVENT, place=self._unreadable_at)

    def _run_end_rules(self, at: int | None = None) -> None:
        self.end_at = at
        self.reader.cut()
        if self.reader.error or self.reader.aborted:
            return
        if self._undecided and not self._foreign:
            # It stopped before it said anything, which is unfinished in every dialect.
            self._settle_on(ChatReader)
            self.reader.dialect = None
        found = self.reader.findings.found
        earlier = set(found)
        self.reader.end(streamed=True, saw_done=self.saw_done)
        self.end_rules = found.keys() - earlier
