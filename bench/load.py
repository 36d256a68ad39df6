"""Measures the host memory that kiln takes to bring a model folder in bf16 to its device.

The folder is made for the purpose. Its weights are zeros in a sparse file, which takes no room on
the disk and is read like any other.
"""

import json
import math
import resource
import shutil
import tempfile
import time
from pathlib import Path

from common import existing_file, output_of, parser_with_kiln


def shapes_of(config: dict[str, int]) -> dict[str, list[int]]:
    """The tensors of a Llama with a head of its own."""
    width, mlp = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {name: [config["vocab_size"], width] for name in ("model.embed_tokens", "lm_head")}
    shapes["model.norm"] = [width]
    block = {
        "input_layernorm": [width],
        "self_attn.q_proj": [width, width],
        "self_attn.k_proj": [keys, width],
        "self_attn.v_proj": [keys, width],
        "self_attn.o_proj": [width, width],
        "post_attention_layernorm": [width],
        "mlp.gate_proj": [mlp, width],
        "mlp.up_proj": [mlp, width],
        "mlp.down_proj": [width, mlp],
    }
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def write_zeros(shapes: dict[str, list[int]], path: Path) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def main() -> None:
    parser = parser_with_kiln(__doc__)
    default = Path(__file__).parent / "models" / "llama-8b.json"
    parser.add_argument("--model", type=existing_file, default=default)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        shutil.copy(args.model, Path(name) / "config.json")
        weights = Path(name) / "model.safetensors"
        write_zeros(shapes_of(json.loads(args.model.read_text())), weights)
        start = time.perf_counter()
        flags = ["--prompt-ids", 1, 2, "--max-tokens", 4, "--device", args.device]
        output_of(args.kiln, "generate", "--model", name, *flags)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        size = weights.stat().st_size
    print(
        f"{size / 1e9:.1f} GB of weights, in {seconds:.1f} s and {peak / 1e9:.2f} GB of host memory"
    )


if __name__ == "__main__":
    main()
