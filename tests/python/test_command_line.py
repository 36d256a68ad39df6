"""What holds for every command: flags given twice, and control codes on a terminal."""

import contextlib
import json
import os
import pty

import pytest

TINY = ["--model", "layers=1,heads=1,channels=8,context=64", "--tokenizer", "bytes"]
TITLE = "\x1b]0;T\x07\x9b\u202e"
SHOWN = r"\u001b]0;T\u0007\u009b\u202e"


@pytest.mark.parametrize(
    "words",
    [
        ["train", "--steps=1", "--steps=2"],
        ["train", "--raw", "--raw=false"],
        ["generate", *TINY, "--prompt=a", "--prompt=b"],
        ["tokenize", "a.txt", "--out=a.bin", "--out=b.bin"],
        ["bench", "step", "--device=cpu", "--device=cuda"],
    ],
)
def test_a_flag_with_two_values_is_refused(kiln, tmp_path, words):
    flag = words[-1].split("=")[0]
    assert f"{flag} is given twice" in kiln.run(*words, status=2, cwd=tmp_path).stderr


def test_a_flag_may_repeat_its_value(kiln):
    twice = ["--max-tokens=2", "--max-tokens=2", "--no-stop", "--no-stop", "--prompt", "a"]
    assert len(kiln.json("generate", *TINY, *twice)["tokens"]) == 2


def test_unknown_arguments_are_named_in_their_order(kiln):
    assert "one two" in kiln.run("train", "one", "two", status=2).stderr
    refusal = kiln.run("train", "--learning-rate", "1e-4", status=2).stderr
    assert "has no flag --learning-rate" in refusal


def on_terminal(kiln, *args):
    ours, theirs = pty.openpty()
    shown = b""
    with kiln.start(*args, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # The end of a terminal's output is an error.
            while part := os.read(ours, 4096):
                shown += part
    os.close(ours)
    return shown.decode()


def test_control_codes_reach_a_pipe_and_never_a_terminal(kiln, tmp_path):
    generate = ["generate", *TINY, "--prompt", f"é\t{TITLE}", "--max-tokens", 1]
    assert TITLE in kiln.run(*generate).stdout
    assert f"é\t{SHOWN}" in on_terminal(kiln, *generate)
    data = tmp_path / "a.jsonl"
    data.write_text(json.dumps({"messages": [{"role": TITLE, "content": "a"}]}))
    assert SHOWN.lower() in on_terminal(kiln, "inspect", *TINY, "--data", data).lower()
