"""A model that is opened or converted keeps its dtype, context, tokenizer and base."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

WORDS = Path(__file__).parents[1] / "fixtures" / "words.txt"
SHAPE = "arch=llama,layers=1,heads=2,channels=16,context=16"
DATA = ["--data", WORDS, "--sample-tokens", 0, "--device", "cpu"]
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def convert(kiln, tmp_path):
    def to_folder(model, name, *flags):
        kiln.run("convert", "--model", model, "--to", "hf", "--out", tmp_path / name, *flags)
        return tmp_path / name

    return to_folder


@pytest.fixture
def model(convert):
    return convert(SHAPE, "model", "--tokenizer", "bytes")


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_a_model_its_fine_tune_and_its_adapter_keep_their_dtype(
    kiln, convert, model, tmp_path, name, dtype
):
    def check(narrow, wide):
        assert {tensor.dtype for tensor in tensors_of(wide).values()} == {torch.float32}
        rounded = {key: tensor.to(dtype) for key, tensor in tensors_of(wide).items()}
        torch.testing.assert_close(tensors_of(narrow), rounded, rtol=0, atol=0)
        assert config_of(narrow) | {"dtype": "float32", "torch_dtype": "float32"} == config_of(wide)
        assert getattr(torch, config_of(narrow)["dtype"]) == dtype

    half = convert(model, "half", "--dtype", name)
    check(half, model)
    edit(half / "config.json", dtype="float32", torch_dtype=None)  # The tensors decide.
    check(convert(half, "copy"), model)
    for run, flags in [("full", []), ("lora", ["--lora", 2])]:
        kiln.run("train", "--model", half, *DATA, *flags, "--steps", 1, "--out", tmp_path / run)
        kiln.run("train", "--resume", "--steps", 2, "--out", tmp_path / run)
        wide = convert(tmp_path / run, f"{run}32", "--dtype", "f32")
        check(convert(tmp_path / run, f"{run}16"), wide)
    assert config_of(convert(wide, "again"))["dtype"] == "float32"


def test_llmcs_files_keep_their_dtype_and_take_no_other(kiln, convert, tmp_path):
    flags = ["--model", "layers=1,heads=1,channels=8,vocab=9", "--out", tmp_path / "m.bin"]
    for to, dtype in [("llmc-bf16", "f16"), ("hf", "q8_0")]:
        assert (
            "needs --to"
            in kiln.run("convert", *flags, "--to", to, "--dtype", dtype, status=2).stderr
        )
    kiln.run("convert", *flags, "--to", "llmc-bf16")
    assert config_of(convert(tmp_path / "m.bin", "hf"))["dtype"] == "bfloat16"


@pytest.mark.parametrize(("written", "context"), [(16, 64), (20, 64), (100, 100)])
def test_yarn_extends_the_context(kiln, convert, model, written, context):
    edit(model / "config.json", rope_scaling=YARN, max_position_embeddings=written)
    assert config_of(convert(model, "copy"))["max_position_embeddings"] == context
    kiln.run("eval", "--model", model, "--data", WORDS, "--seq", context)


@pytest.mark.parametrize("flags", [[], ["--lora", 2]])
def test_a_run_whose_context_is_shorter_than_yarns_resumes(kiln, convert, tmp_path, flags):
    yarn = "rope_scaling=yarn,rope_factor=4,rope_original_context=16"
    shape = f"{SHAPE},{yarn},rope_slow_turns=1,rope_fast_turns=32"
    run = ["train", *DATA, "--resume", "--out", tmp_path / "run"]
    kiln.run(*run, "--model", shape, "--tokenizer", "bytes", *flags, "--steps", 1)
    # The shape as a folder has the longer context, and is the same base all the same.
    base = ["--model", convert(shape, "base", "--tokenizer", "bytes")] if flags else []
    assert kiln.json(*run, *base, "--steps", 2)["steps"] == 2
    assert kiln.json(*run, "--steps", 3)["steps"] == 3


def test_base_names_the_plain_model_for_an_adapter_on_a_4_bit_one(kiln, convert, model, tmp_path):
    flags = ["--model", model, *DATA, "--lora", 2, "--steps", 2, "--out", tmp_path / "run"]
    adapter = Path(kiln.json("train", *flags)["model"])
    wanted = tensors_of(convert(adapter, "wanted"))
    plain = shutil.copytree(model, tmp_path / "plain")
    edit(model / "config.json", quantization_config={"load_in_4bit": True})
    torch.testing.assert_close(
        tensors_of(convert(adapter, "m", "--base", plain)), wanted, rtol=0, atol=0
    )
    other = convert(SHAPE, "other", "--tokenizer", "bytes", "--seed", 1)
    for flags, phrase in [
        (["--model", adapter], "--base names"),
        (["--model", adapter, "--base", other], "has changed"),
        (["--model", plain, "--base", plain], "--base is for an adapter"),
    ]:
        done = kiln.run("convert", *flags, "--to", "hf", "--out", tmp_path / "x", status=2)
        assert phrase in done.stderr


def test_gguf_is_refused_as_such(kiln, model, tmp_path):
    (tmp_path / "files").mkdir()
    file = tmp_path / "files" / "m.gguf"
    kiln.run("convert", "--model", model, "--to", "gguf", "--out", file)
    for flags in ([file], [file.parent], [model, "--tokenizer", file]):
        assert f"{file} is in GGUF" in kiln.run("generate", "--model", *flags, status=2).stderr


def test_a_tokenizer_that_cannot_be_read_is_not_left_behind(kiln, convert, model, tmp_path):
    (model / "tokenizer.json").rename(model / "tekken.json")
    flags = ["--model", model, "--to", "hf", "--out", tmp_path / "copy"]
    assert "tekken.json" in kiln.run("convert", *flags, status=2).stderr
    assert (convert(model, "copy", "--tokenizer", "bytes") / "tokenizer.json").exists()


def test_a_model_with_no_tokenizer_keeps_its_special_ids(convert):
    model = convert(SHAPE + ",vocab=40", "model")
    edit(model / "config.json", bos_token_id=1, eos_token_id=[2, 3])
    generation = {"eos_token_id": [2, 3], "temperature": 0.5}
    (model / "generation_config.json").write_text(json.dumps(generation))
    copy = convert(model, "copy")
    assert config_of(copy) == config_of(model)
    assert json.loads((copy / "generation_config.json").read_text()) == generation
