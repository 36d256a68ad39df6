"""Times a training step in Transformers at its fastest, and prints the result as JSON.

On a GPU the weights and Adam's moments are in bf16, with no master copy. Each block is compiled,
and so is the head with its loss. With --lora, PEFT's adapters on the blocks' matrices are trained.
--liger head takes Liger's fused head and loss, and --liger all its kernels in the blocks too.
"""

import importlib
from typing import Any

import torch
from peer_step import lora_targets, step_parser, time_steps
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM


def main() -> None:
    parser = step_parser(__doc__)
    parser.add_argument("--model", required=True, help="a config.json, or its folder")
    parser.add_argument("--recompute", choices=["block"], help="gradient checkpointing")
    parser.add_argument("--lora", type=int, help="the adapters' rank")
    parser.add_argument("--liger", choices=["head", "all"], help="it needs liger-kernel")
    args = parser.parse_args()
    liger: Any = importlib.import_module("liger_kernel.transformers") if args.liger else None
    if args.liger == "all":
        liger.apply_liger_kernel_to_llama()
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    factory: Any = AutoModelForCausalLM
    with torch.device(args.device):
        model = factory.from_config(AutoConfig.from_pretrained(args.model), dtype=dtype)
    if args.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if args.lora:
        peft: Any = importlib.import_module("peft")
        lora = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, **lora_targets(model))
        # This changes the model in place. The adapters stay in bf16, which is quicker.
        peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    for block in model.model.layers:
        block.compile(disable=args.eager)

    cap = getattr(model.config, "final_logit_softcapping", None)

    @torch.compile(disable=args.eager)
    def head_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.lm_head(hidden).float()
        logits = cap * (logits / cap).tanh() if cap else logits
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def loss_of(tokens: Tensor, targets: Tensor) -> Tensor:
        hidden = model.model(tokens, use_cache=False).last_hidden_state
        if not liger:
            return head_loss(hidden, targets)
        fused = liger.LigerFusedLinearCrossEntropyLoss(softcap=cap)
        loss: Tensor = fused(model.lm_head.weight, hidden.flatten(0, 1), targets.flatten())
        return loss

    time_steps(model, loss_of, args)


if __name__ == "__main__":
    main()
