import json

import pytest

from proxy.cli import main


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """`run(response, request)` saves the bytes, runs `check`, and returns its status, stdout and stderr."""
    monkeypatch.delenv("TAILRACE_IGNORE_FINDINGS", raising=False)

    def run(response, request=None, *flags):
        (tmp_path / "response").write_bytes(response)
        if request is not None:
            (tmp_path / "request").write_bytes(request)
            flags = (*flags, "--request", str(tmp_path / "request"))
        return main(["check", str(tmp_path / "response"), *flags]), *capsys.readouterr()

    return run


@pytest.fixture
def check(run):
    """As `run`, and returns the JSON object after holding the exit status against it."""

    def check(response, request=None):
        status, out, err = run(response, request, "--json")
        assert not err
        verdict = json.loads(out)
        assert status == (verdict["outcome"] != "completed" or bool(verdict["findings"]))
        return verdict

    return check
