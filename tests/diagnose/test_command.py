import gzip
import json
import subprocess
import sys

import pytest

from proxy.cli import main
from proxy.observe.rules import RULES
from tests.diagnose.saved import CHAT, CURL_18, PLAIN, Capture, summary
from tests.support.process import ROOT

UNFINISHED = CHAT.body.partition(b"\n\n")[0] + b"\n\n"
REFUSED = {
    "empty": (b" \r\n", "empty"),
    "binary": (b"\x89PNG\r\n\x1a\n\0\0", "binary"),
    "gzip": (gzip.compress(CHAT.body), "gunzip"),
    "utf-16": (CHAT.body.decode().encode("utf-16"), "iconv"),
    "html": (b"<html><h1>Please sign in</h1></html>", "HTML"),
    "prose": (b"error: the model said nothing\nplease look\n", "not an HTTP response"),
    "yaml": (b"kind: ConfigMap\ndata:\n  a: b\n", "not an HTTP response"),
    "raw request": (CHAT.request, "--request"),
    "request body": (CHAT.request.partition(b"\r\n\r\n")[2], "--request"),
    "ndjson": (b'{"response":"a","done":false}\n{"done":true}\n', "NDJSON"),
    "other json": (b'{"name": "x"}', "not an answer"),
    "bad json": (b'{"choices": oops}', "not valid"),
    "curl -v": (b"*   Trying 127.0.0.1:8080...\n", "curl -v"),
    "only curl's error": (CURL_18, "curl: (18)"),
    "only 100": (b"HTTP/1.1 100 Continue\r\n\r\n", "final response"),
    "two streams": (CHAT.raw * 2, "more than one"),
    "two answers": (PLAIN.raw * 2, "more than one"),
    "edited chunk": (CHAT.raw.replace(b'"smol"', b'"a longer name"'), "chunk 1 "),
}


def test_json_has_the_contracts_keys_and_a_findings_place(check):
    capture = Capture("vllm-0.35.0/chat_stream_usage")
    usage = json.loads(capture.body.split(b"data: ")[-2])["usage"]
    events = capture.body.count(b"data: ") + 1
    assert check(capture.body + UNFINISHED) == {
        "outcome": "completed",
        "reason": None,
        "dialect": "chat",
        "events": events,
        "finish_reasons": ["length"],
        "input_tokens": usage["prompt_tokens"],
        "output_tokens": usage["completion_tokens"],
        "findings": [
            {
                "name": "data_after_end",
                "event": events,
                "offset": len(capture.body),
                "message": RULES["data_after_end"].meaning,
            }
        ],
    }


def test_a_person_gets_the_outcome_and_each_findings_place_cause_and_fix(run):
    status, out, _ = run(UNFINISHED + b"data: [DONE]\n\n")
    assert status == 1
    assert out.startswith("truncated (unfinished): ")
    assert f"finish_missing at event 2, offset {len(UNFINISHED)}\n" in out
    rule = RULES["finish_missing"]
    assert f"cause {rule.cause} fix {rule.fix}" in " ".join(out.split())


def test_text_from_the_file_cannot_drive_the_terminal(run):
    _, out, _ = run(CHAT.body.replace(b'"length"', rb'"\u001b[2J\n\u009b\u202e"'))
    assert r"\x1b[2J\n\x9b\u202e" in out
    _, _, err = run(b"curl: (7) \x1b[2J\n")
    assert r"\x1b[2J" in err
    assert (out + err).replace("\n", "").isprintable()


def test_ignored_findings_apply_whatever_the_other_settings(check, run, monkeypatch):
    monkeypatch.setenv("TAILRACE_MAX_BODY", "big")
    monkeypatch.setenv("TAILRACE_IGNORE_FINDINGS", "done_missing, typo")
    body = CHAT.body.removesuffix(b"data: [DONE]\n\n")
    assert summary(check(body)) == ("completed", "-")
    assert "leaves out: done_missing.\nTAILRACE_IGNORE_FINDINGS names no such finding: typo" in run(body)[1]


@pytest.mark.parametrize("kind", REFUSED)
def test_a_file_that_is_no_response_exits_2_and_says_why(kind, run):
    data, why = REFUSED[kind]
    status, out, err = run(data, None, "--json")
    assert (status, out) == (2, "")
    assert "/response: " in err
    assert why in err


@pytest.mark.parametrize(
    ("data", "why"),
    [(b"", "empty"), (CHAT.raw, "a response"), (PLAIN.body, "a response"), (b"{'n': 2}", "JSON object")],
    ids=["empty", "raw response", "response body", "python"],
)
def test_a_file_that_is_no_request_exits_2_and_says_why(data, why, run):
    status, _, err = run(CHAT.raw, data)
    assert status == 2
    assert "/request: " in err
    assert why in err


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_a_json_error_in_the_request_gives_its_position(line_end, run):
    body = b'\n{\n  "model": "m"\n  "n": 2\n}'.replace(b"\n", line_end)
    status, _, err = run(CHAT.raw, body)
    assert status == 2
    assert "line 4, column 3: Expecting ',' delimiter" in err
    assert "line 4, column 3" in run(CHAT.raw, b"POST /v1/chat/completions HTTP/1.1\r\n\r\n" + body)[1]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["."], "directory"),
        (["no-such-file"], "No such file"),
        (["/dev/zero"], "256 MiB"),
        (["-", "--request", "-"], "not both"),
    ],
)
def test_what_cannot_be_read_exits_2_and_says_why(arguments, why, capsys):
    assert main(["check", *arguments]) == 2
    assert why in capsys.readouterr().err


def test_stdin_is_read_without_loading_the_server():
    command = [sys.executable, "-X", "importtime", "-m", "proxy", "check", "-"]
    done = subprocess.run(command, input=CHAT.curl, capture_output=True, cwd=ROOT, check=True)
    assert done.stdout.startswith(b"completed: ")
    assert b"msgspec" in done.stderr
    assert b"aiohttp" not in done.stderr
    assert b"pydantic" not in done.stderr
