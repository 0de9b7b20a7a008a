"""Serves the second attempts that other instances send here through their RECOVER_URL.

Neither nginx nor our default routes pass /tokenize, and behind a balancer it might reach another worker
than the request does. So the instance whose worker will answer is the one that proves it can continue.
"""

from collections.abc import Callable

from proxy.exchange import NOT_READY, UNKNOWN_ROUTE, EndedError, Ending, Exchange, refusal
from proxy.relay.recovery import mark
from proxy.relay.recovery.original import Original, UnsupportedError
from proxy.relay.recovery.proof import Prover, Questions, Seam
from proxy.relay.recovery.weights import OTHER_WEIGHTS, Weights
from proxy.relay.request import Request
from proxy.relay.response_reader import Parts
from proxy.relay.worker_request import WorkerRequest
from proxy.worker.table import Workers

_OUR_OWN = NOT_READY.saying("This instance has lost its worker. Use another replica.")
_PROVED_HERE = UNKNOWN_ROUTE.saying("Send the text with the request, and tailrace will check it.")


class PeersAttempt:
    """The filter that reports the seam in the answer's head."""

    def __init__(self, seam: Seam) -> None:
        self._seam = seam

    def filter_payload(self, payload: bytes) -> bytes:
        return payload

    def filter(self, parts: Parts) -> Parts:
        parts.heads = tuple(mark.add_to(head, self._seam) if head.is_final else head for head in parts.heads)
        return parts

    def conclude(self, exchange: Exchange) -> None:
        """Counts the whole answer, as its client sees it. The sender then counts none of it."""
        if exchange.input_tokens is not None and exchange.output_tokens is not None:
            moved = min(self._seam.generated_tokens, exchange.input_tokens)
            exchange.input_tokens -= moved
            exchange.output_tokens += moved


class Peers:
    def __init__(self, own_name: Callable[[], str], workers: Workers, lost_s: Callable[[], float]) -> None:
        self.own_name = own_name
        self.workers = workers
        self.lost_s = lost_s
        self.prover = Prover()

    def turn_away(self, marked: str, path: str) -> Ending | None:
        """These refusals are steps of a recovery, so they are not logged."""
        if path == "/tokenize":
            return _PROVED_HERE
        return _OUR_OWN if mark.sender_of(marked) == self.own_name() else None

    async def prepare(self, request: Request, for_worker: WorkerRequest) -> PeersAttempt:
        exchange, body = request.exchange, request.body
        for_worker.replace_headers((), mark.HEADER.lower().encode())
        if not mark.has_text(for_worker.recovery_mark or ""):
            return PeersAttempt(Seam())
        serving = self.workers.serving
        worker = Questions(serving.address, for_worker, exchange.request_id, self.lost_s)
        try:
            # vLLM's /tokenize needs no key, and fetches the images that a prompt names.
            listing = await worker.listing()
            original = Original(for_worker.read(exchange, body.data), body.data)
            original.check_can_go_on()
            beginning: mark.Beginning = original.read(mark.TEXT_FIELD, mark.Beginning)
            del original.fields[mark.TEXT_FIELD]
            if not beginning.weights.match(Weights.of(listing, exchange.model, serving.launch)):
                raise UnsupportedError(OTHER_WEIGHTS)
            seam, rest = await self.prover.prove(original, beginning.text, worker)
        except UnsupportedError as unsupported:
            raise refusal(409, "bad_request", f"This answer cannot be continued. {unsupported}") from None
        except EndedError:
            raise EndedError(NOT_READY) from None
        body.replace(rest)
        return PeersAttempt(seam)
