"""Runs clang-tidy on each file by itself, with the libraries' headers parsed only once.

    tidy.py LLVM_VERSION FILE... -- FLAG...

A precompiled header holds only what every file that uses it includes anyway, so it cannot hide a
missing #include.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from includes import library_headers

# The costliest headers. The files that include one of them come first in sharing.
COSTLY = ["gtest/gtest.h", "nlohmann/json.hpp", "cublasLt.h"]
SHARE = 0.7  # Of the files left, this many must stay in a group when it takes on another header.
FEWEST_FILES = 6  # For fewer, precompiling costs more than it saves.


def share_headers(files: list[Path]) -> list[list[Path]]:
    """Splits files into groups that have many library headers in common."""
    headers = {file: library_headers(file) for file in files}
    groups = []
    while headers:
        counts = Counter(name for names in headers.values() for name in sorted(names))
        costly = [name for name in COSTLY if counts[name] > 0]
        group = [file for file, names in headers.items() if names.issuperset(costly[:1])]
        fewest = max(FEWEST_FILES, round(SHARE * len(group)))
        for name, _ in counts.most_common():
            narrower = [file for file in group if name in headers[file]]
            group = narrower if len(narrower) >= fewest else group
        groups.append(group)
        headers = {file: names for file, names in headers.items() if file not in group}
    return groups


def precompile(llvm: str, files: list[Path], flags: list[str], header: Path) -> list[str]:
    """Returns the flags that load the library headers which all of these files include."""
    common = frozenset.intersection(*map(library_headers, files))
    if len(files) < FEWEST_FILES or not common:
        return []
    header.write_text("".join(f"#include <{name}>\n" for name in sorted(common)))
    # CUDA has no header language, so the front end is asked for a precompiled header directly.
    emit = ["-S", "-Xclang", "-emit-pch", "-Xclang", "-fpch-instantiate-templates"]
    # Several checks walk all that was parsed. This leaves out the libraries' unused templates.
    emit += ["-fdelayed-template-parsing", "-Wno-delayed-template-parsing-in-cxx20"]
    subprocess.run([f"clang++-{llvm}", *flags, *emit, header, "-o", f"{header}.pch"], check=True)
    return ["-include-pch", f"{header}.pch"]


def is_tidy(llvm: str, file: Path, flags: list[str]) -> bool:
    command = [f"clang-tidy-{llvm}", "--quiet", str(file), "--", *flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        print(f"{done.stdout}clang-tidy failed on {file}", flush=True)
    return done.returncode == 0


def main() -> int:
    llvm, *arguments = sys.argv[1:]
    end = arguments.index("--")
    files, flags = [Path(name) for name in arguments[:end]], arguments[end + 1 :]
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        results = []
        for number, group in enumerate(share_headers(files)):
            loading = precompile(llvm, group, flags, Path(folder) / f"{number}.cpp")
            results += [pool.submit(is_tidy, llvm, file, flags + loading) for file in group]
    failures = sum(not result.result() for result in results)
    print(f"clang-tidy checked {len(results)} files, and {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
