"""The prefill hand-off: a one-token request to another worker, whose KV blocks ours then pulls."""

import asyncio
import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import structlog

from proxy.exchange import PREFILL_FAILED, EndedError, Exchange, refusal
from proxy.gate.bodies import Body, BodyBudget
from proxy.gate.transfer_params import PEER_IN_ID, might_name_remote_host, names_remote_host
from proxy.relay import headers, prefill_bodies
from proxy.relay.fields import Fields, read_fields
from proxy.relay.request import Request
from proxy.relay.response_reader import Parts
from proxy.relay.whole_reply import WholeReply
from proxy.relay.worker_request import WorkerRequest
from proxy.runtime.address import TcpAddress
from proxy.runtime.allow_list import allowed_target
from proxy.runtime.deadline import Deadline
from proxy.settings import PREFIX, Settings

log = structlog.get_logger()

HEADER = b"x-prefiller-host-port"
_ROUTES = ("/v1/chat/completions", "/v1/completions")
_QUICK_BODY_BYTES = 256 * 1024


def _names_peer(body: bytearray) -> bool:
    return might_name_remote_host(body) and names_remote_host(body)


class _PrefillError(Exception):
    """Its text completes "The prefill worker ...", and quotes nothing that it sent."""


class Handoff:
    """Sends a request's prompt to the prefill worker that its header names."""

    def __init__(self, settings: Settings, budget: BodyBudget, lost_s: Callable[[], float]) -> None:
        self._allowed = settings.prefill_allow
        self._timeout_s = settings.prefill_timeout_s
        self._falls_back = settings.prefill_on_failure == "local"
        self._budget = budget
        self._lost_s = lost_s
        # One body at a time, since no budget counts the memory that parsing takes.
        self._screener = ThreadPoolExecutor(1, "screen")

    async def screen(self, request: Request, for_worker: WorkerRequest) -> TcpAddress | None:
        """Takes the header out of the request, and returns the prefill worker that it names."""
        exchange, body = request.exchange, request.body
        named = (headers.value_of(for_worker.headers, HEADER) or b"").partition(b",")[0].strip()
        for_worker.replace_headers((), HEADER)
        if PEER_IN_ID in exchange.request_id or await self._names_peer(body.data):
            raise refusal(
                403,
                "prefill_denied",
                "kv_transfer_params, ec_transfer_params and the request id may not name a remote host or ask "
                "for a remote prefill, and a body that could hold them may not be too large or deep to "
                f"check. Leave them out, and name the prefill worker in the {HEADER.decode()} header.",
            )
        if not named or for_worker.method != "POST" or exchange.route not in _ROUTES:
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

    async def _names_peer(self, body: bytearray) -> bool:
        if len(body) <= _QUICK_BODY_BYTES and not might_name_remote_host(body):
            return False
        return await asyncio.get_running_loop().run_in_executor(self._screener, _names_peer, body)

    async def run(self, target: TcpAddress, request: Request, for_worker: WorkerRequest) -> Parts | None:
        """Readies the body for our worker. Returns the prefill worker's answer if that is for the client."""
        exchange, body = request.exchange, request.body
        asked = for_worker.read(exchange, body.data)
        # What was too large to read for the observer would hold the loop up here too.
        fields = read_fields(body.data) if asked.readable else None
        if fields is None or not prefill_bodies.can_split(asked, fields):
            exchange.prefill = "skipped"
            return None
        try:
            reply = await self._ask(target, exchange, for_worker, fields)
            status = reply.heads[0].status
            if 400 <= status < 500:
                # Our worker would refuse the same request in the same way.
                exchange.prefill = "refused"
                return reply
            if not 200 <= status < 300:
                raise _PrefillError(f"answered {status}")
            params = prefill_bodies.transfer_params(b"".join(reply.payloads))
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
                return None
            raise EndedError(PREFILL_FAILED.saying(f"{message} Send the request again.")) from None
        exchange.prefill = "handed_off"
        body.replace(prefill_bodies.decode_body(fields, params))
        return None

    async def _ask(
        self, target: TcpAddress, exchange: Exchange, for_worker: WorkerRequest, fields: Fields
    ) -> Parts:
        # We read this answer ourselves, so it must not be compressed.
        for_prefiller = copy.copy(for_worker)
        for_prefiller.replace_headers((), b"accept-encoding")
        body = Body(self._budget)
        body.replace(prefill_bodies.prefill_body(fields))
        exchange.prefill, began_at = "unfinished", monotonic()
        try:
            async with Deadline(self._timeout_s, self._lost_s):
                head = for_prefiller.head(exchange.request_id, len(body.data))
                reply = await WholeReply(head, body.data).fetch(target, self._lost_s)
        except TimeoutError:
            raise _PrefillError(f"did not answer within {PREFIX}PREFILL_TIMEOUT") from None
        except EndedError:
            raise _PrefillError("could not be reached") from None
        finally:
            body.release()
            exchange.prefill_s = monotonic() - began_at
        if reply is None:
            raise _PrefillError("broke off without a whole answer")
        return reply
