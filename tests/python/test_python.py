"""The Python module. It runs in processes of its own, as the first thing that a user imports."""

import json
import sys
import textwrap
from pathlib import Path

import nbformat
import pytest
from conftest import BUILD
from files import ORDERS, metrics_of, write_json_lines
from nbclient import NotebookClient

# Python cannot load a library that was built with ASan.
pytestmark = pytest.mark.heavy

PAIRS = [
    {"prompt": each["Mail"], "completion": each["Ticket"], "n": i} for i, each in enumerate(ORDERS)
]
OPENING = f"""
import json, os, signal, sys, threading, time, kiln, pytest
pairs, clerk = {PAIRS!r}, sys.argv[1]
press_ctrl_c = lambda: os.kill(os.getpid(), signal.SIGINT)
usual = dict(model=clerk, system="File.", sample_tokens=0, device="cpu")
"""


@pytest.fixture
def python(kiln, clerk, tmp_path):
    def run(code):
        env = kiln.env | {"PYTHONPATH": str(BUILD / "python")}
        script = OPENING + textwrap.dedent(code)
        return kiln.run("-c", script, clerk, program=Path(sys.executable), env=env, cwd=tmp_path)

    return run


def losses(run):
    return [line["loss"] for line in metrics_of(run)]


def test_each_kind_of_data_gives_the_commands_run(kiln, python, clerk, tmp_path):
    flags = [
        "--model",
        clerk,
        "--system",
        "File.",
        "--steps",
        3,
        "--lora",
        2,
        "--rslora",
        "--device",
        "cpu",
    ]
    data = write_json_lines(tmp_path / "a.jsonl", PAIRS)
    kiln.run("train", *flags, "--lora-targets", "q", "v", "--data", data, "--out", tmp_path / "cli")
    done = python("""
        assert not {"torch", "pyarrow", "kiln._native"} & set(sys.modules)
        flags = dict(usual, steps=3, lora=2, rslora=True, lora_targets=["q", "v"], lr=None)
        show = lambda metrics: print(json.dumps(metrics))
        run = kiln.train(**flags, data=iter(pairs), out="records", on_step=show)
        assert (run.steps, run.model, run.stopped) == (3, "records/step_00000003", False)
        import datasets, pandas
        kiln.train(**flags, data=pandas.DataFrame(pairs, index=[9, 7, 5, 3]), out="frame")
        kiln.train(**flags, data=datasets.Dataset.from_list(pairs), out="table")
        kiln.train(**flags, data=["a.jsonl"], out="paths")
        assert kiln.train(**flags, data=pairs, dry_run=True).plan["examples"] == 4
        assert kiln.train(**usual, data=pairs, steps=2, gpus=2, out="ranks").steps == 2
    """)
    assert [json.loads(line)["loss"] for line in done.stdout.splitlines()] == losses(
        tmp_path / "cli"
    )
    assert "step 3/3" in done.stderr
    for name in ("records", "frame", "table", "paths"):
        assert losses(tmp_path / name) == losses(tmp_path / "cli")


def test_a_function_is_a_reward_with_trls_arguments(python, tmp_path):
    python("""
        def even(prompts, completions, completion_ids, n, **rest):
            assert len(prompts) == len(completions) == len(completion_ids) == len(n)
            assert prompts == [pairs[i]["prompt"] for i in n] and set(rest) == {"completion"}
            return [float(ids[0] % 2 == 0) for ids in completion_ids]

        def of_chats(prompts, completions, **_):
            assert [turn["role"] for turn in prompts[0] + completions[0]] == ["user", "assistant"]
            return [None] * len(prompts)

        flags = dict(usual, steps=2, max_tokens=4, group=2, prompts_per_step=2)
        rewards = [(even, 0.5), "regex:.", lambda prompts, **_: [2] * len(prompts)]
        kiln.train(**flags, data=pairs, reward=rewards, out="run")
        chats = [{"prompt": [{"role": "user", "content": each["prompt"]}]} for each in pairs]
        kiln.train(**flags, data=chats, reward=["regex:.", of_chats], out="chats")
        with pytest.raises(ValueError, match="give it again"):
            kiln.train(data=pairs, out="run", resume=True, steps=3)
        for scores, message in [([1], "1 scores for 4"), ([float("nan")] * 4, "gave nan")]:
            with pytest.raises(ValueError, match=message):
                kiln.train(**flags, data=pairs, reward=lambda **_: scores, out=message, val="none")
    """)
    for line in metrics_of(tmp_path / "run"):
        assert line["reward"] == 0.5 * line["reward_1_even"] + line["reward_2_regex"] + 2


def test_ctrl_c_and_errors_save_the_run_before_they_are_raised(python, tmp_path):
    done = python("""
        def at_step_2(act):
            return lambda metrics: act() if metrics["step"] == 2 else None

        flags = dict(usual, data=pairs, steps=5)
        kiln.train(**flags, out="whole")
        with pytest.raises(KeyboardInterrupt):
            kiln.train(**flags, out="signal", on_step=at_step_2(press_ctrl_c))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with pytest.raises(ZeroDivisionError):
            kiln.train(**flags, out="error", on_step=at_step_2(lambda: 1 / 0))
        assert kiln.train(**flags, out="asked", on_step=at_step_2(lambda: False)).stopped
        for out in ("signal", "error", "asked"):
            assert any("step_" < name < "step_00000005" for name in os.listdir(out))
            kiln.train(data=pairs, out=out, resume=True)

        scores = [[0, 1]] * 2
        flags |= dict(max_tokens=2, group=2, prompts_per_step=1, val="none")
        with pytest.raises(IndexError, match="pop from empty"):
            kiln.train(**flags, reward=lambda **_: scores.pop(), out="rl")
        assert "step_00000002" in os.listdir("rl")
    """)
    assert "out='signal' and resume=True" in done.stderr
    for name in ("signal", "error", "asked"):
        assert losses(tmp_path / name) == losses(tmp_path / "whole")


def test_false_turns_a_setting_off(python, tmp_path):
    (tmp_path / "run.toml").write_text("rslora = true\n")
    python("""
        flags = dict(data=pairs, steps=1, lora=2, config="run.toml", dry_run=False, **usual)
        kiln.train(out="on", **flags)
        kiln.train(out="off", rslora=False, **flags)
        plan = lambda system: kiln.train(**flags | dict(dry_run=True, system=system)).plan
        assert plan(False)["tokens"] == plan(None)["tokens"] < plan("false")["tokens"]
        with pytest.raises(ValueError, match="--no-special-tokens do not apply to chats"):
            kiln.train(out="refused", special_tokens=False, **flags)
    """)
    for name, is_on in [("on", True), ("off", False)]:
        (config,) = (tmp_path / name).glob("step_*/adapter_config.json")
        assert json.loads(config.read_text())["use_rslora"] is is_on


def test_mistakes_raise_pythons_own_errors(python):
    python("""
        for kind, message, flags in [
            (TypeError, "did you mean epochs", dict(epoch=1)),
            (TypeError, "take one split", dict(data={"train": pairs})),
            (TypeError, r"data\\[1\\] is int", dict(data=[pairs[0], 1])),
            (ValueError, "--lr -1: expected", dict(lr=-1)),
            (ValueError, "data.jsonl, line 2", dict(data=[pairs[0], {"prompt": "a"}])),
            (ValueError, "cannot call Python", dict(gpus=2, on_step=print)),
            (RuntimeError, "diverged", dict(lr=1e30, steps=30, clip=0)),
        ]:
            with pytest.raises(kind, match=message):
                kiln.train(**usual | {"data": pairs, "out": "run"} | flags)
        with pytest.raises(ValueError, match="no such file"):
            kiln.Model("nowhere")
        with pytest.raises(ValueError, match="is a whole model"):
            kiln.convert(model=clerk, to="peft", out="adapter")
    """)


def test_a_model_chats_streams_and_answers_in_batches(python, device):
    python(f"""
        greedy = dict(system="File.", temperature=0)
        prompts, wanted = [each["prompt"] for each in pairs], [each["completion"] for each in pairs]
        with kiln.Model(clerk, device={device!r}) as model:
            answer = model.chat([{{"role": "user", "content": prompts[0]}}], **greedy)
            assert (answer.text, answer.finish_reason) == (wanted[0], "stop")
            assert next(model.stream(prompts[2], **greedy))[0] == "{{"  # The rest is left.
            assert "".join(model.stream(prompts[1], **greedy)) == wanted[1]
            assert [each.text for each in model.chat_all(prompts, **greedy)] == wanted
            assert model.chat(prompts[0], **greedy, max_tokens=2).finish_reason == "length"
            assert model.generate("1", temperature=0) == model.generate_all(["1"], temperature=0)[0]
            with pytest.raises(ValueError, match="context"):
                list(model.stream("long" * 99))
        with pytest.raises(ValueError, match="closed"):
            model.chat("Hello")
        assert kiln.evaluate(model=clerk, data=pairs, reward="json")["correct"] == 4
    """)


def test_long_calls_release_the_gil_and_a_dropped_model_its_memory(python):
    python("""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        before = resident()
        shape = "arch=llama,layers=2,heads=8,channels=1024,context=256"
        model = kiln.Model(shape, tokenizer="bytes", device="cpu")
        held = resident() - before
        # Only a thread that runs during the call can end it, since its answers would take hours.
        threading.Timer(0.5, press_ctrl_c).start()
        with pytest.raises(KeyboardInterrupt):
            model.generate_all(["a"] * 100_000, max_tokens=8)
        assert model.generate("a", max_tokens=2).tokens
        before = resident()
        del model
        assert held > 80e6 and before - resident() > 80e6  # The weights alone take 100 MB.
    """)


def test_the_notebook_goes_from_a_table_to_a_gguf_file(download, monkeypatch, tmp_path):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setenv("PYTHONPATH", str(BUILD / "python"))
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "tickets.ipynb", 4)
    notebook.cells.append(
        nbformat.v4.new_code_cell("assert after['reward'] > before['reward'] + 0.5")
    )
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    assert (tmp_path / "tickets.gguf").read_bytes()[:4] == b"GGUF"
