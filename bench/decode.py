"""Times greedy decoding at batch 1 beside compiled PyTorch on a GPU, or Transformers on the CPU."""

import json
import statistics
import time
from collections.abc import Callable

import torch
from common import output_of, parser_with_kiln
from torch import Tensor
from torch.nn import functional
from torch_step import PRESETS, Block, Gpt2
from transformers import GPT2Config, GPT2LMHeadModel

PROMPT_TOKENS = 8
REPEATS = 5
Generate = Callable[[], object]


def attend(block: Block, x: Tensor, cache: Tensor, position: Tensor) -> Tensor:
    qkv = block.qkv(block.ln1(x)).view(3, 1, block.heads, 1, -1)
    cache.index_copy_(3, position, qkv[1:])
    visible = torch.arange(cache.shape[3], device=x.device)[None] <= position
    attended = functional.scaled_dot_product_attention(qkv[0], cache[0], cache[1], visible)
    return torch.add(x, block.proj(attended.reshape(1, -1)))


def in_a_cuda_graph(preset: str, tokens: int) -> Generate:
    """A static cache, a compiled step, and the token and its position kept on the device."""
    layers, heads, channels = PRESETS[preset]
    with torch.device("cuda"):
        model = Gpt2(layers, heads, channels).bfloat16()
        shape = (2, 1, heads, PROMPT_TOKENS + tokens, channels // heads)
        caches = [torch.zeros(shape, dtype=torch.bfloat16) for _ in range(layers)]
        token, position = torch.zeros(1, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    blocks = [block for block in model.body if isinstance(block, Block)]

    @torch.compile(fullgraph=True)
    def step() -> None:
        x = model.wte(token) + model.wpe(position)
        for block, cache in zip(blocks, caches, strict=True):
            x = attend(block, x, cache, position)
            x = x + block.mlp(x)
        token.copy_(functional.linear(model.body[-1](x), model.wte.weight).argmax(-1))
        position.add_(1)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def generate() -> None:
        position.fill_(PROMPT_TOKENS - 1)
        for _ in range(tokens):
            graph.replay()
        torch.cuda.synchronize()

    return generate


def in_transformers(preset: str, tokens: int) -> Generate:
    layers, heads, channels = PRESETS[preset]
    config = GPT2Config(n_layer=layers, n_head=heads, n_embd=channels, eos_token_id=None)
    model = GPT2LMHeadModel(config).train(False)
    prompt = torch.arange(PROMPT_TOKENS)[None]
    return lambda: model.generate(prompt, max_new_tokens=tokens)


def median_seconds(generate: Generate) -> float:
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        generate()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--model", choices=PRESETS, default="d12")
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    flags = ["--model", args.model, "--device", args.device, "--tokens", args.tokens]
    flags += ["--prompt-tokens", PROMPT_TOKENS, "--repeats", REPEATS, "--json"]
    kiln = json.loads(output_of(args.kiln, "bench", "decode", *flags))
    rate = kiln["tokens_per_s"]
    print(f"{args.model}, {args.tokens} new tokens, {kiln['device']}")
    share = rate / kiln["limit_tokens_per_s"]
    print(f"kiln: {rate:.1f} tokens/s, {share:.0%} of the weight-read limit")
    gpu = args.device == "cuda"
    with torch.no_grad():
        generate = (in_a_cuda_graph if gpu else in_transformers)(args.model, args.tokens)
        peer = args.tokens / median_seconds(generate)
    name = "PyTorch, compiled, in a CUDA graph" if gpu else "Transformers"
    print(f"{name}: {peer:.1f} tokens/s; kiln is {rate / peer:.2f}× as fast")


if __name__ == "__main__":
    main()
