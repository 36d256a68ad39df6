"""Runs clang-tidy on the files, without parsing the libraries' headers again for each.

    tidy.py LLVM_VERSION FILE... -- FLAG...

C++ files are joined into groups, as for a unity build. A group can hide a missing #include, so each
file is also parsed alone, with the precompiled header that the build gives it.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from includes import ROOT, library_headers
from unity_groups import PASTED, Source, groups_of, joined

# These are precompiled too, for the files that include them anyway.
COSTLY = ["gtest/gtest.h", "gmock/gmock.h", "nlohmann/json.hpp", "fmt/core.h"]
FEWEST_FILES = 4  # For fewer, precompiling costs more than it saves.
# A precompiled header is the one output that needs no template instantiated.
PARSE_ONLY = ["-S", "-Xclang", "-emit-pch"]


def faults_of(command: list[str]) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return f"{done.stdout}{' '.join(command[:2])} failed\n" if done.returncode != 0 else ""


def is_in_the_build(file: Path) -> bool:
    """Whether it is one of a target's many files. The others stand in for one, or are a program."""
    is_alone = re.search(r"^(int main|extern \"C\")", file.read_text(), re.MULTILINE)
    return file.suffix == ".cpp" and not is_alone and not file.stem.endswith(("absent", "module"))


class Linter:
    def __init__(self, llvm: str, flags: list[str], folder: Path) -> None:
        self.llvm, self.flags, self.folder = llvm, flags, folder
        (folder / ".clang-tidy").symlink_to(ROOT / ".clang-tidy")  # For the groups.

    def tidy(self, file: Path, loading: list[str]) -> str:
        options = ["--quiet", "--", *self.flags, *loading]
        return faults_of([f"clang-tidy-{self.llvm}", str(file), *options])

    def parse(self, file: Path, loading: list[str], output: str = os.devnull) -> str:
        options = [*self.flags, *loading, *PARSE_ONLY, "-o", output]
        return faults_of([f"clang++-{self.llvm}", *options, str(file)])

    def precompile(self, names: list[str]) -> list[str]:
        """Returns the flags that load these headers."""
        header = Path(tempfile.mkdtemp(dir=self.folder)) / "headers.cpp"
        header.write_text("".join(f"#include <{name}>\n" for name in names))
        # This leaves out the libraries' unused templates, which several checks would walk.
        lazily = ["-fdelayed-template-parsing", "-Wno-delayed-template-parsing-in-cxx20"]
        if faults := self.parse(header, lazily, f"{header}.pch"):
            sys.exit(faults)
        return ["-include-pch", f"{header}.pch"]

    def tidy_group(self, group: list[Source]) -> str:
        file = Path(tempfile.mkdtemp(dir=self.folder)) / "group.cpp"
        # Some checks look only at the main file, so the texts are pasted and not included.
        text = joined(group, pasted=True)
        file.write_text(text)
        places = []
        source, first = str(file), -1
        for number, line in enumerate(text.split("\n")):
            if line.startswith(PASTED):
                source, first = line.removeprefix(PASTED), number
            places.append(f"{source}:{number - first}")
        faults = self.tidy(file if len(group) > 1 else group[0].path, [])
        return re.sub(rf"{re.escape(str(file))}:(\d+)", lambda at: places[int(at[1]) - 1], faults)


def main() -> int:
    llvm, *arguments = sys.argv[1:]
    end = arguments.index("--")
    files, flags = [Path(name).resolve() for name in arguments[:end]], arguments[end + 1 :]
    by_target: dict[bool, list[Source]] = defaultdict(list)
    by_headers: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file in filter(is_in_the_build, files):
        by_target[file.is_relative_to(ROOT / "tests")].append(Source(file))
        by_headers[tuple(name for name in COSTLY if name in library_headers(file))].append(file)
    alone = [file for file in files if not is_in_the_build(file)]
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        linter = Linter(llvm, flags, Path(folder))
        groups = [group for sources in by_target.values() for group in groups_of(sources)]
        results = [pool.submit(linter.tidy_group, group) for group in groups]
        for costly, alike in by_headers.items():
            loading = linter.precompile(["precompiled.h", *costly])
            results += [pool.submit(linter.parse, file, loading) for file in alike]
        # These get no header that they do not all include anyway.
        common = frozenset.intersection(*map(library_headers, alone)) if alone else frozenset()
        loading = linter.precompile(sorted(common)) if len(alone) >= FEWEST_FILES else []
        results += [pool.submit(linter.tidy, file, loading) for file in alone]
        faults = "".join(result.result() for result in results)
    print(f"{faults}clang-tidy checked {len(files)} files")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
