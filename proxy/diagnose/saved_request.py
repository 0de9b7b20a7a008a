"""Reads what was asked from a raw request, or from its JSON body alone."""

from typing import NamedTuple

from proxy.diagnose import forms
from proxy.diagnose.files import UnreadableError
from proxy.diagnose.framing import dechunk, split_message
from proxy.gate.routes import KNOWN_ROUTES, route_of
from proxy.observe.asked import Asked, read_request
from proxy.observe.dialects import clues_in

_EXPECTED = "--request takes a raw HTTP request, or the JSON object that was its body."


class SavedRequest(NamedTuple):
    asked: Asked
    fault: str | None = None
    """Where a raw request's body stops being JSON. It was sent that way, so the answer is still judged."""


def parse_request(whole: bytes) -> SavedRequest:
    data = whole.lstrip()
    if request_line := forms.REQUEST_LINE.match(data):
        return _with_head(request_line[1].decode(), data)
    if not data:
        raise UnreadableError(f"it is empty. {_EXPECTED}")
    if forms.STATUS_LINE.match(data) or forms.is_sse(data) or ((clues := clues_in(data)) and clues.dialect):
        raise UnreadableError(f"it is a response. {_EXPECTED}")
    asked = read_request(None, "", data)
    if not asked.readable:
        fault = forms.json_fault(whole)
        why = f"it is not valid JSON: {fault}." if fault else "it is not a JSON object."
        raise UnreadableError(forms.why_foreign(data) or f"{why} {_EXPECTED}")
    return SavedRequest(asked)


def _with_head(target: str, data: bytes) -> SavedRequest:
    message = split_message(data)
    path, _, query = target.partition("?")
    route = route_of(path)
    body = dechunk(message.rest).body if message.has_chunks else message.rest
    # Gateways serve the same APIs under other paths, so there the answer's first event decides.
    asked = read_request(route if route in KNOWN_ROUTES else None, query, body)
    return SavedRequest(asked, None if asked.readable or not body.strip() else forms.json_fault(body))
