"""`tailrace plugin DIR`."""

import ast
import os
import shlex
import stat
import subprocess
import sys

import pytest

from proxy.cli import main

FIND = """
from importlib.metadata import entry_points
[found] = entry_points(group="vllm.general_plugins")
print(found.name, found.load().__module__)
"""


def test_a_python_with_only_the_folder_finds_and_imports_the_plugin(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["plugin", "not yet/there"]) == 0
    [variable] = shlex.split(capsys.readouterr().out.partition("Start vLLM with ")[2])
    ran = subprocess.run(
        ["env", "-i", variable, sys.executable, "-S", "-c", FIND], cwd="/", capture_output=True
    )
    assert (ran.stderr, ran.stdout) == (b"", b"tailrace tailrace_plugin.server\n")


def test_the_plugin_is_fit_for_vllms_oldest_python_and_needs_nothing_of_tailrace(tmp_path):
    main(["plugin", str(tmp_path)])
    imported = set()
    for path in tmp_path.glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    packages = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names
    assert {"fastapi"} <= packages <= {"vllm", "fastapi", "starlette"}


def test_writing_again_removes_an_older_releases_modules_and_nothing_else(tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    (tmp_path / "the_operators_own.py").write_text("kept")
    main(["plugin", str(tmp_path)])
    fresh, package = contents(), tmp_path / "tailrace_plugin"
    (package / "stream").mkdir()
    for stale in ("gone.py", "server.py", "stream/__init__.py"):
        (package / stale).write_text("old")
    assert main(["plugin", str(tmp_path)]) == 0
    assert contents() == fresh
    assert fresh[tmp_path / "the_operators_own.py"] == b"kept"


def test_another_user_can_read_it_whatever_the_umask(tmp_path):
    usual = os.umask(0o077)
    try:
        assert main(["plugin", str(tmp_path / "new/plugin")]) == 0
    finally:
        os.umask(usual)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o755), (False, 0o644)}


@pytest.mark.parametrize(
    ("folder", "status", "words"),
    [("", 2, "DIR is empty"), ("file", 1, "Not a directory"), ("a:b", 1, "PYTHONPATH cannot name")],
)
def test_a_bad_folder_is_explained_and_nothing_is_written(
    folder, status, words, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(["plugin", folder]) == status
    out, err = capsys.readouterr()
    assert (out, words in err) == ("", True)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
