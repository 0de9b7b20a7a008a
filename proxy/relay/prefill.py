"""The prefill hand-off: a one-token request to another worker, whose KV blocks ours then pulls."""

import asyncio
from dataclasses import replace
from time import monotonic

import structlog

from proxy.exchange import CLIENT_STALL, EndedError, Ending, Exchange, refusal
from proxy.gate.bodies import Body, BodyBudget
from proxy.gate.transfer_params import might_name_remote_host, names_remote_host
from proxy.observe.observer import http_error_reason
from proxy.observe.reader import read_error
from proxy.relay import headers, prefill_bodies
from proxy.relay.request import WorkerRequest
from proxy.relay.sink import Sink
from proxy.relay.whole_reply import WholeReply
from proxy.runtime.address import TcpAddress
from proxy.runtime.allow_list import allowed_target
from proxy.settings import PREFIX, Settings

log = structlog.get_logger()

HEADER = b"x-prefiller-host-port"
_ROUTES = ("/v1/chat/completions", "/v1/completions")


class _PrefillError(Exception):
    """Its text completes "The prefill worker ...", and quotes nothing that it sent."""


class Handoff:
    def __init__(self, settings: Settings, budget: BodyBudget) -> None:
        self._allowed = settings.prefill_allow
        self._timeout_s = settings.prefill_timeout_s
        self._falls_back = settings.prefill_on_failure == "local"
        self._stall_timeout_s = settings.client_stall_timeout_s
        self._budget = budget

    async def screen(self, exchange: Exchange, request: WorkerRequest, body: Body) -> TcpAddress | None:
        """Takes the header out of the request, and returns the prefill worker that it names."""
        named = (headers.value_of(request.headers, HEADER) or b"").partition(b",")[0].strip()
        request.headers = headers.without(request.headers, HEADER)
        if might_name_remote_host(body.data) and await asyncio.to_thread(names_remote_host, body.data):
            raise refusal(
                403,
                "prefill_denied",
                "kv_transfer_params may not name a remote host or ask for a remote prefill, and a body that "
                "could hold it may not be too large or deep to check. Leave it out, and name the prefill "
                f"worker in the {HEADER.decode()} header.",
            )
        if not named or request.method != "POST" or exchange.route not in _ROUTES:
            return None
        target = allowed_target(self._allowed, named.decode("latin-1"))
        if target is None:
            raise refusal(
                403,
                "prefill_denied",
                f"{HEADER.decode()} must be a host:port that {PREFIX}PREFILL_ALLOW lists.",
            )
        exchange.prefill_target = str(address := TcpAddress(*target))
        return address

    async def run(
        self, target: TcpAddress, exchange: Exchange, request: WorkerRequest, body: Body, sink: Sink
    ) -> bool:
        """Readies `body` for our worker. Returns False if the client has had its answer instead."""
        fields = prefill_bodies.read_fields(body.data)
        if fields is None or not prefill_bodies.can_split(request.read(exchange, body.data), fields):
            exchange.prefill = "skipped"
            return True
        try:
            reply = await self._ask(target, exchange, request, fields)
            status = reply.head.status if reply.head else 0
            if 400 <= status < 500:
                await _pass_on(reply, exchange, sink, self._stall_timeout_s)
                return False
            if not 200 <= status < 300:
                raise _PrefillError(f"answered {status}")
            params = prefill_bodies.transfer_params(bytes(reply.body))
            if params is None:
                raise _PrefillError("gave an error, or no usable kv_transfer_params, inside a 200")
        except _PrefillError as error:
            exchange.prefill = "fell_back" if self._falls_back else "failed"
            message = f"The prefill worker {error}."
            log.warning(
                f"prefill_{exchange.prefill}",
                request_id=exchange.request_id,
                target=str(target),
                message=message,
            )
            if self._falls_back:
                return True
            raise EndedError(
                Ending("failed", "prefill_failed", 502, f"{message} Send the request again.")
            ) from None
        exchange.prefill = "handed_off"
        body.replace(prefill_bodies.decode_body(fields, params))
        return True

    async def _ask(
        self, target: TcpAddress, exchange: Exchange, request: WorkerRequest, fields: prefill_bodies.Fields
    ) -> WholeReply:
        # We read this answer ourselves, so it must not be compressed.
        request = replace(request, headers=headers.without(request.headers, b"accept-encoding"))
        copy, reply = Body(self._budget), WholeReply()
        copy.replace(prefill_bodies.prefill_body(fields))
        exchange.prefill, began_at = "unfinished", monotonic()
        try:
            async with asyncio.timeout(self._timeout_s):
                whole = await reply.fetch(
                    target, request.head(exchange.request_id, len(copy.data)), copy.data
                )
        except TimeoutError:
            raise _PrefillError(f"did not answer within {PREFIX}PREFILL_TIMEOUT") from None
        except EndedError:
            raise _PrefillError("could not be reached") from None
        finally:
            copy.release()
            exchange.prefill_s = monotonic() - began_at
        if not whole:
            raise _PrefillError("broke off without a whole answer")
        return reply


async def _pass_on(reply: WholeReply, exchange: Exchange, sink: Sink, timeout_s: float) -> None:
    """Our worker would refuse the same request in the same way."""
    if reply.head is None:
        return
    error, status = read_error(bytes(reply.body)), reply.head.status
    exchange.prefill, exchange.status, exchange.bytes_out = "refused", status, len(reply.body)
    exchange.error_type, exchange.error_code = error.type, error.code
    sink.start(reply.head)
    if reply.body:
        sink.write(bytes(reply.body))
    sink.end(())
    try:
        async with asyncio.timeout(timeout_s):
            await sink.flushed()
    except TimeoutError:
        raise EndedError(CLIENT_STALL) from None
    exchange.outcome, exchange.reason = "http_error", http_error_reason(status)
