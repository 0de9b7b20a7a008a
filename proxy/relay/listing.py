"""The live requests, as an operator sees, finds and picks them."""

import os
from collections import Counter
from time import monotonic
from typing import Any

import msgspec

from proxy.exchange import OPERATOR, Exchange
from proxy.relay.relay import Relay
from proxy.relay.request import Request

MAX_LISTED = 500
_MAX_FOUND = 50


class Listing(msgspec.Struct):
    live: int
    callers: list[tuple[str | None, int]]
    """Those with the most requests."""
    requests: list[dict[str, Any]]
    """The oldest."""
    queued: dict[str, int] = {}
    """By caller."""

    def join(self, others: list["Listing"]) -> "Listing":
        parts, callers, queued = [*others, self], Counter[str | None](), Counter[str]()
        for part in parts:
            callers.update(dict(part.callers))
            queued.update(part.queued)
        requests = sorted((row for part in parts for row in part.requests), key=lambda row: -row["age_s"])
        return Listing(
            sum(part.live for part in parts),
            callers.most_common(MAX_LISTED),
            requests[:MAX_LISTED],
            dict(queued.most_common(MAX_LISTED)),
        )


class Found(msgspec.Struct):
    """A live request's record so far, and its row in the listing."""

    exchange: Exchange
    row: dict[str, Any]


class Selection(msgspec.Struct):
    """The live requests that fit all that is given. Clients choose their ids, so several may share one."""

    request_id: str | None = None
    client: str | None = None
    key: str | None = None

    def fits(self, exchange: Exchange) -> bool:
        return (
            exchange.reported
            and self.request_id in (None, exchange.request_id)
            and self.client in (None, exchange.caller)
            and (self.key is None or self.key == _key(exchange))
        )


def list_requests(relay: Relay, client: str | None) -> Listing:
    live, now = [request for request in relay if request.exchange.reported], monotonic()
    callers = Counter(_caller(request.exchange) for request in live)
    queued = Counter(request.exchange.caller for request in live if request.phase == "queued")
    listed = live if client is None else [request for request in live if _caller(request.exchange) == client]
    rows = [_describe(request, now) for request in listed[:MAX_LISTED]]
    return Listing(len(live), callers.most_common(MAX_LISTED), rows, dict(queued.most_common(MAX_LISTED)))


def find_requests(relay: Relay, wanted: str) -> list[Found]:
    def has_id(request: Request) -> bool:
        answers = request.response and request.response.response_id
        return request.exchange.reported and wanted in (request.exchange.request_id, answers)

    return [_so_far(request, monotonic()) for request in list(filter(has_id, relay))[:_MAX_FOUND]]


def cancel_requests(relay: Relay, selection: Selection) -> int:
    selected = [request for request in relay if selection.fits(request.exchange)]
    for request in selected:
        request.end(OPERATOR)
    return len(selected)


def _caller(exchange: Exchange) -> str | None:
    return exchange.caller or None


def _key(exchange: Exchange) -> str:
    """No other request has it, in this relay or in any other."""
    return f"{os.getpid()}-{exchange.started_at * 1e9:.0f}"


def _describe(request: Request, now: float) -> dict[str, object]:
    exchange, response = request.exchange, request.response
    events = response.events if response else None
    return {
        "key": _key(exchange),
        "request_id": exchange.request_id,
        "client": _caller(exchange),
        "protocol": exchange.protocol,
        "path": exchange.path,
        "model": exchange.model,
        "age_s": round(now - exchange.started_at, 3),
        "waiting_for": request.waiting_for,
        "bytes_out": response.bytes_out if response else 0,
        "events": events,
        "silent_s": round(max(0, now - response.heard_at), 3) if response and events else None,
    }


def _so_far(request: Request, now: float) -> Found:
    exchange, row = request.exchange, _describe(request, now)
    copy = msgspec.structs.replace(
        exchange, duration_s=now - exchange.started_at, bytes_in=request.body.received_bytes
    )
    if response := request.response:
        copy.response_id, copy.ttft_s = response.response_id, response.ttft_s
        copy.events, copy.bytes_out = response.events, response.bytes_out
    return Found(copy, row)
