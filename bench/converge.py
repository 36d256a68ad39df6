"""Loss against wall time for bf16 with AdamW, FP8 with AdamW, and FP8 with Muon, on a GPU."""

import argparse
import itertools
import json
import random
import shutil
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from common import output_of, parser_with_kiln

# Each optimizer gets as many short runs to choose its rate with.
TRIALS = {
    "adamw": [["--lr", rate] for rate in ("3e-4", "6e-4", "1.2e-3", "2.4e-3")],
    "muon": [["--muon-lr-factor", factor] for factor in ("1", "2", "4", "8")],
}
SEQ = 1024
VALIDATIONS = 20


@dataclass(frozen=True)
class Point:
    step: int
    seconds: float
    loss: float


def tokenize_sources(args: argparse.Namespace, folder: Path, token_bytes: float = 3) -> None:
    """Distinct files in a seeded order. Validation has files of its own.

    `token_bytes` is more than a token's mean size. For GPT-2's, Python takes a little over two.
    """
    paths = sorted(path for path in args.sources.rglob("*.py") if path.is_file())
    random.Random(0).shuffle(paths)
    seen: set[str] = set()
    remaining = iter(paths)
    for name, tokens in (("val", args.val_tokens), ("train", args.tokens)):
        text = folder / f"{name}.jsonl"
        with text.open("w") as out:
            for path in remaining:
                source = path.read_text(errors="replace")
                if source not in seen:
                    seen.add(source)
                    out.write(json.dumps({"text": source}) + "\n")
                if out.tell() > token_bytes * tokens:
                    break
        flags = [text, "--tokenizer", args.tokenizer, "--out", folder / f"{name}.bin"]
        found = json.loads(output_of(args.kiln, "tokenize", *flags, "--json"))["tokens"]
        if found <= tokens:
            sys.exit(f"{args.sources} gave {found} tokens for {name}; expected over {tokens}")


def train(
    args: argparse.Namespace, folder: Path, tokens: int, settings: list[str], validations: int
) -> list[Point]:
    steps = -(-tokens // (args.batch * SEQ))
    run = folder / "run"
    flags = ["--model", args.model, "--data", folder / "train*.bin", "--val", folder / "val*.bin"]
    flags += ["--batch", args.batch, "--seq", SEQ, "--steps", steps, "--sample-tokens", 0]
    flags += ["--val-every", -(-steps // validations), "--val-tokens", args.val_tokens]
    output_of(args.kiln, "train", *flags, *settings, "--out", run)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    shutil.rmtree(run)
    clock = itertools.accumulate(line["ms"] / 1000 for line in lines)
    points = [
        Point(line["step"], seconds, line["val_loss"])
        for line, seconds in zip(lines, clock, strict=True)
        if "val_loss" in line
    ]
    end = points[-1]
    print(f"{' '.join(settings)}: {end.loss:.4f} after {end.step} steps in {end.seconds:.1f} s")
    return points


def print_curves(curves: dict[str, list[Point]]) -> None:
    print("\n| Step | " + " | ".join(f"{name}: s | Loss" for name in curves) + " |")
    for points in zip(*curves.values(), strict=True):
        cells = " | ".join(f"{point.seconds:.1f} | {point.loss:.3f}" for point in points)
        print(f"| {points[0].step} | {cells} |")


def main() -> None:
    parser = parser_with_kiln(__doc__)
    packages = Path(sysconfig.get_path("purelib"))
    parser.add_argument("--sources", type=Path, default=packages, help="a folder with .py files")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--model", default="d12")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=40_000_000)
    parser.add_argument("--trial-tokens", type=int, default=10_000_000)
    parser.add_argument("--val-tokens", type=int, default=1 << 19)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenize_sources(args, folder)

        def best_trial(optimizer: str) -> list[str]:
            def final_loss(flags: list[str]) -> float:
                settings = ["--precision", "fp8", *flags]
                return train(args, folder, args.trial_tokens, settings, 1)[-1].loss

            return min((["--optimizer", optimizer, *t] for t in TRIALS[optimizer]), key=final_loss)

        def whole_run(precision: str, *flags: str) -> list[Point]:
            return train(args, folder, args.tokens, ["--precision", precision, *flags], VALIDATIONS)

        adamw, muon = best_trial("adamw"), best_trial("muon")
        bf16, fp8 = whole_run("bf16", *adamw), whole_run("fp8", *adamw)
        reseeded, with_muon = whole_run("bf16", *adamw, "--seed", "1"), whole_run("fp8", *muon)

    print_curves({"bf16, AdamW": bf16, "FP8, AdamW": fp8, "FP8, Muon": with_muon})
    print(f"\nFP8's final loss against bf16's: {fp8[-1].loss / bf16[-1].loss - 1:+.2%}")
    print(f"Another seed's: {reseeded[-1].loss / bf16[-1].loss - 1:+.2%}")
    for label, goal in (("FP8", fp8[-1]), ("bf16", bf16[-1])):
        when = next((point.seconds for point in with_muon if point.loss <= goal.loss), None)
        verdict = f"after {when:.1f} s, {goal.seconds / when:.2f}× sooner" if when else "never"
        print(f"Muon reaches the final loss of AdamW in {label} {verdict}")


if __name__ == "__main__":
    main()
