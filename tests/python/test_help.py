"""The help, the man page and the completions, which are all made from the flags."""

import re
import shlex
import subprocess

import pytest

COMMANDS = ["train", "eval", "generate", "chat", "serve", "inspect", "tokenize", "train-tokenizer"]
COMMANDS += ["convert", "report", "verify", "completion"]
COMMANDS += ["bench step", "bench decode", "bench kernel", "bench block"]


@pytest.fixture(scope="module")
def helps(kiln):
    return {name: kiln.run(*name.split(), "--help-all").stdout for name in COMMANDS}


def flags_in(help_text):
    return re.findall(r"^  (--[\w-]+)", help_text, re.MULTILINE)


def test_each_help_opens_with_an_example_of_its_own_flags(helps):
    for name, text in helps.items():
        example = text.splitlines()[2].strip()
        assert example.startswith(f"kiln {name} ")
        assert {word for word in shlex.split(example) if word[:2] == "--"} <= set(flags_in(text))
        assert "\nOptions:" not in text  # CLI11 puts a flag there if it was given no section.
    sections = helps["train"].split("\n\n")[3:]
    assert max(len(flags_in(section)) for section in sections) <= 10


def test_trains_help_has_the_common_flags_and_counts_the_rest(kiln, helps):
    text = kiln.run("train", "--help").stdout
    common, every = flags_in(text), flags_in(helps["train"])
    assert {"--model", "--data", "--lora", "--prompt-field"} < set(common) < set(every)
    assert len(common) < 15
    assert f"--help-all lists {len(every) - len(common)} more" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --data a --modle b", "kiln train has no flag --modle; did you mean --model?"),
        ("train --val_every=3", "did you mean --val-every?"),
        ("train --batch-size 3", "did you mean --batch?"),
        ("convert --mdel a", "did you mean --model?"),
        ("bench stpe", "kiln bench has no command stpe; did you mean step?"),
        ("trian --data a", "did you mean train?"),
        ("train --porcelain", "has no flag --porcelain (see --help)"),
    ],
)
def test_a_mistyped_word_gets_the_nearest_one(kiln, words, message):
    assert message in kiln.run(*words.split(), status=2).stderr


def test_the_man_page_has_every_flag(kiln, helps):
    page = kiln.run("manpage").stdout
    command = ["groff", "-k", "-man", "-Tutf8", "-ww", "-P-cbou"]
    done = subprocess.run(command, input=page, text=True, capture_output=True, check=True)
    assert not done.stderr
    parts = dict(re.findall(r"^kiln ([\w -]+)\n((?: .*\n|\n)+)", done.stdout, re.MULTILINE))
    for name, text in helps.items():
        assert all(flag in parts[name].split() for flag in flags_in(text))


# Each sets up what its shell would before it calls a completion function, and prints the offers.
ASK = {
    "bash": 'source "$0"; COMP_WORDS=(kiln "$@"); COMP_CWORD=$#; _kiln; echo "${COMPREPLY[@]}"',
    "zsh": "compdef() { : }; _files() { : }; compadd() { print -r -- ${(M)@[2,-1]:#$PREFIX*} };"
    'source "$0"; words=(kiln "$@"); CURRENT=$#words; PREFIX=$words[-1]; _kiln',
}


@pytest.mark.parametrize("shell", ASK)
def test_a_shell_completes_commands_flags_and_choices(kiln, helps, shell, tmp_path):
    script = tmp_path / "script"
    script.write_text(kiln.run("completion", shell).stdout)

    def offers(typed):
        command = [shell, "-c", ASK[shell], script, *typed.split(" ")]
        return subprocess.check_output(command, text=True).split()

    assert offers("tr") == ["train", "train-tokenizer"]
    assert offers("bench d") == ["decode"]
    assert offers("train --data eval -") == ["--help", *flags_in(helps["train"])]
    assert offers("bench step --recompute ") == ["none", "norms", "mlp", "linear", "block"]
    assert offers("train --data ") == []  # The shell then offers files.


def test_the_version_says_what_was_built_in_and_what_gpu_there_is(kiln):
    version, parts, gpu = kiln.run("--version").stdout.splitlines()
    assert re.fullmatch(r"kiln \d+\.\d+\.\d+", version)
    assert all(name in parts for name in ("OpenBLAS", "CUDA", "cuDNN", "NCCL", "MPI", "Arrow"))
    flags = ["verify", "--model", "layers=1,heads=1,channels=8,context=1,vocab=2"]
    refusal = kiln.run(*flags, "--device", "cuda", status=None).stderr.partition("no usable GPU: ")
    assert gpu == f"GPU: none, since {refusal[2].strip()}" if refusal[1] else "GiB" in gpu
