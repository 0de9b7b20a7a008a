"""Decides which requests are captured, hands them to a writer's thread, and counts what comes of that."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from time import monotonic

import structlog

from proxy.capture import files
from proxy.capture.folder import DISK_FULL, Folder, GaveWayError, new_name
from proxy.capture.recording import CaptureSink, Room, TooLargeError
from proxy.exchange import Exchange
from proxy.relay.body import WorkerRequest
from proxy.relay.headers import value_of
from proxy.relay.request import Request
from proxy.runtime.address import Address
from proxy.runtime.threads import Errands
from proxy.settings import PREFIX, Settings, SettingsError

log = structlog.get_logger()

_DISK_WAIT_S = 2
_HEALTHY_WAIT_S = 1
_QUIET_S = 60
_MAX_UNWRITTEN = 1000
_MAX_KEYS = 1000
_PROBLEMS = {
    "no_memory": "It was not captured, since too many requests were being recorded or waited for the disk.",
    "too_large": f"It was not captured, since it was over {PREFIX}CAPTURE_BUDGET or a limit on one capture.",
    "slow_disk": "It was not captured, since the disk was too far behind.",
    "gave_way": (
        "It was not captured, since it was healthy, and the disk was behind "
        f"or captures of failures and findings filled {PREFIX}CAPTURE_BUDGET."
    ),
}
_GONE = (
    f"The files are not there: others took {PREFIX}CAPTURE_BUDGET, someone removed them, "
    "or the disk refused them."
)
_NO_ANSWER = "The disk does not answer, so the files may not be there yet."


def _is_wanted(exchange: Exchange) -> bool:
    if exchange.outcome == "rejected" or exchange.reason == "client_closed":
        return exchange.is_culprit
    return exchange.outcome != "completed" or bool(exchange.findings)


class _Lane:
    """A way to the disk. Healthy answers have their own, so that no flood of them fills that of failures."""

    def __init__(self, name: str, room: Room) -> None:
        self.room = room
        self.errands = Errands(name)
        self.writing: deque[tuple[Future[None], CaptureSink, str]] = deque()
        self.unwritten: dict[str, str] = {}
        """By path, why the thread could not write the latest such captures."""
        self.warned_at = -float(_QUIET_S)

    async def catch_up(self, timeout_s: float) -> None:
        if self.writing:
            with suppress(TimeoutError):
                await self.errands.ask(lambda: None, timeout_s)


class _KeyHolders:
    """Tells the worker's clients from strangers, who must not be able to fill the folder."""

    def __init__(self, worker_key: Callable[[], str | None]) -> None:
        self._worker_key = worker_key
        self._accepted: set[int] = set()
        """vLLM can have several keys, of which tailrace knows one."""

    def include(self, recording: CaptureSink) -> bool:
        if recording.worker_status in (401, 403):
            return False
        if (key := self._worker_key()) is None:
            return True
        given = (value_of(recording.headers, b"authorization") or b"").partition(b" ")[2]
        # Elsewhere vLLM asks for no key. From 502 on, the status may be that of a proxy in between.
        is_guarded = recording.target.startswith((b"/v1/", b"/v2/")) and recording.method != "OPTIONS"
        if is_guarded and recording.worker_status == 200 and len(self._accepted) < _MAX_KEYS:
            self._accepted.add(hash((key, given)))
        is_let_in = is_guarded and recording.worker_status is not None and recording.worker_status < 502
        return is_let_in or given == key.encode() or hash((key, given)) in self._accepted


class Captures:
    """With no CAPTURE_DIR it records nothing, but can still tell of what an earlier relay captured."""

    def __init__(
        self,
        settings: Settings,
        listening: Address,
        count: Callable[[str], None],
        worker_key: Callable[[], str | None],
    ) -> None:
        path, header = settings.capture_dir, settings.client_header
        self._folder = Folder(path.absolute(), settings.capture_budget_bytes) if path else None
        self._client_header = header.lower().encode() if header else None
        self._listening = listening
        self._key_holders = _KeyHolders(worker_key)
        self._count = count
        self._wants_healthy = settings.capture_all
        self._main = _Lane("capture writer", Room())
        self._healthy = _Lane("healthy capture writer", Room(for_healthy=True))
        self._latest_failure: Future[None] | None = None

    async def check_folder(self) -> None:
        if (folder := self._folder) is None:
            return
        # A relative one begins with the working directory, and the history can hold only UTF-8.
        if not str(folder.path).isprintable():
            raise SettingsError(
                f"{PREFIX}CAPTURE_DIR cannot be used: {str(folder.path)!a} has a character that cannot be "
                "printed. Name a folder by its full path, without such a character."
            )
        try:
            await self._main.errands.ask(folder.try_writing, _DISK_WAIT_S)
        except TimeoutError:
            return  # a slow disk costs captures, and no more
        except OSError as error:
            if error.errno not in DISK_FULL:  # and so does a full one
                raise SettingsError(
                    f"{PREFIX}CAPTURE_DIR cannot be used: {folder.path}: {error.strerror}. Name a folder "
                    "that tailrace's user can write to, such as /var/lib/tailrace/captures under systemd."
                ) from None

    def trim(self) -> None:
        """The budget may have been lowered."""
        if self._folder:
            self._main.errands.submit(self._folder.trim)

    def begin(self, request: Request, for_worker: WorkerRequest) -> None:
        if not for_worker.websocket:
            body, route = request.body.data, request.exchange.route
            request.sink = CaptureSink(request.sink, for_worker, body, route, self._main.room)

    def conclude(self, request: Request) -> None:
        recording, exchange, folder = request.sink, request.exchange, self._folder
        if not isinstance(recording, CaptureSink) or folder is None:
            return
        lane = self._lane_for(recording, exchange) if self._key_holders.include(recording) else None
        if not (lane and self._hand_over(lane, recording, exchange, folder)):
            recording.release()

    def _lane_for(self, recording: CaptureSink, exchange: Exchange) -> _Lane | None:
        if _is_wanted(exchange):
            return self._main
        # A user who sees garbage presses stop. Polls would push out the answers that someone may ask about.
        was_stopped = exchange.reason == "client_closed" and recording.worker_status == 200
        is_answer = recording.asks_for_work and (exchange.outcome == "completed" or was_stopped)
        return self._healthy if self._wants_healthy and is_answer else None

    def _hand_over(self, lane: _Lane, recording: CaptureSink, exchange: Exchange, folder: Folder) -> bool:
        """Returns whether the thread has it."""
        self.collect()
        is_healthy, problem = lane is self._healthy, recording.problem
        recording.wait_in(lane.room)
        if not recording.problem:
            name = new_name()
            capture = files.plan(str(folder.path / name), recording, exchange, self._client_header)
            contents = files.contents(capture, recording, exchange)

            def write() -> None:
                if is_healthy:
                    self._let_failures_pass()
                folder.write(name, *contents)

            if done := lane.errands.submit(write):
                lane.writing.append((done, recording, capture.path))
                exchange.capture = capture
                if not is_healthy:
                    self._latest_failure = done
                return True
        problem = problem or ("gave_way" if is_healthy else recording.problem or "slow_disk")
        exchange.capture_problem = problem
        self._lose(lane, problem, _PROBLEMS[problem])
        return False

    def _let_failures_pass(self) -> None:
        """Blocks the healthy answers' thread, which would otherwise take half of a slow disk's time."""
        while (latest := self._latest_failure) and not latest.done():
            wait([latest])

    def collect(self, now: float = 0) -> None:
        """Frees and counts those that the threads are done with."""
        self._collect(self._main)
        self._collect(self._healthy)
        if not self._main.writing:
            self._latest_failure = None  # an error's traceback would keep the capture's bytes

    def _collect(self, lane: _Lane) -> None:
        while lane.writing and lane.writing[0][0].done():
            done, recording, path = lane.writing.popleft()
            recording.release()
            match done.exception():
                case None:
                    self._count("written")
                case TooLargeError():
                    lane.unwritten[path] = _PROBLEMS["too_large"]
                    self._lose(lane, "too_large", lane.unwritten[path])
                case GaveWayError():
                    lane.unwritten[path] = _PROBLEMS["gave_way"]
                    self._lose(lane, "gave_way", lane.unwritten[path])
                case OSError(strerror=why):
                    lane.unwritten[path] = f"It could not be written to {PREFIX}CAPTURE_DIR: {why}."
                    self._lose(lane, "disk_error", lane.unwritten[path])
                case error:
                    self._count("disk_error")
                    log.error("internal_error", job="capture", exc_info=error)
            if len(lane.unwritten) > _MAX_UNWRITTEN:
                del lane.unwritten[next(iter(lane.unwritten))]

    def _lose(self, lane: _Lane, result: str, message: str) -> None:
        self._count(result)
        if monotonic() - lane.warned_at >= _QUIET_S:
            lane.warned_at = monotonic()
            log.warning("capture_lost", result=result, message=message)

    async def describe(self, exchanges: list[Exchange]) -> list[dict[str, str | None] | None]:
        """For `GET /requests`. It waits a moment for those that are still being written."""
        paths = [Path(one.capture.path + files.RESPONSE) for one in exchanges if one.capture]
        if self._still_to_write(exchanges):
            await self._healthy.catch_up(_HEALTHY_WAIT_S)
        late, present = self._still_to_write(exchanges), None
        with suppress(OSError):  # which a timeout is, too
            present = (
                await self._main.errands.ask(lambda: set(filter(Path.exists, paths)), _DISK_WAIT_S)
                if paths
                else None
            )
        self.collect()
        return [self._describe(one, None if one in late else present) for one in exchanges]

    def _still_to_write(self, exchanges: list[Exchange]) -> list[Exchange]:
        """The healthy ones among these whose turn has not come."""
        waiting = {path for done, _, path in self._healthy.writing if not done.done()}
        return [one for one in exchanges if one.capture and one.capture.path in waiting]

    def _describe(self, exchange: Exchange, present: set[Path] | None) -> dict[str, str | None] | None:
        if capture := exchange.capture:
            problem = self._main.unwritten.get(capture.path) or self._healthy.unwritten.get(capture.path)
        else:
            problem = _PROBLEMS.get(exchange.capture_problem or "")
        if problem or capture is None:
            return {"request": None, "response": None, "curl": None, "problem": problem} if problem else None
        response = Path(capture.path + files.RESPONSE)
        problem = _NO_ANSWER if present is None else None if response in present else _GONE
        return files.describe(capture, self._listening, problem)

    async def close(self) -> None:
        deadline, lanes = monotonic() + _DISK_WAIT_S, (self._main, self._healthy)
        for lane in lanes:
            await lane.catch_up(deadline - monotonic())
        self.collect()
        for lane in lanes:
            for _ in lane.writing:
                self._count("slow_disk")
            lane.errands.close()
