"""What a run trains on and validates on: the length of its rows, its split, and stored runs."""

import json
import shutil
from pathlib import Path

import pytest
from files import metrics_of, write_json_lines

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHAPE = "arch=llama,layers=1,heads=1,channels=8,mlp=8,context=4096"
# Without its two texts, a chat in ChatML takes so many positions of bytes.
FRAME = 20
# Another CPU may round each of three steps' sums its own way.
ROUNDING = 3 * 8 * 2**-24


def chat(question, answer):
    turns = {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def numbered(path, numbers):
    return write_json_lines(path, [chat(f"{i}?", f"{i}!") for i in numbers])


def train(data, *flags):
    model = ["--model", SHAPE, "--tokenizer", "bytes", "--device", "cpu", "--sample-tokens", 2]
    return ["train", *model, "--data", data, *flags]


def plan(kiln, data, *flags):
    return kiln.json(*train(data, "--dry-run", *flags))


@pytest.mark.parametrize("flag", ["--data", "--val"])
def test_rows_fit_the_longest_example(kiln, tmp_path, flag):
    long = write_json_lines(tmp_path / "long.jsonl", [chat("a" * 2500, "b" * 500)])
    short = numbered(tmp_path / "short.jsonl", range(3))
    found = plan(kiln, long) if flag == "--data" else plan(kiln, short, "--val", long)
    assert (found["seq"], found["cut"], found["dropped"]) == (3072, 0, 0)
    assert found["with_stop"] == found["examples"]


def test_an_example_beyond_the_context_is_cut_only_by_seq(kiln, tmp_path):
    short = numbered(tmp_path / "short.jsonl", range(1))
    records = [chat("a", "b" * (63 - FRAME)), chat("a", "b" * (64 - FRAME))]
    data = write_json_lines(tmp_path / "a.jsonl", records)
    model = ["--model", SHAPE.replace("4096", "64") + ",vocab=259", "--tokenizer", "bytes"]
    for command in (
        ["train", *model, "--dry-run", "--data", data],
        ["train", *model, "--dry-run", "--data", short, "--val", data],
        ["eval", *model, "--data", data],
    ):
        message = kiln.run(*command, status=2).stderr
        assert "has 1 example(s) too long" in message
        assert f"{data}, line 2, takes 65" in message
        assert "--seq 64" in message
        done = kiln.run(*command, "--seq", 64)
        assert "1 cut" in done.stdout + done.stderr
    shown = kiln.run("inspect", *model, "--data", data)
    assert "example 2: 66 tokens;" in shown.stdout
    assert "training will refuse this data" in shown.stderr


@pytest.mark.parametrize(
    ("records", "flags", "held_out"),
    [(999, [], 0), (1000, [], 50), (1000, ["--val", "none"], 0), (40, ["--val", 0.25], 10)],
)
def test_how_many_records_are_held_out(kiln, tmp_path, records, flags, held_out):
    found = plan(kiln, numbered(tmp_path / "a.jsonl", range(records)), *flags)
    assert found["examples"] == records - held_out
    assert sum(len(file["lines"]) for file in found["held_out"]) == held_out
    assert found["val_is_trained_on"] == (records == 999)
    assert found["val_examples"] == (20 if records == 999 else held_out)


def test_the_run_names_the_records_that_it_validates_on(kiln, tmp_path):
    data = numbered(tmp_path / "a.jsonl", range(1, 41))
    run = kiln.json(*train(data, "--val", 0.2, "--steps", 2, "--out", tmp_path / "run"))
    (listed,) = json.loads((tmp_path / "run" / "run.json").read_text())["held_out"]
    assert (listed["file"], len(listed["lines"])) == (str(data), 8)
    held_out = numbered(tmp_path / "b.jsonl", listed["lines"])
    scored = kiln.json("eval", "--model", run["model"], "--data", held_out, "--device", "cpu")
    assert scored["loss"] == pytest.approx(run["val_loss"], rel=ROUNDING)


def test_copies_of_training_examples_do_not_validate(kiln, tmp_path):
    data = numbered(tmp_path / "a.jsonl", range(30))
    found = plan(kiln, data, "--val", numbered(tmp_path / "b.jsonl", range(25, 33)))
    assert (found["examples"], found["val_examples"], found["val_copies"]) == (30, 3, 5)
    copies = numbered(tmp_path / "c.jsonl", range(10))
    assert "are in --data too" in kiln.run(*train(data, "--val", copies), status=2).stderr

    # Every odd line has the same chat. Such a record trains, even if the split draws it.
    mixed = numbered(tmp_path / "d.jsonl", [0 if line % 2 else line for line in range(1, 61)])
    found = plan(kiln, mixed, "--val", 0.3)
    lines = found["held_out"][0]["lines"]
    assert {line % 2 for line in lines} == {0}
    assert found["examples"] + len(lines) == 60


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--val", 10], "a fraction below 1"),
        (["--val", "nan"], "--val"),
        (["--val", 0.99], "leave none"),
        (["--val", "none", "--early-stopping", 2], "holds none out"),
        (["--early-stopping", 2], "holds none out"),
        (["--val", 0.5], "write ./0.5"),
    ],
)
def test_validation_that_cannot_be_had_is_refused(kiln, tmp_path, flags, phrase):
    numbered(tmp_path / "0.5", range(1))
    data = numbered(tmp_path / "a.jsonl", range(10))
    assert phrase in kiln.run(*train(data, *flags), status=2, cwd=tmp_path).stderr


@pytest.mark.parametrize(("name", "flags"), [("chats.jsonl", []), ("words.txt", ["--val"])])
def test_a_loss_on_trained_data_is_never_shown_as_validation(kiln, tmp_path, name, flags):
    data = numbered(tmp_path / name, range(9)) if not flags else FIXTURES / name
    command = train(data, *flags, *[data] * len(flags), "--seq", 32, "--steps", 2)
    done = kiln.run(*command, "--out", tmp_path / "run", "--json")
    assert "| on trained data " in done.stderr
    assert "| val " not in done.stderr
    assert json.loads(done.stdout)["val_is_trained_on"]
    assert metrics_of(tmp_path / "run")[-1]["val_is_trained_on"]
    assert "holds none out" in kiln.run(*command, "--early-stopping", 1, status=2).stderr


def test_text_takes_a_fraction_too(kiln, tmp_path):
    (tmp_path / "a.txt").write_text("x" * 1999)  # It has 2000 tokens, with the one that starts it.
    for value, tokens in [(0.25, 1500), ("none", 2000)]:
        assert plan(kiln, tmp_path / "a.txt", "--seq", 16, "--val", value)["tokens"] == tokens


@pytest.mark.parametrize("name", ["words.txt", "chats.jsonl"])
def test_a_run_with_no_validation_resumes_and_finishes(kiln, tmp_path, name):
    flags = ["--val", "none", "--seq", 32, "--steps", 4, "--save-every", 2, "--out", tmp_path]
    run = kiln.json(*train(FIXTURES / name, *flags))
    assert (run["val_loss"], run["best_model"]) == (None, None)
    assert run["sample"]
    shutil.rmtree(run["model"])
    assert kiln.json("train", "--resume", "--out", tmp_path)["loss"] == run["loss"]
    again = kiln.run("train", "--resume", "--out", tmp_path, "--json")
    assert "already finished" in again.stderr
    assert json.loads(again.stdout)["loss"] == run["loss"]


def test_the_loss_before_training_is_kept_and_charted(kiln, tmp_path):
    data, val = numbered(tmp_path / "a.jsonl", range(9)), numbered(tmp_path / "b.jsonl", [9])
    first = kiln.json(*train(data, "--val", val, "--steps", 1, "--out", tmp_path / "one"))
    flags = ["--model", first["model"], "--data", data, "--val", val, "--device", "cpu"]
    flags += ["--steps", 2, "--save-every", 1, "--lr", 1, "--out", tmp_path / "two"]
    shutil.rmtree(kiln.json("train", *flags)["model"])
    kiln.run("train", "--resume", "--out", tmp_path / "two")
    lines = metrics_of(tmp_path / "two")
    assert [line.get("val_loss_before") for line in lines] == [first["val_loss"], None]
    # So high a rate only makes the model worse.
    kiln.run("report", tmp_path / "two", "--out", tmp_path / "page.html")
    assert f"{first['val_loss']:.4f} at step 0" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(("rules", "trained"), [(2, 38), (3, 36)])
def test_a_stored_run_on_chats_keeps_its_split_and_order(kiln, tmp_path, rules, trained):
    """Its checkpoint is of step 3, and its metrics go on to the end of the run that made it."""
    run = shutil.copytree(FIXTURES / f"run_chats_rules_{rules}", tmp_path / "run")
    stored = metrics_of(run)
    notices = kiln.run("train", "--resume", "--out", run, cwd=FIXTURES).stderr
    assert f"{trained} examples" in notices
    assert "reads differently" not in notices
    for key in ("loss", "val_loss"):
        found = [line.get(key, 0) for line in metrics_of(run)]
        assert found == pytest.approx([line.get(key, 0) for line in stored], rel=ROUNDING)
    (listed,) = json.loads((run / "run.json").read_text())["held_out"]
    assert len(listed["lines"]) == 40 - trained


def test_only_a_run_of_an_older_reading_goes_on_with_other_tokens(kiln, tmp_path):
    def resume(name, *flags, status=0):
        if not (tmp_path / name).exists():
            shutil.copytree(FIXTURES / name, tmp_path / name)
        flags = ["--resume", "--out", name, *flags]
        return kiln.run("train", *flags, cwd=tmp_path, status=status).stderr

    # To a run that has only the tokens' checksum, this is the same as a new reading.
    text = (FIXTURES / "chats.jsonl").read_text()
    for name in ("chats.jsonl", "other.jsonl"):
        (tmp_path / name).write_text(text.replace("!", "."))
    assert "its data was" in resume("run_chats_rules_3", status=2)
    assert "its data was" in resume("run_chats_rules_2", "--data", "other.jsonl", status=2)
    assert "its data was" in resume("run_chats_rules_2", "--train-on", "all", status=2)
    assert "reads differently" in resume("run_chats_rules_2")
    assert len(metrics_of(tmp_path / "run_chats_rules_2")) == 6
    # Its new checkpoints are of the present reading.
    (tmp_path / "chats.jsonl").write_text(text)
    assert "its data was" in resume("run_chats_rules_2", "--steps", 7, status=2)
    # Bytes of plain text read as they always have.
    (tmp_path / "words.txt").write_text((FIXTURES / "words.txt").read_text().replace("a", "b"))
    assert "its data was" in resume("run_v1", status=2)


def test_a_run_on_text_cannot_go_on_with_tokens_that_it_lacks(kiln, tmp_path):
    kiln.run(*train(FIXTURES / "words.txt", "--seq", 32, "--steps", 1, "--out", tmp_path))
    flags = ["--resume", "--out", tmp_path, "--data", FIXTURES / "chats.jsonl"]
    assert "--text-field" in kiln.run("train", *flags, status=2).stderr


def test_a_model_keeps_its_document_mask(kiln, tmp_path):
    data = write_json_lines(tmp_path / "a.jsonl", [{"text": f"{i} and {i}"} for i in range(60)])

    def loss(model, *flags):
        flags = ["--model", model, "--data", data, "--seq", 16, "--device", "cpu", *flags]
        return kiln.json("eval", *flags)["loss"]

    def mask_of(model):
        by_choice = {loss(model, "--document-mask", choice): choice for choice in ("on", "off")}
        assert len(by_choice) == 2
        return by_choice[loss(model)]

    def trained(model, name, *flags):
        flags = ["--model", model, "--data", data, "--seq", 16, "--steps", 2, *flags]
        return kiln.json("train", *flags, "--device", "cpu", "--out", tmp_path / name)["model"]

    def exported(model):
        kiln.run("convert", "--model", model, "--to", "hf", "--out", f"{model}_hf")
        return f"{model}_hf"

    masked = trained(SHAPE, "masked", "--tokenizer", "bytes", "--document-mask", "on")
    (Path(masked) / "training_state.json").unlink()
    assert mask_of(masked) == "on"
    assert mask_of(trained(masked, "further")) == "on"
    adapter = trained(masked, "adapter", "--lora", 1, "--document-mask", "off")
    assert mask_of(exported(adapter)) == "off"
    stored = shutil.copytree(FIXTURES / "run_mask_v1", tmp_path / "stored")
    assert mask_of(exported(stored)) == "on"
