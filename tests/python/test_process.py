"""The program behaves the same however, and on whatever share of a machine, it is started."""

import os
import subprocess

import pytest
from files import metrics_of

MODEL = "layers=1,heads=1,channels=8,context=8"


@pytest.fixture
def train(tmp_path):
    (tmp_path / "text.txt").write_text("abc " * 50)
    flags = ["--model", MODEL, "--data", tmp_path / "text.txt", "--steps", 3, "--device", "cpu"]
    return ["train", *flags, "--sample-tokens", 2]


def test_threads_spin_briefly_unless_the_user_says_otherwise(kiln):
    def spins(*variables, command=("--version",)):
        clean = ["env", "-u", "OMP_WAIT_POLICY", "-u", "GOMP_SPINCOUNT", "OMP_DISPLAY_ENV=verbose"]
        shown = kiln.run(*command, before=[*clean, *variables]).stderr
        return int(shown.split("GOMP_SPINCOUNT = '")[1].split("'")[0])

    assert 0 < spins() <= 3000
    assert spins(command=("train", "--help")) == spins()
    assert spins(command=("chat", "--help")) == spins(command=("bench", "decode", "--help")) > 3000
    assert spins("OMP_WAIT_POLICY=active") > 10**9


@pytest.mark.parametrize(("quota", "threads"), [("50000", 1), ("max", None)])
def test_threads_keep_to_a_containers_quota(kiln, train, quota, threads):
    cores = len(os.sched_getaffinity(0))
    groups = "/sys/fs/cgroup"
    script = f'mount -t tmpfs none {groups} && echo {quota} 100000 > {groups}/cpu.max && "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if cores < 2 or subprocess.run([*private, "true"], capture_output=True).returncode != 0:
        pytest.skip("it needs two cores, and a private mount")
    done = kiln.run(*train, "--dry-run", before=[*private, "env", "-u", "OMP_NUM_THREADS"])
    assert f"CPU ({threads or cores} threads)" in done.stdout


@pytest.mark.parametrize("closed", ["2>&-", ">&- 2>&-", "<&- >&- 2>&-"])
def test_closed_standard_streams_leave_the_logs_clean(kiln, train, tmp_path, closed):
    shell = ["sh", "-c", f'exec "$@" {closed}', "sh"]
    # The run is whole, but with stdout closed its result could not be printed.
    status = 1 if ">&-" in closed.split() else 0
    kiln.run(*train, "--out", tmp_path / "run", before=shell, status=status)
    assert [line["step"] for line in metrics_of(tmp_path / "run")] == [1, 2, 3]
    assert (tmp_path / "run" / ".lock").read_bytes() == b""
    assert len((tmp_path / "run" / "samples.jsonl").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    "words",
    [
        ["train", "--out", "--resume"],
        ["train", "--val", "--lr=1"],
        ["generate", "--model", MODEL, "--prompt", "--json"],
        ["report", "run", "--out", "-h"],
        ["llmc", "-o", "-y"],
    ],
)
def test_no_flag_takes_the_next_flag_as_its_value(kiln, tmp_path, words):
    assert "needs a value" in kiln.run(*words, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_a_joined_value_may_be_empty_or_look_like_a_flag(kiln):
    flags = ["generate", "--model", MODEL, "--max-tokens", 1]
    assert kiln.run(*flags, "--prompt=--json").stdout.startswith("--json")
    assert kiln.run(*flags, "--prompt", "--- a").stdout.startswith("--- a")
    assert kiln.json(*flags, "--prompt=")["tokens"] == kiln.json(*flags)["tokens"]
