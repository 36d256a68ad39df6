"""Follows kiln's #include lines, which no macro or condition hides, without a compiler."""

import functools
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SEARCHED = [ROOT / "src", ROOT / "include", ROOT / "tests"]


@functools.cache
def own_headers(file: Path) -> frozenset[Path]:
    """kiln's headers that a file includes, directly or through others."""
    found: set[Path] = set()
    for name in re.findall(r'^#include "(.+?)"', file.read_text(), re.MULTILINE):
        candidates = (folder / name for folder in [file.parent, *SEARCHED])
        if header := next((path.resolve() for path in candidates if path.is_file()), None):
            found |= {header, *own_headers(header)}
    return frozenset(found)


def library_headers(file: Path) -> frozenset[str]:
    """The headers in angle brackets that a file and its own headers name."""
    text = "\n".join(path.read_text() for path in [file, *own_headers(file)])
    return frozenset(re.findall(r"^#include <(.+?)>", text, re.MULTILINE))
