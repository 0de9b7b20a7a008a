"""The ids that the worker gets.

vLLM 0.11 and 0.13 fail a request whose id is that of a live one, and Triton's clients all count from 1.
"""

import os
from collections import OrderedDict
from collections.abc import Iterable

from proxy.exchange import Exchange
from proxy.relay.request import Request

_MAX_REMEMBERED = 4096
_MAX_KEPT_CHARACTERS = 111  # with the suffix, the 128 that any request id may have


class WorkerIds:
    def __init__(self, live: Iterable[Request]) -> None:
        self._live = live
        self._used: OrderedDict[str, None] = OrderedDict()

    def choose(self, exchange: Exchange) -> str:
        """The request's own id where that is safe, so that one search finds it in both logs."""
        own = exchange.request_id
        # A finished request counts too: the engine drops a cancelled one a little later than we do.
        taken = own in self._used or any(
            other.exchange.request_id == own and other.exchange is not exchange and other.for_worker
            for other in self._live
        )
        self._used[own] = None
        self._used.move_to_end(own)
        if len(self._used) > _MAX_REMEMBERED:
            self._used.popitem(last=False)
        return f"{own[:_MAX_KEPT_CHARACTERS]}-{os.urandom(8).hex()}" if taken else own
