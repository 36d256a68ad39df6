"""The fields of the wheel's metadata that pyproject.toml cannot state, for scikit-build-core."""

import re
from pathlib import Path

from cuda_toolkit import cuda_major_for_wheel

# NVIDIA's wheels for each major version of CUDA. The ranges are wide, so that pip keeps the
# versions that an installed PyTorch has pinned. cuDNN's wheels for CUDA 12 and 13 write the same
# files, and so do NCCL's, so either would overwrite a PyTorch's own. That is why `cuda` has
# neither: kiln uses PyTorch's if they are there, and needs neither to train on one card.
EXTRAS: dict[int | None, dict[str, list[str]]] = {
    13: {
        "cuda": ["nvidia-cublas>=13,<14"],
        "cudnn": ["nvidia-cudnn-cu13>=9.12,<10", "nvidia-cuda-nvrtc>=13,<14"],
        "nccl": ["nvidia-nccl-cu13>=2.27,<3"],
    },
    12: {
        "cuda": ["nvidia-cublas-cu12>=12.1,<13"],
        "cudnn": ["nvidia-cudnn-cu12>=9.1,<10", "nvidia-cuda-nvrtc-cu12>=12.1,<13"],
        "nccl": ["nvidia-nccl-cu12>=2.20,<3"],
    },
    None: {"cuda": [], "cudnn": [], "nccl": []},
}


def dynamic_metadata(_settings: object, _project: object) -> dict[str, object]:
    cmake_lists = (Path(__file__).parents[1] / "CMakeLists.txt").read_text(encoding="utf-8")
    [version] = re.findall(r"^project\(kiln VERSION (\S+)", cmake_lists, re.MULTILINE)
    return {"version": version, "optional-dependencies": EXTRAS[cuda_major_for_wheel()]}
