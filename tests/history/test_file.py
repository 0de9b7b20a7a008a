"""The history outlasts its relay and its instance, and no fault of its file costs a request."""

import json
import os
import resource
import shutil
import sqlite3
import stat
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from proxy.exchange import Exchange, Query
from proxy.report import history as history_module
from proxy.report.history_file import HistoryError, read_only
from proxy.report.store import FORMAT, Store
from proxy.worker.lifecycle import StateChange
from tests.history.asking import WHOLE, account, ask, cut, look_up
from tests.history.keeping import find, leading, note
from tests.support import wire
from tests.support.inprocess import running
from tests.support.process import attached, driven, managed
from tests.support.streams import chat_events
from tests.support.waiting import until


@pytest.fixture
def file(tmp_path):
    return tmp_path / "it's new" / "history.db"


async def ids(tailrace, query=""):
    return [row["request_id"] for row in (await tailrace.admin(f"/requests?{query}")).json()["requests"]]


def open_in(file, text=""):
    with closing(sqlite3.connect(file)) as database:
        return sum(text.encode() in row for (row,) in database.execute("SELECT record FROM open_requests"))


async def until_problem(tailrace, words):
    async def has_it():
        return words in ((await tailrace.status())["history"]["problem"] or "")

    await until(has_it, f"a problem with {words!r}")


async def test_requests_failures_sums_and_charts_outlast_a_restart_in_private_files(worker, file):
    async with running(worker, HISTORY_FILE=file) as first:
        await first.relay(ask("fine", user="ann", messages=[{"role": "user", "content": "secret"}]), WHOLE)
        await cut(first, ask("cut"))
        before = await account(first, "fine")
        assert "ann" not in json.dumps(await first.request_line(request_id="fine"))
        assert {stat.S_IMODE(path.stat().st_mode) for path in file.parent.iterdir()} == {0o600}
    assert b"secret" not in file.read_bytes()
    async with running(worker, HISTORY_FILE=file) as second:
        assert await account(second, "fine") == before
        assert (before["user"], await ids(second, "user=ann")) == ("ann", ["fine"])
        assert [row["requests"] for row in (await second.admin("/usage")).json()["usage"]] == [2]
        status = await second.status()
        assert [row["request_id"] for row in status["recent_failures"]] == ["cut"]
        assert sum(point["outcomes"].get("truncated", 0) for point in status["series"]["points"]) == 1
        assert [change["state"] for change in status["worker"]["history"]].count("ready") == 2
        assert status["history"] == {"file": str(file), "problem": None, "dropped": 0, "relay_crashes": []}


async def test_overlapping_relays_write_to_one_history(worker):
    async with attached(worker) as tailrace:
        client, call = await tailrace.begin(ask("old"))
        await tailrace.begin(ask("open"))
        await tailrace.reload()
        await tailrace.relay(ask("new"), WHOLE)
        await account(tailrace, "new")  # its end is noted only after its client has the answer
        call.send(WHOLE)
        await client.read_response()
        await tailrace.request_line(2)
        assert await ids(tailrace) == ["open", "old", "new"]
        assert (await tailrace.status())["history"]["relay_crashes"] == []


@pytest.mark.parametrize("victim", ["leader", "old relay", "everything"])
async def test_what_a_killed_relay_had_open_is_recorded_as_lost_and_the_charts_stay(worker, file, victim):
    async def assert_recorded(tailrace):
        line = await tailrace.request_line(reason="relay_lost")
        assert (line["request_id"], line["outcome"], line["model"]) == ("open", "truncated", "test-model")
        lost = await account(tailrace, "cmpl-opened")
        assert (lost["user"], lost["explanations"][0]["name"]) == ("ann", "truncated/relay_lost")
        assert await ids(tailrace, "outcome=completed") == ["slow"]
        status = await tailrace.status()
        assert [crash["lost"] for crash in status["history"]["relay_crashes"]] == [1]
        for outcome in ("completed", "truncated"):
            assert sum(point["outcomes"].get(outcome, 0) for point in status["series"]["points"]) == 1
        await tailrace.wait_metric("tailrace_requests_total", 1, reason="relay_lost")

    def lost_for_a_reader():
        with read_only(file) as store:
            lost = [exchange.request_id for _, exchange in store.search(Query(outcome="relay_lost"), 9)]
            return lost, sum(row["requests"] for row in store.usage(None, None).usage) - 1

    async with attached(worker, HISTORY_FILE=file, DRAIN_TIMEOUT=0) as tailrace:
        client, call = await tailrace.begin(ask("slow"))
        _, opened, _ = await tailrace.begin_stream(ask("open", user="ann"))
        await ids(tailrace)
        await until(lambda: open_in(file) == 2, "both to be in the file")
        opened.send(wire.chunk(chat_events()[0].replace(b"cmpl-1", b"cmpl-opened")))
        await until(lambda: open_in(file, "cmpl-opened") == 1, "its answer's id to be there")
        call.send(WHOLE)
        await client.read_response()
        await until(lambda: open_in(file) == 1, "one to have left")
        assert lost_for_a_reader() == ([], 0)
        relay = tailrace.process.relay
        if victim == "old relay":
            await tailrace.reload()
        elif victim == "everything":
            relay.suspend()
            tailrace.process.send_signal(9)
        relay.kill()
        if victim != "everything":
            await assert_recorded(tailrace)
            return
    await until(lambda: lost_for_a_reader() == (["open"], 1), "the file alone to show it")
    async with attached(worker, HISTORY_FILE=file) as tailrace:
        await assert_recorded(tailrace)
    assert lost_for_a_reader() == (["open"], 1)


@pytest.mark.parametrize("disk_hangs", [False, True])
async def test_a_request_is_logged_only_once_a_crash_would_not_log_it_again(
    start, file, monkeypatch, disk_hangs
):
    monkeypatch.setattr(history_module, "_LOG_WAITS_S", 0.05 if disk_hangs else 30)
    tailrace, gate = await start(HISTORY_FILE=file), threading.Event()
    client, call = await tailrace.begin(ask("long"))
    await ids(tailrace)
    await until(lambda: open_in(file), "it to be in the file")
    # The time is the stimulus: a write that takes longer than the log's.
    tailrace.service.wiring.history._errands.submit(lambda: gate.wait(30 if disk_hangs else 0.3))
    call.send(WHOLE)
    await client.read_response()
    await tailrace.request_line(request_id="long")
    assert bool(open_in(file)) == disk_hangs
    gate.set()


async def test_a_start_that_stops_at_once_keeps_what_a_dead_relay_had_open(file):
    async with leading(file):
        pass
    with closing(sqlite3.connect(file, isolation_level=None)) as database:
        Store(database).note_open(7, time.time(), [(time.time(), Exchange("open", 1))], ())
    Path(f"{file}-relay-7").touch()
    async with leading(file):
        pass
    with read_only(file) as store:
        assert ([one.reason for _, one in store.search(Query("open"), 9)], store.unfiled) == (
            ["relay_lost"],
            [],
        )


async def test_two_instances_never_mix_even_if_they_are_given_one_file(file):
    for order in (("a:1", "b:1"), ("b:1", "a:1")):
        async with leading(file, instance=order[0]) as one:
            await note(one, order[0])
            async with leading(file, instance=order[1]) as other:
                await note(other, order[1])
                assert (await find(one, f"{order[1]}0"), await find(other, f"{order[0]}0")) == ([], [])
    async with leading(file, instance="a:1") as first, leading(file, instance="a:1") as second_start:
        await note(second_start, "a:1")
        assert len(await find(first, "a:10")) == 3


async def test_a_file_goes_with_its_unit_to_a_new_address_and_never_to_another_unit(file):
    found, a, b = [], "/run/a", "/run/b"
    for instance, unit in (("a:1", a), ("a:1", None), ("b:1", b), ("a:2", a), ("b:1", b)):
        async with leading(file, instance=instance, unit=unit) as history:
            await note(history, "same", client=unit)
            found.append([exchange.client for _, exchange in await find(history, "same0")])
    assert found == [[a], [None, a], [b], [a, None, a], [b, b]]


async def test_each_instance_has_its_own_file_in_the_state_directory(tmp_path, socket_dir):
    found = []
    for name in ("a", "b", "a"):
        process = managed(
            socket_dir, env={"STATE_DIRECTORY": str(tmp_path)}, LISTEN=f"unix:{socket_dir}/{name}"
        )
        async with driven(process) as tailrace:
            await tailrace.fetch(ask(name))
            await tailrace.request_line()
            found.append(await ids(tailrace))
    assert found == [["a"], ["b"], ["a", "a"]]
    assert len(list(tmp_path.glob("*.sqlite3"))) == 2


@pytest.mark.parametrize(
    ("statement", "words"),
    [(f"PRAGMA user_version = {FORMAT + 1}", "later release"), ("CREATE TABLE mine (a)", "another program")],
)
async def test_a_file_that_is_not_for_this_release_is_left_alone(worker, tmp_path, statement, words):
    with closing(sqlite3.connect(file := tmp_path / "history")) as database:
        database.execute(statement)
    before = file.read_bytes()
    async with running(worker, HISTORY_FILE=file) as tailrace:
        await tailrace.relay(ask("a"), WHOLE)
        assert (await account(tailrace, "a"))["outcome"] == "completed"
        await until_problem(tailrace, words)
        await tailrace.wait_metric("tailrace_history_dropped_total", 1)
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (before, [file])
    with pytest.raises(HistoryError, match=words), read_only(file):
        pass


@pytest.mark.parametrize("spared_bytes", [0, 4096])
async def test_a_damaged_file_is_set_aside_and_a_new_one_begun(start, file, spared_bytes):
    async with leading(file) as history:
        await note(history, "old", 100)
    damaged = file.read_bytes()[:spared_bytes].ljust(file.stat().st_size, b"\x55")
    file.write_bytes(damaged)
    tailrace = await start(HISTORY_FILE=file)
    await until_problem(tailrace, ".damaged")
    await tailrace.relay(ask("new"), WHOLE)
    assert await ids(tailrace) == ["new"]
    assert Path(f"{file}.damaged").read_bytes() == damaged
    assert (await tailrace.status())["history"]["dropped"] == 0


async def test_a_damaged_file_goes_once_the_budget_has_no_room_for_it(file):
    budget_bytes, damaged = 2**21, Path(f"{file}.damaged")
    file.parent.mkdir()
    file.write_bytes(b"\x55" * (budget_bytes * 3 // 4))
    for requests, stays in ((1, True), (10_000, False)):
        async with leading(file, budget_bytes) as history:
            await note(history, "new", requests)
        async with leading(file, budget_bytes) as history:
            assert await find(history, f"new{requests - 1}")
            assert damaged.exists() == stays


async def test_a_copy_in_a_folder_that_cannot_be_written_is_read_and_gains_no_file(file, monkeypatch):
    async with leading(file) as history:
        await note(history, "kept")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with read_only(file) as store:
        assert (store.reach()["requests"].count, list(file.parent.iterdir())) == (1, [file])


async def test_a_full_disk_costs_counted_rows_and_no_request(worker, file):
    async with attached(worker, HISTORY_FILE=file) as tailrace:
        await ids(tailrace)
        relay = tailrace.process.relay
        for name, size in (("dropped", 1), ("kept", resource.RLIM_INFINITY)):
            relay.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            assert (await tailrace.relay(ask(name), WHOLE))[1].status == 200
            await tailrace.wait_metric("tailrace_history_dropped_total", 1)
        assert await ids(tailrace) == ["kept"]
        await tailrace.wait_log(event="history_problem")


async def test_a_disk_that_hangs_holds_up_no_request_status_or_cancel(start, monkeypatch):
    monkeypatch.setattr(history_module, "_MAX_UNWRITTEN", 1)
    monkeypatch.setattr(history_module, "_READ_S", 0.05)
    tailrace, gate = await start(), threading.Event()
    tailrace.service.wiring.history._errands.submit(gate.wait)
    try:
        for name in ("waits", "dropped"):
            await tailrace.relay(ask(name), WHOLE)
            assert (await look_up(tailrace, name)).status == 503
        assert (await tailrace.status())["history"]["dropped"] == 1
        await tailrace.begin(ask("live"))
        assert (await account(tailrace, "live"))["live"]
    finally:
        gate.set()
    monkeypatch.undo()
    assert await ids(tailrace, "outcome=completed") == ["waits"]


async def test_a_file_that_is_deleted_is_begun_again(file):
    async with leading(file) as history:
        await note(history, "before")
        shutil.rmtree(file.parent)
        await note(history, "after")
    async with leading(file) as history:
        assert [len(await find(history, name)) for name in ("before0", "after0")] == [0, 1]


async def test_a_link_is_followed_and_a_restored_file_is_made_private(file, tmp_path):
    async with leading(file) as history:
        await note(history, "before")
    file.chmod(0o644)
    (link := tmp_path / "link").symlink_to(file)
    async with leading(link) as history:
        await note(history, "after")
        assert {stat.S_IMODE(path.stat().st_mode) for path in file.parent.iterdir()} == {0o600}
    with read_only(link) as store:
        assert store.reach()["requests"].count == 2


async def test_a_clean_stop_that_could_not_write_is_no_crash(worker, file):
    async with running(worker, HISTORY_FILE=file) as first:
        await first.relay(ask("kept"), WHOLE)
        await ids(first)
        locker = sqlite3.connect(file)
        locker.execute("BEGIN IMMEDIATE")
        await first.relay(ask("dropped"), WHOLE)
        found = (await first.admin("/requests")).json()
        assert (len(found["requests"]), "locked" in found["problem"]) == (1, True)
    locker.close()
    async with running(worker, HISTORY_FILE=file) as second:
        assert await ids(second) == ["kept"]
        assert (await second.status())["history"]["relay_crashes"] == []


async def test_a_workers_change_of_state_is_stored_once_the_file_takes_it(start, worker, file):
    def states():
        with read_only(file) as store:
            return [change.state for change in store.events("worker", StateChange, 50)]

    tailrace = await start(HISTORY_FILE=file)
    await ids(tailrace)
    with closing(sqlite3.connect(file)) as locker:
        locker.execute("BEGIN IMMEDIATE")
        tailrace.service.wiring.life.history.append(
            StateChange("suspect", time.time(), None, "It is silent.")
        )
        await until_problem(tailrace, "locked")
    await until(lambda: "suspect" in states(), "the change to be stored")


async def test_a_damaged_record_is_reported(file):
    async with leading(file) as history:
        await note(history, "a")
        await history.read(lambda store: store.one("UPDATE records SET requests = substr(requests, 2)"))
        assert (await find(history, "a0"), "damaged" in history.problem) == ([], True)
