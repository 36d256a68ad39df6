"""Times GPT-2's training step in PyTorch at its best, and prints the result as JSON."""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

PRESETS = {"d6": (6, 6, 384), "d12": (12, 12, 768), "d24": (24, 16, 1024), "d48": (48, 25, 1600)}
PADDED_VOCAB = 50304
CONTEXT = 1024
SHARD_HEADER_BYTES = 1024
# Up to here a step is short enough that CUDA graphs pay.
GRAPHED_TOKENS = 4096


class Block(nn.Module):
    def __init__(self, heads: int, channels: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln1 = nn.LayerNorm(channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 4 * channels),
            nn.GELU("tanh"),
            nn.Linear(4 * channels, channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.ln1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Gpt2(nn.Module):
    def __init__(self, layers: int, heads: int, channels: int) -> None:
        super().__init__()
        self.wte = nn.Embedding(PADDED_VOCAB, channels)
        self.wpe = nn.Embedding(CONTEXT, channels)
        blocks = [Block(heads, channels) for _ in range(layers)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(channels))
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        hidden = self.body(self.wte(tokens) + self.wpe.weight[: tokens.shape[1]])
        logits = functional.linear(hidden, self.wte.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, required=True)
    parser.add_argument("--data", type=Path, required=True, help="an llm.c token shard")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    for name in ("--batch", "--seq", "--warmup", "--steps"):
        parser.add_argument(name, type=int, required=True)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    gpu = args.device == "cuda"
    size = args.batch * args.seq
    ids = np.fromfile(args.data, dtype=np.uint16, offset=SHARD_HEADER_BYTES).astype(np.int64)
    data = torch.from_numpy(ids).to(args.device)
    with torch.device(args.device):
        model = Gpt2(*PRESETS[args.model])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), fused=True)
    mode = "reduce-overhead" if gpu and size <= GRAPHED_TOKENS else None
    forward = torch.compile(model, mode=mode, disable=args.eager)
    attention = SDPBackend.CUDNN_ATTENTION if gpu else SDPBackend.FLASH_ATTENTION

    milliseconds = []
    for step in range(args.warmup + args.steps):
        start = time.perf_counter()
        window = data[step * size % (len(data) - size) :][: size + 1]
        with torch.autocast(args.device, torch.bfloat16, enabled=gpu), sdpa_kernel(attention):
            loss = forward(window[:-1].view(args.batch, -1), window[1:].view(args.batch, -1))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if gpu:
            torch.cuda.synchronize()
        milliseconds.append(1000 * (time.perf_counter() - start))

    free, total = torch.cuda.mem_get_info() if gpu else (0, 0)
    median = statistics.median(milliseconds[args.warmup :])
    print(json.dumps({"ms": median, "memory_bytes": total - free}))


if __name__ == "__main__":
    main()
