"""Chats as tokens and masks, against Transformers and TRL's marked templates."""

import datetime
import json
from unittest import mock

import pytest
from chats import ask, chat, chat_with_tools, scored_texts, stock_template, write_tokenizer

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
    twin = stock_template(f"{name}_training")
    marked = answers(kiln, tmp_path, folder, chats, template=twin)
    compared = 0
    for given, answer, by_marks in zip(chats, ours["chats"], marked["chats"], strict=True):
        assert "error" not in answer
        assert answer["text"] == apply(theirs, **given, tokenize=False)
        assert answer["ids"] == apply(theirs, **given)["input_ids"]
        asked = given | {"messages": given["messages"][:-1]}
        assert answer["prompt"] == apply(theirs, **asked, add_generation_prompt=True)["input_ids"]
        turns = scored_texts(folder, answer)
        assert len(turns) == sum(message["role"] == "assistant" for message in given["messages"])
        assert all(turn.endswith(end) for turn in turns)

        trl = apply(
            theirs, **given, chat_template=twin.read_text(), return_assistant_tokens_mask=True
        )
        assert [by_marks["ids"], by_marks["scored"]] == [trl["input_ids"], trl["assistant_masks"]]
        if trl["input_ids"] == answer["ids"]:
            # TRL also scores what follows the end of turn. And it leaves out a newline after the
            # "<think>\n" of Qwen3's generation prompt, which the model has to write.
            expected = [turn.rpartition(end)[0] + end for turn in scored_texts(folder, by_marks)]
            assert [turn.removeprefix("\n\n" * ("thinking" in name)) for turn in turns] == expected
            compared += 1
    assert compared > 0


def test_qwen3_scores_turns_that_it_rewrites(kiln, tmp_path):
    folder = write_tokenizer(tmp_path / "model", "qwen", stock_template("qwen3").read_text())
    chats = [CHATS[3], chat("a", "b", "c", "d"), chat("a", "", "", "")]
    empty = "<think>\n\n</think>\n\n"
    assert [
        scored_texts(folder, one) for one in answers(kiln, tmp_path, folder, chats)["chats"]
    ] == [
        ["So.<|im_end|>", "<think>\nOh\n</think>\n\nThat.<|im_end|>"],
        ["b<|im_end|>", f"{empty}d<|im_end|>"],
        ["<|im_end|>", f"{empty}<|im_end|>"],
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
    ours = answers(kiln, tmp_path, folder, chats)["chats"]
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
        assert answer["ids"] == apply(theirs, **given)["input_ids"]
        assert answer["ids"].count(theirs.bos_token_id) == (family != "gpt2")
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
