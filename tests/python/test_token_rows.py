"""Rows of the embedding and the head under LoRA, against Transformers with PEFT."""

import json
from pathlib import Path

import pytest
import torch
from chats import chat
from files import write_json_lines
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from test_lora import (
    VOCAB,
    examples_of,
    loss_in_kiln,
    loss_in_peft,
    resumes_exactly,
    ten_steps_in_peft,
    trained,
    write_base,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

MARKERS = ["<|im_start|>", "<|im_end|>"]
ROWS = [VOCAB - 2, VOCAB - 1]
# The head is tied in the Llama, and not in the Qwen2.
FAMILIES = ["llama", "qwen2"]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    records = [chat(f"What is {i}?", "It is a number.") for i in range(12)]
    return write_json_lines(tmp_path_factory.mktemp("data") / "chats.jsonl", records)


def untrained_base(folder, family):
    """As pretraining leaves tokens that never occur: a head's rows alike, an embedding's tiny."""
    tensors = load_file(write_base(folder, family) / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    embedding[-2:] *= 1e-3
    head = tensors.get("lm_head.weight", embedding)
    head[-2:] = head[:-2].mean(0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_model_that_knows_its_tokens_trains_no_rows(kiln, chats, tmp_path):
    run = trained(kiln, write_base(tmp_path / "base"), chats, tmp_path / "run", "--lora", 2)
    config = json.loads((Path(run["model"]) / "adapter_config.json").read_text())
    assert "trainable_token_indices" not in config


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_with_an_untrained_stop_token_learns_to_stop(kiln, chats, family, tmp_path):
    base = untrained_base(tmp_path / "base", family)
    flags = ["--lora", 4, "--steps", 40, "--lr", 1e-2, "--save-every", 37]
    plan = trained(kiln, base, chats, tmp_path / "run", *flags, "--dry-run")
    assert plan["trained_tokens"] == MARKERS
    run = trained(kiln, base, chats, tmp_path / "run", *flags)
    tensors = load_file(Path(run["model"]) / "adapter_model.safetensors")
    rows = [len(tensor) for name, tensor in tensors.items() if ".lora_" not in name]
    assert rows == [2] * (1 if family == "llama" else 2)
    resumes_exactly(kiln, run)
    assert run["val_loss"] == loss_in_peft(kiln, run["model"], chats)
    assert loss_in_kiln(kiln, run["model"], chats) == loss_in_peft(kiln, run["model"], chats)

    kiln.run("convert", "--model", run["model"], "--to", "hf", "--out", tmp_path / "merged")
    ids = torch.tensor([examples_of(kiln, base, chats)[1]["ids"]])
    wanted = AutoPeftModelForCausalLM.from_pretrained(run["model"])(ids).logits
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    torch.testing.assert_close(found, wanted)
    # With --precision bf16 the adapter is not merged.
    for model, flags in [(tmp_path / "merged", []), (run["model"], ["--precision", "bf16"])]:
        flags += ["--chat", "--prompt", "What is 3?", "--temperature", 0, "--device", "cpu"]
        answer = kiln.run("generate", "--model", model, *flags, "--max-tokens", 30).stdout
        assert answer == "It is a number.\n"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_rows_gradients_and_ten_steps_are_pefts(kiln, chats, family, device, tmp_path):
    base = untrained_base(tmp_path / "base", family)
    ids = [ROWS[1], 5, ROWS[0]]
    indices = ids if family == "llama" else {"embed_tokens": ids, "lm_head": ids}
    adapter = by_peft(base, tmp_path / "adapter", trainable_token_indices=indices)[0]
    flags = ["--lora", 4, "--steps", 10, "--batch", 2, "--tokens-per-step", 12 * 128, "--clip", 0]
    flags += ["--lr", 1e-3, "--warmup", 0, "--schedule", "constant", "--save-every", 1, "--keep", 0]
    last = trained(kiln, adapter, chats, tmp_path / "run", *flags, device=device)["model"]
    rows = load_file(Path(last) / "adapter_model.safetensors")
    rows = {name: tensor for name, tensor in rows.items() if ".lora_" not in name}
    moments = load_file(tmp_path / "run" / "step_00000001" / "optimizer.safetensors")
    # After one step, AdamW's first moment is (1 − β₁) times the gradient.
    grads = {name: moments["m." + name.split("model.")[-1]] / 0.1 for name in rows}

    examples = examples_of(kiln, base, chats)
    exact = ten_steps_in_peft(base, adapter, examples, torch.float64, "cpu")
    # The limits are those of test_agreement.py.
    dtype, factor = (torch.float32, 10) if device == "cpu" else (torch.bfloat16, 2)
    theirs = ten_steps_in_peft(base, adapter, examples, dtype, device)
    assert rows.keys() == {name for name in exact["grads"] if ".lora_" not in name}

    def error(tensors, kind):
        parts = [tensors[name].cpu().double() - exact[kind][name] for name in rows]
        return torch.cat(parts).norm().item()

    for kind, ours in {"grads": grads, "trained": rows}.items():
        assert error(ours, kind) <= factor * error(theirs[kind], kind), kind


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("device", "form"),
    [
        ("cpu", "--quantize=nf4"),
        ("cpu", "--gpus=2"),
        pytest.param("cuda", "--precision=bf16", marks=pytest.mark.gpu),
        pytest.param("cuda", "--precision=fp8", marks=pytest.mark.gpu),
        pytest.param("cuda", "--quantize=nf4", marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
def test_rows_learn_and_resume_in_each_form_of_run(kiln, chats, family, form, device, tmp_path):
    base = untrained_base(tmp_path / "base", family)
    flags = [form, "--lora", 16, "--steps", 40, "--lr", 1e-2, "--save-every", 37]
    run = trained(kiln, base, chats, tmp_path / "run", *flags, device=device)
    flags = ["--chat", "--prompt", "What is 3?", "--temperature", 0, "--device", device]
    answer = kiln.run("generate", "--model", run["model"], *flags, "--max-tokens", 30).stdout
    assert answer == "It is a number.\n"
    if form != "--gpus=2":
        resumes_exactly(kiln, run)


def test_text_with_a_template_in_it_trains_its_tokens_too(kiln, tmp_path):
    base = untrained_base(tmp_path / "base", "llama")
    data = write_json_lines(tmp_path / "a.jsonl", [{"text": "It is.<|im_end|>"}] * 99)
    flags = ["--lora", 2, "--special-tokens", "--dry-run"]
    assert trained(kiln, base, data, tmp_path / "run", *flags)["trained_tokens"] == MARKERS[1:]


@pytest.mark.parametrize(("count", "whole_tables"), [(64, False), (65, True)])
def test_tokens_that_the_user_added_train(kiln, chats, count, whole_tables, tmp_path):
    base = write_base(tmp_path / "base", "qwen2")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<new{i}>" for i in range(VOCAB + count - len(tokenizer))])
    tokenizer.save_pretrained(tmp_path / "tokens")
    flags = ["--lora", 2, "--steps", 2, "--save-every", 1, "--tokenizer", tmp_path / "tokens"]
    run = trained(kiln, base, chats, tmp_path / "run", *flags)
    config = json.loads((Path(run["model"]) / "adapter_config.json").read_text())
    assert bool(config["modules_to_save"]) == whole_tables
    assert run["val_loss"] == loss_in_peft(kiln, run["model"], chats)
    resumes_exactly(kiln, run)


def by_peft(base, folder, vocab=None, saves_tables="auto", **options):
    """Returns the folder and the model, with noise on all that trains."""
    model = AutoModelForCausalLM.from_pretrained(base)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | options
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=saves_tables)
    return folder, model.eval()


BOTH = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "on the head": {"target_modules": ["q_proj", "lm_head"]},
    "on the head alone": {"target_modules": ["lm_head"], "saves_tables": False},
    "on the embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "on both, resized": {"target_modules": ["q_proj", *BOTH], "vocab": VOCAB + 3},
    "on both, kept tied": {"target_modules": ["q_proj", *BOTH], "ensure_weight_tying": True},
    "resized": {"vocab": VOCAB + 3},
    "whole tables, resized": {"modules_to_save": BOTH, "vocab": VOCAB + 3},
    "whole tables, kept tied": {"modules_to_save": BOTH, "ensure_weight_tying": True},
    "whole tables, shrunk": {"modules_to_save": BOTH, "vocab": VOCAB, "spare_rows": 9},
    "rows": {"trainable_token_indices": [7, 3]},
    "rows, resized": {"trainable_token_indices": [VOCAB + 1], "vocab": VOCAB + 3},
    "many rows": {"trainable_token_indices": list(range(70))},
    "other rows in the head": {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [7]}},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ADAPTERS)
def test_pefts_changes_to_the_tables_give_its_logits(kiln, family, kind, tmp_path):
    base, options = write_base(tmp_path / "base", family), dict(ADAPTERS[kind])
    if spare_rows := options.pop("spare_rows", 0):
        padded = AutoModelForCausalLM.from_pretrained(base)
        padded.resize_token_embeddings(VOCAB + spare_rows, mean_resizing=False)
        padded.save_pretrained(base)
    adapter, model = by_peft(base, tmp_path / "adapter", **options)
    kiln.run("convert", "--model", adapter, "--to", "hf", "--out", tmp_path / "merged")
    ids = torch.tensor([[3, 7, 20, 500, options.get("vocab", VOCAB) - 2, 1]])
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    torch.testing.assert_close(found, model(ids).logits)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["on the head", "rows"])
@pytest.mark.parametrize("flags", [[], ["--train-embeddings"]])
def test_training_goes_on_from_such_an_adapter(kiln, chats, kind, flags, tmp_path):
    adapter = by_peft(untrained_base(tmp_path / "base", "llama"), tmp_path / "a", **ADAPTERS[kind])
    flags = [*flags, "--lora", 4, "--steps", 1, "--lr", 0]
    run = trained(kiln, adapter[0], chats, tmp_path / "run", *flags)
    assert loss_in_kiln(kiln, adapter[0], chats) == loss_in_peft(kiln, run["model"], chats)


@pytest.mark.parametrize(
    ("indices", "phrase"),
    [
        ([3, 3], "an id twice"),
        ([3, -1], "trainable_token_indices"),
        ([3, 10**6], "which its base lacks"),
        ([3], "trainable_tokens_delta"),
        ({"norm": [3, 7]}, "norm"),
        (None, "trainable_tokens_delta"),
    ],
)
def test_indices_that_do_not_fit_are_refused(kiln, indices, phrase, tmp_path):
    adapter = by_peft(write_base(tmp_path / "base"), tmp_path / "a", **ADAPTERS["rows"])[0]
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(config | {"trainable_token_indices": indices})
    )
    assert phrase in kiln.run("generate", "--model", adapter, status=2).stderr
