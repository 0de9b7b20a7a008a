"""Which of a worker's lines stand out in the log, and which stay out of it."""

from logging import DEBUG, ERROR, INFO, WARNING
from pathlib import Path

import pytest

from proxy.worker.lines import Levels
from tests.support.process import SERVE, managed

STARTS = sorted(Path(__file__).with_name("starts").iterdir())
VLLM = "(APIServer pid=40) {} 01-02 03:04:05 [core.py:900] "
PROBE = 'INFO:     127.0.0.1:39756 - "GET /health HTTP/1.1" 200 OK'
TRACEBACK = "Traceback (most recent call last):"
LINES = {
    ERROR: [
        VLLM.format("ERROR") + "EngineCore failed to start.",
        "\x1b[1;36m(Worker_TP0 pid=7)\x1b[0;0m \x1b[31mCRITICAL\x1b[0m 01-02 03:04:05 [a.py:1] Gone",
        "ERROR:    Exception in ASGI application",
        "CRITICAL:root:gone",
        "2026-01-02 03:04:05,123 - flashinfer.jit - ERROR - no compiler",
        "2026-01-02 03:04:05,123\tERROR worker.py:1 -- gone",
        "[2026-01-02 03:04:05] ERROR core.py:12: gone",
        f"[2026-01-02 03:04:05 TP0] Scheduler hit an exception: {TRACEBACK}",
        "[rank1]:[E102 03:04:05.123456789 ProcessGroupNCCL.cpp:632] Watchdog caught a timeout",
        "F0102 03:04:05.123456 41 file.cc:12] Check failed",
        "torch.OutOfMemoryError: CUDA out of memory.",
        "terminate called after throwing an instance of 'c10::Error'",
        "vllm serve: error: unrecognized arguments: --x",
    ],
    WARNING: [
        VLLM.format("WARNING") + TRACEBACK,
        "WARNING:  Invalid HTTP request received.",
        "[WARNING|logging.py:328] 2026-01-02 03:04:05,123 >> slow",
        "2026-01-02T03:04:05.123456Z  WARN text_generation_launcher: slow",
        "W0102 03:04:05.123000 41 torch/utils/cpp_extension.py:118] No CUDA runtime is found",
        "[W socket.cpp:464] The server socket cannot be initialized",
        "node:41:41 [0] NCCL WARN Error while creating shared memory segment",
        "[2026-01-02 03:04:05] node:41:41 [0] misc/shmutils.cc:87 NCCL WARN Error: failed to extend",
        "/srv/venv/torch/cuda/__init__.py:63: FutureWarning: The pynvml package is deprecated.",
    ],
    INFO: [
        VLLM.format("INFO") + "Received request: prompt: 'ERROR: disk full, WARNING 01-02'",
        VLLM.format("INFO") + f"prompt: {TRACEBACK}",
        VLLM.format("INFO") + f"prompt: '{PROBE}'",
        VLLM.format("DEBUG") + "RuntimeError: as expected",
        "[2026-01-02 03:04:05] Receive: obj=GenerateReqInput(text='ERROR: x')",
        "2026-01-02 03:04:05,123 - INFO - ERROR - is a prompt",
        "node:41:41 [0] NCCL INFO NCCL WARN",
        "Loading weights: 100%, no ERROR so far",
        "ERRORS are rare",
        PROBE.replace("200 OK", "503 Service Unavailable"),
        PROBE.replace("GET /health", "POST /v1/completions"),
    ],
    DEBUG: [
        PROBE,
        '(APIServer pid=40) INFO:      - "GET /health_generate?timeout_s=60 HTTP/1.1" 404 Not Found',
        '127.0.0.1 - - [02/Jan/2026 03:04:05] "GET /v1/models HTTP/1.1" 200 -',
        "srv  log_server_r: request: GET /health 127.0.0.1 200",
    ],
}


@pytest.mark.parametrize(("level", "line"), [(level, line) for level in LINES for line in LINES[level]])
def test_a_line_has_the_level_that_its_start_gives_it(level, line):
    assert Levels().of(line) == level


def test_unmarked_lines_belong_to_their_own_process_traceback_until_it_ends():
    engine, server = "(EngineCore pid=41) ", "(APIServer pid=40) "
    script = [
        (ERROR, engine + TRACEBACK),
        (ERROR, engine + '  File "a.py", line 1, in step'),
        (INFO, server + "  indented by another process"),
        (INFO, engine + "INFO 01-02 03:04:05 [a.py:1] From another thread"),
        (ERROR, engine + "    step()"),
        (ERROR, engine + "zmq.Again"),
        (INFO, engine + "Loading"),
        (INFO, engine + "  a table"),
        (WARNING, "a.py:1: UserWarning: old"),
        (WARNING, "  warnings.warn("),
        (INFO, "Module torchcodec was found but failed to import"),
        (WARNING, TRACEBACK),
        (WARNING, "    find_spec(name)"),
        (WARNING, "ModuleNotFoundError: No module named 'torchcodec'"),
        (ERROR, TRACEBACK),
    ]
    levels = Levels()
    assert [(levels.of(line), line) for _, line in script] == script


@pytest.mark.parametrize("path", STARTS, ids=lambda path: path.stem)
def test_all_that_a_failed_start_says_of_its_error_stands_out(path):
    levels = Levels()
    lines = filter(None, path.read_text().splitlines())
    assert [line for line in lines if levels.of(line) <= INFO and " INFO " not in line] == []


def test_a_crash_and_an_error_in_a_flood_show_in_a_log_of_warnings(socket_dir):
    script = "yes | head -n 30000; echo 'ERROR: gone'; echo 'WARNING: odd'; echo more; kill -9 $$"
    with managed(socket_dir, script, LOG_LEVEL="warning", START_ATTEMPTS=1) as tailrace:
        assert tailrace.wait() == 1
    shown = [(line["level"], line["line"]) for line in tailrace.log.find(event="worker_output")]
    assert shown == [("error", "ERROR: gone"), ("warning", "WARNING: odd")]
    assert [line["level"] for line in tailrace.log.find(event="worker_state")] == ["error"]


def test_a_probes_access_line_shows_in_a_debug_log(socket_dir):
    with managed(socket_dir, f"echo '{PROBE}'; {SERVE}", LOG_LEVEL="debug") as tailrace:
        assert tailrace.wait_log(event="worker_output", line=PROBE)["level"] == "debug"
