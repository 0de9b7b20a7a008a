"""Which requests' tokens are missing from the counters. This holds with COUNT_TOKENS off too."""

from proxy.exchange import Exchange
from proxy.gate.routes import ENGINE_ROUTES
from proxy.observe.asked import DIALECT_BY_ROUTE

_COUNTED_ROUTES = frozenset({*ENGINE_ROUTES, *DIALECT_BY_ROUTE, "/invocations"})


def lacks_count(exchange: Exchange) -> bool:
    if exchange.method != "POST" or exchange.route not in _COUNTED_ROUTES:
        return False
    if exchange.outcome == "http_error" and exchange.reason != "worker_5xx":
        return False
    # A Messages stream opens with a usage, which says nothing of what was made before a cut.
    is_partial = exchange.route == "/v1/messages" and exchange.outcome != "completed"
    return exchange.input_tokens is None or exchange.output_tokens is None or is_partial
