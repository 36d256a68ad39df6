"""The k presets, their ingredients, and budgets in tokens and minutes."""

import json
import math
import random
import shutil
from pathlib import Path

import chats
import llama_cpp
import oracle
import pytest
import torch
from families import CONFIGS
from files import metrics_of, write_json_lines
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).parent.parent / "fixtures"
WORDS = FIXTURES / "words.txt"
SEQ = 32
START = 256  # The byte tokenizer's token before each document.


@pytest.fixture(scope="module")
def texts():
    rng = random.Random(0)
    words = ["clay", "glaze", "fire", "kiln"]
    return [" ".join(rng.choices(words, k=rng.randint(1, 9))) for _ in range(60)]


@pytest.fixture(scope="module")
def documents(texts, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "documents.jsonl"
    return write_json_lines(path, [{"text": text} for text in texts])


@pytest.fixture
def train(documents, tmp_path):
    flags = ["train", "--data", documents, "--val", documents, "--tokenizer", "bytes"]
    return [*flags, "--seq", SEQ, "--sample-tokens", 0, "--out", tmp_path / "run"]


def flags_of(run):
    stored = json.loads((run / "run.json").read_text())["flags"]
    return {name: " ".join(values) for name, values in stored.items()}


def loss_with_documents_apart(model, texts):
    """Runs each piece that a document has in a window as a sequence of its own."""
    ids = [token for text in texts for token in (START, *text.encode())]
    cuts = [i for i in range(len(ids) - 1) if i % SEQ == 0 or ids[i] == START] + [len(ids) - 1]
    total = 0
    for first, end in zip(cuts, cuts[1:], strict=False):
        with torch.no_grad():
            logits = model(torch.tensor([ids[first:end]])).logits[0].double()
        targets = torch.tensor(ids[first + 1 : end + 1])
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    # The mean of many fp32 losses, each of which is within a few roundings.
    return pytest.approx(total / (len(ids) - 1), rel=8 * 2**-24)


@pytest.mark.heavy
def test_a_preset_learns_and_opens_in_transformers(kiln, train, texts, documents, device, tmp_path):
    exact = ["--device", device, "--precision", "fp32"]
    result = kiln.json(*train, "--model", "k2", "--steps", 20, "--batch", 4, *exact)
    # A head of zeros finds each token as likely.
    assert metrics_of(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(257), rel=2**-22)
    # The texts have 15 different tokens, so anything less needs their context or frequencies.
    assert result["val_loss"] < math.log(15)
    model = AutoModelForCausalLM.from_pretrained(result["model"]).eval()
    assert type(model).__name__ == "Qwen3ForCausalLM"
    assert result["val_loss"] == loss_with_documents_apart(model, texts)

    evaluate = ["eval", "--model", result["model"], "--data", documents, "--seq", SEQ, *exact]
    assert kiln.json(*evaluate)["loss"] == result["val_loss"]
    assert kiln.json(*evaluate, "--document-mask", "off")["loss"] != loss_with_documents_apart(
        model, texts
    )


@pytest.mark.heavy
def test_a_preset_opens_in_llama_cpp(kiln, train, tmp_path):
    result = kiln.json(*train, "--model", "k6", "--steps", 3, "--batch", 2, "--device", "cpu")
    model = AutoModelForCausalLM.from_pretrained(result["model"]).eval()
    out = tmp_path / "model.gguf"
    kiln.run("convert", "--model", result["model"], "--to", "gguf", "--dtype", "f32", "--out", out)
    with llama_cpp.serving(out) as server:
        assert llama_cpp.next_token_error(server, model, [START, *b"clay gla"]) < 2**-14


def test_training_hides_documents_from_each_other(kiln, tmp_path):
    """The one step takes each row once, at a rate of 0."""
    texts = ["fire the kiln", "clay", "glaze the pots, and wait for them to dry", "cool"]
    assert sum(len(text) + 1 for text in texts) == 2 * SEQ + 1
    data = write_json_lines(tmp_path / "data.jsonl", [{"text": text} for text in texts])
    model = oracle.random_model(CONFIGS["qwen3"]).eval()
    model.save_pretrained(tmp_path / "model")
    flags = ["--model", tmp_path / "model", "--data", data, "--val", data, "--tokenizer", "bytes"]
    flags += ["--seq", SEQ, "--batch", 2, "--steps", 1, "--lr", 0, "--device", "cpu"]
    masked = kiln.json("train", *flags, "--document-mask", "on", "--out", tmp_path / "on")
    plain = kiln.json("train", *flags, "--out", tmp_path / "off")
    assert masked["loss"] == loss_with_documents_apart(model, texts) != plain["loss"]


def test_the_embedding_and_the_head_have_rates_of_their_own(kiln, train, device, tmp_path):
    """AdamW's first step moves a weight by its rate, if the gradient is far above epsilon."""
    oracle.random_model(CONFIGS["qwen3"]).save_pretrained(tmp_path / "model")
    flags = ["--model", tmp_path / "model", "--steps", 1, "--lr", 1e-3, "--weight-decay", 0]
    flags += ["--embedding-lr-factor", 30, "--head-lr-factor", 0.5, "--device", device]
    result = kiln.json(*train, *flags, "--precision", "fp32")
    before = load_file(tmp_path / "model" / "model.safetensors")
    factors = {"model.embed_tokens.weight": 30, "lm_head.weight": 0.5}
    for name, after in load_file(Path(result["model"]) / "model.safetensors").items():
        moved = (after - before[name]).abs().max().item()
        # A weight near 1 is rounded to within 2⁻²⁴, which is under 2⁻¹³ of the step.
        assert moved == pytest.approx(1e-3 * factors.get(name, 1), rel=2**-12), name


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "lr", "values"),
    [
        ("k2", 0.005 * math.sqrt(768 / 128), [10, 0.95, 0.9, 0.95, 0.1]),
        ("k6", 0.0032 * math.sqrt(768 / 384), [30, 0.88, 0.75, 0.995, 0.4]),
    ],
)
def test_a_preset_has_the_defaults_in_the_manual(kiln, train, model, lr, values, tmp_path):
    kiln.run(*train, "--model", model, "--steps", 1, "--batch", 1)
    stored = flags_of(tmp_path / "run")
    names = ["--embedding-lr-factor", "--muon-momentum", "--beta1", "--beta2", "--weight-decay"]
    assert [float(stored[name]) for name in names] == values
    # The rate is rounded to fp32 and then to decimal text, each time by at most 2⁻²⁴ of itself.
    assert float(stored["--lr"]) == pytest.approx(lr, rel=2**-23)


@pytest.mark.heavy
def test_a_flag_overrides_a_presets_default_even_with_the_usual_value(kiln, train, tmp_path):
    usual = {"--optimizer": "adamw", "--embedding-lr-factor": "1", "--weight-decay": "0.1"}
    usual |= {"--beta1": "0.9", "--beta2": "0.95"}
    usual |= {"--batch": "4", "--init": "normal", "--document-mask": "off", "--lr": "0.001"}
    kiln.run(*train, "--model", "k6", "--steps", 1, *(word for f in usual.items() for word in f))
    stored = flags_of(tmp_path / "run")
    assert {name: stored[name] for name in usual} == usual
    assert stored["--tokens-per-step"] == str(4 * SEQ)
    assert metrics_of(tmp_path / "run")[0]["loss"] != pytest.approx(math.log(257), rel=2**-22)


@pytest.mark.heavy
@pytest.mark.parametrize(("lr", "decay"), [(0.01, "0.4"), (6, "0.25"), (20, "0.1")])
def test_a_presets_decay_falls_with_the_sum_of_its_rates(kiln, train, lr, decay, tmp_path):
    """The run must train with the decay that it stores."""
    flags = ["--model", "k6", "--steps", 2, "--lr", lr, "--batch", 1]
    flags += ["--optimizer", "adamw", "--device", "cpu"]
    by_default = kiln.json(*train, *flags)["val_loss"]
    assert flags_of(tmp_path / "run")["--weight-decay"] == decay
    shutil.rmtree(tmp_path / "run")
    assert kiln.json(*train, *flags, "--weight-decay", decay)["val_loss"] == by_default


@pytest.mark.heavy
def test_k12_has_at_most_30_percent_more_parameters_than_gpt2_and_d12_keeps_the_usual_defaults(
    kiln,
):
    flags = ["train", "--data", FIXTURES / "run_v1" / "metrics.jsonl", "--format", "text"]
    flags += ["--tokenizer", "bytes", "--dry-run", "--steps", 200, "--device", "cpu"]
    d12, k12 = (kiln.json(*flags, "--model", model) for model in ("d12", "k12"))
    assert (d12["parameters"], d12["lr"], d12["warmup"], d12["batch"]) == (124439808, 6e-4, 80, 4)
    with_gpt2_tokens = k12["parameters"] + 2 * 768 * (50257 - 257)
    assert with_gpt2_tokens <= 1.3 * d12["parameters"]


@pytest.mark.heavy
def test_a_budget_of_tokens_is_kept_and_chooses_a_size_that_the_data_can_feed(kiln, tmp_path):
    large = tmp_path / "large.bin"
    with large.open("wb") as file:
        file.truncate(2 * 20_000_000)

    def plan(data, *flags):
        more = ["--tokenizer", "bytes", "--dry-run", "--device", "cpu", "--seq", SEQ]
        return kiln.json("train", "--data", *data, *more, *flags)

    ids = [large, "--bin-dtype", "uint16"]
    small, big = plan(ids, "--tokens", 8e6), plan(ids, "--tokens", 6e7)
    assert (small["model"], big["model"]) == ("k2", "k4")
    assert small["lr"] > big["lr"]
    assert small["micro_batches"] < big["micro_batches"]
    per_step = big["micro_batches"] * big["batch"] * big["seq"]
    assert big["steps"] * per_step <= 6e7 < (big["steps"] + 1) * per_step
    starved = plan([WORDS], "--tokens", 6e7)
    assert starved["model"] == "k2"
    assert starved["micro_batches"] < small["micro_batches"]
    assert plan([WORDS], "--tokens", 1000, "--model", "d6")["steps"] == 1000 // (4 * SEQ)


def test_a_folder_is_not_taken_for_the_preset_that_a_budget_chose(kiln, train, tmp_path):
    (tmp_path / "k2").mkdir()
    assert kiln.json(*train, "--tokens", 100, "--dry-run", cwd=tmp_path)["model"] == "k2"


@pytest.mark.parametrize("model", [[], ["--model", "layers=1,heads=1,channels=64,context=32"]])
def test_minutes_become_steps_by_one_timing_which_a_resume_keeps(kiln, train, model, tmp_path):
    command = [*train, *model, "--minutes", 0.005, "--resume"]
    first = kiln.run(*command, "--json")
    assert "timing a few steps" in first.stderr
    facts = json.loads((tmp_path / "run" / "run.json").read_text())["facts"]

    def steps_in(milliseconds):
        return max(int(milliseconds / float(facts["ms per step"])), 1)

    assert json.loads(first.stdout)["steps"] == steps_in(300)
    again = kiln.run(*command).stderr
    assert "already finished" in again
    assert "timing" not in again
    longer = ["train", "--resume", "--out", tmp_path / "run", "--minutes", 10, "--dry-run"]
    assert kiln.json(*longer)["steps"] == steps_in(600_000)


@pytest.mark.heavy
def test_ranks_agree_on_a_budget_and_train_as_one_does(kiln, train, tmp_path):
    assert kiln.json(*train, "--minutes", 0.005, "--gpus", 3, "--device", "cpu")["steps"] >= 1
    assert int(flags_of(tmp_path / "run")["--tokens-per-step"]) % (3 * SEQ) == 0
    flags = ["--model", "k2", "--steps", 4, "--tokens-per-step", 3 * SEQ, "--device", "cpu"]
    losses = []
    for ranks in (1, 3):
        shutil.rmtree(tmp_path / "run")
        losses.append(kiln.json(*train, *flags, "--gpus", ranks)["val_loss"])
    assert losses[1] == pytest.approx(losses[0], rel=2**-18)


@pytest.mark.parametrize("again", ["the same command", "no flags", "its config"])
@pytest.mark.heavy
def test_a_presets_run_repeats_bit_for_bit(kiln, train, again, device, tmp_path):
    command = [*train, "--tokens", 5 * 2048, "--save-every", 3, "--device", device, "--resume"]
    last = Path(kiln.json(*command)["model"])
    whole = (last / "model.safetensors").read_bytes()
    shutil.rmtree(last)
    out = tmp_path / "run"
    result = {
        "the same command": command,
        "no flags": ["train", "--resume", "--out", out],
        "its config": ["train", "--config", out / "config.toml", "--out", tmp_path / "other"],
    }[again]
    assert (Path(kiln.json(*result)["model"]) / "model.safetensors").read_bytes() == whole


def test_a_stored_presets_run_goes_on_with_its_own_defaults(kiln, tmp_path):
    """Its checkpoint is of step 4, and its metrics go on to step 8."""
    out = shutil.copytree(FIXTURES / "run_mask_v1", tmp_path / "run")
    stored = metrics_of(out)
    kiln.run("train", "--resume", "--out", out, cwd=FIXTURES)
    for found, expected in zip(metrics_of(out), stored, strict=True):
        # Another CPU may round each of four steps' sums of 64 terms its own way.
        assert found["loss"] == pytest.approx(expected["loss"], rel=4 * 8 * 2**-24)
    refusal = kiln.run(
        "train", "--resume", "--out", out, "--document-mask", "off", status=2, cwd=FIXTURES
    )
    assert "its --document-mask was on" in refusal.stderr


def test_a_preset_trains_on_chats(kiln, tmp_path):
    data = write_json_lines(
        tmp_path / "chats.jsonl", [chats.chat(f"{i}?", f"{i}!") for i in range(40)]
    )
    flags = ["train", "--model", "k2", "--data", data, "--tokenizer", "bytes", "--steps", 3]
    flags += ["--seq", 64, "--out", tmp_path / "run"]
    assert "never attend" in kiln.run(*flags, "--document-mask", "off", status=2).stderr
    assert kiln.json(*flags)["val_loss"] < math.log(257)


TINY = ["--model", "layers=1,heads=1,channels=64,context=32"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "k3"], "k2 to k64 in steps of 2"),
        (["--tokens", 100, "--minutes", 1], "--tokens and --minutes exclude each other"),
        (["--tokens", 100, "--steps", 1], "--steps and --tokens exclude each other"),
        (["--tokens", 100, "--lora", 4], "--lora needs a --model"),
        (["--lora", 4], "--lora needs a --model"),
        (["--minutes", 0], "--minutes"),
        ([*TINY, "--head-lr-factor", 2], "head is its embedding"),
        ([*TINY, "--lora", 4, "--embedding-lr-factor", 2], "need --train-embeddings"),
        ([*TINY, "--lora", 4, "--init", "zero"], "exclude each other"),
        (["--model", FIXTURES / "run_v1", "--init", "normal"], "--init is for fresh weights"),
    ],
)
def test_what_cannot_be_honoured_is_refused(kiln, documents, flags, cause, tmp_path):
    done = kiln.run("train", "--data", documents, *flags, "--out", tmp_path / "run", status=2)
    assert cause in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "warmup"),
    [
        (["--steps", 99], 4),
        (["--steps", 611], 244),
        (["--steps", 1000], 250),
        (["--steps", 6000], 300),
        (["--steps", 611, "--optimizer", "muon"], 30),
    ],
)
def test_adamw_from_scratch_warms_up_for_longer(kiln, train, flags, warmup):
    assert kiln.json(*train, *TINY, *flags, "--dry-run")["warmup"] == warmup


@pytest.mark.parametrize(
    ("flags", "notice", "is_given"),
    [
        (["--model", "k2", "--batch", 1, "--epochs", 5], "5.0 passes", True),
        (["--model", "k2"], "passes", False),
    ],
)
def test_a_wasteful_run_gets_a_notice(kiln, train, flags, notice, is_given):
    assert (notice in kiln.run(*train, *flags, "--dry-run").stderr) == is_given
