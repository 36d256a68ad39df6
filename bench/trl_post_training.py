"""TRL's side of post_training.py: bf16, no checkpointing, and for GRPO no vLLM."""

import argparse
import gc
import importlib
import itertools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from post_training import PROMPTS_PER_STEP

datasets: Any = importlib.import_module("datasets")
peft: Any = importlib.import_module("peft")
transformers: Any = importlib.import_module("transformers")
trl: Any = importlib.import_module("trl")


def text_lengths(completions: list[list[dict[str, str]]], **_: object) -> list[int]:
    return [len(turns[0]["content"]) for turns in completions]


def seconds_of_a_step(args: argparse.Namespace, batch: int, liger: bool) -> float:
    """The median of the steps after the first. GRPO takes so long that it has only one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.folder / "tokenizer")
    config = transformers.AutoConfig.for_model(
        **json.loads(args.model.read_text()) | {"eos_token_id": tokenizer.eos_token_id}
    )
    gpu = torch.cuda.is_available()
    with torch.device("cuda" if gpu else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ends: list[float] = []

    def note_end(*_: object, **__: object) -> None:
        if gpu:
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    clock = transformers.TrainerCallback()
    clock.on_step_end = note_end
    if args.objective == "grpo":
        clock.on_train_begin = note_end
    lines = (args.folder / "data.jsonl").read_text().splitlines()[: 4 * PROMPTS_PER_STEP]
    parts = {
        "model": model,
        "processing_class": tokenizer,
        "callbacks": [clock],
        "train_dataset": datasets.Dataset.from_list([json.loads(line) for line in lines]),
        "peft_config": peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    }
    settings = {
        "output_dir": args.folder / "trl",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": not gpu,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": batch,
        "use_liger_kernel": liger,
    }
    if args.objective == "dpo":
        config = trl.DPOConfig(
            max_steps=4, gradient_accumulation_steps=PROMPTS_PER_STEP // batch, **settings
        )
        trl.DPOTrainer(args=config, **parts).train()
    else:
        config = trl.GRPOConfig(
            max_steps=1,
            gradient_accumulation_steps=8 * PROMPTS_PER_STEP // batch,
            num_generations=8,
            max_completion_length=512,
            **settings,
        )
        trl.GRPOTrainer(args=config, reward_funcs=text_lengths, **parts).train()
    return statistics.median(end - start for start, end in itertools.pairwise(ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective")
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("batches", nargs="+")
    args = parser.parse_args()
    for batch in args.batches:
        try:
            size, *options = batch.split("-")
            # cuDNN's attention builds a plan for each new length, so the other kernels may win.
            torch.backends.cuda.enable_cudnn_sdp("nocudnn" not in options)
            seconds = seconds_of_a_step(args, int(size), "liger" in options)
            result = f"{seconds:.3f} s a step"
        except torch.OutOfMemoryError:
            result = "out of memory"
        print(f"TRL {trl.__version__}, batch {batch}: {result}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
