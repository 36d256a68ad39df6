"""Whatever happens to the process or the disk, the run goes on to the same bits."""

import itertools
import json
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from files import metrics_of

MODEL = "layers=1,heads=1,channels=64,context=16"
STEPS = 200
FIXTURES = Path(__file__).parent.parent / "fixtures"


def text_with_an_outlier():
    """Four words in a random order, and in their midst three rows' worth of other characters.

    A pass over it takes 50 steps. So whatever the order of the rows, the last 50 steps meet the
    outlier, and the model has met it too seldom to have learned it.
    """
    rng = random.Random(0)
    words = " ".join(rng.choices(["clay", "glaze", "fire", "kiln"], k=700))
    outlier = bytes(rng.sample(range(ord("!"), ord("a")), 3 * 16)).decode()
    return (words[:1600] + outlier + words[1600:])[: 50 * 64 + 1]


class Run:
    """One run, with all that a checkpoint must carry in play."""

    def __init__(self, kiln, folder, device, *settings):
        self.settings = settings
        self.kiln, self.device, self.data = kiln, device, folder / "data.txt"
        self.data.write_text(text_with_an_outlier())
        self.whole = folder / "whole"
        kiln.run(*self.command(self.whole), "--keep", 0)
        self.expected = self.outcome(self.whole)

    def command(self, out, *more):
        flags = ["--model", MODEL, "--data", self.data, "--out", out, "--device", self.device]
        flags += ["--steps", STEPS, "--batch", 2, "--tokens-per-step", 64, "--dropout", 0.1]
        flags += ["--lr", 0.01, "--schedule", "constant", "--skip-loss-z", 2, "--skip-norm-z", 1]
        flags += ["--val", self.data, "--val-tokens", 64, "--val-every", 14]
        flags += ["--save-every", 7, "--keep", 2]
        flags += self.settings
        return ["train", *flags, "--sample-every", 49, "--sample-tokens", 8, "--resume", *more]

    def outcome(self, out):
        lines = [line | {"ms": 0, "tokens_per_s": 0} for line in metrics_of(out)]
        files = sorted((out / f"step_{STEPS:08}").glob("*.safetensors"))
        return lines, [path.read_bytes() for path in files], (out / "samples.jsonl").read_text()

    def stopped_at(self, step, out):
        """A copy of the whole run without its checkpoints after `step`."""
        kept = {f"step_{s:08}" for s in (step - 7, step)}
        skipped = [path.name for path in self.whole.glob("step_*") if path.name not in kept]
        return shutil.copytree(self.whole, out, ignore=shutil.ignore_patterns(*skipped))

    def finish(self, out, *more):
        done = self.kiln.run(*self.command(out), *more)
        assert self.outcome(out) == self.expected
        return done.stderr

    def start_endless(self, out):
        process = self.kiln.start(*self.command(out, "--steps", 10**6, "--save-every", 0))
        while not (out / "metrics.jsonl").exists() or (out / "metrics.jsonl").stat().st_size < 999:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        return process


@pytest.fixture(scope="module")
def run(kiln, tmp_path_factory):
    return Run(kiln, tmp_path_factory.mktemp("run"), "cpu")


def test_a_resumed_run_is_the_whole_one_bit_for_bit(kiln, tmp_path, device):
    run = Run(kiln, tmp_path, device)
    lines = run.expected[0]
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    # The outlier check looks back 128 steps, so it skips this one only if its history was restored.
    assert "loss outlier" in {line.get("skipped") for line in lines[147:]}
    assert "step_00000147" in run.finish(run.stopped_at(147, tmp_path / "a"))
    kiln.run("train", "--resume", "--out", run.stopped_at(98, tmp_path / "b"))
    assert run.outcome(tmp_path / "b") == run.expected


@pytest.mark.heavy
def test_muon_resumes_bit_for_bit(kiln, tmp_path, device):
    run = Run(kiln, tmp_path, device, "--optimizer", "muon")
    out = run.stopped_at(147, tmp_path / "run")
    assert "--optimizer" in kiln.run(*run.command(out, "--optimizer", "adamw"), status=2).stderr
    assert "step_00000147" in run.finish(out)


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_fp8_resumes_bit_for_bit(kiln, tmp_path, optimizer):
    run = Run(kiln, tmp_path, "cuda", "--optimizer", optimizer, "--precision", "fp8")
    assert "step_00000147" in run.finish(run.stopped_at(147, tmp_path / "run"))


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
def test_a_bf16_state_resumes_bit_for_bit_from_a_smaller_file(kiln, tmp_path):
    run = Run(kiln, tmp_path, "cuda", "--optimizer-state", "bf16")
    out = run.stopped_at(147, tmp_path / "run")
    stored = (out / "step_00000147" / "optimizer.safetensors").read_bytes()
    assert b'"BF16"' in stored
    assert b'"F32"' not in stored
    kiln.run("train", "--resume", "--out", out)
    assert run.outcome(out) == run.expected


@pytest.mark.parametrize(("optimizer", "cause"), [("adamw", "a GPU"), ("muon", "for AdamW")])
def test_a_bf16_state_is_refused_where_it_cannot_be_kept(kiln, run, tmp_path, optimizer, cause):
    flags = ["--optimizer-state", "bf16", "--optimizer", optimizer]
    assert cause in kiln.run(*run.command(tmp_path / "run", *flags), status=2).stderr


def test_fp8_without_the_hardware_says_what_it_needs(kiln, run, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = ["--model", MODEL, "--data", run.data, "--out", tmp_path / "run", "--precision", "fp8"]
    assert "compute capability 8.9" in kiln.run("train", *flags, status=2).stderr
    assert "only imitates" in kiln.run("train", *flags, "--device", "cpu", "--steps", 1).stderr


@pytest.fixture(scope="module")
def kill_at():
    """Makes a command prefix that sends SIGKILL at the main thread's nth such system call."""
    strace = ["strace", "--output=/dev/null"]
    if not shutil.which("strace") or subprocess.run([*strace, "true"]).returncode != 0:
        pytest.skip("strace is missing, or may not trace here")

    def prefix(call, nth, path=None):
        only = [f"--trace-path={path}"] if path else []
        return [*strace, *only, f"--inject=/^{call}:signal=KILL:when={nth}"]

    return prefix


@pytest.mark.heavy
def test_kill_9_at_every_third_step(kiln, run, tmp_path, kill_at):
    """Checkpoints are written in the background every 7 steps, so some kills cut one short."""
    out = tmp_path / "run"
    for step in range(2, STEPS, 3):
        # A resumed run logs its checkpoint's step again, and each line is one write.
        first = max((int(path.name[5:]) for path in out.glob("step_????????")), default=1)
        before = kill_at("write", step - first + 1, out / "metrics.jsonl")
        done = kiln.run(*run.command(out), before=before, status=-signal.SIGKILL)
        assert "damaged" not in done.stderr
        assert [line["step"] for line in metrics_of(out)] == list(range(1, step))
    assert "Resuming from" in run.finish(out)
    assert not list(out.glob("*partial"))


@pytest.mark.heavy
@pytest.mark.parametrize("call", ["fsync", "rename", "unlink"])
def test_kill_9_at_each_change_to_the_disk(kiln, run, tmp_path, kill_at, call):
    """The main thread reopens the run, saves the last checkpoint and removes the oldest."""
    for nth in itertools.count(1):
        out = run.stopped_at(196, tmp_path / str(nth))
        done = kiln.run(*run.command(out), before=kill_at(call, nth), status=None)
        if done.returncode == 0:
            break
        assert done.returncode == -signal.SIGKILL, done.stderr
        assert "damaged" not in run.finish(out)
        assert not list(out.glob("*partial"))
    assert nth > len(list((out / f"step_{STEPS:08}").iterdir()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_a_second_process_is_kept_out(kiln, run, tmp_path, number):
    out = tmp_path / "run"
    with run.start_endless(out) as process:
        try:
            assert "another process" in kiln.run(*run.command(out), status=2).stderr
        finally:
            process.send_signal(number)
        assert "which is saved" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    steps = len(metrics_of(out))
    assert [path.name for path in out.glob("step_*")] == [f"step_{steps:08}"]
    kiln.run("train", "--resume", "--out", out, "--steps", steps + 2)
    assert [line["step"] for line in metrics_of(out)] == list(range(1, steps + 3))


def test_a_flipped_bit_in_any_file_falls_back_on_the_checkpoint_before(kiln, run, tmp_path):
    rng = random.Random(0)
    names = sorted(path.name for path in (run.whole / "step_00000196").iterdir())
    assert len(names) == 7
    for index, name in enumerate(names * 2):
        out = run.stopped_at(196, tmp_path / str(index))
        path = out / "step_00000196" / name
        data = bytearray(path.read_bytes())
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        if name == "model.safetensors":
            assert "damaged" in kiln.run("generate", "--model", out, "--max-tokens", 1).stderr
            assert "damaged" in kiln.run("generate", "--model", path.parent, status=2).stderr
        messages = run.finish(out)
        assert "step_00000196, which is damaged" in messages
        assert f"Resuming from {out}/step_00000189" in messages
        assert (out / "step_00000196.damaged" / name).read_bytes() == data


def test_a_run_with_only_damaged_checkpoints_is_left_alone(kiln, run, tmp_path):
    out = run.stopped_at(7, tmp_path / "run")
    (out / "step_00000007" / "optimizer.safetensors").write_bytes(b"")
    assert "all of its checkpoints" in kiln.run(*run.command(out), status=2).stderr
    assert len(metrics_of(out)) == STEPS


def test_a_file_size_limit_leaves_the_last_checkpoint_whole(kiln, run, tmp_path):
    out = run.stopped_at(98, tmp_path / "run")
    limit = (out / "step_00000098" / "optimizer.safetensors").stat().st_size - 1

    def set_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    assert "File too large" in kiln.run(*run.command(out), preexec_fn=set_limit, status=1).stderr
    assert sorted(path.name for path in out.glob("step_*")) == ["step_00000091", "step_00000098"]
    run.finish(out)


def test_a_full_disk_leaves_the_last_checkpoint_whole(kiln, run, tmp_path):
    disk, out = tmp_path / "disk", tmp_path / "run"
    disk.mkdir()
    size = sum(path.stat().st_size for path in (run.whole / "step_00000007").iterdir()) * 5 // 2
    mount = f"mount -t tmpfs -o size={size} none {disk}"
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*private, mount], capture_output=True).returncode != 0:
        pytest.skip("cannot mount a small file system here")
    script = f'{mount} && "$@"; status=$?; cp -r {disk} {out}; exit $status'
    done = kiln.run(*run.command(disk), before=[*private, script, "sh"], status=1)
    assert "No space left on device" in done.stderr
    assert sorted(path.name for path in out.glob("step_*")) == ["step_00000007", "step_00000014"]
    assert "damaged" not in run.finish(out)


def test_a_finished_run_says_so_and_is_never_overwritten(kiln, run):
    before = (run.whole / "metrics.jsonl").read_bytes()
    assert "already finished" in kiln.run(*run.command(run.whole)).stderr
    assert kiln.json(*run.command(run.whole))["val_loss"] == run.expected[0][-1]["val_loss"]
    assert "--resume" in kiln.run(*run.command(run.whole)[:-1], status=2).stderr
    assert (run.whole / "metrics.jsonl").read_bytes() == before


def test_a_run_of_a_later_version_is_left_alone(kiln, run, tmp_path):
    path = run.stopped_at(98, tmp_path / "run") / "run.json"
    later = json.dumps(json.loads(path.read_text()) | {"version": 2})
    path.write_text(later)
    assert "run.json has version 2" in kiln.run(*run.command(path.parent), status=2).stderr
    assert path.read_text() == later
    path.write_text(later[:20])  # Damage is no obstacle: the checkpoint has the settings too.
    run.finish(path.parent)


def test_another_micro_batch_is_fine_and_other_changes_are_named(kiln, run, tmp_path):
    out = run.stopped_at(98, tmp_path / "run")
    other = tmp_path / "other.txt"
    other.write_text(run.data.read_text().replace("fire", "fyre", 1))
    resume = ["train", "--resume", "--out", out]
    for flags, phrase in [
        (["--data", other], "its data was"),
        (["--model", MODEL.replace("64", "32")], "model shape was layers=1,heads=1,channels=64"),
        (["--seq", 8], "--seq was 16"),
        (["--seed", 1], "--seed was 0"),
        (["--tokens-per-step", 32], "--tokens-per-step was 64"),
    ]:
        assert phrase in kiln.run(*resume, *flags, status=2).stderr
    assert len(metrics_of(out)) == STEPS

    def loss_after(name, *flags):
        folder = run.stopped_at(98, tmp_path / name)
        flags = ["--out", folder, "--steps", 101, "--dropout", 0, *flags]
        assert "--dropout changes from 0.1 to 0" in kiln.run("train", "--resume", *flags).stderr
        return metrics_of(folder)[-1]["loss"]

    assert loss_after("a", "--batch", 1) == pytest.approx(loss_after("b"), rel=64 * 2**-24)


def test_the_last_few_and_the_milestones_stay(kiln, run, tmp_path):
    kiln.run(*run.command(tmp_path / "a", "--steps", 50, "--keep-every", 20))
    assert sorted(int(path.name[5:]) for path in (tmp_path / "a").glob("step_*")) == [
        20,
        40,
        49,
        50,
    ]
    flags = ["--steps", 5, "--save-every", 0, "--save-minutes", 1e-9, "--keep", 0]
    kiln.run(*run.command(tmp_path / "b", *flags))
    assert len(list((tmp_path / "b").glob("step_*"))) == 5


def test_a_diverged_run_stops_with_finite_checkpoints(kiln, run, tmp_path):
    done = kiln.run(*run.command(tmp_path, "--lr", 1e30, "--save-every", 1), status=1)
    assert "5 steps in a row" in done.stderr
    assert [line.get("skipped") for line in metrics_of(tmp_path)] == [None] + ["not finite"] * 5
    assert [path.name for path in tmp_path.glob("step_*")] == ["step_00000001"]


@pytest.mark.heavy
def test_resuming_takes_no_more_memory_than_starting(kiln, run, tmp_path):
    flags = ["--model", "layers=2,heads=4,channels=512,context=16,vocab=20000", "--device", "cpu"]
    flags += ["--data", run.data, "--out", tmp_path, "--resume", "--sample-tokens", 0]
    starting = kiln.peak_bytes("train", *flags, "--steps", 1)
    # One more copy of the weights would be 63 MiB. A huge page or two may differ by chance.
    assert kiln.peak_bytes("train", *flags, "--steps", 2) < starting + (8 << 20)


@pytest.mark.parametrize("name", ["run_v1"])
def test_a_stored_run_opens_and_goes_on(kiln, tmp_path, name):
    """Its checkpoint is of step 140, and its metrics go on to the end of the run that made it."""
    out = shutil.copytree(FIXTURES / name, tmp_path / name)
    stored = metrics_of(out)
    kiln.run("report", out, "--out", tmp_path / "page.html")
    assert kiln.json("generate", "--model", out, "--prompt", "the", "--max-tokens", 3)["tokens"]
    kiln.run("train", "--resume", "--out", out, cwd=FIXTURES)
    assert json.loads((out / "run.json").read_text())["flags"]["--steps"] == ["150"]
    for found, expected in zip(metrics_of(out), stored, strict=True):
        assert found.get("skipped") == expected.get("skipped")
        # Another CPU may round each of ten steps' sums of 64 terms its own way.
        assert found["loss"] == pytest.approx(expected["loss"], rel=10 * 8 * 2**-24)
    assert any("skipped" in line for line in stored[140:])
