"""Keeps other people's text from driving a terminal or forging a line."""

import re
import sys

# Python takes these for printable, but terminals disagree on their width, or show nothing.
_UNSTEADY = re.compile("[\u115f-\u11ff\u3164\ufe00-\ufe0f\uffa0]")


def printable(text: str) -> str:
    """Spells out control and format characters, and those that the locale lacks."""
    if text.isascii() and text.isprintable():
        return text
    safe = "".join(
        char if char.isprintable() and not _UNSTEADY.match(char) else ascii(char)[1:-1] for char in text
    )
    encoding = sys.stdout.encoding or "utf-8"
    return safe.encode(encoding, "backslashreplace").decode(encoding)
