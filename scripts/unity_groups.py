"""Sorts C++ files into groups that can each be compiled as one file, for cmake/unity.cmake.

In a unity build, a file sees the anonymous namespaces and the headers of the others in its group.
Two files are kept apart if that could clash with a name or change its meaning. Declarations are
found by their place in the first column, where clang-format puts those outside any class.

Takes the files as arguments, and prints the number of each one's group as a CMake list.
"""

import functools
import re
import sys
from pathlib import Path

from includes import own_headers

# Larger groups save little more, and leave cores idle.
MOST_FILES = 20

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.[^']*|[^'\\])'""", re.DOTALL
)
ANONYMOUS_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
# Macros such as TEST, and GoogleTest's names brought in with `using`, may be repeated.
DECLARATION = re.compile(
    r"^(?!namespace \S+ \{|[A-Z_]+\(|using (?:::)?testing::)[A-Za-z\[].*", re.MULTILINE
)
# These reach to the end of the whole group.
LEAKS = re.compile(
    r"^(#define|#pragma GCC|using namespace (?!std::\w*literals)|static )", re.MULTILINE
)


def code_of(text: str) -> str:
    return COMMENT_OR_LITERAL.sub("", text)


def declared_in(code: str) -> set[str]:
    """The names of the types, functions and variables that start in the first column."""
    names = set()
    for line in DECLARATION.findall(code):
        count = 1
        while count:  # Template arguments nest.
            line, count = re.subn(r"<[^<>]*>|\[\[.*?\]\]|(alignas|decltype)\(.*?\)", " ", line)
        if name := re.search(r"(\w+) *(?:[(=\[{;]|: |final\b)", line):
            names.add(name[1])
    return names - {"operator"}


@functools.cache
def declared_in_header(header: Path) -> set[str]:
    return declared_in(code_of(header.read_text()))


class Source:
    def __init__(self, path: Path) -> None:
        text = path.read_text()
        code = code_of(text)
        self.leaks = bool(LEAKS.search(code))
        self.private = declared_in(code_of("\n".join(ANONYMOUS_NAMESPACE.findall(text))))
        self.visible = set(re.findall(r"(?<![\w.])(?<!->)(?<!std::)\w+", code))
        self.visible.update(*map(declared_in_header, own_headers(path)))

    def clashes_with(self, other: "Source") -> bool:
        shared = self.private & other.visible or other.private & self.visible
        return self.leaks or other.leaks or bool(shared)


def group_numbers(sources: list[Source]) -> list[int]:
    """Puts each file in the first group that has room and no clash."""
    groups: list[list[Source]] = [[] for _ in sources]
    numbers = []
    for source in sources:
        number = next(
            number
            for number, group in enumerate(groups)
            if len(group) < MOST_FILES and not any(map(source.clashes_with, group))
        )
        groups[number].append(source)
        numbers.append(number)
    return numbers


if __name__ == "__main__":
    print(*group_numbers([Source(Path(name).resolve()) for name in sys.argv[1:]]), sep=";", end="")
