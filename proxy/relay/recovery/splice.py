"""Rewrites a second attempt's events, so that with the first one's they make one answer. No I/O."""

import json
from typing import Any

import msgspec

from proxy.observe.sse import DONE
from proxy.relay.events import blocks_of, event_of, fields_of
from proxy.relay.recovery.guard import reports_failure
from proxy.relay.recovery.original import Original
from proxy.relay.recovery.proof import Seam
from proxy.relay.recovery.transcript import Identity, Transcript, has_reasoning

Json = dict[str, Any]


class MismatchError(Exception):
    """Its text says why the second attempt's answer does not go on from the client's."""


class Splice:
    """The client has `text`. The worker was given `given` of it, and must first make the rest again."""

    def __init__(self, original: Original, transcript: Transcript, given: str, seam: Seam) -> None:
        text = transcript.text.decode()
        self._identity = transcript.identity or Identity()
        self._has_role, self._has_text = transcript.has_role, bool(text)
        self._seam = seam
        self._overlap = text[len(given) - seam.trimmed_characters :]
        self._is_chat = original.is_chat
        self._wants_usage = original.wants_usage
        self._includes_stop = original.flag("include_stop_str_in_output")
        max_tokens = original.max_tokens(seam.generated_tokens)
        self._is_at_limit = bool(given) and max_tokens is not None and max_tokens <= seam.generated_tokens
        # Until min_tokens is reached, vLLM lets a stop string pass.
        self._stops = original.stops if seam.generated_tokens >= (original.number("min_tokens") or 0) else []
        self._reach = max(map(len, self._stops), default=1) - 1
        self._tail = text[-self._reach :] if self._reach and given else ""
        """The end of the client's text, in which a stop string may begin that the worker cannot see."""
        self._held = ""
        self._tokens = 0
        self.has_usage = False
        """The worker has sent one."""
        self.has_ended = False
        """The answer is whole, though the worker would go on."""

    def rewrite(self, events: bytes) -> bytes:
        """Raises MismatchError, before any text that is in doubt."""
        rewritten = []
        for block in blocks_of(events):
            data = fields_of(block).get(b"data")
            if self.has_ended:
                break
            # An aborted choice can carry text, so it is rewritten like any other.
            if data is None or data.strip() == DONE or (b'"choices"' not in data and reports_failure(block)):
                rewritten.append(block)
                continue
            try:
                rewritten.append(self._rewrite(json.loads(data)))
            except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
                raise MismatchError("An event of the second attempt could not be read.") from None
        return b"".join(rewritten)

    def _rewrite(self, chunk: Json) -> bytes:
        if chunk.get("model") and self._identity.model not in (None, chunk["model"]):
            raise MismatchError("The second attempt was answered by another model.")
        if usage := chunk.get("usage"):
            self.has_usage = True
            self._correct(usage)
        if not chunk["choices"]:
            return self._event(chunk)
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
            if found := self._stop_across_seam():
                return self._end(found[0] if self._includes_stop else "", "stop", found[1])
            if len(self._held) >= self._reach or reason or holder.get("tool_calls"):
                text, self._tail = self._held, ""
        if text != made:
            holder[key] = text
        is_spent = (has_role or made) and not text and not reason and not holder.get("tool_calls")
        return b"" if is_spent and not has_reasoning(holder) else self._event(chunk)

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

    def _stop_across_seam(self) -> tuple[str, str] | None:
        """The new text up to the end of the first such stop string, and that string."""
        seam_at, window = len(self._tail), self._tail + self._held
        starts = ((window.find(stop, max(0, seam_at - len(stop) + 1)), stop) for stop in self._stops)
        first = min(((at + len(stop), stop) for at, stop in starts if 0 <= at < seam_at), default=None)
        return (window[seam_at : first[0]], first[1]) if first else None

    def _correct(self, usage: Json) -> None:
        moved = self._seam.generated_tokens
        if usage.get("prompt_tokens") is not None:
            usage["prompt_tokens"] -= moved
        if usage.get("completion_tokens") is not None:
            usage["completion_tokens"] += moved
        details = usage.get("prompt_tokens_details")
        if details and details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])

    def _end(self, text: str, reason: str, stop: str | None) -> bytes:
        self.has_ended = True
        output = {"delta": {"content": text}} if self._is_chat else {"text": text}
        choice = {"index": 0, **output, "logprobs": None, "finish_reason": reason, "stop_reason": stop}
        identity = msgspec.structs.asdict(self._identity)
        events = self._event(identity | {"choices": [choice]})
        if self._wants_usage:
            given, made = self._seam.prompt_tokens, self._seam.generated_tokens + self._tokens
            usage = {"prompt_tokens": given, "total_tokens": given + made, "completion_tokens": made}
            events += self._event(identity | {"choices": [], "usage": usage})
        return events + event_of(DONE)

    def _event(self, chunk: Json) -> bytes:
        for name in ("id", "created"):
            if (value := getattr(self._identity, name)) is not None:
                chunk[name] = value
        # `json`, since logprobs can hold -Infinity, which msgspec neither reads nor writes.
        return event_of(json.dumps(chunk, separators=(",", ":")).encode())
