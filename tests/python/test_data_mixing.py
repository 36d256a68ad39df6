"""--weights, each source's validation loss, and runs that were stored under each set of rules."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
from documents import TINY, write
from files import metrics_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
LETTERS = "".join(f"{word} and " for word in ["clay", "glaze", "fire", "ash", "kiln"] * 120)
DIGITS = "".join(f"{number * number}," for number in range(300))
# fp32 sums of a few hundred terms, taken in another order.
ROUNDING = 1e-5


@pytest.fixture
def train(kiln, tmp_path):
    write(tmp_path, {"letters.txt": LETTERS, "digits/a.txt": DIGITS})

    def run(out, *flags, status=0):
        flags = ["train", *TINY, "--data", "letters.txt", "digits", "--out", out, *flags]
        done = kiln.run(*flags, cwd=tmp_path, status=status)
        return (metrics_of(tmp_path / out) if status == 0 else None), done.stderr

    return run


def test_each_source_is_validated_on_its_own_end(kiln, train, tmp_path):
    lines, log = train("run", "--steps", 1)
    by_source = lines[-1]["val_loss_by_source"]
    assert list(by_source) == ["letters.txt", "digits"]
    sizes = [len(LETTERS) + 1, len(DIGITS) + 1]
    for name, text, size in zip(by_source, (LETTERS, DIGITS), sizes, strict=True):
        ids = b"".join(bytes([byte, 0]) for byte in text[-(size // 20) :].encode())
        flags = ["--data", write(tmp_path, {"end.bin": ids}), "--bin-dtype", "uint16"]
        alone = kiln.json("eval", "--model", tmp_path / "run", "--device", "cpu", *flags)
        assert by_source[name] == alone["loss"]
        assert f"{name} {alone['loss']:.4f}" in log
    mean = sum(loss * size for loss, size in zip(by_source.values(), sizes, strict=True)) / sum(
        sizes
    )
    assert lines[-1]["val_loss"] == pytest.approx(mean, rel=1e-12)


def test_weights_decide_what_is_learned(train):
    def losses(out, *weights):
        line = train(out, "--weights", *weights, "--steps", 30, "--lr", 0.03)[0][-1]
        return *line["val_loss_by_source"].values(), line["val_loss"]

    letters, digits, overall = losses("letters", 1, 0)
    assert overall == letters < 4 < digits
    letters, digits, overall = losses("digits", 0, 5)
    assert overall == digits < 4 < letters


def test_a_mixture_is_the_same_on_any_ranks_and_on_a_resume(train):
    flags = ["--weights", 0.3, 0.7, "--batch", 2, "--tokens-per-step", 96, "--schedule", "constant"]
    expected = [line["loss"] for line in train("whole", *flags, "--steps", 6)[0]]
    train("resumed", *flags, "--steps", 3)
    assert [line["loss"] for line in train("resumed", "--resume", "--steps", 6)[0]] == expected
    on_three = train("ranks", *flags, "--steps", 6, "--gpus", 3)[0]
    assert [line["loss"] for line in on_three] == pytest.approx(expected, rel=ROUNDING)
    assert "--weights of 0.3" in train("resumed", "--resume", "--weights", 1, 1, status=2)[1]


@pytest.mark.parametrize(
    ("weights", "phrase"),
    [([1], "give one for each"), ([0, 0], "all 0"), (["1,2"], "expected a number")],
)
def test_bad_weights_are_refused(train, weights, phrase):
    assert phrase in train("run", "--weights", *weights, status=2)[1]


def write_corpus(folder):
    """Data of which each version of the rules makes other rows. The stored runs were made on it."""
    write(folder, {"c/top.txt": LETTERS[:300], "c/a/mid.txt": DIGITS[:400]})
    write(folder, {"c/a/b/deep.txt": LETTERS[300:600], "far/linked.txt": DIGITS[400:700]})
    write(folder, {"d/table.csv": "id,text\n" + "1,clay and ash\n" * 30})
    write(folder, {"d/packed.xz": lzma.compress(LETTERS[:200].encode()), "d/z.txt": DIGITS[:99]})
    write(folder, {"d/lines": '{"n": NaN, "text": "glaze"}\n' * 20})
    (folder / "d/link").symlink_to("../far")


@pytest.mark.parametrize("rules", [1, 2])
def test_a_stored_run_resumes_on_the_rows_that_it_had(kiln, tmp_path, rules):
    write_corpus(tmp_path)
    run = shutil.copytree(FIXTURES / f"run_data_rules_{rules}", tmp_path / "run")
    stored = metrics_of(run)
    # The second resume starts from a checkpoint that this kiln has written.
    for _ in range(2):
        assert (
            "changes from" not in kiln.run("train", "--resume", "--out", "run", cwd=tmp_path).stderr
        )
        for key in ("loss", "val_loss"):
            expected = [line.get(key, 0) for line in stored]
            found = [line.get(key, 0) for line in metrics_of(run)]
            assert found == pytest.approx(expected, rel=ROUNDING)
        assert json.loads((run / "run.json").read_text())["data_rules"] == rules
        shutil.rmtree(run / "step_00000006")
