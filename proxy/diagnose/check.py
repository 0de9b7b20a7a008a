"""`tailrace check`: reads the files, and notes what the verdict leaves out."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from proxy.diagnose.explain import IGNORE, ignored_in
from proxy.diagnose.forms import SAVE_AGAIN, UnreadableError
from proxy.diagnose.judging import judge
from proxy.diagnose.saved import SavedRequest, parse_request, parse_response
from proxy.observe.asked import Asked
from proxy.observe.observer import Verdict
from proxy.observe.rules import ENGINE_ABORT, INBAND_ERROR, RULES

MAX_FILE_BYTES = 256 * 1024 * 1024
STDIN = "-"
_BOM = b"\xef\xbb\xbf"
T = TypeVar("T")


def read_file(name: str) -> bytes:
    if name == STDIN and sys.stdin is None:
        raise UnreadableError("it is closed. Pipe the response in, or name a file.")
    try:
        with sys.stdin.buffer if name == STDIN else Path(name).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except IsADirectoryError:
        raise UnreadableError("it is a directory. Name one file in it.") from None
    except OSError as error:
        raise UnreadableError(f"{error.strerror}. Check the path and its permissions.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UnreadableError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB. Save one exchange alone.")
    return data.removeprefix(_BOM)


@dataclass(frozen=True, slots=True)
class Checked:
    """The result of `tailrace check`."""

    verdict: Verdict
    notes: list[str]
    """What the verdict leaves out."""
    paste_note: str | None


def check(response_file: str, request_file: str | None, environ: Mapping[str, str]) -> Checked:
    if response_file == request_file == STDIN:
        raise UnreadableError("stdin can hold the response or the request, not both. Put one in a file.")
    asked, fault = SavedRequest(Asked()) if request_file is None else _load(request_file, parse_request)
    saved = _load(response_file, parse_response)
    ignored = ignored_in(environ)
    verdict, own_message = judge(saved, asked, ignored)
    # An error speaks for itself. Any other finding may be no more than the gap.
    if saved.has_gaps and any(found.rule not in (INBAND_ERROR, ENGINE_ABORT) for found in verdict.findings):
        raise _unreadable(response_file, f"it is a shortened stream: `...` stands for events. {SAVE_AGAIN}")

    notes = [saved.paste_note] if saved.paste_note else []
    if own_message:
        notes.append(f"The error is tailrace's own: {own_message}")
    if saved.status >= 300:
        notes.append(f"The HTTP status is {saved.status}.")
    elif saved.compressed:
        notes.append("The body is compressed and was not read. Save it with `curl --compressed`.")
    elif verdict.dialect is None:
        if not (own_message or saved.paste_note):
            notes.append("No API was recognised in the body, so only its framing was judged.")
    elif request_file is None:
        notes.append("Without --request, the rules that need the request were skipped.")
    elif not asked.readable:
        notes.append("The request's body is not a JSON object, so the rules that need it were skipped.")
    if fault:
        notes.append(f"The request's body is not valid JSON: {fault}.")
    if known := ignored & RULES.keys():
        notes.append(f"{IGNORE} leaves out: {', '.join(sorted(known))}.")
    if unknown := ignored - RULES.keys():
        notes.append(f"{IGNORE} names no such finding: {', '.join(sorted(unknown))}.")
    return Checked(verdict, notes, saved.paste_note)


def _load(name: str, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(read_file(name))
    except UnreadableError as error:
        raise _unreadable(name, str(error)) from None


def _unreadable(name: str, why: str) -> UnreadableError:
    return UnreadableError(f"cannot read {'stdin' if name == STDIN else name}: {why}")
