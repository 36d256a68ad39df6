"""Decoding through an adapter that is not merged, against PEFT."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from test_lora import WORDS, write_adapter, write_base
from transformers import AutoTokenizer

STEPS = 24


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["gpt2", "qwen2", "qwen3_5", "gemma4"])
def test_an_adapters_greedy_tokens_are_pefts(kiln, family, device, tmp_path):
    base = write_base(tmp_path / "base", family)
    adapter = write_adapter(base, tmp_path / "adapter")
    prompt = " ".join(WORDS[:5])
    prompt_ids = AutoTokenizer.from_pretrained(base)(prompt).input_ids
    model = AutoPeftModelForCausalLM.from_pretrained(adapter).eval()

    @torch.no_grad()
    def logits_before(tokens, dtype=torch.float32):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = model(torch.tensor([prompt_ids + tokens[:-1]])).logits
        return logits[0, -len(tokens) :].float()

    def shortfall(tokens):
        """How far a chosen token's logit lies below the largest, at most."""
        logits = logits_before(tokens)
        return (logits.amax(1) - logits[range(len(tokens)), tokens]).max().item()

    flags = ["--prompt", prompt, "--temperature", 0, "--max-tokens", STEPS, "--no-stop"]
    for precision in ["fp32"] if device == "cpu" else ["fp32", "bf16"]:
        how = [*flags, "--device", device, "--precision", precision]
        tokens = kiln.json("generate", "--model", adapter, *how)["tokens"]
        assert len(tokens) == STEPS
        # In bf16, two logits may change places if each errs as much as autocast's worst.
        autocast_error = (logits_before(tokens, torch.bfloat16) - logits_before(tokens)).abs().max()
        limit = 0 if precision == "fp32" else 2 * autocast_error.item()
        assert shortfall(tokens) <= limit
        assert shortfall(kiln.json("generate", "--model", base, *how)["tokens"]) > limit
