"""Times GPT-2's training step in PyTorch at its best, and prints the result as JSON."""

import torch
from peer_step import step_parser, time_steps
from torch import Tensor, nn
from torch.nn import functional

PRESETS = {"d6": (6, 6, 384), "d12": (12, 12, 768), "d24": (24, 16, 1024), "d48": (48, 25, 1600)}
PADDED_VOCAB = 50304
CONTEXT = 1024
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


def main() -> None:
    parser = step_parser(__doc__)
    parser.add_argument("--model", choices=PRESETS, required=True)
    args = parser.parse_args()
    gpu = args.device == "cuda"
    with torch.device(args.device):
        model = Gpt2(*PRESETS[args.model])
    mode = "reduce-overhead" if gpu and args.batch * args.seq <= GRAPHED_TOKENS else None
    forward = torch.compile(model, mode=mode, disable=args.eager)
    time_steps(model, torch.autocast(args.device, torch.bfloat16, enabled=gpu)(forward), args)


if __name__ == "__main__":
    main()
