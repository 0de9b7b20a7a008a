"""A reload that changes an attached worker's address names another worker, which has to prove itself."""

import shlex

import pytest

from tests.keeper.streams import ask, finish
from tests.support import wire
from tests.support.fake_worker import FakeWorker
from tests.support.process import attached
from tests.support.refusals import refusal_message
from tests.worker.stalls import OK, STALL_S, UNAVAILABLE, hang

READY_AGAIN = {"count": 2, "event": "worker_state", "state": "ready", "previous": "starting"}


@pytest.fixture
async def other(socket_dir):
    async with FakeWorker(str(socket_dir / "other.sock")) as other:
        other.script = OK
        yield other


async def test_requests_wait_for_the_ready_command_and_open_streams_finish(worker, other, socket_dir):
    (go := socket_dir / "go").touch()
    hook = shlex.join(["sh", "-c", f'echo "$0"; until test -e {go}; do sleep 0.02; done', "{socket}"])
    async with attached(worker, READY_COMMAND=hook) as tailrace:
        _, call, response = await tailrace.begin_stream(ask("stays"))
        go.unlink()
        await tailrace.reload(f"WORKER_URL={other.url}")
        client = await tailrace.send(wire.post())
        await tailrace.wait_log(event="ready_command_output", line=other.url.removeprefix("unix:"))
        await tailrace.wait_metric("tailrace_requests_queued", 1)
        assert ((await tailrace.admin("/readyz")).status, other.calls) == (503, [])
        go.touch()
        assert (await client.read_response()).status == 200
        await finish(call, response)
        assert (len(worker.calls), len(other.calls)) == (1, 1)


async def test_a_worker_that_fails_its_probe_gets_no_request_until_it_passes(worker, other):
    other.probes["/health"] = UNAVAILABLE
    async with attached(worker) as tailrace:
        await tailrace.reload(f"WORKER_URL={other.url}")
        assert (await tailrace.admin("/readyz")).json()["reason"] == "new_address"
        await refusal_message(tailrace, await tailrace.fetch(wire.post()), 503, "not_ready")
        assert not other.calls
        other.probes["/health"] = OK
        await tailrace.wait_log(**READY_AGAIN)
        assert (await tailrace.fetch(wire.post())).status == 200


async def test_the_hang_of_the_former_worker_is_not_held_against_the_new_one(worker, other):
    async with attached(worker, WORKER_STALL_TIMEOUT=STALL_S) as tailrace:
        await hang(tailrace)
        await tailrace.wait_log(event="worker_state", state="blocked")
        other.probes["/health"] = UNAVAILABLE
        await tailrace.reload(f"WORKER_URL={other.url}")
        assert (await tailrace.admin("/workerz")).json() == {"status": "ok", "worker": "starting"}


async def test_a_ready_command_that_fails_at_the_new_address_does_not_end_tailrace(worker, other):
    hook = shlex.join(["test", "{socket}", "=", worker.url.removeprefix("unix:")])
    async with attached(worker, READY_COMMAND=hook, START_ATTEMPTS=1) as tailrace:
        await tailrace.reload(f"WORKER_URL={other.url}")
        await tailrace.wait_log(event="start_failed", attempt=2)
        await refusal_message(tailrace, await tailrace.fetch(wire.post()), 503, "not_ready")
        await tailrace.reload(f"WORKER_URL={worker.url}")
        await tailrace.wait_log(**READY_AGAIN)


async def test_a_reload_with_the_same_address_changes_no_state_and_runs_no_command(worker):
    async with attached(worker, READY_COMMAND="echo ran") as tailrace:
        before = (await tailrace.status())["worker"]["history"]
        await tailrace.reload(f"WORKER_URL={worker.url}", "WORKER_API_KEY=another-key")
        assert (await tailrace.status())["worker"]["history"] == before
    assert len(tailrace.log.find(event="ready_command_output")) == 1
