"""Gets the plugin into a worker, and says what can be continued with or without it."""

import os
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import proxy.plugin
from proxy.plugin.protocol import VERSION, obstacle_in
from proxy.settings import PREFIX, Settings

NAME = "tailrace_plugin"
_READY = re.compile(r"ready (\d{1,4}) ([\w.+!-]{1,64})", re.ASCII)
AT_NEXT_START = (
    "The plugin, which continues reasoning, tool calls, JSON, Messages and Responses, "
    "comes with the worker's next start, as after `tailrace restart`."
)
_ONLY_TEXT = "Only plain chat and completions text can be continued."


def write_plugin(folder: Path) -> None:
    """On a worker's PYTHONPATH, the folder is as good as an installed package."""
    files = {
        f"{NAME}/{path.name}": path.read_text() for path in Path(proxy.plugin.__file__).parent.glob("*.py")
    }
    files[f"{NAME}.dist-info/METADATA"] = (
        f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {version('tailrace')}\n"
    )
    files[f"{NAME}.dist-info/entry_points.txt"] = f"[vllm.general_plugins]\ntailrace = {NAME}.server:load\n"
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Another worker may be starting from this folder, and must not read half a file.
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(text)
        draft.replace(path)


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
            return cls("text", f"{_ONLY_TEXT} The worker's plugin is from another release of tailrace.")
        return cls("text", f"{_ONLY_TEXT} {obstacle}") if (obstacle := obstacle_in(said)) else None


OFF = Ability(None, f"A crash cuts the open requests, since {PREFIX}RECOVER is off.", is_on=False)
UNKNOWN = Ability(None, "What the worker can continue will be known once it is ready.")


def without_plugin(settings: Settings, environ: Mapping[str, str], *, was_given: bool) -> Ability:
    if settings.attached:
        why = "For the rest, run `tailrace plugin DIR`, and start vLLM with DIR on its PYTHONPATH."
    elif not settings.worker_plugin:
        why = f"{PREFIX}WORKER_PLUGIN is off."
    elif not was_given:
        why = AT_NEXT_START
    elif "tailrace" not in environ.get("VLLM_PLUGINS", "tailrace").split(","):
        why = "VLLM_PLUGINS keeps the plugin out. Add `tailrace` to it."
    else:
        why = "The worker has not loaded the plugin. It is not vLLM, or its command drops PYTHONPATH."
    return Ability("text", f"{_ONLY_TEXT} {why}")
