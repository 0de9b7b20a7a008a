"""The cause of a crash in service, and the requests that vLLM's dump names."""

import csv
import json
import shlex
import signal
from pathlib import Path

import pytest

from proxy.keeper.output import MAX_LINE_CHARACTERS
from proxy.worker import crashes
from proxy.worker.errors import ErrorFinder
from tests.support.blocking import admin, launched, status
from tests.support.process import STUB, managed
from tests.worker.test_errors import DEAD, ENGINE, SERVER, raised

CRASHES = Path(__file__).with_name("crashes")
EXPECTED = list(csv.reader((CRASHES / "expected.tsv").read_text().splitlines(), delimiter="\t"))[1:]
OLD_ERROR = raised("ValueError: another caller's prompt is too long", SERVER)
FATAL = [ENGINE + "EngineCore encountered a fatal error."]


def examined(lines, exit_status):
    finder = ErrorFinder()
    for line in lines:
        finder.read(line, 1)
    crash, error = crashes.examine_crash(lines, finder.root(0), exit_status)
    return crash, error and error.quote()


@pytest.mark.parametrize(("name", "end", "words"), EXPECTED)
def test_each_usual_crash_is_named_in_the_log_and_the_status(socket_dir, name, end, words):
    last_step = "kill -KILL $$" if end == "KILL" else f"exit {end}"
    script = f'trap "cat {shlex.quote(str(CRASHES / name))}; {last_step}" HUP; {STUB} --uds "$0" & wait'
    with managed(socket_dir, script) as tailrace:
        tailrace.wait_ready()
        launched(tailrace).send_signal(signal.SIGHUP)
        line = tailrace.wait_log(event="worker_crashed")
        assert words in f"{line['cause']} {line['fix']}"
        tailrace.wait_ready(count=2)
        told = " ".join(map(str, status(tailrace)["last_failure"].values()))
        assert (words in told, line["fix"] in told) == (True, True)
        assert "maximum context length" not in told + json.dumps(line)
        assert "req-7f3a" not in admin(tailrace, "/readyz")[1]


@pytest.mark.parametrize(
    ("error", "words", "may_be_a_request"),
    [
        ("RuntimeError: CUDA error: out of memory", "GPU ran out", True),
        (
            "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`",
            "GPU ran out",
            True,
        ),
        ("RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered", "illegal", True),
        ("RuntimeError: CUDA error: misaligned address", "illegal", True),
        ("RuntimeError: Triton Error [CUDA]: device-side assert triggered", "assert", True),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "hardware", False),
        ("RuntimeError: CUDA error: unspecified launch failure", "hardware", False),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", "host ran out", True),
        ("ray.exceptions.OutOfMemoryError: killed due to the node running low on memory", "host", False),
        ("TimeoutError: RPC call to execute_model timed out.", "rank hung", True),
        ("RuntimeError: NCCL error: remote process exited or there was a network error", "NCCL", False),
        ("RuntimeError: Decode out of memory. Try to lower your batch size.", "SGLang", True),
        ("KeyError: 'chatcmpl-1'", "a bug", True),
        ("AssertionError", "a bug", True),
    ],
)
def test_the_engines_error_gives_the_cause(error, words, may_be_a_request):
    crash, quoted = examined([*OLD_ERROR, *FATAL, *raised(error, ENGINE), *raised(DEAD, SERVER)], 0)
    assert (words in crash.cause, crash.may_be_a_request, quoted) == (True, may_be_a_request, error)


@pytest.mark.parametrize(
    ("exit_status", "crash"),
    [
        (-9, crashes.KILLED),
        (137, crashes.KILLED),
        (-15, crashes.STOPPED),
        (0, crashes.STOPPED),
        (None, None),
    ],
)
def test_another_callers_error_is_never_the_last_one(exit_status, crash):
    assert examined(OLD_ERROR, exit_status) == (crash, None)


@pytest.mark.parametrize(
    ("lines", "exit_status", "crash"),
    [
        ([], -11, crashes.NATIVE_FAULT),
        ([], 3, crashes.UNKNOWN),
        ([ENGINE + "Worker proc W-1 died unexpectedly (exit code: -11)"], 0, crashes.NATIVE_FAULT),
        ([ENGINE + "Worker proc W-1 died unexpectedly (exit code: -9)"], 0, crashes.KILLED),
        (["Fatal Python error: Segmentation fault", *raised(DEAD, SERVER)], 0, crashes.NATIVE_FAULT),
        (["python: a.c:9: f: Assertion `n > 0' failed.", *raised(DEAD, SERVER)], 0, crashes.NATIVE_FAULT),
        ([*raised("MemoryError", SERVER), *raised(DEAD, SERVER)], 0, crashes.KILLED),
        (["!!!!!!! Segfault encountered !!!!!!!", *raised(DEAD, SERVER)], 0, crashes.NATIVE_FAULT),
    ],
)
def test_a_death_without_an_exception(lines, exit_status, crash):
    assert examined(lines, exit_status)[0] == crash


@pytest.mark.parametrize("speaker", [SERVER, ""])
def test_a_stream_that_has_begun_does_not_hide_the_dead_engine(speaker):
    late = [
        *raised(DEAD, speaker),
        speaker + "The above exception was the direct cause of the following exception:",
        *raised("RuntimeError: Caught handled exception, but response already started.", speaker),
    ]
    assert examined(late, 0) == (crashes.KILLED, DEAD)
    assert examined([*raised("KeyError: 7", ENGINE), *late], 0) == (crashes.OWN_ERROR, "KeyError: 7")


def test_a_dump_is_read_across_the_pieces_of_its_line():
    running = [f"chatcmpl-run-{number}-0123abcd" for number in range(2000)]
    line = (
        f"{ENGINE}Dumping scheduler output for model execution: SchedulerOutput(scheduled_new_reqs=["
        "NewRequestData(req_id=1_cmpl-my-id-0-9f3a7c21,prompt_token_ids_len=9), "
        f"NewRequestData(req_id=resp_77-9f3a7c21,x=1)], CachedRequestData(req_ids={running},new=[])"
    )
    dump = crashes.Dump()
    for start in range(0, len(line), MAX_LINE_CHARACTERS):
        dump.read(line[start : start + MAX_LINE_CHARACTERS])
    dump.read("NewRequestData(req_id=later,")
    assert [dump.place_of(name).name for name in ("my-id", "resp_77", "later")] == ["NEW", "NEW", "NO"]
    assert {dump.place_of(f"run-{number}").name for number in range(2000)} == {"RUNNING"}
