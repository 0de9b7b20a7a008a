#!/usr/bin/python3
"""Installed as /opt/vllm/bin/vllm, beside stub_worker.py. It takes the arguments that the units give."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import stub_worker

_, verb, model, *flags = sys.argv
assert verb == "serve"

# vLLM writes to these three places, so the sandbox must allow it.
cache = Path.home() / ".cache"
cache.mkdir(exist_ok=True)
with (cache / "loaded").open("a") as loaded:
    print(model, file=loaded)
for folder in ("/tmp", "/dev/shm"):
    tempfile.TemporaryFile(dir=folder).close()

# Like vLLM's engine, it outlives a parent that is killed.
subprocess.Popen(["stand-in-engine", "infinity"], executable="sleep", start_new_session=True)

sys.argv[1:] = [flag for flag in flags if flag != "--disable-uvicorn-access-log"]
sys.argv += ["--start-delay", os.environ.get("STAND_IN_LOAD_S", "0")]
stub_worker.main()
