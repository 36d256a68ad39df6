"""Times a LoRA step in Unsloth, and prints the result as JSON.

Unsloth opens only folders, so --model must have weights and a tokenizer. `kiln convert --to hf
--dtype bf16` makes such a folder from a config.
"""

import importlib
from typing import Any


def main() -> None:
    # Unsloth must be imported before PyTorch and Transformers, which it patches.
    loader: Any = importlib.import_module("unsloth").FastLanguageModel
    import torch
    from peer_step import lora_targets, step_parser, time_steps

    parser = step_parser(__doc__)
    parser.add_argument("--model", required=True, help="a Hugging Face folder")
    parser.add_argument("--recompute", choices=["block"], help="Unsloth's own checkpointing")
    parser.add_argument("--lora", type=int, required=True, help="the adapters' rank")
    parser.add_argument("--quantize", choices=["nf4"])
    parser.add_argument("--memory", type=float, help="GiB: take the rest of the card away")
    args = parser.parse_args()
    checkpointing = {"use_gradient_checkpointing": "unsloth" if args.recompute else False}
    model, _ = loader.from_pretrained(
        args.model,
        max_seq_length=args.seq,
        dtype=torch.bfloat16,
        load_in_4bit=bool(args.quantize),
        **checkpointing,
    )

    model = loader.get_peft_model(
        model,
        r=args.lora,
        lora_alpha=2 * args.lora,
        lora_dropout=0,
        **lora_targets(model),
        **checkpointing,
    )
    loader.for_training(model, **checkpointing)

    def loss_of(tokens: torch.Tensor, _targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
        return loss

    # Unsloth sizes its chunks by the free memory, so a mere limit would mislead it.
    torch.cuda.empty_cache()
    excess = torch.cuda.mem_get_info()[1] - int(args.memory * (1 << 30)) if args.memory else 0
    ballast = torch.empty(excess, dtype=torch.uint8, device="cuda")
    time_steps(model, loss_of, args)
    del ballast


if __name__ == "__main__":
    main()
