"""What is known of the terminal."""

import os
import shutil
import sys
from typing import NamedTuple

PROSE_CELLS = 100


class Size(NamedTuple):
    columns: int
    lines: int


def can_redraw() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def terminal_size() -> Size:
    """Less a line for the cursor. It is 80 by 24 without a terminal, unless COLUMNS and LINES are set."""
    columns, lines = shutil.get_terminal_size()
    return Size(columns, max(1, lines - 1))


def prose_width() -> int:
    return min(PROSE_CELLS, terminal_size().columns) if sys.stdout.isatty() else PROSE_CELLS
