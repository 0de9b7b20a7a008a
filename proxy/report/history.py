"""What /status shows of finished requests: their totals, and the latest failures."""

from collections import Counter, deque
from time import monotonic, time

import msgspec

from proxy.exchange import Exchange
from proxy.observe.observer import RULES
from proxy.report.log import request_fields

_FAILURES = 50


class Recent(msgspec.Struct):
    """A history on its way from an old relay to the leading one."""

    outcomes: dict[str, int]
    first_tokens: int
    first_token_s: float
    failures: list[tuple[float, Exchange]]


class History:
    def __init__(self) -> None:
        self._failures: deque[tuple[float, Exchange]] = deque(maxlen=_FAILURES)
        self._clear()

    def note(self, exchange: Exchange) -> None:
        self._outcomes[exchange.outcome or ""] += 1
        if exchange.ttft_s is not None:
            self._first_tokens += 1
            self._first_token_s += exchange.ttft_s
        if exchange.findings or (exchange.outcome != "completed" and exchange.reason != "client_closed"):
            self._failures.append((time(), exchange))

    def take(self) -> Recent:
        """All since the last call."""
        recent = Recent(dict(self._outcomes), self._first_tokens, self._first_token_s, list(self._failures))
        self._clear()
        return recent

    def add(self, recent: Recent) -> None:
        self._outcomes.update(recent.outcomes)
        self._first_tokens += recent.first_tokens
        self._first_token_s += recent.first_token_s
        in_order = sorted([*self._failures, *recent.failures], key=lambda failure: failure[0])
        self._failures = deque(in_order, maxlen=_FAILURES)

    def describe(self) -> dict[str, object]:
        return {
            "recent_failures": [
                {"at": at, "message": done.message} | request_fields(done)
                for at, done in reversed(self._failures)
            ],
            "explanations": {
                name: {"meaning": rule.meaning, "cause": rule.cause, "fix": rule.fix}
                for _, done in self._failures
                for name in done.findings or ()
                if (rule := RULES.get(name))  # another release may have found it
            },
            "totals": {
                "at": monotonic(),
                "outcomes": dict(self._outcomes),
                "first_tokens": self._first_tokens,
                "first_token_s": self._first_token_s,
            },
        }

    def _clear(self) -> None:
        self._outcomes = Counter[str]()
        self._first_tokens, self._first_token_s = 0, 0.0
        self._failures.clear()
