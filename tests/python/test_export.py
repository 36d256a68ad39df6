"""What people publish: 4-bit GGUF files, adapters alone, and model cards."""

import json
import subprocess

import llama_cpp
import oracle
import pytest
import torch
from families import sizes
from files import ORDERS, metrics_of, write_csv
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from test_gguf import MODELS, SMOLLM, export
from transformers import AutoModelForCausalLM, LlamaConfig

IDS = list(b"A kiln is an oven")
PAIRS = ["--prompt-field", "Mail", "--completion-field", "Ticket", "--sample-tokens", 0]


@pytest.mark.parametrize("channels", [256, 96], ids=["q4_k-and-q6_k", "q5_0-and-q8_0"])
def test_four_bits_lose_no_more_than_llama_cpps_own(kiln, channels, tmp_path):
    """llama.cpp turns each file back into fp32, so it alone judges the blocks' layout."""
    model = oracle.random_model(LlamaConfig(**sizes(2, 1, channels, channels, layers=2)))
    model.save_pretrained(tmp_path / "model")

    def quantize(source, name, dtype):
        command = [
            llama_cpp.program("llama-quantize"),
            "--allow-requantize",
            source,
            tmp_path / name,
            dtype,
            "1",
        ]
        subprocess.run(command, check=True, capture_output=True)
        return tmp_path / name

    def values(file):
        """The last tensors of the file in fp32, which are all but the first few."""
        data = quantize(file, "wide.gguf", "F32").read_bytes()
        return torch.frombuffer(
            bytearray(data[-4 * model.num_parameters() // 128 * 128 :]), dtype=torch.float32
        )

    flags = ["--tokenizer", "bytes", "--json", "--dtype"]
    exact = export(kiln, tmp_path / "model", tmp_path, *flags, "f32")[1].rename(
        tmp_path / "exact.gguf"
    )
    done, own = export(kiln, tmp_path / "model", tmp_path, *flags, "q4_k_m")
    theirs = quantize(exact, "theirs.gguf", "Q4_K_M")
    assert own.stat().st_size == pytest.approx(theirs.stat().st_size, rel=0.01)
    assert (values(own) - values(exact)).norm() < 1.02 * (values(theirs) - values(exact)).norm()
    assert 0 < json.loads(done.stdout)["kl_divergence"] < 1


@pytest.mark.heavy
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_puts_an_adapter_on_its_base(kiln, name, tmp_path):
    base = oracle.random_model(MODELS[name])
    base.save_pretrained(tmp_path / "base")
    flags = [
        "--data",
        write_csv(tmp_path / "a.csv", ORDERS),
        *PAIRS,
        "--tokenizer",
        "bytes",
        "--val",
        "none",
    ]
    flags += ["--lora", 4, "--rslora", "--steps", 2, "--lr", 0.02, "--seq", 32, "--device", "cpu"]
    kiln.run("train", "--model", tmp_path / "base", *flags, "--out", tmp_path / "run")
    convert = ["convert", "--model", tmp_path / "run", "--dtype", "f32", "--to"]
    kiln.run(*convert, "gguf-adapter", "--out", tmp_path / "adapter.gguf")
    kiln.run(*convert, "hf", "--out", tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    _, file = export(kiln, tmp_path / "base", tmp_path, "--dtype", "f32", "--tokenizer", "bytes")
    with llama_cpp.serving(file, adapter=tmp_path / "adapter.gguf") as server:
        # GGML takes GELU from a table in fp16.
        limit = 2**-10 if name.startswith(("gpt2", "gemma")) else 2**-14
        assert llama_cpp.next_token_error(server, merged, IDS) < limit
    before, after = (model.eval()(torch.tensor([IDS])).logits[0, -1] for model in (base, merged))
    assert (after - before).std() > 0.05 * before.std()


@pytest.mark.heavy
def test_an_adapter_alone_has_a_card_with_nothing_private(kiln, download, tmp_path):
    download(SMOLLM)
    flags = ["--data", write_csv(tmp_path / "secret.csv", ORDERS), *PAIRS, "--system", "A secret."]
    flags += ["--lora", 2, "--steps", 1, "--seq", 64, "--out", tmp_path / "run"]
    checkpoint = kiln.json("train", "--model", SMOLLM, *flags, env={})["model"]
    out = tmp_path / "adapter"
    kiln.run("convert", "--model", tmp_path / "run", "--to", "peft", "--out", out, env={})
    assert not {"optimizer.safetensors", "training_state.json"} & {
        file.name for file in out.iterdir()
    }
    assert not any(b"secret" in file.read_bytes() for file in out.glob("[Ra]*"))
    assert not any(bytes(tmp_path) in file.read_bytes() for file in out.iterdir())
    card = ModelCard.load(out / "README.md")
    assert (card.data.base_model, card.data.library_name) == (SMOLLM, "peft")
    assert f"| Loss | {metrics_of(tmp_path / 'run')[0]['val_loss']:.4f} |" in card.text
    wanted = load_file(f"{checkpoint}/adapter_model.safetensors")
    loaded = AutoPeftModelForCausalLM.from_pretrained(out).state_dict()
    for key, tensor in wanted.items():
        assert torch.equal(loaded[key.replace(".weight", ".default.weight")], tensor)


def test_an_adapter_that_trains_embeddings_is_no_gguf_adapter(kiln, clerk, tmp_path):
    flags = ["--data", write_csv(tmp_path / "a.csv", ORDERS), *PAIRS, "--lora", 2, "--steps", 1]
    kiln.run("train", "--model", clerk, *flags, "--train-embeddings", "--out", tmp_path / "run")
    convert = ["convert", "--model", tmp_path / "run", "--out", tmp_path / "out", "--to"]
    assert "--to gguf merges it" in kiln.run(*convert, "gguf-adapter", status=2).stderr
    assert "belongs to a run" in kiln.run(*convert, "peft").stderr
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.base_model is None
    same = ["--data", tmp_path / "a.csv", *PAIRS[:4]]
    assert kiln.json("eval", "--model", tmp_path / "out", *same) == kiln.json(
        "eval", "--model", tmp_path / "run", *same
    )
