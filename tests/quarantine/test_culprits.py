"""A request that kills the engine does so twice at most, and costs the others nothing."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import wire
from tests.support.deadly import asking
from tests.support.dialects import EVENTS_OF, RESPONSES
from tests.support.engine import ANSWER, load_plugin
from tests.support.fake_worker import FakeWorker
from tests.support.recovering import assert_is_latest_answer, hear, sampled
from tests.support.streams import CHAT
from tests.support.waiting import until

KILLERS = pytest.mark.parametrize(
    ("marker", "stream"), [("kill at 0", False), ("kill at 0", True), ("kill at 4", True)]
)


async def retry(tailrace, marker, times, **fields):
    """As an SDK does, with a new id for each."""
    responses = []
    for number in range(times):
        crashes = len(tailrace.log.find(event="worker_crashed"))
        responses.append(await tailrace.fetch(asking(f"try-{number}", marker, **fields)))
        if responses[-1].status != 422:
            await tailrace.wait_log(crashes + 1, event="worker_crashed")
    return responses


def assert_is_refusal(response, first_id="try-0"):
    error = response.json()["error"]
    assert (response.status, error["code"], response.header("x-should-retry")) == (
        422,
        "quarantined",
        "false",
    )
    assert f"as request {first_id}, at 20" in error["message"]


async def command(tailrace, *words):
    words = [sys.executable, "-m", "proxy", *words, "--admin", tailrace.process.admin_address]
    ran = await asyncio.to_thread(subprocess.run, words, capture_output=True, text=True, check=False)
    return ran.returncode, " ".join((ran.stdout + ran.stderr).split())


@KILLERS
@pytest.mark.parametrize("recovers", [False, True])
async def test_it_kills_twice_however_often_it_is_sent(engine, socket_dir, marker, stream, recovers):
    load_plugin(engine.worker)
    async with engine.served(socket_dir, RECOVER=recovers) as tailrace:
        responses = await retry(tailrace, marker, 5, stream=stream)
        culprit, *repeats = responses[not recovers :]
        if stream and (recovers or marker != "kill at 0"):
            # Its head has gone, and it has no error but ours.
            assert (culprit.body.count(b'"error":'), b'"quarantined"' in culprit.body) == (1, True)
        else:
            assert_is_refusal(culprit)
        for response in repeats:
            assert_is_refusal(response)
        assert hear(await tailrace.fetch(asking("innocent"))).text == ANSWER
        assert engine.deaths == 2
        assert [one["suspects"][0] for one in tailrace.log.find(event="worker_crashed")] == [
            "try-0",
            "try-0" if recovers else "try-1",
        ]
        line = await tailrace.request_line(request_id=culprit.header("X-Request-Id"))
        assert (line["outcome"], line["reason"], line["quarantined_as"]) == (
            "rejected",
            "quarantined",
            "try-0",
        )


@KILLERS
@pytest.mark.parametrize("dumps", [True, False])
async def test_every_bystander_gets_its_answer_from_its_ids(engine, socket_dir, marker, stream, dumps):
    load_plugin(engine.worker)
    engine.dumps = dumps
    async with engine.served(socket_dir, RECOVER="true", HEARTBEAT="20ms", COUNT_TOKENS="true") as tailrace:
        asked = [asking(f"stay{path}", path=path, min_tokens=150, **sampled(path)) for path in EVENTS_OF]
        clients = [await tailrace.send(one) for one in asked]
        await until(lambda: sum(engine.open.values()) == len(clients), "all to have output")
        await tailrace.fetch(asking("culprit", marker, stream=stream))
        engine.lets_finish = True

        for client in clients:
            assert_is_latest_answer(response := await client.read_response(), engine)
            line = await tailrace.request_line(request_id=response.header("X-Request-Id"))
            assert (line["recovery"], line["findings"]) == ("continued", [])
            assert len(engine.runs[line["request_id"]]) == 3
        tried = [call.header("X-Request-Id") for call in engine.generations[5:10]]
        assert (tried[-1], engine.deaths) == ("culprit", 2)
        await tailrace.wait_metric("tailrace_body_bytes", 0)


async def test_so_do_those_that_go_on_from_their_text_or_have_had_none(engine, socket_dir):
    async with engine.served(socket_dir, RECOVER="true") as tailrace:
        stream = await tailrace.send(asking("stay-stream", stream_options={"include_usage": True}))
        plain = await tailrace.send(asking("stay-plain", stream=False))
        await engine.until_in_hand(2)
        assert_is_refusal(await tailrace.fetch(asking("culprit", "kill at 0", stream=False)), "culprit")
        engine.lets_finish = True

        heard, undisturbed = (
            hear(await stream.read_response()),
            engine.generate({"prompt": "<assistant>", "max_tokens": 99}),
        )
        assert (heard.text, heard.usage["completion_tokens"]) == (ANSWER, undisturbed[2]["completion_tokens"])
        assert (await plain.read_response()).json()["choices"][0]["message"]["content"] == ANSWER
        assert engine.deaths == 2


@pytest.mark.timeout(240)
@pytest.mark.parametrize("dumps", [True, False])
async def test_a_thousand_suspects_take_few_turns(engine, socket_dir, dumps):
    load_plugin(engine.worker)
    engine.dumps, turns, answer_probe = dumps, [], engine.worker.probes[CHAT]

    async def count_turn(call):
        turns.append(engine.deaths)
        await answer_probe(call)

    engine.worker.probes[CHAT] = count_turn
    async with engine.served(socket_dir, RECOVER="true", MAX_INFLIGHT=1100) as tailrace:
        clients = [await tailrace.send(asking(f"stay-{number}")) for number in range(1000)]
        await until(lambda: sum(engine.open.values()) == len(clients), "all to have output", 60)
        await tailrace.send(asking("culprit", "kill at 4"))
        await until(lambda: tailrace.log.find(event="request_quarantined"), "the verdict", 120)
        engine.lets_finish = True
        await until(
            lambda: len(tailrace.log.find(event="request", outcome="completed")) == 1000, "answers", 60
        )
        for client in clients:
            assert hear(await client.read_response()).text == ANSWER
        # Each turn begins with a question of tailrace's own.
        assert (engine.deaths, 16 < turns.count(1) < 70) == (2, True)


@pytest.mark.parametrize(("marker", "stream"), [("hang at 0", False), ("hang at 4", True)])
@pytest.mark.parametrize("recovers", [False, True])
async def test_a_request_that_hangs_the_engine_is_treated_alike(engine, socket_dir, marker, stream, recovers):
    load_plugin(engine.worker)
    async with engine.served(socket_dir, RECOVER=recovers, WORKER_STALL_TIMEOUT=1) as tailrace:
        *_, last = await retry(tailrace, marker, 3, stream=stream)
        assert_is_refusal(last)
        await tailrace.wait_log(2, event="worker_crashed")
        assert [one["reason"] for one in tailrace.log.find(event="worker_crashed")] == ["hung", "hung"]


@pytest.mark.parametrize("marker", ["kill at 0", "kill at 4"])
async def test_it_is_found_though_the_dump_has_another_id_for_it(engine, socket_dir, marker):
    load_plugin(engine.worker)
    async with engine.served(socket_dir, RECOVER="true") as tailrace:
        await tailrace.send(asking("stay", min_tokens=150, temperature=1))
        await engine.until_in_hand(1)
        assert b'"quarantined"' in (await tailrace.fetch(asking("culprit", marker, RESPONSES))).body
        assert engine.deaths == 2


async def test_two_deadly_requests_in_one_crash_are_both_found(engine, socket_dir):
    load_plugin(engine.worker)
    async with engine.served(socket_dir, RECOVER="true") as tailrace:
        bystander = await tailrace.send(asking("stay", min_tokens=150, temperature=1))
        await engine.until_in_hand(1)
        culprits = {
            name: await tailrace.send(asking(name, f"{name}: kill at 0", stream=False)) for name in "ab"
        }
        await until(lambda: len(tailrace.log.find(event="request_quarantined")) == 2, "two verdicts", 30)
        engine.lets_finish = True
        for name, client in culprits.items():
            assert_is_refusal(await client.read_response(), name)
        assert_is_latest_answer(await bystander.read_response(), engine)
        assert engine.deaths == 3


async def test_it_is_found_in_a_worker_whose_key_is_unknown(engine, socket_dir):
    engine.worker.other_probes = engine.worker.probes[CHAT] = wire.response(status="401 Unauthorized")
    async with engine.served(socket_dir) as tailrace:
        assert_is_refusal((await retry(tailrace, "kill at 0", 2, stream=False))[-1])


async def test_the_only_request_that_the_dump_calls_new_is_kept_from_other_replicas(engine, socket_dir):
    async with (
        FakeWorker() as other,
        engine.served(socket_dir, RECOVER="true", RECOVER_URL=other.url) as tailrace,
    ):
        assert_is_refusal(await tailrace.fetch(asking("try-0", "kill at 0", stream=False)))
        assert not other.calls


async def test_an_upload_is_known_again_under_another_boundary(engine, socket_dir):
    async def die(call):
        await engine.crash()

    def upload(boundary):
        body = f"--{boundary}\r\nContent-Disposition: form-data; name=file\r\n\r\nRIFF\r\n--{boundary}--\r\n"
        head = f"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: h\r\nContent-Length: {len(body)}\r\n"
        return f"{head}Content-Type: multipart/form-data; boundary={boundary}\r\n\r\n{body}".encode()

    engine.worker.script = die
    async with engine.served(socket_dir) as tailrace:
        await tailrace.fetch(upload("first"))
        await tailrace.wait_log(event="worker_crashed")
        assert (await tailrace.fetch(upload("second"))).status == 422


async def test_new_requests_pass_a_suspect_that_takes_long(engine, socket_dir):
    async with engine.served(socket_dir) as tailrace:
        first = await tailrace.send(asking("first", "stay"))
        await engine.until_in_hand(1)
        await engine.crash()
        await first.read_response()
        await tailrace.wait_log(2, event="worker_state", state="ready")
        await tailrace.send(asking("again", "stay"))
        await engine.until_in_hand(1)
        new = await tailrace.send(asking("new"))

        async def is_held():
            return {
                row["request_id"]: row["waiting_for"] for row in (await tailrace.status())["requests"]
            }.get("new")

        assert await until(is_held, "the new request to be listed") == "trial"
        await until(lambda: tailrace.log.find(event="request", request_id="new"), "its answer", 10)
        assert (hear(await new.read_response()).text, len(engine.open)) == (ANSWER, 1)


async def test_an_operator_sees_it_everywhere_and_can_release_it(engine, socket_dir, tmp_path):
    settings = {"CAPTURE_DIR": tmp_path / "captures", "CLIENT_HEADER": "X-Team", "HOLD_TIMEOUT": 0}
    async with engine.served(socket_dir, RECOVER="true", **settings) as tailrace:
        fields = {"stream": False, "headers": [("X-Team", "evals")]}
        assert_is_refusal(await tailrace.fetch(asking("try-0", "kill at 0", **fields)))
        # The worker is down, and a 503 would send nginx to the next replica.
        assert_is_refusal(await tailrace.fetch(asking("repeat", "kill at 0", **fields)))
        assert (await tailrace.wait_log(event="request_quarantined"))["client"] == "evals"
        await tailrace.reload()
        assert_is_refusal(await tailrace.fetch(asking("reloaded", "kill at 0", **fields)))

        screen = (await command(tailrace, "status"))[1]
        assert ("Request try-0 of evals killed" in screen, "Cause Its engine raised" in screen) == (
            True,
            True,
        )
        shown = (await command(tailrace, "show", "try-0"))[1]
        for words in (
            "Do not send it again",
            "IndexError",
            "Crash Its engine",
            "Its fix Look",
            "Culprit",
            "Capture",
        ):
            assert words in shown
        assert await tailrace.metric("tailrace_quarantined_total") == 1
        line = await tailrace.request_line(request_id="try-0")
        assert b"kill at 0" in Path(line["capture"] + ".request").read_bytes()
        assert (await tailrace.request_line(request_id="repeat"))["capture"] is None
        assert "kill at 0" not in json.dumps(await tailrace.status())

        assert await command(tailrace, "release", "nobody") == (
            1,
            "tailrace: No quarantined request has the id nobody. tailrace: These are quarantined: try-0",
        )
        assert (await command(tailrace, "release", "X-Request-Id: repeat"))[0] == 0
        await tailrace.wait_log(3, event="worker_state", state="ready")
        assert_is_refusal(await tailrace.fetch(asking("released", "kill at 0", **fields)), "released")
        assert engine.deaths == 4


async def test_a_request_of_an_old_relay_is_tried_too(engine, socket_dir):
    load_plugin(engine.worker)
    async with engine.served(socket_dir, RECOVER="true") as tailrace:
        bystander = await tailrace.send(asking("stay-old", min_tokens=150, temperature=1))
        await engine.until_in_hand(1)
        culprit = await tailrace.send(asking("culprit", "stay, and kill at 7"))
        await engine.until_in_hand(2)
        await tailrace.reload()
        engine.lets_finish = True
        assert b'"quarantined"' in (await culprit.read_response()).body
        assert_is_latest_answer(await bystander.read_response(), engine)
        assert engine.deaths == 2


async def test_the_quarantine_ends_by_itself_and_can_be_turned_off(engine, socket_dir):
    async with engine.served(socket_dir, QUARANTINE=3) as tailrace:
        assert_is_refusal((await retry(tailrace, "kill at 0", 2, stream=False))[-1])
        await until(lambda: tailrace.log.find(event="request_quarantined"), "the verdict")

        async def is_empty():
            return not (await tailrace.status())["quarantine"]

        await until(is_empty, "its end", 10)
        await tailrace.reload("QUARANTINE=0")
        assert 422 not in [one.status for one in await retry(tailrace, "kill at 0", 3, stream=False)]
