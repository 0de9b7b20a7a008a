"""Puts a verdict into words, into JSON's terms and into an exit status."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping

from proxy.console.terminal import printable
from proxy.exchange import EXPLANATIONS, name_of
from proxy.observe.findings import Finding
from proxy.observe.observer import Verdict
from proxy.observe.rules import PROXY_ERROR_PAGE
from proxy.runtime.values import PREFIX, parse_list, tidy

_WIDTH = 100
_MAX_VALUE_CHARACTERS = 500
# A file has no client, and may itself be what was cut.
_OF_A_FILE = {
    "completed": "The answer is whole.",
    "truncated/upstream_closed": "The connection broke, or the file was cut, before the answer ended.",
}
_MEANINGS = {name: told.meaning for name, told in EXPLANATIONS.items()} | _OF_A_FILE
IGNORE = f"{PREFIX}IGNORE_FINDINGS"


def ignored_in(environ: Mapping[str, str]) -> set[str]:
    """Read apart from the other settings, so that a mistake in those cannot stop a diagnosis."""
    return set(parse_list(tidy(environ.get(IGNORE, "")).lower()))


def exit_status(verdict: Verdict) -> int:
    return 0 if verdict.outcome == "completed" and not verdict.findings else 1


def as_object(verdict: Verdict) -> dict[str, object]:
    return {
        "outcome": verdict.outcome,
        "reason": verdict.reason,
        "dialect": verdict.dialect,
        "events": verdict.events,
        "finish_reasons": verdict.finish_reasons,
        "input_tokens": verdict.input_tokens,
        "output_tokens": verdict.output_tokens,
        "findings": [
            {"name": found.rule.name, "event": found.event, "offset": found.offset, "message": found.message}
            for found in verdict.findings
        ],
    }


def as_text(verdict: Verdict, notes: Iterable[str] = ()) -> str:
    headline = verdict.outcome + (f" ({verdict.reason})" if verdict.reason else "")
    if any(found.rule is PROXY_ERROR_PAGE for found in verdict.findings):
        headline += ": A proxy answered in the server's place."
    elif meaning := _MEANINGS.get(name_of(verdict.outcome, verdict.reason)):
        headline += f": {meaning}"
    error = verdict.error
    facts = {
        "dialect": verdict.dialect,
        "events": verdict.events,
        "finish reasons": ", ".join(verdict.finish_reasons) or None,
        "input tokens": verdict.input_tokens,
        "output tokens": verdict.output_tokens,
        "error type": error.type if error else None,
        "error code": error.code if error else None,
        "findings": len(verdict.findings) or "none",
    }
    paragraphs = [
        [headline, *_rows(facts)],
        *map(_finding, verdict.findings),
        [textwrap.fill(printable(note), _WIDTH) for note in notes],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _finding(found: Finding) -> list[str]:
    place = f"event {found.event}, offset {found.offset}" if found.event else "the response as a whole"
    rows = _rows({"what": found.message, "cause": found.rule.cause, "fix": found.rule.fix})
    return [f"{found.rule.name} at {place}", *rows]


def _rows(values: dict[str, str | int | None]) -> Iterator[str]:
    known = {label: str(value) for label, value in values.items() if value is not None}
    column = max(map(len, known)) + 2
    for label, value in known.items():
        if len(value) > _MAX_VALUE_CHARACTERS:
            value = value[:_MAX_VALUE_CHARACTERS] + "..."
        start = f"  {label:<{column}}"
        yield textwrap.fill(
            printable(value), _WIDTH, initial_indent=start, subsequent_indent=" " * len(start)
        )
