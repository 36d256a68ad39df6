"""--offload: a run that keeps things in host memory has the bits of one that does not."""

import json
import signal

import pytest
from files import CHOICES, PAIRS, metrics_of, write_json_lines
from ranks import Job

SHAPE = "arch=llama,layers=8,heads=2,channels=64,context=32,mlp=128"


def budgets_of(kiln, *command):
    """The GiB of each plan for ever less memory, by what it offloads, while the batch stays."""
    plan = kiln.json(*command, "--dry-run")
    assert (plan["offload"], plan["host_bytes"]) == ([], 0)
    batch, budgets = plan["batch"], {}
    reserve = "cuda" in command  # GiB for CUDA itself.
    while plan["batch"] == batch:
        budgets[tuple(plan["offload"])] = (plan["memory_bytes"] + 1) / 2**30 + reserve
        less = plan["memory_bytes"] - 1
        flags = ["--dry-run", "--json", "--offload", "--memory", less / 2**30 + reserve]
        done = kiln.run(*command, *flags, status=None)
        if "--memory allows" in done.stderr:
            break
        plan = json.loads(done.stdout)
        assert plan["memory_bytes"] <= less
    return budgets


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flags", "records"),
    [
        ([], PAIRS),
        (["--optimizer", "muon"], PAIRS),
        (["--lora", 4, "--quantize", "nf4"], PAIRS),
        (["--lora", 4], CHOICES),
    ],
    ids=["adamw", "muon", "qlora", "dpo"],
)
def test_each_step_of_offloading_saves_memory_and_changes_no_bit(
    kiln, device, flags, records, tmp_path
):
    command = ["train", "--model", SHAPE, "--tokenizer", "bytes", "--seq", 32, "--steps", 3]
    command += ["--data", write_json_lines(tmp_path / "data.jsonl", records), "--val", 0.2]
    command += ["--batch", 2, "--tokens-per-step", 4 * 32, "--sample-tokens", 3, *flags]
    command += ["--device", device]

    def outcome(name, *more):
        errors = kiln.run(*command, "--out", tmp_path / name, *more).stderr
        (weights,) = (tmp_path / name).glob("step_00000003/*model.safetensors")
        losses = [(line.get("loss"), line.get("val_loss")) for line in metrics_of(tmp_path / name)]
        samples = (tmp_path / name / "samples.jsonl").read_text()
        return errors, (losses, samples, weights.read_bytes())

    _, whole = outcome("whole")
    budgets = budgets_of(kiln, *command)
    assert any("weights" in names for names in budgets)
    for names in budgets.keys() - {()}:
        errors, own = outcome("-".join(names), "--offload", "--memory", budgets[names])
        assert f"offloads its {', '.join(names)}" in errors
        assert own == whole


def test_a_killed_run_resumes_without_offloading(kiln, device, tmp_path):
    job = Job(kiln, tmp_path)
    command = job.command("run", "--device", device)
    budget = min(budgets_of(kiln, *command).values())
    endless = [*command, "--steps", 10**6, "--keep", 2, "--offload", "--memory", budget]
    with job.by_hand(endless) as (process,):
        job.await_checkpoint("run", process)
        process.send_signal(signal.SIGKILL)
        assert "offloads its" in process.communicate(timeout=60)[1]
    saved = max(int(path.name[5:]) for path in (tmp_path / "run").glob("step_????????"))
    errors = kiln.run(*command, "--steps", saved + 1, "--resume").stderr
    assert f"step_{saved:08}" in errors
    assert "damaged" not in errors
    assert "offloads its" not in errors


def test_a_host_that_is_too_small_is_refused_before_loading(kiln, tmp_path):
    # The activations alone take 1023 × 2²⁰ × 1024 × 4 bytes, which is 4 TiB.
    shape = "arch=llama,layers=1024,heads=8,channels=1024,context=64,mlp=64"
    (tmp_path / "text.txt").write_text("kiln " * 400_000)
    flags = ["--model", shape, "--tokenizer", "bytes", "--data", tmp_path / "text.txt"]
    flags += ["--lora", 1, "--batch", 2**14, "--val", "none", "--sample-tokens", 0]
    flags += ["--device", "cpu", "--offload", "--memory", 200, "--dry-run"]
    assert "of host memory" in kiln.run("train", *flags, status=2).stderr
