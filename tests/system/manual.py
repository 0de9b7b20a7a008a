"""The commands of docs/deploy.md."""

import re

from tests.system.container import CHECKOUT


def commands(heading):
    """The shell blocks under that heading."""
    page = (CHECKOUT / "docs/deploy.md").read_text()
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(r"^```sh\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    assert blocks, f"docs/deploy.md has no commands under {heading!r}"
    return blocks
