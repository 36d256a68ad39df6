"""Times decoding on the CPU beside llama.cpp, from 16-bit weights and with the same threads.

llama.cpp gets the best of an f16 and a bf16 file, with its flash attention on and off.
"""

import json
import os
import tempfile
from pathlib import Path

from common import existing_file, output_of, parser_with_kiln


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--llama-bench", type=existing_file, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)

    flags = ["--model", args.model, "--device", "cpu", "--precision", "bf16", "--json"]
    flags += ["--prompt-tokens", args.prompt_tokens, "--tokens", args.tokens]
    kiln = json.loads(output_of(args.kiln, "bench", "decode", *flags, "--repeats", args.repeats))
    rate = kiln["tokens_per_s"]
    print(f"kiln: {rate:.1f} tokens/s, {rate / kiln['limit_tokens_per_s']:.0%} of the limit")

    flags = ["--threads", args.threads, "--n-prompt", 0, "--n-depth", args.prompt_tokens]
    flags += ["--n-gen", args.tokens, "--repetitions", args.repeats, "--flash-attn", "0,1"]
    with tempfile.TemporaryDirectory() as folder:
        for dtype in ("f16", "bf16"):
            file = Path(folder) / f"{dtype}.gguf"
            export = ["--model", args.model, "--to", "gguf", "--dtype", dtype, "--out", file]
            output_of(args.kiln, "convert", *export)
            flags += ["--model", file]
        runs = json.loads(output_of(args.llama_bench, *flags, "--output", "json"))
    best = max(runs, key=lambda run: run["avg_ts"])
    how = f"{Path(best['model_filename']).stem}, flash attention {best['flash_attn']}"
    print(f"llama.cpp {best['build_commit']} ({how}): {best['avg_ts']:.1f} tokens/s")
    print(f"kiln is {rate / best['avg_ts']:.2f}× as fast")


if __name__ == "__main__":
    main()
