"""Nothing that was released has gone. New names pass, and tailrace is seen only from the outside."""

import importlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from proxy.cli import main
from tests.released import names
from tests.support import streams, wire
from tests.support.client import fetch
from tests.support.process import ROOT, TailraceProcess
from tests.support.stub_worker import COMMAND
from tests.support.waiting import until

CHAT = wire.post(streams.CHAT, streams.request_body())
WHOLE = streams.chat_events()
UNFINISHED = WHOLE[:-2]


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TAILRACE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def gpu_environ(socket_dir):
    """Gives tailrace one stand-in card that has every reading."""
    card = {"uuid": "GPU-a", "used": 0, "total": 2**30, "pids": [], "ecc": [1, 1], "xids": [31]}
    card |= {"percent": 1, "celsius": 1, "milliwatts": 1}
    (socket_dir / "cards.json").write_text(json.dumps([card]))
    return {
        "PYTHONPATH": str(ROOT / "tests/worker/stand_in_nvml"),
        "STAND_IN_NVML": str(socket_dir / "cards.json"),
        "TMPDIR": str(socket_dir),
    }


def keys(value, prefix=""):
    """The dotted path of every key. A list stands for its elements."""
    if isinstance(value, list):
        return {path for element in value for path in keys(element, prefix)}
    if isinstance(value, dict):
        return {path for key in value for path in (prefix + key, *keys(value[key], f"{prefix}{key}."))}
    return set()


def missing_metrics(text):
    """A label may be added, so a series counts if it has at least the released ones."""
    series = {
        (family.type, sample.name, frozenset(sample.labels))
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    missing = []
    for kind, listed in ("counter", names.COUNTERS), ("gauge", names.GAUGES), ("histogram", names.HISTOGRAMS):
        for entry in listed:
            name, *labels = re.findall(r"\w+", entry)
            wanted = kind, f"tailrace_{name}" + "_bucket" * (kind == "histogram")
            if not any(found[:2] == wanted and found[2] >= set(labels) for found in series):
                missing.append(entry)
    return missing


def events(tailrace):
    return {line["event"] for line in tailrace.lines}


@pytest.mark.parametrize(("command", "flags"), names.FLAGS.items(), ids=names.FLAGS)
def test_commands_and_their_flags(command, flags, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*command.split(), "--help"])
    assert flags - set(re.findall(r"(?<![\w-])--?[\w-]+", capsys.readouterr().out)) == set()


def test_settings(capsys):
    assert main(["config"]) == 0
    assert names.SETTINGS - set(re.findall(r"(?m)^TAILRACE_(\w+)=", capsys.readouterr().out)) == set()


@pytest.mark.parametrize("command", [[], ["serve"], ["config"]], ids=str)
def test_a_bad_setting_exits_2(command):
    with TailraceProcess(*command, MAX_BODY="big") as tailrace:
        assert tailrace.wait() == 2
    assert "TAILRACE_MAX_BODY" in tailrace.log.tail()


def test_exit_statuses_and_keys_of_check(tmp_path, capsys):
    saved = tmp_path / "answer"
    assert main(["check", str(saved)]) == 2
    saved.write_bytes(b"".join(WHOLE))
    assert main(["check", str(saved)]) == 0
    saved.write_bytes(b"".join(UNFINISHED))
    capsys.readouterr()
    assert main(["check", "--json", str(saved)]) == 1
    assert names.CHECK_KEYS - keys(json.loads(capsys.readouterr().out)) == set()


def test_doctor_exits_2_for_a_url_that_cannot_be_examined():
    with wire.reserved_address() as address:
        assert main(["doctor", f"http://{address}"]) == 2


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_to_stop_exits_0(name, socket_dir):
    with TailraceProcess(WORKER_URL=f"unix:{socket_dir}/absent") as tailrace:
        tailrace.wait_log(event="listening")
        tailrace.send_signal(signal.Signals[name])
        assert tailrace.wait() == 0


def test_a_worker_that_cannot_start_exits_1(socket_dir):
    command = ["serve", "--", "sh", "-c", "exit 1", "{socket}"]
    with TailraceProcess(*command, env={"TMPDIR": str(socket_dir)}, START_ATTEMPTS=2) as tailrace:
        assert tailrace.wait() == 1
    assert names.FAILED_START_EVENTS - events(tailrace) == set()


async def test_metrics_and_usual_log_events(gpu_environ):
    """A labelled series shows only once it has a value, so this takes a request, a restart and a GPU."""
    script = f'echo loading; exec {shlex.join(COMMAND)} --uds "$0"'
    with TailraceProcess(
        "serve", "--", "sh", "-c", script, "{socket}", env=gpu_environ, GPUS="0"
    ) as tailrace:
        tailrace.wait_ready()
        assert (await fetch(tailrace.address, CHAT)).status == 200
        assert (await fetch(tailrace.admin_address, wire.request_head("POST", "/restart"))).status < 300
        tailrace.wait_ready(count=2)
        missing = []

        async def all_there():
            missing[:] = missing_metrics(
                (await fetch(tailrace.admin_address, wire.get("/metrics"))).body.decode()
            )
            return not missing

        await until(all_there, lambda: f"the metrics {missing}")
        status = (await fetch(tailrace.admin_address, wire.get("/status"))).json()
    assert {key for key in names.STATUS_KEYS if key.startswith("gpus.")} - keys(status) == set()
    assert names.USUAL_EVENTS - events(tailrace) == set()


def test_rare_log_events_are_still_in_the_source():
    """These take a fault or a long wait to bring about."""
    source = "".join(path.read_text() for path in ROOT.glob("proxy/**/*.py"))
    assert names.RARE_EVENTS - set(re.findall(r'"(\w+)"', source)) == set()


def test_skipped_output_is_logged(socket_dir):
    command = ["serve", "--", "sh", "-c", "head -c 20000000 /dev/zero", "{socket}"]
    with TailraceProcess(*command, env={"TMPDIR": str(socket_dir)}, START_ATTEMPTS=1) as tailrace:
        tailrace.wait_log(event="worker_output_skipped")


async def test_admin_routes(tailrace):
    async def post(target):
        return (await fetch(tailrace.admin_address, wire.request_head("POST", target))).status

    for path in "/livez", "/readyz", "/workerz", "/metrics", "/", "/status", "/status?client=a":
        assert (await tailrace.admin(path)).status == 200, path
    for number, target in enumerate(["/requests/{}/cancel", "/cancel?id={}"]):
        await tailrace.begin(wire.post(headers=[("X-Request-Id", f"r{number}")]))
        assert await post(target.format(f"r{number}")) == 200, target
    for target in "/drain", "/drain?wait", "/resume":
        assert await post(target) == 200, target
    # The worker is attached, and there is no command to restart it.
    assert [await post("/restart"), await post("/restart?wait")] == [409, 409]


async def test_request_line_and_status_keys(tailrace):
    await tailrace.relay(CHAT, wire.response(b"".join(UNFINISHED), [("Content-Type", "text/event-stream")]))
    assert names.REQUEST_FIELDS - keys(await tailrace.request_line()) == set()
    await tailrace.begin()
    wanted = {key for key in names.STATUS_KEYS if not key.startswith("gpus.")}
    wanted |= {f"recent_failures.{field}" for field in names.REQUEST_FIELDS}
    assert wanted - keys((await tailrace.admin("/status")).json()) == set()


async def test_findings_can_be_ignored_and_have_a_series(start):
    tailrace = await start(IGNORE_FINDINGS=",".join(names.FINDINGS))
    samples = await tailrace.samples("tailrace_findings_total")
    assert names.FINDINGS - {sample.labels["finding"] for sample in samples} == set()


def test_unit_files():
    assert {name for name in names.UNIT_FILES if not (ROOT / "systemd" / name).is_file()} == set()


@pytest.mark.parametrize(
    ("module", "released"),
    [
        ("proxy.cli", {"main"}),
        ("proxy.settings", {"Settings"}),
        ("proxy.observe.asked", names.ASKED_IMPORTS),
    ],
)
def test_imports(module, released):
    imported = importlib.import_module(module)
    assert {name for name in released if not hasattr(imported, name)} == set()


def test_the_package_runs_as_a_module():
    assert subprocess.check_output([sys.executable, "-m", "proxy", "--version"], cwd=ROOT).startswith(
        b"tailrace "
    )
