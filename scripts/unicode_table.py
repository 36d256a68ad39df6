"""Prints src/tokenizer/unicode_table.inc from the Unicode data in the unicodedata2 package."""

import itertools
import sys
import textwrap

import unicodedata2

# The White_Space property is the separators and these controls.
SPACE_CONTROLS = "\t\n\v\f\r\x85"


def class_of(code: int) -> str:
    if chr(code) in SPACE_CONTROLS:
        return "S"
    return {"L": "L", "N": "N", "Z": "S"}.get(unicodedata2.category(chr(code))[0], "O")


def main() -> None:
    runs = itertools.groupby(range(sys.maxunicode + 1), class_of)
    entries = " ".join(f"{{{next(codes):#x},k{name}}}," for name, codes in runs)
    print(f"// Made by scripts/unicode_table.py from Unicode {unicodedata2.unidata_version}.")
    print("// The first code point of each run of letters, numbers, spaces or others.")
    print(textwrap.fill(entries, 100))


if __name__ == "__main__":
    main()
