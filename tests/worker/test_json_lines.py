"""vLLM's `--logging-config.formatter json` hides neither a line's level nor an error."""

import json
from logging import DEBUG, ERROR, INFO, WARNING

import pytest

from proxy.keeper.output import MAX_LINE_CHARACTERS
from proxy.worker.lines import JsonLines, Levels
from tests.support.blocking import launched, state
from tests.support.process import STUB, managed
from tests.worker.test_errors import DEAD, WRAPPER, examined, raised

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory."
PROBE = '127.0.0.1:39756 - "GET /health HTTP/1.1" 200'


def record(level, message, error=None, *, process="EngineCore", frames=1):
    fields = {"asctime": "2026-01-02 03:04:05,123", "levelname": level, "name": "vllm.v1.engine.core"}
    fields |= {"processName": process, "process": len(process), "message": message}
    if error:
        first, *frame, last = raised(error)
        fields["exc_info"] = "\n".join([first, *frame * frames, last])
    return json.dumps(fields)


def as_text(*lines):
    reader = JsonLines()
    return [text for line in lines for text in reader.as_text(line)]


@pytest.mark.parametrize(
    ("level", "line"),
    [
        (ERROR, record("ERROR", "EngineCore failed to start.")),
        (ERROR, record("CRITICAL", "Gone")),
        (ERROR, json.dumps({"message": "x" * 900, "levelname": "ERROR"}, separators=",:")),
        (WARNING, record("WARNING", "Optional", "ImportError: no plugin")),
        (INFO, record("DEBUG", "RuntimeError: as expected")),
        (INFO, json.dumps({"message": record("ERROR", "A prompt."), "levelname": "INFO"})),
        (INFO, record("INFO", PROBE.replace("200", "503"))),
        (DEBUG, record("INFO", PROBE)),
        (INFO, '{"no": "record"}'),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_record_has_its_own_level(level, line):
    assert Levels().of(line) == level


def test_an_error_is_found_in_a_traceback_or_a_message_and_never_in_a_lesser_record():
    noise = [
        record("WARNING", "Optional", "ImportError: no plugin"),
        record("INFO", "A prompt:\nValueError: mine"),
        record("ERROR", "A request failed.", "ValueError: one request's", process="APIServer"),
        record("ERROR", "The output handler failed.", DEAD, process="APIServer"),
    ]
    for fatal in record("ERROR", "Fatal.", OUT_OF_MEMORY), record("ERROR", "\n".join(raised(OUT_OF_MEMORY))):
        assert examined(as_text(fatal, *noise)).worker_error == OUT_OF_MEMORY


def test_a_record_needs_only_its_level_and_message():
    line = json.dumps({"levelname": "ERROR", "message": OUT_OF_MEMORY, "asctime": "today"})
    assert examined(as_text(line)).worker_error == OUT_OF_MEMORY


@pytest.mark.parametrize(
    "line", ['{"levelname": "ERROR", "mess', '{"message": 1}', '{"a":' * 3000, "text"], ids=len
)
def test_what_is_no_record_is_kept_as_it_is(line):
    assert as_text(line) == [line]


def test_a_record_that_never_ends_is_not_held_for_ever():
    pieces = ['{"message": "'.ljust(MAX_LINE_CHARACTERS, "x"), *["x" * MAX_LINE_CHARACTERS] * 20]
    assert as_text(*pieces) == pieces


def test_a_start_is_diagnosed_from_a_record_that_is_longer_than_a_log_line(socket_dir):
    fatal = record(
        "ERROR", "EngineCore failed to start.", "ModuleNotFoundError: No module named 'x'", frames=900
    )
    (socket_dir / "output").write_text("\n".join([fatal, "Bye", *raised(WRAPPER)]))
    with managed(socket_dir, f"cat {socket_dir}/output; exit 1") as tailrace:
        assert tailrace.wait() == 1
    verdict = tailrace.wait_log(event="cannot_start", attempts=1)
    assert verdict["worker_error"] == "ModuleNotFoundError: No module named 'x'"
    assert "installation" in verdict["cause"]
    pieces = [line["line"] for line in tailrace.log.find(event="worker_output", level="error")]
    assert "".join(pieces).startswith(f"{fatal}Traceback")


def test_a_crash_is_quoted_from_its_record(socket_dir):
    (socket_dir / "output").write_text(record("ERROR", "Fatal.", OUT_OF_MEMORY) + "\n")
    with managed(socket_dir, f'{STUB} --uds "$0"; cat {socket_dir}/output') as tailrace:
        tailrace.wait_ready()
        launched(tailrace).children()[0].kill()
        assert state(tailrace, "stopping")["evidence"].endswith(f"Its last error: {OUT_OF_MEMORY}")
