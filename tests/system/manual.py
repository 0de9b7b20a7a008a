"""The commands of docs/deploy.md and docs/upgrade.md."""

import re

from tests.system.container import CHECKOUT


def commands(heading):
    """The shell blocks under that heading."""
    pages = "\n## \n".join((CHECKOUT / "docs" / name).read_text() for name in ("deploy.md", "upgrade.md"))
    section = pages.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    blocks = re.findall(r"^```sh\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    assert blocks, f"the manual has no commands under {heading!r}"
    return blocks
