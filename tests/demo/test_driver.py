"""The manual's commands for installing vLLM, with stand-ins for sudo and nvidia-smi."""

import subprocess
import sys

import pytest

from tests.demo.nvidia_smi import answering
from tests.support.process import ROOT
from tests.system.manual import commands


@pytest.mark.parametrize(
    ("nvidia_smi", "complaint"),
    [
        (answering("580.65.06"), None),
        (answering("1000.1", "12.0"), None),
        (answering("580.65.06", "[N/A]"), None),
        (answering("535.247.01"), "driver is 535.247.01, and vLLM needs 580 or later"),
        (answering("580.65.06", "7.0"), "capability 7.0, and vLLM needs 7.5"),
        ("echo 'Failed to initialize NVML'; exit 18", "lists no GPU"),
    ],
)
def test_the_manual_downloads_vllm_only_where_it_can_run(tmp_path, nvidia_smi, complaint):
    stand_ins = {"nvidia-smi": nvidia_smi, "sudo": 'echo "$@"', "python3": f'exec {sys.executable} -S "$@"'}
    for name, line in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    script = "".join(commands("2. Install vLLM"))
    done = subprocess.run(
        ["/bin/sh", "-c", script], cwd=ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True
    )
    if complaint:
        assert complaint in done.stderr
        assert done.stdout == ""
    else:
        assert f"pip install {(ROOT / 'deploy/demo/worker-gpu.txt').read_text()}" in done.stdout
        assert done.stdout.endswith("/opt/vllm/bin/vllm download-kernels\n")
