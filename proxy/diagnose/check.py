"""`tailrace check`: runs the observer over a saved response."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from proxy.diagnose import forms
from proxy.diagnose.files import STDIN, UnreadableError, read_file
from proxy.diagnose.saved_request import parse_request
from proxy.diagnose.saved_response import SavedResponse, parse_response
from proxy.observe.asked import Asked
from proxy.observe.findings import Finding
from proxy.observe.observer import BROKEN, Answer, Observer, Policy, Verdict
from proxy.observe.rules import COMPRESSED_STREAM, RULES
from proxy.runtime import values

T = TypeVar("T")
_PIECE_BYTES = 64 * 1024
_IGNORE = "TAILRACE_IGNORE_FINDINGS"


@dataclass(frozen=True, slots=True)
class Checked:
    """The result of `tailrace check`."""

    verdict: Verdict
    notes: list[str]
    """What the verdict leaves out."""


def check(response_file: str, request_file: str | None, environ: Mapping[str, str]) -> Checked:
    if response_file == request_file == STDIN:
        raise UnreadableError("stdin can hold the response or the request, not both. Put one in a file.")
    asked = Asked() if request_file is None else _load(request_file, parse_request)
    saved = _load(response_file, parse_response)
    # Read apart from the other settings, so that a mistake in those cannot stop a diagnosis.
    ignored = set(values.parse_list(values.tidy(environ.get(_IGNORE, "")).lower()))
    verdict = judge(saved, asked, ignored)

    notes = []
    if saved.status >= 300:
        notes.append(f"The HTTP status is {saved.status}.")
    elif saved.compressed:
        notes.append("The body is compressed and was not read. Save it with `curl --compressed`.")
    elif verdict.dialect is None:
        notes.append("No API was recognised in the body, so only its framing was judged.")
    elif request_file is None:
        notes.append("Without --request, the rules that need the request were skipped.")
    elif not asked.readable:
        notes.append("The request's body is not a JSON object, so the rules that need it were skipped.")
    if known := ignored & RULES.keys():
        notes.append(f"{_IGNORE} leaves out: {', '.join(sorted(known))}.")
    if unknown := ignored - RULES.keys():
        notes.append(f"{_IGNORE} names no such finding: {', '.join(sorted(unknown))}.")
    return Checked(verdict, notes)


def judge(saved: SavedResponse, asked: Asked, ignored: Collection[str] = ()) -> Verdict:
    if not saved.type_is_known:
        asked = replace(asked, stream=None)
    # With no request to hold it against, a wrong Content-Type must not let a cut stream go unread.
    event_stream = saved.event_stream or (asked.stream is None and forms.is_sse(saved.body))
    observer = Observer(Policy(ignored), asked, Answer(saved.status, event_stream, saved.compressed))
    for start in range(0, len(saved.body), _PIECE_BYTES):
        observer.feed([saved.body[start : start + _PIECE_BYTES]], [0.0])
    observer.end(clean=not saved.broken, saved=True)
    verdict = observer.verdict(BROKEN if saved.broken else None)
    if saved.decompressed and observer.stream and COMPRESSED_STREAM.name not in ignored:
        message = "The event stream has a Content-Encoding. It was saved decompressed, so it could be read."
        verdict.findings.insert(0, Finding(COMPRESSED_STREAM, 0, 0, message))
    return verdict


def _load(name: str, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(read_file(name))
    except UnreadableError as error:
        raise UnreadableError(f"cannot read {'stdin' if name == STDIN else name}: {error}") from None
