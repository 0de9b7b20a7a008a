"""Tests that need an outside tool skip without it, unless REQUIRE_TOOLS=1 makes that a failure."""

import os
import shutil
from typing import NoReturn

import pytest


def missing(what: str) -> NoReturn:
    """Ends the test. `what` names the thing that is missing and how to get it."""
    if os.environ.get("REQUIRE_TOOLS") == "1":
        pytest.fail(f"missing, and REQUIRE_TOOLS=1: {what}", pytrace=False)
    pytest.skip(f"missing: {what}")


def root(purpose: str) -> None:
    if os.geteuid() != 0:
        missing(f"root, {purpose}")


def program(name: str, env_var: str | None = None) -> str:
    """The path of a program: the value of `env_var` when that is set, else from PATH or /usr/sbin."""
    if env_var and (given := os.environ.get(env_var)):
        return shutil.which(given) or missing(f"{name} ({env_var}={given} is not an executable file)")
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
    hint = f", or set {env_var} to its path" if env_var else ""
    return shutil.which(name, path=search) or missing(f"{name} (install it on PATH{hint})")
