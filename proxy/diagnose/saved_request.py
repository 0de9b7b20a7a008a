"""Reads what was asked from a raw request, or from its JSON body alone."""

from proxy.diagnose import forms
from proxy.diagnose.files import UnreadableError
from proxy.diagnose.framing import dechunk, split_message
from proxy.gate.routes import KNOWN_ROUTES, route_of
from proxy.observe.asked import Asked, read_request
from proxy.observe.dialects import clues_in

_EXPECTED = "--request takes a raw HTTP request, or the JSON object that was its body."


def parse_request(data: bytes) -> Asked:
    data = data.lstrip()
    if request_line := forms.REQUEST_LINE.match(data):
        return _with_head(request_line[1].decode(), data)
    if not data:
        raise UnreadableError(f"it is empty. {_EXPECTED}")
    if forms.STATUS_LINE.match(data) or forms.is_sse(data) or ((clues := clues_in(data)) and clues.dialect):
        raise UnreadableError(f"it is a response. {_EXPECTED}")
    asked = read_request(None, "", data)
    if not asked.readable:
        raise UnreadableError(forms.why_foreign(data) or f"it is not a valid UTF-8 JSON object. {_EXPECTED}")
    return asked


def _with_head(target: str, data: bytes) -> Asked:
    message = split_message(data)
    path, _, query = target.partition("?")
    route = route_of(path)
    body = dechunk(message.rest).body if message.has_chunks else message.rest
    # Gateways serve the same APIs under other paths, so there the answer's first event decides.
    return read_request(route if route in KNOWN_ROUTES else None, query, body)
