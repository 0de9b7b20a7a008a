"""The scenario that measures what the plugin's reports cost a real vLLM's API process."""

import asyncio
import os
import re
import shutil
from pathlib import Path

import aiohttp
import psutil

from proxy.plugin.protocol import COMMENT, HEADER
from tests.bench.generator import BenchError, cpu_ns
from tests.bench.report import Report, Spread, Target
from tests.bench.rig import Rig, turns

LIMIT_PERCENT = 5
CLAIM = f"at most {LIMIT_PERCENT}% more CPU per token in vLLM's API process"
CPU, ADDED = "CPU µs/token", "Added %"
STREAMS, TOKENS = 16, 200
# Many short turns, since the machine's speed drifts by more than the plugin costs.
TURNS_PER_ROUND = 6
HEADERS = {"unasked": {}, "reporting": {HEADER: "report"}}
REQUEST = {
    "model": "agent",
    "messages": [{"role": "user", "content": "essay"}],
    "max_tokens": TOKENS,
    "temperature": 0,
    "stream": True,
    "stream_options": {"include_usage": True},
}
_IDS = re.compile(rf"^{COMMENT}0:([\d,]*)", re.MULTILINE)


async def _stream(session: aiohttp.ClientSession, name: str) -> None:
    async with session.post("/v1/chat/completions", json=REQUEST, headers=HEADERS[name]) as response:
        body = await response.text()
    if f'"completion_tokens":{TOKENS}' not in body:
        raise BenchError(f"vLLM did not make {TOKENS} tokens: {body[-300:]}")
    if (ids := "".join(_IDS.findall(body)).count(",")) != (TOKENS if HEADERS[name] else 0):
        raise BenchError(f"a stream of {TOKENS} tokens came with {ids} ids in the {name} turn")


async def _take_turns(url: str, pid: int, rounds: int) -> dict[str, list[float]]:
    spent_us = {name: [0.0] * rounds for name in HEADERS}
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(60)) as session:
        for number in range(rounds):
            for name in turns(list(HEADERS), TURNS_PER_ROUND if number else 1):
                before_ns = cpu_ns(pid)
                await asyncio.gather(*(_stream(session, name) for _ in range(STREAMS)))
                spent_us[name][number] += (cpu_ns(pid) - before_ns) / 1e3
    return spent_us


def _listener(processes: list[psutil.Process], port: int) -> psutil.Process:
    for process in processes:
        if any(
            one.status == psutil.CONN_LISTEN and one.laddr.port == port for one in process.net_connections()
        ):
            return process
    raise BenchError(f"no process of vLLM listens on port {port}")


def in_api_process(rig: Rig, report: Report) -> None:
    report.load = f"{STREAMS} chat streams of {TOKENS} tokens from a real vLLM, with and without their ids"
    if not (os.environ.get("TEST_VLLM") and os.environ.get("TEST_AGENT_MODEL")):
        report.targets.append(Target(CLAIM, "not judged", "skipped: set TEST_VLLM and TEST_AGENT_MODEL"))
        return
    if not (shutil.which(os.environ["TEST_VLLM"]) and Path(os.environ["TEST_AGENT_MODEL"]).is_dir()):
        raise BenchError("TEST_VLLM must name the vllm command, and TEST_AGENT_MODEL the model's folder")
    from tests.real import vllm  # it imports the SDK, which takes a second that no other scenario needs

    [port] = vllm.free_ports(1)
    with vllm.launched_vllm(port, model=vllm.agent_model(), RECOVER="true") as (tailrace, url):
        try:
            tailrace.wait_ready(vllm.START_TIMEOUT_S)
            ability = tailrace.wait_log(event="recovery_ready")
        except AssertionError as error:
            raise BenchError(f"vLLM did not start: {error}") from None
        if ability["recovery_by"] != "tokens":
            raise BenchError(ability["message"])
        api = _listener(tailrace.worker_processes(), port)
        # On the engine's core it would fall behind, and vLLM would then put several tokens in one event.
        api.cpu_affinity([rig.core])
        try:
            spent_us = asyncio.run(_take_turns(url, api.pid, 1 + rig.rounds))
        except aiohttp.ClientError as error:
            raise BenchError(f"vLLM broke off: {error}") from None
    for name, (_warm_up, *rounds) in spent_us.items():
        report.rows[name] = {CPU: Spread.of(us / (TURNS_PER_ROUND * STREAMS * TOKENS) for us in rounds)}
    ratio = report.rows["reporting"][CPU] / report.rows["unasked"][CPU]
    added = report.rows["reporting"][ADDED] = Spread.of(100 * (one - 1) for one in ratio.rounds)
    report.judge(CLAIM, added.median, LIMIT_PERCENT)
