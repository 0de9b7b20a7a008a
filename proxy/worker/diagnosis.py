"""The usual reasons why a worker does not start, as its output shows them."""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Diagnosis:
    cause: str
    fix: str


NO_SUCH_COMMAND = Diagnosis(
    "The worker's command was not found, or cannot be run.",
    "Install it, or give its full path in TAILRACE_WORKER_COMMAND.",
)
ADDRESS_IN_USE = Diagnosis(
    "The worker's port or socket is already in use.",
    "Stop what listens there, choose another address, or attach to it with TAILRACE_WORKER_URL alone.",
)
_SIGNS = [
    (
        r"CUDA out of memory|OutOfMemoryError|CUDA error: out of memory|No available memory for the cache"
        r"|Free memory on device .* is less than|larger than the available KV cache memory"
        r"|tokens that can be stored in KV cache",
        Diagnosis(
            "The GPU is out of memory.",
            "Check `nvidia-smi` for other processes. Then lower --max-model-len or --max-num-seqs, "
            "adjust --gpu-memory-utilization, or use more GPUs or a quantized model.",
        ),
    ),
    (
        r"unrecognized arguments|error: argument |No such option|unknown (?:flag|option|argument)",
        Diagnosis(
            "The worker's command has an unknown flag or a bad value.",
            "Compare TAILRACE_WORKER_COMMAND with the worker's --help; flags change between versions.",
        ),
    ),
    (
        # The error for a missing model also speaks of "a private or gated repo".
        r"GatedRepoError|access (?:a )?gated repo|Access to model .* is restricted",
        Diagnosis(
            "The model is gated.",
            "Accept its licence on Hugging Face, and set HF_TOKEN in tailrace's environment.",
        ),
    ),
    (
        r"RepositoryNotFoundError|Repository Not Found|not a valid model identifier|LocalEntryNotFoundError"
        r"|Invalid repository ID or local directory|Repo id must be in the form"
        r"|Can't load the configuration of|couldn't connect to .* to load",
        Diagnosis(
            "The model was not found.",
            "Check TAILRACE_MODEL. A private model needs HF_TOKEN, and a download needs the network.",
        ),
    ),
    (r"Address already in use|EADDRINUSE", ADDRESS_IN_USE),
    (
        r"Found no NVIDIA driver|No CUDA GPUs are available|Failed to infer device type",
        Diagnosis(
            "The worker sees no GPU.",
            "Check that `nvidia-smi` works for the user that tailrace runs as, and CUDA_VISIBLE_DEVICES.",
        ),
    ),
    # Last, since a worker that does run may print this about a tool that it can do without.
    (
        r": (?:command )?not found$|^\S*(?:env|sh): .*No such file or directory$"
        r"|python[\d.]*: (?:No module named|can't open file|Error while finding module)",
        NO_SUCH_COMMAND,
    ),
]
_PATTERNS = [(re.compile(pattern, re.IGNORECASE), diagnosis) for pattern, diagnosis in _SIGNS]


def diagnose(lines: list[str]) -> Diagnosis | None:
    """The first sign in the table wins: a gated model, for one, is also reported as not found."""
    return next((found for sign, found in _PATTERNS if any(map(sign.search, lines))), None)
