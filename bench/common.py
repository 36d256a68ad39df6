"""What the benchmarks' scripts share."""

import argparse
import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


def output_of(*command: object, cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, cwd=cwd, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


@contextlib.contextmanager
def serving(kiln: Path, *flags: object) -> Iterator[tuple[int, int]]:
    """Runs `kiln serve`, and gives its port and its process id."""
    command = [str(word) for word in (kiln, "serve", *flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            yield int(server.stdout.readline().rpartition(":")[2]), server.pid
        finally:
            server.terminate()


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"no such file: {text}")
    return Path(text).resolve()


def parser_with_kiln(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    built = Path(__file__).resolve().parents[1] / "build" / "kiln"
    parser.add_argument("--kiln", type=existing_file, default=str(built))
    return parser


def gpu_memory_bytes() -> int:
    """All that is in use on the first card."""
    query = ["--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(output_of("nvidia-smi", *query)) << 20
