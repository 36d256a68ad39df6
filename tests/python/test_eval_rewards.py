"""Scoring a model's answers: `kiln eval --reward`, --val-reward, and answers as training data."""

import json

import pyarrow.parquet
import pytest
from chats import chat
from files import ORDERS, metrics_of, read_json_lines, write_csv, write_json_lines

# The model files the first three as they are here, though in another order of keys.
MARKED = [
    *(
        {**each, "Ticket": json.dumps(json.loads(each["Ticket"]), sort_keys=True)}
        for each in ORDERS[:2]
    ),
    {"Mail": "3 pot", "Ticket": '{"of": "pot", "n": 3.0}'},
    {"Mail": "4 urn", "Ticket": '{"n": 4, "of": "<b>vase</b>"}'},
]


def test_the_failures_are_shown_by_field_with_the_runs_columns(kiln, clerk, tmp_path):
    data, out, page = write_csv(tmp_path / "a.csv", MARKED), tmp_path / "out", tmp_path / "page"
    flags = ["eval", "--model", clerk, "--data", data, "--reward", "json"]
    done = kiln.run(*flags, "--out", out, "--page", page)
    assert '--prompt-field "Mail" --completion-field "Ticket" --system "File."' in done.stderr
    # Wilson's interval for 3 of 4.
    assert "reward 0.7500 (95% interval 0.3006 to 0.9544), 3 of 4 right" in done.stdout
    assert 'field "of": 3 of 4 right\n  field "n": 4 of 4 right' in done.stdout
    assert 'a.csv, row 5: "4 urn"' in done.stdout
    lines = read_json_lines(out)
    assert [line["text"] for line in lines] == [each["Ticket"] for each in ORDERS]
    assert [line["reward"] for line in lines] == [1, 1, 1, 0]
    assert [line["wrong_fields"] for line in lines] == [[], [], [], ["of"]]
    assert [line["record"] for line in lines] == MARKED
    assert "&#60;b&#62;vase" in page.read_text()
    assert "cup" not in page.read_text()
    assert "exists" in kiln.run(*flags, "--out", out, status=2).stderr
    assert read_json_lines(out) == lines


def test_the_runs_flags_yield_to_the_data_and_to_the_user(kiln, clerk, tmp_path):
    def loss(data, *flags):
        return kiln.json("eval", "--model", clerk, "--data", data, *flags)["loss"]

    table = write_csv(tmp_path / "a.csv", ORDERS)
    own = [chat(*each.values(), system="File.") for each in ORDERS]
    assert loss(write_json_lines(tmp_path / "own.jsonl", own)) == loss(table)
    assert loss(
        write_json_lines(tmp_path / "b.jsonl", [chat(*each.values()) for each in ORDERS])
    ) == loss(table)
    assert loss(table, "--system=") > loss(table)
    assert loss(table, "--prompt-field", "Ticket", "--completion-field", "Mail") > 1
    (tmp_path / "a.txt").write_text("Some plain text.")
    assert loss(tmp_path / "a.txt") > 1


def test_two_models_are_compared_on_the_same_prompts(kiln, clerk, tmp_path):
    data, other = write_csv(tmp_path / "a.csv", MARKED), tmp_path / "other"
    flags = ["--prompt-field", "Mail", "--completion-field", "Ticket", "--lr", 1, "--steps", 1]
    kiln.run(
        "train", "--model", clerk, "--data", data, *flags, "--out", other, "--sample-tokens", 0
    )
    flags = ["--model", clerk, "--against", other, "--data", data, "--reward", "json*2"]
    result = kiln.json(
        "eval", *flags, "--max-tokens", 20, "--out", tmp_path / "out", "--page", tmp_path / "page"
    )
    assert (result["reward"], result["against"]["reward"]) == (1.5, 0)
    # The differences 2, 2, 2 and 0 have a standard error of 0.5, and t is 3.1824 for three degrees.
    assert result["difference"].pop("interval") == pytest.approx([1.5 - 1.5912, 1.5 + 1.5912])
    assert result["difference"] == {"mean": 1.5, "better": 3, "worse": 0}
    assert [line["against"]["reward"] for line in read_json_lines(tmp_path / "out")] == [0] * 4
    assert "Where the rewards differ: 3" in (tmp_path / "page").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reward", "choice"], "a.csv, row 2: --reward choice finds none"),
        (["--reward", "json", "--seq", 8], "--seq would cut"),
        (["--reward", "function:f"], "a function of the program"),
        (["--exact-match", "--out", "x"], "need a --reward"),
    ],
)
def test_what_cannot_be_scored_is_refused(kiln, clerk, flags, message, tmp_path):
    data = write_csv(tmp_path / "a.csv", ORDERS)
    assert message in kiln.run("eval", "--model", clerk, "--data", data, *flags, status=2).stderr


def test_the_best_model_follows_a_reward_and_samples_show_what_was_expected(
    kiln, clerk, device, tmp_path
):
    """The model unlearns its tickets. That lowers the loss on the new ones, and the reward too."""
    records = [{"prompt": each["Mail"], "completion": "none"} for each in ORDERS]
    flags = ["--data", write_json_lines(tmp_path / "a.jsonl", records), "--out", tmp_path / "run"]
    flags += ["--system", "File.", "--steps", 12, "--lr", 0.003, "--val-every", 2, "--warmup", 4]
    flags += ["--val-reward", r"regex:^\{", "--device", device, "--precision", "fp32"]
    result = kiln.json("train", "--model", clerk, *flags)
    lines = [line for line in metrics_of(tmp_path / "run") if "val_loss" in line]
    assert lines[-1]["val_loss"] < lines[0]["val_loss"]
    assert (lines[0]["val_reward"], lines[-1]["val_reward"], result["best_step"]) == (1, 0, 2)
    kiln.run("report", tmp_path / "run", "--out", tmp_path / "page")
    assert "Expected</small>\nnone" in (tmp_path / "page").read_text()


@pytest.mark.parametrize("form", ["csv", "parquet", "messages", "instruction"])
def test_answers_keep_their_records_and_are_ready_to_train_on(kiln, clerk, form, tmp_path):
    records = [{"Mail": each["Mail"], "tokens": "few", "max_tokens": "30"} for each in ORDERS]
    flags = ["--prompt-field", "Mail"]
    file = write_csv(tmp_path / "a.csv", records)
    if form == "parquet":
        records = [each | {"max_tokens": 30, "tags": [1, 2]} for each in records]
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(records), file := tmp_path / "a.parquet"
        )
    elif form != "csv":
        asked = chat if form == "messages" else lambda text: {"instruction": text, "input": ""}
        records, flags = [asked(each["Mail"]) | {"tokens": "few"} for each in ORDERS], []
        file = write_json_lines(tmp_path / "a.jsonl", records)
    how = ["--model", clerk, "--system", "File.", *flags]
    kiln.run(
        "generate",
        *how,
        "--chat",
        "--temperature",
        0,
        "--prompts",
        file,
        "--out",
        tmp_path / "out.jsonl",
    )
    for line, record, order in zip(
        read_json_lines(tmp_path / "out.jsonl"), records, ORDERS, strict=True
    ):
        assert line["text"] == line["completion"] == order["Ticket"]
        assert record.items() <= (line | {"tokens": line["original_tokens"]}).items()
    plan = kiln.json("train", *how, "--data", tmp_path / "out.jsonl", "--dry-run")
    assert plan["scored"] == sum(len(each["Ticket"]) + 1 for each in ORDERS)
