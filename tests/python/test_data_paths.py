"""Which files a path, a folder or a glob stands for."""

import json
import os
import signal
import subprocess
import time

import pytest
from documents import TINY, read, refusal, write
from files import metrics_of

WORDS = "The kiln is hot and the clay is wet. " * 20


def test_two_stars_stand_for_any_number_of_folders(kiln, tmp_path):
    files = {"c [1]/0.txt": "0", "c [1]/a/1.txt": "1", "c [1]/a/b/2.txt": "2", "c [1]/a/x.md": "x"}
    write(tmp_path, files | {"c [1]/.git/3.txt": "hidden"})
    assert read(kiln, "c [1]/**/*.txt", cwd=tmp_path)[0] == ["0", "1", "2"]
    assert read(kiln, "**/*.txt", cwd=tmp_path)[0] == ["0", "1", "2"]
    assert read(kiln, tmp_path / "**/*")[0] == ["0", "1", "2", "x"]
    assert read(kiln, tmp_path / "*/*/*.txt")[0] == ["1"]
    assert "no file matches" in refusal(kiln, tmp_path / "**/*.csv")


@pytest.mark.parametrize("pattern", ["d", "d/", "d/**", "d/**/*", "d/*"])
def test_links_are_followed_once_and_a_dangling_one_is_named(kiln, tmp_path, pattern):
    write(tmp_path, {"d/real/a.txt": "a", "elsewhere/b.txt": "b", "beside.txt": "no data"})
    links = {"to_b": "../elsewhere", "again": "real", "real/loop": "..", "up": "..", "gone": "x"}
    for name, target in links.items():
        (tmp_path / "d" / name).symlink_to(target)
    texts, notices = read(kiln, pattern, cwd=tmp_path)
    assert texts == ["a", "b"]
    assert "lead nowhere" in notices
    assert "d/gone" in notices


def test_kilns_own_output_is_never_data(kiln, tmp_path):
    write(tmp_path, {"a.txt": WORDS})
    flags = ["train", *TINY, "--out", "run", "--resume"]
    with (tmp_path / "log.txt").open("w") as log:
        kiln.run(*flags, "--data", ".", "--steps", 2, cwd=tmp_path, stderr=log)
        kiln.run("report", "run", "--out", "run.html", cwd=tmp_path)
        kiln.run("convert", "--model", "run", "--to", "hf", "--out", "hf", cwd=tmp_path)
        kiln.run("convert", "--model", "run", "--to", "llmc-bf16", "--out", "m.bin", cwd=tmp_path)
        kiln.run(*flags, "--steps", 3, cwd=tmp_path, stderr=log)
    (tmp_path / "log.txt").unlink()
    kiln.run(*flags, "--data", "a.txt", "run", "--steps", 4, cwd=tmp_path)  # As * would give.
    assert len(metrics_of(tmp_path / "run")) == 4
    assert read(kiln, "**/*", cwd=tmp_path)[0] == [WORDS]


def test_validation_files_are_not_trained_on(kiln, tmp_path):
    write(tmp_path, {"d/train.txt": WORDS, "d/val.txt": "Other words altogether."})

    def train(out, data, val):
        flags = ["--data", data, "--val", val, "--steps", 1, "--out", out]
        done = kiln.run("train", *TINY, *flags, "--json", cwd=tmp_path)
        facts = json.loads((tmp_path / out / "run.json").read_text())["facts"]
        return facts["data"], json.loads(done.stdout)["val_loss"], "left out" in done.stderr

    *expected, has_notice = train("apart", "d/train.txt", "d/val.txt")
    assert not has_notice
    assert train("within", "d", tmp_path / "d/val.txt") == (*expected, True)
    assert train("around", "d/train.txt", "d") == (*expected, True)


@pytest.mark.parametrize(
    "name", ["[a,b]", "a*b, c;'d'.txt", os.fsdecode(b"caf\xe9.txt"), "%%", "{}"]
)
def test_any_name_works_on_a_resume_too(kiln, tmp_path, name):
    write(tmp_path, {name: WORDS, "a": "other", "b": "other", "aXb, c;'d'.txt": "other"})
    flags = ["train", "--out", "run", "--resume"]
    started = kiln.run(*flags, *TINY, "--data", name, "--steps", 1, cwd=tmp_path)
    assert f"over {len(WORDS) + 1 - (len(WORDS) + 1) // 20} tokens" in started.stderr
    assert kiln.json(*flags, "--steps", 2, cwd=tmp_path)["steps"] == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_tokenize_leaves_nothing_in_the_way(kiln, tmp_path, number):
    shards = tmp_path / "shards"
    flags = ["--tokenizer", "bytes", "--out", shards / "a.bin"]
    with kiln.start("tokenize", "-", *flags, stdin=subprocess.PIPE) as process:
        while not list(shards.glob("*")) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
        assert process.wait() == -number
    assert len(list(shards.glob("*"))) == (number == signal.SIGKILL)
    kiln.run("tokenize", write(tmp_path, {"a.txt": WORDS}), *flags)
    assert [path.name for path in shards.iterdir()] == ["a.bin"]
    (shards / "b.bin.1.kiln-partial").write_bytes(b"\0" * 2000)  # Its writer is still at work.
    for data in ([shards / "*"], shards.iterdir()):
        assert kiln.json("eval", *TINY[:4], "--data", *data)["tokens"] == len(WORDS)
