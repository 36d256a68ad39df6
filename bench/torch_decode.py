"""Decoding in PyTorch at its best: a static cache, compiled blocks, and one CUDA graph a step."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_step import PRESETS, Block, Gpt2
from transformers import AutoConfig

# The residual stream, and the MLP's output that is still to be added to it. Leaving that sum to
# the next block lets the compiler fuse it with that block's norm.
Residual = tuple[Tensor, Tensor]


@dataclass
class Request:
    """Each is a flag of decode.py, and of `kiln bench decode`."""

    batch: int = 1
    prompt_tokens: int = 8
    tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


def attend(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, position: Tensor) -> Tensor:
    """q, k and v are (batch, heads, size), and the cache is (2, batch, k's heads, tokens, size)."""
    cache.index_copy_(3, position, torch.stack([k, v]).unsqueeze(3))
    visible = torch.arange(cache.shape[3], device=q.device)[None] <= position
    # The queries that share a head of keys stand in for a sequence, so each key is read once.
    grouped = torch.unflatten(q, 1, (k.shape[1], -1))
    return functional.scaled_dot_product_attention(grouped, cache[0], cache[1], visible).flatten(1)


def linear(layer: Any, x: Tensor) -> Tensor:
    """The bias is added apart, since Inductor has kernels of its own only for a plain product."""
    return torch.add(functional.linear(x, layer.weight), layer.bias)


class Gpt2Decoder(Gpt2):
    def __init__(self, preset: str) -> None:
        layers, heads, channels = PRESETS[preset]
        super().__init__(layers, heads, channels)
        self.blocks = self.body[:-1]
        self.kv_heads, self.head_size = heads, channels // heads

    def embed(self, token: Tensor, position: Tensor) -> Residual:
        return self.wte(token), self.wpe(position.expand_as(token))

    def layer(self, block: Block, residual: Residual, cache: Tensor, position: Tensor) -> Residual:
        x = torch.add(*residual)
        q, k, v = linear(block.qkv, block.ln1(x)).view(len(x), 3, block.heads, -1).unbind(1)
        x = x + linear(block.proj, attend(q, k, v, cache, position))
        norm, up, gelu, down = block.mlp
        return x, linear(down, gelu(linear(up, norm(x))))

    def logits(self, residual: Residual) -> Tensor:
        return functional.linear(self.body[-1](torch.add(*residual)), self.wte.weight)


class LlamaBlock(nn.Module):
    """Matrices that take the same input are joined, as in kiln."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        channels, heads = config.hidden_size, config.num_attention_heads
        self.heads = [heads, config.num_key_value_heads, config.num_key_value_heads]
        self.norm1 = nn.RMSNorm(channels, config.rms_norm_eps)
        self.qkv = nn.Linear(channels, sum(self.heads) * config.head_dim, bias=False)
        self.proj = nn.Linear(heads * config.head_dim, channels, bias=False)
        self.norm2 = nn.RMSNorm(channels, config.rms_norm_eps)
        self.gate_up = nn.Linear(channels, 2 * config.intermediate_size, bias=False)
        self.down = nn.Linear(config.intermediate_size, channels, bias=False)


class LlamaDecoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        if config.model_type != "llama":
            raise SystemExit(f"the peer has Llama's block, but this model is {config.model_type}")
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(LlamaBlock(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.kv_heads, self.head_size = config.num_key_value_heads, config.head_dim
        # Llama 3 rescales these, which changes no work.
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        self.frequencies = config.rope_parameters["rope_theta"] ** -exponents

    def embed(self, token: Tensor, position: Tensor) -> Residual:
        x = self.embedding(token)
        return x, torch.zeros_like(x)

    def rope(self, x: Tensor, position: Tensor) -> Tensor:
        angles = position * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    def layer(
        self, block: LlamaBlock, residual: Residual, cache: Tensor, position: Tensor
    ) -> Residual:
        x = torch.add(*residual)
        q, k, v = block.qkv(block.norm1(x)).view(len(x), -1, self.head_size).split(block.heads, 1)
        q, k = self.rope(q, position), self.rope(k, position)
        x = x + block.proj(attend(q, k, v, cache, position))
        gate, value = block.gate_up(block.norm2(x)).chunk(2, dim=-1)
        return x, block.down(functional.silu(gate) * value)

    def logits(self, residual: Residual) -> Tensor:
        return functional.linear(self.norm(torch.add(*residual)), self.head.weight)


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


class GraphedDecoder:
    """The tokens and their position stay on the device. The prompt's cache is left as zeros."""

    def __init__(self, model: str, request: Request) -> None:
        torch.set_default_dtype(torch.bfloat16)
        length = request.prompt_tokens + request.tokens
        with torch.device("cuda"):
            self.model: Any = (
                Gpt2Decoder(model)
                if model in PRESETS
                else LlamaDecoder(AutoConfig.from_pretrained(model))
            )
            shape = (2, request.batch, self.model.kv_heads, length, self.model.head_size)
            self.caches = [torch.zeros(shape) for _ in self.model.blocks]
            self.token = torch.zeros(request.batch, dtype=torch.long)
            self.position = torch.zeros(1, dtype=torch.long)
        self.request = request

    def finish(self, residual: Residual) -> None:
        self.token.copy_(sample(self.model.logits(residual), self.request))
        self.position.add_(1)

    def record(self, attention: SDPBackend, tuned: bool) -> torch.cuda.CUDAGraph:
        def attending(block: nn.Module, residual: Residual, cache: Tensor) -> Any:
            with sdpa_kernel([attention, SDPBackend.MATH], set_priority=True):
                return self.model.layer(block, residual, cache, self.position)

        compiled = torch.compile(fullgraph=True, options={"coordinate_descent_tuning": tuned})
        embed, layer, finish = map(compiled, (self.model.embed, attending, self.finish))

        def step() -> None:
            residual = embed(self.token, self.position)
            for block, cache in zip(self.model.blocks, self.caches, strict=True):
                residual = layer(block, residual, cache)
            finish(residual)

        graph = torch.cuda.CUDAGraph()
        self.position.zero_()
        with torch.no_grad():
            step()
            with torch.cuda.graph(graph):
                step()
        return graph

    def variants(self) -> dict[str, torch.cuda.CUDAGraph]:
        """For one row, Inductor's tuning also puts its own kernels in place of cuBLAS's."""
        attentions = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        tunings = [False, True] if self.request.batch == 1 else [False]
        return {
            attention.name.lower() + (", tuned" if tuned else ""): self.record(attention, tuned)
            for attention, tuned in itertools.product(attentions, tunings)
        }

    def generate(self, graph: torch.cuda.CUDAGraph, tokens: int) -> None:
        self.position.fill_(self.request.prompt_tokens - 1)
        for _ in range(tokens):
            graph.replay()
        torch.cuda.synchronize()
