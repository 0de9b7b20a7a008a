"""A request whose worker is lost after a prefill hand-off."""

import json

import pytest

from tests.prefill.conftest import prefiller  # noqa: F401 - a fixture
from tests.prefill.phases import HEADER, PARAMS, address_of, reply
from tests.support.engine import ANSWER
from tests.support.recovering import ask, cut_and_recover, hear


@pytest.fixture
async def tailrace(prefiller, start):  # noqa: F811
    tailrace = await start(RECOVER="true", PREFILL_ALLOW=address_of(prefiller))
    tailrace.prefiller, tailrace.request = prefiller, ask(headers=[(HEADER, address_of(prefiller))])
    return tailrace


@pytest.mark.parametrize(("events", "recovery"), [(0, "retried"), (5, "continued")])
async def test_the_next_worker_computes_the_prompt_itself(tailrace, engine, events, recovery):
    assert hear(await cut_and_recover(tailrace, engine, tailrace.request, events)).text == ANSWER

    first, second = engine.generations
    assert json.loads(first.body)["kv_transfer_params"] == PARAMS
    assert (b"kv_transfer_params" in second.body, second.header(HEADER)) == (False, None)
    line = await tailrace.request_line()
    assert (line["prefill"], line["recovery"], len(tailrace.prefiller.calls)) == ("handed_off", recovery, 1)


async def test_a_prefill_workers_refusal_is_not_held_back(tailrace, engine):
    tailrace.prefiller.script = reply("400 Bad Request", error="No.")
    response = await tailrace.fetch(tailrace.request)
    assert (response.status, response.json(), engine.generations) == (400, {"error": "No."}, [])
    assert (await tailrace.request_line())["recovery"] is None
