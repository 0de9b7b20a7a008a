"""Tells how this Python was built. As a program, prints the Python on PATH that `make bench` should use.

It runs before any environment exists, so it needs only the standard library.
"""

import importlib.util
import os
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

# The exit statuses of `pythons.py --probe`. A Python that cannot run it ends with another.
OPTIMISED, UNOPTIMISED, UNUSABLE = 0, 10, 11


def optimisations() -> "list[str]":
    # Debian and Ubuntu build /usr/bin/python3 with both, but its sysconfig describes their plain libpython.
    debian = sys.base_prefix == "/usr" and "deb_system" in sysconfig.get_scheme_names()
    if debian and platform.machine() in ("x86_64", "aarch64") and not sysconfig.get_config_var("Py_DEBUG"):
        return ["PGO", "LTO"]
    flags = " ".join(sysconfig.get_config_var(name) or "" for name in ("CONFIG_ARGS", "PY_CORE_CFLAGS"))
    signs = {
        "PGO": r"--enable-optimizations(?!=no)|-fprofile-(instr-)?use",
        "LTO": r"--with-lto(?!=no)|-flto",
    }
    return [name for name, sign in signs.items() if re.search(sign, flags)]


def describe() -> str:
    found = optimisations()
    build = "built with " + " and ".join(found) if "PGO" in found else "not optimised: built without PGO"
    return f"Python {platform.python_version()} ({os.path.realpath(sys.executable)}, {build})"


def probe() -> int:
    # Debian packages ensurepip apart, and venv fails without it.
    if sys.version_info < (3, 11) or not importlib.util.find_spec("ensurepip"):
        return UNUSABLE
    return OPTIMISED if "PGO" in optimisations() else UNOPTIMISED


def choose() -> str:
    """The first optimised Python on PATH, or else the first usable one, or else nothing."""
    usable = []
    for folder in os.get_exec_path():
        for python in sorted(Path(folder).glob("python3*")):
            if not re.fullmatch(r"python3(\.(1[1-9]|[2-9]\d))?", python.name) or not os.access(
                python, os.X_OK
            ):
                continue
            status = subprocess.run([python, __file__, "--probe"], capture_output=True).returncode
            if status == OPTIMISED:
                return str(python)
            if status == UNOPTIMISED:
                usable.append(str(python))
    if not usable:
        return ""
    print(
        "No Python on PATH is 3.11 or later, optimised (PGO) and able to make a venv. "
        f"The benchmark uses {usable[0]}, which is not optimised, so tailrace will measure slower.",
        file=sys.stderr,
    )
    return usable[0]


if __name__ == "__main__":
    if sys.argv[1:] == ["--probe"]:
        sys.exit(probe())
    print(choose())
