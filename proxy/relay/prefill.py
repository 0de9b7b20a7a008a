"""The prefill hand-off: a one-token request to another worker, whose KV blocks ours then pulls."""

import asyncio
import copy
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import msgspec
import structlog
from msgspec import Raw

from proxy.exchange import PREFILL_FAILED, EndedError, Exchange, refusal
from proxy.gate.bodies import Body, BodyBudget
from proxy.observe.asked import Asked
from proxy.observe.document import Fields, read_fields
from proxy.relay import headers
from proxy.relay.attempt import fetch_whole
from proxy.relay.body import WorkerRequest
from proxy.relay.framing import Received
from proxy.relay.remote_hosts import PEER_IN_ID, might_name_remote_host, names_remote_host
from proxy.relay.request import Request
from proxy.runtime.address import TcpAddress
from proxy.runtime.allow_list import allowed_target
from proxy.runtime.deadline import Deadline
from proxy.settings import PREFIX, Settings

log = structlog.get_logger()

HEADER = b"x-prefiller-host-port"
_ROUTES = ("/v1/chat/completions", "/v1/completions")
_QUICK_BODY_BYTES = 256 * 1024
_UNSET = (Raw(b"null"), Raw(b"false"))
_EMPTY_LIST = re.compile(rb"\[\s*\]")
_CUT_SHORT = re.compile(rb'"finish_reason"\s*:\s*"(?:error|abort)"')
_FOR_PREFILL = {
    "stream": False,
    "max_tokens": 1,
    "max_completion_tokens": 1,
    "kv_transfer_params": {
        "do_remote_decode": True,
        "do_remote_prefill": False,
        "remote_engine_id": None,
        "remote_block_ids": None,
        "remote_host": None,
        "remote_port": None,
    },
}
# vLLM refuses the first without a stream, and the second above max_tokens.
_NOT_FOR_PREFILL = ("stream_options", "min_tokens")


def _names_peer(body: bytearray) -> bool:
    return might_name_remote_host(body) and names_remote_host(body)


def _can_split(asked: Asked, fields: Fields) -> bool:
    """A reply holds the blocks of one sequence, and the prompt's own logprobs need it computed here."""

    def is_set(name: str, *neutral: bytes) -> bool:
        return name in fields and fields[name] not in (*_UNSET, *map(Raw, neutral))

    return not (
        asked.choices != 1
        or is_set("use_beam_search")
        or is_set("best_of", b"1")
        or is_set("prompt_logprobs")
        or (asked.echo and (asked.logprobs_count or asked.logprobs_flag))
    )


def _prefill_body(fields: Fields) -> bytes:
    kept = {name: value for name, value in fields.items() if name not in _NOT_FOR_PREFILL}
    return msgspec.json.encode(kept | _FOR_PREFILL)


def _lacks_blocks(params: Fields) -> bool:
    blocks = params.get("remote_block_ids", _UNSET[0])
    # vLLM 0.10 gives an empty list for a prompt under one block, and takes it. In the versions that send a
    # remote_request_id, an empty list reaches an assertion.
    return blocks in _UNSET or ("remote_request_id" in params and bool(_EMPTY_LIST.fullmatch(blocks)))


def transfer_params(reply: bytes) -> Raw | None:
    """None unless the prefill worked. Parameters without blocks would trip vLLM's scheduler."""
    fields = read_fields(reply) or {}
    params = read_fields(bytes(fields.get("kv_transfer_params", b"")))
    failed = fields.get("error", _UNSET[0]) not in _UNSET or fields.get("object") == Raw(b'"error"')
    if failed or not params or _CUT_SHORT.search(fields.get("choices", b"")):
        return None
    pulls = params.get("do_remote_prefill")
    if pulls in _UNSET:
        return None  # our own parameters, echoed: the decode worker would pull nothing
    if pulls is not None and _lacks_blocks(params):
        return None
    return fields["kv_transfer_params"]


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

    async def run(self, target: TcpAddress, request: Request, for_worker: WorkerRequest) -> Fields | Received:
        """Returns the fields to add for our worker, or the prefill worker's answer for the client."""
        exchange, fields = request.exchange, request.read().fields()
        if fields is None or not _can_split(for_worker.asked, fields):
            exchange.prefill = "skipped"
            return {}
        try:
            reply = await self._ask(target, exchange, for_worker, fields)
            status = reply.heads[0].status
            if 400 <= status < 500:
                # Our worker would refuse the same request in the same way.
                exchange.prefill = "refused"
                return reply
            if not 200 <= status < 300:
                raise _PrefillError(f"answered {status}")
            params = transfer_params(b"".join(reply.payloads))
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
                return {}
            raise EndedError(PREFILL_FAILED.saying(f"{message} Send the request again.")) from None
        exchange.prefill = "handed_off"
        return {"kv_transfer_params": params}

    async def _ask(
        self, target: TcpAddress, exchange: Exchange, for_worker: WorkerRequest, fields: Fields
    ) -> Received:
        # We read this answer ourselves, so it must not be compressed.
        for_prefiller = copy.copy(for_worker)
        for_prefiller.replace_headers((), b"accept-encoding")
        body = Body(self._budget)
        body.replace(_prefill_body(fields))
        exchange.prefill, began_at = "unfinished", monotonic()
        try:
            async with Deadline(self._timeout_s, self._lost_s):
                head = for_prefiller.head(exchange.request_id, len(body.data))
                reply = await fetch_whole(target, head, body.data, self._lost_s)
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
