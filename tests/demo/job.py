"""`make run` as a shell runs it: a job in a process group of its own."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.needs import program
from tests.support.process import ROOT, is_alive, settings_environ
from tests.support.waiting import PROCESS_S, eventually


def make(folder, *args):
    """The command for the real Makefile in a scratch folder, so that the checkout gains no environment."""
    return [program("make"), "--no-print-directory", "-C", folder, "-f", ROOT / "Makefile", *args]


def clean_environ():
    ours = ("TAILRACE_", "MAKE", "CUDA_VISIBLE_DEVICES")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def hear_signals():
    """Under nohup or `&`, pytest ignores these, and so would its children."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class MakeRun:
    """Leaving the `with` block presses Ctrl-C if the job still runs, and fails if a process outlives it."""

    def __init__(self, folder, env=None, **settings):
        self._folder = folder
        self._env = clean_environ() | settings_environ(settings) | {"PYTHONPATH": str(ROOT)} | (env or {})
        self._seen = set()

    def __enter__(self):
        already_installed = ["--assume-old=.venv/installed-run", f"BIN={Path(sys.executable).parent}"]
        with (self._folder / "terminal").open("w") as terminal:
            self._make = subprocess.Popen(
                make(self._folder, "run", *already_installed),
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=terminal,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=hear_signals,
            )
        self._process = psutil.Process(self._make.pid)
        return self

    def __exit__(self, *_):
        try:
            if self._make.poll() is None:
                self.signal_job(signal.SIGINT)
            self.wait()
            assert not self.survivors(), self.output
        finally:
            for process in self.survivors():
                process.kill()
            self._make.kill()
            self._make.wait()

    @property
    def output(self):
        return (self._folder / "terminal").read_text()

    def wait_output(self, pattern):
        return eventually(lambda: re.search(pattern, self.output, re.MULTILINE), lambda: self.output)[0]

    def curl_line(self):
        return self.wait_output(r"^curl .*\n")

    def survivors(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(self._process.children(recursive=True))
        return [process for process in self._seen if is_alive(process)]

    def signal_job(self, number):
        self.survivors()
        os.killpg(self._make.pid, number)

    def wait(self):
        return self._make.wait(PROCESS_S)
