"""Times a PyTorch model's training step, for the scripts that build one."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from common import gpu_memory_bytes
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

SHARD_HEADER_BYTES = 1024
# kiln's default also has DeltaNet's two small matrices and those of Gemma 4's third branch.
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA_TARGETS += ["in_proj_qkv", "in_proj_z", "out_proj", "qkv_proj", "gate_up_proj"]
LORA_TARGETS += ["c_attn", "c_proj", "c_fc"]


def lora_targets(model: nn.Module) -> dict[str, list[str] | None]:
    """For PEFT, which takes layers by their names, and stacks of experts as parameters."""
    layers = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    stacks = {
        ".".join(name.split(".")[-2:])
        for name, parameter in model.named_parameters()
        if ".experts." in name and parameter.dim() == 3
    }
    return {
        "target_modules": [name for name in LORA_TARGETS if name in layers],
        "target_parameters": sorted(stacks) or None,
    }


def step_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="an llm.c token shard")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--tokens-per-step", type=int, help="of several batches, added up")
    for name in ("--batch", "--seq", "--warmup", "--steps"):
        parser.add_argument(name, type=int, required=True)
    return parser


def time_steps(
    model: nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor], args: argparse.Namespace
) -> None:
    """With cuDNN's attention, clipping and fused AdamW. It prints the result as JSON."""
    gpu = args.device == "cuda"
    size = args.batch * args.seq
    batches, rest = divmod(args.tokens_per_step or size, size)
    if rest:
        raise SystemExit(f"--tokens-per-step must be a multiple of {size}")
    ids = np.fromfile(args.data, dtype=np.uint16, offset=SHARD_HEADER_BYTES).astype(np.int64)
    data = torch.from_numpy(ids).to(args.device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-4, betas=(0.9, 0.95), fused=True)
    # The first that can take a call gets it. cuDNN has no kernel for heads of 512.
    attention = [SDPBackend.CUDNN_ATTENTION] * gpu
    attention += [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]

    milliseconds = []
    for step in range(args.warmup + args.steps):
        start = time.perf_counter()
        for batch in range(step * batches, (step + 1) * batches):
            window = data[batch * size % (len(data) - size) :][: size + 1]
            with sdpa_kernel(attention, set_priority=True):
                loss = loss_of(window[:-1].view(args.batch, -1), window[1:].view(args.batch, -1))
            torch.autograd.backward(loss / batches)
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if gpu:
            torch.cuda.synchronize()
        milliseconds.append(1000 * (time.perf_counter() - start))

    median = statistics.median(milliseconds[args.warmup :])
    result = {"ms": median, "memory_bytes": gpu_memory_bytes() if gpu else 0}
    # A peer that passed over some of its targets would look faster than it is.
    print(json.dumps(result | {"trained": sum(parameter.numel() for parameter in trained)}))
