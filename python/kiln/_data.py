"""Data that is in memory, as files that kiln reads like any others."""

import datetime
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from kiln._loader import load


@runtime_checkable
class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]] | ArrowStream


def as_paths(data: object, stem: Path) -> object:
    """Paths, a fraction and None stay as they are. Any other data goes into a file at `stem`."""
    if data is None or isinstance(data, str | os.PathLike | int | float):
        return data
    if isinstance(data, ArrowStream):
        load()
        from kiln import _native

        _native.save_arrow_stream(data.__arrow_c_stream__(), f"{stem}.arrow")
        return f"{stem}.arrow"
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        advice = '; take one split, as in data["train"]' if isinstance(data, Mapping) else ""
        raise TypeError(
            f"{stem.name} takes paths, records or a table, and not {type(data).__name__}{advice}"
        )
    items = list(data)
    if not items:
        raise ValueError(f"{stem.name} is empty")
    if all(isinstance(item, str | os.PathLike) for item in items):
        return items
    with stem.with_suffix(".jsonl").open("w", encoding="ascii") as file:
        for index, record in enumerate(items):
            if not isinstance(record, Mapping):
                raise TypeError(
                    f"{stem.name}[{index}] is {type(record).__name__}, and not a record"
                )
            print(json.dumps(dict(record), default=plain_value), file=file)
    return file.name


def plain_value(value: Any) -> object:
    """For the values of NumPy and pandas, which `json` does not know."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a record has a value of the type {type(value).__name__}, which JSON lacks")
