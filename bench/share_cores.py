"""Measures the steps a second of a small CPU run alone, and of two such runs on the same cores."""

import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from common import existing_file, parser_with_kiln

MODEL = "layers=2,heads=2,channels=64,context=64"


def total_rate(kiln: Path, text: Path, steps: int, processes: int) -> float:
    """From the start of the first process to the end of the last."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(kiln), "train", "--model", MODEL, "--data", str(text), "--device", "cpu"]
        command += ["--steps", str(steps), "--val-every", "0", "--sample-tokens", "0", "--json"]
        start = time.perf_counter()
        runs = [
            subprocess.Popen(
                [*command, "--out", f"{folder}/{i}"],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            for i in range(processes)
        ]
        done: int = sum(json.loads(run.communicate()[0])["steps"] for run in runs)
        return done / (time.perf_counter() - start)


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--text", type=existing_file, required=True)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3, help="to take the median of")
    args = parser.parse_args()
    alone, together = (
        statistics.median(
            total_rate(args.kiln, args.text, args.steps, processes) for _ in range(args.repeats)
        )
        for processes in (1, 2)
    )
    print(
        f"steps/s: one run {alone:.0f}, two runs together {together:.0f} ({together / alone:.0%})"
    )


if __name__ == "__main__":
    main()
