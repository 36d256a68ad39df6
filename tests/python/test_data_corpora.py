"""Shards and their tokenizer, the cache for large text, mixing, and the validation set."""

import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from documents import TINY, write
from files import metrics_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

FIXTURES = Path(__file__).parents[1] / "fixtures"
PROSE = "".join(f"The kiln is at {degrees} degrees. " for degrees in range(200))
CODE = "".join(f"x[{index}]={index * index};\n" for index in range(300))


def losses_of(run):
    return [(line["loss"], line.get("val_loss")) for line in metrics_of(run)]


def saved_tokenizer(path, text):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": ["<|endoftext|>"], "show_progress": False}
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=270, initial_alphabet=alphabet, **options)
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.save(str(path))
    return tokenizer


def test_a_shard_brings_its_tokenizer_and_refuses_another(kiln, tmp_path):
    write(tmp_path, {"a.txt": PROSE})
    mine = saved_tokenizer(tmp_path / "mine.json", PROSE)
    saved_tokenizer(tmp_path / "other.json", CODE)

    def run(*args, status=0):
        return kiln.run(*args, cwd=tmp_path, status=status).stderr

    for name in ("mine", "other"):
        run("tokenize", "a.txt", "--tokenizer", f"{name}.json", "--out", f"{name}/a.bin")
    # This is all that llm.c reads of a shard.
    data = (tmp_path / "mine/a.bin").read_bytes()
    ids = [0, *mine.encode(PROSE).ids]
    assert np.frombuffer(data, np.int32, 3).tolist() == [20240520, 1, len(ids)]
    assert np.frombuffer(data, np.uint16, offset=1024).tolist() == ids

    train = ["train", *TINY, "--steps", 1]
    assert "270 tokens in the vocabulary" in run(*train, "--data", "mine/*", "--out", "run")
    saved = Tokenizer.from_file(str(tmp_path / "run/step_00000001/tokenizer.json"))
    assert saved.get_vocab() == mine.get_vocab()
    run("eval", "--model", "run", "--device", "cpu", "--data", "mine")
    for refused in (
        ["eval", "--model", "run", "--data", "other"],
        [*train, "--data", "mine", "other"],
        [*train, "--data", "other", "--tokenizer", "mine.json"],
    ):
        assert "other/a.bin was made with the tokenizer other.json" in run(*refused, status=2)
    shutil.copy(tmp_path / "mine/a.bin", tmp_path / "moved.bin")
    assert "mine.json (270 tokens), whose copy" in run(*train, "--data", "moved.bin", status=2)
    run(*train, "--data", "moved.bin", "--tokenizer", "mine.json", "--out", "moved")


def test_a_stored_shard_still_names_its_tokenizer(kiln, tmp_path):
    flags = ["--data", FIXTURES / "marked_v1.bin", "--seq", 4, "--steps", 1]
    plan = kiln.run("train", *TINY, *flags, "--out", tmp_path).stderr
    assert "257 tokens in the vocabulary" in plan


def test_bare_ids_of_another_width(kiln, tmp_path):
    ids = np.random.default_rng(0).integers(300, size=100)
    for kind in ("uint16", "int32", "int64"):
        ids.astype(kind).tofile(tmp_path / f"{kind}.bin")
    model = ["--model", "layers=1,heads=1,channels=8,context=8,vocab=300", "--device", "cpu"]
    flags = ["eval", *model, "--data"]
    expected = kiln.json(*flags, tmp_path / "uint16.bin")
    assert kiln.json(*flags, tmp_path / "int32.bin", "--bin-dtype", "uint32") == expected
    assert (
        "int32 ids; give --bin-dtype" in kiln.run(*flags, tmp_path / "int32.bin", status=2).stderr
    )
    for dtype in ("auto", "uint32"):
        refused = kiln.run(*flags, tmp_path / "int64.bin", "--bin-dtype", dtype, status=2)
        assert "int64 ids" in refused.stderr


def test_cached_text_trains_alike_and_is_reused_until_it_changes(kiln, tmp_path):
    write(tmp_path, {"d/a.txt": PROSE, "d/b.txt": CODE, "d/c.csv": "id,text\n1,a\n"})
    cache = tmp_path / "cache"

    def train(out, *flags, **options):
        env = kiln.env | {"XDG_CACHE_HOME": str(cache)}
        flags = ["train", *TINY, "--schedule", "constant", "--out", out, *flags]
        return kiln.run(*flags, cwd=tmp_path, env=env, **options).stderr

    train("memory", "--data", "d", "--steps", 4, "--val-every", 2)
    assert not cache.exists()
    cached = ["--data", "d", "--text-memory", 0, "--val-every", 2]
    assert "too many for memory" in train("cached", *cached, "--steps", 2)
    (shard,) = cache.rglob("*.bin")
    written = shard.stat().st_mtime_ns
    notices = train("cached", "--resume", "--steps", 4)
    assert "Using the tokens that are cached" in notices
    assert 'fields not used: "id"' in notices
    assert shard.stat().st_mtime_ns == written
    assert losses_of(tmp_path / "cached") == losses_of(tmp_path / "memory")

    shard.write_bytes(shard.read_bytes()[:-2])
    assert "too many for memory" in train("damaged", *cached, "--steps", 4)
    assert losses_of(tmp_path / "damaged") == losses_of(tmp_path / "memory")
    write(tmp_path, {"d/a.txt": PROSE.upper()})
    assert "its data was" in train("cached", "--resume", *cached, status=2)
    with (tmp_path / "d/a.txt").open() as pipe:
        train("piped", "--data", "-", "--text-memory", 0, "--steps", 1, stdin=pipe)
    assert list(cache.rglob("*.bin")) == [shard]


@pytest.mark.heavy
def test_a_run_outlives_a_change_of_its_text(kiln, tmp_path):
    path = write(tmp_path, {"a.txt": PROSE * 3})
    flags = ["train", *TINY, "--data", path, "--schedule", "constant", "--warmup", 0]
    metrics = tmp_path / "changed/metrics.jsonl"

    def logged_steps():
        return metrics.read_text().count("\n") if metrics.exists() else 0

    with kiln.start(*flags, "--steps", 10**6, "--out", metrics.parent) as process:
        for content in (CODE, PROSE * 3):
            until = logged_steps() + 10
            while logged_steps() < until and process.poll() is None:
                time.sleep(0.005)
            path.write_text(content)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 128 + signal.SIGINT
    changed = [line["loss"] for line in metrics_of(metrics.parent)]
    kiln.run(*flags, "--steps", len(changed), "--out", tmp_path / "kept")
    assert changed == [line["loss"] for line in metrics_of(tmp_path / "kept")]


def test_a_folder_is_validated_on_all_over(kiln, tmp_path):
    # With a rate of 0 the model stays as it is, so eval can score what should have been held out.
    write(tmp_path, {"d/a.txt": PROSE[:1999], "d/b.txt": CODE[:1999]})
    ids = [*PROSE[1899:1999].encode(), *CODE[1899:1999].encode()]
    np.array(ids, np.uint16).tofile(tmp_path / "ends.bin")
    flags = ["--data", "d", "--steps", 1, "--lr", 0, "--out", "run"]
    found = kiln.json("train", *TINY, *flags, cwd=tmp_path)["val_loss"]
    flags = ["--model", "run", "--data", "ends.bin", "--device", "cpu"]
    assert found == kiln.json("eval", *flags, cwd=tmp_path)["loss"]


def test_shards_beside_their_text_or_for_an_unknown_vocabulary_need_a_decision(kiln, tmp_path):
    def run(*args, status=0):
        return kiln.run(*args, cwd=tmp_path, status=status).stderr

    write(tmp_path, {"d/a.txt": PROSE[:40]})
    run("tokenize", "d", "--tokenizer", "bytes", "--out", "d/a.bin")
    shape = "layers=1,heads=1,channels=8,context=16,vocab=50257"
    run("convert", "--model", shape, "--to", "llmc-bf16", "--out", "m.bin")
    score = ["eval", "--model", "m.bin", "--device", "cpu", "--data"]
    assert "shards as well as text" in run(*score, "d", status=2)
    assert "--tokenizer names" in run(*score, "d/*.bin", status=2)
    run(*score, "d/*.bin", "d/*.txt", "--tokenizer", "bytes")
