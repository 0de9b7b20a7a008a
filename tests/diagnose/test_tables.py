import os
from pathlib import Path

import pytest

from tests.diagnose.saved import CAPTURES, rows, summary
from tests.support.needs import missing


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


def test_every_recording_of_a_hosted_provider_gets_its_verdict(check):
    table = Path(os.environ.get("TEST_RECORDINGS_TABLE") or missing("recordings (set TEST_RECORDINGS_TABLE)"))
    expected = {
        row["response"]: (row["outcome"], row["findings"])
        for row in rows(table)
        if row["response"].startswith("recorded/")
    }
    assert expected
    assert {name: summary(check((table.parent / name).read_bytes())) for name in expected} == expected
