"""LoRA and chats through the commands, against Transformers with PEFT."""

import json
import shutil
from pathlib import Path

import oracle
import pytest
import torch
from families import CONFIGS, MIXTURES, sizes, without_kinks
from files import metrics_of
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizer_families import family_json
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

FIXTURES = Path(__file__).parents[1] / "fixtures"
WORDS = (FIXTURES / "words.txt").read_text().split()
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB = 903  # The test tokenizer's, with the template's two tokens.
HYBRIDS = ("qwen3_5", "gemma3", "gemma4")  # Their layers are not all alike.
FAMILIES = {
    "gpt2": oracle.gpt2_config(2, 2, 64, 128, VOCAB),
    "qwen2": type(CONFIGS["qwen2"])(**sizes(2, 1, 128, 192) | {"vocab_size": VOCAB}),
    "llama": LlamaConfig(**sizes(2, 1, 128, 192) | {"vocab_size": VOCAB}, tie_word_embeddings=True),
} | {name: CONFIGS[name] for name in ("smollm3", "granite", "phi3", "olmo3", *HYBRIDS, *MIXTURES)}
ON_EXPERTS = {
    "r": 8,
    "target_modules": ["q_proj", "o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
# The mean of many fp32 losses, each of which is within a few roundings.
LOSS_TOLERANCE = 8 * 2**-24


def write_base(folder, family="llama", template=TEMPLATE, **changes):
    tokenizer = Tokenizer.from_str(family_json("gpt2"))
    config = FAMILIES[family].to_dict() | changes
    if template:
        tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    config["vocab_size"] = tokenizer.get_vocab_size()
    if "vocab_size_per_layer_input" in config:
        config["vocab_size_per_layer_input"] = config["vocab_size"]
    oracle.random_model(type(FAMILIES[family]).from_dict(config)).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": template})
    )
    return folder


def write_adapter(base, folder, **options):
    """By PEFT, with B not zero, so that each gradient and each option shows."""
    model = AutoModelForCausalLM.from_pretrained(base)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    options["fan_in_fan_out"] = model.config.model_type == "gpt2"
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    def turn(role, first, count):
        return {"role": role, "content": " ".join(WORDS[first : first + count])}

    def messages(i):
        roles = ["user", "assistant"] * (1 + i % 2)
        return [turn(role, 5 * i + j, 1 + (i + j) % 4) for j, role in enumerate(roles)]

    path = tmp_path_factory.mktemp("data") / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": messages(i)}) + "\n" for i in range(12)))
    return path


def examples_of(kiln, model, chats):
    return kiln.json("inspect", "--model", model, "--data", chats, "--limit", 99)["examples"]


def masked_loss(model, examples):
    """The mean over all scored tokens, with each example alone in its row."""
    losses = []
    for example in examples:
        ids, scored = torch.tensor(example["ids"]), torch.tensor(example["scored"]).bool()
        logits = model(ids[None, :-1].to(model.device)).logits[0].cpu()
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        losses.append(
            torch.nn.functional.cross_entropy(wide, ids[1:], reduction="none")[scored[1:]]
        )
    return torch.cat(losses).double().mean()


def loss_in_peft(kiln, adapter, chats, base=None):
    if base:
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    else:
        model = AutoPeftModelForCausalLM.from_pretrained(adapter)
    loss = masked_loss(
        oracle.with_its_limit(model).eval(), examples_of(kiln, adapter, chats)
    ).item()
    return pytest.approx(loss, rel=LOSS_TOLERANCE)


def loss_in_kiln(kiln, model, chats):
    return kiln.json("eval", "--model", model, "--data", chats, "--device", "cpu")["loss"]


def train(kiln, model, chats, out, *flags, device="cpu", **options):
    common = ["--data", chats, "--seq", 128, "--device", device, "--sample-tokens", 2, "--out", out]
    return kiln.run("train", "--model", model, *common, "--json", *flags, **options)


def trained(*args, **options):
    return json.loads(train(*args, **options).stdout)


def ten_steps_in_peft(base, adapter, examples, dtype, device):
    weights = torch.float64 if dtype == torch.float64 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(base, dtype=weights, **oracle.EAGER_EXPERTS)
    model = PeftModel.from_pretrained(oracle.with_its_limit(model), adapter, is_trainable=True)
    model.to(device)
    named = {
        name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad
    }
    optimizer = torch.optim.AdamW(named.values(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1)
    losses, grads = [], None
    for _ in range(10):
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            losses.append(masked_loss(model, examples))
        model.zero_grad()
        losses[-1].backward()
        grads = grads or {name: p.grad.clone() for name, p in named.items()}
        optimizer.step()
    return {"losses": {"": torch.stack(losses)}, "grads": grads, "trained": named}


def all_picked(config):
    picks = "top_k_experts" if hasattr(config, "top_k_experts") else "num_experts_per_tok"
    return {picks: getattr(config, "num_experts", None) or config.num_local_experts}


def moment_of(moments, name, parameter, family):
    """The optimizer's file names each stack of experts, and has B by expert, gates first."""
    key = "m." + name.split(".", 3)[3].replace("experts.lora", "experts.down_proj.lora")
    moment = moments[key.replace("experts.base_layer", "experts.gate_up_proj")]
    if moment.shape == parameter.shape:
        return moment
    moment = moment.view(-1, len(parameter), moment.shape[1]).permute(1, 2, 0).flatten(1)
    if "base_layer" in name and family == "gpt_oss":
        return torch.stack(moment.chunk(2), 1).flatten(0, 1)
    return moment


@pytest.mark.parametrize("family", FAMILIES)
def test_the_masked_loss_the_gradients_and_ten_steps_are_pefts(
    kiln, chats, family, device, tmp_path
):
    # bf16 tips a few near ties between experts, and then either side's error is luck: autocast's
    # own varies tenfold between draws. With all experts picked it is steady, and at its lowest.
    changes = all_picked(FAMILIES[family]) if family in MIXTURES and device != "cpu" else {}
    if family == "gpt_oss" and device == "cpu":
        changes = {"swiglu_limit": without_kinks(FAMILIES[family]).swiglu_limit}
    base = write_base(tmp_path / "base", family, **changes)
    options = (
        ON_EXPERTS if family in MIXTURES else {"exclude_modules": ["per_layer_model_projection"]}
    )
    adapter = write_adapter(base, tmp_path / "adapter", **options)
    # Each step takes all examples, in micro-batches with unequal numbers of scored tokens.
    flags = [
        "--lora",
        options.get("r", 4),
        "--steps",
        10,
        "--batch",
        2,
        "--tokens-per-step",
        12 * 128,
        "--clip",
        0,
    ]
    flags += ["--lr", 1e-3, "--warmup", 0, "--schedule", "constant", "--save-every", 1, "--keep", 0]
    last = trained(kiln, adapter, chats, tmp_path / "run", *flags, device=device)["model"]
    moments = load_file(tmp_path / "run" / "step_00000001" / "optimizer.safetensors")
    ours = {"trained": load_file(Path(last) / "adapter_model.safetensors")}
    # After one step, AdamW's first moment is (1 − β₁) times the gradient.
    ours["grads"] = {
        name: moment_of(moments, name, p, family) / 0.1 for name, p in ours["trained"].items()
    }
    losses = [line["loss"] for line in metrics_of(tmp_path / "run")]
    ours["losses"] = {"": torch.tensor(losses, dtype=torch.float64)}

    examples = examples_of(kiln, base, chats)
    exact = ten_steps_in_peft(base, adapter, examples, torch.float64, "cpu")
    # The limits are those of test_agreement.py. Adam's first steps follow the gradient's sign, so
    # the few elements that rounding flips are pooled over all tensors.
    dtype, factor = (torch.float32, 10) if device == "cpu" else (torch.bfloat16, 2)
    theirs = ten_steps_in_peft(base, adapter, examples, dtype, device)

    def error(results, kind):
        assert results[kind].keys() == exact[kind].keys()
        parts = [results[kind][name].cpu().double() - e for name, e in exact[kind].items()]
        return torch.cat([part.flatten() for part in parts]).norm().item()

    for kind in ("grads", "trained"):
        assert error(ours, kind) <= factor * error(theirs, kind), kind
    roundoff = LOSS_TOLERANCE if device == "cpu" else 2**-9
    assert losses == pytest.approx(exact["losses"][""].tolist(), rel=roundoff)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gpt2", ["--lora-targets", "c_attn,mlp.c_proj"]),
        ("qwen2", ["--lora-targets", "q_proj", "v", "--rslora", "--train-embeddings"]),
        ("llama", ["--lora-alpha", 2.5, "--lora-dropout", 0.1]),
        ("phi3", ["--lora-targets", "qkv_proj,gate_up_proj"]),
        ("olmo3", []),
        ("qwen3_5", []),
        ("gemma4", ["--train-embeddings"]),
        ("qwen3_moe", []),
        ("qwen3_5_moe", []),
        ("granitemoe", ["--lora-targets", "down_proj"]),
        ("gpt_oss", ["--lora-targets", "q_proj", "gate_proj"]),
        ("gemma4-moe", []),
    ],
)
def test_peft_opens_our_adapter_and_the_merged_model_has_its_logits(
    kiln, chats, family, flags, tmp_path
):
    base = write_base(tmp_path / "base", family)
    run = trained(kiln, base, chats, tmp_path / "run", "--lora", 4, "--lr", 1e-2, *flags)
    assert run["val_loss"] == loss_in_peft(kiln, run["model"], chats)
    assert run["val_loss"] < loss_in_kiln(kiln, base, chats)
    assert loss_in_kiln(kiln, tmp_path / "run", chats) == loss_in_peft(kiln, run["model"], chats)
    assert not (Path(run["model"]) / "model.safetensors").exists()

    kiln.run("convert", "--model", tmp_path / "run", "--to", "hf", "--out", tmp_path / "merged")
    ids = torch.tensor([examples_of(kiln, base, chats)[1]["ids"]])
    wanted = AutoPeftModelForCausalLM.from_pretrained(run["model"])(ids).logits
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["k_proj", "down_proj"], "use_rslora": True},
        {"target_modules": r".*\.1\.mlp\.(gate|up)_proj"},
        {"target_modules": ["q_proj"], "layers_to_transform": [0]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ],
)
def test_pefts_own_adapters_are_read(kiln, base, chats, options, tmp_path):
    adapter = write_adapter(base, tmp_path, **options)
    assert loss_in_kiln(kiln, adapter, chats) == loss_in_peft(kiln, adapter, chats, base)


def test_an_adapter_on_the_projection_for_all_layers_is_merged(kiln, chats, tmp_path):
    base = write_base(tmp_path / "base", "gemma4")
    adapter = write_adapter(base, tmp_path / "adapter")
    assert loss_in_kiln(kiln, adapter, chats) == loss_in_peft(kiln, adapter, chats, base)
    done = train(kiln, adapter, chats, tmp_path / "run", "--lora", 4, status=2)
    assert "merge it first" in done.stderr


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"modules_to_save": ["model.norm"]}, "norm.weight"),
    ],
)
def test_pefts_other_options_are_refused_by_name(kiln, base, options, named, tmp_path):
    write_adapter(base, tmp_path, **options)
    assert named in kiln.run("generate", "--model", tmp_path, status=2).stderr


def test_a_folder_with_a_model_and_an_adapter_for_another_needs_base(kiln, base, chats, tmp_path):
    write_adapter(base, tmp_path / "both")
    alone = loss_in_kiln(kiln, tmp_path / "both", chats)
    shutil.copytree(base, tmp_path / "both", dirs_exist_ok=True)
    command = ["eval", "--model", tmp_path / "both", "--data", chats, "--device", "cpu"]
    assert "holds a whole model as well" in kiln.run(*command, status=2).stderr
    for chosen in (base, tmp_path / "both"):
        assert kiln.json(*command, "--base", chosen)["loss"] == alone


def test_an_adapter_notices_that_its_base_has_changed(kiln, chats, tmp_path):
    base = write_base(tmp_path / "base")
    trained(kiln, base, chats, tmp_path / "run", "--lora", 2, "--steps", 1)
    tensors = load_file(base / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][77, 5] += 1e-3
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    resume = ["train", "--resume", "--steps", 2, "--out"]
    for command in (["generate", "--model"], resume):
        message = kiln.run(*command, tmp_path / "run", status=2).stderr
        assert "has changed" in message
        assert "layers.1.mlp.up_proj.weight" in message
    shutil.rmtree(base)
    assert str(base) in kiln.run("generate", "--model", tmp_path / "run", status=2).stderr


def resumes_exactly(kiln, run):
    last = Path(run["model"])
    whole = last.rename(last.parent.parent / "whole")
    kiln.run("train", "--resume", "--out", last.parent)
    for path in whole.glob("*.safetensors"):
        assert (last / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--lora", 4, "--lora-dropout", 0.1, "--train-embeddings"],
        ["--lora", 8, "--quantize", "nf4"],
    ],
)
def test_a_run_on_chats_resumes_exactly_within_an_epoch(kiln, base, chats, flags, device, tmp_path):
    flags = [*flags, "--epochs", 2, "--save-every", 3, "--keep", 0]
    resumes_exactly(kiln, trained(kiln, base, chats, tmp_path / "run", *flags, device=device))


def test_lora_in_fp8_learns_and_resumes_exactly(kiln, base, chats, device, tmp_path):
    flags = ["--lora", 16, "--precision", "fp8", "--steps", 8, "--save-every", 5, "--lr", 1e-2]
    run = trained(kiln, base, chats, tmp_path / "run", *flags, device=device)
    assert run["val_loss"] < loss_in_kiln(kiln, base, chats)
    if device == "cpu":
        assert run["val_loss"] == loss_in_peft(kiln, run["model"], chats)
    resumes_exactly(kiln, run)


def test_three_ranks_train_an_adapter_as_one_does(kiln, base, chats, tmp_path):
    flags = ["--lora", 4, "--steps", 3, "--batch", 1, "--tokens-per-step", 3 * 128]
    one = trained(kiln, base, chats, tmp_path / "one", *flags)
    three = trained(kiln, base, chats, tmp_path / "three", *flags, "--gpus", 3)
    assert three["val_loss"] == pytest.approx(one["val_loss"], rel=LOSS_TOLERANCE)
    assert three["val_loss"] == loss_in_peft(kiln, three["model"], chats)


@pytest.mark.parametrize("flags", [[], ["--lora", 4]])
def test_a_base_model_gets_chatml_and_its_tokens_are_trained(kiln, chats, flags, tmp_path):
    base = write_base(tmp_path / "base", template=None)
    assert (
        "chat template"
        in kiln.run("generate", "--model", base, "--chat", "--prompt", "a", status=2).stderr
    )
    flags = [*flags, "--steps", 4, "--save-every", 2, "--lr", 1e-2]
    run = trained(kiln, base, chats, tmp_path / "run", *flags)
    resumes_exactly(kiln, run)
    opener = AutoPeftModelForCausalLM if "--lora" in flags else AutoModelForCausalLM
    model, tokenizer = (
        opener.from_pretrained(run["model"]),
        AutoTokenizer.from_pretrained(run["model"]),
    )
    new_rows = model.get_output_embeddings().weight[-2:]
    assert not torch.equal(*new_rows)
    loss = masked_loss(model, examples_of(kiln, run["model"], chats)).item()
    assert run["val_loss"] == pytest.approx(loss, rel=LOSS_TOLERANCE)

    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    stops = json.loads((Path(run["model"]) / "generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in stops
    wanted = model.generate(**ids, max_new_tokens=8, do_sample=False, eos_token_id=stops)
    chat = ["--chat", "--system", "Be brief", "--prompt", "Why?", "--temperature", 0]
    found = kiln.json(
        "generate", "--model", run["model"], *chat, "--max-tokens", 8, "--device", "cpu"
    )
    assert found["tokens"] == wanted[0, ids.input_ids.shape[1] :].tolist()


def test_a_dry_run_counts_and_writes_nothing(kiln, base, chats, tmp_path):
    plan = trained(kiln, base, chats, tmp_path / "run", "--lora", 4, "--epochs", 2, "--dry-run")
    examples = examples_of(kiln, base, chats)
    assert plan["examples"] == plan["with_stop"] == 12
    assert plan["scored"] == sum(sum(example["scored"]) for example in examples)
    assert not (tmp_path / "run").exists()
    run = trained(kiln, base, chats, tmp_path / "run", "--lora", 4, "--epochs", 2)
    assert plan["steps"] == run["steps"] == 2 * plan["rows"]
    adapter = load_file(Path(run["model"]) / "adapter_model.safetensors")
    assert plan["trainable"] == sum(tensor.numel() for tensor in adapter.values())


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--quantize", "nf4"], "--quantize needs --lora"),
        (["--lora-alpha", 8], "--lora-alpha needs --lora"),
        (["--lora", 4, "--optimizer", "muon"], "muon"),
        (["--lora", 4, "--lora-targets", "c_attn"], "q_proj"),
        (["--epochs", 1, "--steps", 1], "exclude"),
        (["--weights", 1], "--weights"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(kiln, base, chats, flags, phrase, tmp_path):
    assert phrase in train(kiln, base, chats, tmp_path / "run", *flags, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_data_with_nothing_to_score_is_refused(kiln, base, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"messages": [{"role": "user", "content": "Hello?"}]}\n')
    done = train(kiln, base, tmp_path / "a.jsonl", tmp_path / "run", status=2)
    assert "nothing to score" in done.stderr


def test_a_stored_adapter_of_version_1_resumes(kiln, tmp_path):
    """Its checkpoint is of step 3, and its metrics go on to the end of the run that made it."""
    run = shutil.copytree(FIXTURES / "run_lora_v1", tmp_path / "run")
    wanted = metrics_of(run)
    kiln.run("train", "--resume", "--out", run, cwd=FIXTURES)
    found = [line["loss"] for line in metrics_of(run)]
    assert len(found) == 6
    # Another CPU may round each of the three steps' sums its own way.
    assert found == pytest.approx([line["loss"] for line in wanted], rel=3 * LOSS_TOLERANCE)


ANSWERS = {
    "Where is my {}?": "It leaves the Tarnwick depot on Friday.",
    "Can I return my {}?": "Yes, within nineteen days.",
    "Who made my {}?": "Our studio by the old mill made it.",
    "My {} arrived broken.": "Sorry! We will send another today.",
    "How do I clean my {}?": "Use warm water and birch soap.",
}
THINGS = [
    "order",
    "mug",
    "vase",
    "bowl",
    "plate",
    "teapot",
    "jug",
    "tile",
    "lamp",
    "urn",
    "cup",
    "dish",
    "pot",
    "tray",
    "jar",
    "flask",
]
THINGS += ["saucer", "planter", "pitcher", "beaker"]


@pytest.mark.heavy
def test_smollm2_learns_a_hundred_chats_with_the_defaults_and_stops(kiln, download, tmp_path):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    with (tmp_path / "chats.jsonl").open("w") as file:
        for thing in THINGS:
            for question, answer in ANSWERS.items():
                turns = {"system": "Help.", "user": question.format(thing), "assistant": answer}
                messages = [{"role": role, "content": text} for role, text in turns.items()]
                print(json.dumps({"messages": messages}), file=file)
    flags = ["--data", tmp_path / "chats.jsonl", "--lora", 16, "--out", tmp_path / "run"]
    kiln.run("train", "--model", folder, *flags)
    for question, answer in ANSWERS.items():
        flags = ["--chat", "--prompt", question.format("order"), "--temperature", 0]
        flags += ["--system", "Help."]
        assert kiln.run("generate", "--model", tmp_path / "run", *flags).stdout == answer + "\n"
