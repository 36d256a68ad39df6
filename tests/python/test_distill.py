"""Distillation: its gradient against the formula, and a student that learns from a teacher."""

import shutil

import pytest
import torch
from files import write_json_lines
from safetensors.torch import load_file
from served import SHAPE
from test_lora import write_base
from test_preferences import PAIRS, TEMPLATE, metrics_of
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [{"prompt": f"{b},{a}="} for a in range(4) for b in range(4)]


def train(kiln, model, teacher, records, folder, *flags, device="cpu", **options):
    folder.mkdir(exist_ok=True)
    common = ["--data", write_json_lines(folder / "data.jsonl", records), "--out", folder / "run"]
    common += ["--device", device, "--precision", "fp32", "--seq", 64, "--sample-tokens", 0]
    return kiln.run("train", "--model", model, "--teacher", teacher, *common, *flags, **options)


def divergence(student, teacher, beta):
    def kl(p, q):
        return (p.exp() * (p - q)).sum(-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = ((1 - beta) * student.exp() + beta * teacher.exp()).log()
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


@pytest.mark.heavy
@pytest.mark.parametrize(("beta", "family"), [(0, "qwen3_5"), (1, "gemma4"), (0.3, "qwen3_moe")])
def test_the_loss_and_the_gradient_are_the_formulas(kiln, beta, family, device, tmp_path):
    """The teacher is of another family, and the chats fill several micro-batches."""
    folders = [write_base(tmp_path / name, name, template=TEMPLATE) for name in ("llama", family)]
    chats = [{"messages": each["prompt"] + each["chosen"]} for each in PAIRS]
    flags = ["--beta", beta, "--steps", 1, "--batch", 2, "--tokens-per-step", 768, "--clip", 0]
    train(kiln, *folders, chats, tmp_path, *flags, device=device)

    tokenizer = AutoTokenizer.from_pretrained(folders[0])
    models = [
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        for folder in folders
    ]
    losses = []
    for each, chat in zip(PAIRS, chats, strict=True):
        prompt = tokenizer.apply_chat_template(each["prompt"], add_generation_prompt=True)[
            "input_ids"
        ]
        ids = torch.tensor([tokenizer.apply_chat_template(chat["messages"])["input_ids"]])
        student, teacher = (
            model(ids).logits[0, len(prompt) - 1 : -1].double().log_softmax(-1) for model in models
        )
        losses.append(divergence(student, teacher.detach(), beta))
    loss = torch.cat(losses).mean()
    loss.backward()

    (line,) = metrics_of(tmp_path / "run")
    assert line["loss"] == pytest.approx(loss.item(), rel=2**-13)
    assert line["val_loss_before"] == pytest.approx(loss.item(), rel=2**-13)
    moments = load_file(tmp_path / "run" / "step_00000001" / "optimizer.safetensors")
    for name, parameter in models[0].named_parameters():
        found = moments["m." + name.removeprefix("model.")] / 0.1
        assert (found - parameter.grad).norm() < 2**-11 * parameter.grad.norm(), name


@pytest.fixture(scope="module")
def echoer(kiln, tmp_path_factory):
    """A model of bytes that answers with its prompt's last digit."""
    folder = tmp_path_factory.mktemp("echoer")
    records = [each | {"completion": each["prompt"][2]} for each in PROMPTS]
    flags = ["--data", write_json_lines(folder / "data.jsonl", records), "--out", folder / "run"]
    flags += ["--steps", 200, "--lr", 0.004, "--seq", 128, "--sample-tokens", 0, "--device", "cpu"]
    return kiln.json("train", "--model", SHAPE, "--tokenizer", "bytes", *flags)["model"]


@pytest.mark.heavy
def test_a_student_learns_on_its_own_answers_and_resumes_exactly(kiln, echoer, device, tmp_path):
    flags = [
        "--tokenizer",
        "bytes",
        "--max-tokens",
        2,
        "--steps",
        150,
        "--lr",
        0.004,
        "--beta",
        0.5,
        "--save-every",
        147,
    ]
    train(kiln, SHAPE, echoer, PROMPTS, tmp_path, *flags, device=device)
    first, *_, last = metrics_of(tmp_path / "run")
    assert last["val_loss"] < first["loss"] / 2
    assert last["truncated"] < 0.5 < first["truncated"]
    again = shutil.copytree(tmp_path / "run", tmp_path / "again")
    shutil.rmtree(again / "step_00000150")
    kiln.run("train", "--resume", "--out", again)
    assert all(metrics_of(again)[-1][key] == last[key] for key in ("loss", "grad_norm", "val_loss"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "records", [PROMPTS, [{"text": "0,1=1 2,3=3 " * 20}] * 9], ids=["prompts", "text"]
)
def test_two_ranks_take_the_steps_of_one(kiln, echoer, records, tmp_path):
    flags = ["--tokenizer", "bytes", "--steps", 2, "--batch", 1]
    flags += ["--max-tokens", 3] if records is PROMPTS else ["--tokens-per-step", 128]
    for ranks in (1, 2):
        train(kiln, SHAPE, echoer, records, tmp_path / str(ranks), *flags, "--gpus", ranks)
    one, two = (metrics_of(tmp_path / name / "run")[-1] for name in "12")
    for key in ("loss", "grad_norm", "val_loss"):
        assert 0 < two[key] == pytest.approx(one[key], rel=2**-12)


def test_a_model_is_no_distance_from_itself_and_what_cannot_teach_is_refused(kiln, tmp_path):
    base = write_base(tmp_path / "base")
    train(
        kiln,
        base,
        base,
        PROMPTS[:2],
        tmp_path,
        "--lora",
        2,
        "--steps",
        1,
        "--max-tokens",
        2,
        "--prompts-per-step",
        2,
    )
    assert metrics_of(tmp_path / "run")[0]["loss"] == pytest.approx(0, abs=2**-16)
    for model, teacher, flags, phrase in (
        (base, SHAPE, [], "--teacher has no trained weights"),
        (SHAPE, base, ["--tokenizer", "bytes"], "they must have one tokenizer"),
        (base, base, ["--beta", 2], "from 0 to 1"),
        (base, base, ["--mask-truncated"], "are for --objective grpo"),
        (base, base, ["--objective", "sft"], "are for --objective distill"),
    ):
        assert (
            phrase
            in train(kiln, model, teacher, PROMPTS, tmp_path / "other", *flags, status=2).stderr
        )
