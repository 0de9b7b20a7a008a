"""CAPTURE_DIR: what is stored, what never is, and what a bad disk costs."""

import asyncio
import errno
import json
import os
import random
import stat
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest

from proxy.capture import files, folder, recording
from proxy.capture.captures import Captures
from proxy.runtime import threads
from proxy.settings import SettingsError, load_settings
from tests.history.asking import FLAWED, KEY, WHOLE, ask, capture_of, cut
from tests.support import wire
from tests.support.process import TailraceProcess, attached
from tests.support.streams import CHAT, EVENTS_BY_PATH, chat_events, event
from tests.support.waiting import PATIENCE_S, until


@pytest.mark.parametrize("path", EVENTS_BY_PATH)
async def test_check_gives_a_capture_the_logs_verdict(start, where, check, path):
    tailrace, events = await start(CAPTURE_DIR=where), EVENTS_BY_PATH[path]
    long = events([f" w{number}" for number in range(2000)])
    answers = {
        "unfinished": wire.STREAM_HEAD + wire.chunked(long[:-4]),
        "error": wire.STREAM_HEAD + wire.chunked([event({"type": "error", "error": {"code": 500}}, "error")]),
        "garbled": wire.STREAM_HEAD + wire.chunked(events(["\ufffd"] * 3)),
        "plain": wire.response(b"{}"),
        "500": wire.response(status="500 Oh"),
    }
    for name, answer in answers.items():
        _, response = await tailrace.relay(ask(name, path=path), answer)
        assert response.body in Path((await capture_of(tailrace, name))["response"]).read_bytes()
    await cut(tailrace, ask("cut", path=path), events()[:3])
    await cut(tailrace, ask("cut-inside", path=path), [events()[0][:20]])
    (await tailrace.begin(ask("headless", path=path)))[1].close()
    for name in (*answers, "cut", "cut-inside", "headless"):
        line = await tailrace.request_line(request_id=name)
        assert check(await capture_of(tailrace, name)) == (
            line["outcome"],
            line["reason"],
            line["findings"] or [],
        )
        assert Path(line["capture"] + ".request").exists()
    await tailrace.wait_metric("tailrace_captures_total", 8, result="written")


async def test_check_knows_who_cut_a_capture_inside_an_event_and_takes_no_text_for_curls(start, where, check):
    tailrace = await start(CAPTURE_DIR=where)
    _, call, response = await tailrace.begin_stream(ask("half"))
    call.send(wire.chunk(chat_events()[0][:20]))
    await response.read_body(20)
    await tailrace.post("/cancel?id=half")
    assert check(await capture_of(tailrace, "half")) == ("cancelled", "operator", [])
    events = [b": curl: (18) transfer closed\n\n", *chat_events()[:-1]]
    await tailrace.relay(ask("quoted"), wire.STREAM_HEAD + wire.chunked(events))
    assert check(await capture_of(tailrace, "quoted")) == ("completed", None, ["done_missing"])


async def test_sound_answers_refusals_and_departed_clients_leave_nothing(start, where):
    tailrace = await start(CAPTURE_DIR=where)
    _, response = await tailrace.relay(ask("whole"), WHOLE)
    assert response.body == b"".join(chat_events())
    await tailrace.fetch(ask("refused", target="/nowhere"))
    (await tailrace.begin_stream(ask("left")))[0].close()
    assert [await capture_of(tailrace, name) for name in ("whole", "refused", "left")] == [None] * 3
    await tailrace.relay(ask("flawed"), FLAWED)
    capture = await capture_of(tailrace, "flawed")
    assert set(map(str, where.iterdir())) == {capture["request"], capture["response"]}


async def test_files_are_private_hold_no_credential_and_have_names_of_ours(start, where):
    tailrace = await start(CAPTURE_DIR=where)
    headers = [("Authorization", f"Bearer {KEY}"), ("Cookie", "a=hush"), ("X-Odd", "hush")]
    theirs = dict.fromkeys(("X-API-Key", "Private-Token", "Subscription-Key"), "hush")
    tools = [{"type": "mcp", "headers": theirs}, {"authorization_token": 'hu\\"sh-hush'}]
    request = ask("../../x", *headers, target="/v1/chat/completions?key=hush&beta=true", tools=tools)
    refusal = json.dumps({"error": {"message": f"{KEY} is wrong"}}).encode()
    call, response = await tailrace.relay(request, wire.response(refusal, [("Set-Cookie", "hush")], "400 No"))
    assert (b"hush" in call.body, response.body) == (True, refusal)
    await capture_of(tailrace, "../../x")
    assert stat.S_IMODE(where.stat().st_mode) == 0o700
    for path in where.iterdir():
        assert (path.name.startswith("tailrace-2"), stat.S_IMODE(path.stat().st_mode)) == (True, 0o600)
        head, _, body = path.read_bytes().partition(b"\r\n\r\n")
        assert b"hush" not in head + body
        assert KEY.encode() not in head + body
        assert len(body) == len(call.body if path.suffix == ".request" else refusal)
        json.loads(body)


@pytest.mark.parametrize("status", ["401 No", "403 No"])
async def test_a_request_that_the_worker_does_not_let_in_leaves_nothing(start, where, status):
    tailrace = await start(CAPTURE_DIR=where)
    await tailrace.relay(ask("refused"), wire.response(status=status))
    assert (await capture_of(tailrace, "refused"), list(where.iterdir())) == (None, [])


async def test_only_the_holders_of_a_workers_keys_can_get_anything_written(start, where):
    tailrace = await start(CAPTURE_DIR=where, WORKER_API_KEY="known", ROUTES="*")

    async def is_captured(key, status=None, method=b"POST", **options):
        name = f"r{len(tailrace.worker.calls)}"
        request = ask(name, ("Authorization", f"Bearer {key}"), **options).replace(b"POST", method, 1)
        _, call = await tailrace.begin(request)
        call.send(wire.response(status=f"{status} Oh")) if status else call.close()
        return await capture_of(tailrace, name) is not None

    assert not await is_captured("wrong", 200, target="/tokenize")
    assert not await is_captured("wrong", 400, target="/tokenize")
    assert not await is_captured("wrong", 405, b"OPTIONS")
    assert not await is_captured("wrong", 502)
    assert not await is_captured("wrong")
    assert list(where.iterdir()) == []
    assert await is_captured("known")
    assert await is_captured("known", 400, target="/tokenize")
    assert await is_captured("second", 400)
    await is_captured("second", 200)
    assert await is_captured("second")


@pytest.mark.parametrize("on_unix", [False, True])
async def test_the_curl_line_sends_the_clients_own_request_again(start, worker, where, socket_dir, on_unix):
    listen = {"LISTEN": f"unix:{socket_dir}/main.sock"} if on_unix else {}
    tailrace = await start(CAPTURE_DIR=where, COUNT_TOKENS="true", CLIENT_HEADER="X-Team", **listen)
    request = ask("a", ("X-Team", "a'b $(exit 1)"), ("Authorization", f"Bearer {KEY}"), user="\r\n\r\né")
    first, _ = await tailrace.relay(request, FLAWED)
    capture = await capture_of(tailrace, "a")
    assert Path(capture["request"]).read_bytes().endswith(request.partition(b"\r\n\r\n")[2])
    options = {"shell": True, "env": {"PATH": os.environ["PATH"], "OPENAI_API_KEY": "new"}}
    sending = asyncio.ensure_future(asyncio.to_thread(subprocess.check_output, capture["curl"], **options))
    again = await worker.next_call()
    again.send(WHOLE)
    assert b"[DONE]" in await sending
    assert (again.body, again.header("Authorization")) == (first.body, "Bearer new")
    assert again.header("X-Team") == "a'b $(exit 1)"


async def test_a_change_that_keeps_the_bodys_length_does_not_reach_the_capture(start, where):
    tailrace = await start(CAPTURE_DIR=where, COUNT_TOKENS="true")
    body = b'{"stream":true,"stream_options":{"include_usage":null,"continuous_usage_stats":null}}'
    call, _ = await tailrace.relay(wire.post(CHAT, body, [("X-Request-Id", "a")]), FLAWED)
    assert json.loads(call.body)["stream_options"]["include_usage"] is True
    assert Path((await capture_of(tailrace, "a"))["request"]).read_bytes().endswith(body)


async def test_a_long_head_takes_little_of_the_history(start, where):
    tailrace = await start(CAPTURE_DIR=where)
    target = f"/v1/responses/{'x' * 6000}?{'beta=1&' * 100}stream={'y' * 1000}"
    await tailrace.relay(
        ask("a", *[("Accept", "z" * 250)] * 90, target=target), wire.response(status="500 Oh")
    )
    curl = (await capture_of(tailrace, "a"))["curl"]
    assert (len(curl) < 1500, "application/json" in curl) == (True, True)


async def test_a_fault_in_capturing_does_not_cost_the_request_its_line(start, where, monkeypatch):
    tailrace = await start(CAPTURE_DIR=where)
    monkeypatch.setattr(files, "plan", None)
    assert (await tailrace.relay(ask("a"), FLAWED))[1].ending == "complete"
    assert (await tailrace.request_line())["findings"] == ["done_missing"]
    tailrace.log.lines.remove(await tailrace.wait_log(event="internal_error"))


def test_a_thread_that_the_system_refuses_is_asked_for_again(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with closing(threads.Errands("writer")) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            assert writer.submit(int) is None
        assert writer.submit(int).result(PATIENCE_S) == 0


async def test_a_relative_folder_under_a_name_that_is_not_utf8_is_a_bad_setting(tmp_path, monkeypatch):
    (odd := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    monkeypatch.chdir(odd)
    settings = load_settings({"TAILRACE_CAPTURE_DIR": "captures"})
    with pytest.raises(SettingsError, match="cannot be printed"):
        await Captures(settings, settings.listen, print, lambda: None).check_folder()


async def test_the_oldest_go_at_the_budget_and_nothing_else_is_removed(start, where):
    where.mkdir(parents=True)
    old = "tailrace-20200101T000000.000000Z-0000000"
    others = [where / name for name in ("notes.request", f"{old}0.request.bak", "target")]
    for path in (*others, where / f"{old}1.response", where / f"{old}2.request.part"):
        path.write_bytes(bytes(9000))
    (link := where / f"{old}1.request").symlink_to("target")
    (inner := where / f"{old}3.response").mkdir()
    tailrace = await start(CAPTURE_DIR=where, CAPTURE_BUDGET="32KiB")
    for number in range(10):
        await tailrace.relay(ask(f"r{number}"), FLAWED)
    await tailrace.relay(ask("huge", user="x" * 33_000), FLAWED)
    await tailrace.wait_metric("tailrace_captures_total", 1, result="too_large")
    huge = await capture_of(tailrace, "huge")
    assert (huge["request"], huge["curl"], "was over" in huge["problem"]) == (None, None, True)
    kept = [(await capture_of(tailrace, f"r{number}"))["problem"] is None for number in range(10)]
    assert kept == [False] * 6 + [True] * 4
    ours = set(where.iterdir()) - {*others, link, inner}
    assert (len(ours), len(list(where.iterdir()))) == (2 * sum(kept), 2 * sum(kept) + 5)
    assert sum(path.stat().st_blocks * 512 for path in ours) <= 32 * 1024


async def test_a_full_disk_costs_counted_captures_and_leaves_no_half(start, where, monkeypatch):
    tailrace, opened = await start(CAPTURE_DIR=where), folder._open_privately

    def on_a_full_disk(path, flags):
        return os.open("/dev/full", os.O_WRONLY) if ".response" in path else opened(path, flags)

    with monkeypatch.context() as patch:
        patch.setattr(folder, "_open_privately", on_a_full_disk)
        assert (await tailrace.relay(ask("lost"), FLAWED))[1].ending == "complete"
        await tailrace.wait_metric("tailrace_captures_total", 1, result="disk_error")
    assert os.strerror(errno.ENOSPC) in (await tailrace.wait_log(event="capture_lost"))["message"]
    lost = await capture_of(tailrace, "lost")
    assert (lost["response"], lost["curl"], os.strerror(errno.ENOSPC) in lost["problem"]) == (
        None,
        None,
        True,
    )
    where.rmdir()
    await tailrace.relay(ask("kept"), FLAWED)
    kept = await capture_of(tailrace, "kept")
    assert kept["problem"] is None
    Path(kept["response"]).unlink()
    assert "not there" in (await capture_of(tailrace, "kept"))["problem"]


async def test_a_disk_that_does_not_answer_holds_no_stream_up(start, where, monkeypatch):
    tailrace, reached, answers = await start(CAPTURE_DIR=where), threading.Event(), threading.Event()
    opened = folder._open_privately
    monkeypatch.setattr(threads, "MAX_WAITING", 2)
    monkeypatch.setattr(
        folder, "_open_privately", lambda *given: reached.set() or (answers.wait() and opened(*given))
    )
    try:
        for number in range(5):
            assert (await tailrace.relay(ask(f"r{number}"), FLAWED))[1].ending == "complete"
            await until(reached.is_set, "the writer to reach the disk")
        await tailrace.wait_metric("tailrace_captures_total", 2, result="slow_disk")
        assert "does not answer" in (await capture_of(tailrace, "r0"))["problem"]
        assert "too far behind" in (await capture_of(tailrace, "r4"))["problem"]
    finally:
        answers.set()
    await tailrace.wait_metric("tailrace_captures_total", 3, result="written")


async def test_recordings_share_bounded_memory_and_give_it_back(start, where, monkeypatch):
    monkeypatch.setattr(recording, "ROOM_BYTES", 100_000)
    tailrace = await start(CAPTURE_DIR=where)
    noise = random.Random(0).randbytes(200_000)
    assert (await tailrace.relay(ask("large"), wire.response(noise, status="500 Oh")))[1].body == noise
    await tailrace.wait_metric("tailrace_captures_total", 1, result="no_memory")
    for number in range(3):
        await tailrace.relay(ask("whole", user="x" * 60_000), WHOLE)
        await tailrace.relay(ask("flawed", user="x" * 60_000), FLAWED)
        await tailrace.wait_metric("tailrace_captures_total", number + 1, result="written")


async def test_a_folder_that_cannot_be_used_is_a_bad_setting_at_the_start_and_in_a_reload(worker, tmp_path):
    (tmp_path / "file").touch()
    with TailraceProcess(WORKER_URL=worker.url, CAPTURE_DIR=tmp_path / "file") as process:
        assert await asyncio.to_thread(process.wait) == 2
    async with attached(worker, CAPTURE_DIR=tmp_path / "good") as tailrace:
        ran = await asyncio.to_thread(tailrace.process.reload, f"CAPTURE_DIR={tmp_path}/file/under")
        assert (ran.returncode, "TAILRACE_CAPTURE_DIR cannot be used" in ran.stderr) == (2, True)
        (tmp_path / "good").rmdir()
        (tmp_path / "good").touch()
        (await tailrace.leader()).kill()
        await tailrace.wait_log(event="relay_restarted")
        assert (await tailrace.relay(ask("a"), WHOLE))[1].status == 200
