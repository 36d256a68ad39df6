"""The held-out loss of a model that was fine-tuned with and without FP8, on three seeds."""

import json
import statistics
import tempfile
from pathlib import Path

from common import existing_file, output_of, parser_with_kiln

SEEDS = (0, 1, 2)


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--data", type=existing_file, required=True, help="a JSON array of chats")
    parser.add_argument("--held-out", type=int, default=40, help="so many of the last chats")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--steps", type=int, default=32, help="of 2 × 512 tokens")
    parser.add_argument("--full", action="store_true", help="train all weights, and not LoRA 16")
    args = parser.parse_args()
    chats = json.loads(args.data.read_text())

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.json").write_text(json.dumps(chats[: -args.held_out]))
        (folder / "val.json").write_text(json.dumps(chats[-args.held_out :]))
        shared = ["--seq", 512, "--device", args.device]

        def held_out_loss(model: object) -> float:
            flags = ["--model", model, "--data", folder / "val.json", *shared, "--json"]
            return float(json.loads(output_of(args.kiln, "eval", *flags))["loss"])

        print(f"before: {held_out_loss(args.model):.4f}", flush=True)
        flags = ["--model", args.model, "--data", folder / "train.json", *shared]
        flags += [] if args.full else ["--lora", 16]
        flags += ["--steps", args.steps, "--batch", 2, "--tokens-per-step", 1024]
        flags += ["--val", "none", "--sample-tokens", 0]
        for precision in ("auto", "fp8"):
            losses = []
            for seed in SEEDS:
                run = folder / f"{precision}-{seed}"
                own = ["--precision", precision, "--seed", seed, "--out", run]
                output_of(args.kiln, "train", *flags, *own)
                losses.append(held_out_loss(run))
            by_seed = ", ".join(f"{loss:.4f}" for loss in losses)
            print(
                f"{precision}: {by_seed}, with a mean of {statistics.mean(losses):.4f}", flush=True
            )


if __name__ == "__main__":
    main()
