"""Operators keep captures, so every release must read these. Never change the files: add a folder."""

import json
from pathlib import Path

import pytest

from proxy.cli import main

VERDICTS = {
    "cut": ("truncated", "upstream_closed", []),
    "flawed": ("truncated", "unfinished", ["choice_missing"]),
    "refused": ("http_error", "worker_4xx", []),
    "headless": ("failed", "upstream_closed", []),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_a_stored_capture_gets_the_verdict_that_its_request_got(name, capsys):
    base = Path(__file__).with_name("captures-1") / name
    assert main(["check", "--json", f"{base}.response", "--request", f"{base}.request"]) == 1
    verdict = json.loads(capsys.readouterr().out)
    found = [finding["name"] for finding in verdict["findings"]]
    assert (verdict["outcome"], verdict["reason"], found) == VERDICTS[name]
