"""A second installation of tailrace, made without the network."""

import shutil
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from tests.support.process import ROOT


@dataclass(frozen=True)
class Installation:
    """Run it from `folder`: in the checkout, `-m proxy` finds the checkout's code."""

    folder: Path
    python: Path
    package: Path
    version: str


def install_copy(folder, version):
    """A virtual environment with its own copy of the package under this version, and our dependencies."""
    folder = Path(folder).resolve()
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/python*/site-packages")
    shutil.copytree(ROOT / "proxy", packages / "proxy", ignore=shutil.ignore_patterns("__pycache__"))
    metadata = packages / f"tailrace-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: tailrace\nVersion: {version}\n")
    # These come later on the path, and their own .pth files are not read, so our tailrace stays out of it.
    ours = {sysconfig.get_path(name) for name in ("purelib", "platlib")}
    (packages / "dependencies.pth").write_text("".join(f"{path}\n" for path in ours))
    return Installation(folder, folder / "bin/python", packages / "proxy", version)
