"""The manifests and the Dockerfile, as far as they can be tried without a cluster or a container engine."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml

from proxy.keeper_process import _FREEZE_S
from proxy.settings import load_settings, warnings_about
from tests.support.blocking import admin, send
from tests.support.process import ROOT, TailraceProcess
from tests.support.stub_worker import COMMAND
from tests.support.waiting import eventually

FOLDER = ROOT / "deploy/kubernetes"
KUSTOMIZATION = (FOLDER / "kustomization.yaml").read_text()
RESOURCES = yaml.safe_load(KUSTOMIZATION.replace("# - ", "- "))["resources"]
MANIFESTS = {doc["kind"]: doc for doc in (yaml.safe_load((FOLDER / name).read_text()) for name in RESOURCES)}
DEPLOYMENT = MANIFESTS["Deployment"]["spec"]
POD = DEPLOYMENT["template"]["spec"]
[PLUGIN, VLLM], [TAILRACE] = POD["initContainers"], POD["containers"]
ENV = {variable["name"]: variable["value"] for variable in TAILRACE["env"] if "value" in variable}
PORTS = {port["name"]: port["containerPort"] for port in TAILRACE["ports"]}
_, *PROBE, PROBE_PORT, PROBE_TIMEOUT_S = VLLM["livenessProbe"]["exec"]["command"]
DOCKERFILE = (ROOT / "deploy/docker/Dockerfile").read_text()


def vllm_is_live(address, timeout_s=PROBE_TIMEOUT_S):
    command = [sys.executable, *PROBE, address.rpartition(":")[2], timeout_s]
    done = subprocess.run(command, capture_output=True, text=True, timeout=10)
    assert done.stderr == ("tailrace judges vLLM hung\n" if done.returncode else "")
    return done.returncode == 0


@pytest.mark.parametrize("kind", ["Deployment", "Service", "PodDisruptionBudget", "HorizontalPodAutoscaler"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the validator's own
def test_the_manifest_fits_the_strict_schema(kind):
    version = kubernetes_validate.utils.latest_version()
    kubernetes_validate.validate(MANIFESTS[kind], version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(MANIFESTS[kind] | {"spec": {"misspelt": 1}}, version, strict=True)


async def test_the_autoscaler_is_optional_and_scales_the_deployment_on_a_metric_that_exists(tailrace):
    assert "autoscaler.yaml" not in yaml.safe_load(KUSTOMIZATION)["resources"]
    scaler, deployment = MANIFESTS["HorizontalPodAutoscaler"]["spec"], MANIFESTS["Deployment"]
    assert scaler["scaleTargetRef"] == {key: deployment[key] for key in ("apiVersion", "kind")} | {
        "name": deployment["metadata"]["name"]
    }
    assert scaler["minReplicas"] == DEPLOYMENT["replicas"]
    [name] = [metric["pods"]["metric"]["name"] for metric in scaler["metrics"]]
    assert [sample.name for sample in await tailrace.samples(name)] == [name]
    assert name in (ROOT / "docs/kubernetes.md").read_text()


def test_the_manifests_refer_to_each_other():
    assert {path.name for path in FOLDER.iterdir()} == {*RESOURCES, "kustomization.yaml"}
    labels = DEPLOYMENT["template"]["metadata"]["labels"]
    service, monitor = MANIFESTS["Service"]["spec"], MANIFESTS["PodMonitor"]["spec"]
    assert service["selector"] == labels
    for spec in (DEPLOYMENT, monitor, MANIFESTS["PodDisruptionBudget"]["spec"]):
        assert spec["selector"]["matchLabels"] == labels
    assert [port["targetPort"] for port in service["ports"]] == ["http"]
    assert [endpoint["port"] for endpoint in monitor["podMetricsEndpoints"]] == ["admin"]
    assert labels[monitor["jobLabel"]] == "tailrace"
    mounted = {mount["name"] for container in (VLLM, TAILRACE) for mount in container["volumeMounts"]}
    assert mounted == {volume["name"] for volume in POD["volumes"]}
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert TAILRACE["image"] == PLUGIN["image"] == f"tailrace:{version}"


@pytest.mark.parametrize("with_secret", [False, True])
def test_the_settings_load_and_match_the_ports(with_secret):
    secrets = {variable["name"]: "s" * 32 for variable in TAILRACE["env"] if "valueFrom" in variable}
    environ = ENV | secrets if with_secret else ENV
    settings = load_settings(environ)
    assert settings.attached
    assert list(warnings_about(environ, settings)) == []
    flags = dict(word.split("=") for word in VLLM["args"] if "=" in word)
    assert ENV["TAILRACE_WORKER_URL"] == f"http://{flags['--host']}:{flags['--port']}"
    assert ENV["TAILRACE_LISTEN"] == f":{PORTS['http']}"
    assert ENV["TAILRACE_ADMIN_LISTEN"] == f":{PORTS['admin']}" == f":{PROBE_PORT}"


def test_the_timeouts_fit_each_other():
    settings, ready = load_settings(ENV), TAILRACE["readinessProbe"]
    noticed_s = ready["periodSeconds"] * ready["failureThreshold"] + ready["timeoutSeconds"]
    assert settings.drain_delay_s > noticed_s
    stopped_s = settings.drain_delay_s + settings.drain_timeout_s + settings.stop_timeout_s
    assert POD["terminationGracePeriodSeconds"] > stopped_s
    # The kubelet counts its own timeout as a failure. The command may wait to connect, and again to read.
    assert VLLM["livenessProbe"]["timeoutSeconds"] > 2 * float(PROBE_TIMEOUT_S)
    assert DEPLOYMENT["progressDeadlineSeconds"] > settings.start_timeout_s


def test_the_keeper_replaces_a_frozen_relay_before_the_kubelet_restarts_the_container():
    live = TAILRACE["livenessProbe"]
    assert live["periodSeconds"] * (live["failureThreshold"] - 1) > 2 * _FREEZE_S


def test_the_memory_request_holds_a_keeper_and_the_two_relays_of_a_reload(socket_dir):
    requested_bytes = int(TAILRACE["resources"]["requests"]["memory"].removesuffix("Mi")) * 2**20
    with TailraceProcess(WORKER_URL=f"unix:{socket_dir}/worker.sock") as tailrace:
        tailrace.wait_log(event="listening")
        keeper, relay = psutil.Process(tailrace.pid).memory_info().rss, tailrace.relay.memory_info().rss
    print(f"keeper: {keeper / 1e6:.0f} MB, relay: {relay / 1e6:.0f} MB")
    # The other half is for requests.
    assert keeper + 2 * relay < requested_bytes / 2


def test_vllm_stops_last_and_a_rollout_keeps_every_replica():
    assert VLLM["restartPolicy"] == "Always"
    assert "startupProbe" not in VLLM
    assert DEPLOYMENT["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_the_plugin_is_written_where_vllm_looks_and_a_failure_does_not_keep_vllm_from_starting(tmp_path):
    [mount] = PLUGIN["volumeMounts"]
    assert mount | {"readOnly": True} in VLLM["volumeMounts"]
    assert {"name": "PYTHONPATH", "value": mount["mountPath"]} in VLLM["env"]
    environ = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    (tmp_path / "file").touch()
    for folder in ("file", "folder"):
        command = [word.replace(mount["mountPath"], str(tmp_path / folder)) for word in PLUGIN["command"]]
        subprocess.run(command, env=environ, check=True, capture_output=True)
    assert (tmp_path / "folder/tailrace_plugin/server.py").exists()


def test_only_a_hang_fails_the_liveness_of_vllm(socket_dir):
    path = socket_dir / "worker.sock"
    settings = ENV | {
        "TAILRACE_LISTEN": "127.0.0.1:0",
        "TAILRACE_ADMIN_LISTEN": "127.0.0.1:0",
        "TAILRACE_WORKER_URL": f"unix:{path}",
        "TAILRACE_WORKER_STALL_TIMEOUT": "500ms",
        "TAILRACE_DRAIN_DELAY": "0",
    }
    with TailraceProcess(**settings) as tailrace:
        address = tailrace.admin_address

        def state():
            probes = (TAILRACE[name]["httpGet"]["path"] for name in ("livenessProbe", "readinessProbe"))
            return *(admin(tailrace, route)[0] for route in probes), vllm_is_live(address)

        assert state() == (200, 503, True), "while the model loads"
        with subprocess.Popen([*COMMAND, "--uds", path], stdout=subprocess.DEVNULL) as worker:
            try:
                tailrace.wait_ready()
                assert state() == (200, 200, True), "while all is well"
                worker.send_signal(signal.SIGUSR1)
                with send(tailrace.address, "POST", "/v1/completions", {"prompt": "Hi", "stream": True}):
                    tailrace.wait_log(event="worker_state", state="blocked")
                assert state() == (200, 503, False), "while vLLM is hung"
            finally:
                worker.kill()
        eventually(lambda: vllm_is_live(address))
        assert state() == (200, 503, True), "while its successor loads"
        relay = tailrace.relay
        relay.suspend()
        try:
            assert vllm_is_live(address, timeout_s="0.1"), "while the relay is frozen"
        finally:
            relay.resume()
    assert vllm_is_live(address), "while tailrace is absent"


def test_a_tailrace_that_dies_mid_probe_does_not_fail_vllm():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(10)
        with subprocess.Popen([sys.executable, *PROBE, str(server.getsockname()[1]), "5"]) as probe:
            with server.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.")
            assert probe.wait(10) == 0


def test_the_dockerfile_copies_what_its_ignore_file_lets_in():
    copied = {
        source
        for words in re.findall(r"^COPY (?!--from)(.+)", DOCKERFILE, re.MULTILINE)
        for source in shlex.split(words)[:-1]
    }
    ignore = (ROOT / "deploy/docker/Dockerfile.dockerignore").read_text().split()
    assert copied == {line[1:] for line in ignore if line.startswith("!")}
    assert all((ROOT / source).exists() for source in copied)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {project["project"]["readme"], *packages} <= copied


def test_the_image_has_the_settings_and_user_of_the_pod():
    environ = dict(re.findall(r"^ENV (TAILRACE_\w+)=(.+)", DOCKERFILE, re.MULTILINE))
    assert environ == {name: value for name, value in ENV.items() if name.endswith("LISTEN")}
    assert "USER {runAsUser}:{runAsGroup}\n".format(**POD["securityContext"]) in DOCKERFILE
