"""Each family through the commands, and model folders as people really have them."""

import copy
import json
import math
from pathlib import Path

import oracle
import pytest
import torch
from families import CONFIGS, LLAMA3, YARN, rope
from files import header
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

IDS = torch.randint(331, (100,), generator=torch.Generator().manual_seed(1))
# The mean of many fp32 losses, each of which is within a few roundings.
LOSS_TOLERANCE = 8 * 2**-24


def write_shard(folder):
    path = folder / "shard.bin"
    path.write_bytes(header(20240520, 1, len(IDS)) + oracle.raw(IDS, torch.int16))
    return path


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return write_shard(tmp_path_factory.mktemp("data"))


def loss_in_transformers(model):
    if isinstance(model, (str, Path)):
        model = AutoModelForCausalLM.from_pretrained(model)
    with torch.no_grad():
        logits = model.eval()(IDS[None, :-1]).logits[0]
    return pytest.approx(
        torch.nn.functional.cross_entropy(logits.double(), IDS[1:]).item(), rel=LOSS_TOLERANCE
    )


def loss_in_kiln(kiln, model, shard, device="cpu"):
    flags = ["--data", shard, "--seq", 99, "--device", device, "--precision", "fp32"]
    return kiln.json("eval", "--model", model, *flags)["loss"]


def saved(config, folder, drop=(), **fields):
    """A random model's folder, with fields of its config.json changed or left out."""
    model = oracle.random_model(config)
    model.save_pretrained(folder)
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | fields))
    return model


def change_tensors(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


@pytest.mark.parametrize("name", CONFIGS)
def test_a_sharded_bf16_folder_evaluates_generates_and_converts(
    kiln, name, shard, device, tmp_path
):
    model = oracle.random_model(CONFIGS[name]).bfloat16()
    model.save_pretrained(tmp_path / "in", max_shard_size="100KB")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=torch.float32)
    oracle.with_its_limit(model)
    assert loss_in_kiln(kiln, tmp_path / "in", shard, device) == loss_in_transformers(model)

    # The prompt is shorter than the windows, and the text grows longer than them.
    flags = ["--temperature", 0, "--max-tokens", 30, "--no-stop", "--precision", "fp32"]
    prompt = ["--prompt-ids", *IDS[:7].tolist(), "--device", device]
    ours = kiln.json("generate", "--model", tmp_path / "in", *prompt, *flags)["tokens"]
    with torch.no_grad():
        logits = model(torch.tensor([IDS[:7].tolist() + ours[:-1]])).logits[0, 6:]
    assert ours == logits.argmax(-1).tolist()

    kiln.run("convert", "--model", tmp_path / "in", "--to", "hf", "--out", tmp_path / "out")
    converted = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(converted) is type(model)
    assert converted.dtype == torch.bfloat16
    # Loading in bf16 and widening afterwards would round RoPE's frequencies.
    converted = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert torch.equal(oracle.with_its_limit(converted)(IDS[None]).logits, model(IDS[None]).logits)


SHAPE = "layers=2,heads=4,kv_heads=2,channels=64,context=128,vocab=331"


@pytest.mark.parametrize(
    "fields",
    [
        "arch=qwen3,head_size=32,tied=false",
        "arch=qwen2,window=9,first_window_layer=1",
        "arch=smollm3,no_rope_interval=2",
        "arch=granite,embedding_scale=12,branch_scale=0.25,attention_scale=0.0625,logit_divisor=6",
        "arch=phi3,rope_fraction=0.5",
        "arch=olmo3,window=9,window_interval=2",
        "arch=qwen3_5,attention_interval=2,delta_key_heads=2,delta_value_size=24",
        "arch=gemma3,window=9,window_interval=2,attention_scale=0.125,logit_cap=2",
        "arch=gemma4,window=9,layer_input_size=8,keys_as_values=true,global_kv_heads=1",
        "arch=gemma4,window=9,layer_input_size=8,experts=4,active_experts=2,expert_width=16",
        "arch=qwen3_moe,expert_interval=2",
        "arch=qwen3_5_moe,attention_interval=2",
        "arch=granitemoe,experts=3",
        "arch=gpt_oss,window=9",
    ],
)
def test_a_shape_trains_resumes_exactly_and_opens_in_transformers(
    kiln, fields, shard, device, tmp_path
):
    flags = ["--model", f"{SHAPE},{fields}", "--data", shard, "--val", shard, "--seq", 16]
    flags += ["--optimizer", "muon", "--steps", 6, "--save-every", 3, "--dropout", 0.1]
    result = kiln.json("train", *flags, "--device", device, "--out", tmp_path / "run")
    last = Path(result["model"])
    assert loss_in_kiln(kiln, last, shard) == loss_in_transformers(last)
    last.rename(tmp_path / "whole")
    kiln.run("train", "--resume", "--out", tmp_path / "run")
    for name in ("model.safetensors", "optimizer.safetensors", "config.json"):
        assert (last / name).read_bytes() == (tmp_path / "whole" / name).read_bytes(), name
    kiln.run("report", tmp_path / "run", "--out", tmp_path / "run.html")
    assert fields.split(",")[0] in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize(
    ("fields", "optimizer"),
    [
        ("arch=qwen3,tied=false", "adamw"),
        ("arch=qwen3,tied=false", "muon"),
        ("arch=qwen3_5,attention_interval=2", "muon"),
        ("arch=gpt_oss", "muon"),
        ("arch=gemma4,window=9,layer_input_size=8", "adamw"),
    ],
)
def test_three_ranks_train_as_one_does(kiln, shard, fields, optimizer, tmp_path):
    flags = ["--model", f"{SHAPE},{fields}", "--data", shard, "--val", shard]
    flags += ["--seq", 16, "--batch", 1, "--tokens-per-step", 48, "--steps", 3, "--device", "cpu"]
    flags += ["--optimizer", optimizer]
    one = kiln.json("train", *flags, "--out", tmp_path / "one")
    three = kiln.json("train", *flags, "--gpus", 3, "--out", tmp_path / "three")
    # Only the order of three sums differs. The first moment is linear in those.
    moments = [load_file(Path(run["model"]) / "optimizer.safetensors") for run in (one, three)]
    for name, wanted in moments[0].items():
        assert (moments[1][name] - wanted).norm() <= 2**-12 * wanted.norm(), name
    assert loss_in_kiln(kiln, three["model"], shard) == pytest.approx(
        loss_in_kiln(kiln, one["model"], shard), rel=2**-18
    )


def test_a_bare_config_gives_fresh_weights_whatever_the_case_of_its_ending(kiln, tmp_path):
    config = copy.deepcopy(CONFIGS["llama"])
    config.initializer_range = 0.05
    config.to_json_file(tmp_path / "small.JSON")
    kiln.run("convert", "--model", tmp_path / "small.JSON", "--to", "hf", "--out", tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.config.rope_parameters == LLAMA3
    embedding = model.model.embed_tokens.weight
    assert embedding.std().item() == pytest.approx(0.05, rel=5 / math.sqrt(2 * embedding.numel()))


OLD_LLAMA3 = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
OLD_YARN = {key: value for key, value in YARN.items() if key != "rope_theta"}
OLD_GEMMA3 = {"sliding_window_pattern": 2, "rope_theta": 700.0, "rope_local_base_freq": 50.0}
OLD_GEMMA3["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
OLD_GEMMA4 = {"global_head_dim": 128, "num_global_key_value_heads": 1}
NO_LAYER_TYPES = {"layer_types": None, "rope_parameters": None}
GPT2 = oracle.gpt2_config(2, 2, 32, 128, 331)


@pytest.mark.parametrize(
    ("config", "drop", "fields"),
    [
        ("llama", ["rope_parameters"], {"rope_theta": 500.0, "rope_scaling": OLD_LLAMA3}),
        ("llama", ["rope_parameters"], {"rope_scaling": {"type": "linear", "factor": 2}}),
        ("llama", [], {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "truncate": False}}),
        ("llama", ["rope_parameters", "rms_norm_eps", "head_dim", "hidden_act"], {}),
        ("mistral", ["sliding_window", "tie_word_embeddings"], {}),
        ("llama", [], {"rope_parameters": rope("proportional", partial_rotary_factor=0.5)}),
        ("mistral", [], {"sliding_window": None}),
        ("qwen2", ["layer_types"], {}),
        ("qwen2", ["layer_types", "use_sliding_window"], {}),
        ("qwen3", ["head_dim"], {}),
        ("smollm3", ["no_rope_layers", "rope_parameters", "tie_word_embeddings"], {}),
        ("granite", ["attention_multiplier", "logits_scaling", "residual_multiplier"], {}),
        ("phi3", ["rope_parameters", "partial_rotary_factor", "sliding_window"], {}),
        ("olmo3", ["rope_parameters", "layer_types"], {"rope_scaling": OLD_YARN}),
        ("qwen3_5", ["rope_parameters", "partial_rotary_factor", "head_dim"], {}),
        ("qwen3_5", ["layer_types"], {"full_attention_interval": 2, "rope_parameters": YARN}),
        ("gemma3", ["layer_types", "rope_parameters"], OLD_GEMMA3),
        ("gemma3", ["rope_parameters", "sliding_window"], {"query_pre_attn_scalar": 168}),
        ("gemma4", ["per_layer_config", "rope_parameters"], {}),
        ("gemma4_unified", ["per_layer_config", "layer_types"], OLD_GEMMA4),
        ("qwen3_moe", ["num_local_experts", "norm_topk_prob"], {"num_experts": 8}),
        ("qwen3_moe", ["mlp_only_layers"], {"decoder_sparse_step": 2, "norm_topk_prob": True}),
        ("gpt_oss", ["rope_parameters", "layer_types", "swiglu_limit", "num_experts_per_tok"], {}),
        ("gpt2", ["n_embd", "n_layer"], {"hidden_size": 32, "num_hidden_layers": 2}),
        ("gpt2", ["activation_function"], {"layer_norm_epsilon": 1e-3}),
    ],
)
def test_defaults_aliases_and_older_spellings(kiln, shard, tmp_path, config, drop, fields):
    saved(CONFIGS.get(config, GPT2), tmp_path, drop, **fields)
    assert loss_in_kiln(kiln, tmp_path, shard) == loss_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "gemma2"}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "rope_parameters"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        (
            {"model_type": "olmo3", "rope_scaling": {"full_attention": YARN}} | NO_LAYER_TYPES,
            "rope_scaling",
        ),
        ({"is_causal": False}, "is_causal"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps"),
    ],
)
def test_other_arithmetic_is_refused_before_any_weights_are_needed(kiln, tmp_path, fields, named):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen2"].to_dict() | fields))
    assert named in kiln.run("generate", "--model", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_5", {"linear_conv_kernel_dim": 3}),
        ("qwen3_5", {"layer_types": ["full_attention", "linear_attention"]}),
        ("gemma3", {"hidden_activation": "gelu"}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"vocab_size_per_layer_input": 300}),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 64}}}),
        ("gemma4", {"per_layer_config": {"4": {"intermediate_size": 8}}}),
    ],
)
def test_a_familys_other_arithmetic_is_refused_by_its_field(kiln, tmp_path, family, fields):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[family].to_dict() | fields))
    assert next(iter(fields)) in kiln.run("generate", "--model", tmp_path, status=2).stderr


@pytest.mark.parametrize("config", [GPT2, CONFIGS["llama"]], ids=["gpt2", "llama"])
def test_a_stored_head_counts_whatever_the_config_says(kiln, shard, tmp_path, config):
    model = saved(config, tmp_path)
    embedding = model.get_input_embeddings().weight.detach()
    change_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": embedding.clone()})
    assert "differs" not in kiln.run("eval", "--model", tmp_path, "--data", shard).stderr
    assert loss_in_kiln(kiln, tmp_path, shard) == loss_in_transformers(model)

    model.lm_head.weight = torch.nn.Parameter(embedding.flip(0))
    change_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": embedding.flip(0)})
    assert "lm_head.weight differs" in kiln.run("eval", "--model", tmp_path, "--data", shard).stderr
    assert loss_in_kiln(kiln, tmp_path, shard) == loss_in_transformers(model)
    kiln.run("convert", "--model", tmp_path, "--to", "hf", "--out", tmp_path / "out")
    assert loss_in_kiln(kiln, tmp_path, shard) == loss_in_transformers(tmp_path / "out")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp"),
    ],
)
def test_the_names_that_training_tools_leave(kiln, shard, tmp_path, rename):
    model = saved(CONFIGS["mistral"], tmp_path)
    change_tensors(tmp_path, lambda tensors: {rename(name): t for name, t in tensors.items()})
    assert loss_in_kiln(kiln, tmp_path, shard) == loss_in_transformers(model)


def test_a_tensor_that_the_config_leaves_out_is_not_dropped(kiln, tmp_path):
    saved(CONFIGS["llama-biases"], tmp_path, mlp_bias=False)
    assert "mlp.down_proj.bias" in kiln.run("generate", "--model", tmp_path, status=2).stderr


def test_llmc_files_are_refused_for_other_families(kiln, tmp_path):
    flags = ["--model", f"{SHAPE},arch=llama", "--to", "llmc-fp32", "--out", tmp_path / "out.bin"]
    assert "only plain GPT-2" in kiln.run("convert", *flags, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_fine_tune_keeps_the_configs_other_fields(kiln, shard, tmp_path):
    saved(GPT2, tmp_path / "in", task_specific_params={"note": "kept"}, attn_pdrop=0.25)
    flags = ["--data", shard, "--val", shard, "--seq", 16, "--device", "cpu"]
    kiln.run("train", "--model", tmp_path / "in", *flags, "--steps", 1, "--out", tmp_path / "run")
    result = kiln.json("train", "--resume", "--steps", 2, "--out", tmp_path / "run")
    config = AutoModelForCausalLM.from_pretrained(result["model"]).config
    assert (config.resid_pdrop, config.attn_pdrop) == (0, 0.25)
    assert config.task_specific_params == {"note": "kept"}


@pytest.mark.heavy
def test_rows_of_32768_tokens_train_and_a_long_context_takes_no_cache(kiln, device, tmp_path):
    shape = "arch=mistral,layers=1,heads=2,kv_heads=1,channels=16,window=64,context=16000000"
    (tmp_path / "data.txt").write_text("the kiln is hot. " * 2200)
    flags = ["--data", tmp_path / "data.txt", "--seq", 32768, "--batch", 1, "--steps", 2]
    flags += ["--val-tokens", 16, "--device", device, "--out", tmp_path / "run"]
    assert kiln.json("train", "--model", shape, *flags)["loss"] < math.log(257)
    # A cache for the whole context would take 1 GB.
    assert kiln.peak_bytes("generate", "--model", tmp_path / "run", "--device", "cpu") < 500e6


SMOLLM = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.heavy
def test_smollm2_gives_transformers_loss_and_greedy_text(kiln, download, tmp_path):
    folder = download(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = "The kiln was so hot that the potter"
    ids = AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt").input_ids
    wanted = model.generate(ids, max_new_tokens=16, do_sample=False)
    flags = ["--model", folder, "--device", "cpu"]
    ours = kiln.json("generate", *flags, "--prompt", prompt, "--temperature", 0, "--max-tokens", 16)
    assert ours["tokens"] == wanted[0, ids.shape[1] :].tolist()

    shard = tmp_path / "shard.bin"
    shard.write_bytes(header(20240520, 1, wanted.numel()) + oracle.raw(wanted, torch.uint16))
    loss = kiln.json("eval", *flags, "--data", shard, "--seq", wanted.numel())["loss"]
    with torch.no_grad():
        logits = model(wanted).logits[0, :-1].double()
    # Each side's logits, of up to 32, carry the roundings of 30 layers of sums of 1536 terms.
    tolerance = 32 * 2**-24 * math.sqrt(2 * 30 * 1536)
    exact = torch.nn.functional.cross_entropy(logits, wanted[0, 1:]).item()
    assert loss == pytest.approx(exact, abs=tolerance)
