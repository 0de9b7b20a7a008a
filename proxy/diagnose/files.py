"""Reads a file or stdin, within a limit."""

import sys
from pathlib import Path

MAX_FILE_BYTES = 256 * 1024 * 1024
STDIN = "-"
_BOM = b"\xef\xbb\xbf"


class UnreadableError(Exception):
    """Its text says why the input cannot be judged, and what to do."""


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
