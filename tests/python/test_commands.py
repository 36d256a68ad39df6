"""The program, as a user meets it."""

import json

import pytest
from files import header, metrics_of

TINY = "layers=2,heads=1,channels=64,context=32"
SENTENCE = "the quick brown fox jumps over the lazy dog. "


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(SENTENCE * 200)
    return path


def test_train_learns_logs_saves_and_samples(kiln, text, tmp_path, device):
    run = tmp_path / "run"
    done = kiln.run(
        *["train", "--model", TINY, "--data", text, "--out", run, "--device", device],
        *["--steps", 200, "--batch", 8, "--lr", 5e-3, "--val-every", 150, "--save-every", 80],
    )
    assert "brown fox jumps over" in done.stdout
    assert all(word in done.stderr for word in ("step 200/200", "tokens/s", "left"))
    assert "n/a" not in done.stderr
    settings = json.loads((run / "run.json").read_text())
    assert (settings["format"], settings["version"]) == ("kiln-run", 1)
    assert settings["flags"]["--batch"] == ["8"]
    metrics = metrics_of(run)
    assert [line["step"] for line in metrics] == list(range(1, 201))
    assert metrics[0].keys() == {"step", "loss", "grad_norm", "lr", "ms", "tokens_per_s"}
    assert [line["step"] for line in metrics if "val_loss" in line] == [150, 200]
    assert metrics[0]["loss"] > 5
    assert metrics[-1]["val_loss"] < 0.2
    saved = sorted(path.name for path in run.glob("step_*"))
    assert saved == ["step_00000080", "step_00000160", "step_00000200"]
    assert kiln.json("eval", "--model", run, "--data", text, "--device", device)["loss"] < 0.2


def test_two_processes_with_one_seed_write_the_same_bits(kiln, text, tmp_path, device):
    def weights(name, *flags):
        common = ["--data", text, "--steps", 6, "--dropout", 0.1, "--tokens-per-step", 256]
        kiln.run(
            "train", "--model", TINY, "--out", tmp_path / name, "--device", device, *common, *flags
        )
        return (tmp_path / name / "step_00000006" / "model.safetensors").read_bytes()

    first = weights("a")
    assert weights("b", "--val-every", 2, "--no-graph") == first
    assert weights("c", "--seed", 1) != first


def test_a_bad_token_late_in_the_data_keeps_what_was_learned(kiln, tmp_path):
    shard = tmp_path / "shard.bin"
    with shard.open("wb") as file:
        file.write(header(20240520, 1, 80 << 20))
        file.seek(150 << 20)  # Past what is checked at the start.
        file.write(b"\xff\0" * (1 << 20))
        file.truncate(1024 + (160 << 20))
    flags = ["--model", TINY + ",vocab=100", "--data", shard, "--out", tmp_path / "run"]
    assert "has the id 255" in kiln.run("train", *flags, "--device", "cpu", status=2).stderr
    steps = len(metrics_of(tmp_path / "run"))
    assert (tmp_path / "run" / f"step_{steps:08}" / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--seq", 33], "context is 32"),
        (["--batch", 0], "--batch 0"),
        (["--batch", "many"], "--batch many"),
        (["--lr", "nan"], "--lr nan"),
        (["--dropout", 1], "--dropout 1"),
        (["--steps", -3], "--steps -3"),
        (["--tokens-per-step", 100], "multiple of --batch"),
        (["--model", "d13"], "d12, d24"),
        (["--model", TINY + ",vocab=100"], "has the id 256"),
        (["--model", "layers=1,heads=1,channels=8,context=9999", "--seq", 9000], "9001 tokens"),
        (["--model", "layers=1000,heads=1,channels=65536,context=32"], "is free on"),
        (["--val", "missing.txt"], "missing.txt: no file matches"),
        (["--tokenizer", "gpt2"], "HF_HUB_OFFLINE is set"),
        (["--precision", "bf16"], "needs a GPU"),
        (["--kernel", "gelu=fast"], "it has cpu"),
        (["--colour"], "--colour"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(kiln, text, tmp_path, flags, phrase):
    common = ["--model", TINY, "--data", text, "--out", tmp_path / "run", "--device", "cpu"]
    assert phrase in kiln.run("train", *common, *flags, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_another_programs_files_are_never_overwritten(kiln, text, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("theirs")
    for out, phrase in [(tmp_path, "another program"), (text, "it is a file")]:
        flags = ["--model", TINY, "--data", text, "--out", out, "--resume"]
        assert phrase in kiln.run("train", *flags, status=2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["metrics.jsonl", "text.txt"]


def test_bench_decode_reports_a_rate_and_its_limit(kiln, device):
    flags = ["--model", TINY + ",vocab=331", "--device", device, "--tokens", 40, "--repeats", 1]
    result = kiln.json("bench", "decode", *flags)
    assert result["precision"] == ("fp32" if device == "cpu" else "bf16")
    assert result["tokens_per_s"] > 0
    assert result["limit_tokens_per_s"] > 0


def test_verify_writes_a_file_that_it_reads(kiln, tmp_path, device):
    flags = ["verify", "--model", TINY + ",vocab=331", "--device", device]
    kiln.run(*flags, "--write", tmp_path / "file.bin")
    assert (
        "0 of 22 checks failed" in kiln.run(*flags, "--activations", tmp_path / "file.bin").stdout
    )
    assert (
        "FAILED"
        in kiln.run(*flags, "--activations", tmp_path / "file.bin", "--seed", 1, status=1).stdout
    )
    result = kiln.json(*flags)
    assert len(result["attention"]) == 2
    # A device that was compared with itself would show no error at all.
    assert all(row["rmse"] > 0 for row in result["checks"] if row["kernel"] == "matmul")


def test_bench_step_profiles_each_op(kiln, device):
    flags = ["--model", TINY + ",vocab=331", "--device", device, "--steps", 3, "--profile"]
    result = kiln.json("bench", "step", *flags)
    rows = {row["kernel"]: row for row in result["profile"]}
    assert rows["layernorm"]["calls"] == 5
    assert all(row["ms"] > 0 and row["floor_ms"] > 0 for row in rows.values())


def test_bench_kernel_checks_and_times_variants(kiln, device):
    shape = ["--batch", 2, "--seq", 16, "--channels", 64, "--device", device]
    rows = kiln.json("bench", "kernel", "gelu_backward", *shape)["rows"]
    assert {row["variant"] for row in rows} == (
        {"cpu"} if device == "cpu" else {"packed", "scalar"}
    )
    assert len(rows) == (1 if device == "cpu" else 14)
    assert "gelu, gelu_backward" in kiln.run("bench", "kernel", "gleu", status=2).stderr
    done = kiln.run("bench", "kernel", "gelu", "--variant", "fast", *shape, status=2)
    assert rows[0]["variant"] in done.stderr
    listed = {
        row["kernel"]: row for row in kiln.json("bench", "kernel", "--list", *shape)["kernels"]
    }
    assert set(listed["gelu_backward"]["variants"]) == {row["variant"] for row in rows}
    assert "attention_backward" in listed
