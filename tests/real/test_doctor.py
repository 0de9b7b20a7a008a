import json
import subprocess
import sys

from tests.real.vllm import MODEL
from tests.support.process import ROOT


def test_doctor_finds_nothing_wrong_with_vllm_relayed_or_direct(vllm):
    vllm.wait_running(0)
    command = [sys.executable, "-m", "proxy", "doctor", "--json", vllm.tailrace.url, vllm.worker_url + "/v1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    report = json.loads(done.stdout)
    relayed, direct = report["targets"]
    for target in (relayed, direct):
        assert (target["model"], target["outcome"], target["findings"]) == (MODEL, "completed", [])
        assert target["delivery"]["pattern"] == "streaming"
        results = {check["name"]: check["result"] for check in target["checks"]}
        assert set(results.values()) <= {"passed", "refused"}, target["checks"]
        assert results["disconnect"] == "passed"
    assert relayed["delivery"]["at_tailrace"]["outputs"] == relayed["delivery"]["outputs"]
    assert direct["delivery"]["at_tailrace"] is None
    assert (done.returncode, report["culprit"]) == (0, None)
