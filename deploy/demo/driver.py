"""Says whether the pinned vLLM can run on this machine's GPU. It needs only the standard library."""

import re
import subprocess
import sys

NVIDIA_SMI_TIMEOUT_S = 60
# The vLLM in worker-gpu.txt is built for CUDA 13, which needs these.
OLDEST_DRIVER = 580
OLDEST_CAPABILITY = 7.5


def nvidia_smi(*arguments: str) -> str:
    """Its output, or nothing if it fails."""
    try:
        return subprocess.check_output(
            ["nvidia-smi", *arguments],
            stderr=subprocess.DEVNULL,
            timeout=NVIDIA_SMI_TIMEOUT_S,
            errors="replace",
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def versions(name: str) -> list[str]:
    """One for each GPU. A driver that does not know the field gives none."""
    return re.findall(r"(?m)^\d+(?:\.\d+)+", nvidia_smi(f"--query-gpu={name}", "--format=csv,noheader"))


def obstacle() -> str | None:
    # The program alone proves nothing: CUDA images carry it onto machines that have no GPU.
    if "GPU 0" not in nvidia_smi("--list-gpus"):
        return f"`nvidia-smi` lists no GPU. vLLM needs an NVIDIA GPU with driver {OLDEST_DRIVER} or later."
    for driver in versions("driver_version"):
        if int(driver.partition(".")[0]) < OLDEST_DRIVER:
            return (
                f"The NVIDIA driver is {driver}, and vLLM needs {OLDEST_DRIVER} or later. "
                "Debian's own packages are older than that; NVIDIA's repository has a newer one."
            )
    best = max(map(float, versions("compute_cap")), default=OLDEST_CAPABILITY)
    if best < OLDEST_CAPABILITY:
        return f"The GPU has compute capability {best}, and vLLM needs {OLDEST_CAPABILITY} or later."
    return None


if __name__ == "__main__":
    if problem := obstacle():
        sys.exit(problem)
    print("The GPU and its driver suit vLLM.")
