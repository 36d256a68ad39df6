"""Times DPO or GRPO with LoRA 16 on random weights, in kiln and in TRL.

DPO has 16 pairs a step, each a prompt of about 512 tokens and two answers of 64 to 448.
GRPO has 16 prompts of about 128 tokens a step, each with 8 answers of 512.
"""

import argparse
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import existing_file, parser_with_kiln
from tokenizers import Tokenizer

PROMPTS_PER_STEP = 16
# Most of the sampled tokens end in digits, so with these hardly any group has equal rewards.
REWARDS = ["regex:[02468]$", "regex:[0-4].$*0.37", "regex:[0-4]..$*0.11"]


def write_tokenizer(source: Path, vocab: int, folder: Path) -> None:
    """Fills up the vocabulary, so that sampling does the work that it does for the real model."""
    folder.mkdir()
    shutil.copy(source / "tokenizer_config.json", folder)
    rules = json.loads((source / "tokenizer.json").read_text())
    tokens = rules["model"]["vocab"]
    tokens.update({f"filler{index}": index for index in range(len(tokens), vocab)})
    (folder / "tokenizer.json").write_text(json.dumps(rules))


def write_records(args: argparse.Namespace, path: Path) -> None:
    tokenizer = Tokenizer.from_file(str(args.tokenizer / "tokenizer.json"))
    ids = tokenizer.encode(args.text.read_text()[:400_000]).ids
    chance = random.Random(0)

    def turn(role: str, tokens: int) -> list[dict[str, str]]:
        start = chance.randrange(len(ids) - tokens)
        return [{"role": role, "content": tokenizer.decode(ids[start : start + tokens])}]

    sides = ["chosen", "rejected"] if args.objective == "dpo" else []
    with path.open("w") as file:
        for _ in range(PROMPTS_PER_STEP * args.steps):
            record = {"prompt": turn("user", 480 if sides else 96)}
            record |= {side: turn("assistant", chance.randrange(64, 448)) for side in sides}
            print(json.dumps(record), file=file)


def time_kiln(args: argparse.Namespace, folder: Path) -> str:
    flags = ["--model", args.model, "--tokenizer", folder / "tokenizer", "--lora", 16]
    flags += ["--data", folder / "data.jsonl", "--steps", args.steps, "--out", folder / "run"]
    flags += ["--val", "none", "--sample-tokens", 0]
    if args.objective == "dpo":
        # No two of these pairs fit in one row.
        flags += [
            "--seq",
            2048,
            "--batch",
            args.batch,
            "--tokens-per-step",
            2048 * PROMPTS_PER_STEP,
        ]
    else:
        flags += ["--reward", *REWARDS, "--prompts-per-step", PROMPTS_PER_STEP]
    done = subprocess.run(
        [args.kiln, "train", *map(str, flags)], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(done.stderr[-2000:])
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()][
        1:
    ]
    seconds = statistics.median(line["ms"] for line in lines) / 1000
    if scoring := re.search(r"scores took (\S+) s", done.stderr):
        reference = float(scoring[1]) / args.steps
        return f"{seconds + reference:.3f} s a step, of which {reference:.3f} s for the reference"
    rate = statistics.median(line["tokens_per_s"] for line in lines)
    silent = statistics.mean(line["no_signal"] for line in lines)
    gap = statistics.mean(line["sampler_gap"] for line in lines)
    signs = f"no signal {silent:.1%}, sampler gap {gap:.4f}"
    return f"{seconds:.3f} s a step, {rate:.0f} tokens/s; {signs}"


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("objective", choices=["dpo", "grpo"])
    parser.add_argument("--model", type=existing_file, required=True, help="a config.json")
    parser.add_argument(
        "--tokenizer", type=Path, required=True, help="a folder with a chat template"
    )
    parser.add_argument("--text", type=existing_file, required=True)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8, help="kiln's pairs in a micro-batch")
    parser.add_argument(
        "--trl", nargs="*", default=[], help="TRL's batches to try, as N[-liger][-nocudnn]"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tokenizer(
            args.tokenizer, json.loads(args.model.read_text())["vocab_size"], folder / "tokenizer"
        )
        write_records(args, folder / "data.jsonl")
        print(f"kiln: {time_kiln(args, folder)}", flush=True)
        if args.trl:
            peer = Path(__file__).with_name("trl_post_training.py")
            subprocess.run(
                [sys.executable, peer, args.objective, args.model, folder, *args.trl], check=True
            )


if __name__ == "__main__":
    main()
