"""The stage on a second attempt that makes only the rest of a text. It mends the join and the usage."""

import json
from typing import Any, Literal

import msgspec

from proxy.observe.sse import DONE
from proxy.relay.events import MAX_HELD_BYTES, Event
from proxy.relay.recovery.signs import reports_failure
from proxy.relay.recovery.text.continuation import Continuation
from proxy.relay.recovery.text.proof import Join
from proxy.relay.recovery.text.reading import Identity, SentText, has_reasoning
from proxy.relay.recovery.way import MismatchError

Json = dict[str, Any]


class TextSplice:
    """The client has `text`. The worker was given `given` of it, and must first make the rest again."""

    def __init__(self, continuation: Continuation, had: SentText, given: str, join: Join) -> None:
        text = had.encoded.decode()
        self._identity = had.identity or Identity()
        self._has_role, self._has_text = had.has_role, bool(text)
        self._join = join
        self._overlap = text[len(given) - join.trimmed_characters :]
        self._is_chat = continuation.is_chat
        self._wants_usage = continuation.wants_usage
        self._includes_stop = continuation.flag("include_stop_str_in_output")
        max_tokens = continuation.max_tokens(join.generated_tokens)
        self._is_at_limit = bool(given) and max_tokens is not None and max_tokens <= join.generated_tokens
        # Until min_tokens is reached, vLLM lets a stop string pass.
        self._stops = (
            continuation.stops if join.generated_tokens >= (continuation.number("min_tokens") or 0) else []
        )
        self._reach = max(map(len, self._stops), default=1) - 1
        self._tail = text[-self._reach :] if self._reach and given else ""
        """The end of the client's text, in which a stop string may begin that the worker cannot see."""
        self._held = ""
        self._tokens = 0
        self.has_usage = False
        """The worker has sent one."""
        self.end: Literal["whole", "lost"] | None = None
        self.problem: str | None = None

    def take(self, events: list[Event]) -> list[Event]:
        rewritten: list[Event] = []
        for event in events:
            try:
                rewritten += () if self.end else self._take_one(event)
            except MismatchError as mismatch:
                self.end, self.problem = "lost", str(mismatch)
        return rewritten

    def release(self, now: float) -> list[Event]:
        return []

    def _take_one(self, event: Event) -> list[Event]:
        if event.is_piece:
            if len(event.raw) > MAX_HELD_BYTES:
                raise MismatchError("An event of the second attempt is too large to rewrite.")
            return []
        data = event.data
        # An aborted choice can carry text, so it is rewritten like any other.
        if (
            data is None
            or event.is_done
            or (b'"choices"' not in data and (event.is_error or reports_failure(data)))
        ):
            return [event]
        try:
            return self._rewrite(json.loads(data))
        except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
            raise MismatchError("An event of the second attempt could not be read.") from None

    def _rewrite(self, chunk: Json) -> list[Event]:
        if chunk.get("model") and self._identity.model not in (None, chunk["model"]):
            raise MismatchError("The second attempt was answered by another model.")
        if usage := chunk.get("usage"):
            self.has_usage = True
            self._correct(usage)
        if not chunk["choices"]:
            return [self._event(chunk)]
        if self._is_at_limit:
            return self._end("", "length", None)
        [choice] = chunk["choices"]
        holder, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
        if self._has_text and has_reasoning(holder):
            raise MismatchError("The worker took the rest of the text for reasoning.")
        has_role = self._has_role and holder.pop("role", None)
        made, reason = holder.get(key) or "", choice.get("finish_reason")
        self._tokens += bool(made)
        text = self._past_overlap(made, reason)
        if self._tail:
            self._held, text = self._held + text, ""
            if found := self._stop_across_join():
                return self._end(found[0] if self._includes_stop else "", "stop", found[1])
            if len(self._held) >= self._reach or reason or holder.get("tool_calls"):
                text, self._tail = self._held, ""
        if text != made:
            holder[key] = text
        is_spent = (has_role or made) and not text and not reason and not holder.get("tool_calls")
        return [] if is_spent and not has_reasoning(holder) else [self._event(chunk)]

    def _past_overlap(self, made: str, reason: str | None) -> str:
        overlap = self._overlap
        if not overlap:
            return made
        self._overlap = overlap[len(made) :]
        is_cut_by_stop = any(stop.startswith(self._overlap) for stop in self._stops)
        ends_early = self._overlap and reason not in (None, "", "length") and not is_cut_by_stop
        if ends_early or not overlap.startswith(made[: len(overlap)]):
            raise MismatchError("The worker did not make the end of the client's text again.")
        return made[len(overlap) :]

    def _stop_across_join(self) -> tuple[str, str] | None:
        """The new text up to the end of the first such stop string, and that string."""
        join_at, window = len(self._tail), self._tail + self._held
        starts = ((window.find(stop, max(0, join_at - len(stop) + 1)), stop) for stop in self._stops)
        first = min(((at + len(stop), stop) for at, stop in starts if 0 <= at < join_at), default=None)
        return (window[join_at : first[0]], first[1]) if first else None

    def _correct(self, usage: Json) -> None:
        moved = self._join.generated_tokens
        if usage.get("prompt_tokens") is not None:
            usage["prompt_tokens"] -= moved
        if usage.get("completion_tokens") is not None:
            usage["completion_tokens"] += moved
        details = usage.get("prompt_tokens_details")
        if details and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])

    def _end(self, text: str, reason: str, stop: str | None) -> list[Event]:
        """The answer is whole, though the worker would go on."""
        self.end = "whole"
        output = {"delta": {"content": text}} if self._is_chat else {"text": text}
        choice = {"index": 0, **output, "logprobs": None, "finish_reason": reason, "stop_reason": stop}
        identity = msgspec.structs.asdict(self._identity)
        events = [self._event(identity | {"choices": [choice]})]
        if self._wants_usage:
            given, made = self._join.prompt_tokens, self._join.generated_tokens + self._tokens
            usage = {"prompt_tokens": given, "total_tokens": given + made, "completion_tokens": made}
            events.append(self._event(identity | {"choices": [], "usage": usage}))
        return [*events, Event.of(DONE)]

    def _event(self, chunk: Json) -> Event:
        for name in ("id", "created"):
            if (value := getattr(self._identity, name)) is not None:
                chunk[name] = value
        # `json`, since logprobs can hold -Infinity, which msgspec neither reads nor writes.
        return Event.of(json.dumps(chunk, separators=(",", ":")).encode())
