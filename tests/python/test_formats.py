"""Files that PyTorch's side wrote are read, and files that kiln wrote open in Transformers."""

import json
import math

import oracle
import pytest
import torch
from files import header
from safetensors.torch import save_file
from transformers import AutoTokenizer, GPT2LMHeadModel


@pytest.fixture(scope="module")
def model():
    return oracle.make_model(2, 2, 128, 32, 331).eval()


@pytest.fixture
def model_file(model, tmp_path):
    path = tmp_path / "model.bin"
    path.write_bytes(oracle.llmc_model(model, 3))
    return path


def random_ids(*shape):
    return torch.randint(331, shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("version", [1, 3, 5])
def test_llmc_models_convert_to_transformers(kiln, model, tmp_path, version):
    (tmp_path / "in.bin").write_bytes(oracle.llmc_model(model, version))
    kiln.run("convert", "--model", tmp_path / "in.bin", "--to", "hf", "--out", tmp_path / "hf")
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "hf").state_dict()
    for name, value in model.state_dict().items():
        assert torch.equal(loaded[name], value.bfloat16().float() if version == 5 else value), name


@pytest.mark.parametrize(("to", "version"), [("llmc-fp32", 3), ("llmc-bf16", 5)])
def test_transformers_models_convert_to_llmc(kiln, model, tmp_path, to, version):
    model.save_pretrained(tmp_path / "hf")
    kiln.run("convert", "--model", tmp_path / "hf", "--to", to, "--out", tmp_path / "out.bin")
    assert (tmp_path / "out.bin").read_bytes() == oracle.llmc_model(model, version)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["one file", "several files", "no prefix"])
def test_each_kind_of_safetensors_folder_loads(kiln, tmp_path, dtype, layout):
    model = oracle.make_model(2, 2, 32, 16, 256)  # A vocabulary that needs no padding.
    model.transformer.wte.weight.data[0, :3] = torch.tensor([3e-7, -6e-5, 6e4])
    model.to(dtype).save_pretrained(
        tmp_path / "in", max_shard_size="20KB" if layout == "several files" else "1GB"
    )
    if layout == "no prefix":
        buffers = {"h.0.attn.bias": torch.ones(1, 1, 16, 16, dtype=torch.bool)}
        save_file(model.transformer.state_dict() | buffers, tmp_path / "in" / "model.safetensors")
    kiln.run("convert", "--model", tmp_path / "in", "--to", "hf", "--out", tmp_path / "out")
    ids = torch.arange(16)[None]
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert loaded.dtype == dtype
    assert torch.equal(loaded.float()(ids).logits, model.float().eval()(ids).logits)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("activation_function", "gelu"),
        ("model_type", "gpt_neo"),
        ("scale_attn_by_inverse_layer_idx", True),
        ("n_layer", 1),
        ("n_embd", 2**70),
    ],
)
def test_other_arithmetic_is_refused_by_field(kiln, model, tmp_path, field, value):
    model.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    assert f"{field} is" in kiln.run("generate", "--model", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("fields", "tensor"),
    [({"tie_word_embeddings": False}, "lm_head.weight"), ({"n_inner": 100}, "mlp.c_fc.weight")],
)
def test_a_config_that_belies_the_weights_names_the_tensor(kiln, model, tmp_path, fields, tensor):
    model.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    assert tensor in kiln.run("generate", "--model", tmp_path, status=2).stderr


@pytest.mark.parametrize("batch", [1, 3])
def test_eval_scores_each_token_once(kiln, model, model_file, tmp_path, device, batch):
    ids = random_ids(100)
    shard = tmp_path / "shard.bin"
    shard.write_bytes(header(20240520, 1, len(ids)) + oracle.raw(ids, torch.int16))
    with torch.no_grad():
        logits = torch.cat([model(window[None]).logits[0] for window in ids[:-1].split(13)])
    loss = torch.nn.functional.cross_entropy(logits.double(), ids[1:]).item()
    flags = ["--seq", 13, "--batch", batch, "--device", device, "--precision", "fp32"]
    result = kiln.json("eval", "--model", model_file, "--data", shard, *flags)
    assert result["tokens"] == 99
    assert result["loss"] == pytest.approx(loss, rel=8 * 2**-24)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))


def test_a_run_opens_in_transformers_with_its_tokenizer(kiln, tmp_path):
    text = "Grüße, 世界! The kiln is hot.\n" * 3
    (tmp_path / "val.txt").write_text(text, encoding="utf-8")
    (tmp_path / "data.txt").write_text(text * 20, encoding="utf-8")
    result = kiln.json(
        *["train", "--model", "layers=1,heads=2,channels=32,context=128", "--device", "cpu"],
        *["--data", tmp_path / "data.txt", "--val", tmp_path / "val.txt"],
        *["--steps", 5, "--out", tmp_path / "run"],
    )
    tokenizer = AutoTokenizer.from_pretrained(result["model"])
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == [256, *text.encode()]
    assert tokenizer.decode(ids[0, 1:]) == text
    loss = GPT2LMHeadModel.from_pretrained(result["model"])(ids, labels=ids).loss.item()
    assert result["val_loss"] == pytest.approx(loss, rel=8 * 2**-24)


def failures(result):
    return [(check["layer"], check["kernel"]) for check in result["checks"] if not check["passed"]]


def test_verify_reads_pytorchs_activations(kiln, model, model_file, tmp_path, device):
    path = tmp_path / "activations.bin"
    good = oracle.activations(model, random_ids(2, 16))
    flags = ["verify", "--model", model_file, "--activations", path, "--device", device]
    path.write_bytes(good)
    assert len(kiln.json(*flags)["checks"]) == 22
    path.write_bytes(good[:-4] + oracle.raw(torch.tensor(math.nan)))
    assert failures(kiln.json(*flags, status=1)) == [(None, "layernorm")]


@pytest.mark.parametrize("version", [1, 2])
def test_verify_reads_llmcs_debug_state(kiln, model, model_file, tmp_path, device, version):
    path = tmp_path / "debug_state.bin"
    ids = random_ids(2, 17)
    good = oracle.debug_state(model, ids[:, :-1], ids[:, 1:], version)
    flags = ["verify", "--model", model_file, "--debug-state", path, "--device", device]
    path.write_bytes(good)
    assert len(kiln.json(*flags)["checks"]) == 2 + 4 + 2 * 12
    path.write_bytes(good[:-4] + oracle.raw(torch.tensor(1.0)))
    assert failures(kiln.json(*flags, status=1)) == [(None, "gradient of ln_f.bias")]
    path.write_bytes(good[:-4])
    message = kiln.run(*flags, status=2).stderr
    assert f"expected {len(good)} bytes, found {len(good) - 4}" in message


def test_verify_sees_a_wrong_gradient_however_small(kiln, tmp_path):
    model = oracle.make_model(1, 2, 128, 32, 331).eval()
    with torch.no_grad():
        model.transformer.ln_f.weight *= 1e-6  # All gradients before it are then far below 1e-6.
    (tmp_path / "model.bin").write_bytes(oracle.llmc_model(model, 3))
    model.transformer.wpe.weight.register_hook(lambda gradient: -gradient)
    ids = random_ids(2, 17)
    (tmp_path / "state.bin").write_bytes(oracle.debug_state(model, ids[:, :-1], ids[:, 1:]))
    flags = ["--model", tmp_path / "model.bin", "--debug-state", tmp_path / "state.bin"]
    found = kiln.json("verify", *flags, "--device", "cpu", status=1)
    assert failures(found) == [(None, "gradient of wpe.weight")]
