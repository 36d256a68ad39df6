"""Records of each form and format, through `kiln inspect`."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import TOOLS, chat, chat_with_tools, scored_texts, stock_template, write_tokenizer
from conftest import skip_unless_required

SHAPE = "layers=1,heads=1,channels=8,context=2048"
QUESTION, ANSWER = 'Add these\n\n1, "2"', "Três"
HELLO = chat(QUESTION, ANSWER, system="Be brief")
SYSTEM, USER, ASSISTANT = HELLO["messages"]
SHAREGPT = [{"from": "Human ", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]
PARTS = [{"type": "text", "text": QUESTION[:4]}, {"type": "text", "text": QUESTION[4:]}]
FORMS = {
    "messages": HELLO | {"prompt": "unused", "tools": None},
    "sharegpt": {"conversations": SHAREGPT, "system": "Be brief"},
    "alpaca": {
        "instruction": "Add these",
        "input": '1, "2"',
        "output": ANSWER,
        "system": "Be brief",
    },
    "strings": {"Prompt": QUESTION, "Completion": ANSWER, "system": "Be brief"},
    "lists": {"prompt": [SYSTEM, USER], "completion": [ASSISTANT]},
    "parts": {"messages": [SYSTEM, {"role": "user", "content": PARTS}, ASSISTANT]},
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return write_tokenizer(folder, "qwen", stock_template("qwen2_5").read_text())


def write(path, records):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        with path.open("w", newline="") as file:
            rows = [
                [json.dumps(x) if isinstance(x, list) else x for x in r.values()] for r in records
            ]
            csv.writer(file).writerows([records[0], *rows])
    return path


def command(data, *flags, tokenizer="bytes"):
    return ["inspect", "--model", SHAPE, "--tokenizer", tokenizer, "--data", data, *flags]


def spelled(example):
    """The text by --tokenizer bytes, and its scored part. | is the end of text, <> is ChatML's."""
    text = [bytes([i]) if i < 256 else b"|<>"[i - 256 : i - 255] for i in example["ids"]]
    scored = [piece for piece, bit in zip(text, example["scored"], strict=True) if bit]
    return b"".join(text).decode(), b"".join(scored).decode()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_all_forms_and_formats_give_one_example(kiln, tmp_path, form, suffix):
    record = FORMS[form]
    if (form, suffix) == ("parts", "parquet"):  # A column has one type.
        parts = [
            m | {"content": [{"type": "text", "text": m["content"]}]} for m in HELLO["messages"]
        ]
        record = {"messages": parts}
    (example,) = kiln.json(*command(write(tmp_path / f"a.{suffix}", [record])))["examples"]
    text = f"<system\nBe brief>\n<user\n{QUESTION}>\n<assistant\n{ANSWER}>\n"
    assert spelled(example) == (text, f"{ANSWER}>")


def test_a_base_model_takes_pairs_plainly_and_alpaca_as_a_chat(kiln, tmp_path):
    pairs = write(tmp_path / "a.jsonl", [{"q": "<|endoftext|>1+1=", "a": 2}, {"q": "", "a": "x"}])
    flags = command(pairs, "--prompt-field", "q", "--completion-field", "a")
    assert [
        spelled(example) for example in kiln.json(*flags, "--no-special-tokens")["examples"]
    ] == [
        ("<|endoftext|>1+1=2|", "2|"),
        ("|x|", "x|"),
    ]
    everything = kiln.json(*flags, "--train-on", "all", "--special-tokens")
    assert spelled(everything["examples"][0]) == ("|1+1=2|", "1+1=2|")
    alpaca = write(tmp_path / "b.jsonl", [{"instruction": "a", "input": "", "output": "b"}])
    assert spelled(kiln.json(*command(alpaca))["examples"][0]) == (
        "<user\na>\n<assistant\nb>\n",
        "b>",
    )


def test_only_wanted_answers_are_scored(kiln, tmp_path):
    first = chat("a", "b", "c")["messages"]
    records = [
        {"prompt": first, "completion": "d"},
        {"messages": [first[0], first[1] | {"weight": 0}, *chat("c", "e")["messages"]]},
        chat("a", " ", "c", "f", "g"),
        {"messages": [USER, {"role": "assistant", "content": None}]},
        {"prompt": "a", "completion": None},
        chat("a"),
    ]
    result = kiln.json(*command(write(tmp_path / "a.jsonl", records), "--limit", 9))
    assert [spelled(example)[1] for example in result["examples"]] == ["d>", "e>", "f>"]
    assert result["counts"]["unanswered"] == 3


def test_tool_calls_in_each_spelling(kiln, tmp_path, qwen):
    def scored(name, records):
        result = kiln.json(*command(write(tmp_path / name, records), tokenizer=qwen))
        return [scored_texts(qwen, example) for example in result["examples"]]

    def with_call(call):
        record = chat_with_tools()
        record["messages"][1] = {"role": "assistant", "content": None, "tool_calls": [call]}
        return record

    def turns(arguments):
        call = json.dumps({"name": "f", "arguments": arguments})
        return [f"<tool_call>\n{call}\n</tool_call><|im_end|>", "It is.<|im_end|>"]

    given = {"z": 1.0, "a": None}
    calls = [
        {"function": {"name": "f", "arguments": given}},
        {"function": {"name": "f", "arguments": json.dumps(given)}},
        {"name": "f", "arguments": given},
    ]
    assert scored("a.jsonl", [with_call(call) for call in calls]) == [turns(given)] * 3
    others = [{"a": 1}, {"b": "x"}]  # Parquet gives each the other's field, as null.
    records = [with_call({"function": {"name": "f", "arguments": one}}) for one in others]
    assert scored("a.parquet", records) == [turns(one) for one in others]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, 'message 1: the role "narrator"'),
        ({"messages": [{"role": "user", "content": None}]}, "content is null"),
        ({"messages": [USER | {"content": [{"type": "image"}]}]}, 'of type "image"'),
        ({"messages": "Hello"}, "no JSON list"),
        ({"messages": [USER, ASSISTANT | {"weight": 0.5}]}, "0 or 1"),
        (
            {"messages": [USER, ASSISTANT | {"tool_calls": [{"name": "f", "arguments": "{"}]}]},
            "to f",
        ),
        (HELLO | {"tools": TOOLS}, "leaves out the tools"),
        (HELLO | {"system": "Other"}, "two system prompts"),
        ({"instruction": "a", "output": "b", "history": [["c"]]}, '"history"'),
        ({"chosen": "a", "rejected": "b"}, 'fields are "chosen", "rejected"'),
        ({"instruction": None, "input": "a", "output": "b"}, "its prompt is null"),
        ({"prompt": "a", "completion": [{"role": "cook"}]}, "store that in a string"),
        ({"text": "a"}, "it is text"),
        ([], "JSON object"),
    ],
)
def test_a_bad_record_is_named_or_skipped(kiln, tmp_path, record, reason):
    data = write(tmp_path / "a.jsonl", [HELLO, record, HELLO])
    message = kiln.run(*command(data), status=2).stderr
    assert "a.jsonl, line 2: " in message
    assert reason in message
    counts = kiln.json(*command(data, "--skip-bad-records"))["counts"]
    assert (counts["examples"], counts["skipped"]) == (2, 1)


def test_a_mixture_with_text_is_refused(kiln, tmp_path):
    write(tmp_path / "a.jsonl", [HELLO])
    text = write(tmp_path / "b.jsonl", [{"text": "a", "prompt": "b"}])
    message = kiln.run(*command(tmp_path), status=2).stderr
    assert f"a.jsonl holds examples and {text} holds text" in message


def test_an_empty_file_is_refused(kiln, tmp_path):
    assert "has no records" in kiln.run(*command(write(tmp_path / "a.jsonl", [])), status=2).stderr


def test_long_examples_are_cut_or_dropped(kiln, tmp_path):
    # Without its texts a chat has 21 tokens, of which 19 come before the answer.
    data = write(tmp_path / "a.jsonl", [chat("a", "bcd"), chat("a", "b" * 9), chat("a" * 9, "b")])
    result = kiln.json(*command(data, "--seq", 24))
    assert [spelled(example)[1] for example in result["examples"]] == ["bcd>", "bbbbb"]
    counts = {"examples": 2, "tokens": 50, "scored": 9, "with_stop": 1, "cut": 1, "dropped": 1}
    assert result["counts"] == counts | {"unanswered": 0, "skipped": 0}
    assert (result["rows"], result["fullness"]) == (2, 1)


def test_threads_keep_the_order(kiln, tmp_path):
    data = write(tmp_path / "a.jsonl", [chat("a", str(i)) | {"x": "x" * 9999} for i in range(99)])
    result = kiln.json(*command(data, "--limit", 99), env=kiln.env | {"OMP_NUM_THREADS": "3"})
    assert [spelled(example)[1] for example in result["examples"]] == [f"{i}>" for i in range(99)]


def test_shows_marks_and_escapes_with_a_fixed_date(kiln, tmp_path):
    template = tmp_path / "a.jinja"
    template.write_text(
        "\ufeff{{ strftime_now('%a %d %b') }}{% for m in messages %}\r\n"
        "[{{ m.role }}]{{ m.content + eos_token }}{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt }}"
    )
    with write(tmp_path / "a.jsonl", [chat("\x1b[2J⟦", "é\nb")]).open() as data:
        flags = command("-", "--chat-template", template, "--chat-date", "2025-03-09")
        shown = kiln.run(*flags, stdin=data).stdout
    end = "<|endoftext|>"
    assert f"Sun 09 Mar[user]\\u001b[2J\\u27e6{end}[assistant]⟦é\\n\nb{end}⟧\n" in shown
    wrong = command(tmp_path / "a.jsonl", "--chat-date", "2025-02-30")
    assert "expected a date" in kiln.run(*wrong, status=2).stderr


@pytest.mark.heavy
def test_smollm2_instruct(kiln, tmp_path):
    from huggingface_hub import try_to_load_from_cache
    from transformers import AutoTokenizer

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    given = chat("Where is my order?", "On its way.", "Thanks", "Gladly")
    data = write(tmp_path / "a.jsonl", [given])
    done = kiln.run(*command(data, "--json", tokenizer=model), env={}, status=None)
    if "cannot download" in done.stderr or "HF_HUB_OFFLINE is set" in done.stderr:
        skip_unless_required("KILN_REQUIRE_DOWNLOADS", done.stderr.splitlines()[-1])
    assert done.returncode == 0, done.stderr
    (example,) = json.loads(done.stdout)["examples"]
    folder = Path(try_to_load_from_cache(model, "tokenizer.json")).parent
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(given["messages"])
    assert example["ids"] == theirs["input_ids"]
    assert scored_texts(folder, example) == ["On its way.<|im_end|>", "Gladly<|im_end|>"]
