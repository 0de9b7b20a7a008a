"""A real vLLM is harmed under load. One tailrace lives through the first three faults; SIGTERM comes last."""

import signal
import time

import psutil

from tests.real.load import under_load
from tests.real.triton import joined, long_request, open_folded_call, open_stream
from tests.real.vllm import MODEL, STALL_TIMEOUT_S, START_TIMEOUT_S
from tests.support.process import is_alive

CUT = ("truncated", "upstream_closed")
NO_ANSWER = ("failed", "upstream_closed")
HUNG = ("timed_out", "worker_hung")
SHUTDOWN = ("cancelled", "shutdown")


class Fault:
    """Sees only what happens from its making on, and signals only what this tailrace started."""

    def __init__(self, vllm):
        self.vllm, self.tailrace = vllm, vllm.tailrace
        self.tree = self.tailrace.worker_processes()
        (self.engine,) = [process for process in self.tree if "EngineCor" in process.name()]
        (self.server,) = [process for process in self.engine.parents() if process.ppid() == self.tailrace.pid]
        self._earlier = list(self.tailrace.lines)
        self._began_at = time.monotonic()

    def send(self, process, number):
        self._began_at = time.monotonic()
        process.send_signal(number)

    def wait_state(self, state, timeout):
        earlier = sum(line["event"] == "worker_state" and line["state"] == state for line in self._earlier)
        line = self.tailrace.wait_log(timeout, earlier + 1, event="worker_state", state=state)
        print(f"{time.monotonic() - self._began_at:6.2f} s: {line}")
        return line

    def verdict(self, call):
        line = self.tailrace.wait_log(event="request", request_id=call.request_id)
        assert len(self.tailrace.log.find(event="request", request_id=call.request_id)) == 1
        print(f"{call.request_id}: {line['status']} {line['outcome']} {line['reason']}, {call.error!r:.150}")
        return line["outcome"], line["reason"]

    def survivors(self):
        return [process for process in self.tree if is_alive(process)]

    def assert_replaced(self):
        self.wait_state("starting", 60)
        assert not self.survivors()
        self.wait_state("ready", START_TIMEOUT_S)
        answer = self.vllm.relayed.completions.create(model=MODEL, prompt="One, two,", max_tokens=2)
        assert answer.choices[0].finish_reason in ("stop", "length")


def test_the_ordinary_traffic_before_the_faults_caused_no_restart(vllm_to_stop):
    assert not vllm_to_stop.tailrace.log.find(event="worker_state", state="stopping")


def test_a_killed_engine_fails_every_open_request_and_is_replaced(vllm_to_stop):
    with (
        under_load(vllm_to_stop) as calls,
        open_stream(vllm_to_stop, long_request("killed-grpc-stream", True)) as grpc_stream,
        open_folded_call(vllm_to_stop, long_request("killed-grpc-folded", False)) as grpc_folded,
    ):
        grpc_stream.wait_for_output()
        vllm_to_stop.wait_running(len(calls) + 2)
        fault = Fault(vllm_to_stop)
        fault.send(fault.engine, signal.SIGKILL)
        stopping = fault.wait_state("stopping", 60)
        pieces, stream_error = grpc_stream.until_the_end()
        folded, folded_error = grpc_folded.next()
        print(f"gRPC stream: {stream_error}\ngRPC folded: {folded_error}")
    fault.assert_replaced()

    assert stopping["reason"] == "exit"
    assert joined(pieces, "finish_reason") == ""
    assert stream_error.message().startswith("[request id: killed-grpc-stream] INTERNAL: ")
    assert folded is None
    assert folded_error.status() == "StatusCode.INTERNAL"
    for request_id in ("killed-grpc-stream", "killed-grpc-folded"):
        line = fault.tailrace.wait_log(event="request", request_id=request_id)
        assert (line["protocol"], line["outcome"]) == ("grpc", "failed")
    for call in calls:
        assert call.result() == "raised"
        # vLLM has a moment left in which to report the death, and does so differently in each API.
        outcome, reason = fault.verdict(call)
        if status := getattr(call.error, "status_code", None):
            assert (outcome, reason) == (
                NO_ANSWER if status == 502 else ("http_error", f"worker_{status // 100}xx")
            )
        elif call.api == "responses":
            assert (outcome, reason) in (CUT, ("failed", "inband_error"))
        else:
            assert (outcome, reason) in (("failed", "inband_error"), ("failed", "inband_4xx"))


def test_a_stopped_engine_times_out_every_open_request_and_is_replaced(vllm_to_stop):
    with under_load(vllm_to_stop) as calls:
        fault = Fault(vllm_to_stop)
        fault.send(fault.engine, signal.SIGSTOP)
        stopping = fault.wait_state("stopping", 2 * STALL_TIMEOUT_S)
    fault.assert_replaced()

    assert stopping["reason"] == "hung"
    for call in calls:
        assert (call.result(), fault.verdict(call)) == ("raised", HUNG)
        assert call.stream or call.error.status_code == 504


def test_a_killed_api_process_cuts_every_open_request_and_leaves_no_orphan(vllm_to_stop):
    with under_load(vllm_to_stop) as calls:
        fault = Fault(vllm_to_stop)
        fault.send(fault.server, signal.SIGKILL)
        stopping = fault.wait_state("stopping", 10)
    fault.assert_replaced()

    assert stopping["reason"] == "exit"
    for call in calls:
        assert (call.result(), fault.verdict(call)) == ("raised", CUT if call.stream else NO_ANSWER)
        assert call.stream or call.error.status_code == 502


def test_sigterm_lets_a_short_stream_finish_ends_the_long_ones_and_leaves_no_process(vllm_to_end):
    tailrace = vllm_to_end.tailrace
    with under_load(vllm_to_end, short_tokens=24) as (*long_calls, short_call):
        fault = Fault(vllm_to_end)
        fault.send(psutil.Process(tailrace.pid), signal.SIGTERM)
        fault.wait_state("stopping", 60)
        fault.wait_state("stopped", 60)
        assert tailrace.wait(60) == 0

    assert not fault.survivors()
    assert not tailrace.descendants()
    assert (short_call.result(), fault.verdict(short_call)) == ("finished", ("completed", None))
    short_line = tailrace.wait_log(event="request", request_id=short_call.request_id)
    assert tailrace.lines.index(tailrace.wait_log(event="draining")) < tailrace.lines.index(short_line)
    for call in long_calls:
        assert (call.result(), fault.verdict(call)) == ("raised", SHUTDOWN)
