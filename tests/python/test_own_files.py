"""kiln removes or replaces only what it wrote, and each output appears whole or not at all."""

import fcntl
import itertools
import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
from files import metrics_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY = ["--model", "arch=llama,layers=1,heads=2,channels=16,context=16", "--tokenizer", "bytes"]
DATA = ["--data", FIXTURES / "words.txt", "--sample-tokens", 0, "--device", "cpu"]
# It takes long enough to write that a test can catch it unfinished.
LARGE = ["--model", "layers=24,heads=8,channels=512,context=16", "--tokenizer", "bytes"]


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def steps(run):
    return [int(name[5:]) for name in names(run, "step_????????")]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_for(process, folder, pattern):
    while not names(folder, pattern):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def loss_of(kiln, model, *flags):
    return kiln.json("eval", "--model", model, "--data", FIXTURES / "digits.txt", *flags)["loss"]


def train(kiln, out, *flags, **options):
    return kiln.run("train", *TINY, *DATA, "--out", out, *flags, **options)


def resume(kiln, out, *flags, **options):
    return kiln.run("train", "--resume", "--out", out, *flags, **options)


def test_folders_named_by_date_outlive_a_run_and_are_not_its_models(kiln, tmp_path):
    for name in ("best_20241231", "step_20241231", "step_00000000"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    kiln.run("convert", *TINY, "--to", "hf", "--out", tmp_path / "step_20250101")
    before = contents(tmp_path)
    train(kiln, tmp_path, "--steps", 3, "--save-every", 1, "--val-every", 1, "--keep", 1)
    resume(kiln, tmp_path, "--steps", 5)
    assert contents(tmp_path).items() >= before.items()
    assert steps(tmp_path) == [0, 3, 5, 20241231, 20250101]
    assert loss_of(kiln, tmp_path) == loss_of(kiln, tmp_path / "step_00000005")


def test_a_backup_of_the_best_model_stays_and_is_not_the_best(kiln, tmp_path):
    out = shutil.copytree(FIXTURES / "run_best_v1", tmp_path / "run")
    backup = shutil.copytree(out / "best_00000002", out / "best_20241231")
    before = contents(backup)
    flags = ["--resume", "--out", out, "--val", FIXTURES / "words.txt"]
    assert kiln.json("train", *flags, cwd=FIXTURES)["best_step"] > 2
    assert not (out / "best_00000002").exists()
    assert contents(backup) == before


@pytest.mark.parametrize("name", ["step_00000002/a.txt", "best_00000001/a.txt", "tuning.txt"])
def test_a_name_that_the_run_needs_is_refused_before_it_starts(kiln, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert name.split("/")[0] in train(kiln, tmp_path, "--steps", 2, status=2).stderr
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_pruning_leaves_what_the_user_added_changed_or_linked(kiln, tmp_path):
    run = tmp_path / "run"
    train(kiln, run, "--steps", 5, "--save-every", 1, "--keep", 0)
    (run / "step_00000001" / "model.gguf").write_text("mine")
    config = run / "step_00000002" / "config.json"
    config.write_text(config.read_text().replace("silu", "SILU"))
    (run / "step_00000003").symlink_to((run / "step_00000003").rename(tmp_path / "moved"))
    moved = contents(tmp_path / "moved")
    (run / "step_00000004" / "model.safetensors").touch()
    resume(kiln, run, "--steps", 7, "--keep", 1)
    assert steps(run) == [1, 2, 3, 5, 7]  # The run was once finished at step 5.
    assert names(run / "step_00000001") == ["model.gguf"]
    assert names(run / "step_00000002") == ["config.json"]
    assert contents(tmp_path / "moved") == moved


@pytest.mark.parametrize("base", ["first", "first/best", "first/step_00000001"])
def test_an_adapter_outlives_the_run_of_its_base_and_moves_with_its_own(kiln, tmp_path, base):
    train(kiln, tmp_path / "first", "--steps", 2, "--save-every", 1)
    command = ["train", "--model", tmp_path / base, *DATA, "--lora", 2, "--resume"]
    command += ["--out", tmp_path / "adapter"]
    saved = Path(kiln.json(*command, "--steps", 1)["model"])
    kept = Path(json.loads((saved / "adapter_config.json").read_text())["base_model_name_or_path"])
    assert kept.parent == tmp_path / "adapter"
    assert (kept / "model.safetensors").stat().st_nlink == 2
    assert "optimizer.safetensors" not in names(kept)
    loss = loss_of(kiln, saved)
    shutil.rmtree(tmp_path / "first")
    kiln.run(*command, "--steps", 2)
    moved = (tmp_path / "adapter").rename(tmp_path / "moved")
    assert loss_of(kiln, moved / saved.name) == loss
    assert names(moved, "base_*") == [kept.name]


def test_a_repeated_command_resumes_a_fine_tune_whose_starting_model_is_gone(kiln, tmp_path):
    train(kiln, tmp_path / "first", "--steps", 1)
    command = ["train", "--model", tmp_path / "first", *DATA, "--resume", "--out", tmp_path / "run"]
    kiln.run(*command, "--steps", 1)
    shutil.rmtree(tmp_path / "first")
    assert kiln.json(*command, "--steps", 2)["steps"] == 2


def test_a_base_that_is_removed_before_the_first_checkpoint_is_written_anew(kiln, tmp_path):
    train(kiln, tmp_path / "first", "--steps", 1)
    loss = loss_of(kiln, tmp_path / "first")
    flags = ["--model", tmp_path / "first", *DATA, "--lora", 2, "--lr", 0, "--steps", 10**7]
    with kiln.start("train", *flags, "--val-every", 0, "--out", tmp_path / "run") as process:
        log = tmp_path / "run" / "metrics.jsonl"
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.002)
        shutil.rmtree(tmp_path / "first")
        process.terminate()
        assert "which is saved" in process.communicate()[1]
    assert loss_of(kiln, tmp_path / "run") == loss


def test_a_stored_adapter_finds_the_base_in_its_run_and_resumes(kiln, tmp_path):
    """Its checkpoint is of step 2, and its metrics go on to step 4. Its base began in bf16."""
    out = shutil.copytree(FIXTURES / "run_kept_base_v1", tmp_path / "run")
    stored = [line["loss"] for line in metrics_of(out)]
    resume(kiln, out, cwd=FIXTURES)
    assert [line["loss"] for line in metrics_of(out)] == pytest.approx(stored, rel=2**-18)
    kiln.run("convert", "--model", out, "--to", "hf", "--out", tmp_path / "merged")
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.heavy
@pytest.mark.parametrize("lora", [[], ["--lora", 2]])
def test_the_newest_and_the_best_model_open_while_the_run_replaces_them(kiln, tmp_path, lora):
    flags = ["--steps", 10**7, "--warmup", 0, "--lr", 1e-5, "--batch", 1, "--val-tokens", 16, *lora]
    flags += ["--save-every", 1, "--keep", 1, "--val-every", 1, "--out", tmp_path]
    with (
        (tmp_path / "log").open("w+") as log,
        kiln.start("train", *TINY, *DATA, *flags, stderr=log) as process,
    ):
        try:
            for pattern in ("step_????????", "best_????????"):
                wait_for(process, tmp_path, pattern)
            for tries, model in enumerate(itertools.cycle([tmp_path, tmp_path / "best"])):
                assert process.poll() is None
                if tries >= 30 and max(steps(tmp_path)) > 30:
                    break
                done = kiln.run("generate", "--model", model, "--prompt", "a", "--max-tokens", 1)
                assert "passing over" not in done.stderr
        finally:
            process.kill()


def test_a_best_model_that_cannot_be_written_fails_the_run_at_its_end(kiln, tmp_path):
    """A best model with no checksums is not removed, and so is in the way."""
    old = shutil.copytree(FIXTURES / "run_best_v1" / "best_00000002", tmp_path / "best_00000002")
    (old / "checksums.txt").unlink()
    before = contents(old)
    # With a rate of 0, the first validation stays the best.
    done = train(kiln, tmp_path, "--lr", 0, "--steps", 3, "--val-every", 2, status=1)
    assert "the best model, of step 2, was not saved" in done.stderr.splitlines()[-1]
    assert steps(tmp_path) == [3]
    assert contents(old) == before


@pytest.mark.parametrize(
    ("to", "number"),
    [("hf", signal.SIGTERM), ("gguf", signal.SIGINT), ("llmc-fp32", signal.SIGUSR1)],
)
def test_a_signal_leaves_nothing_behind(kiln, tmp_path, to, number):
    # A shell starts its background jobs with SIGINT ignored.
    options = {"before": ["env", "--default-signal"]}
    with kiln.start("convert", *LARGE, "--to", to, "--out", tmp_path / "m", **options) as process:
        wait_for(process, tmp_path, "m.*/model.*" if to == "hf" else "m.*")
        process.send_signal(number)
    assert process.returncode == -number
    assert not names(tmp_path)


def test_the_next_writer_clears_a_killed_ones_litter_and_no_live_ones(kiln, tmp_path):
    with kiln.start("convert", *LARGE, "--to", "hf", "--out", tmp_path / "m") as process:
        wait_for(process, tmp_path, "m.*/model.*")
        process.kill()
    here, elsewhere = (tmp_path / f"m.{pid}.kiln-partial" for pid in (os.getpid(), 2**22 + 1))
    here.touch()
    with elsewhere.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        kiln.run("convert", *TINY, "--to", "hf", "--out", tmp_path / "m")
        assert set(tmp_path.iterdir()) == {tmp_path / "m", here, elsewhere}
        train(kiln, tmp_path, "--steps", 1)
        assert set(tmp_path.glob("*.kiln-partial")) == {here, elsewhere}


def test_a_file_that_appears_during_the_write_and_a_dead_link_are_not_replaced(kiln, tmp_path):
    out = tmp_path / "m"
    with kiln.start("convert", *LARGE, "--to", "llmc-bf16", "--out", out) as process:
        wait_for(process, tmp_path, "m.*")
        out.write_text("mine")
        assert "exists already" in process.communicate()[1]
    assert contents(tmp_path) == {out: b"mine"}
    (tmp_path / "link").symlink_to("unmounted/model.gguf")
    kiln.run("convert", *TINY, "--to", "gguf", "--out", tmp_path / "link", status=2)
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize(
    "command",
    [
        ["convert", *TINY, "--to", "hf"],
        ["convert", *TINY, "--to", "gguf"],
        ["tokenize", FIXTURES / "words.txt", "--tokenizer", "bytes"],
        ["train-tokenizer", FIXTURES / "words.txt", "--vocab", 260],
        ["report", FIXTURES / "run_best_v1"],
    ],
)
def test_a_write_that_fails_is_a_failed_command_and_leaves_nothing(kiln, tmp_path, command):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1100, 1100))

    done = kiln.run(*command, "--out", tmp_path / "out", preexec_fn=limit_files, status=1)
    assert "cannot write" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stdout", [">&-", ">/dev/full"])
@pytest.mark.parametrize("command", [["--version"], ["generate", *TINY, "--max-tokens", 2]])
def test_a_result_that_cannot_be_printed_is_a_failed_command(kiln, command, stdout):
    done = kiln.run(*command, before=["sh", "-c", f'exec "$@" {stdout}', "sh"], status=1)
    assert "stdout" in done.stderr
