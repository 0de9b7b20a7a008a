import json

import pytest

from proxy.cli import main


@pytest.fixture
def where(tmp_path):
    return tmp_path / "it's new" / "captures"


@pytest.fixture
def check(capsys):
    def check(capture):
        main(["check", "--json", str(capture["response"]), "--request", str(capture["request"])])
        verdict = json.loads(capsys.readouterr().out)
        return verdict["outcome"], verdict["reason"], [found["name"] for found in verdict["findings"]]

    return check
