"""Works out where the worker listens and the exact command that starts it."""

import os
import re
import socket

from proxy.runtime.address import Address, TcpAddress, UnixAddress
from proxy.settings import Settings
from proxy.worker.run_folder import RunFolder


def worker_address(settings: Settings, folder: RunFolder | None) -> Address:
    if settings.worker_url:
        return settings.worker_url
    if folder and settings.has_placeholder("socket"):
        return UnixAddress(folder.path / "worker.sock")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return TcpAddress("127.0.0.1", probe.getsockname()[1])


def api_key(settings: Settings) -> str | None:
    words = [part for word in settings.worker_command for part in word.split("=", 1)]
    for name in ("--api-key", "--api_key", "VLLM_API_KEY"):
        if name in words[:-1] and not settings.worker_api_key:
            return words[words.index(name) + 1]
    return settings.worker_api_key or os.environ.get("VLLM_API_KEY", "").strip() or None


def fill_in(command: tuple[str, ...], model: str | None, address: Address) -> list[str]:
    known = {"{model}": model} if model else {}
    if isinstance(address, UnixAddress):
        known["{socket}"] = str(address.path)
    else:
        known["{port}"] = str(address.port)
    # One pass, so that braces in a model's name or a JSON flag stay as they are.
    return [re.sub(r"\{\w+\}", lambda match: known.get(match[0], match[0]), word) for word in command]
