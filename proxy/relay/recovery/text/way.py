"""Asks for the rest of an answer by adding the client's text to the prompt."""

from typing import Literal

import msgspec

from proxy.exchange import NOT_READY, EndedError, Exchange
from proxy.relay.body import Pieces, WorkerRequest
from proxy.relay.framing import Head
from proxy.relay.recovery.peers import TEXT_FIELD, Beginning, Peers, take_join
from proxy.relay.recovery.text.continuation import Continuation
from proxy.relay.recovery.text.proof import Join, Questions, RefusedError, prove
from proxy.relay.recovery.text.reading import SentText
from proxy.relay.recovery.text.splice import TextSplice
from proxy.relay.recovery.text.weights import OTHER_WEIGHTS, Weights
from proxy.relay.recovery.way import UnsupportedError
from proxy.runtime.address import Address
from proxy.settings import PREFIX
from proxy.worker.table import Worker

_PEER_IS_OFF = f"The instance there has {PREFIX}RECOVER off, so it gave no proof that it continues the text."


class ByText:
    """Making one raises UnsupportedError for all that the request and the text show, before any waiting."""

    by: Literal["text"] = "text"

    def __init__(
        self, exchange: Exchange, continuation: Continuation, text: SentText, weights: Weights, peers: Peers
    ) -> None:
        self._exchange, self._continuation, self._text = exchange, continuation, text
        self._weights, self._peers = weights, peers
        self._given = ""
        """The part of the client's text that the second attempt goes on from."""
        self._join: Join | None = None
        """None if a peer is to report it."""
        if text.obstacle:
            raise UnsupportedError(text.obstacle)
        continuation.check_one_choice()
        if text.is_finished:
            if continuation.asked.include_usage and not text.has_last_usage:
                raise UnsupportedError("The answer was whole, but its usage was lost.")
        elif had := text.encoded.decode():
            continuation.check_can_go_on()
            if "\ufffd" in had:
                raise UnsupportedError("The text has a broken character, whose bytes are unknown.")
            self._given = continuation.point_to_go_on_from(had)
        else:
            continuation.check_asks_for_text_alone()

    @property
    def needs_same_model(self) -> bool:
        """With no text to go on from, any worker may make the answer."""
        return bool(self._given)

    async def body_for(self, worker: Worker, for_worker: WorkerRequest) -> Pieces:
        # Our own command loads the same weights again, but an attached worker is started by another.
        shows_weights = not worker.launch.template or self._weights.roots is not None
        async with self._peers.proofs:
            return await self._prove(worker.address, for_worker, shows_weights=shows_weights)

    async def body_for_url(self, url: Address, for_peer: WorkerRequest) -> Pieces:
        try:
            async with self._peers.url_proofs:
                return await self._prove(url, for_peer, shows_weights=True)
        except RefusedError as refused:
            if refused.status in (429, 503):
                raise EndedError(NOT_READY) from None
            if refused.status != 404 or b'"route"' not in refused.body:
                raise
        # It is a tailrace, which makes the proof itself.
        mark, self._join = self._peers.mark(has_text=True), None
        for_peer.replace_headers([mark], mark[0].lower())
        beginning = Beginning(self._given, self._weights)
        return [msgspec.json.encode(self._continuation.fields | {TEXT_FIELD: beginning})]

    def check(self, head: Head) -> None:
        join = self._join or take_join(head)[1]
        if head.status == 200 and (join is None or join.trimmed_characters > len(self._given)):
            raise UnsupportedError(_PEER_IS_OFF)

    def splice(self, head: Head) -> TextSplice:
        return TextSplice(
            self._continuation, self._text, self._given, self._join or take_join(head)[1] or Join()
        )

    async def _prove(self, address: Address, for_worker: WorkerRequest, *, shows_weights: bool) -> Pieces:
        self._join, fields = Join(), self._continuation.fields
        if self._given:
            questions = Questions(address, for_worker, self._exchange.request_id, self._peers.lost_s)
            self._join, fields = await prove(self._continuation, self._given, questions)
            if shows_weights and not self._weights.match(
                Weights.of(await questions.listing(), self._exchange.model)
            ):
                raise UnsupportedError(OTHER_WEIGHTS)
        return [msgspec.json.encode(fields)]
