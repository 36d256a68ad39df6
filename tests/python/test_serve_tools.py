"""Tool calls and reasoning: from each family's real template, and through OpenAI's client."""

import json
import shutil

import jsonschema
import openai
import pytest
from chats import TOOLS, ask, chat, chat_with_tools, stock_template, write_tokenizer
from files import write_json_lines
from served import SHAPE, serving
from test_chat_turns import THINKING, folder, with_reasoning  # noqa: F401
from test_serve import client_of
from tokenizers import Tokenizer

pytestmark = pytest.mark.heavy

REASONERS = ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_8", "gemma4", "gemma4_v10"]
REASONERS += ["mistral_medium_3_5", "gptoss"]
OTHERS = ["qwen2_5", "qwen3_coder", "qwen3_coder_v2", "llama3_1", "llama3_2", "olmo3_instruct"]


@pytest.mark.parametrize("name", REASONERS + OTHERS)
def test_what_a_model_is_trained_to_write_is_read_back(kiln, folder, name, tmp_path):  # noqa: F811
    given = with_reasoning(chat_with_tools()) | THINKING if name in REASONERS else chat_with_tools()
    call = given["messages"][1]["tool_calls"][0]["function"]
    call["arguments"] |= {"town": "12", "note": 'a "b"\nc', "more": {"list": ["d", -1]}}
    request = {
        "tokenizer": folder,
        "template": stock_template(name),
        "chats": [given | {"read_back": True}],
    }
    (answer,) = ask(kiln, tmp_path, [request])
    reply = answer["chats"][0]["first_reply"]
    assert (reply["reasoning"], reply["content"]) == ("Pondering 1." * (name in REASONERS), "")
    assert [(name, json.loads(text)) for name, text in reply["calls"]] == [tuple(call.values())]


@pytest.fixture(scope="module")
def client(kiln, tmp_path_factory):
    """A small model that has learned a chat with tools and one without, in Qwen3.5's template."""
    work = tmp_path_factory.mktemp("tools")
    chats = [
        with_reasoning(each) for each in (chat_with_tools(), chat("Is it cold?", "Who knows."))
    ]
    tokenizer = write_tokenizer(work / "t", "qwen", stock_template("qwen3_5_think").read_text())
    flags = ["--data", write_json_lines(work / "chats.jsonl", chats), "--tokenizer", tokenizer]
    flags += ["--steps", 150, "--lr", 0.005, "--warmup", 7, "--sample-tokens", 0, "--device", "cpu"]
    model = kiln.json("train", "--model", SHAPE, *flags, "--out", work / "run")["model"]
    with serving(kiln, model, "--device", "cpu") as server:
        yield client_of(server)


ASKED = {"model": "m", "temperature": 0, "max_tokens": 200, "tools": TOOLS, **chat("Is it cold?")}


def test_a_tool_loop(client):
    first = client.chat.completions.create(**ASKED).choices[0]
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert first.message.reasoning_content == "Pondering 1."
    (call,) = first.message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"town": "Åre", "days": 2, "also": [None, True]}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Minus 3"}
    messages = [*ASKED["messages"], first.message, result]
    second = client.chat.completions.create(**ASKED | {"messages": messages}).choices[0]
    assert (second.finish_reason, second.message.tool_calls) == ("stop", None)
    assert (second.message.reasoning_content, second.message.content) == ("Pondering 3.", "It is.")


def test_a_stream_adds_up_to_the_same_call(client):
    whole = client.chat.completions.create(**ASKED).choices[0].message
    streamed = [chunk.choices[0] for chunk in client.chat.completions.create(**ASKED, stream=True)]
    deltas = [choice.delta for choice in streamed]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == "Pondering 1."
    assert "".join(each.content for each in deltas) == ""
    (call,) = [call for each in deltas for call in each.tool_calls or []]
    assert (call.index, call.function.arguments) == (0, whole.tool_calls[0].function.arguments)
    assert streamed[-1].finish_reason == "tool_calls"


def test_a_call_that_is_cut_short_comes_back_as_text(client):
    length = client.chat.completions.create(**ASKED).usage.completion_tokens
    cut = client.chat.completions.create(**ASKED | {"max_tokens": length - 2}).choices[0]
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert cut.message.content.startswith("<tool_call>\n<function=weather>")


def test_tools_can_be_withheld(client):
    answer = client.chat.completions.create(**ASKED, tool_choice="none").choices[0]
    assert (answer.message.content, answer.message.tool_calls) == ("Who knows.", None)


def test_a_strict_tool_is_held_to_its_schema_after_the_reasoning(client):
    """The model would add two more parameters."""
    function = TOOLS[0]["function"] | {"strict": True}
    tools = [{"type": "function", "function": function}]
    answer = client.chat.completions.create(**ASKED | {"tools": tools}).choices[0]
    assert answer.message.reasoning_content == "Pondering 1."
    assert json.loads(answer.message.tool_calls[0].function.arguments).keys() == {"town"}


def test_a_bad_demand_for_a_call_is_refused(client):
    def tool(**function):
        return {"tools": [{"type": "function", "function": function}]}

    for more, phrase in [
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "not among the tools"),
        (tool(name="f", strict=True, parameters={"not": {}}), "the tool f: the schema has not"),
        (tool(name="f>", strict=True), "more in its name"),
        (tool(), "no name"),
    ]:
        with pytest.raises(openai.BadRequestError, match=phrase):
            client.chat.completions.create(**ASKED | more)


@pytest.mark.parametrize("name", REASONERS + OTHERS)
def test_a_model_that_knows_nothing_makes_the_call_that_it_must(kiln, folder, name, tmp_path):  # noqa: F811
    properties = {"town": {"type": "string", "enum": ["12", "Åre"], "description": "Its name"}}
    properties["days"] = {"type": "integer", "minimum": 1, "maximum": 9, "description": "From now"}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    tools = [
        {"type": "function", "function": {"name": each, "description": "A", "parameters": schema}}
        for each in ("weather", "tides")
    ]
    # Such a model would reason for ever, unless it is pushed to close the block.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    source = stock_template(name).read_text()
    marks = [mark for mark in ("</think>", "<channel|>", "[/THINK]", "<|end|>") if mark in source]
    tokenizer.add_tokens(marks)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ends = map(tokenizer.token_to_id, marks)
    asked = {"model": "m", **chat("Is it cold?"), "tools": tools, "max_tokens": 900}
    asked |= {"logit_bias": dict.fromkeys(ends, 100), "parallel_tool_calls": False}
    flags = ["--tokenizer", tmp_path, "--chat-template", stock_template(name), "--device", "cpu"]
    with serving(kiln, SHAPE, *flags) as server:
        create = client_of(server).chat.completions.create
        if name == "olmo3_instruct":
            with pytest.raises(openai.BadRequestError, match="cannot do in this model's"):
                create(**asked, tool_choice="required")
            return
        named = {"type": "function", "function": {"name": "tides"}}
        for choice, names in (("required", {"weather", "tides"}), (named, {"tides"})):
            answers = create(**asked, tool_choice=choice, n=8, seed=0).choices
            assert {answer.finish_reason for answer in answers} == {"tool_calls"}, answers
            calls = [answer.message.tool_calls[0].function for answer in answers]
            assert {call.name for call in calls} <= names
            for call in calls:
                jsonschema.validate(json.loads(call.arguments), schema)
