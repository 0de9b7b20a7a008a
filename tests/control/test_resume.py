"""Resume ends a drain, and overrides a block only when that is what was meant."""

import pytest

from tests.worker.stalls import STALL_S, hang


@pytest.mark.parametrize(
    ("drained", "query", "unblocks"),
    [(True, "", False), (True, "?unblock", True), (False, "", True), (False, "?unblock=0", False)],
)
async def test_resume_after_a_drain_leaves_a_block_alone_unless_told(start, drained, query, unblocks):
    tailrace = await start(WORKER_STALL_TIMEOUT=STALL_S)
    await hang(tailrace)
    await tailrace.wait_log(event="worker_state", state="blocked")
    if drained:
        await tailrace.post("/drain?wait")
    answer = (await tailrace.post(f"/resume{query}")).json()
    shown = await tailrace.status()
    assert shown["draining"] == []
    if unblocks:
        await tailrace.wait_log(event="worker_state", previous="blocked")
    else:
        assert answer["worker"] == shown["worker"]["state"] == "blocked"
        assert not tailrace.log.find(event="worker_state", previous="blocked")
