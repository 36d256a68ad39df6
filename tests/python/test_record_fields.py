"""Each field of a record or a turn is honoured, refused with its flag, or named as unused."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import chat
from test_examples import SHAPE, command, spelled, write

USER, ASSISTANT = chat("Q", "A")["messages"]
BAD = {"role": "assistant", "content": "B"}
PAIR = {"question": "Q", "answer": "A"}
CALL = {"name": "f", "arguments": {"z": 1, "a": 2}}
TEMPLATE = (
    "{{ mood or '' }}{{ tools | tojson if tools }}{% for m in messages %}"
    "<|im_start|>{{ m.role[0] }}:{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>a:' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "short.jinja"
    path.write_text(TEMPLATE)
    return path


def marked(example):
    """The example's text, with its scored parts in ⟦⟧."""
    text, before = b"", 0
    for token, bit in zip(example["ids"], example["scored"], strict=True):
        text += {(0, 1): "⟦", (1, 0): "⟧"}.get((before, bit), "").encode()
        text += bytes([token]) if token < 256 else b"|<>"[token - 256 : token - 255]
        before = bit
    return text.decode() + "⟧" * before


@pytest.fixture
def read(kiln, tmp_path, template):
    def examples(records, *flags, suffix="jsonl"):
        data = write(tmp_path / f"a.{suffix}", records) if isinstance(records, list) else records
        result = kiln.json(*command(data, "--chat-template", template, "--limit", 99, *flags))
        return [marked(example) for example in result["examples"]]

    return examples


def sharegpt(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


def test_each_part_of_a_prompt_and_an_answer_arrives(read):
    roles = json.dumps([{"team": "x", "role": "glazing"}])
    cast = json.dumps([{"role": "model", "value": "Kate"}])
    reply = json.dumps([ASSISTANT])
    expected = [
        ({"input": "Q", "output": "A"}, "<u:Q><a:⟦A>⟧"),
        ({"Context": "Q", "Response": "A"}, "<u:Q><a:⟦A>⟧"),
        ({"instruction": "Mend", "input": "A", "output": "A"}, "<u:Mend\n\nA><a:⟦A>⟧"),
        ({"instruction": "I", "question": "Q", "answer": "A"}, "<u:I\n\nQ><a:⟦A>⟧"),
        ({"instruction": "I", "input": "", "context": "C", "output": "A"}, "<u:I\n\nC><a:⟦A>⟧"),
        (PAIR | {"input": "N", "context": "C"}, "<u:Q\n\nN\n\nC><a:⟦A>⟧"),
        ({"prompt": "P", "context": "C", "response": "A"}, "<u:P\n\nC><a:⟦A>⟧"),
        (PAIR | {"prompt": "Say: Q, C", "context": "C"}, "<u:Say: Q, C><a:⟦A>⟧"),
        (PAIR | {"response": "So A"}, "<u:Q><a:⟦So A>⟧"),
        (PAIR | {"text": "### Q ### A"}, "<u:Q><a:⟦A>⟧"),
        (PAIR | {"images": [], "history": None, "label": 3}, "<u:Q><a:⟦A>⟧"),
        (PAIR | {"history": [["H", "G"]], "System Prompt": "S"}, "<s:S><u:H><a:⟦G>⟧<u:Q><a:⟦A>⟧"),
        (PAIR | {"chat_template_kwargs": {"mood": "M"}}, "M<u:Q><a:⟦A>⟧"),
        ({"messages": [USER], "answer": "A"}, "<u:Q><a:⟦A>⟧"),
        ({"prompt": "Q", "completion": [USER, ASSISTANT]}, "<u:Q><a:⟦A>⟧"),
        ({"prompt": "Q", "completion": "[]"}, "<u:Q><a:⟦[]>⟧"),
        *(({"prompt": "Q", "completion": x}, f"<u:Q><a:⟦{x}>⟧") for x in (roles, cast, reply)),
    ]
    records, texts = zip(*expected, strict=True)
    assert read(list(records)) == list(texts)


@pytest.mark.parametrize(
    ("record", "named", "flags", "text"),
    [
        (PAIR | {"label": 0}, "label", ["--ignore-field", "label"], "<u:Q><a:⟦A>⟧"),
        (PAIR | {"weight": 0.5}, "weight", ["--ignore-field", "weight"], "<u:Q><a:⟦A>⟧"),
        (PAIR | {"loss_mask": [0, 1]}, "loss_mask", ["--ignore-field", "loss_mask"], None),
        (PAIR | {"images": ["a.png"]}, "images", ["--ignore-field", "images"], None),
        (PAIR | {"choices": ["x", "y"]}, "choices", ["--ignore-field", "choices"], None),
        (PAIR | {"text": "T"}, "text", ["--input-field", "text"], "<u:Q\n\nT><a:⟦A>⟧"),
        (PAIR | {"prompt": "P"}, "question", ["--prompt-field", "question"], None),
        (PAIR | {"prompt": "Q A"}, "question", ["--prompt-field", "question"], None),
        (PAIR | {"query": "R"}, "query", ["--prompt-field", "query"], "<u:R><a:⟦A>⟧"),
        (
            PAIR | {"Complex_CoT": "C"},
            "Complex_CoT",
            ["--completion-field", "complex_cot", "--completion-field", "answer"],
            "<u:Q><a:⟦C\n\nA>⟧",
        ),
        (
            {"messages": [USER], "chosen": ASSISTANT, "rejected": BAD},
            "chosen",
            ["--completion-field", "chosen"],
            None,
        ),
        (
            {"chosen": [USER, ASSISTANT], "rejected": [USER, BAD]},
            "chosen",
            ["--messages-field", "chosen"],
            None,
        ),
        (chat("Q", "A") | {"context": "C"}, "context", ["--ignore-field", "context"], None),
        (chat("x", "y") | PAIR, "question", ["--prompt-field", "question"], None),
        (
            chat("Q", "A") | sharegpt(("human", "Q"), ("gpt", "B")),
            "conversations",
            ["--messages-field", "messages"],
            None,
        ),
        (
            {"messages": [USER | {"train": 1}, ASSISTANT]},
            "train",
            ["--ignore-field", "train"],
            None,
        ),
        (
            {"messages": [USER | {"documents": ["D"]}, ASSISTANT]},
            "documents",
            ["--ignore-field", "documents"],
            None,
        ),
    ],
)
def test_a_doubtful_field_is_refused_with_the_flag_that_decides(
    kiln, tmp_path, read, record, named, flags, text
):
    data = write(tmp_path / "a.jsonl", [record])
    message = kiln.run(*command(data), status=2).stderr
    assert f'"{named}"' in message
    assert flags[0] in message
    assert read(data, *flags) == [text or "<u:Q><a:⟦A>⟧"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_answers_to_avoid_are_not_trained(kiln, tmp_path, read, suffix):
    def records(name):
        return [PAIR | {name: True}, {"question": "Q", "answer": "B", name: False}]

    assert read(records("kto_tag"), suffix=suffix) == ["<u:Q><a:⟦A>⟧"]
    data = write(tmp_path / f"b.{suffix}", records("label"))
    assert "--label-field" in kiln.run(*command(data), status=2).stderr
    (text,) = read(data, "--label-field", "label", "--train-on", "all")
    assert text.endswith("A>⟧")


def test_a_turn_says_whether_it_is_scored(kiln, tmp_path, read):
    marks = [{"weight": 0.0}, {"loss": False}, {"training": "false"}, {"masked": True}]
    records = [{"messages": [USER | {"weight": 0}, BAD | m, USER, ASSISTANT]} for m in marks]
    assert read(records) == ["<u:Q><a:B><u:Q><a:⟦A>⟧"] * len(marks)
    everything = command(tmp_path / "a.jsonl", "--train-on", "all")
    assert '--ignore-field "weight"' in kiln.run(*everything, status=2).stderr


def test_calls_in_sharegpt_and_in_openais_old_form(read):
    tools = [{"name": "f"}]
    call = json.dumps(CALL)
    ends = [("observation", "O"), ("gpt", "A")]
    old = {"role": "assistant", "content": None, "function_call": CALL}
    two = json.dumps([CALL, {"name": "g", "parameters": {"b": 3}}])
    records = [
        sharegpt(("human", "Q"), ("function_call", call), *ends) | {"tools": json.dumps(tools)},
        {
            "messages": [USER, old, {"role": "function", "content": "O"}, ASSISTANT],
            "functions": tools,
        },
        sharegpt(("human", "Q"), ("gpt", "Wait"), ("function_call", two)),
    ]
    schema = json.dumps([{"type": "function", "function": tools[0]}])
    whole = schema + '<u:Q><a:⟦f{"z": 1, "a": 2}>⟧<t:O><a:⟦A>⟧'
    assert read(records) == [whole, whole, '<u:Q><a:⟦Waitf{"z": 1, "a": 2}g{"b": 3}>⟧']


def test_flags_give_the_system_prompt_and_variables_that_a_record_lacks(kiln, tmp_path, read):
    own = PAIR | {"system": "Own", "chat_template_kwargs": '{"mood": "N"}'}
    flags = ["--system", "S", "--chat-template-kwargs", '{"mood": "M"}']
    assert read([PAIR, own], *flags) == ["M<s:S><u:Q><a:⟦A>⟧", "N<s:Own><u:Q><a:⟦A>⟧"]
    data = write(tmp_path / "b.jsonl", [own])
    assert "--ignore-field" in kiln.run(*command(data, *flags), status=2).stderr
    assert read(data, *flags, "--ignore-field", "system") == ["N<s:S><u:Q><a:⟦A>⟧"]


def test_a_run_keeps_its_system_prompt_and_its_plan_names_unused_fields(kiln, tmp_path):
    records = [{"id": i, "instruction": "Q", "output": "A", "text": "Q A"} for i in range(2)]
    flags = ["--model", SHAPE, "--tokenizer", "bytes", "--out", tmp_path / "run"]
    flags += ["--data", write(tmp_path / "a.csv", records), "--sample-tokens", 0, "--seq", 64]
    plain = kiln.json("train", *flags, "--dry-run")
    assert sorted(plain["unused_fields"]) == ["id", "text"]
    plan = kiln.run("train", *flags, "--system", "Be brief", "--steps", 1).stderr
    assert 'fields not used: "text", "id"' in plan
    resumed = kiln.json("train", "--resume", "--out", tmp_path / "run", "--steps", 2, "--dry-run")
    assert resumed["tokens"] - plain["tokens"] == 2 * len("<system\nBe brief>\n")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_inspect_names_unused_fields_and_a_misspelt_one(kiln, tmp_path, suffix):
    record = {"Source": "web", "messages": [USER | {"mood": "calm"}, ASSISTANT]}
    data = write(tmp_path / f"a.{suffix}", [record])
    assert kiln.json(*command(data))["unused_fields"] == ["Source", "turn.mood"]
    assert '"Source"' in kiln.run(*command(data, "--messages-field", "sorce"), status=2).stderr


def test_turns_as_python_prints_them_are_refused(kiln, tmp_path):
    data = write(tmp_path / "a.csv", [{"prompt": str([USER]), "completion": str([ASSISTANT])}])
    assert "json.dumps" in kiln.run(*command(data), status=2).stderr


@pytest.mark.parametrize("store_schema", [True, False])
def test_json_columns_are_parsed_and_structs_keep_their_order(tmp_path, read, store_schema):
    def json_array(*values):
        return pa.array([json.dumps(value) for value in values], pa.json_())

    turns = json_array(USER, {"role": "assistant", "tool_calls": [CALL]})
    table = {
        "messages": pa.ListArray.from_arrays([0, 2, 2], turns),
        "question": [None, "Q"],
        "answer": json_array(None, 'a/b\n"é"'),
        "tools": [[{"z": "1", "a": 2}], [{"b": 3}]],
    }
    pq.write_table(pa.table(table), tmp_path / "a.parquet", store_schema=store_schema)
    assert read(tmp_path / "a.parquet") == [
        '[{"z": "1", "a": 2}]<u:Q><a:⟦f{"z": 1, "a": 2}>⟧',
        '[{"b": 3}]<u:Q><a:⟦a/b\n"é">⟧',
    ]


def test_a_nan_elsewhere_keeps_the_order_of_arguments(read):
    record = {"x": float("nan"), "messages": [USER, {"role": "assistant", "tool_calls": [CALL]}]}
    assert read([record]) == ['<u:Q><a:⟦f{"z": 1, "a": 2}>⟧']


def test_a_picture_in_parquet_is_refused_or_left_out(kiln, tmp_path):
    data = write(tmp_path / "a.parquet", [PAIR | {"image": {"bytes": b"\x89PNG"}}])
    assert '--ignore-field "image"' in kiln.run(*command(data), status=2).stderr
    (example,) = kiln.json(*command(data, "--ignore-field", "image"))["examples"]
    assert spelled(example)[1] == "A|"


def test_multiple_choice_in_more_forms(kiln, tmp_path):
    def score(record, **options):
        data = write(tmp_path / "q.jsonl", [{"question": "Q"} | record])
        flags = ["--model", SHAPE, "--tokenizer", "bytes", "--choices", data, "--json"]
        return kiln.run("eval", *flags, **options)

    for letter in "AB":
        forms = [["3", "4"], [3, 4], {"A": "3", "B": "4"}]
        assert len({score({"options": form, "answer": letter}).stdout for form in forms}) == 1
    assert "index or one of" in score({"choices": [1, 2], "answer": 1}, status=2).stderr
    quiz = {"choices": ["a", "b"], "answer": 0}
    assert '"passage"' in score(quiz | {"passage": "P"}, status=2).stderr
    assert "context is 2048" in score(quiz | {"question": "Q" * 2048}, status=2).stderr
