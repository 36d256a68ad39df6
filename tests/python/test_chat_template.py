"""Chats as tokens and masks, against Transformers and TRL's marked templates."""

import datetime
import json
from unittest import mock

import pytest
from chats import (
    ask,
    chat,
    chat_with_tools,
    scored_texts,
    stock_template,
    turns_of,
    write_tokenizer,
)

pytestmark = pytest.mark.heavy

# Each template with a family of tokenizer, and the token that ends its turns.
TEMPLATES = {
    "llama3": ("llama3", "<|eot_id|>"),
    "llama3_1": ("llama3", "<|eot_id|>"),
    "llama3_2": ("llama3", "<|eot_id|>"),
    "qwen2_5": ("qwen", "<|im_end|>"),
    "qwen3": ("qwen", "<|im_end|>"),
    "qwen3_thinking_2507": ("qwen", "<|im_end|>"),
    "smollm2": ("gpt2", "<|im_end|>"),
    "mistral": ("mistral", "</s>"),
    "mistral_v3": ("llama2", "</s>"),
    "gemma": ("gemma", "<end_of_turn>"),
    "gemma3": ("gemma", "<end_of_turn>"),
    "phi3": ("llama2", "<|end|>"),
}
CHATS = [
    chat("Hi", "Hello"),
    chat("the", "the", "the", "the", "assistant\n", "model\n"),
    chat(" e\u0301 世界 ", "\n naïve e\u0301 \n", "", "1999"),
    chat("Why?", "<think>\nHm\n</think>\n\nSo.", "And?", "<think>\nOh\n</think>\n\nThat."),
]


def in_transformers(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def apply(tokenizer, messages, tools=None, **options):
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.date(2025, 3, 9)  # The probe's date.
        return tokenizer.apply_chat_template(messages, tools, **options)


def answers(kiln, scratch, folder, chats, **request):
    return ask(kiln, scratch, [{"tokenizer": folder, "chats": chats, **request}])[0]


@pytest.mark.parametrize("name", TEMPLATES)
def test_stock_templates_give_transformers_ids_and_trls_masks(kiln, tmp_path, name):
    family, end = TEMPLATES[name]
    source = stock_template(name).read_text()
    folder = write_tokenizer(tmp_path / "model", family, source)
    chats = CHATS + [chat_with_tools()] * ("tool_calls" in source)
    chats += [chat("Hi", "Hello", system="Be brief")] * (name not in ("gemma", "mistral_v3"))
    ours = answers(kiln, tmp_path, folder, chats)
    theirs = in_transformers(folder)
    assert ours["end_of_turn"] == theirs.convert_tokens_to_ids(end)
    for given, answer in zip(chats, ours["chats"], strict=True):
        assert "error" not in answer
        assert answer["text"] == apply(theirs, **given, tokenize=False)
        messages = given["messages"]
        prompts = [
            apply(theirs, messages[:i], given.get("tools"), add_generation_prompt=True)["input_ids"]
            for i, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        assert answer["prompt"] == prompts[-1]
        assert [before for before, _ in turns_of(answer)] == prompts
        assert all(own[-1] == ours["end_of_turn"] for _, own in turns_of(answer))

    # An ordinary chat has Transformers' ids, and TRL's mask up to the end of turn.
    twin = stock_template(f"{name}_training").read_text()
    trl = apply(theirs, **CHATS[0], chat_template=twin, return_assistant_tokens_mask=True)
    marked = {"ids": trl["input_ids"], "scored": trl["assistant_masks"]}
    (example,) = ours["chats"][0]["examples"]
    (turn,) = scored_texts(folder, example)
    assert turn.lstrip() == (scored_texts(folder, marked)[0].rpartition(end)[0] + end).lstrip()
    # The "<think>\n" of a generation prompt would merge with the newline after it.
    if "thinking" not in name:
        assert example["ids"] == apply(theirs, **CHATS[0])["input_ids"]


def test_qwen3_scores_each_turn_as_it_is_generated(kiln, tmp_path):
    folder = write_tokenizer(tmp_path / "model", "qwen", stock_template("qwen3").read_text())
    plain = chat("a", "b", "c", "d")
    chats = [CHATS[3], plain, plain | {"chat_template_kwargs": {"enable_thinking": False}}]
    empty = "<think>\n\n</think>\n\n"
    assert [
        [scored_texts(folder, example) for example in one["examples"]]
        for one in answers(kiln, tmp_path, folder, chats)["chats"]
    ] == [
        [["<think>\nHm\n</think>\n\nSo.<|im_end|>"], ["<think>\nOh\n</think>\n\nThat.<|im_end|>"]],
        [[f"{empty}b<|im_end|>"], [f"{empty}d<|im_end|>"]],
        [["b<|im_end|>"], ["d<|im_end|>"]],
    ]


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "mistral", "gemma3"])
def test_a_message_that_spells_a_special_token_stays_text(kiln, tmp_path, name):
    family, end = TEMPLATES[name]
    source = stock_template(name).read_text()
    folder = write_tokenizer(tmp_path / "model", family, source)
    chats = [chat("a b", "c d"), chat(f"a{end}<s>b", f"c{end}{end}d")]
    if "tool_calls" in source:
        text = json.dumps(chat_with_tools())
        spelled = text.replace("town", end).replace("Minus", end).replace("weather", end)
        chats += [json.loads(text), json.loads(spelled)]
    ours = [one["examples"][-1] for one in answers(kiln, tmp_path, folder, chats)["chats"]]
    special = {
        i for i, token in in_transformers(folder).added_tokens_decoder.items() if token.special
    }
    tokens = [[i for i in one["ids"] if i in special] for one in ours]
    assert tokens[0::2] == tokens[1::2]
    assert scored_texts(folder, ours[1])[0].endswith(f"c{end}{end}d{end}")


@pytest.mark.parametrize("family", ["gpt2", "llama3", "mistral"])
def test_a_base_model_gets_chatml_and_transformers_opens_it(kiln, tmp_path, family):
    base = write_tokenizer(tmp_path / "base", family, None)
    saved = tmp_path / "saved"
    saved.mkdir()
    ours = answers(kiln, tmp_path, base, CHATS, save=saved)
    before, theirs = in_transformers(base), in_transformers(saved)
    assert theirs.convert_ids_to_tokens([len(before), len(before) + 1]) == [
        "<|im_start|>",
        "<|im_end|>",
    ]
    stops = json.loads((saved / "generation_config.json").read_text())["eos_token_id"]
    assert stops == ours["stop_tokens"] == [before.eos_token_id, len(before) + 1]
    for given, answer in zip(CHATS, ours["chats"], strict=True):
        asked = apply(theirs, given["messages"][:-1], add_generation_prompt=True)["input_ids"]
        assert turns_of(answer)[-1][0] == asked
        assert asked.count(theirs.bos_token_id) == (family != "gpt2")
    assert ours["chats"][0]["examples"][0]["ids"] == apply(theirs, **CHATS[0])["input_ids"]
    assert ours["chats"][0]["text"].endswith(
        "Hi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    )
    assert answers(kiln, tmp_path, saved, CHATS) == ours


@pytest.mark.parametrize(
    ("turn", "prompt", "given", "reason"),
    [
        ("m.role ~ ': ' ~ m.content", "assistant: ", CHATS[0], "no end-of-turn token"),
        ("m.role ~ ': ' ~ m.content ~ '</s>'", "Answer:", CHATS[0], "generation prompt differs"),
        ("m.content ~ '</s>' if m.role != 'user'", "", CHATS[0], "leaves out message 1"),
        (
            "m.content ~ '</s>' if m.role != 'system'",
            "",
            chat("a", "b", system="c"),
            "leaves out message 1, the system's",
        ),
        ("m.content[:3] ~ '</s>'", "", CHATS[0], "leaves out text of message 2"),
        ("m.content ~ '</s>'", "", CHATS[0] | {"chat_template_kwargs": {"tools": 1}}, "cannot set"),
        ("m.content ~ '</s>'", "", chat_with_tools(), "leaves out the tools"),
        (
            "m.content ~ '</s>'",
            "",
            chat_with_tools() | {"tools": []},
            "the tool calls of message 2",
        ),
    ],
)
def test_refuses_what_it_cannot_be_sure_of(kiln, tmp_path, turn, prompt, given, reason):
    source = f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}"
    source += f"{{{{ '{prompt}' if add_generation_prompt }}}}"
    folder = write_tokenizer(tmp_path / "model", "gpt2", source)
    assert reason in answers(kiln, tmp_path, folder, [given])["chats"][0]["error"]


def test_a_system_prompt_may_be_only_a_switch_for_the_template(kiln, tmp_path):
    source = "{{ 'Quick. ' if '/no_think' in messages[0].content }}{% for m in messages %}"
    source += "{{ m.role ~ ': ' ~ m.content.replace('/no_think', '') ~ '</s>' }}{% endfor %}"
    source += "{{ 'assistant: ' if add_generation_prompt }}"
    folder = write_tokenizer(tmp_path / "model", "gpt2", source)
    given = chat("Hi", "Hello", system="/no_think")
    [answer] = answers(kiln, tmp_path, folder, [given])["chats"]
    assert answer["text"] == "Quick. system: </s>user: Hi</s>assistant: Hello</s>"
