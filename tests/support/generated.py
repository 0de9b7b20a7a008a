"""Parts of the docs that are generated from the code. `UPDATE_DOCS=1 pytest -k docs` rewrites them."""

import os

from tests.support.process import ROOT

START, END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"


def assert_generated(page, expected):
    path = ROOT / page
    before, _, rest = path.read_text().partition(START)
    current, _, after = rest.partition(END)
    if os.environ.get("UPDATE_DOCS") == "1":
        path.write_text(before + START + expected + END + after)
    else:
        assert current == expected, f"{page} is stale; run UPDATE_DOCS=1 .venv/bin/pytest -k docs"
