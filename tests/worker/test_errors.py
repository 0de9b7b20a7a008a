"""Finding the error that matters in a worker's output, and what is made of it."""

from pathlib import Path

import pytest

from proxy.worker.diagnosis import examine
from proxy.worker.errors import MAX_QUOTE_CHARACTERS, ErrorFinder

STARTS = Path(__file__).with_name("starts")
ENGINE = "\x1b[0;36m(EngineCore pid=41)\x1b[0;0m ERROR 01-02 03:04:05 [core.py:900] "
SERVER = "(APIServer pid=40) "
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."


def raised(text, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    raise Error(why)"]
    return [prefix + line for line in [*lines, *text.splitlines()]]


def examined(lines, status=1, since=0):
    finder = ErrorFinder()
    for line in lines:
        finder.read(line, 1)
    return examine(lines, finder.root(0), status, since)


@pytest.mark.parametrize(
    ("name", "error", "cause", "lasting"),
    [
        ("driver-803", "Error 803: system has unsupported display driver", "does not match", True),
        ("harmony-vocab", "HarmonyError: error downloading or loading vocab file", "vocabulary", False),
        ("libcudart", "ImportError: libcudart.so.12", "CUDA library", True),
        ("nccl-shm", "RuntimeError: NCCL error", "/dev/shm", False),
        ("nvcc", "Ninja output: /bin/sh: 1: /opt/cuda/bin/nvcc: not found", "nvcc", True),
        ("sglang-memory", "RuntimeError: Not enough memory", "out of memory", False),
    ],
)
def test_whole_failed_starts(name, error, cause, lasting):
    found = examined((STARTS / f"{name}.txt").read_text().splitlines())
    assert error in found.worker_error
    assert cause in found.diagnosis.cause
    assert found.diagnosis.lasting == lasting
    assert not any('File "' in line for line in found.last_lines)


LASTING = {
    "RuntimeError: The NVIDIA driver on your system is too old (found version 12020).": "too old",
    "RuntimeError: CUDA error: no kernel image is available for execution on the device": "This GPU",
    "ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0.": "This GPU",
    "ValueError: Model architectures ['New'] are not supported for now.": "architecture",
    "ValueError: attention heads (9) must be divisible by tensor parallel size (2).": "split",
    "pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
    "  Value error, User-specified max_model_len (9) is greater than the derived max_model_len": "context",
    "ValueError: Please pass the argument `trust_remote_code=True` to allow custom code": "code of its own",
    "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.": "C compiler",
    "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist": "nvcc",
    "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory": "no GPU",
    "ImportError: _C.abi3.so: undefined symbol: _ZN3c10": "installation",
    "ModuleNotFoundError: No module named 'sgl_kernel'": "installation",
    "OSError: You are trying to access a gated repo.": "gated",
    "OSError: x is not a local folder and is not a valid model identifier": "not found",
}
PASSING = {
    "RuntimeError: cudaGetDeviceCount(). Error 802: system not yet initialized": "fabric",
    "OSError: We couldn't connect to the hub to load the files": "downloaded",
    "openai_harmony.HarmonyError: invalid tiktoken vocab file: No such file or directory": "vocabulary",
    "OSError: [Errno 28] No space left on device": "disk",
    "PermissionError: [Errno 13] Permission denied: '/models'": "may not read",
    "RuntimeError: CUDA error: invalid device ordinal": "more GPUs",
    "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable": "cannot use",
    "RuntimeError: NCCL error: unhandled system error": "NCCL",
    "RuntimeError: DefaultCPUAllocator: can't allocate memory": "host is out of memory",
    "safetensors_rust.SafetensorError: Error while deserializing header: HeaderTooLarge": "damaged",
    "Exception: Capture cuda graph failed: no reason": "CUDA graphs",
    "FileNotFoundError: [Errno 2] No such file or directory: 'ninja'": "A program",
    "RuntimeError: Build failed. Output:\n/bin/sh: 1: ld: not found": "A program",
}


@pytest.mark.parametrize("prefix", [ENGINE, "(Worker pid=7) (Worker_TP1 pid=7) ", "[rank0]: ", ""])
@pytest.mark.parametrize(("error", "cause"), (LASTING | PASSING).items())
def test_the_usual_errors_are_quoted_and_explained(error, cause, prefix):
    found = examined([*raised(error, prefix), *raised(WRAPPER, SERVER)])
    assert found.worker_error == " ".join(error.split())
    assert cause in found.diagnosis.cause
    assert found.diagnosis.lasting == (error in LASTING)


@pytest.mark.parametrize("error", ["KeyError: 'rope'", "AssertionError", "torch._dynamo.exc.Unsupported: no"])
def test_an_unknown_error_is_quoted_and_not_blamed_on_the_noise_around_it(error):
    found = examined(
        [
            "/bin/sh: 1: nvcc: not found",
            *raised("ImportError: no plugin", ENGINE),
            *raised(error, ENGINE),
            *raised("ImportError: optional", "WARNING 01-02 03:04:05 [a.py:1] "),
            *raised("RuntimeError: Connection closed by peer", "(Worker pid=9) "),
            *raised(WRAPPER, SERVER) * 500,
            "Exception ignored in: <function LLM.__del__>",
            *raised("AttributeError: no engine"),
            *raised("KeyboardInterrupt: terminated"),
        ]
    )
    assert (found.worker_error, found.diagnosis) == (error, None)


def test_the_lines_of_two_processes_may_mix():
    pairs = zip(raised("ValueError: why:\nbecause", ENGINE), raised(f"{WRAPPER}\nbye", SERVER), strict=True)
    assert examined([line for pair in pairs for line in pair]).worker_error == "ValueError: why: because"


def test_a_chain_is_quoted_by_both_its_ends():
    link = "The above exception was the direct cause of the following exception:"
    lines = [*raised("OSError: first"), link, *raised("KeyError: middle"), link, *raised("ValueError: last")]
    assert examined(lines).worker_error == "ValueError: last It came from: OSError: first"


def test_one_requests_error_is_not_blamed_for_the_engines_death():
    lines = [*raised("ValueError: a bad request", SERVER), *raised(DEAD, SERVER)]
    assert examined(lines).worker_error == DEAD


@pytest.mark.parametrize(
    "line",
    [
        "  what():  CUDA error: an illegal memory access was encountered",
        "llama_model_load: error loading model: wrong magic",
        "Segmentation fault (core dumped)",
    ],
)
def test_an_error_needs_no_traceback(line):
    lines = ["loading", line, "main: exiting due to model loading error"]
    assert examined(lines).worker_error == " ".join(line.split())


def test_a_quote_is_one_bounded_line_of_text():
    quote = examined(raised("ValueError: \x1b]0;title\x07\0\u202e:\n" + ("x" * 900 + "\n") * 50)).worker_error
    assert len(quote) == MAX_QUOTE_CHARACTERS
    assert quote.isprintable()


@pytest.mark.parametrize(("status", "since"), [(None, 0), (-9, 0), (137, 0), (1, 2)])
def test_an_error_that_the_worker_may_have_outlived_does_not_end_the_tries(status, since):
    assert not examined(raised("ImportError: no plugin"), status, since).diagnosis.lasting


def test_an_error_that_the_worker_went_on_from_does_not_end_the_tries():
    going_on = f"{SERVER}INFO 01-02 03:04:05 [core.py:156] Initializing a V1 LLM engine"
    winding_down = f"{SERVER}INFO 01-02 03:04:05 [utils.py:741] [shutdown] Process manager: send sigterm"
    for line, lasting in [(going_on, False), (winding_down, True)]:
        lines = [*raised("ImportError: no plugin"), line, *raised(WRAPPER)]
        assert examined(lines).diagnosis.lasting == lasting


def test_what_a_healthy_vllm_prints_as_it_starts_is_no_error():
    lines = [
        "Module torchcodec.decoders was found but failed to import",
        *raised("ModuleNotFoundError: No module named 'torchcodec'"),
        "Failed to import Triton kernels. Error: No module named 'triton_kernels.matmul'",
        "(EngineCore pid=41) INFO 01-02 03:04:05 [core.py:156] Initializing a V1 LLM engine",
    ]
    assert examined(lines).worker_error is None
    found = examined([*lines, *raised(WRAPPER)])
    assert (found.worker_error, found.diagnosis) == (WRAPPER, None)


def test_a_model_that_could_not_be_looked_up_is_tried_again():
    lines = [
        "Temporary failure in name resolution",
        *raised("ValueError: Invalid repository ID or local directory"),
    ]
    assert not examined(lines).diagnosis.lasting


def test_a_silent_kill_points_to_the_hosts_memory():
    assert "out of memory" in examined(["Loading weights"], status=-9).diagnosis.cause


def test_cudas_invalid_argument_is_no_unknown_flag():
    found = examined(raised("RuntimeError: CUDA error: invalid argument")).diagnosis
    assert not (found and found.lasting)
