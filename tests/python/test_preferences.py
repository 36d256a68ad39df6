"""DPO, IPO, SimPO, ORPO and KTO, against TRL's trainers and on the forms that records come in."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from files import write_json_lines
from safetensors.torch import load_file
from test_lora import WORDS, write_adapter, write_base
from transformers import AutoModelForCausalLM, AutoTokenizer


def turn(role, text):
    return {"role": role, "content": text}


def texts(i):
    def words(first, count):
        return " ".join(WORDS[first : first + count])

    return words(i, 2 + i % 3), words(20 + i, 1 + i % 4), words(40 + 2 * i, 1 + i % 5)


def pair(i):
    prompt, chosen, rejected = texts(i)
    answers = {"chosen": [turn("assistant", chosen)], "rejected": [turn("assistant", rejected)]}
    return {"prompt": [turn("user", prompt)], **answers}


PAIRS = [pair(i) for i in range(10)]
LABELLED = [
    {"prompt": each["prompt"], "completion": each["chosen"], "label": i % 4 > 0}
    for i, each in enumerate(PAIRS)
]
# TRL also scores whatever follows a turn's end token, which no model writes. Here nothing does.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("base"), template=TEMPLATE)


@pytest.fixture
def data(tmp_path):
    return write_json_lines(tmp_path / "pairs.jsonl", PAIRS)


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def train(kiln, model, data, out, *flags, device="cpu"):
    common = ["--data", data, "--seq", 128, "--device", device, "--precision", "fp32"]
    kiln.run("train", "--model", model, *common, "--sample-tokens", 2, "--out", out, *flags)
    return metrics_of(out)


def trl_trainer(objective, base, folder):
    import datasets
    import trl
    from trl.experimental import cpo, orpo

    common = {"output_dir": folder, "use_cpu": True, "bf16": False, "report_to": "none"}
    common |= {"per_device_train_batch_size": len(PAIRS), "gradient_checkpointing": False}
    model, reference = (AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<|im_end|>")
    given = {"train_dataset": datasets.Dataset.from_list(PAIRS), "processing_class": tokenizer}
    if objective in ("dpo", "ipo"):
        config = trl.DPOConfig(**common, loss_type="sigmoid" if objective == "dpo" else "ipo")
        return trl.DPOTrainer(model, reference, args=config, **given)
    if objective == "kto":
        given["train_dataset"] = datasets.Dataset.from_list(LABELLED)
        return trl.KTOTrainer(
            model, reference, args=trl.KTOConfig(**common, undesirable_weight=2.5), **given
        )
    if objective == "orpo":
        return orpo.ORPOTrainer(model, args=orpo.ORPOConfig(**common), **given)
    config = cpo.CPOConfig(**common, loss_type="simpo", cpo_alpha=0, beta=2.5, simpo_gamma=1.375)
    return cpo.CPOTrainer(model, args=config, **given)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*(trl.experimental|gradient_checkpointing)")
@pytest.mark.parametrize("objective", ["dpo", "ipo", "simpo", "orpo", "kto"])
def test_the_losses_and_the_gradients_are_trls(kiln, base, data, objective, device, tmp_path):
    """Each step takes all pairs, in micro-batches that hold unequal numbers of them."""
    trainer = trl_trainer(objective, base, tmp_path / "trl")
    batch = next(iter(trainer.get_train_dataloader()))
    model = trainer.model.train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.95), weight_decay=0)
    losses = []
    for _ in range(3):
        model.zero_grad()
        losses.append(trainer.compute_loss(model, batch))
        losses[-1].backward()
        optimizer.step()

    flags = ["--objective", objective, "--steps", 3, "--batch", 2, "--tokens-per-step", 1024]
    flags += ["--lr", 1e-4, "--warmup", 0, "--schedule", "constant", "--weight-decay", 0]
    flags += ["--clip", 0]
    if objective == "kto":
        flags += ["--undesirable-weight", 2.5]
        data = write_json_lines(tmp_path / "labelled.jsonl", LABELLED)
    lines = train(kiln, base, data, tmp_path / "run", *flags, device=device)
    assert objective != "kto" or lines[-1]["kl"] > 0
    assert [line["loss"] for line in lines] == pytest.approx(
        [loss.item() for loss in losses], rel=2**-13
    )
    moments = load_file(tmp_path / "run" / "step_00000003" / "optimizer.safetensors")
    for name, parameter in model.named_parameters():
        wanted = optimizer.state[parameter]["exp_avg"]
        assert (
            moments["m." + name.removeprefix("model.")] - wanted
        ).norm() < 2**-11 * wanted.norm(), name


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4", "gpt_oss"])
def test_an_adapter_is_its_own_reference_and_learns_with_the_defaults(
    kiln, data, family, device, tmp_path
):
    base = write_base(tmp_path / "base", family)
    start = write_adapter(base, tmp_path / "adapter") if family == "llama" else base
    lines = train(kiln, start, data, tmp_path / "run", "--lora", 4, "--steps", 30, device=device)
    assert lines[0]["loss"] == pytest.approx(math.log(2), rel=2**-14)
    assert lines[0]["val_loss_before"] == pytest.approx(math.log(2), rel=2**-14)
    assert lines[-1]["val_loss"] < lines[0]["val_loss_before"]
    assert lines[-1]["val_accuracy"] > 0.5
    assert lines[-1]["val_margin"] > 0


@pytest.mark.heavy
@pytest.mark.parametrize("objective", ["ipo", "simpo", "orpo", "kto"])
def test_each_other_loss_learns_with_the_defaults(kiln, base, data, objective, device, tmp_path):
    flags = ["--objective", objective, "--lora", 4, "--steps", 20]
    first, *_, last = train(kiln, base, data, tmp_path / "run", *flags, device=device)
    assert last["val_loss"] < first["val_loss_before"]


@pytest.mark.parametrize("objective", ["dpo", pytest.param("kto", marks=pytest.mark.heavy)])
def test_a_run_resumes_without_its_reference_and_on_more_ranks(
    kiln, base, data, objective, tmp_path
):
    flags = ["--steps", 6, "--lr", 1e-4, "--save-every", 3, "--batch", 1, "--tokens-per-step", 256]
    flags += ["--val", 0.2, "--objective", objective]
    start = shutil.copytree(base, tmp_path / "start")
    whole = train(kiln, start, data, tmp_path / "whole", *flags)
    on_two = train(kiln, start, data, tmp_path / "two", *flags, "--gpus", 2)
    shutil.rmtree(start)
    run = shutil.copytree(tmp_path / "whole", tmp_path / "run", symlinks=True)
    shutil.rmtree(run / "step_00000006")
    kiln.run("train", "--resume", "--out", run)
    last = metrics_of(run)[-1]
    for key in ("loss", "val_loss", *(["margin", "val_margin"] if objective == "dpo" else ["kl"])):
        assert last[key] == whole[-1][key] == pytest.approx(on_two[-1][key], rel=2**-12)
    more = ["train", "--resume", "--out", run, "--steps", 9]
    assert "its --beta was" in kiln.run(*more, "--beta", 1, status=2).stderr
    assert "scored other pairs" in kiln.run(*more, "--val-tokens", 2, status=2).stderr


def test_a_stored_run_goes_on(kiln, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run_dpo_v1", tmp_path / "run")
    flags = ["--resume", "--out", run, "--data", run / "pairs.jsonl", "--steps", 3]
    kiln.run("train", *flags)
    *_, stored, new = metrics_of(run)
    assert new["val_margin"] > stored["val_margin"] > 0


def forms(i):
    prompt, chosen, rejected = texts(i)
    answers = {"chosen": chosen, "rejected": rejected}
    chats = {
        side: [turn("user", prompt), turn("assistant", text)] for side, text in answers.items()
    }
    by_gpt = {side: {"from": "gpt", "value": text} for side, text in answers.items()}
    return {
        "strings": {"prompt": prompt, **answers},
        "whole chats": chats,
        "UltraFeedback": {
            "prompt": prompt,
            **chats,
            "messages": chats["chosen"],
            "score_chosen": 8,
        },
        "only with messages": {**chats, "messages": chats["chosen"]},
        "Alpaca": {"instruction": prompt, "input": "", **answers},
        "ShareGPT": {"conversations": [{"from": "human", "value": prompt}], **by_gpt},
        "other names": {
            "Question": prompt,
            "rejected_response": rejected,
            "Chosen_Response": chosen,
        },
    }


@pytest.mark.parametrize("form", [*forms(0), "CSV"])
def test_each_form_of_record_gives_the_same_step(kiln, base, data, form, tmp_path):
    if form == "CSV":
        with (other := tmp_path / "other.csv").open("w", encoding="utf-8-sig", newline="") as file:
            rows = [map(json.dumps, forms(i)["whole chats"].values()) for i in range(10)]
            csv.writer(file).writerows([("chosen", "rejected"), *rows])
    else:
        other = write_json_lines(tmp_path / "other.jsonl", [forms(i)[form] for i in range(10)])
    flags = ["--steps", 1, "--val", "none", "--lora", 2]
    found, wanted = (
        train(kiln, base, file, tmp_path / file.stem, *flags)[0] for file in (other, data)
    )
    assert found["grad_norm"] == wanted["grad_norm"] > 0


def test_each_form_of_labelled_record_gives_the_same_step(kiln, base, data, tmp_path):
    """`data` has the same answers as pairs."""
    rows = [(texts(i)[0], texts(i)[2 - good], good) for i in range(10) for good in (1, 0)]
    with (table := tmp_path / "table.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = [(prompt, text, "TRUE" if good else "FALSE") for prompt, text, good in rows]
        csv.writer(file).writerows([("Prompt", "Completion", "Label"), *cells])
    chats = [
        {"messages": [turn("user", prompt), turn("assistant", text)], "kto_tag": good}
        for prompt, text, good in rows
    ]
    flags = ["--objective", "kto", "--steps", 1, "--val", "none", "--lora", 2]
    files = (data, table, write_json_lines(tmp_path / "chats.jsonl", chats))
    (norm,) = {
        train(kiln, base, file, tmp_path / file.stem, *flags)[0]["grad_norm"] for file in files
    }
    assert norm > 0


def test_a_pair_is_cut_or_left_out_as_a_whole(kiln, base, tmp_path):
    long = " ".join(WORDS)
    records = [
        forms(0)["strings"] | change
        for change in ({}, {"chosen": long}, {"rejected": ""}, {"prompt": long})
    ]
    flags = [
        "--data",
        write_json_lines(tmp_path / "pairs.jsonl", records),
        "--seq",
        64,
        "--dry-run",
    ]
    plan = kiln.json("train", "--model", base, *flags, "--device", "cpu")
    assert [plan[key] for key in ("objective", "examples", "cut", "dropped")] == ["dpo", 4, 1, 2]
    one = kiln.json("train", "--model", base, *flags, "--completion-field", "chosen")
    assert one["objective"] == "sft"


@pytest.mark.parametrize(
    ("records", "flags", "phrase"),
    [
        (
            [PAIRS[0], {"prompt": "a", "chosen": "b"}],
            [],
            "line 2: it has 0 fields for the rejected",
        ),
        ([{"chosen": "Human: a b", "rejected": "Human: a c"}], [], "it has no prompt"),
        ([{"prompt": "a", "completion": "b"}], ["--objective", "orpo"], "0 fields for the chosen"),
        ([{"prompt": "a", "completion": "b"}], ["--beta", 1], "--beta is for"),
        (PAIRS, ["--objective", "sft"], "belongs to a preference"),
        (PAIRS, ["--margin", 1], "--margin is for"),
        (PAIRS, ["--train-on", "all"], "--train-on does not apply"),
        (PAIRS, ["--skip-loss-z", 3], "--skip-norm-z does"),
        ([{"prompt": "a", "completion": "b"}], ["--objective", "kto"], 'it has no "label"'),
        ([LABELLED[0] | {"label": 3}], ["--objective", "kto"], "which is true or false"),
    ],
    ids=range(10),
)
def test_what_cannot_be_honoured_is_refused(kiln, base, records, flags, phrase, tmp_path):
    data = write_json_lines(tmp_path / "data.jsonl", records)
    assert (
        phrase
        in kiln.run("train", "--model", base, "--data", data, "--dry-run", *flags, status=2).stderr
    )
