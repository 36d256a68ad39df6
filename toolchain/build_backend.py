"""What pip calls to build kiln: scikit-build-core with the pinned compiler, and then auditwheel.

So a wheel needs no compiler and no library of the system's, neither to be built nor to run.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from cuda_toolkit import cuda_major_for_wheel, wants_all_cards
from fetch import fetch
from scikit_build_core import build

PLATFORM = "manylinux_2_35_x86_64"  # Ubuntu 22.04's glibc and libstdc++.
NVIDIA_LIBRARIES = ["libcublasLt.so.*", "libcudnn.so.*", "libnvrtc.so.*"]


Settings = dict[str, list[str] | str] | None

build_sdist = build.build_sdist


def use_pinned_cmake() -> None:
    cmake = fetch("cmake") / "cmake/data/bin"
    os.environ["CMAKE_EXECUTABLE"] = str(cmake / "cmake")
    os.environ["PATH"] = f"{cmake}:{fetch('ninja')}/bin:{os.environ['PATH']}"


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings = None
) -> str:
    use_pinned_cmake()
    return str(build.prepare_metadata_for_build_wheel(metadata_directory, config_settings))


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    use_pinned_cmake()
    compiler, libraries = fetch("wheel-compiler"), fetch("wheel-libraries")
    os.environ["PATH"] = f"{compiler}/bin:{os.environ['PATH']}"
    # An active conda environment sets these, and would bring in its own headers and libraries.
    for name in ("CMAKE_ARGS", "CMAKE_PREFIX_PATH", "CPPFLAGS", "CXXFLAGS", "LDFLAGS", "CPATH"):
        os.environ.pop(name, None)
    definitions = cmake_definitions(compiler, libraries)
    settings = {f"cmake.define.{name}": str(value) for name, value in definitions.items()}
    with tempfile.TemporaryDirectory() as scratch:
        name = build.build_wheel(scratch, settings | (config_settings or {}), metadata_directory)
        os.environ["AUDITWHEEL_LD_LIBRARY_PATH"] = f"{libraries}/lib:{compiler}/lib"
        repair = [sys.executable, "-m", "auditwheel", "repair", "--plat", PLATFORM, "--only-plat"]
        repair += [f"--exclude={pattern}" for pattern in NVIDIA_LIBRARIES]
        repair += ["--wheel-dir", wheel_directory]
        subprocess.run([*repair, Path(scratch, name)], check=True)
    return str(name).replace("linux_x86_64", PLATFORM)


def cmake_definitions(compiler: Path, libraries: Path) -> dict[str, object]:
    cxx = compiler / "bin/x86_64-conda-linux-gnu-g++"
    definitions: dict[str, object] = {
        "CMAKE_CXX_COMPILER": cxx,
        "CMAKE_PREFIX_PATH": libraries,
        "CMAKE_IGNORE_PREFIX_PATH": "/;/usr;/usr/local",
        # This linker would look for libkiln's own libraries inside its sysroot.
        "CMAKE_EXE_LINKER_FLAGS": "-Wl,--allow-shlib-undefined",
        "Iconv_IS_BUILT_IN": "OFF",  # libarchive's libiconv brings its own iconv.h.
        "KILN_CUDA": "OFF",
    }
    if major := cuda_major_for_wheel():
        definitions |= {
            "KILN_CUDA": "ON",
            "KILN_CUDNN": "ON",
            "KILN_NCCL": "ON",
            "KILN_ALL_CARDS": "ON" if wants_all_cards() else "OFF",
            "CUDAToolkit_ROOT": fetch(f"cuda-{major}"),
            "CMAKE_CUDA_HOST_COMPILER": cxx,
        }
    return definitions
