"""The best model, early stopping, config files, TensorBoard, and what a resumed run may change."""

import itertools
import json
import random
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from files import metrics_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MODEL = "layers=1,heads=1,channels=64,context=16"
FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture(scope="module")
def train(kiln, tmp_path_factory):
    """Trains on random letters, so few that the model soon learns them by heart."""
    folder = tmp_path_factory.mktemp("data")
    for seed, name in enumerate(['a "b" #1, é.txt', "val.txt"]):
        (folder / name).write_text("".join(random.Random(seed).choices("abcdefgh", k=200)))

    def run(out, *more, **options):
        flags = ["--model", MODEL, "--data", folder / 'a "b" #1, é.txt', "--val", run.val]
        flags += ["--steps", 100, "--lr", 0.01, "--val-every", 10, "--save-every", 10]
        flags += ["--warmup", 5, "--sample-tokens", 4, "--device", "cpu", "--out", out]
        return kiln.run("train", *flags, *more, **options)

    run.val = folder / "val.txt"
    return run


@pytest.fixture(scope="module")
def overfitted(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("overfitted") / "run"
    return out, train(out)


def validations(run):
    return {line["step"]: line["val_loss"] for line in metrics_of(run) if "val_loss" in line}


def best_step(run):
    return min(validations(run), key=validations(run).get)


def names(run, pattern):
    return sorted(path.name for path in run.glob(pattern))


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_the_best_model_is_kept_named_and_opened(kiln, train, overfitted):
    out, done = overfitted
    step, losses = best_step(out), validations(out)
    assert names(out, "step_*") == [f"step_{s:08}" for s in (80, 90, 100)]
    assert step < 80
    assert names(out, "best_*") == [f"best_{step:08}"]
    assert f"at step {step}. That model is in {out}/best_{step:08}" in done.stdout
    assert "overfitted" in done.stderr
    for model, loss, is_told in ((out / "best", losses[step], False), (out, losses[100], True)):
        result = kiln.run("eval", "--model", model, "--data", train.val, "--json")
        assert json.loads(result.stdout)["loss"] == pytest.approx(loss, rel=16 * 2**-24)
        assert (f"{out}/best gives" in result.stderr) == is_told
    again = json.loads(train(out, "--resume", "--json").stdout)
    assert (again["best_step"], again["best_val_loss"]) == (step, losses[step])


def test_a_last_model_that_was_the_best_outlives_a_longer_run(kiln, train, tmp_path):
    done = train(tmp_path, "--steps", 15, "--warmup", 0, "--val-every", 0, "--schedule", "constant")
    assert "best" not in done.stdout
    assert not names(tmp_path, "best_*")
    assert kiln.json("generate", "--model", tmp_path / "best", "--max-tokens", 1)["tokens"]
    last = weights(tmp_path / "step_00000015")
    kiln.run("train", "--resume", "--out", tmp_path, "--steps", 100)
    assert validations(tmp_path).keys() == {15, 100}
    assert weights(tmp_path / "best_00000015") == last


def test_other_validation_data_starts_the_contest_again(kiln, overfitted, tmp_path):
    out = shutil.copytree(overfitted[0], tmp_path / "run")
    (tmp_path / "hard.txt").write_text("XYZ" * 50)
    flags = ["--steps", 111, "--val", tmp_path / "hard.txt"]
    assert "has changed" in kiln.run("train", "--resume", "--out", out, *flags).stderr
    assert set(names(out, "best_*")) <= {"best_00000100", "best_00000110"}


def test_early_stopping_is_the_same_after_a_resume(kiln, train, overfitted, tmp_path):
    end = best_step(overfitted[0]) + 20
    flags = ["--early-stopping", 2, "--save-every", 7, "--keep", 0]
    done = train(tmp_path / "a", *flags)
    assert "stopping early" in done.stderr
    assert "Sample" in done.stdout
    assert metrics_of(tmp_path / "a")[-1]["step"] == end
    later = [f"step_{s:08}" for s in range(8, end + 1)]
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(*later))
    resume = ["train", "--resume", "--out", tmp_path / "b"]
    kiln.run(*resume)
    for name in (f"step_{end:08}", f"best_{end - 20:08}"):
        assert weights(tmp_path / "b" / name) == weights(tmp_path / "a" / name)
    assert "already finished" in kiln.run(*resume).stderr
    assert "raise --early-stopping" in kiln.run(*resume, "--steps", 200, status=2).stderr
    kiln.run(*resume, "--early-stopping", 0)
    assert weights(tmp_path / "b" / "step_00000100") == weights(overfitted[0] / "step_00000100")
    kiln.run("train", "--resume", "--out", tmp_path / "a", "--early-stopping", 0, "--keep", 1)
    kiln.run("train", "--resume", "--out", tmp_path / "a", "--steps", 110)
    kept = sorted(path.name for path in (tmp_path / "a").glob("step_*"))
    assert kept == [f"step_{step:08}" for step in (end, 100, 110)]


def test_a_run_writes_a_file_that_repeats_it(kiln, overfitted, tmp_path):
    file = overfitted[0] / "config.toml"
    stored = tomllib.loads(file.read_text())
    assert (stored["steps"], stored["lr"], stored["model"]) == (100, 0.01, MODEL)
    kiln.run("train", "--config", file, "--out", tmp_path)
    assert weights(tmp_path / "step_00000100") == weights(overfitted[0] / "step_00000100")
    assert (tmp_path / "config.toml").read_text() == file.read_text()


def test_flags_override_a_config_as_people_save_it(kiln, train, tmp_path):
    lines = ["[train]", f'model = "{MODEL}" # tiny', "data = [", f"  '{train.val}',", "]"]
    lines += ["steps = 1_000", "val_every = 2", "lr = 1e-3", "dropout = 0.5", "raw = true"]
    mine = "\ufeff" + "\r\n".join(lines)
    file = tmp_path / "config.toml"
    file.write_bytes(mine.encode())
    kiln.run("train", "--epochs", 2, "--config", file, "--dropout", 0, "--out", tmp_path)
    flags = json.loads((tmp_path / "run.json").read_text())["flags"]
    wanted = {"--steps": "6", "--val-every": "2", "--lr": "0.001", "--dropout": "0"}
    assert {name: flags[name][0] for name in wanted} == wanted
    assert flags["--raw"] == ["true"]
    assert file.read_bytes() == mine.encode()


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("learning_rate = 1", "no setting --learning-rate"),
        ("steps = 1.5", "--steps 1.5"),
        ("lr = [1, 2]", "--lr: expected one"),
        ('raw = "no"', "true or false"),
        ("val_every = 2", "set twice"),
        ("model = d12", "not TOML"),
    ],
)
def test_a_bad_config_is_named_by_its_line(kiln, tmp_path, line, phrase):
    (tmp_path / "c.toml").write_text(f"val-every = 1\n{line}\n")
    message = kiln.run("train", "--config", tmp_path / "c.toml", status=2).stderr
    assert "c.toml, line 2" in message
    assert phrase in message


def test_tensorboard_reads_each_step_once_after_a_resume(kiln, overfitted, tmp_path):
    out = shutil.copytree(overfitted[0], tmp_path / "run")
    shutil.rmtree(out / "step_00000100")
    kiln.run("train", "--resume", "--out", out, "--lr", 0.02)
    events = EventAccumulator(str(out)).Reload()
    for key in ("loss", "val_loss", "lr", "grad_norm", "tokens_per_s"):
        logged = [(line["step"], np.float32(line[key])) for line in metrics_of(out) if key in line]
        assert [(event.step, event.value) for event in events.Scalars(key)] == logged


def test_more_steps_warm_up_again_and_resume_exactly(kiln, overfitted, tmp_path):
    out = shutil.copytree(overfitted[0], tmp_path / "a")
    refused = ["--steps", 200, "--optimizer", "muon"]
    assert "up again" not in kiln.run("train", "--resume", "--out", out, *refused, status=2).stderr
    done = kiln.run(
        "train", "--resume", "--out", out, "--steps", 200, "--save-every", 3, "--keep", 0
    )
    assert "warms up again over 10 steps" in done.stderr
    rates = [line["lr"] for line in metrics_of(out)]
    # The new schedule's rate is under six times the old one, and a tenth of that gap closes first.
    assert max(b / a for a, b in itertools.pairwise(rates[99:])) < 1.5
    cosine = (1 + np.cos(np.pi * (110 - 5) / (200 - 5))) / 2
    assert rates[110] == pytest.approx(0.01 * (0.1 + 0.9 * cosine), rel=2**-23)
    later = [f"step_{s:08}" for s in range(103, 201)]
    shutil.copytree(out, tmp_path / "b", ignore=shutil.ignore_patterns(*later))
    assert "up again" not in kiln.run("train", "--resume", "--out", tmp_path / "b").stderr
    assert weights(tmp_path / "b" / "step_00000200") == weights(out / "step_00000200")


@pytest.mark.parametrize("steps", [1, 5])
def test_a_model_that_is_not_finite_fails_the_run(train, tmp_path, steps):
    for _ in range(2):
        done = train(tmp_path, "--lr", 1e30, "--steps", steps, "--resume", status=1)
        assert "diverged" in done.stderr
        assert "no good checkpoint" in done.stderr
        assert not done.stdout


def test_a_diverged_run_names_its_last_good_checkpoint(kiln, train, tmp_path):
    train(tmp_path, "--steps", 10)
    flags = ["--steps", 14, "--lr", 1e30, "--save-every", 1]
    done = kiln.run("train", "--resume", "--out", tmp_path, *flags, status=1)
    assert names(tmp_path, "step_*") == ["step_00000010", "step_00000011"]
    assert f"The last good checkpoint is {tmp_path}/step_00000010" in done.stderr


def test_a_run_with_no_checkpoint_starts_again(kiln, overfitted, tmp_path):
    out = shutil.copytree(overfitted[0], tmp_path / "run", ignore=shutil.ignore_patterns("*_0*"))
    assert "starts again" in kiln.run("train", "--resume", "--out", out).stderr
    assert weights(out / "step_00000100") == weights(overfitted[0] / "step_00000100")
    assert (
        "no run there" in kiln.run("train", "--resume", "--out", tmp_path / "rn", status=2).stderr
    )
    assert not (tmp_path / "rn").exists()


def test_a_change_that_would_do_nothing_is_refused(kiln, overfitted, tmp_path):
    out = shutil.copytree(overfitted[0], tmp_path / "run")
    resume = ["train", "--resume", "--out", out]
    for flags, phrase in [
        (["--lr", 0.5], "would have no effect"),
        (["--steps", 95], "has taken 100"),
        (["--steps", 101, "--model", overfitted[0] / "best"], "come from the checkpoint"),
    ]:
        assert phrase in kiln.run(*resume, *flags, status=2).stderr
    assert "no step is left" in kiln.run(*resume, "--batch", 2).stderr
    kiln.run(*resume, "--steps", 101, "--no-keep-best")
    done = kiln.run(*resume, "--steps", 102, "--no-keep-best=false")
    assert "--no-keep-best changes from true to none" in done.stderr


def test_other_entries_never_cost_a_checkpoint(kiln, overfitted, tmp_path):
    out = shutil.copytree(overfitted[0], tmp_path / "run")
    resume = ["train", "--resume", "--out", out, "--steps", 101]
    shutil.copytree(out / "step_00000080", out / "step_00000999")
    assert "step_00000999 holds step 80" in kiln.run(*resume, status=2).stderr
    (out / "step_00000999").rename(out / "step_999")
    (out / "step_100").write_text("notes")
    assert "damaged" not in kiln.run(*resume).stderr
    kept = ["step_00000090", "step_00000100", "step_00000101", "step_100", "step_999"]
    assert names(out, "step_*") == kept


def test_a_stored_run_keeps_its_best_model_and_its_second_warm_up(kiln, tmp_path):
    """Its checkpoint is of step 8, within that warm-up, and its metrics go on to step 16."""
    out = shutil.copytree(FIXTURES / "run_best_v1", tmp_path / "run")
    stored = metrics_of(out)
    result = kiln.json("train", "--resume", "--out", out, cwd=FIXTURES)
    assert [line["lr"] for line in metrics_of(out)] == [line["lr"] for line in stored]
    assert result["best_step"] == best_step(FIXTURES / "run_best_v1") < 8
    assert kiln.json("generate", "--model", out / "best", "--max-tokens", 1)["tokens"]
    again = ["--config", FIXTURES / "run_best_v1" / "config.toml", "--dry-run"]
    assert kiln.json("train", *again, cwd=FIXTURES)["steps"] == 16
