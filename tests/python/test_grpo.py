"""GRPO: its gradient against the formula, on answers that a reward program has written down."""

import csv
import json
import shutil
import sys

import pytest
import torch
from chats import chat
from files import write_json_lines
from safetensors.torch import load_file
from served import SHAPE
from test_lora import write_base
from test_preferences import metrics_of
from transformers import AutoModelForCausalLM

ECHOES = [{"prompt": f"{b},{a}=", "answer": a, "level": a} for a in range(4) for b in range(4)]


def write_program(path, body):
    """`body` sees each request as `asked`, and their count as `n`."""
    lines = ["import json, sys, time", "for n, line in enumerate(sys.stdin):"]
    lines += [
        "    asked = json.loads(line)",
        *(f"    {line}" for line in body),
        "    sys.stdout.flush()",
    ]
    path.write_text(f"#!{sys.executable}\n" + "\n".join(lines))
    path.chmod(0o755)
    return f"command:{path}"


@pytest.fixture(scope="module")
def guesser(kiln, tmp_path_factory):
    """A model of bytes that answers with any digit, and may go on for a while."""
    folder = tmp_path_factory.mktemp("guesser")
    answers = [str(digit) + "!" * (digit % 3) for digit in range(7)]
    records = [
        {"prompt": each["prompt"], "completion": text} for each in ECHOES for text in answers
    ]
    flags = ["--data", write_json_lines(folder / "any.jsonl", records), "--out", folder / "run"]
    flags += ["--steps", 120, "--lr", 0.004, "--seq", 128, "--sample-tokens", 0, "--device", "cpu"]
    return kiln.json("train", "--model", SHAPE, "--tokenizer", "bytes", *flags)["model"]


def train(kiln, model, folder, *flags, records=ECHOES, device="cpu", **options):
    folder.mkdir(exist_ok=True)
    common = ["--data", write_json_lines(folder / "data.jsonl", records), "--out", folder / "run"]
    common += ["--device", device, "--precision", "fp32", "--max-tokens", 3, "--seq", 64]
    return kiln.run("train", "--model", model, *common, *flags, **options)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "variant",
    [
        ("dapo", "group", False),
        ("grpo", "batch", False),
        ("dr_grpo", "none", False),
        ("dapo", "group", True),
    ],
    ids=str,
)
def test_the_loss_and_the_gradient_are_the_formulas(kiln, guesser, variant, device, tmp_path):
    """One prompt's answers all get the same reward, and they fill several micro-batches."""
    loss_type, scale, masks = variant
    log = tmp_path / "asked.jsonl"
    body = [f"print(line, end='', file=open({str(log)!r}, 'a'))"]
    body += ["print(asked['record']['level'] * sum(asked['completion'].encode()) % 5)"]
    flags = ["--reward", write_program(tmp_path / "judge", body) + "*0.5", "length:1"]
    flags += ["--loss-type", loss_type, "--scale-rewards", scale, *["--mask-truncated"] * masks]
    flags += ["--steps", 1, "--group", 5, "--prompts-per-step", 6, "--val", "none", "--clip", 0]
    train(kiln, guesser, tmp_path, *flags, device=device)

    asked = [json.loads(line) for line in log.read_text().splitlines()]
    answers = [each["completion_ids"] for each in asked]
    judged = [each["record"]["level"] * sum(each["completion"].encode()) % 5 for each in asked]
    lengths = torch.tensor([len(ids) for ids in answers], dtype=torch.float64)
    rewards = (0.5 * torch.tensor(judged) + (1 - lengths) / 2).view(6, 5)
    deviations = {
        "group": rewards.std(1, keepdim=True) + 1e-4,
        "batch": rewards.std() + 1e-4,
        "none": 1,
    }
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / deviations[scale]).flatten()
    is_cut = torch.tensor([ids[-1] != 256 for ids in answers])
    counts = ~is_cut if masks else torch.ones_like(is_cut)
    divisors = {"dapo": lengths[counts].sum(), "grpo": 30 * lengths, "dr_grpo": 30 * 3}
    model = AutoModelForCausalLM.from_pretrained(guesser, dtype=torch.float64)
    sums = []
    for each, ids in zip(asked, answers, strict=True):
        rows = (
            model(torch.tensor([[*each["prompt"].encode(), *ids[:-1]]])).logits[0].log_softmax(-1)
        )
        chosen = rows[-len(ids) :][range(len(ids)), ids]
        sums.append((chosen - chosen.detach()).exp().sum())
    loss = -(counts * advantages * torch.stack(sums) / divisors[loss_type]).sum()
    loss.backward()

    (line,) = metrics_of(tmp_path / "run")
    assert line["loss"] == pytest.approx(loss.item(), abs=2**-16)
    assert line["reward"] == pytest.approx(rewards.mean().item())
    assert line["reward_1_command"] == pytest.approx(sum(judged) / 30)
    assert line["answer_tokens"] == pytest.approx(lengths.mean().item())
    assert 0 < line["truncated"] == pytest.approx(is_cut.double().mean().item())
    assert line["sampler_gap"] < 2**-16
    moments = load_file(tmp_path / "run" / "step_00000001" / "optimizer.safetensors")
    for name, parameter in model.named_parameters():
        assert (
            moments["m." + name.removeprefix("model.")] / 0.1 - parameter.grad
        ).norm() < 2**-13 * parameter.grad.norm(), name


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("how", "steps", "bar"),
    [
        # A guess is right once in seven times, and the best fixed answer once in four.
        (["--reward", "number", "--lr", 1e-3], 150, 1 / 4),
        # The frozen head can hardly tell its digits apart. Two in three guesses stop at once.
        (["--reward", "regex:^[0-9]$", "--lr", 4e-3, "--lora", 8, "--quantize", "nf4"], 60, 0.8),
    ],
    ids=["full", "qlora"],
)
def test_a_model_learns_from_a_reward_and_resumes_exactly(
    kiln, guesser, how, steps, bar, device, tmp_path
):
    flags = ["--steps", steps, "--prompts-per-step", 16, "--save-every", steps - 5]
    train(kiln, guesser, tmp_path, *flags, *how, device=device)
    first, *_, last = metrics_of(tmp_path / "run")
    assert first["reward"] < bar < last["reward"]
    assert last["val_reward"] == -last["val_loss"] > bar
    again = shutil.copytree(tmp_path / "run", tmp_path / "again")
    shutil.rmtree(again / f"step_{steps:08}")
    kiln.run("train", "--resume", "--out", again)
    resumed = metrics_of(again)[-1]
    for key in ("entropy", "reward", "loss", "grad_norm"):
        assert resumed[key] == last[key], key


@pytest.mark.heavy
def test_three_ranks_take_the_steps_of_one_and_silent_groups_are_replaced(kiln, guesser, tmp_path):
    flags = [
        "--reward",
        "number",
        "length:1*0",
        "--steps",
        2,
        "--group",
        4,
        "--prompts-per-step",
        7,
        "--batch",
        1,
    ]
    flags += ["--scale-rewards", "batch"]
    runs = {"one": ["--resample", 2], "three": ["--resample", 2, "--gpus", 3], "kept": []}
    for name, own in runs.items():
        train(kiln, guesser, tmp_path / name, *flags, *own)
    one, three, kept = (metrics_of(tmp_path / name / "run") for name in runs)
    for key in ("reward", "reward_2_length", "entropy", "grad_norm", "val_reward"):
        assert three[-1][key] == pytest.approx(one[-1][key], rel=2**-12)
    # The metrics are those of the first answers, and the gradient is that of their replacements.
    assert kept[0]["no_signal"] == one[0]["no_signal"] > 0
    assert kept[0]["grad_norm"] != one[0]["grad_norm"]
    kiln.run("report", tmp_path / "one" / "run", "--out", tmp_path / "page.html")
    assert "<figcaption>reward_2_length" in (tmp_path / "page.html").read_text()


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["gpt2", "qwen3_5", "gemma4", "gpt_oss"])
def test_the_sampler_and_the_trainer_agree(kiln, family, device, tmp_path):
    flags = ["--reward", "regex:[a-m]$", "--lora", 4, "--steps", 3, "--lr", 0.01, "--max-tokens", 9]
    records = [chat(f"What is {i}?") for i in range(4)]
    train(
        kiln,
        write_base(tmp_path / "base", family),
        tmp_path,
        *flags,
        records=records,
        device=device,
    )
    assert all(
        line["grad_norm"] > 0 and line["sampler_gap"] < 2**-14
        for line in metrics_of(tmp_path / "run")
    )


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ("sys.exit()", "has ended"),
        ("time.sleep(99)", "has not answered for 2 s"),
        ("print('NaN')", 'wrote "NaN'),
        (r"sys.stdout.write('1\n2\n')", "more than one line"),
    ],
    ids=["dies", "hangs", "nan", "chatters"],
)
def test_a_failed_program_stops_the_run_with_a_checkpoint(kiln, fault, phrase, tmp_path):
    reward = write_program(tmp_path / "a judge", [f"print(n % 3) if n < 20 else {fault}"])
    flags = [
        "--reward",
        reward,
        "--group",
        4,
        "--prompts-per-step",
        2,
        "--val",
        "none",
        "--steps",
        5,
    ]
    env = kiln.env | {"KILN_REWARD_SECONDS": "2"}
    assert phrase in train(kiln, SHAPE, tmp_path, *flags, status=2, env=env).stderr
    assert (tmp_path / "run" / "step_00000002").is_dir()
    resume = ["train", "--resume", "--out", tmp_path / "run"]
    assert "give its --reward again" in kiln.run(*resume, status=2).stderr
    kiln.run(
        *resume, "--reward", write_program(tmp_path / "mended", ["print('null' if n % 2 else n)"])
    )


def test_a_run_with_no_signal_stops(kiln, tmp_path):
    flags = ["--reward", "regex:never ever", "--steps", 99, "--group", 2, "--prompts-per-step", 1]
    assert "nothing to learn from" in train(kiln, SHAPE, tmp_path, *flags, status=2).stderr
    resumed = kiln.run("train", "--resume", "--out", tmp_path / "run", status=2)
    assert "nothing to learn from" in resumed.stderr


def test_a_dry_run_scores_the_answers_of_each_form(kiln, tmp_path):
    table = tmp_path / "problems.csv"
    with table.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            [("Problem", "Solution", "Level"), *(each.values() for each in ECHOES)]
        )
    chats = write_json_lines(
        tmp_path / "chats.jsonl", [chat("1+1?", "2"), chat("a", "b", "2+2?", "4")]
    )
    level = write_program(tmp_path / "judge", ["print(int(asked['record'].get('Level', 7)))"])
    for data, wanted in ((table, 1.5), (chats, 7)):
        flags = ["--data", data, "--reward", "number", level, "--dry-run", "--device", "cpu"]
        plan = kiln.run("train", "--model", SHAPE, *flags).stdout
        assert "number gives the data's own answers 1\n" in plan
        assert plan.endswith(f"own answers {wanted}\n")
    assert kiln.json("train", "--model", SHAPE, *flags)["rewards_of_own_answers"] == {
        "number": 1,
        level: 7,
    }
    with table.open() as pipe:
        flags = ["--data", "-", "--format", "csv", "--reward", "number"]
        refusal = kiln.run("train", "--model", SHAPE, *flags, stdin=pipe, status=2).stderr
    assert 'its columns "Level" would be lost' in refusal


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--reward", "choice"], "line 1: --reward choice finds none"),
        (["--reward", "number", "--ignore-field", "answer"], 'no "answer"'),
        (["--reward", "command:/missing"], "cannot run the reward program"),
        (["--reward", "number", "--beta", 0.1], "--beta is for"),
        (["--reward", "number", "--dropout", 0.1], "dropout does not go"),
        (["--reward", "number", "--group", 1], "needs 2 or more"),
        (["--objective", "grpo"], "needs a --reward"),
        ([], "are for --objective grpo"),
    ],
    ids=range(8),
)
def test_what_cannot_be_honoured_is_refused(kiln, flags, phrase, tmp_path):
    assert phrase in train(kiln, SHAPE, tmp_path, *flags, status=2).stderr
