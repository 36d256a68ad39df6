"""Times decoding beside compiled PyTorch on a GPU, or Transformers on the CPU."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields

import torch
from common import output_of, parser_with_kiln
from torch import Tensor
from torch.nn import functional
from torch_step import PRESETS, Block, Gpt2
from transformers import GPT2Config, GPT2LMHeadModel

REPEATS = 5
Generate = Callable[[], object]


@dataclass
class Request:
    """Each is a flag of this script, and of `kiln bench decode`."""

    batch: int = 1
    prompt_tokens: int = 8
    tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def attend(block: Block, x: Tensor, cache: Tensor, position: Tensor) -> Tensor:
    qkv = block.qkv(block.ln1(x)).view(len(x), 3, block.heads, 1, -1).transpose(0, 1)
    cache.index_copy_(3, position, qkv[1:])
    visible = torch.arange(cache.shape[3], device=x.device)[None] <= position
    attended = functional.scaled_dot_product_attention(qkv[0], cache[0], cache[1], visible)
    return torch.add(x, block.proj(attended.reshape(x.shape)))


def sample(logits: Tensor, request: Request) -> Tensor:
    if request.temperature == 0:
        return logits.argmax(-1)
    logits = logits.float() / request.temperature
    ids = None
    if request.top_k > 0 or request.top_p < 1:
        logits, ids = logits.topk(request.top_k or logits.shape[-1])
    weights = logits.softmax(-1)
    if request.top_p < 1:
        weights = weights * (weights.cumsum(-1) - weights < request.top_p)
    # The first of exponential clocks to ring is a draw by their rates, with no word to the host.
    choice = (weights / torch.empty_like(weights).exponential_()).argmax(-1)
    return choice if ids is None else ids.gather(-1, choice[:, None])[:, 0]


def in_a_cuda_graph(preset: str, request: Request) -> Generate:
    """A static cache, a compiled step, and the tokens and their position kept on the device."""
    layers, heads, channels = PRESETS[preset]
    with torch.device("cuda"):
        model = Gpt2(layers, heads, channels).bfloat16()
        shape = (2, request.batch, heads, request.prompt_tokens + request.tokens, channels // heads)
        caches = [torch.zeros(shape, dtype=torch.bfloat16) for _ in range(layers)]
        token = torch.zeros(request.batch, dtype=torch.long)
        position = torch.zeros(1, dtype=torch.long)
    blocks = [block for block in model.body if isinstance(block, Block)]

    @torch.compile(fullgraph=True)
    def step() -> None:
        x = model.wte(token) + model.wpe(position)
        for block, cache in zip(blocks, caches, strict=True):
            x = attend(block, x, cache, position)
            x = x + block.mlp(x)
        token.copy_(sample(functional.linear(model.body[-1](x), model.wte.weight), request))
        position.add_(1)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def generate() -> None:
        position.fill_(request.prompt_tokens - 1)
        for _ in range(request.tokens):
            graph.replay()
        torch.cuda.synchronize()

    return generate


def in_transformers(preset: str, request: Request) -> Generate:
    layers, heads, channels = PRESETS[preset]
    config = GPT2Config(n_layer=layers, n_head=heads, n_embd=channels, eos_token_id=None)
    model = GPT2LMHeadModel(config).train(False)
    prompt = torch.arange(request.prompt_tokens).repeat(request.batch, 1)
    settings: dict[str, float] = {"max_new_tokens": request.tokens}
    if request.temperature > 0:
        settings |= {"do_sample": True, "temperature": request.temperature}
        settings |= {"top_k": request.top_k, "top_p": request.top_p}
    return lambda: model.generate(prompt, **settings)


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
    for field in fields(Request):
        parser.add_argument(flag_of(field.name), type=type(field.default), default=field.default)
    args = parser.parse_args()
    request = Request(*(getattr(args, field.name) for field in fields(Request)))
    flags = ["--model", args.model, "--device", args.device, "--repeats", REPEATS, "--json"]
    for name, value in asdict(request).items():
        flags += [flag_of(name), value]
    kiln = json.loads(output_of(args.kiln, "bench", "decode", *flags))
    rate = kiln["tokens_per_s"]
    print(f"{args.model}, {request}, {kiln['device']}")
    share = rate / kiln["limit_tokens_per_s"]
    print(f"kiln: {rate:.1f} tokens/s, {share:.0%} of the limit")
    gpu = args.device == "cuda"
    with torch.no_grad():
        generate = (in_a_cuda_graph if gpu else in_transformers)(args.model, request)
        peer = request.batch * request.tokens / median_seconds(generate)
    name = "PyTorch, compiled, in a CUDA graph" if gpu else "Transformers"
    print(f"{name}: {peer:.1f} tokens/s; kiln is {rate / peer:.2f}× as fast")


if __name__ == "__main__":
    main()
