"""Several ranks give one rank's run, and none outlives another's end. All meet on loopback."""

import os
import random
import signal
from pathlib import Path

import pytest
from files import write_shard
from ranks import FP32_ROUNDING, MODEL, Job


@pytest.fixture
def job(kiln, tmp_path):
    return Job(kiln, tmp_path)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_any_number_of_ranks_gives_one_ranks_losses_and_resumes_on_another(kiln, job, optimizer):
    def command(out, *more):
        return job.command(out, "--optimizer", optimizer, *more)

    kiln.run(*command("1"))
    for ranks in (2, 3, 4):
        done = job.under_mpirun(ranks, *command(str(ranks)))
        job.assert_same_losses(str(ranks), "1")
        assert done.stdout.count("Validation loss") == 1
    job.cut_short("3", "resumed")
    assert "step_00000004" in job.under_mpirun(2, *command("resumed", "--resume")).stderr
    job.assert_same_losses("resumed", "1")


def test_gpus_and_slurm_start_ranks_too(kiln, job):
    kiln.run(*job.command("1"))
    assert "5 ranks" in kiln.run(*job.command("5", "--gpus", 5), env=job.env).stderr
    job.assert_same_losses("5", "1")
    env = job.env | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    env["SLURM_JOB_ID"] = str(os.getpid())
    with kiln.start(*job.command("slurm"), env=env | {"SLURM_PROCID": "1"}) as second:
        kiln.run(*job.command("slurm"), env=env | {"SLURM_PROCID": "0"})
        assert second.wait(timeout=60) == 0
    job.assert_same_losses("slurm", "1")


@pytest.mark.parametrize(
    ("victim", "number", "reason"),
    [(2, signal.SIGKILL, "died"), (0, signal.SIGKILL, "died"), (1, signal.SIGSTOP, "silent")],
)
def test_a_lost_rank_ends_the_others_and_leaves_a_checkpoint(kiln, job, victim, number, reason):
    endless = job.command("run", "--steps", 10**6, "--keep", 2, "--rank-timeout", 4)
    with job.by_hand(endless, endless, endless) as ranks:
        job.await_checkpoint("run", ranks[0])
        ranks[victim].send_signal(number)
        for rank in ranks[:victim] + ranks[victim + 1 :]:
            assert reason in rank.communicate(timeout=60)[1]
            assert rank.returncode == 1
    done = kiln.run("eval", "--model", job.folder / "run", "--data", job.data, "--device", "cpu")
    assert "damaged" not in done.stderr


def test_a_rank_killed_under_mpirun_leaves_a_run_that_resumes(kiln, job):
    endless = job.command("run", "--steps", 10**6, "--keep", 2)
    with kiln.start(*endless, before=job.mpirun(3), env=job.env) as mpirun:
        try:
            job.await_checkpoint("run", mpirun)
            ranks = Path(f"/proc/{mpirun.pid}/task/{mpirun.pid}/children").read_text().split()
            os.kill(int(ranks[-1]), signal.SIGKILL)
            mpirun.communicate(timeout=60)
        finally:
            mpirun.terminate()
    assert mpirun.returncode != 0
    saved = max(int(path.name[5:]) for path in (job.folder / "run").glob("step_????????"))
    errors = job.under_mpirun(2, *job.command("run", "--steps", saved + 1, "--resume")).stderr
    assert f"step_{saved:08}" in errors
    assert "damaged" not in errors


def test_a_signal_to_one_rank_has_all_save_and_stop(job):
    endless = job.command("run", "--steps", 10**6, "--keep", 2)
    with job.by_hand(endless, endless) as ranks:
        job.await_checkpoint("run", ranks[0])
        ranks[1].terminate()
        assert "which is saved" in ranks[0].communicate(timeout=60)[1]
        assert [rank.wait(timeout=60) for rank in ranks] == [128 + signal.SIGTERM] * 2


def test_ranks_that_disagree_are_told_at_the_start(job):
    other = job.folder / "other.txt"
    other.write_text(job.data.read_text().replace("clay", "loam"))
    plain = job.command("run")
    moved = [other if word == job.data else word for word in plain]
    for command, subject in ((job.command("run", "--lr", 0.5), "--lr"), (moved, "the data")):
        with job.by_hand(plain, command) as ranks:
            for rank in ranks:
                assert f"the ranks disagree on {subject}" in rank.communicate(timeout=60)[1]
                assert rank.returncode == 2


@pytest.mark.parametrize("zero", [0, 1])
def test_llmcs_flags_start_ranks_and_resume_them(kiln, job, zero):
    model = job.folder / "model.bin"
    kiln.run("convert", "--model", f"{MODEL},vocab=200", "--to", "llmc-fp32", "--out", model)
    write_shard(job.folder / "ids.bin", random.Random(0).choices(range(200), k=2000))
    flags = ["llmc", "-e", model, "-i", "ids.bin", "-j", "ids.bin", "-b", 2, "-t", 8, "-x", 6]
    flags += ["-n", 3, "-o", "out", "-y", 1, "-s", 0, "-m", 2, "-z", zero, "--device", "cpu"]
    flags += ["-pn", 2, "-pg", 2, "-pi", "fs", "-pf", job.folder]
    states = [job.folder / "out" / f"state_00000006_{rank:05}.bin" for rank in (0, 1)]

    def run():
        with kiln.start(*flags, "-pr", 1, cwd=job.folder, env=job.env) as second:
            text = kiln.run(*flags, "-pr", 0, cwd=job.folder, env=job.env).stdout
            assert "step" not in second.communicate(timeout=60)[0]
        return text.count("| loss"), [path.read_bytes() for path in states]

    steps, whole = run()
    assert steps == 6
    (job.folder / "out" / "DONE_00000006").unlink()
    assert run() == (3, whole)


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("precision", "optimizer", "tolerance"),
    [("fp32", "adamw", FP32_ROUNDING), ("bf16", "adamw", 2**-8), ("fp8", "muon", 2**-4)],
)
def test_two_nccl_ranks_on_one_card(kiln, job, precision, optimizer, tolerance):
    def command(out, *more):
        how = ["--precision", precision, "--optimizer", optimizer]
        return job.command(out, "--device", "cuda", "--batch", 2, *how, *more)

    kiln.run(*command("1"))
    job.finish_by_hand(2, command("2"))
    job.assert_same_losses("2", "1", tolerance)
    job.cut_short("2", "eager")
    job.finish_by_hand(2, command("eager", "--resume", "--no-graph"))
    eager, replayed = job.weights("eager"), job.weights("2")
    assert all(eager[name].equal(replayed[name]) for name in replayed)
