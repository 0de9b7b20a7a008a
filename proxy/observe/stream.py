"""Reads an event stream: splits it, hands each event to the dialect, and finds its end."""

import re
from collections.abc import Sequence

from proxy.observe import repeat
from proxy.observe.chat import ChatReader
from proxy.observe.decoding import MalformedError, OversizedError, is_json
from proxy.observe.dialects import READERS, clues_in
from proxy.observe.findings import Rule
from proxy.observe.reader import Reader
from proxy.observe.rules import BAD_EVENT, DATA_AFTER_END
from proxy.observe.sse import DONE, Splitter
from proxy.observe.timing import Timing

# Streams whose events never repeat, such as those with logprobs, soon stop paying for the attempt.
_TRIES_TO_LEARN = 8
_FINISH_REASON = re.compile(rb'"finish_reason":\s*"\w')


class EventStream:
    """Passes each event of a streamed body to the dialect's reader, and notes where the answer ends."""

    __slots__ = (
        "_foreign",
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

    def feed(self, payloads: Sequence[bytes], times: Sequence[float]) -> None:
        at, count = 0, len(payloads)
        while at < count:
            known = self._repeat
            end = at + (known.run_length(payloads[at:]) if known else 0)
            if not (known and end > at + 1 and self._pass_over(known, payloads[at:end], times[at:end])):
                end = max(end, at + 1)
                for index in range(at, end):
                    self._feed_one(payloads[index], times[index])
            at = end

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

    def _feed_one(self, data: bytes, now: float) -> None:
        splitter, findings, known = self.splitter, self.reader.findings, self._repeat
        if known and (text := known.text_of(data)):
            findings.event, findings.offset = splitter.events + 1, splitter.offset
            splitter.pass_over(len(data))
            if known.follower:
                known.follower.add(text)
            self._timing.output(now)
            self._tries_left = _TRIES_TO_LEARN
        else:
            self._decode(data, now)

    def _decode(self, data: bytes, now: float) -> None:
        splitter = self.splitter
        alone, events, offset = splitter.between_events, splitter.events, splitter.offset
        self._now = now
        self._repeat = self.reader.piece = None
        splitter.feed(data, self)
        piece = self.reader.piece
        # At offset 0 there may be a BOM, which would not be one the second time.
        if piece and self._tries_left and alone and offset and splitter.events == events + 1:
            self._tries_left -= 1
            if self.reader.findings.offset == offset:
                self._repeat = repeat.learn(data, piece)

    def on_event(self, name: bytes, data: bytes) -> None:
        is_done = data[:1] != b"{" and data.strip() == DONE
        if self.end_at is not None:
            if self.saw_done or not is_done:
                self.reader.findings.fire(DATA_AFTER_END)
        elif not is_done:
            self._read(name, data)
        self.saw_done |= is_done
        if self.end_at is None and (is_done or self.reader.ended):
            self.end_at = self.reader.findings.offset
            self._run_end_rules()

    def on_error_field(self, value: bytes) -> None:
        if self.end_at is None:
            self.reader.fail(value)

    def end(self, *, clean: bool, saved: bool) -> None:
        """Only a saved file can have lost its last blank line to an editor."""
        if not (clean or saved):
            return
        self._repeat = None
        inside = self.splitter.end(self, lambda data: data.strip() == DONE or (saved and is_json(data)))
        if inside and clean:
            self.reader.findings.fire(BAD_EVENT, "The stream ends inside an event.")
        if clean and self.end_at is None:
            self.reader.findings.event = self.splitter.events
            self._run_end_rules()

    def _read(self, name: bytes, data: bytes) -> None:
        if self._undecided:
            self._sniff(data)
        reader = self.reader
        if name == b"error":
            self.on_error_field(data)
            return
        try:
            if reader.event(name, data):
                self._timing.output(self._now)
        except OversizedError:
            reader.findings.skipped_events = True
        except MalformedError:
            # In chat and completions every named event is of an unknown type, which is allowed.
            if name in (b"", b"message") or (reader.names_events and name != b"ping"):
                reader.findings.fire(BAD_EVENT)
                # One odd field must not get an answer cut that its client can see to be finished.
                reader.findings.skipped_events |= bool(_FINISH_REASON.search(data)) and is_json(data)

    def _sniff(self, data: bytes) -> None:
        """Some providers open with an event that fits every dialect, so the first telling one decides."""
        clues = clues_in(data)
        if clues is None:
            self._unreadable_at = self._unreadable_at or self.reader.findings.place
            self._foreign |= not data.startswith(b"{")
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

    def _run_end_rules(self) -> None:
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
