"""A hand-off between two real vLLM processes with the NIXL connector. The last test kills one of them."""

import contextlib
import json
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from http.client import HTTPConnection

import openai
import psutil
import pytest

from tests.real.load import wait_until
from tests.real.vllm import (
    FLAGS,
    MODEL,
    QUICK_START,
    START_TIMEOUT_S,
    RealVllm,
    client,
    connected,
    free_ports,
    real_vllm,
    serve_command,
)
from tests.support.process import is_alive

CONNECTOR = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
NIXL_FLAG = f"--kv-transfer-config={json.dumps(CONNECTOR)}"
# Longer than one block. The answer is in the first block alone, so wrong blocks would change the text.
STORY = "The keeper of the lighthouse is called Marguerite. " + "The waves roll in and out all day. " * 14
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 12}
TRANSFERRED_BYTES = "vllm:nixl_bytes_transferred_sum"
TRANSFERRED_TOKENS = "vllm:external_prefix_cache_hits_total"


def nixl_environ(side_channel_port):
    return {
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_channel_port),
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "lo",
    }


class PrefillWorker:
    """A vLLM with no tailrace beside it."""

    def __init__(self, port, side_channel_port, log_path):
        self.address = f"127.0.0.1:{port}"
        self._log_path = log_path
        command = ["env", f"PYTHONPATH={QUICK_START}", *serve_command(MODEL, port, *FLAGS, NIXL_FLAG)]
        with log_path.open("wb") as log:
            self._popen = subprocess.Popen(
                command,
                env=os.environ | nixl_environ(side_channel_port),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_ready(self):
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self._is_healthy():
            assert self._popen.poll() is None, self._log_path.read_text(errors="replace")[-4000:]
            assert time.monotonic() < deadline, f"the prefill worker did not start: see {self._log_path}"
            time.sleep(0.2)

    def _is_healthy(self):
        with (
            contextlib.suppress(OSError),
            contextlib.closing(HTTPConnection(self.address, timeout=5)) as http,
        ):
            http.request("GET", "/health")
            return http.getresponse().status == 200
        return False

    def kill(self):
        tree = psutil.Process(self._popen.pid).children(recursive=True) if self._popen.poll() is None else []
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        self._popen.wait()
        wait_until(lambda: not any(map(is_alive, tree)), "the prefill worker's children to end")


@dataclass
class Pair:
    prefill: PrefillWorker
    decode: RealVllm

    def ask(self, api, request_id):
        headers = {"X-Request-Id": request_id, "x-prefiller-host-port": self.prefill.address}
        return streamed(self.decode.relayed, api, headers)


def streamed(worker, api, headers=None):
    """The text of a streamed answer, and the number of tokens in its prompt."""
    options = GREEDY | {"stream": True, "stream_options": {"include_usage": True}, "extra_headers": headers}
    if api == "chat":
        messages = [{"role": "user", "content": STORY + "What is the keeper called?"}]
        stream = worker.chat.completions.create(messages=messages, **options)
    else:
        stream = worker.completions.create(prompt=STORY + "The keeper of the lighthouse is called", **options)
    with stream:
        events = list(stream)
    choices = [choice for event in events for choice in event.choices]
    text = "".join(choice.delta.content or "" if api == "chat" else choice.text for choice in choices)
    return text, events[-1].usage.prompt_tokens


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    prefill_port, prefill_channel, decode_port, decode_channel = free_ports(4)
    prefill = PrefillWorker(prefill_port, prefill_channel, tmp_path_factory.mktemp("prefill") / "vllm.log")
    try:
        with real_vllm(
            NIXL_FLAG, port=decode_port, env=nixl_environ(decode_channel), PREFILL_ALLOW=prefill.address
        ) as decode:
            prefill.wait_ready()
            yield prefill, decode
    finally:
        prefill.kill()


@pytest.fixture
def pair(workers):
    """Each test has clients of its own, so that their kept-alive connections end with it."""
    prefill, decode = workers
    with connected(decode.tailrace, decode.worker_url) as connection:
        yield Pair(prefill, connection)


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_transferred_blocks_give_the_text_of_a_single_worker(pair, api):
    decode = pair.decode
    with client(f"http://{pair.prefill.address}") as single_worker:
        expected, prompt_tokens = streamed(single_worker, api)
    bytes_before, tokens_before = decode.metric(TRANSFERRED_BYTES), decode.metric(TRANSFERRED_TOKENS)

    assert pair.ask(api, f"split-{api}") == (expected, prompt_tokens)

    assert expected.strip()
    line = decode.tailrace.wait_log(event="request", request_id=f"split-{api}")
    assert (line["prefill"], line["outcome"]) == ("handed_off", "completed")
    assert line["prefill_target"] == pair.prefill.address
    assert 0 < line["prefill_s"] <= line["ttft_s"]
    wait_until(lambda: decode.metric(TRANSFERRED_BYTES) > bytes_before, "vLLM to count the transfer")
    moved = decode.metric(TRANSFERRED_BYTES) - bytes_before
    print(f"{api}: {prompt_tokens} prompt tokens, {moved:.0f} bytes transferred, {expected!r}")
    print({name: line[name] for name in ("prefill_s", "ttft_s")})
    assert decode.metric(TRANSFERRED_TOKENS) - tokens_before == prompt_tokens


def test_a_killed_prefill_worker_gives_an_error_and_leaves_ours_serving(pair):
    decode = pair.decode
    generated = decode.metric("vllm:generation_tokens_total")
    pair.prefill.kill()

    for api in ("chat", "completions"):
        with pytest.raises(openai.InternalServerError) as raised:
            pair.ask(api, f"killed-{api}")
        assert raised.value.status_code == 502
        assert raised.value.code == "prefill_failed"
        line = decode.tailrace.wait_log(event="request", request_id=f"killed-{api}")
        assert (line["prefill"], line["outcome"], line["reason"]) == ("failed", "failed", "prefill_failed")

    assert decode.metric("vllm:generation_tokens_total") == generated
    text, _ = streamed(decode.relayed, "completions")
    assert text.strip()
    assert not decode.tailrace.log.find(event="worker_state", state="stopping")
