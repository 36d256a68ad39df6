"""Times a training step in Transformers at its fastest, and prints the result as JSON.

On a GPU the weights and Adam's moments are in bf16, with no master copy. Each block is compiled,
and so is the head with its loss.
"""

from typing import Any

import torch
from peer_step import step_parser, time_steps
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM


def main() -> None:
    parser = step_parser(__doc__)
    parser.add_argument("--model", required=True, help="a config.json")
    args = parser.parse_args()
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    factory: Any = AutoModelForCausalLM
    with torch.device(args.device):
        model = factory.from_config(AutoConfig.from_pretrained(args.model), dtype=dtype)
    for block in model.model.layers:
        block.compile(disable=args.eager)

    @torch.compile(disable=args.eager)
    def head_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.lm_head(hidden).float()
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def loss_of(tokens: Tensor, targets: Tensor) -> Tensor:
        return head_loss(model.model(tokens, use_cache=False).last_hidden_state, targets)

    time_steps(model, loss_of, args)


if __name__ == "__main__":
    main()
