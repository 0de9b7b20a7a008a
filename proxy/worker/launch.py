"""Works out where the worker listens and the exact command that starts it."""

import os
import re
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from proxy.address import Address, TcpAddress, UnixAddress
from proxy.settings import Settings


@contextmanager
def worker_address(settings: Settings) -> Iterator[Address]:
    if settings.worker_url:
        yield settings.worker_url
    elif settings.has_placeholder("socket"):
        with tempfile.TemporaryDirectory(prefix="tailrace-") as folder:
            yield UnixAddress(Path(folder) / "worker.sock")
    else:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        yield TcpAddress("127.0.0.1", port)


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
