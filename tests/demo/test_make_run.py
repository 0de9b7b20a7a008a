import contextlib
import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from urllib.request import urlopen

import pytest

from deploy.demo import worker
from tests.demo.job import MakeRun, clean_environ, make
from tests.demo.nvidia_smi import answering
from tests.support.needs import program
from tests.support.process import STUB, TailraceProcess
from tests.support.waiting import PROCESS_S, eventually

COMMAND = STUB + " serve {model} --uds {socket}"
CRASH_LINE = r"curl .* kill -9 .*\n"
NO_PACKAGES = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}


def script(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


@contextlib.contextmanager
def running(command):
    with subprocess.Popen(
        ["sh", "-c", f"exec {command}"], stdout=subprocess.PIPE, text=True, env={"PATH": os.environ["PATH"]}
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def paste(line):
    program("curl")
    return running(line)


def answer_to(line):
    with paste(line) as curl:
        return curl.communicate(timeout=PROCESS_S)[0]


def answer_from(model):
    """Only a whole event of a stream has this."""
    return f'"model": "{model}", "choices"'


@pytest.mark.parametrize(
    ("nvidia_smi", "env", "expected"),
    [
        ("echo 'GPU 0: NVIDIA L4 (UUID: GPU-1)'", {}, worker.VLLM),
        ("echo 'GPU 0: NVIDIA L4 (UUID: GPU-1)'", {"CUDA_VISIBLE_DEVICES": ""}, worker.TRANSFORMERS),
        ("echo 'No devices found.'; exit 6", {}, worker.TRANSFORMERS),
        (answering("550.163.01"), {}, worker.TRANSFORMERS),
    ],
    ids=["gpu", "gpu hidden", "no gpu", "old driver"],
)
def test_the_worker_suits_the_machine_and_serves_the_default_model(tmp_path, nvidia_smi, env, expected):
    venv = tmp_path / ".venv-worker"
    script(tmp_path / "bin/nvidia-smi", nvidia_smi)
    script(venv / "bin" / expected.command.split()[0], f'[ "$1" = -m ] && shift 2; exec {STUB} "$@"')
    shutil.copyfile(expected.requirements, venv / "installed.txt")
    env = env | NO_PACKAGES | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    with MakeRun(tmp_path, env, MODEL="", WORKER_URL="") as job:
        assert answer_from("HuggingFaceTB/SmolLM2-135M-Instruct") in answer_to(job.curl_line())
    assert ("will run on the CPU" in job.output) == (expected is worker.TRANSFORMERS)


def test_a_vllm_that_does_not_start_leads_to_the_cpu(tmp_path):
    script(tmp_path / "bin/nvidia-smi", answering("580.65.06"))
    script(tmp_path / ".venv-worker/bin/vllm", "exit 1")
    shutil.copyfile(worker.VLLM.requirements, tmp_path / ".venv-worker/installed.txt")
    env = NO_PACKAGES | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    with MakeRun(tmp_path, env, MODEL="", WORKER_URL="", START_ATTEMPTS=1) as job:
        assert job.wait() != 0
    assert "CUDA_VISIBLE_DEVICES= make run" in job.output


def test_the_curl_line_follows_a_unix_socket_and_quotes_the_model(tmp_path, socket_dir):
    listen = f"unix:{socket_dir}/a b.sock"
    with MakeRun(tmp_path, WORKER_COMMAND=COMMAND, LISTEN=listen, MODEL="it's $mine") as job:
        assert answer_from("it's $mine") in answer_to(job.curl_line())
    assert not (tmp_path / ".venv-worker").exists()


def test_an_idle_demo_prints_nothing_after_its_curl_lines(tmp_path):
    with MakeRun(tmp_path, WORKER_COMMAND=STUB + " serve {model} --port {port}") as job:
        last_line = job.wait_output(CRASH_LINE)
        port = job.wait_output(r"(?<=--port )\d+")

        def probes():
            with urlopen(f"http://127.0.0.1:{port}/stub/state", timeout=PROCESS_S) as answer:
                return json.load(answer)["probes"]

        before = probes()
        eventually(lambda: probes() >= before + 2, probes)
        assert job.output.endswith(last_line + "\n")
        assert '"event"' not in job.output.partition("==> Ready")[2]


def test_the_crash_line_kills_the_worker_and_gets_the_whole_answer(tmp_path):
    command = f"{STUB} serve {{model}} --uds {{socket}} --hold-after 10 --hold-until {tmp_path}/never"
    with MakeRun(tmp_path, WORKER_COMMAND=command, ADMIN_TOKEN="a-long-secret-token") as job:
        line = job.wait_output(CRASH_LINE)
        events = re.findall(r"(?m)^data: (.*)", answer_to(line))
        assert events.pop() == "[DONE]"
        text = "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)
        assert text == "".join(f" t{number}" for number in range(100))
        job.wait_output('"recovery":"continued"')
        # The next worker gets a line with its own pid.
        eventually(lambda: len(set(re.findall(CRASH_LINE, job.output))) == 2, lambda: job.output)


def test_a_model_without_a_chat_template_gets_a_completions_line(tmp_path):
    with MakeRun(tmp_path, WORKER_COMMAND=COMMAND + " --no-chat-template", MODEL="base") as job:
        assert answer_from("base") in answer_to(job.curl_line())


def test_an_attached_worker_is_asked_for_its_model_and_left_running(tmp_path, socket_dir):
    socket = socket_dir / "w.sock"
    with running(f"{STUB} serve theirs --uds {socket}") as attached:
        with MakeRun(tmp_path, WORKER_URL=f"unix:{socket}") as job:
            assert answer_from("theirs") in answer_to(job.curl_line())
        assert attached.poll() is None
    assert "kill" not in job.output
    assert not (tmp_path / ".venv-worker").exists()


def test_a_slow_load_shows_progress_and_ctrl_c_ends_it(tmp_path):
    with MakeRun(tmp_path, WORKER_COMMAND=COMMAND + " --sick") as job:
        job.wait_output(r"Waiting for the worker .* \(\d+ s\)")
        assert any("--sick" in process.cmdline() for process in job.survivors())
    assert "curl" not in job.output
    assert "Traceback" not in job.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
def test_one_signal_to_the_job_lets_an_open_stream_finish(tmp_path, number):
    command = f"{COMMAND} --hold-until {tmp_path}/finish"
    with MakeRun(tmp_path, WORKER_COMMAND=command) as job, paste(job.curl_line()) as curl:
        assert " t0" in curl.stdout.readline()
        job.signal_job(number)
        job.wait_output("draining")
        # A whole request later, a second signal would have cut the stream.
        assert "draining" in answer_to(job.curl_line())
        (tmp_path / "finish").touch()
        assert curl.stdout.read().endswith('"length"}]}\n\ndata: [DONE]\n\n')
        job.wait()


def test_a_second_ctrl_c_does_not_wait_for_an_open_stream(tmp_path):
    command = f"{COMMAND} --hold-until {tmp_path}/never"
    with MakeRun(tmp_path, WORKER_COMMAND=command) as job, paste(job.curl_line()) as curl:
        assert " t0" in curl.stdout.readline()
        job.signal_job(signal.SIGINT)
        job.wait_output("draining")
        job.signal_job(signal.SIGINT)
        assert curl.wait(PROCESS_S) != 0
        job.wait()


def test_killing_the_job_outright_still_stops_the_worker(tmp_path):
    with MakeRun(tmp_path, WORKER_COMMAND=COMMAND) as job:
        job.curl_line()
        job.signal_job(signal.SIGKILL)
        eventually(lambda: not job.survivors(), job.survivors)


def test_a_bad_setting_is_reported_before_a_worker_is_installed(tmp_path):
    with MakeRun(tmp_path, NO_PACKAGES, MAX_BODY="plenty") as job:
        assert job.wait() != 0
    assert "TAILRACE_MAX_BODY" in job.output
    assert not (tmp_path / ".venv-worker").exists()


@pytest.mark.parametrize("kind", ["port", "unix"])
def test_an_address_that_another_tailrace_holds_is_not_announced_as_ready(tmp_path, socket_dir, kind):
    listen = {"port": "127.0.0.1:0", "unix": f"unix:{socket_dir}/taken.sock"}[kind]
    with TailraceProcess(WORKER_COMMAND=COMMAND, MODEL="other", LISTEN=listen) as other:
        other.wait_ready()
        with MakeRun(tmp_path, WORKER_COMMAND=COMMAND, LISTEN=other.address) as job:
            assert job.wait() != 0
    assert "TAILRACE_LISTEN" in job.output
    assert "curl" not in job.output


def test_a_failed_installation_is_reported_and_not_remembered_as_done(tmp_path):
    with MakeRun(tmp_path, NO_PACKAGES) as job:
        assert job.wait() != 0
    assert "The worker was not installed" in job.output
    assert not (tmp_path / ".venv-worker/installed.txt").exists()


def test_an_installation_ends_with_its_last_step_and_stands_if_that_fails(tmp_path):
    (requirements := tmp_path / "requirements.txt").touch()
    (step := tmp_path / "step.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w'); exit(1)")
    server = dataclasses.replace(worker.VLLM, requirements=requirements, last_step=f"python {step}")
    server.install(tmp_path / "venv")
    assert ((tmp_path / "ran").exists(), server.is_installed(tmp_path / "venv")) == (True, True)


def test_an_old_python_is_refused_with_the_fix(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 13)")
    for name in ("pyproject.toml", "requirements.lock"):
        (tmp_path / name).touch()
    result = subprocess.run(
        make(tmp_path, "run", f"PYTHON={sys.executable}"),
        env=clean_environ() | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert "needs Python 3.11 or later" in result.stderr
    assert "PYTHON=python3.12" in result.stderr
    assert not (tmp_path / ".venv").exists()
