"""The captures on disk, within their budget. All of this blocks, so only the writer's thread calls it."""

import os
import re
import secrets
import stat
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic

from proxy.capture.files import REQUEST, RESPONSE, Contents
from proxy.capture.recording import TooLargeError

MAX_CAPTURES = 100_000
_UNFINISHED = ".part"
_SUFFIXES = (REQUEST, RESPONSE, REQUEST + _UNFINISHED, RESPONSE + _UNFINISHED)
_OUR_FILE = re.compile(r"(tailrace-\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8})\.(?:request|response)(?:\.part)?")
_BLOCK_BYTES = 4096
_REST_PER_SCAN = 20
_QUICK_SCAN_S = 0.01


def new_name() -> str:
    """Names sort by age, and have nothing in them that a client chose."""
    return f"tailrace-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-{secrets.token_hex(4)}"


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _on_disk(file_bytes: int) -> int:
    """A file takes whole blocks, which for a short refusal is over ten times its length."""
    return -(-file_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


def _is_ours(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


class Folder:
    def __init__(self, path: Path, budget_bytes: int) -> None:
        self.path = path
        self._budget_bytes = budget_bytes
        self._sizes: dict[str, int] = {}
        """By name, oldest first."""
        self._held_bytes = 0
        self._left_at: int | None = None
        """The folder's own time of change, as we left it."""
        self._is_stale = True
        self._next_scan_at = 0.0

    def try_writing(self) -> None:
        self._create()
        with tempfile.TemporaryFile(dir=self.path):
            pass

    def trim(self) -> None:
        self._look_for_changes()
        self._make_room(0)
        self._left_at = self.path.stat().st_mtime_ns

    def write(self, name: str, request: Contents, response: Contents) -> None:
        """Both files appear whole, or neither does."""
        contents = {REQUEST: list(request), RESPONSE: list(response)}
        size = sum(_on_disk(sum(map(len, pieces))) for pieces in contents.values())
        if size > self._budget_bytes:
            raise TooLargeError
        self._create()
        self._look_for_changes()
        self._make_room(size)
        base = self.path / name
        try:
            for suffix, pieces in contents.items():
                with open(f"{base}{suffix}{_UNFINISHED}", "xb", opener=_open_privately) as file:
                    file.writelines(pieces)
            for suffix in contents:
                Path(f"{base}{suffix}{_UNFINISHED}").rename(f"{base}{suffix}")
        except OSError:
            self._remove(name)
            raise
        self._sizes[name] = size
        self._held_bytes += size
        self._left_at = self.path.stat().st_mtime_ns

    def _create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _look_for_changes(self) -> None:
        """An operator removes files, and an old relay adds some. A large folder is read only now and then."""
        began_at = monotonic()
        self._is_stale |= self.path.stat().st_mtime_ns != self._left_at
        if began_at < self._next_scan_at or not self._is_stale:
            return
        sizes: dict[str, int] = {}
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if (named := _OUR_FILE.fullmatch(entry.name)) and _is_ours(
                        status := entry.stat(follow_symlinks=False)
                    ):
                        sizes[named[1]] = sizes.get(named[1], 0) + _on_disk(status.st_size)
        self._sizes, self._held_bytes = {name: sizes[name] for name in sorted(sizes)}, sum(sizes.values())
        self._is_stale = False
        self._next_scan_at = began_at + (monotonic() - began_at - _QUICK_SCAN_S) * _REST_PER_SCAN

    def _make_room(self, size: int) -> None:
        while self._held_bytes + size > self._budget_bytes or len(self._sizes) >= MAX_CAPTURES:
            oldest = next(iter(self._sizes))
            self._remove(oldest)
            self._held_bytes -= self._sizes.pop(oldest)

    def _remove(self, name: str) -> None:
        for suffix in _SUFFIXES:
            path = self.path / (name + suffix)
            with suppress(FileNotFoundError):
                if _is_ours(path.lstat()):
                    path.unlink()
