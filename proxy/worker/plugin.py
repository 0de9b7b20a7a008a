"""Gets the plugin into a worker, and says what can be continued with or without it."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import proxy.plugin
from proxy.plugin.protocol import VERSION, obstacle_in
from proxy.settings import PREFIX, Settings

NAME = "tailrace_plugin"
_READY = re.compile(r"ready (\d{1,4}) ([\w.+!-]{1,64})(?: \w+)?", re.ASCII)
AT_NEXT_START = (
    "The plugin, which continues reasoning, tool calls, JSON, Messages and Responses, "
    "comes with the worker's next start, as after `tailrace restart`."
)
_ONLY_TEXT = "Only plain chat and completions text can be continued."
_OTHER_RELEASE = (
    "The worker's plugin is from another release of tailrace. "
    "Restart the worker, after `tailrace plugin DIR` if you wrote its folder yourself."
)


def write_plugin(folder: Path) -> None:
    """On a worker's PYTHONPATH, the folder is as good as an installed package. Any user can read it."""
    if os.pathsep in str(folder):
        raise OSError(errno.EINVAL, f"PYTHONPATH cannot name a folder with a `{os.pathsep}` in its path")
    modules = {path.name: path.read_bytes() for path in Path(proxy.plugin.__file__).parent.glob("*.py")}
    _fill(folder / NAME, modules)
    # Last, so that vLLM finds no entry point in a new folder unless the modules are all there.
    metadata = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {version('tailrace')}\n"
    entry_points = f"[vllm.general_plugins]\ntailrace = {NAME}.server:load\n"
    _fill(
        folder / f"{NAME}.dist-info",
        {"METADATA": metadata.encode(), "entry_points.txt": entry_points.encode()},
    )


def _fill(folder: Path, files: Mapping[str, bytes]) -> None:
    _make_folder(folder)
    for name, content in files.items():
        # Another worker may be starting from this folder, and must not read half a file.
        draft = folder / f".{name}.{uuid.uuid4().hex}"
        try:
            draft.write_bytes(content)
            draft.chmod(0o644)
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)
    # What another release left could be imported in place of ours. A hidden file may be another run's draft.
    for path in folder.glob("[!.]*"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)  # vLLM's user may own `__pycache__`
        elif path.name not in files:
            path.unlink(missing_ok=True)


def _make_folder(folder: Path) -> None:
    """Whatever the umask, since vLLM may run as another user. A folder that is there keeps its mode."""
    for path in [*reversed(folder.parents), folder]:
        if not path.exists():
            path.mkdir(0o700, exist_ok=True)
            path.chmod(0o755)


def with_plugin(environ: Mapping[str, str], folder: Path) -> dict[str, str]:
    return {**environ, "PYTHONPATH": os.pathsep.join(filter(None, [environ.get("PYTHONPATH"), str(folder)]))}


class Ability(NamedTuple):
    """What can be done for a cut stream."""

    by: str | None
    """`tokens`, `text`, or None if nothing or if that is not known yet."""
    sentence: str
    is_on: bool = True

    def describe(self) -> dict[str, object]:
        return {"on": self.is_on, "by": self.by, "message": self.sentence}

    @classmethod
    def of(cls, said: str) -> "Ability | None":
        """From the plugin's answer to `hello`. None if there was no plugin to answer."""
        if (ready := _READY.fullmatch(said)) and int(ready[1]) == VERSION:
            return cls("tokens", f"Streams of every API can be continued, by the plugin in vLLM {ready[2]}.")
        if ready:
            return cls("text", f"{_ONLY_TEXT} {_OTHER_RELEASE}")
        return cls("text", f"{_ONLY_TEXT} {obstacle}") if (obstacle := obstacle_in(said)) else None


OFF = Ability(None, f"A crash cuts the open requests, since {PREFIX}RECOVER is off.", is_on=False)
UNKNOWN = Ability(None, "What the worker can continue will be known once it is ready.")


def without_plugin(
    settings: Settings, environ: Mapping[str, str], *, was_given: bool, problem: str | None
) -> Ability:
    if settings.attached:
        why = "For the rest, run `tailrace plugin DIR`, and start vLLM with DIR on its PYTHONPATH."
    elif not settings.worker_plugin:
        why = f"{PREFIX}WORKER_PLUGIN is off."
    elif problem:
        why = problem
    elif not was_given:
        why = AT_NEXT_START
    elif "tailrace" not in environ.get("VLLM_PLUGINS", "tailrace").split(","):
        why = "VLLM_PLUGINS keeps the plugin out. Add `tailrace` to it."
    else:
        why = (
            "The worker has not loaded the plugin. It is not vLLM, or its command drops PYTHONPATH. "
            "For vLLM in a container, mount the folder that `tailrace plugin DIR` writes."
        )
    return Ability("text", f"{_ONLY_TEXT} {why}")
