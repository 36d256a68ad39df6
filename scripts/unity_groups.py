"""Joins source files into a few that each compile as one, for cmake/unity.cmake.

    unity_groups.py PREFIX FILE...

It writes PREFIX0.cpp and so on, with the files' own suffix, and prints their paths as a CMake list.

In a unity build, a file sees the anonymous namespaces and the headers of the others in its group.
Where that would clash with one of its private names, a macro gives the name a number. If that is
not safe, the files are kept apart. Declarations are found by their place in the first column, where
clang-format puts those outside any class.
"""

import functools
import re
import sys
from pathlib import Path

from includes import library_headers, own_headers

# Larger groups save little more, and leave cores idle.
MOST_FILES = 60
PASTED = "// Pasted from "

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.[^']*|[^'\\])'""", re.DOTALL
)
ANONYMOUS_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
# Macros such as TEST, and names that are only brought in with `using`, may be repeated.
DECLARATION = re.compile(
    r"^(?!namespace \S+ \{|[A-Z_]+\(|using (?:enum |(?:::)?testing::))[A-Za-z_\[].*", re.MULTILINE
)
QUALIFIED_OR_SUITE = re.compile(r"(?:\.|->|::|^[A-Z_]+\()(\w+)", re.MULTILINE)
# These reach to the end of the whole group.
LEAKS = re.compile(
    r"^(#define|#pragma GCC|using namespace (?!std::\w*literals)|static )", re.MULTILINE
)


def code_of(text: str) -> str:
    return COMMENT_OR_LITERAL.sub("", text)


def declared_in(code: str) -> set[str]:
    """The names of the types, functions and variables that start in the first column."""
    names = set()
    code = re.sub(r"__launch_bounds__\((?:[^()]|\([^()]*\))*\)\s*", "", code)
    for line in DECLARATION.findall(code):
        count = 1
        while count:  # Template arguments nest.
            line, count = re.subn(r"<[^<>]*>|\[\[.*?\]\]|(alignas|decltype)\(.*?\)", " ", line)
        if name := re.search(r"(\w+) *(?:[(=\[{;]|: |final\b)", line):
            names.add(name[1])
    return names - {"operator", "static_assert"}


@functools.cache
def declared_in_header(header: Path) -> set[str]:
    return declared_in(code_of(header.read_text()))


class Source:
    def __init__(self, path: Path) -> None:
        text = path.read_text()
        code = code_of(text)
        self.path = path
        self.includes = re.findall(r"^#include .+", text, re.MULTILINE)
        self.leaks = bool(LEAKS.search(code))
        self.spaces = set(re.findall(r"^namespace (\S+) \{", code, re.MULTILINE)) or {""}
        self.aliases = set(re.findall(r"^using .+;$", code, re.MULTILINE))
        self.has_json = "nlohmann/json.hpp" in library_headers(path)
        private = declared_in(code_of("\n".join(ANONYMOUS_NAMESPACE.findall(text))))
        in_headers: set[str] = set().union(*map(declared_in_header, own_headers(path)))
        # A macro would also rename a member, an overload, or a test suite of the same name.
        self.fixed = private & (in_headers | set(QUALIFIED_OR_SUITE.findall(code)))
        self.renamable = private - self.fixed
        self.visible = in_headers | set(re.findall(r"(?<![\w.])(?<!->)(?<!std::)\w+", code))

    def disturbs(self, other: "Source") -> bool:
        """A private name reaches only its own namespace and those within. An alias may repeat."""
        reaches = any(
            f"{a}::".startswith(f"{b}::") or not b for a in other.spaces for b in self.spaces
        )
        repeated = declared_in("\n".join(self.aliases & other.aliases))
        return self.leaks or (
            reaches and bool(self.fixed & (other.visible - other.renamable) - repeated)
        )

    def clashes_with(self, other: "Source") -> bool:
        return self.disturbs(other) or other.disturbs(self)


def groups_of(sources: list[Source]) -> list[list[Source]]:
    """Those with JSON go first, so that few groups have to instantiate its templates."""
    groups: list[list[Source]] = []
    for source in sorted(sources, key=lambda source: (not source.has_json, not source.fixed)):
        fits = (g for g in groups if len(g) < MOST_FILES and not any(map(source.clashes_with, g)))
        if group := next(fits, None):
            group.append(source)
        else:
            groups.append([source])
    return groups


def joined(group: list[Source], pasted: bool = False) -> str:
    """All headers come first, so that no macro reaches into one."""
    lines = []
    for source in group if len(group) > 1 else []:  # A file alone may define a macro for a header.
        for line in source.includes:
            beside = source.path.parent / line.split()[1].strip('"')
            lines.append(f'#include "{beside}"' if beside.is_file() else line)
    lines = list(dict.fromkeys(lines))
    for number, source in enumerate(group):
        others: set[str] = set().union(*(other.visible for other in group if other is not source))
        names = sorted(source.renamable & others)
        lines += [f"#define {name} {name}_{number}" for name in names]
        text = re.sub(r"^#include .+", "", source.path.read_text(), flags=re.MULTILINE)
        lines.append(f"{PASTED}{source.path}\n{text}" if pasted else f'#include "{source.path}"')
        lines += [f"#undef {name}" for name in names]
    return "\n".join(lines) + "\n"


def main() -> None:
    prefix, *names = sys.argv[1:]
    paths = []
    for number, group in enumerate(groups_of([Source(Path(name).resolve()) for name in names])):
        path, text = Path(f"{prefix}{number}{group[0].path.suffix}"), joined(group)
        if not path.exists() or path.read_text() != text:  # Otherwise it would be built again.
            path.write_text(text)
        paths.append(path)
    print(*paths, sep=";", end="")


if __name__ == "__main__":
    main()
