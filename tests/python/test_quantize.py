"""--quantize, in the commands that run a model."""

import json
from pathlib import Path

import pytest
import torch
from chats import chat
from files import write_json_lines
from test_lora import chats, trained, write_base  # noqa: F401
from transformers import AutoModelForCausalLM, DynamicCache

pytestmark = pytest.mark.heavy

PROMPT = ["--prompt-ids", *range(3, 40), "--temperature", 0, "--max-tokens", 9, "--no-stop"]


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "qwen3_5_moe", "gemma4"])
def test_decoding_multiplies_by_the_weights_that_the_codes_stand_for(
    kiln, device, family, tmp_path
):
    flags = ["--model", write_base(tmp_path, family), *PROMPT, "--logprobs", 0]
    flags += ["--device", device, "--precision", "fp32"]
    expanding = ["--kernel", "quantized_matmul=unfused", "quantized_expert_matmul=unfused"]
    firsts = {kiln.json("generate", *flags)["logprobs"][0]}
    for form in ("fp8", "int4", "nf4"):
        found = kiln.json("generate", *flags, "--quantize", form)
        wanted = kiln.json("generate", *flags, "--quantize", form, "--no-cache", *expanding)
        assert found["tokens"] == wanted["tokens"]
        assert found["logprobs"] == pytest.approx(wanted["logprobs"], abs=2**-13)
        firsts.add(found["logprobs"][0])
    assert len(firsts) == 4


def test_an_adapter_runs_on_the_base_that_it_was_trained_on(kiln, chats, tmp_path):  # noqa: F811
    val = write_json_lines(tmp_path / "val.jsonl", [chat("Is it hot?", "It will be by noon.")])
    flags = ["--lora", 4, "--steps", 3, "--quantize", "nf4", "--val", val, "--device", "cpu"]
    run = trained(kiln, write_base(tmp_path / "base"), chats, tmp_path / "run", *flags)

    def loss(*more):
        how = ["--model", tmp_path / "run", "--data", val, "--device", "cpu"]
        return kiln.json("eval", *how, *more)["loss"]

    assert loss() == pytest.approx(run["val_loss"], rel=2**-20)
    assert loss("--quantize", "none") != pytest.approx(run["val_loss"], rel=2**-14)
    # Earlier releases said so only in the run's flags.
    note = Path(run["model"]) / "adapter_base.json"
    note.write_text(
        json.dumps({k: v for k, v in json.loads(note.read_text()).items() if k != "nf4"})
    )
    (note.parent / "checksums.txt").unlink()
    assert loss("--model", note.parent) == pytest.approx(run["val_loss"], rel=2**-20)


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "qwen3_5"])
@pytest.mark.filterwarnings("ignore:`past_key_values`")
def test_an_fp8_cache_gives_what_rounded_keys_and_values_give(kiln, device, family, tmp_path):
    """Gemma's keys carry a part of its scores' scale in kiln, and so round otherwise."""

    class Rounding(DynamicCache):
        def update(self, keys, values, *more, **named):
            keys, values = (each.to(torch.float8_e4m3fn).float() for each in (keys, values))
            return super().update(keys, values, *more, **named)

    model = AutoModelForCausalLM.from_pretrained(write_base(tmp_path, family))
    flags = [*PROMPT, "--logprobs", 0, "--fp8-cache", "--device", device, "--precision", "fp32"]
    found = kiln.json("generate", "--model", tmp_path, *flags)
    ids = torch.tensor([[*range(3, 40), *found["tokens"][:-1]]])

    def error_from(cache):
        rows = model(ids, past_key_values=cache).logits[0, -9:].log_softmax(-1)
        return (rows[range(9), found["tokens"]] - torch.tensor(found["logprobs"])).norm()

    # A value near the middle of two codes may round either way, so the two are not the same.
    assert error_from(Rounding(config=model.config)) < error_from(None) / 4
