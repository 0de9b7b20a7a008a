import json
import os
from pathlib import Path

import pytest

from tests.diagnose.saved import CAPTURES, rows, summary
from tests.support.needs import missing
from tests.support.process import ROOT


@pytest.mark.parametrize("server", sorted(path.name for path in CAPTURES.iterdir() if path.is_dir()))
def test_every_capture_gets_its_verdict(server, check):
    expected, got = {}, {}
    for row in rows(CAPTURES / "expected.tsv"):
        path = CAPTURES / row["response"]
        if path.parent.name == server:
            expected[path.name] = row["outcome"], row["findings"]
            got[path.name] = summary(check(path.read_bytes(), path.with_suffix(".request").read_bytes()))
    assert got == expected
    assert got.keys() == {path.name for path in (CAPTURES / server).glob("*.response")}


def recordings():
    return Path(os.environ.get("TEST_RECORDINGS_TABLE") or missing("recordings (set TEST_RECORDINGS_TABLE)"))


@pytest.mark.parametrize("which", ["cases", "more recordings"])
def test_every_case_gets_its_verdict(run, which):
    table = (
        ROOT / "tests/cases/expected.tsv"
        if which == "cases"
        else recordings().parent / "recorded/more/expected.tsv"
    )
    expected, got = {}, {}
    for row in rows(table):
        path = table.parent / row["response"]
        request = path.with_suffix(".request")
        status, out, _ = run(path.read_bytes(), request.read_bytes() if request.exists() else None, "--json")
        expected[path.name] = row["outcome"], ",".join(sorted(row["findings"].split(",")))
        got[path.name] = ("unreadable", "-") if status == 2 else summary(json.loads(out))
    assert got == expected
    assert got.keys() == {path.name for path in table.parent.glob("*.response")}


def test_every_recording_of_a_hosted_provider_gets_its_verdict(check):
    table = recordings()
    expected = {
        row["response"]: (row["outcome"], row["findings"])
        for row in rows(table)
        if row["response"].startswith("recorded/")
    }
    assert expected
    assert {name: summary(check((table.parent / name).read_bytes())) for name in expected} == expected
