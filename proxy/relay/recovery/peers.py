"""Second attempts between instances: the header that marks one, and serving one that came by RECOVER_URL.

Neither nginx nor our default routes pass /tokenize, and behind a balancer it might reach another worker
than the request does. So the instance whose worker will answer is the one that proves it can continue.

On a request the header names the sender, with `; continue` if the body has a `Beginning` in `TEXT_FIELD`. One
that goes on from token ids has the plugin's own header and field instead, which the plugin checks. On
the answer it has the three numbers of the join, and says that the peer counts the tokens. Any client can send
it, so it earns no privilege: such a request is not held for a lost worker or recovered, and is counted.
"""

import asyncio
import re
from collections.abc import Callable

import msgspec

from proxy.exchange import NOT_READY, UNKNOWN_ROUTE, EndedError, Ending, Exchange, refusal
from proxy.observe.document import Document
from proxy.plugin.protocol import HEADER as PLUGIN_HEADER
from proxy.relay import headers
from proxy.relay.body import JsonBody, WorkerRequest
from proxy.relay.framing import Head
from proxy.relay.recovery.text.continuation import Continuation
from proxy.relay.recovery.text.proof import PROOFS_AT_ONCE, Join, Questions, prove
from proxy.relay.recovery.text.weights import OTHER_WEIGHTS, Weights
from proxy.relay.recovery.tokens import Tokens, ask_for_tokens
from proxy.relay.recovery.way import UnsupportedError
from proxy.relay.request import Request
from proxy.worker.table import Worker

HEADER = "X-Tailrace-Recovery"
TEXT_FIELD = "tailrace_continue_from"
_CONTINUE = "; continue"
_JOIN_LINE = re.compile(rb"(?<=\n)%b: (\d{1,9}) (\d{1,9}) (\d{1,9})\r\n" % HEADER.encode(), re.IGNORECASE)
_OUR_OWN = NOT_READY.saying("This instance has lost its worker. Use another replica.")
_PROVED_HERE = UNKNOWN_ROUTE.saying("Send the text with the request, and tailrace will check it.")


class Beginning(msgspec.Struct):
    """The text to go on from, and the model that made it."""

    text: str
    weights: Weights


def take_join(head: Head) -> tuple[Head, Join | None]:
    """A peer's head as our own client is to get it, and the join that it reports."""
    if (found := _JOIN_LINE.search(head.lines)) is None:
        return head, None
    return msgspec.structs.replace(head, lines=_JOIN_LINE.sub(b"", head.lines)), Join(
        *map(int, found.groups())
    )


class PeersRequest:
    def __init__(self, join: Join, tokens: Tokens | None, *, counts_tokens: bool) -> None:
        self._join, self.tokens, self._counts_tokens = join, tokens, counts_tokens

    def with_join(self, head: Head) -> Head:
        line = b"%b: %d %d %d\r\n" % (HEADER.encode(), *self._join)
        return msgspec.structs.replace(head, lines=head.lines + line)

    def conclude(self, exchange: Exchange) -> None:
        """Counts the whole answer, as its client sees it. The sender then counts none of it."""
        if self.tokens and self.tokens.prompt:
            exchange.cached_tokens = None  # a resumed answer repeats the figure that its sender gave
        if self.tokens and self._counts_tokens:
            self.tokens.count_if_cut(exchange)
        if exchange.input_tokens is not None and exchange.output_tokens is not None:
            moved = min(self._join.generated_tokens, exchange.input_tokens)
            exchange.input_tokens -= moved
            exchange.output_tokens += moved


class Peers:
    def __init__(
        self, own_name: Callable[[], str], lost_s: Callable[[], float], *, counts_tokens: bool
    ) -> None:
        self._own_name, self.lost_s, self.counts_tokens = own_name, lost_s, counts_tokens
        # They are apart, so that a URL that hangs holds up no proof at our own worker.
        self.proofs, self.url_proofs = asyncio.Semaphore(PROOFS_AT_ONCE), asyncio.Semaphore(PROOFS_AT_ONCE)

    def mark(self, *, has_text: bool) -> tuple[bytes, bytes]:
        return HEADER.encode(), (self._own_name() + (_CONTINUE if has_text else "")).encode()

    def turn_away(self, mark: str, path: str) -> Ending | None:
        """These refusals are steps of a recovery, so they are not logged."""
        if path == "/tokenize":
            return _PROVED_HERE
        return _OUR_OWN if mark.removesuffix(_CONTINUE) == self._own_name() else None

    async def prepare(self, request: Request, for_worker: WorkerRequest, worker: Worker) -> PeersRequest:
        for_worker.replace_headers((), HEADER.lower().encode())
        join, tokens = Join(), None
        if headers.value_of(for_worker.headers, PLUGIN_HEADER.lower().encode()) == b"resume":
            if not (request.read() and for_worker.asked.dialect and worker.ability.by == "tokens"):
                raise refusal(409, "bad_request", "This instance's worker cannot go on from token ids.")
            for_worker.for_plugin = b"resume"
        elif (for_worker.recovery_mark or "").endswith(_CONTINUE):
            join = await self._continue_text(request, for_worker, worker)
        if request.read() and (self.counts_tokens or for_worker.for_plugin):
            ask_for_tokens(for_worker, worker)
            tokens = Tokens(for_worker.asked.dialect) if for_worker.for_plugin else None
        return PeersRequest(join, tokens, counts_tokens=self.counts_tokens)

    async def _continue_text(self, request: Request, for_worker: WorkerRequest, worker: Worker) -> Join:
        """Makes the body one that asks for the rest."""
        questions = Questions(worker.address, for_worker, request.exchange.request_id, self.lost_s)
        try:
            # vLLM's /tokenize needs no key, and fetches the images that a prompt names.
            listing, body = await questions.listing(), request.read()
            continuation = Continuation(for_worker.asked, body)
            continuation.check_can_go_on()
            beginning: Beginning = continuation.read(TEXT_FIELD, Beginning)
            del continuation.fields[TEXT_FIELD]
            if not beginning.weights.match(Weights.of(listing, request.exchange.model, worker.launch)):
                raise UnsupportedError(OTHER_WEIGHTS)
            async with self.proofs:
                join, fields = await prove(continuation, beginning.text, questions)
        except UnsupportedError as unsupported:
            raise refusal(409, "bad_request", f"This answer cannot be continued. {unsupported}") from None
        except EndedError:
            raise EndedError(NOT_READY) from None
        data = msgspec.json.encode(fields)
        request.json = JsonBody(data, Document(fields, data, is_exact=True))
        return join
