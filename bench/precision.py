"""Final losses with a bf16 optimizer state and in FP8, beside the default's, on three seeds."""

import statistics
import sysconfig
import tempfile
from pathlib import Path

from common import parser_with_kiln
from whole_runs import Corpus, distinct_texts

# It is wide enough that FP8 takes the head too.
MODEL = "arch=llama,layers=6,heads=16,kv_heads=4,channels=1024,mlp=2816,context=1024"
SEEDS = (0, 1, 2)
NARROWER = [["--optimizer-state", "bf16"], ["--precision", "fp8"]]


def main() -> None:
    parser = parser_with_kiln(__doc__)
    packages = Path(sysconfig.get_path("purelib"))
    parser.add_argument("--sources", type=Path, default=packages, help="a folder with .py files")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=8_000_000)
    parser.add_argument("--val-tokens", type=int, default=1 << 19)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        corpus = Corpus(args.kiln, Path(name), args.tokenizer, args.val_tokens)
        sizes = {"val": args.val_tokens, "train": args.tokens}
        corpus.fill(distinct_texts(args.sources, "*.py"), sizes)
        shared = ["--model", args.model, "--batch", args.batch, "--tokens", args.tokens]
        shared += ["--lr", "6e-4", "--warmup", 150]

        def final_losses(flags: list[str]) -> list[float]:
            return [corpus.train("val", *shared, *flags, "--seed", seed).loss for seed in SEEDS]

        default = final_losses([])
        narrower = {" ".join(flags): final_losses(flags) for flags in NARROWER}
    print(f"The default's seeds end from {min(default):.4f} to {max(default):.4f}")
    for flags, losses in narrower.items():
        mean = statistics.mean(losses)
        verdict = "within" if min(default) <= mean <= max(default) else "outside"
        changes = ", ".join(f"{a / b - 1:+.2%}" for a, b in zip(losses, default, strict=True))
        print(f"{flags}: the mean is {mean:.4f}, {verdict} that range. By seed: {changes}")


if __name__ == "__main__":
    main()
