"""Shows what kiln reads from data files, for the tests of data."""

import tempfile
from pathlib import Path

import numpy as np

TINY = ["--model", "layers=1,heads=1,channels=8,context=16", "--device", "cpu"]
TINY += ["--sample-tokens", "0"]


def read(kiln, *args, **options):
    """The documents that `kiln tokenize` finds, and its notices."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "out.bin"
        done = kiln.run("tokenize", *args, "--tokenizer", "bytes", "--out", out, **options)
        ids = np.fromfile(out, np.uint16, offset=1024)
    parts = np.split(ids, np.flatnonzero(ids == 256))[1:]
    return [part[1:].astype(np.uint8).tobytes().decode() for part in parts], done.stderr


def refusal(kiln, *args, tokenizer="bytes", **options):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--tokenizer", tokenizer, "--out", Path(folder) / "out.bin"]
        return kiln.run("tokenize", *args, *flags, status=2, **options).stderr


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / next(iter(files))
