"""Loads the native module at its first use, so that `import kiln` and the command start quickly."""

import atexit
import contextlib
import ctypes
import functools
import importlib
import os
import sys

from kiln._environment import certificates, nvidia_folders

# OpenMP and OpenSSL read these once, as they start. The rest of the process is left without them.
WHILE_LOADING = {
    "OMP_WAIT_POLICY": "passive",
    "GOMP_SPINCOUNT": "10000",
    "OPENSSL_CONF": os.devnull,
}


@functools.cache
def load() -> None:
    os.environ.setdefault("KILN_CA_BUNDLE", certificates())
    added = {name: value for name, value in WHILE_LOADING.items() if name not in os.environ}
    os.environ.update(added)
    try:
        native = importlib.import_module("kiln._native")
    finally:
        for name in added:
            del os.environ[name]
    native.set_log(lambda line: print(line, file=sys.stderr, flush=True))
    atexit.register(native.set_log, None)
    load_nvidia_libraries(native.CUDA_MAJOR)


def load_nvidia_libraries(major: int) -> None:
    """A running process cannot extend its search path, but it finds what it has loaded by name."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return  # With no driver, they would only take time and memory.
    names = [f"libcublasLt.so.{major}", f"libnvrtc-builtins.so.{major}.*", f"libnvrtc.so.{major}"]
    for name in [*names, "libcudnn.so.9"] if major else []:
        if files := [file for folder in nvidia_folders() for file in folder.glob(name)]:
            # The CUDA back end itself says what it lacks, and how to get it.
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(files[0]))
