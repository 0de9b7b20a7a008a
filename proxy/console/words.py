"""Puts into words the parts of the admin port's answers that several commands show."""

from datetime import UTC, datetime

from proxy.exchange import JsonObject


def moment(at: float) -> str:
    """In UTC, as in the log."""
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"


def worker_state(change: JsonObject) -> str:
    state, reason = change["state"], change["reason"]
    return str(state) if reason in (None, state) else f"{state} ({reason})"


def verdict(request: JsonObject) -> str:
    name = "/".join(filter(None, [request["outcome"], request["reason"]]))
    return f"{name}, with {', '.join(request['findings'])}" if request["findings"] else name
