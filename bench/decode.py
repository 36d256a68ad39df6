"""Times decoding beside compiled PyTorch on a GPU, or Transformers on the CPU."""

import functools
import json
import statistics
import timeit
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path

import torch
from common import output_of, parser_with_kiln
from torch_decode import GraphedDecoder, Request
from torch_step import PRESETS
from transformers import GPT2Config, GPT2LMHeadModel

# Its argument is the number of new tokens for each sequence.
Generate = Callable[[int], object]
# A short trial of each of the peer's variants picks the one that is timed in full.
TRIAL_TOKENS = 32


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def gpu_peers(model: str, request: Request) -> dict[str, Generate]:
    decoder = GraphedDecoder(model, request)
    return {
        f"PyTorch ({name})": functools.partial(decoder.generate, graph)
        for name, graph in decoder.variants().items()
    }


def cpu_peers(preset: str, request: Request) -> dict[str, Generate]:
    layers, heads, channels = PRESETS[preset]
    config = GPT2Config(n_layer=layers, n_head=heads, n_embd=channels, eos_token_id=None)
    model = GPT2LMHeadModel(config).train(False)
    prompt = torch.arange(request.prompt_tokens).repeat(request.batch, 1)
    settings: dict[str, float] = {}
    if request.temperature > 0:
        settings |= {"do_sample": True, "temperature": request.temperature}
        settings |= {"top_k": request.top_k, "top_p": request.top_p}
    return {"Transformers": lambda count: model.generate(prompt, max_new_tokens=count, **settings)}


def median_seconds(generate: Generate, tokens: int, repeats: int) -> float:
    return statistics.median(timeit.repeat(lambda: generate(tokens), number=1, repeat=repeats))


def main() -> None:
    parser = parser_with_kiln(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--model", default="d12", help="or, on a GPU, a Llama's config.json")
    parser.add_argument("--repeats", type=int, default=5)
    for field in fields(Request):
        parser.add_argument(flag_of(field.name), type=type(field.default), default=field.default)
    args = parser.parse_args()
    gpu = args.device == "cuda"
    if args.model not in PRESETS and not (gpu and Path(args.model).exists()):
        parser.error(f"--model is one of {', '.join(PRESETS)} or, on a GPU, a Llama's config.json")
    request = Request(*(getattr(args, field.name) for field in fields(Request)))
    # Compiling comes first, so that the two programs are timed one right after the other.
    peers = (gpu_peers if gpu else cpu_peers)(args.model, request)

    flags = ["--model", args.model, "--device", args.device, "--repeats", args.repeats, "--json"]
    for name, value in asdict(request).items():
        flags += [flag_of(name), value]
    kiln = json.loads(output_of(args.kiln, "bench", "decode", *flags))
    rate = kiln["tokens_per_s"]
    print(f"{args.model}, {request}, {kiln['device']}")
    print(f"kiln: {rate:.1f} tokens/s, {rate / kiln['limit_tokens_per_s']:.1%} of the limit")

    trial_tokens = min(TRIAL_TOKENS, request.tokens)
    trials = {name: median_seconds(peer, trial_tokens, 2) for name, peer in peers.items()}
    print(*(f"{name} took {1000 * s:.1f} ms in a trial" for name, s in trials.items()), sep="\n")
    best = min(trials, key=trials.__getitem__)
    seconds = median_seconds(peers[best], request.tokens, args.repeats)
    peer = request.batch * request.tokens / seconds
    print(f"{best}: {peer:.1f} tokens/s; kiln is {rate / peer:.2f}× as fast")


if __name__ == "__main__":
    main()
