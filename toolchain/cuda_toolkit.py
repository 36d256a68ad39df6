"""Prints the folder of a CUDA toolkit that fits this machine, after fetching one if there is none.

Usage: python3 toolchain/cuda_toolkit.py [--if-card]

With --if-card, a machine without a card that kiln supports gets no toolkit, and nothing is printed.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from fetch import fetch

# The major versions of CUDA that pins.ini has a section for, and the least driver that runs each.
LEAST_DRIVER = {13: 580, 12: 525}
LEAST_TOOLKIT = (12, 8)
LEAST_CAPABILITY = 8.0


def output_of(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def cuda_major_for_wheel() -> int | None:
    """With KILN_ALL_CARDS set, a wheel is for any machine. Otherwise it is for this one."""
    return max(LEAST_DRIVER) if wants_all_cards() else cuda_major_for_card()


def wants_all_cards() -> bool:
    return os.environ.get("KILN_ALL_CARDS", "") not in ("", "0")


def cuda_major_for_card() -> int | None:
    """The newest pinned CUDA that the driver runs, or None if no supported card is there."""
    if not shutil.which("nvidia-smi"):
        return None
    fields = "--query-gpu=compute_cap,driver_version"
    listing = output_of("nvidia-smi", fields, "--format=csv,noheader")
    for capability, driver in re.findall(r"^(\d+\.\d), (\d+)", listing, re.MULTILINE):
        if float(capability) >= LEAST_CAPABILITY:
            majors = [major for major, least in LEAST_DRIVER.items() if int(driver) >= least]
            if not majors:
                sys.exit(
                    f"kiln: NVIDIA's driver is {driver}; update it to {LEAST_DRIVER[12]} or later"
                )
            return max(majors)
    return None


def installed_toolkit(newest_major: int) -> Path | None:
    """The machine's toolkit, if the driver runs it and it lacks no library that kiln uses."""
    nvcc = shutil.which("nvcc", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if not nvcc:
        return None
    release = re.search(r"release (\d+)\.(\d+)", output_of(nvcc, "--version"))
    # The nvcc on the PATH is often a script that starts the real one, which knows its own folder.
    top = re.search(r"^#\$ TOP=(.+)", output_of(nvcc, "--dryrun", "-E", "any.cu"), re.MULTILINE)
    if not release or not top:
        return None
    root = Path(top[1]).resolve()
    includes = [root / "include", Path("/usr/include"), Path("/usr/include/x86_64-linux-gnu")]
    is_whole = all(
        any((folder / header).exists() for folder in includes)
        for header in ("cublasLt.h", "nvrtc.h", "cudnn_graph.h", "nccl.h")
    )
    version = (int(release[1]), int(release[2]))
    return root if is_whole and LEAST_TOOLKIT <= version < (newest_major + 1, 0) else None


if __name__ == "__main__":
    major = cuda_major_for_card()
    if major or "--if-card" not in sys.argv:
        major = major or max(LEAST_DRIVER)
        print(installed_toolkit(major) or fetch(f"cuda-{major}"))
