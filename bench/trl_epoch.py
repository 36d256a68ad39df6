"""TRL's side of chat_epoch.py: packing, Liger's kernels, bf16 and no checkpointing."""

import argparse
import importlib
from typing import Any

import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--data", "--attention", "--out"):
        parser.add_argument(name, required=True)
    for name in ("--lora", "--batch", "--seq"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    datasets: Any = importlib.import_module("datasets")
    peft: Any = importlib.import_module("peft")
    trl: Any = importlib.import_module("trl")

    # TRL joins a batch's rows into one. SDPA would then score all pairs, so it gets two at a time.
    rows = 2 if args.attention == "sdpa" else args.batch
    gpu = torch.cuda.is_available()
    config = trl.SFTConfig(
        output_dir=args.out,
        model_init_kwargs={"dtype": torch.bfloat16, "attn_implementation": args.attention},
        num_train_epochs=1,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=args.batch // rows,
        max_length=args.seq,
        packing=True,
        use_liger_kernel=gpu,
        use_cpu=not gpu,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
    chats = datasets.load_dataset("json", data_files=args.data, split="train")
    trainer = trl.SFTTrainer(args.model, args=config, train_dataset=chats, peft_config=lora)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
