"""CAPTURE_ALL, and which captures stay when there is no room for all."""

import asyncio
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from proxy.capture import folder, recording
from proxy.capture.files import kind_of
from proxy.capture.ranking import HEALTHY
from proxy.runtime import threads
from proxy.settings import load_settings, warnings_about
from tests.history.asking import FLAWED, KEY, WHOLE, ask, capture_of, cut
from tests.support import wire
from tests.support.process import attached
from tests.support.streams import chat_events
from tests.support.waiting import until

PAIR_BYTES = 8192
VERDICTS = {
    "h": b"completed\r\nX-Tailrace-Findings: none",
    "f": b"completed\r\nX-Tailrace-Findings: done_missing",
    "g": b"completed\r\nX-Tailrace-Findings: output_loop",
    "x": b"failed/upstream_closed\r\nX-Tailrace-Findings: none",
    "q": b"cancelled/client_closed\r\nX-Tailrace-Findings: none\r\nX-Tailrace-Quarantined: true",
    "o": b"completed",  # as an earlier release stored an answer with a finding
}


def store(into, letter):
    head = b"HTTP/1.1 200 \r\nX-Tailrace-Outcome: %s\r\n\r\n" % VERDICTS[letter]
    into.write(folder.new_name(), iter([letter.encode()]), iter([head]))


def held(where):
    return "".join(path.read_text() for path in sorted(where.glob("*.request")))


async def test_a_healthy_answer_is_captured_without_its_secrets_and_a_poll_is_not(start, where, check):
    tailrace = await start(CAPTURE_DIR=where, CAPTURE_ALL="true")
    await tailrace.fetch(b"GET /v1/models HTTP/1.1\r\nHost: a\r\nX-Request-Id: poll\r\n\r\n")
    assert (await tailrace.request_line(request_id="poll"))["outcome"] == "completed"
    (await tailrace.begin(ask("left")))[0].close()
    assert await capture_of(tailrace, "left") is None
    _, response = await tailrace.relay(ask("a", ("Authorization", f"Bearer {KEY}"), hf_token="hush"), WHOLE)
    capture = await capture_of(tailrace, "a")
    assert (capture["problem"], check(capture)) == (None, ("completed", None, []))
    assert response.body in Path(capture["response"]).read_bytes()
    request = Path(capture["request"]).read_text()
    assert (KEY in request, "hush" in request, len(list(where.iterdir()))) == (False, False, 2)


async def test_an_answer_that_its_user_stopped_is_captured_and_ranks_as_healthy(start, where):
    tailrace = await start(CAPTURE_DIR=where, CAPTURE_ALL="true")
    client, call, answer = await tailrace.begin_stream(ask("stopped"))
    call.send(wire.chunk(seen := b"".join(chat_events()[:2])))
    await answer.read_body(len(seen))
    client.close()
    response = Path((await capture_of(tailrace, "stopped"))["response"]).read_bytes()
    assert (b"client_closed" in response, seen in response, kind_of(response)) == (True, True, HEALTHY)


async def test_show_names_a_healthy_capture_which_goes_first_after_a_reload(worker, where):
    async with attached(worker, CAPTURE_DIR=where, CAPTURE_ALL="true") as tailrace:
        await tailrace.relay(ask("flawed"), FLAWED)
        await tailrace.relay(ask("whole"), WHOLE)
        flawed, whole = [Path((await capture_of(tailrace, name))["response"]) for name in ("flawed", "whole")]
        show = [sys.executable, "-m", "proxy", "show", "--admin", tailrace.process.admin_address, "whole"]
        assert str(whole) in await asyncio.to_thread(subprocess.check_output, show, text=True, timeout=50)
        await asyncio.to_thread(tailrace.process.reload, "CAPTURE_ALL=false", "CAPTURE_BUDGET=8KiB")
        await until(lambda: not whole.exists(), "the healthy capture to go")
        assert flawed.exists()


def test_capture_all_without_a_folder_gets_a_warning():
    environ = {"TAILRACE_CAPTURE_ALL": "true"}
    assert list(warnings_about(environ, load_settings(environ))) == [
        "TAILRACE_CAPTURE_ALL is ignored until TAILRACE_CAPTURE_DIR is set."
    ]


@pytest.mark.parametrize("relays", ["one", "restarted", "overlapping"])
@pytest.mark.parametrize(
    ("stored", "left"),
    [
        ("xhhhhh", "xhh"),
        ("ffhx", "ffx"),
        ("xgffff", "xgf"),
        ("xfgo", "fgo"),
        ("ohhhh", "ohh"),
        ("xoof", "xof"),
        ("qhhhh", "qhh"),
    ],
)
def test_healthy_answers_go_first_and_then_repeats(where, relays, stored, left):
    folders = [folder.Folder(where, 3 * PAIR_BYTES) for _ in stored]
    for number, letter in enumerate(stored):
        store(folders[{"one": 0, "restarted": number, "overlapping": number % 2}[relays]], letter)
        os.utime(where, (number, number))  # the file system's clock may not tick between two writes
    assert held(where) == left


def test_the_stored_captures_of_format_1_outlast_healthy_answers_and_repeats(where):
    where.mkdir(parents=True)
    for number, path in enumerate(sorted(Path(__file__).parents[1].glob("stored/captures-1/*"))):
        shutil.copy(path, where / f"tailrace-20200101T000000.000000Z-{number // 2:08}{path.suffix}")
    old, captures = set(where.iterdir()), folder.Folder(where, 5 * PAIR_BYTES)
    for letter in "hhfff":
        store(captures, letter)
    assert (old < set(where.iterdir()), len(list(where.iterdir()))) == (True, 10)


def test_healthy_answers_make_way_for_a_failure_on_a_full_disk(where, monkeypatch):
    captures, opened = folder.Folder(where, 100 * PAIR_BYTES), folder._open_privately
    for letter in "fhh":
        store(captures, letter)
    monkeypatch.setattr(
        folder,
        "_open_privately",
        lambda *given: os.open("/dev/full", os.O_WRONLY) if "h" in held(where) else opened(*given),
    )
    store(captures, "x")
    assert held(where) == "fx"


async def test_a_healthy_answer_does_not_push_out_a_failure(start, where):
    tailrace = await start(CAPTURE_DIR=where, CAPTURE_ALL="true", CAPTURE_BUDGET="16KiB")
    await cut(tailrace, ask("cut"))
    await tailrace.relay(ask("flawed"), FLAWED)
    await tailrace.relay(ask("whole"), WHOLE)
    assert "it was healthy" in (await capture_of(tailrace, "whole"))["problem"]
    assert [(await capture_of(tailrace, name))["problem"] for name in ("cut", "flawed")] == [None, None]
    await tailrace.wait_metric("tailrace_captures_total", 1, result="gave_way")


@pytest.mark.parametrize(
    ("module", "name", "limit"), [(threads, "MAX_WAITING", 2), (recording, "HEALTHY_ROOM_BYTES", 100_000)]
)
async def test_a_flood_of_healthy_answers_on_a_slow_disk_costs_a_failure_nothing(
    start, where, monkeypatch, module, name, limit
):
    monkeypatch.setattr(recording, "ROOM_BYTES", 100_000)
    monkeypatch.setattr(module, name, limit)
    tailrace = await start(CAPTURE_DIR=where, CAPTURE_ALL="true")
    await cut(tailrace, ask("first"))
    await capture_of(tailrace, "first")
    opened, paths, answers = folder._open_privately, [], threading.Event()
    monkeypatch.setattr(
        folder,
        "_open_privately",
        lambda *given: paths.append(given[0]) or (answers.wait() and opened(*given)),
    )
    try:
        for _ in range(6):
            await tailrace.relay(ask("whole", user="x" * 28_000), WHOLE)
            await until(lambda: paths, "the writer to reach the disk")
        await tailrace.wait_metric("tailrace_captures_total", 3, result="gave_way")
        await tailrace.relay(ask("flawed", user="x" * 60_000), FLAWED)
        line = await tailrace.request_line(request_id="flawed")
    finally:
        answers.set()
    await tailrace.wait_metric("tailrace_captures_total", 5, result="written")
    assert paths[2].startswith(line["capture"])
