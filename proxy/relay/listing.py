"""The live requests, as /status shows them."""

from collections import Counter
from time import monotonic
from typing import Any

import msgspec

from proxy.exchange import Exchange
from proxy.relay.relay import Relay
from proxy.relay.request import Request

MAX_LISTED = 500


class Listing(msgspec.Struct):
    live: int
    callers: list[tuple[str | None, int]]
    """Those with the most requests."""
    requests: list[dict[str, Any]]
    """The oldest."""

    def join(self, others: list["Listing"]) -> "Listing":
        parts, callers = [*others, self], Counter[str | None]()
        for part in parts:
            callers.update(dict(part.callers))
        requests = sorted((row for part in parts for row in part.requests), key=lambda row: -row["age_s"])
        return Listing(
            sum(part.live for part in parts), callers.most_common(MAX_LISTED), requests[:MAX_LISTED]
        )


def list_requests(relay: Relay, client: str | None) -> Listing:
    live, now = [request for request in relay if request.exchange.reported], monotonic()
    callers = Counter(_caller(request.exchange) for request in live)
    listed = live if client is None else [request for request in live if _caller(request.exchange) == client]
    rows = [_describe(request, now) for request in listed[:MAX_LISTED]]
    return Listing(len(live), callers.most_common(MAX_LISTED), rows)


def _caller(exchange: Exchange) -> str | None:
    return exchange.caller or None


def _describe(request: Request, now: float) -> dict[str, object]:
    exchange = request.exchange
    return {
        "request_id": exchange.request_id,
        "client": _caller(exchange),
        "protocol": exchange.protocol,
        "path": exchange.path,
        "model": exchange.model,
        "age_s": round(now - exchange.started_at, 3),
        "waiting_for": request.waiting_for,
        "bytes_out": request.response.bytes_out if request.response else 0,
    }
