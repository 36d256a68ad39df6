import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("KILN_BUILD", Path(__file__).parents[2] / "build")).resolve()
GPT2 = "openai-community/gpt2"

# PyTorch's threads and the probes' would spin on the cores that other tests need. kiln itself gets
# the environment as it was, and must see to that on its own.
AS_GIVEN = dict(os.environ)
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# A shell's background job ignores SIGINT, and kiln would inherit that and outlast a test's Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With these installed, Transformers' DeltaNet would take kernels that have no float64 and no CPU.
sys.modules.update(dict.fromkeys(["fla", "causal_conv1d"]))

LIST_FLAGS = {"--data", "--val", "--weights", "--kernel", "--stop", "--lora-targets", "--variant"}
LIST_FLAGS |= {"--prompt-ids", "--allow-origin", "--text-field", "--ignore-field"}
LIST_FLAGS |= {"--prompt-field", "--input-field", "--completion-field", "--adapter", "--reward"}
LIST_FLAGS |= {"--val-reward"}


def with_overrides(args):
    """Lets a test override a shared list of flags, which kiln itself refuses: of `--flag value`
    given twice, the earlier is dropped. `--flag=value` is passed on as it is."""
    words, kept = [*map(str, args)], []
    while words:
        word = words.pop(0)
        has_value = word.startswith("--") and words and not words[0].startswith("--")
        if has_value and word in words and word not in LIST_FLAGS:
            words.pop(0)
        else:
            kept.append(word)
    return kept


class Kiln:
    """Runs the program as a user would. It reaches the hub only if `env` says so."""

    probe = BUILD / "tests" / "kiln_probe"
    as_llmc = BUILD / "train_gpt2cu"

    def __init__(self, empty_cache):
        self.env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(empty_cache)}

    def start(self, *args, env=None, program=BUILD / "kiln", before=(), **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*before, program, *with_overrides(args)],
            env=(AS_GIVEN if program.parent == BUILD else os.environ)
            | (self.env if env is None else env),
            text=True,
            errors="replace",
            **(pipes | options),
        )

    def run(self, *args, status=0, **options):
        with self.start(*args, **options) as process:
            try:
                stdout, stderr = process.communicate(timeout=600)
            finally:
                process.kill()
        assert status is None or process.returncode == status, f"{stdout}{stderr}"
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def peak_bytes(self, *args):
        # A child of this process would count this one's memory as its own.
        done = self.run(*args, before=["/usr/bin/time", "--format", "%M"])
        return 1024 * int(done.stderr.split()[-1])


@pytest.fixture(scope="session")
def kiln(tmp_path_factory):
    return Kiln(tmp_path_factory.mktemp("empty_cache"))


def skip_unless_required(variable, reason):
    """Skips a test that lacks something, or fails it where `variable` says that it must run."""
    (pytest.fail if variable in os.environ else pytest.skip)(reason)


@pytest.fixture(scope="session")
def download(kiln):
    """Has kiln put a model of the hub in the standard cache, and returns its folder."""

    def folder_of(model):
        done = kiln.run("generate", "--model", model, "--max-tokens", 1, env={}, status=None)
        offline = ("cannot download", "HF_HUB_OFFLINE is set")
        if done.returncode != 0 and any(phrase in done.stderr for phrase in offline):
            skip_unless_required("KILN_REQUIRE_DOWNLOADS", done.stderr.splitlines()[-1])
        assert done.returncode == 0, done.stderr
        from huggingface_hub import try_to_load_from_cache

        return Path(try_to_load_from_cache(model, "config.json")).parent

    return folder_of


@pytest.fixture(scope="session")
def gpt2(download):
    """The folder of OpenAI's 124M model."""
    return download(GPT2)


@pytest.fixture(scope="session")
def gpu(kiln):
    tiny = "layers=1,heads=1,channels=8,context=1,vocab=2"
    flags = ["--model", tiny, "--device", "cuda", "--precision", "fp32"]
    message = kiln.run("verify", *flags, status=None).stderr
    if "no usable GPU" in message:
        skip_unless_required("KILN_REQUIRE_GPU", message.strip())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(scope="session")
def clerk(kiln, tmp_path_factory):
    """A run that has learned `ORDERS` from a table with columns of its own, and a system prompt."""
    from files import ORDERS, write_csv

    folder = tmp_path_factory.mktemp("clerk")
    template = folder / "template.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    flags = ["--data", write_csv(folder / "orders.csv", ORDERS), "--out", folder / "run"]
    flags += ["--prompt-field", "Mail", "--completion-field", "Ticket", "--system", "File."]
    flags += ["--chat-template", template, "--tokenizer", "bytes", "--device", "cpu"]
    flags += ["--steps", 150, "--lr", 0.01, "--seq", 64, "--batch", 4, "--val-every", 0]
    kiln.run("train", "--model", "arch=llama,layers=1,heads=2,channels=32,context=64", *flags)
    return folder / "run"
