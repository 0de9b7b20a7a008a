"""How the plugin gets into a worker, and what an operator is told about it."""

import asyncio
import random
import shutil
from pathlib import Path

import pytest

from proxy.cli import main
from proxy.plugin import files
from proxy.worker.plugin import AT_NEXT_START
from tests.support import wire
from tests.support.blocking import admin, complete, launched, launches, reload, status
from tests.support.process import attached, managed
from tests.support.waiting import eventually


def python_path(tailrace, count=1):
    return launched(tailrace, count).environ()["PYTHONPATH"].split(":")


def told(tailrace):
    return eventually(lambda: (recovery := status(tailrace)["recovery"])["by"] and recovery["message"])


def restart(tailrace):
    assert admin(tailrace, "/restart?wait", "POST")[0] == 200


def test_turning_recovery_on_gives_the_plugin_to_the_next_worker_and_says_so(socket_dir):
    with managed(socket_dir, env={"PYTHONPATH": "/own"}) as tailrace:
        tailrace.wait_ready()
        assert python_path(tailrace) == ["/own"]
        assert status(tailrace)["recovery"]["on"] is False

        assert AT_NEXT_START in reload(tailrace, "RECOVER=true")
        assert AT_NEXT_START in told(tailrace)
        assert (launches(tailrace), status(tailrace)["worker"]["next_command"]) == (1, None)

        restart(tailrace)
        own, folder = python_path(tailrace, 2)
        assert own == "/own"
        assert Path(folder, "tailrace_plugin/server.py").exists()
        assert "The worker has not loaded the plugin" in told(tailrace)
        assert "plugin" not in reload(tailrace, "MAX_QUEUE=5")

        assert "plugin" not in reload(tailrace, "WORKER_PLUGIN=false")
        restart(tailrace)
        assert python_path(tailrace, 3) == ["/own"]
        assert "WORKER_PLUGIN is off" in told(tailrace)
    assert not Path(folder).exists()


def test_a_list_of_plugins_that_leaves_ours_out_is_named(socket_dir):
    with managed(socket_dir, env={"VLLM_PLUGINS": "other"}, RECOVER="true") as tailrace:
        assert "VLLM_PLUGINS keeps the plugin out" in tailrace.wait_log(event="recovery_ready")["message"]


def test_a_plugin_that_cannot_be_written_does_not_keep_the_worker_from_starting(socket_dir):
    with managed(socket_dir, env={"PYTHONPATH": "/own"}, RECOVER="true") as tailrace:
        tailrace.wait_ready()
        folder = Path(python_path(tailrace)[1])
        shutil.rmtree(folder)
        folder.touch()
        restart(tailrace)
        problem = tailrace.wait_log(event="plugin_not_written")["message"]
        assert problem == "The plugin could not be written: Not a directory."
        assert problem in told(tailrace)
        assert (python_path(tailrace, 2), complete(tailrace)) == (["/own"], " t0 t1")


@pytest.mark.parametrize(
    ("hello", "by", "words"),
    [
        ("ready 1 0.35.0", "tokens", "every API can be continued, by the plugin in vLLM 0.35.0."),
        ("ready 99 0.35.0", "text", "from another release of tailrace"),
        ("unable missing vllm.v1.Gone", "text", "lacks a name that the plugin needs: vllm.v1.Gone."),
        (None, "text", "run `tailrace plugin DIR`"),
    ],
)
async def test_the_log_and_status_say_what_can_be_continued(worker, capsys, hello, by, words):
    worker.probes["/version"] = wire.response(headers=[("X-Tailrace-Plugin", hello)] if hello else [])
    async with attached(worker, RECOVER="true") as tailrace:
        line = await tailrace.wait_log(event="recovery_ready")
        assert (line["recovery_by"], words in line["message"]) == (by, True)
        assert (await tailrace.status())["recovery"] == {"on": True, "by": by, "message": line["message"]}
        assert await asyncio.to_thread(main, ["status", "--admin", tailrace.admin_address]) == 0
    assert f"Recovery {line['message']}" in " ".join(capsys.readouterr().out.split())


def test_a_copy_of_the_weights_has_their_fingerprint_and_a_tuned_model_has_not(tmp_path, monkeypatch):
    def folder(name, seed):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "model.safetensors").write_bytes(
            bytes(4096) + random.Random(seed).randbytes(2**16)
        )
        (tmp_path / name / "README.md").write_text(name)
        return files.Files(str(tmp_path / name))

    monkeypatch.setattr(files, "version", lambda package: "0.35.0")
    first, copy = folder("first", 1), folder("copy", 1)
    assert (first.fingerprint, first.have_changed()) == (copy.fingerprint, False)

    (tmp_path / "first" / "chat_template.jinja").touch()
    assert first.have_changed()
    assert folder("first", 2).fingerprint != copy.fingerprint
    monkeypatch.setattr(files, "version", lambda package: "0.36.0")
    assert copy.have_changed()
