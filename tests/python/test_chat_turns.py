"""Each scored turn follows the prompt that generation builds for it, and holds its whole answer."""

import datetime
import json
import re
import resource
from unittest import mock

import pytest
from chats import TOOLS, ask, chat, chat_with_tools, stock_template, turns_of, write_tokenizer
from tokenizers import Tokenizer

pytestmark = pytest.mark.heavy

TEMPLATES = sorted(stock_template("qwen3").parent.glob("*.jinja"))
MARKERS = re.compile(r"<\|[\w:]+\|?>|<\w+\|>|<\uff5c\w[\w\u2581]*\uff5c>|</assistant>|<end_of_\w+>")
# Real models list these in generation_config.json, since they end a call and no ordinary turn.
CALL_ENDS = ["<|call|>", "<|eom_id|>", "<|observation|>", "<|tool_response>"]
THINKING = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}


def with_reasoning(given):
    for i, message in enumerate(given["messages"]):
        if message["role"] == "assistant":
            message |= dict.fromkeys(("reasoning_content", "thinking"), f"Pondering {i}.")
    return given


def with_text_beside_the_call():
    given = chat_with_tools()
    given["messages"][1]["content"] = "Looking."
    return given


CHATS = {
    "plain": chat("Hi", "Hello", "Où?", "Ici, 世界.", "", "Yes?"),
    "system": chat("Hi", "Bonjour", "Bye", "Adieu", system="Speak French."),
    "greeting": {"messages": chat("", "Welcome.", "Hi", "Hello")["messages"][1:]},
    "inline": chat("Why?", "<think>\nHm\n</think>\n\nSo.", "And?", "<think>Oh</think>That.")
    | THINKING,
    "field": with_reasoning(chat("Why?", "So.", "And?", "That.")) | THINKING,
    "no_reasoning": chat("Why?", "So.") | THINKING,
    "field_unasked": with_reasoning(chat("Why?", "So.")),
    "thinking_off": chat("a", "Bee", "c", "Dee")
    | {"chat_template_kwargs": {"enable_thinking": False}},
    "tools": chat_with_tools(),
    "text_and_call": with_text_beside_the_call(),
    "reasoned_call": with_reasoning(chat_with_tools()) | THINKING,
}


def rendered(source, given, count, add_generation_prompt=True):
    """Transformers' text for the first messages of a chat."""
    from transformers.utils.chat_template_utils import render_jinja_template

    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.date(2025, 3, 9)  # The probe's date.
        texts, _ = render_jinja_template(
            [given["messages"][:count]],
            given.get("tools"),
            chat_template=source,
            add_generation_prompt=add_generation_prompt,
            bos_token="<s>",
            eos_token="</s>",
            **given.get("chat_template_kwargs", {}),
        )
    return texts[0]


def words_of(message):
    """All that an answer must hold."""
    words = re.split(r"\s*</?think>\s*", message["content"]) + [message.get("thinking", "")]
    return words + ["weather", "town", "days", "2.0", "also"] * ("tool_calls" in message)


def check_turns(source, tokenizer, given, answer, stops):
    messages = given["messages"]
    numbers = [i for i, one in enumerate(messages) if i > 0 and one["role"] == "assistant"]
    for i, (before, scored) in zip(numbers, turns_of(answer), strict=True):
        try:
            prompt = rendered(source, given, i)
        except Exception:
            # The template insists that the user speaks first.
            assert messages[0]["role"] == "assistant"
            opened = {"messages": [{"role": "user", "content": ""}, *messages]}
            prompt = rendered(source, opened, i + 1)
        assert before == tokenizer.encode(prompt, add_special_tokens=False).ids
        assert all(one["content"] in prompt for one in messages[:i] if one["role"] != "assistant")
        text = tokenizer.decode(scored, skip_special_tokens=False)
        assert [word for word in words_of(messages[i]) if word not in text] == [], text
        assert [token in stops for token in scored] == [False] * (len(scored) - 1) + [True]
        # A block of reasoning that the prompt opens is closed, and none is opened within it.
        if prompt.rstrip().endswith("<think>"):
            assert (text.count("<think>"), text.count("</think>")) == (0, 1), text


def can_write(source, given):
    """Whether Transformers' text for each turn starts with its prompt, and lacks nothing."""
    messages = given["messages"]
    for i in range(1, len(messages)):
        if messages[i]["role"] != "assistant":
            continue
        try:
            prompt, text = rendered(source, given, i), rendered(source, given, i + 1, False)
        except Exception:
            return False
        asked = [one["content"] for one in messages[:i]] + ["Météo"] * ("tools" in given)
        if not text.startswith(prompt) or not all(part in prompt for part in asked):
            return False
        if not all(word in text[len(prompt) :] for word in words_of(messages[i])):
            return False
    return True


def is_refused_rightly(path, name, error):
    if "turns thinking off" in error:
        return name == "field_unasked"
    # Inkling ends each part of an answer with the token that kiln takes for the end of turn.
    if path.stem.startswith("inkling"):
        return "a stop token comes before its end" in error
    return not can_write(path.read_text(), CHATS[name])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer that has the special tokens of all templates."""
    sources = "".join(path.read_text() for path in TEMPLATES)
    folder = write_tokenizer(tmp_path_factory.mktemp("all"), "qwen", sources)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(sorted(set(MARKERS.findall(sources))))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    ends = [tokenizer.token_to_id(name) for name in CALL_ENDS]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder


def answers(kiln, scratch, folder, template, chats):
    """The answers for these chats, by a stock template's name or a source."""
    path = scratch / "template.jinja"
    path.write_text(template if "{" in template else stock_template(template).read_text())
    (result,) = ask(kiln, scratch, [{"tokenizer": folder, "template": path, "chats": chats}])
    return result["chats"]


def shown(folder, answer):
    """The examples, with brackets around what is scored."""
    assert "error" not in answer, answer["error"]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = []
    for example in answer["examples"]:
        runs = re.finditer("0+|1+", "".join(map(str, example["scored"])))
        parts = [
            (run[0][0], tokenizer.decode(example["ids"][slice(*run.span())], False)) for run in runs
        ]
        texts.append("".join(f"⟦{text}⟧" if bit == "1" else text for bit, text in parts))
    return texts


@pytest.mark.parametrize("share", range(4))
def test_every_template_of_trl(kiln, tmp_path, folder, share):
    paths = TEMPLATES[share::4]
    assert len(paths) > 40
    chats = list(CHATS.values())
    requests = [{"tokenizer": folder, "template": path, "chats": chats} for path in paths]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for path, result in zip(paths, ask(kiln, tmp_path, requests), strict=True):
        found = result.get("chats", [result] * len(chats))
        for (name, given), answer in zip(CHATS.items(), found, strict=True):
            print(path.name, name)
            if "error" in answer:
                assert is_refused_rightly(path, name, answer["error"]), answer["error"]
            else:
                check_turns(path.read_text(), tokenizer, given, answer, result["stop_tokens"])


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_8", "deepseek_r1_distill_v2", "glm4moe"]
)
def test_turns_deep_in_a_long_chat(kiln, tmp_path, folder, name):
    texts = [text for i in range(24) for text in (f"Q{i}" * (i % 3 > 0), f"A{i}")]
    texts[41] = "<think>\nHm\n</think>\n\nSo."
    source, given = stock_template(name).read_text(), chat(*texts)
    request = {"tokenizer": folder, "template": stock_template(name), "chats": [given]}
    (result,) = ask(kiln, tmp_path, [request])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    check_turns(source, tokenizer, given, result["chats"][0], result["stop_tokens"])
    assert name != "qwen2_5" or len(result["chats"][0]["examples"]) == 1


def test_a_long_chat_takes_linear_time(kiln, tmp_path, folder):
    def seconds(turns):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        (answer,) = answers(kiln, tmp_path, folder, "smollm2", [chat(*["", "Yes"] * turns)])
        assert "".join(map(str, answer["examples"][0]["scored"])).count("01") == turns
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before

    # Sixteen times as many turns would take 256 times as long if each prompt were rendered.
    assert seconds(3200) < 50 * max(seconds(200), 0.02)


def test_reasoning_that_a_template_cuts_is_put_back(kiln, tmp_path, folder):
    chats = [CHATS["inline"], CHATS["field_unasked"], CHATS["no_reasoning"]]
    user, opening = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
    first = f"<s>{user}Why?{opening}"
    found = answers(kiln, tmp_path, folder, "deepseek_r1_distill", chats)
    end = "<\uff5cend\u2581of\u2581sentence\uff5c>"
    assert [shown(folder, answer) for answer in found] == [
        [
            f"{first}<think>\n⟦Hm\n</think>\n\nSo.{end}⟧",
            f"{first}\n\nSo.{end}{user}And?{opening}<think>\n⟦Oh</think>That.{end}⟧",
        ],
        [f"{first}<think>\n⟦Pondering 1.\n</think>\n\nSo.{end}⟧"],
        [f"{first}<think>\n⟦\n</think>\n\nSo.{end}⟧"],
    ]


def looping(turn, header="A:"):
    """A template that writes this for each message `m`."""
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return loop + "{{ '" + header + "' if add_generation_prompt }}"


ROLE = "{{ m.role[0] | upper }}:"
SMALL = {
    "system_before_the_last_question": (
        looping(
            "{% if m.role != 'system' %}"
            + ROLE
            + "{{ messages[0].content if loop.last and m.role == 'user' }}"
            + "{{ m.content }}</s>{% endif %}"
        ),
        chat("1", "2", "3", "4", system="S"),
        ["U:S1</s>A:⟦2</s>⟧", "U:1</s>A:2</s>U:S3</s>A:⟦4</s>⟧"],
    ),
    "the_next_message_ends_a_turn": (
        looping("{{ '</s>' if not loop.first }}" + ROLE + "{{ m.content }}", "</s>A:"),
        chat("1", "2", "3", "4"),
        ["U:1</s>A:⟦2</s>⟧U:3</s>A:⟦4</s>⟧"],
    ),
    "marks_choose_the_text_and_not_the_end": (
        looping(
            ROLE + "{% if m.role == 'assistant' %}{{ m.content[0] }}"
            "{% generation %}{{ m.content[1:] }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}</s>"
        ),
        chat("1", "23"),
        ["U:1</s>A:2⟦3</s>⟧"],
    ),
    "a_token_would_span_the_prompts_end": (
        looping(ROLE + " {{ m.content }}</s>", "A: "),
        chat("1", "the", "3", "the"),
        ["U: 1</s>A: ⟦the</s>⟧", "U: 1</s>A: the</s>U: 3</s>A: ⟦the</s>⟧"],
    ),
    "tools_without_a_guard": (
        "{% for tool in tools %}{{ tool.function.name }};{% endfor %}"
        + looping(ROLE + "{{ m.content }}</s>"),
        chat("1", "2") | {"tools": TOOLS},
        ["weather;U:1</s>A:⟦2</s>⟧"],
    ),
    "variables": (
        "{{ mood }}" + looping(ROLE + "{{ m.content }}</s>"),
        chat("1", "2") | {"chat_template_kwargs": '{"mood": "calm;"}'},
        ["calm;U:1</s>A:⟦2</s>⟧"],
    ),
    "everything_is_scored_once": (
        looping(ROLE + "{{ m.content }}{{ '!' if loop.last and loop.index is even }}</s>"),
        chat("1", "2", "3", "4") | {"all": True},
        ["U⟦:1</s>A:2!</s>⟧", "U:1</s>A:2</s>U:⟦3</s>A:4!</s>⟧"],
    ),
    "everything_with_no_end_of_turn": (
        looping(ROLE + "{{ m.content }};"),
        chat("1", "2") | {"all": True},
        ["U⟦:1;A:2;⟧"],
    ),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_small_template(kiln, tmp_path, folder, name):
    source, given, expected = SMALL[name]
    assert shown(folder, answers(kiln, tmp_path, folder, source, [given])[0]) == expected


def test_a_chat_may_not_become_too_many_examples(kiln, tmp_path, folder):
    source = looping("{{ m.content }}{{ '!' if loop.last and loop.index is even }}</s>", "")
    (answer,) = answers(kiln, tmp_path, folder, source, [chat(*["1", "2"] * 513)])
    assert "has more than 512" in answer["error"]


def test_who_may_spell_a_special_token(kiln, tmp_path):
    source = looping("{{ m.content }}{{ '[TOOL_CALLS]' if m.tool_calls }}<|end|>", "")
    folder = write_tokenizer(tmp_path / "model", "gpt2", source)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<grade_a>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["<grade_a>", "[TOOL_CALLS]", "<|end|>", "<|endoftext|>", "<s>"]
    (answer,) = answers(kiln, tmp_path, folder, source, [chat("".join(names), "".join(names))])
    ((asked, said),) = turns_of(answer)
    found = [
        [name for name in map(tokenizer.id_to_token, ids) if name in names] for ids in (asked, said)
    ]
    assert found == [["<grade_a>", "<|end|>"], ["<grade_a>", "[TOOL_CALLS]", "<|end|>"]]
