"""The GPU code against a stand-in for NVML."""

import inspect
import json
import re
import threading
from pathlib import Path

import pynvml
import pytest
from structlog.testing import capture_logs

from proxy.settings import load_settings
from proxy.worker import nvml
from proxy.worker.gpu_plan import GpuPlan
from proxy.worker.gpus import Gpus
from tests.support import alterations
from tests.support.blocking import admin, complete, launched, launches, samples, state
from tests.support.process import ROOT, SERVE, managed
from tests.support.waiting import eventually, until
from tests.worker.stand_in_nvml import pynvml as stand_in

GIB = 2**30
SERVE_ONCE_LOADED = f"""until grep -q '"used": {GIB}' "$STAND_IN_NVML"; do sleep 0.02; done; {SERVE}"""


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
        return managed(
            self._folder,
            script,
            alter_relay=alterations.quick_gpus,
            env=env,
            STOP_TIMEOUT="500ms",
            **settings,
        )


@pytest.fixture
def driver(socket_dir, monkeypatch):
    driver = Driver(socket_dir)
    monkeypatch.setattr(nvml, "pynvml", stand_in)
    monkeypatch.setenv("STAND_IN_NVML", str(driver.path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    stand_in.opened, stand_in.users = set(), []
    yield driver
    for thread in threading.enumerate():
        if thread.name == "nvml":
            thread.join()


def gpu(tailrace):
    return samples(tailrace, "tailrace_gpu_")


def gpus_for(**given):
    settings = load_settings({f"TAILRACE_{name}": value for name, value in given.items()})
    return Gpus(settings.gpus, GpuPlan.of(settings))


async def blocking_cards(driver, gpus, *, after_failed_start=False):
    """Loses each card in turn, and lists those whose loss is held against the worker."""
    blocking = ""
    with gpus:
        await gpus.refresh()
        for index in range(len(driver.cards)):
            driver.set(index, lost=True)
            await gpus.refresh()
            if after_failed_start:
                gpus.note_failed_start()
            blocking += str(index) if gpus.loss() else ""
            driver.set(index, lost=False)
    return blocking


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


@pytest.mark.parametrize("name", ["1", "GPU-bbbbbbbb", "GPU-bb", "MIG-b"])
@pytest.mark.parametrize("setting", ["GPUS", "CUDA_VISIBLE_DEVICES"])
async def test_only_the_watched_card_is_held_so_that_its_neighbours_can_be_reset(driver, setting, name):
    driver.set(1, mig=[{"uuid": uuid, "used": 0, "total": 8} for uuid in ("MIG-a", "MIG-b")])
    given = (
        {"GPUS": name, "MODEL": "m"} if setting == "GPUS" else {"WORKER_COMMAND": f"{setting}={name} {VLLM}"}
    )
    with gpus_for(**given) as gpus:
        await gpus.refresh()
        [reading] = gpus.readings
        assert (name in (reading.index, reading.uuid[: len(name)]), stand_in.opened) == (True, {1})
    await until(lambda: not stand_in.opened, "the card to be let go")


async def test_a_card_that_the_next_command_does_not_use_is_let_go(driver):
    with Gpus(None, GpuPlan(("0",), 1)) as gpus:
        await gpus.refresh()
        gpus.follow(GpuPlan(("2",), 1))
        await gpus.refresh()
        assert ([reading.index for reading in gpus.readings], stand_in.opened) == (["2"], {2})


async def test_no_driver_costs_one_log_line(driver):
    driver.path.unlink()
    with capture_logs() as lines, Gpus(None) as gpus:
        await gpus.refresh()
        await gpus.refresh()
    assert [line["event"] for line in lines] == ["gpu_unavailable"]
    assert (gpus.loss(), gpus.problem, lines[0]["log_level"]) == (None, None, "info")


@pytest.mark.parametrize(
    ("library", "given", "problem"),
    [
        ("unloaded", {"MODEL": "m"}, "The GPU driver cannot be used"),
        ("unloaded", {"WORKER_COMMAND": "CUDA_VISIBLE_DEVICES= serve {port}"}, None),
        ("unloaded", {"WORKER_URL": "gpu-1:8000"}, None),
        ("absent", {"MODEL": "m", "GPUS": "0"}, "The GPU driver cannot be used"),
        ("working", {"MODEL": "m", "GPUS": "7"}, "No GPU matches TAILRACE_GPUS"),
        ("working", {"WORKER_COMMAND": "CUDA_VISIBLE_DEVICES= serve {port}"}, None),
        ("working", {"MODEL": "m"}, None),
    ],
)
async def test_missing_readings_are_a_problem_only_where_a_gpu_is_expected(driver, library, given, problem):
    driver.set(0, unloaded=library == "unloaded")
    if library == "absent":
        driver.path.unlink()
    with gpus_for(**given) as gpus:
        await gpus.refresh()
        assert gpus.problem.startswith(problem) if problem else gpus.problem is None


async def test_a_silent_driver_is_a_problem_until_it_answers(driver, monkeypatch):
    monkeypatch.setattr("proxy.worker.gpus.PATIENCE_S", 0.2)
    with Gpus(None) as gpus:
        await until(lambda: gpus.readings, "a reading")
        driver.set(0, hangs=True)
        try:
            await gpus.refresh()
            await until(lambda: gpus.silent, "silence")
            assert re.match(r"The GPU driver has not answered for \d+ s", gpus.problem)
        finally:
            driver.set(0, hangs=False)
        await until(lambda: gpus.problem is None and gpus.readings, "a new reading")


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
        assert (gpu(tailrace)["lost", *b], launches(tailrace), tailrace.worker_processes()) == (1, 1, [])
        driver.set(1, lost=False)
        tailrace.wait_ready(count=2)


def test_what_is_known_of_the_cards_outlasts_a_reload(driver):
    with driver.tailrace(SERVE_ONCE_LOADED, GPUS="0") as tailrace:
        driver.set(0, used=GIB, pids=[launched(tailrace).pid])
        tailrace.wait_ready()
        launched(tailrace).kill()
        assert "GPU memory" in state(tailrace, "blocked")["evidence"]
        assert tailrace.reload().returncode == 0
        tailrace.wait_log(count=2, event="gpu_watch")
        # Xid 79 is all that shows this card to be lost, and the driver reports it once.
        driver.set(0, xids=[79])
        tailrace.wait_log(event="gpu_lost")
        driver.set(0, xids=[])
        assert tailrace.reload().returncode == 0
        card = ("0", "GPU-aaaaaaaa")
        eventually(lambda: gpu(tailrace).get(("lost", *card)) == 1)
        assert gpu(tailrace)["xid_errors_total", *card, "79"] == 1
        assert (admin(tailrace, "/readyz")[0], launches(tailrace)) == (503, 1)
        admin(tailrace, "/resume", "POST")
        tailrace.wait_ready(count=2)


def test_the_watched_cards_change_with_the_workers_next_start(driver):
    with driver.tailrace() as tailrace:
        tailrace.wait_ready()
        assert tailrace.reload("--environment", env={"CUDA_VISIBLE_DEVICES": "2"}).returncode == 0
        assert len(tailrace.wait_log(count=2, event="gpu_watch")["gpus"]) == 3
        assert admin(tailrace, "/restart?wait", "POST")[0] == 200
        assert tailrace.wait_log(count=3, event="gpu_watch")["gpus"] == ["GPU-cccccccc"]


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


VLLM = "vllm serve m --uds {socket}"


@pytest.mark.parametrize(
    ("command", "inherited", "surely", "after_failed_start"),
    [
        (VLLM, None, "0", "0"),
        (VLLM, "2,1", "2", "2"),
        (VLLM, "", "", ""),
        (f"CUDA_VISIBLE_DEVICES=1 {VLLM}", None, "1", "1"),
        (f"/usr/bin/env A=b CUDA_VISIBLE_DEVICES=GPU-cc {VLLM}", "0", "2", "2"),
        (f"env -u CUDA_VISIBLE_DEVICES {VLLM}", "2", "0", "0"),
        (f"env -i /opt/bin/{VLLM}", "2", "0", "0"),
        (f"bash -lc 'export CUDA_VISIBLE_DEVICES=\"1,2\"; exec {VLLM}'", "0", "1", "1"),
        (f"sh -c 'CUDA_VISIBLE_DEVICES=$(pick) {VLLM}'", "0", "", "012"),
        (f"{VLLM} -tp 2 --enable-expert-parallel", None, "01", "01"),
        (f"{VLLM} --pipeline_parallel_size=2", "2,0,1", "02", "02"),
        (f"{VLLM} -tp 2 --data-parallel-size 2", None, "012", "012"),
        (f"{VLLM} -tp 4 --tensor-parallel-size 1", None, "0", "0"),
        ("python -m vllm.entrypoints.openai.api_server --port {port}", None, "0", "0"),
        (f"{VLLM} --config vllm.yaml", None, "", "012"),
        (f"{VLLM} -dp 3 --data-parallel-size-local 1", None, "", "012"),
        (f"{VLLM} -tp 2 --nnodes 2", "1,2", "", "12"),
        (f"{VLLM} --tensor-parallel 2", None, "", "012"),
        (f"sh -c '{VLLM} $FLAGS'", None, "", "012"),
        ("/opt/vllm/start {port}", None, "", "012"),
        ("CUDA_VISIBLE_DEVICES=1 /opt/vllm/start {port}", None, "1", "1"),
    ],
)
async def test_the_command_tells_which_lost_cards_block(
    driver, monkeypatch, command, inherited, surely, after_failed_start
):
    if inherited is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert await blocking_cards(driver, gpus_for(WORKER_COMMAND=command)) == surely
    gpus = gpus_for(WORKER_COMMAND=command)
    assert await blocking_cards(driver, gpus, after_failed_start=True) == after_failed_start


@pytest.mark.parametrize(
    ("given", "blocking"),
    [
        ({"GPUS": "1,2", "WORKER_COMMAND": VLLM}, "12"),
        ({"GPUS": "0,1", "WORKER_COMMAND": f"CUDA_VISIBLE_DEVICES=GPU-b {VLLM}"}, "1"),
        ({"GPUS": "GPU-c", "WORKER_COMMAND": f"CUDA_VISIBLE_DEVICES=0 {VLLM}"}, "2"),
        ({"WORKER_URL": "127.0.0.1:8000"}, ""),
        ({"WORKER_URL": "127.0.0.1:8000", "GPUS": "1"}, "1"),
    ],
)
async def test_the_settings_tell_which_lost_cards_block(driver, given, blocking):
    assert await blocking_cards(driver, gpus_for(**given)) == blocking


@pytest.mark.parametrize(("url", "blocking"), [("localhost:8000", "0"), ("gpu-1:8000", "")])
async def test_the_only_card_is_not_that_of_a_worker_on_another_machine(driver, url, blocking):
    del driver.cards[1:]
    driver.set(0)
    assert await blocking_cards(driver, gpus_for(WORKER_URL=url)) == blocking


async def test_among_mixed_cards_the_first_is_not_taken_for_the_workers(driver):
    driver.set(0, name="T400")
    driver.set(1, name="H100")
    assert await blocking_cards(driver, gpus_for(WORKER_COMMAND=VLLM)) == ""


async def test_a_card_named_by_uuid_blocks_when_it_was_lost_before_the_start(driver):
    driver.set(1, lost=True)
    with Gpus(("GPU-bb",)) as gpus:
        await gpus.refresh()
        assert "GPU 1 is lost" in gpus.loss()


def test_a_card_that_the_command_hides_neither_stops_the_worker_nor_its_restart(driver):
    with driver.tailrace(f"CUDA_VISIBLE_DEVICES=1 {SERVE}") as tailrace:
        tailrace.wait_ready()
        driver.set(0, lost=True)
        admin(tailrace, "/restart", "POST")
        tailrace.wait_ready(count=2)
        assert not tailrace.log.find(reason="gpu_lost")
        driver.set(1, lost=True)
        assert "GPU 1 is lost" in state(tailrace, "blocked")["evidence"]


def test_the_cards_that_hold_the_workers_processes_are_the_workers(driver):
    with driver.tailrace(SERVE_ONCE_LOADED, GPUS="0,1,2") as tailrace:
        driver.set(2, used=GIB, pids=[launched(tailrace).pid])
        tailrace.wait_ready()
        driver.set(0, lost=True)
        tailrace.wait_log(event="gpu_lost", gpu="0")
        assert complete(tailrace) == " t0 t1"
        driver.set(2, lost=True)
        evidence = state(tailrace, "blocked")["evidence"]
        assert ("GPU 2" in evidence, "GPU 0" in evidence) == (True, False)
        driver.set(2, lost=False, pids=[])
        tailrace.wait_ready(count=2)


def test_a_start_that_fails_while_some_card_is_lost_blocks_until_it_is_back(driver):
    driver.set(1, lost=True)
    script = f"""grep -q '"lost": true' "$STAND_IN_NVML" && exit 1; {SERVE}"""
    with driver.tailrace(script, START_ATTEMPTS=1) as tailrace:
        assert "GPU 1 is lost" in state(tailrace, "blocked")["evidence"]
        assert launches(tailrace) == 1
        driver.set(1, lost=False)
        tailrace.wait_ready()


def test_the_event_waits_error_for_another_card_is_not_this_cards(driver):
    [card] = nvml.open_cards(("0",))
    driver.set(1, lost=True)
    assert not card.read().lost


@pytest.mark.parametrize("at_start", [False, True])
@pytest.mark.parametrize(
    ("values", "fault"),
    [
        ({"error": stand_in.NVML_ERROR_RESET_REQUIRED}, "the driver asks for a reset"),
        ({"error": stand_in.NVML_ERROR_UNKNOWN}, "the driver cannot open it"),
        ({"recovery": pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET}, "the driver asks for a reset"),
        ({"recovery": pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT}, "the driver asks for a reboot"),
        ({"recovery": pynvml.NVML_GPU_RECOVERY_ACTION_BUS_RESET}, "the driver asks for a reset of its bus"),
        ({"recovery": pynvml.NVML_GPU_RECOVERY_ACTION_SYSTEM_REBOOT}, "the driver asks for a reboot"),
        ({"recovery": pynvml.NVML_GPU_RECOVERY_ACTION_NONE}, None),
        ({"recovery": pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET}, None),
        ({"errors": {"milliwatts": stand_in.NVML_ERROR_UNKNOWN}}, None),
        ({"errors": {"used": stand_in.NVML_ERROR_UNKNOWN}}, None),
    ],
)
def test_a_bad_card_is_lost_however_the_driver_says_so(driver, values, fault, at_start):
    driver.set(0, **values if at_start else {})
    [card] = nvml.open_cards(("0",))
    driver.set(0, **values)
    reading = card.read()
    assert (reading.lost, reading.fault) == (fault is not None, fault)
    driver.set(0, **dict.fromkeys(values, 0) | {"errors": {}})
    assert not card.read().lost


def test_a_recovery_that_can_wait_is_logged_once(driver):
    driver.set(0, recovery=pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET)
    [card] = nvml.open_cards(("0",))
    with capture_logs() as lines:
        assert [card.read().recovery_action for _ in range(2)] == [4, 4]
    assert [line["event"] for line in lines] == ["gpu_needs_recovery"]


def test_xid_109_is_not_put_down_to_the_application(driver):
    [card] = nvml.open_cards(("0",))
    driver.set(0, xids=[109])
    with capture_logs() as lines:
        card.read()
    assert [(line["xid"], line["application_can_cause"]) for line in lines] == [(109, False)]


def test_a_card_that_was_lost_at_the_start_reports_xids_once_it_is_back(driver):
    driver.set(0, lost=True)
    [card] = nvml.open_cards(("0",))
    card.read()
    driver.set(0, lost=False, xids=[48])
    assert card.read().xids == {48: 1}


def test_a_mig_device_gets_its_own_events_and_those_of_its_whole_card(driver):
    device = {"uuid": "MIG-a", "instance": [3, 0], "used": 1, "total": 8, "pids": []}
    driver.set(1, mig=[device], celsius=61)
    [card] = nvml.open_cards(("MIG-a",))
    driver.set(0, lost=True)
    driver.set(1, xids=[[31, 3, 0], [13, 4, 0], [43, 3, 1], [94, 3, 0xFFFFFFFF], 48])
    reading = card.read()
    assert (reading.xids, reading.lost) == ({31: 1, 94: 1, 48: 1}, False)
    assert (reading.memory_total_bytes, reading.temperature_celsius) == (8, 61)
    driver.set(1, recovery=pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET)
    assert card.read().lost


@pytest.mark.parametrize(
    ("lacks", "used"),
    [(["nvmlDeviceGetTemperature"], 5), (["nvmlDeviceGetTemperatureV", "nvmlDeviceGetMemoryInfo_v2"], 7)],
    ids=["new driver", "old driver"],
)
def test_memory_and_temperature_come_from_the_newest_call_that_the_driver_has(driver, lacks, used):
    driver.set(0, lacks=lacks, used=5, reserved=2, celsius=61)
    reading = nvml.open_cards(("0",))[0].read()
    assert (reading.memory_used_bytes, reading.temperature_celsius) == (used, 61)


@pytest.mark.parametrize("unit", ["tailrace.service", "tailrace@.service", "attached/vllm.service"])
def test_a_unit_that_runs_a_worker_waits_for_the_fabric_manager_without_needing_it(unit):
    lines = (ROOT / "systemd" / unit).read_text().splitlines()
    assert [line.partition("=")[0] for line in lines if "nvidia-fabricmanager.service" in line] == ["After"]


@pytest.mark.parametrize("launcher", ["docker run --gpus device=3 image", "srun", "./wrap.sh"])
def test_a_launcher_may_choose_any_card(launcher):
    assert GpuPlan.read([*launcher.split(), "vllm", "serve", "m"]).count is None
