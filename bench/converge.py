"""How much sooner a k preset reaches the final loss of a tuned GPT-2 with AdamW.

The baseline's batch and optimizer settings, and the length of the preset's run, are chosen on one
set of validation files and with one seed. The results come from other files and other seeds.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from common import output_of, parser_with_kiln
from whole_runs import SEQ, Corpus, Run, distinct_texts

Flags = list[object]
TUNING_SEED = ["--seed", 100]
SEEDS = 3
# As in src/model/presets.h. Smaller presets have heads of 64 and the usual optimizer settings.
LEAST_GPU_DEPTH = 6
LENGTH_RATIO = 2**0.25  # Between neighbouring lengths that are tried for the preset's run.
# A smaller fall in loss is no gain. Otherwise a search could follow a level slope without end.
LEAST_GAIN = 0.001
STAGES = ("tune", "seeds", "other-text", "sizes", "ingredients")


class Rungs(NamedTuple):
    """A point of the search: how many times each setting is raised from its starting value.

    One raise doubles the batch, the rate or the warm-up, divides 1 − beta2 by 5, halves 1 − beta1,
    or multiplies the weight decay by 4. The settings are tuned in the order of these fields.
    """

    batch: int = 0
    rate: int = 0
    warmup: int = 0
    beta2: int = 0
    beta1: int = 0
    weight_decay: int = 0


def climb(loss_at: Callable[[int], float], start: int = 0) -> int:
    """Walks along the whole numbers, until neither neighbour has a lower loss."""
    best = start
    for direction in (1, -1):
        while loss_at(best + direction) < loss_at(best) - LEAST_GAIN:
            best += direction
    return best


class Comparison:
    def __init__(self, args: argparse.Namespace, corpus: Corpus) -> None:
        self.args, self.corpus = args, corpus
        # The searches and the stages ask for many runs more than once.
        self.train = functools.cache(corpus.train)

    def tuning_loss(self, *flags: object) -> float:
        return self.train("tune", *flags, *TUNING_SEED).loss

    def logged_loss(self, flags: Flags) -> float:
        """Only the baseline's runs are logged, since a preset's defaults may change."""
        log: Path | None = self.args.tuning_log
        if log is None:
            return self.tuning_loss(*flags)
        known: dict[str, float] = json.loads(log.read_text()) if log.exists() else {}
        key = " ".join(map(str, [self.corpus.digest, *flags]))
        if key not in known:
            known[key] = self.tuning_loss(*flags)
            log.write_text(json.dumps(known, indent=2))
        return known[key]

    def baseline(self, rungs: Rungs) -> Flags:
        """The warm-up keeps its tokens when the batch changes."""
        args = self.args
        rows = max(round(args.batch * 2.0**rungs.batch), 1)
        warmup = round(args.warmup * 2.0**rungs.warmup * args.batch / rows)
        flags: Flags = ["--model", args.baseline, "--batch", rows, "--tokens", args.tokens]
        flags += ["--lr", args.lr * 2.0**rungs.rate]
        flags += ["--warmup", min(warmup, args.tokens // (rows * SEQ))]
        flags += ["--beta1", round(1 - (1 - args.beta1) / 2.0**rungs.beta1, 6)]
        flags += ["--beta2", round(1 - (1 - args.beta2) / 5.0**rungs.beta2, 6)]
        return [*flags, "--weight-decay", args.weight_decay * 4.0**rungs.weight_decay]

    def preset(self, tokens: int, depth_change: int = 0) -> Flags:
        return ["--model", f"k{self.args.depth + depth_change}", "--tokens", tokens]

    def planned(self, flags: Flags, key: str) -> float:
        plan = output_of(*self.corpus.command("tune", [*flags, "--dry-run", "--json"]))
        return float(json.loads(plan)[key])

    def tune_baseline(self) -> tuple[Flags, float]:
        """Tunes each setting in turn, and then the rate and the warm-up until neither moves."""

        def improved(rungs: Rungs, name: str) -> Rungs:
            def loss_at(rung: int) -> float:
                return self.logged_loss(self.baseline(rungs._replace(**{name: rung})))

            return rungs._replace(**{name: climb(loss_at, getattr(rungs, name))})

        best = functools.reduce(improved, Rungs._fields, Rungs())
        while (better := functools.reduce(improved, ("rate", "warmup"), best)) != best:
            best = better
        return self.baseline(best), self.logged_loss(self.baseline(best))

    def tokens_to_reach(self, goal: float) -> int:
        """The preset's shortest whole run that ends at `goal` or below, to within a fifth."""

        def tokens_at(rung: int) -> int:
            return round(float(self.args.tokens / LENGTH_RATIO**rung))

        def reaches(rung: int) -> bool:
            return self.tuning_loss(*self.preset(tokens_at(rung))) <= goal

        quarter = 8
        if reaches(quarter):
            return tokens_at(next(r for r in itertools.count(quarter) if not reaches(r + 1)))
        rung = next((r for r in range(quarter - 1, -1, -1) if reaches(r)), None)
        if rung is None:
            sys.exit("the preset does not reach the baseline's loss on as many tokens")
        return tokens_at(rung)

    def with_narrower_heads(self, run: Run) -> Flags:
        """The same settings and matrices, with twice as many heads of half the size."""
        shape = json.loads(run.shape)
        shape["head_dim"] //= 2
        shape["num_attention_heads"] *= 2
        shape["num_key_value_heads"] *= 2
        settings, model = self.corpus.folder / "preset.toml", self.corpus.folder / "narrower.json"
        settings.write_text(run.settings)
        model.write_text(json.dumps(shape))
        return ["--config", settings, "--model", model]

    def ingredients(self, preset: Flags, run: Run) -> dict[str, Flags]:
        """Each takes one ingredient out of the preset. AdamW gets a rate of its own."""
        rate = self.planned(preset, "lr")

        def adamw(rung: int) -> Flags:
            return [*preset, "--optimizer", "adamw", "--lr", rate * 2.0**rung]

        of_every_size: dict[str, Flags] = {
            "Muon": adamw(climb(lambda rung: self.tuning_loss(*adamw(rung)), -2)),
            "Zero initialisation": [*preset, "--init", "normal"],
            "The embedding's own rate": [*preset, "--embedding-lr-factor", 1],
            "The document mask": [*preset, "--document-mask", "off"],
        }
        if self.args.depth < LEAST_GPU_DEPTH:
            return of_every_size
        return of_every_size | {
            "Wide heads": self.with_narrower_heads(run),
            "Less momentum": [*preset, "--muon-momentum", 0.95, "--beta1", 0.9],
            "A larger beta2": [*preset, "--beta2", 0.95],
            "More weight decay": [*preset, "--weight-decay", 0.1],
        }


def row(name: str, runs: Sequence[Run], baseline: Sequence[Run]) -> str:
    def timed(seconds_of: Callable[[Run], float]) -> str:
        own, theirs = (statistics.mean(map(seconds_of, side)) for side in (runs, baseline))
        return f"{own:.1f} s, {theirs / own:.2f}×"

    losses = ", ".join(f"{run.loss:.3f}" for run in runs)
    mean = statistics.mean(run.loss for run in runs)
    times = f"{timed(lambda run: run.step_seconds)} | {timed(lambda run: run.command_seconds)}"
    return f"| {name} | {losses} | {mean:.3f} | {times} |"


def report(comparison: Comparison, baseline: Flags, tokens: int) -> list[str]:
    args, corpus, preset = comparison.args, comparison.corpus, comparison.preset(tokens)

    def seeded(flags: Flags, seeds: int = SEEDS) -> list[Run]:
        return [comparison.train("report", *flags, "--seed", seed) for seed in range(seeds)]

    rows = []
    if "seeds" in args.stages:
        theirs = seeded(baseline)
        rows += [row("GPT-2", theirs, theirs), row(f"k{args.depth}", seeded(preset), theirs)]
    if "other-text" in args.stages:
        other = filled_corpus(args, corpus.folder / "other", args.other_sources, args.other_files)
        theirs = [other.train("report", *baseline)]
        rows.append(row("Other text: GPT-2", theirs, theirs))
        # A run that ends above the baseline gives no ratio, so longer ones follow it.
        for length in (round(tokens * LENGTH_RATIO**rung) for rung in itertools.count()):
            run = other.train("report", *comparison.preset(length))
            rows.append(row(f"Other text: k{args.depth}, {length} tokens", [run], theirs))
            if run.loss <= theirs[0].loss or length >= args.tokens:
                break
    if "sizes" in args.stages:
        own = seeded(preset, 1)
        for change in (change for change in (-2, 2) if args.depth + change >= 2):
            runs = [corpus.train("report", *comparison.preset(tokens, change))]
            rows.append(row(f"k{args.depth + change}, beside k{args.depth}", runs, own))
    if "ingredients" in args.stages:
        whole = seeded(preset, args.ingredient_seeds)
        rows.append(row("With every ingredient", whole, whole))
        for name, flags in comparison.ingredients(preset, whole[0]).items():
            rows.append(row(f"Without: {name}", seeded(flags, len(whole)), whole))
    return rows


def filled_corpus(args: argparse.Namespace, folder: Path, sources: Path, files: str) -> Corpus:
    corpus = Corpus(args.kiln, folder, args.tokenizer, args.val_tokens)
    sizes = {"report": args.val_tokens, "tune": args.val_tokens, "train": args.tokens}
    corpus.fill(distinct_texts(sources, files), sizes)
    return corpus


def parsed_arguments() -> argparse.Namespace:
    parser = parser_with_kiln(__doc__)
    packages = Path(sysconfig.get_path("purelib"))
    parser.add_argument("--sources", type=Path, default=packages, help="a folder with .py files")
    parser.add_argument("--other-sources", type=Path, help="a folder with another kind of text")
    parser.add_argument("--other-files", default="*.txt")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--baseline", default="d12")
    parser.add_argument("--depth", type=int, default=8, help="of the preset")
    parser.add_argument("--ingredient-seeds", type=int, choices=range(1, SEEDS + 1), default=SEEDS)
    parser.add_argument("--tokens", type=int, default=40_000_000, help="the baseline's")
    parser.add_argument("--val-tokens", type=int, default=1 << 19)
    start = parser.add_argument_group("the baseline's settings, from which its tuning starts")
    start.add_argument("--batch", type=int, default=32)
    start.add_argument("--lr", type=float, default=6e-4)
    start.add_argument("--warmup", type=int, default=250)
    start.add_argument("--beta1", type=float, default=0.9)
    start.add_argument("--beta2", type=float, default=0.95)
    start.add_argument("--weight-decay", type=float, default=0.1)
    parser.add_argument("--preset-tokens", type=int, help="needed without the stage tune")
    parser.add_argument(
        "--tuning-log", type=Path, help="keeps the baseline's tuning runs for a later call"
    )
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    args = parser.parse_args()
    if "other-text" in args.stages and not args.other_sources:
        parser.error("the stage other-text needs --other-sources")
    if ("tune" in args.stages) == bool(args.preset_tokens):
        parser.error("give either the stage tune or --preset-tokens")
    return args


def main() -> None:
    args = parsed_arguments()
    with tempfile.TemporaryDirectory() as name:
        corpus = filled_corpus(args, Path(name), args.sources, "*.py")
        comparison = Comparison(args, corpus)
        baseline, tokens = comparison.baseline(Rungs()), args.preset_tokens
        if "tune" in args.stages:
            baseline, goal = comparison.tune_baseline()
            tokens = comparison.tokens_to_reach(goal)
        ours, theirs = (
            comparison.planned(flags, "parameters")
            for flags in (comparison.preset(tokens), baseline)
        )
        rows = report(comparison, baseline, tokens)
    print("\nThe baseline:", *baseline)
    print(f"The preset: {tokens} tokens, and {ours / theirs:.2f}× the parameters")
    print("| Run | Losses | Mean | In steps | From the command's start |", *rows, sep="\n")


if __name__ == "__main__":
    main()
