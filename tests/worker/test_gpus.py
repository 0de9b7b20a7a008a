"""The GPU code against a stand-in for NVML."""

import inspect
import json
from pathlib import Path

import pynvml
import pytest
from structlog.testing import capture_logs

from proxy.worker import nvml
from proxy.worker.gpus import Gpus
from tests.worker.managed_rig import (
    STUB,
    admin,
    complete,
    eventually,
    launched,
    launches,
    managed,
    samples,
    state,
)
from tests.worker.stand_in_nvml import pynvml as stand_in

GIB = 2**30
SERVE = f'exec {STUB} --uds "$0"'
SERVE_ONCE_LOADED = f"""until grep -q '"used": {GIB}' "$STAND_IN_NVML"; do sleep 0.02; done; {SERVE}"""
IMPATIENT = """
from proxy.worker import gpus, managed
gpus._PERIOD_S, gpus._PATIENCE_S, managed._KILL_TIMEOUT_S = 0.05, 0.5, 0.5
"""


class Driver:
    def __init__(self, folder):
        self._folder = folder
        self.path = folder / "cards.json"
        self.cards = [{"uuid": f"GPU-{name * 8}", "used": 0, "total": 80 * GIB, "pids": []} for name in "abc"]
        self.set(0)

    def set(self, index, **values):
        self.cards[index] |= values
        draft = self._folder / "draft"
        draft.write_text(json.dumps(self.cards))
        draft.replace(self.path)

    def tailrace(self, script=SERVE, **settings):
        env = {"PYTHONPATH": str(Path(stand_in.__file__).parent), "STAND_IN_NVML": str(self.path)}
        return managed(self._folder, script, prelude=IMPATIENT, env=env, STOP_TIMEOUT="500ms", **settings)


@pytest.fixture
def driver(socket_dir, monkeypatch):
    driver = Driver(socket_dir)
    monkeypatch.setattr(nvml, "pynvml", stand_in)
    monkeypatch.setenv("STAND_IN_NVML", str(driver.path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return driver


def gpu(tailrace):
    return samples(tailrace, "tailrace_gpu_")


def test_the_stand_in_has_the_signatures_and_constants_of_the_real_module():
    for name, ours in vars(stand_in).items():
        if inspect.isfunction(ours) and name.startswith("nvml"):
            assert inspect.signature(ours) == inspect.signature(getattr(pynvml, name)), name
        elif isinstance(ours, int):
            assert ours == getattr(pynvml, name), name


@pytest.mark.parametrize(
    ("wanted", "visible", "watched"),
    [
        (None, None, "012"),
        (("2", "GPU-aaaaaaaa", "0", "7"), "1", "20"),
        (None, "GPU-bb, 2", "12"),
        (None, "1,-1,2", "1"),
        (None, "", ""),
    ],
)
async def test_cards_are_chosen_by_index_or_uuid(driver, monkeypatch, wanted, visible, watched):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with Gpus(wanted) as gpus:
        await gpus.refresh()
        assert "".join(reading.index for reading in gpus.readings) == watched


async def test_no_driver_costs_one_log_line(driver):
    driver.path.unlink()
    with capture_logs() as lines, Gpus(None) as gpus:
        await gpus.refresh()
        await gpus.refresh()
    assert [line["event"] for line in lines] == ["gpu_unavailable"]
    assert gpus.loss() is None


def test_a_card_that_was_lost_at_the_start_is_read_once_it_is_back(driver):
    driver.set(0, lost=True)
    [card] = nvml.open_cards(("0",))
    assert card.read().lost
    driver.set(0, lost=False)
    reading = card.read()
    assert (reading.lost, reading.uuid) == (False, "GPU-aaaaaaaa")


def test_readings_and_xids_are_reported_and_only_a_lost_gpu_blocks(driver):
    driver.set(0, used=GIB, percent=40, celsius=61, milliwatts=250500, ecc=[3, 1])
    with driver.tailrace(GPUS="0,GPU-bbbbbbbb") as tailrace:
        tailrace.wait_ready()
        driver.set(2, lost=True)
        driver.set(0, xids=[31, 31])
        a, b = ("0", "GPU-aaaaaaaa"), ("1", "GPU-bbbbbbbb")
        eventually(lambda: gpu(tailrace).get(("xid_errors_total", *a, "31")) == 2)
        assert gpu(tailrace) == {
            ("lost", *a): 0,
            ("lost", *b): 0,
            ("memory_used_bytes", *a): GIB,
            ("memory_used_bytes", *b): 0,
            ("memory_total_bytes", *a): 80 * GIB,
            ("memory_total_bytes", *b): 80 * GIB,
            ("utilization_ratio", *a): 0.4,
            ("temperature_celsius", *a): 61,
            ("power_watts", *a): 250.5,
            ("ecc_errors_total", "0", "corrected", a[1]): 3,
            ("ecc_errors_total", "0", "uncorrected", a[1]): 1,
            ("xid_errors_total", *a, "31"): 2,
        }
        assert tailrace.wait_log(event="gpu_xid")["application_can_cause"]
        assert admin(tailrace, "/readyz")[0] == 200

        driver.set(1, lost=True, xids=[79])
        assert state(tailrace, "blocked")["reason"] == "gpu_lost"
        assert "GPU 1 is lost" in admin(tailrace, "/readyz")[1]
        assert (gpu(tailrace)["lost", *b], launches(tailrace), tailrace.descendants()) == (1, 1, [])
        driver.set(1, lost=False)
        tailrace.wait_ready(count=2)


def test_a_restart_waits_for_the_memory_of_the_old_worker(driver):
    with driver.tailrace(SERVE_ONCE_LOADED) as tailrace:
        # Held under the worker's own pid, it blocks.
        driver.set(0, used=GIB, pids=[launched(tailrace).pid])
        tailrace.wait_ready()
        launched(tailrace).kill()
        assert "GPU memory" in state(tailrace, "blocked")["evidence"]
        assert launches(tailrace) == 1
        driver.set(0, used=0, pids=[])
        launched(tailrace, 2)

        # Under a pid of the host's it may be a neighbour's, so the wait has an end.
        driver.set(0, used=GIB, pids=[2**22 + 1])
        tailrace.wait_ready(count=2)
        admin(tailrace, "/restart", "POST")
        tailrace.wait_ready(count=3)
        assert len(tailrace.log.find(event="gpu_memory_held")) == 1
        assert len(tailrace.log.find(state="blocked")) == 1


def test_a_block_for_gpu_memory_ends_when_the_driver_falls_silent(driver):
    with driver.tailrace(SERVE_ONCE_LOADED) as tailrace:
        driver.set(0, used=GIB, pids=[launched(tailrace).pid])
        tailrace.wait_ready()
        launched(tailrace).kill()
        state(tailrace, "blocked")
        driver.set(0, hangs=True)
        tailrace.wait_ready(count=2)


def test_a_driver_that_hangs_stops_neither_requests_nor_a_restart_nor_the_exit(driver):
    with driver.tailrace(SERVE_ONCE_LOADED) as tailrace:
        driver.set(0, used=GIB, pids=[launched(tailrace).pid])
        tailrace.wait_ready()
        assert gpu(tailrace)
        driver.set(0, hangs=True)
        eventually(lambda: not gpu(tailrace))
        assert complete(tailrace) == " t0 t1"
        launched(tailrace).kill()
        tailrace.wait_ready(count=2)
        tailrace.wait_log(event="gpu_silent")
    assert tailrace.returncode == 0
