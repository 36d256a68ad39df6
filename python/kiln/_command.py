"""Work that the `kiln` command does, in a process of its own."""

import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kiln._data import Data, PathLike, as_paths
from kiln._environment import PROGRAM, environment
from kiln._flags import Flags, flags_of

BAD_INPUT = 2


def run_command(name: str, flags: Flags) -> dict[str, Any]:
    """Returns what the command prints with --json, and shows its progress meanwhile."""
    words = [str(PROGRAM), name, "--json"]
    for flag, values in flags.items():
        words += [f"{flag}={value}" for value in values] or [flag]
    with (
        tempfile.TemporaryFile() as result,
        # In a session of its own it gets a Ctrl-C only from here, and so only once.
        subprocess.Popen(
            words,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=result,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        ) as process,
    ):
        try:
            reason = relay_log(process)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            relay_log(process)
            raise
        if status := process.wait():
            kind = TypeError if reason.startswith(f"kiln {name} has no flag") else ValueError
            raise (kind if status == BAD_INPUT else RuntimeError)(reason or f"exit status {status}")
        result.seek(0)
        return dict(json.load(result))


def relay_log(process: "subprocess.Popen[str]") -> str:
    """Returns the last message, which is the reason if the command has failed."""
    message = ""
    for line in process.stderr or []:
        print(line, end="", file=sys.stderr, flush=True)
        message = line.removeprefix("kiln: ") if line.startswith("kiln: ") else message + line
    return message.strip()


def evaluate(*, model: PathLike, data: Data | None = None, **settings: object) -> dict[str, Any]:
    """Runs `kiln eval`. The data may be anything that `train` takes."""
    with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
        paths = as_paths(data, Path(scratch, "data"))
        return run_command("eval", flags_of({"model": model, "data": paths, **settings}))


def convert(*, model: PathLike, to: str, out: PathLike, **settings: object) -> dict[str, Any]:
    """Runs `kiln convert`."""
    return run_command("convert", flags_of({"model": model, "to": to, "out": out, **settings}))
