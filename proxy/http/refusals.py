"""Remembers our latest 503s, for nginx to fetch again.

nginx drops a 503 to try the next instance. If the rest are down, it can only get the answer by sending the
request again, which must not then wait in the queue or be logged a second time.
"""

from collections import OrderedDict

from proxy.exchange import Ending, Exchange, refusal

HEADER = "X-Tailrace-Once"
"""Its value is the same on each of nginx's tries of one request, and on no other request."""
MAX_REMEMBERED = 4096
_MAX_MARK_CHARACTERS = 64


class Refusals:
    def __init__(self) -> None:
        self._by_mark: OrderedDict[str, Ending] = OrderedDict()

    def note(self, mark: str, exchange: Exchange) -> None:
        reason, message = exchange.reason, exchange.message
        if (
            exchange.outcome == "rejected"
            and exchange.status == 503
            and reason
            and message
            and len(mark) <= _MAX_MARK_CHARACTERS
        ):
            self._by_mark[mark] = refusal(503, reason, message).ending
            if len(self._by_mark) > MAX_REMEMBERED:
                self._by_mark.popitem(last=False)

    def take(self, mark: str) -> Ending | None:
        return self._by_mark.pop(mark, None)
