"""Times decoding on the CPU beside llama.cpp, with as many bits for a weight and the same threads.

llama.cpp gets the best of its files of that size, with its flash attention on and off.
"""

import json
import os
import tempfile
from pathlib import Path

from common import existing_file, output_of, parser_with_kiln

PEER_TYPES = {"none": ["f16", "bf16"], "fp8": ["q8_0"], "int4": ["q4_0"], "nf4": ["q4_0"]}


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument(
        "--llama-bench", type=existing_file, required=True, help="with llama-quantize beside it"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--quantize", choices=PEER_TYPES, default="none")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompt-tokens", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)

    flags = ["--model", args.model, "--device", "cpu", "--precision", "bf16", "--json"]
    flags += ["--quantize", args.quantize]
    flags += ["--prompt-tokens", args.prompt_tokens, "--tokens", args.tokens]
    kiln = json.loads(output_of(args.kiln, "bench", "decode", *flags, "--repeats", args.repeats))
    rate = kiln["tokens_per_s"]
    print(f"kiln: {rate:.1f} tokens/s, {rate / kiln['limit_tokens_per_s']:.0%} of the limit")

    flags = ["--threads", args.threads, "--n-prompt", 0, "--n-depth", args.prompt_tokens]
    flags += ["--n-gen", args.tokens, "--repetitions", args.repeats, "--flash-attn", "0,1"]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "source.gguf"
        output_of(args.kiln, "convert", "--model", args.model, "--to", "gguf", "--out", source)
        for dtype in PEER_TYPES[args.quantize]:
            file = Path(folder) / f"{dtype}.gguf"
            output_of(Path(args.llama_bench).with_name("llama-quantize"), source, file, dtype)
            flags += ["--model", file]
        runs = json.loads(output_of(args.llama_bench, *flags, "--output", "json"))
    best = max(runs, key=lambda run: run["avg_ts"])
    how = f"{Path(best['model_filename']).stem}, flash attention {best['flash_attn']}"
    print(f"llama.cpp {best['build_commit']} ({how}): {best['avg_ts']:.1f} tokens/s")
    print(f"kiln is {rate / best['avg_ts']:.2f}× as fast")


if __name__ == "__main__":
    main()
