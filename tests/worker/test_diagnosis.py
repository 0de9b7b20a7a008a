import pytest

from proxy.worker.diagnosis import diagnose

NOISE = [
    "/bin/sh: 1: nvcc: not found",
    "INFO Loading weights",
    "RuntimeError: Engine core initialization failed.",
]
CASES = [
    ("out of memory", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."),
    (
        "out of memory",
        "ValueError: Free memory on device cuda:0 (1.2/79.2 GiB) on startup is less than desired",
    ),
    ("out of memory", "ValueError: No available memory for the cache blocks."),
    (
        "out of memory",
        "(16.0 GiB KV cache is needed, which is larger than the available KV cache memory (4 GiB)",
    ),
    ("unknown flag", "vllm: error: unrecognized arguments: --max-len 4"),
    ("unknown flag", "vllm serve: error: argument --dtype: invalid choice: 'fp7'"),
    ("gated", "OSError: You are trying to access a gated repo.\nRepositoryNotFoundError"),
    ("gated", "Cannot access gated repo for url"),
    (
        "model was not found",
        "Repository Not Found for url\nIf you are trying to access a private or gated repo",
    ),
    ("model was not found", "OSError: x is not a local folder and is not a valid model identifier listed on"),
    ("model was not found", "Value error, Invalid repository ID or local directory specified: 'x'."),
    ("already in use", "OSError: [Errno 98] Address already in use"),
    ("sees no GPU", "RuntimeError: Failed to infer device type"),
]


@pytest.mark.parametrize(("cause", "output"), CASES)
def test_the_cause_is_found_among_other_lines(cause, output):
    assert cause in diagnose([*NOISE, *output.splitlines(), *NOISE]).cause


@pytest.mark.parametrize(
    "line",
    [
        "sh: 1: exec: vllm: not found",
        "bash: line 1: vllm: command not found",
        "/bin/bash: line 1: /opt/bin/vllm: No such file or directory",
        "env: 'vllm': No such file or directory",
        "/usr/bin/python3.12: No module named vllm",
    ],
)
def test_a_command_that_a_wrapper_cannot_find_is_recognised(line):
    assert "command was not found" in diagnose([line]).cause


def test_other_output_gets_no_guess():
    assert diagnose([*NOISE[1:], "FileNotFoundError: [Errno 2] No such file or directory: 'x'"]) is None
