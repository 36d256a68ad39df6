"""Keywords as the flags that they stand for."""

import difflib
import json
import numbers
import os
from collections.abc import Collection, Mapping

Flags = dict[str, list[str]]


def flags_of(
    keywords: Mapping[str, object],
    known: Collection[str] | None = None,
    toggles: Collection[str] = (),
) -> Flags:
    """True gives a flag with no value, and None leaves it out.

    False does too, apart from `toggles`, which a config file or the plan could turn on.
    """
    flags: Flags = {}
    for keyword, value in keywords.items():
        flag = "--" + keyword.replace("_", "-")
        if known is not None and flag not in known:
            names = [name[2:].replace("-", "_") for name in known]
            advice = [
                f"; did you mean {name}?" for name in difflib.get_close_matches(keyword, names, 1)
            ]
            raise TypeError(f"there is no setting {keyword}{''.join(advice)}")
        values = value if isinstance(value, list | tuple) else [value]
        if value is True:
            flags[flag] = []
        elif value is False and flag == "--special-tokens":
            flags["--no-special-tokens"] = []  # With neither flag, the data decides.
        elif value is False and flag in toggles:
            flags[flag] = ["false"]
        elif value is not None and value is not False and values:
            flags[flag] = [text_of(keyword, each) for each in values]
    return flags


def text_of(keyword: str, value: object) -> str:
    if isinstance(value, Mapping):
        return json.dumps(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | numbers.Real):
        raise TypeError(f"{keyword} takes text, numbers or paths, and not {type(value).__name__}")
    return str(value)
