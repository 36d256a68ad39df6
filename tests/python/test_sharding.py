"""--shard: ranks that each hold a part of the layers give the run of one rank that holds all."""

import signal

import oracle
import pytest
from families import CONFIGS
from files import CHOICES, PAIRS, metrics_of, write_json_lines
from ranks import Job

SHAPE = "arch=llama,layers=5,heads=2,channels=64,context=32,mlp=128"
STEP = ["--batch", 1, "--tokens-per-step", 5 * 32]  # No rank count here divides five micro-batches.
GRPO = [
    "--reward",
    "regex:^[\\x00-\\x7f]",
    "--group",
    4,
    "--prompts-per-step",
    4,
    "--max-tokens",
    3,
]


@pytest.fixture
def job(kiln, tmp_path):
    return Job(kiln, tmp_path)


@pytest.fixture
def train(job, tmp_path):
    def run(out, *flags, ranks=1, device="cpu", model=SHAPE, records=PAIRS):
        command = ["train", "--model", model, "--tokenizer", "bytes", "--seq", 32, "--steps", 4]
        command += ["--data", write_json_lines(tmp_path / "data.jsonl", records), "--val", 0.2]
        command += ["--lr", 0.003, "--val-every", 2, "--sample-tokens", 3, "--out", tmp_path / out]
        job.finish_by_hand(ranks, [*command, "--device", device, "--precision", "fp32", *flags])

    return run


def assert_same_run(folder, sharded, whole):
    for ours, theirs in zip(metrics_of(folder / sharded), metrics_of(folder / whole), strict=True):
        for key in {"loss", "grad_norm", "val_loss", "reward"} & theirs.keys():
            # The ranks add the same fp32 terms in another order.
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4, abs=1e-6), (key, ours["step"])
    assert (folder / sharded / "samples.jsonl").read_text() == (
        folder / whole / "samples.jsonl"
    ).read_text()


@pytest.mark.parametrize(
    ("ranks", "flags", "records"),
    [
        (2, STEP, PAIRS),
        (3, [*STEP, "--optimizer", "muon", "--recompute", "block"], PAIRS),
        (4, [*STEP, "--lora", 4], PAIRS),
        (3, [*STEP, "--lora", 4, "--quantize", "nf4"], PAIRS),
        (2, STEP, CHOICES),
        (3, GRPO, PAIRS),
    ],
    ids=["adamw", "muon", "lora", "qlora", "dpo", "grpo"],
)
def test_sharded_ranks_give_one_ranks_run(train, device, ranks, flags, records, tmp_path):
    train("whole", *flags, device=device, records=records)
    train("sharded", *flags, "--shard", ranks=ranks, device=device, records=records)
    assert_same_run(tmp_path, "sharded", "whole")


@pytest.mark.heavy
@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_can_be_sharded(train, name, tmp_path):
    oracle.random_model(CONFIGS[name]).save_pretrained(tmp_path / "model")
    train("whole", *STEP, model=tmp_path / "model")
    train("sharded", *STEP, "--shard", ranks=2, model=tmp_path / "model")
    assert_same_run(tmp_path, "sharded", "whole")


def test_a_checkpoint_resumes_on_other_ranks_sharded_or_not(kiln, job):
    kiln.run(*job.command("1"))
    job.under_mpirun(3, *job.command("3", "--shard"))
    job.assert_same_losses("3", "1")
    for source, ranks, flag in [
        ("3", 2, "--shard"),
        ("3", 4, "--shard=false"),
        ("1", 2, "--shard"),
    ]:
        job.cut_short(source, out := f"{source}-to-{ranks}")
        kiln.run(*job.command(out, "--resume", "--gpus", ranks, flag), env=job.env)
        job.assert_same_losses(out, "1")


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("flags", [[], ["--lora", 4, "--quantize", "nf4"]], ids=["full", "qlora"])
def test_in_bf16_a_checkpoint_resumes_on_other_nccl_ranks(kiln, job, flags):
    def command(out, *more):
        return job.command(out, "--model", SHAPE, "--device", "cuda", *flags, *more)

    kiln.run(*command("1"))
    job.finish_by_hand(3, command("3", "--shard"))
    job.cut_short("3", "2")
    job.finish_by_hand(2, command("2", "--shard", "--resume"))
    for out in ("3", "2"):
        job.assert_same_losses(out, "1", 2**-8)


def test_a_killed_rank_leaves_a_sharded_run_that_resumes(kiln, job, device):
    endless = job.command("run", "--steps", 10**6, "--keep", 2, "--shard", "--device", device)
    with job.by_hand(endless, endless) as ranks:
        job.await_checkpoint("run", ranks[0])
        ranks[1].send_signal(signal.SIGKILL)
        assert "died" in ranks[0].communicate(timeout=60)[1]
    saved = max(int(path.name[5:]) for path in (job.folder / "run").glob("step_????????"))
    again = job.command("run", "--steps", saved + 1, "--resume", "--device", device)
    errors = kiln.run(*again).stderr
    assert f"step_{saved:08}" in errors
    assert "damaged" not in errors


def test_the_plan_takes_the_least_that_fits_the_budget(kiln, job):
    def plan(*flags, **options):
        common = [
            "--model",
            "arch=llama,layers=32,heads=2,channels=128,context=64",
            "--data",
            job.data,
        ]
        common += [
            "--tokenizer",
            "bytes",
            "--seq",
            64,
            "--batch",
            8,
            "--device",
            "cpu",
            "--dry-run",
        ]
        return kiln.json("train", *common, "--gpus", 4, *flags, env=job.env, **options)

    def within(size):
        found = plan("--memory", size / 2**30)
        assert found["memory_bytes"] <= size
        assert found["batch"] * found["micro_batches"] == 32
        return found["batch"] < 8, found["shard"]

    leanest = ["--batch", 1, "--tokens-per-step", 32 * 64, "--recompute", "block"]
    roomy, lean, sharded = (
        plan(*flags)["memory_bytes"] for flags in ([], leanest, [*leanest, "--shard"])
    )
    # In fp32 a parameter takes 8 + 16 / 4 bytes, and 16 / 4 when it is sharded.
    assert sharded < 0.45 * lean
    assert within(roomy + 1) == (False, False)
    assert within(roomy - 1) == (True, False)
    assert within(lean - 1)[1]
    with pytest.raises(AssertionError, match="--memory allows"):
        within(sharded // 2)
