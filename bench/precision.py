"""The final loss with a bf16 optimizer state and in FP8, beside three seeds of the default."""

import sysconfig
import tempfile
from pathlib import Path

from common import parser_with_kiln
from converge import tokenize_sources, train

# It is wide enough that FP8 takes the head too.
MODEL = "arch=llama,layers=6,heads=16,kv_heads=4,channels=1024,mlp=2816,context=1024"
SEEDS = [["--seed", seed] for seed in ("0", "1", "2")]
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
        tokenize_sources(args, Path(name), token_bytes=5)

        def final_loss(flags: list[str]) -> float:
            settings = ["--tokenizer", args.tokenizer, "--lr", "6e-4", "--warmup", "150", *flags]
            return train(args, Path(name), args.tokens, settings, 1)[-1].loss

        seeds = [final_loss(flags) for flags in SEEDS]
        narrower = {" ".join(flags): final_loss(flags) for flags in NARROWER}
    print(f"Three seeds end from {min(seeds):.4f} to {max(seeds):.4f}")
    for flags, loss in narrower.items():
        verdict = "within" if min(seeds) <= loss <= max(seeds) else "outside"
        print(f"{flags}: {loss:.4f}, {loss / seeds[0] - 1:+.2%} from seed 0, {verdict} that range")


if __name__ == "__main__":
    main()
