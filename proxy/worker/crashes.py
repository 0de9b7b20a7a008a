"""Says why a worker that was serving has died, and which requests its engine had in hand. No I/O."""

import re
import signal
from dataclasses import dataclass
from enum import IntEnum

from proxy.keeper.output import MAX_LINE_CHARACTERS
from proxy.worker.errors import WorkerError, without_frames

_LAST_LINES = 300
_SERVER = "(APIServer"
_MAX_DUMP_PIECES, _MAX_NAMED = 32, 4
_DUMP_BEGINS = "Dumping scheduler output for model execution"
_NEW_ID = re.compile(r"NewRequestData\(req_id='?(\S{1,200}?)'?,")
_RUNNING_IDS = re.compile(r"req_ids=\[([^\]]*)\]")
# As in "1_cmpl-ID-0-9f3a7c21": a choice's number, the route, a prompt's number, and vLLM's own ending.
_ADDED_TO_AN_ID = [*map(re.compile, (r"^\d+_", r"-[0-9a-f]{8}$", r"^[a-z]+-", r"-\d+$"))]


@dataclass(frozen=True, slots=True)
class Crash:
    """Its cause and fix are our own words, and so may be shown to all."""

    cause: str
    fix: str
    may_be_a_request: bool = True


KILLED = Crash(
    "One of its processes was killed from outside, as the kernel does when the host runs out of memory.",
    "Look for `Out of memory` in `journalctl -k`, and raise the unit's or the container's memory limit.",
    may_be_a_request=False,
)
STOPPED = Crash(
    "It showed no error, so something else may have told it to stop.",
    "Look for a script or a person that signals it. `tailrace restart` lets its requests finish first.",
    may_be_a_request=False,
)
FROZEN = Crash(
    "One of its processes was stopped by a signal or a debugger.",
    "Look for whatever sent it SIGSTOP.",
    may_be_a_request=False,
)
GPU_LOST = Crash(
    "The GPU has a hardware or driver fault.",
    "Look for Xid lines in `journalctl -k`. Reset the GPU or reboot, and replace it if that happens again.",
    may_be_a_request=False,
)
HUNG = Crash(
    "Its engine hung, as after a GPU or NCCL fault, or on one request.",
    "Look for Xid lines in `journalctl -k`. `py-spy dump` on the engine shows where it is stuck.",
)
UNSEEN = Crash(
    "tailrace does not see an attached worker's output, so it cannot tell why.",
    "Read the worker's own log at this time.",
)
UNKNOWN = Crash(
    "It failed without an error that tailrace knows.",
    "Read its output at this time (`event=worker_output` in the log).",
)
OWN_ERROR = Crash(
    "Its engine raised an error, which is usually a bug that one request has met.",
    "Look the error up among the worker's known issues, and try its latest version.",
)
NATIVE_FAULT = Crash(
    "One of its processes crashed in native code, such as a kernel's library or a decoder.",
    "Its output shows where (`event=worker_output` in the log). Try the worker's latest version.",
)
_SIGNS = [
    (re.compile(pattern, re.IGNORECASE), crash)
    for pattern, crash in (
        (
            r"uncorrectable|ECC error|NVLink error|over nvlink|hardware error|fallen off the bus|GPU is lost"
            r"|GPU requires reset|\bXid \(|CUDA error: (?:unknown error|unspecified launch failure)",
            GPU_LOST,
        ),
        (
            r"memory leak detected|Watchdog timeout \(|(?:Decode|Prefill) out of memory",
            Crash(
                "One of SGLang's own checks stopped it: its memory pool leaks or is full, or a step hung.",
                "Upgrade SGLang. For a full pool, lower --max-running-requests or --chunked-prefill-size. "
                "For a step that is only slow, raise --watchdog-timeout.",
            ),
        ),
        (r"node running low on memory|exit code: -(?:9|15)\b", KILLED),
        (
            r"DefaultCPUAllocator|Cannot allocate memory|\bMemoryError|std::bad_alloc",
            Crash(
                "The host ran out of memory.",
                "Raise the unit's or the container's memory limit, or limit the size of images and videos.",
            ),
        ),
        (
            r"(?:CUDA|HIP) out of memory|OutOfMemoryError|(?:CUDA error|Cuda failure).*out of memory"
            r"|cudaMalloc failed|(?:CUBLAS|CUDNN)_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY",
            Crash(
                "The GPU ran out of memory in a step, as it can for `prompt_logprobs` or a large image.",
                "Leave more room by lowering --gpu-memory-utilization (SGLang: --mem-fraction-static) or "
                "--max-num-batched-tokens, and check `nvidia-smi` for other processes.",
            ),
        ),
        (
            r"device-side assert triggered|cudaErrorAssert|thread: \[[\d,]+\] Assertion",
            Crash(
                "A device-side assert failed, usually on a request with an id or a position out of range.",
                "A newer worker may refuse such a request. CUDA_LAUNCH_BLOCKING=1 shows the kernel.",
            ),
        ),
        (
            r"illegal (?:memory access|address)|illegal instruction was|misaligned address"
            r"|(?:CUBLAS|CUDNN)_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)",
            Crash(
                "A GPU kernel made an illegal memory access, which is a bug in that kernel or a CUDA graph.",
                "Try --enforce-eager (SGLang: --disable-cuda-graph), or another attention backend.",
            ),
        ),
        (
            r"collective operation timeout|watchdog got stuck|RPC call to \w+ timed out|ChannelTimeoutError",
            Crash(
                "A rank hung, and the others gave up waiting for it.",
                "Look for Xid lines in `journalctl -k`, and set NCCL_DEBUG=WARN. "
                "Then try --disable-custom-all-reduce.",
            ),
        ),
        (
            r"NCCL error|nccl(?:Remote|System|Internal)Error|NCCL communicator was aborted",
            Crash(
                "The ranks lost each other in NCCL.",
                "Check the other nodes and the network between them, and set NCCL_DEBUG=WARN.",
                may_be_a_request=False,
            ),
        ),
        (
            r"Segmentation fault|Segfault|Fatal Python error|Bus error|exit code: -(?:4|6|7|8|11)\b"
            r"|Assertion `.*' failed|double free|(?:free|malloc)\(\): |stack smashing",
            NATIVE_FAULT,
        ),
    )
]
_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


def examine_crash(
    lines: list[str], error: WorkerError | None, status: int | None
) -> tuple[Crash | None, WorkerError | None]:
    """The cause if it shows, and the error if it died of that. `status` is None while it lives on."""
    # A shell reports its child's signal as 128 more.
    number = status and (-status if status < 0 else status - 128 if 128 < status < 160 else 0)
    if error and not _died_of(error, status, is_killed=bool(number) and number not in _FAULTS):
        error = None
    if error:
        # The first process to fail may have printed the cause bare, and not as an exception.
        last = without_frames(lines[-_LAST_LINES:]) if error.is_announced else []
        around = [line for line in last if _SERVER not in line[:40]]
        for said in ([*error.lines, *error.origin], around if error.kind != "cause" else []):
            if found := next((crash for sign, crash in _SIGNS if any(map(sign.search, said))), None):
                return found, error
        return OWN_ERROR if error.kind == "cause" else KILLED, error
    if number:
        return NATIVE_FAULT if number in _FAULTS else KILLED if number == signal.SIGKILL else STOPPED, None
    return None if status is None else UNKNOWN if status else STOPPED, None


def _died_of(error: WorkerError, status: int | None, *, is_killed: bool) -> bool:
    """A server also prints the errors of single requests, which are no business of other callers."""
    if error.is_announced or is_killed or status is None:
        return error.is_announced
    is_servers = error.speaker.startswith(_SERVER)
    return not (error.outlived and is_servers) if status else not (error.outlived or is_servers)


class InDump(IntEnum):
    NO = 0
    RUNNING = 1
    NEW = 2
    """The step that failed began it."""


class Dump:
    """vLLM's list of the requests in the step that failed. It is one line, which may come in pieces."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._goes_on = False
        self._places: dict[str, InDump] | None = None

    def read(self, line: str) -> None:
        if not self._goes_on:
            if _DUMP_BEGINS not in line[:300]:
                return
            self._pieces = []
        self._pieces.append(line)
        self._places = None
        self._goes_on = len(line) == MAX_LINE_CHARACTERS and len(self._pieces) < _MAX_DUMP_PIECES

    def new_ids(self) -> list[str]:
        """Of those that the step began, as vLLM writes them."""
        return _NEW_ID.findall("".join(self._pieces))

    def describe(self) -> str:
        """It has clients' ids, so it is as private as the worker's error."""
        begun = [name for name in self.new_ids() if name.isprintable()][:_MAX_NAMED]
        return f"That step had just begun {', '.join(begun)}." if begun else ""

    def place_of(self, *names: str | None) -> InDump:
        """Of the request that we know by these ids."""
        if self._places is None:
            self._places = {form: place for name, place in self._listed() for form in _forms_of(name)}
        return max(self._places.get(name or "", InDump.NO) for name in names)

    def place_of_strangers(self, known: set[str | None]) -> InDump:
        """The highest of any request that has none of these ids. In Responses, vLLM takes none from us."""
        places = (place for name, place in self._listed() if known.isdisjoint(_forms_of(name)))
        return max(places, default=InDump.NO)

    def singles_out(self, *names: str | None) -> bool:
        return self.place_of(*names) is InDump.NEW and len(self.new_ids()) == 1

    def _listed(self) -> list[tuple[str, InDump]]:
        running = re.findall(r"'([^']+)'", "".join(_RUNNING_IDS.findall("".join(self._pieces))))
        return [(name, InDump.RUNNING) for name in running] + [(name, InDump.NEW) for name in self.new_ids()]


def _forms_of(name: str) -> set[str]:
    forms = {name}
    for added in _ADDED_TO_AN_ID:
        forms |= {added.sub("", form) for form in forms}
    return forms - {""}
