"""The text model within a multimodal one: it trains, and all else stays as it came."""

import json
from pathlib import Path

import oracle
import pytest
import torch
import transformers
from families import CONFIGS
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from test_families import change_tensors, loss_in_kiln, loss_in_transformers, write_shard
from transformers import AutoModelForImageTextToText as Whole

TOWER = {"hidden_size": 16, "intermediate_size": 24}
LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2}
# Gemma 4 looks up its pad token in the place of an image's.
GEMMA4_TEXT = {"pad_token_id": 330}
WHOLES = {
    "qwen3_5": ("Qwen3_5Config", {}, TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128}),
    "qwen3_5_moe": (
        "Qwen3_5MoeConfig",
        {},
        TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 128},
    ),
    "gemma3": ("Gemma3Config", {}, TOWER | LAYERS | {"image_size": 32, "patch_size": 2}),
    "gemma4": (
        "Gemma4Config",
        GEMMA4_TEXT,
        TOWER | LAYERS | {"num_key_value_heads": 2, "position_embedding_size": 8},
    ),
    "gemma4_unified": (
        "Gemma4UnifiedConfig",
        GEMMA4_TEXT,
        {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2},
    ),
}
PROCESSOR = '{"image_mean": [0.5, 0.5, 0.5]}'
EXTRA = {"mtp.fc.weight": torch.arange(3, dtype=torch.int8), "mtp.scale": torch.tensor(2.0)}


@pytest.fixture
def shard(tmp_path):
    return write_shard(tmp_path)


@pytest.fixture(scope="module", params=WHOLES)
def base(request, tmp_path_factory):
    name, text, vision = WHOLES[request.param]
    config = getattr(transformers, name)(
        text_config=CONFIGS[request.param].to_dict() | text, vision_config=vision
    )
    folder = tmp_path_factory.mktemp(request.param)
    oracle.random_model(config, opener=Whole).bfloat16().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    change_tensors(folder, lambda tensors: tensors | EXTRA)
    return folder


def opened(folder):
    model, report = Whole.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def assert_only_the_text_model_changed(folder, base):
    before, after = (load_file(Path(each) / "model.safetensors") for each in (base, folder))
    assert before.keys() == after.keys()
    changed = {
        name for name, old in before.items() if not torch.equal(after[name].float(), old.float())
    }
    assert changed
    for name, old in before.items():
        if "language_model" not in name and name != "lm_head.weight":
            assert name not in changed
            assert after[name].dtype == old.dtype
    assert (Path(folder) / "preprocessor_config.json").read_text() == PROCESSOR
    old, new = (json.loads((Path(each) / "config.json").read_text()) for each in (base, folder))
    assert (new["architectures"], new["model_type"]) == (old["architectures"], old["model_type"])
    assert new["vision_config"] | {"dtype": 0, "torch_dtype": 0} == old["vision_config"] | {
        "dtype": 0,
        "torch_dtype": 0,
    }


def train(kiln, base, data, out, *flags):
    flags = ["--data", data, "--val", data, "--seq", 16, "--lr", 1e-2, "--device", "cpu", *flags]
    return kiln.json("train", "--model", base, *flags, "--steps", 2, "--out", out)["model"]


def test_a_resumed_fine_tune_opens_as_the_original_class(kiln, base, shard, tmp_path):
    assert loss_in_kiln(kiln, base, shard) == loss_in_transformers(opened(base))
    train(kiln, base, shard, tmp_path / "run")
    last = kiln.json("train", "--resume", "--steps", 3, "--out", tmp_path / "run")["model"]
    assert loss_in_kiln(kiln, last, shard) == loss_in_transformers(opened(last))
    assert_only_the_text_model_changed(last, base)


def test_an_adapter_fits_the_original_class_and_merges_into_it(kiln, base, shard, tmp_path):
    adapter = train(kiln, base, shard, tmp_path / "run", "--lora", 4)
    model = PeftModel.from_pretrained(opened(base), adapter)
    assert loss_in_kiln(kiln, adapter, shard) == loss_in_transformers(model)
    in_peft = {
        name.replace(".default", "") for name, _ in model.named_parameters() if "lora_" in name
    }
    assert in_peft == load_file(Path(adapter) / "adapter_model.safetensors").keys()
    kiln.run("convert", "--model", adapter, "--to", "hf", "--out", tmp_path / "merged")
    assert_only_the_text_model_changed(tmp_path / "merged", base)
    assert Whole.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16


def test_an_adapter_on_the_towers_is_read_only_if_it_changes_nothing(kiln, base, shard, tmp_path):
    lora = LoraConfig(r=2, target_modules="all-linear", exclude_modules=["shared_expert_gate"])
    model = get_peft_model(opened(base), lora)
    for name, parameter in model.named_parameters():
        if "lora_B" in name and "language_model" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(tmp_path)
    assert loss_in_kiln(kiln, tmp_path, shard) == loss_in_transformers(model)
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(path).items()}, path)
    assert "it has the tensor" in kiln.run("generate", "--model", tmp_path, status=2).stderr


def test_a_bare_config_gives_the_text_model_alone(kiln, base, tmp_path):
    kiln.run("convert", "--model", base / "config.json", "--to", "hf", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"].endswith(
        "_text"
    )
    _, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not report["missing_keys"]


def test_the_unused_keys_of_a_layer_that_shares_are_kept(kiln, shard, tmp_path):
    model = oracle.random_model(CONFIGS["gemma4"])
    model.save_pretrained(tmp_path / "in")
    unused = {"model.layers.4.self_attn.k_proj.weight": torch.ones(512, 128)}
    change_tensors(tmp_path / "in", lambda tensors: tensors | unused)
    assert loss_in_kiln(kiln, tmp_path / "in", shard) == loss_in_transformers(model)
    kiln.run("convert", "--model", tmp_path / "in", "--to", "hf", "--out", tmp_path / "out")
    assert unused.keys() < load_file(tmp_path / "out" / "model.safetensors").keys()
