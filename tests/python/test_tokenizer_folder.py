"""What a model's folder says beside its tokenizer, as kiln reads it and writes it back."""

import json
import struct

import pytest
from tokenizer_families import ask, family_json, write_family
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig

TEXTS = ["the <user>Kiln <END> 1999", " naïve<|endoftext|>e\u0301 <bot>  the.\n"]


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def probe(kiln, tmp_path):
    (tmp_path / "saved").mkdir()
    return lambda folder, **request: ask(kiln, folder, tmp_path, **request)


@pytest.fixture
def chat_folder(tmp_path):
    """Its tokens end with <|endoftext|>, <END>, <pad> and <tool>."""
    tokenizer = Tokenizer.from_str(family_json("gpt2"))
    tokenizer.add_special_tokens(["<END>", "<pad>", "<tool>"])
    config = {"eos_token": "<END>", "pad_token": "<pad>", "model_max_length": 77}
    folder = write(tmp_path / "model", tokenizer_config=config | {"chat_template": "{{ 'é' }}"})
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, tokenizer.token_to_id("<END>")


def test_a_folder_is_kept_whole(probe, chat_folder, tmp_path):
    folder, end = chat_folder
    generation = {"eos_token_id": [5], "do_sample": True, "temperature": 0.6}
    write(folder, generation_config=generation, config={"eos_token_id": end + 2})
    write(folder, special_tokens_map={"unk_token": {"content": "<|endoftext|>", "lstrip": False}})
    found = probe(folder, save=tmp_path / "saved")
    assert (found["end_of_text"], found["pad"]) == (end, end + 1)
    assert found["stop_tokens"] == [5, end, end + 2]
    assert found["chat_templates"] == {"default": "{{ 'é' }}"}
    assert probe(tmp_path / "saved", other=folder) == found | {"same_ids": True}

    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (saved.eos_token, saved.pad_token) == ("<END>", "<pad>")
    assert (saved.unk_token, saved.model_max_length) == ("<|endoftext|>", 77)
    assert saved.chat_template == "{{ 'é' }}"
    generation = GenerationConfig.from_pretrained(tmp_path / "saved")
    assert (generation.eos_token_id, generation.temperature) == (found["stop_tokens"], 0.6)


@pytest.mark.parametrize("stale", [50256, 2, None, -1, "x"])
def test_a_stale_end_id_is_left_out(probe, chat_folder, tmp_path, stale):
    folder, end = chat_folder
    generation = {"eos_token_id": stale, "_from_model_config": True}
    write(folder, config={"eos_token_id": stale}, generation_config=generation)
    assert probe(folder, save=tmp_path / "saved")["stop_tokens"] == [end]
    assert GenerationConfig.from_pretrained(tmp_path / "saved").eos_token_id == end


@pytest.mark.parametrize("several", [False, True])
def test_chat_templates_in_files_come_first(probe, chat_folder, tmp_path, several):
    folder, _ = chat_folder
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    expected = {"default": "a\nb"}
    if several:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tools.jinja").write_text("c")
        expected["tools"] = "c"
    assert probe(folder, save=tmp_path / "saved")["chat_templates"] == expected
    assert probe(tmp_path / "saved")["chat_templates"] == expected
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template
    assert saved == (expected if several else "a\nb")


SIZE = 900  # Of the family's vocabulary, without added tokens.
OLDER = {
    "added_tokens": {"added_tokens": {"<|endoftext|>": SIZE, "<user>": SIZE + 1}},
    "decoder": {
        "tokenizer_config": {
            "added_tokens_decoder": {
                str(SIZE): {"content": "<|endoftext|>", "special": True},
                str(SIZE + 1): {"content": "<bot>", "lstrip": True, "rstrip": True},
            }
        },
        "added_tokens": {"<user>": SIZE + 2},
    },
    "prefix_space": {"tokenizer_config": {"add_prefix_space": True}},
    "named": {
        "added_tokens": {"<|endoftext|>": SIZE},
        "special_tokens_map": {"eos_token": "<END>", "additional_special_tokens": ["<user>"]},
    },
    "around": {"tokenizer_config": {"add_bos_token": True, "add_eos_token": True}},
    "qwen": {"tokenizer_config": {"tokenizer_class": "Qwen2Tokenizer"}},
}


@pytest.mark.parametrize("way", OLDER)
def test_what_stands_beside_vocab_and_merges(probe, tmp_path, way):
    files = OLDER[way]
    config = {"tokenizer_class": "GPT2Tokenizer"} | files.get("tokenizer_config", {})
    folder = write(tmp_path / "model", **files | {"tokenizer_config": config})
    Tokenizer.from_str(family_json("gpt2")).model.save(str(folder))
    reference = AutoTokenizer.from_pretrained(folder)
    found = probe(folder, prompts=TEXTS, save=tmp_path / "saved")
    assert found["prompts"] == reference(TEXTS).input_ids
    assert (found["vocab"], found["end_of_text"]) == (len(reference), reference.eos_token_id)
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(TEXTS).input_ids == found["prompts"]


def test_a_config_adds_to_tokenizer_json_too(probe, tmp_path):
    config = OLDER["decoder"]["tokenizer_config"] | {"add_prefix_space": True}
    folder = write_family(tmp_path / "model", "gpt2").parent
    write(folder, tokenizer_config=config | {"tokenizer_class": "GPT2Tokenizer"})
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    assert probe(folder, prompts=TEXTS)["prompts"] == expected


@pytest.mark.parametrize(
    ("family", "config", "start", "end"),
    [
        ("gpt2", {}, "<|endoftext|>", None),
        ("smollm2", {"tokenizer_class": "GPT2Tokenizer"}, "<|endoftext|>", None),
        ("qwen", {"bos_token": None, "add_bos_token": False}, "<|endoftext|>", None),
        ("qwen", {"bos_token": "<think>"}, "<|endoftext|>", None),
        ("llama3", {"bos_token": "<s>", "eos_token": "<|eot_id|>"}, "<s>", "<|eot_id|>"),
        ("llama2", {"tokenizer_class": "LlamaTokenizer"}, "<s>", "</s>"),
        # The config of a checkpoint that was trained with end-of-text alone between documents.
        ("llama2", {"bos_token": "</s>", "eos_token": "</s>"}, "</s>", None),
    ],
)
def test_a_trained_model_is_prompted_as_it_was_trained(probe, tmp_path, family, config, start, end):
    folder = write(write_family(tmp_path / "model", family).parent, tokenizer_config=config)
    reference = Tokenizer.from_str(family_json(family))
    around = [reference.token_to_id(start), end and reference.token_to_id(end)]
    text = "the\n\n1. Kiln"
    expected = [around[0], *reference.encode(text, add_special_tokens=False).ids]

    before = probe(folder, prompts=[text], save_trained=tmp_path / "saved")
    assert before["prompts"] == [reference.encode(text).ids]
    after = probe(tmp_path / "saved", prompts=[text, "", start], other=folder)
    assert after["prompts"] == [expected, around[:1], around[:1]]
    assert after["same_ids"]
    for found in (before, after):
        assert [found["document_start"], found["document_end"]] == around
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved(text).input_ids == expected
    assert saved.bos_token_id == before["bos"]
    flag = json.loads((tmp_path / "saved" / "tokenizer_config.json").read_text()).get(
        "add_bos_token"
    )
    assert flag == (True if before["bos"] == around[0] else None)


def test_tokenizers_that_give_other_ids_are_told_apart(probe, tmp_path):
    mine = write_family(tmp_path / "mine", "gpt2")
    file = json.loads(family_json("gpt2"))
    (tmp_path / "old").mkdir()
    Tokenizer.from_file(str(mine)).model.save(str(tmp_path / "old"))
    assert probe(mine, other=tmp_path / "old")["same_ids"]
    for field, value in {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": file["pre_tokenizer"] | {"add_prefix_space": True},
        "model": file["model"] | {"merges": file["model"]["merges"][::-1]},
        "added_tokens": [file["added_tokens"][0] | {"lstrip": True}],
    }.items():
        other = write_family(tmp_path / "other", "gpt2", **{field: value})
        assert not probe(mine, other=other)["same_ids"], field


def test_what_is_passed_over_gets_a_notice(probe, tmp_path):
    added = [json.loads(family_json("gpt2"))["added_tokens"][0] | {"id": SIZE + 5}]
    path = write_family(
        tmp_path / "model", "gpt2", truncation={"max_length": 1}, added_tokens=added
    )
    found = probe(path.parent, texts=TEXTS[:1])
    assert found["end_of_text"] == SIZE + 5
    assert len(found["ids"][0]) > 1
    for phrase in ("truncation is left off", "renumber"):
        assert phrase in found["notices"]


def test_tokens_that_only_the_config_names_get_transformers_ids(probe, tmp_path):
    config = {"eos_token": "<END>", "additional_special_tokens": ["<user>"]}
    folder = write_family(tmp_path / "model", "gpt2").parent
    write(folder, tokenizer_config=config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    reference = AutoTokenizer.from_pretrained(folder)
    found = probe(folder, prompts=TEXTS)
    assert found["prompts"] == reference(TEXTS).input_ids
    assert found["end_of_text"] == reference.eos_token_id


def test_a_tokenizer_with_a_chat_template_keeps_its_post_processor(probe, chat_folder, tmp_path):
    folder, _ = chat_folder
    before = probe(folder, prompts=["the"], save_trained=tmp_path / "saved")["prompts"]
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(["the"]).input_ids == before
    assert before == AutoTokenizer.from_pretrained(folder)(["the"]).input_ids


SPACED = ["the Kiln</s>the<s> naïve  1999\n", " the"]


@pytest.mark.parametrize("config", [{"legacy": False}, {"legacy": True, "add_prefix_space": False}])
def test_llamas_class_says_where_spaces_are_added(probe, tmp_path, config):
    folder = write_family(tmp_path / "model", "llama2").parent
    write(folder, tokenizer_config=config | {"tokenizer_class": "LlamaTokenizer"})
    reference = AutoTokenizer.from_pretrained(folder)
    expected = reference(SPACED).input_ids
    assert expected != [
        one.ids for one in Tokenizer.from_str(family_json("llama2")).encode_batch(SPACED)
    ]
    found = probe(folder, prompts=SPACED, ids=[expected[1][1:]], save=tmp_path / "saved")
    assert found["prompts"] == expected
    assert found["texts"] == [reference.decode(expected[1][1:])]
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(SPACED).input_ids == expected


def proto(**fields):
    """A message of Protocol Buffers, from fields such as f3=b"text", f4=1 and f5=0.5."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([128 + n % 128]) + varint(n // 128)

    def encoded(number, value):
        if isinstance(value, bytes):
            return varint(8 * number + 2) + varint(len(value)) + value
        if isinstance(value, float):
            return varint(8 * number + 5) + struct.pack("<f", value)
        return varint(8 * number) + varint(value)

    return b"".join(encoded(int(name[1:]), value) for name, value in fields.items())


def write_sentencepiece(folder, kind=2, **normalizer):
    """The vocabulary of the family llama2, in which earlier pieces merge first."""
    vocab = json.loads(family_json("llama2"))["model"]["vocab"]
    types = [2, 3, 3] + [6] * 256 + [1] * len(vocab)
    pieces = [proto(f1=name.encode(), f2=float(-i), f3=types[i]) for name, i in vocab.items()]
    rest = proto(f2=proto(f3=kind, f35=1), f3=proto(f4=0, **normalizer))
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(b"".join(proto(f1=one) for one in pieces) + rest)
    return folder


@pytest.mark.parametrize(
    ("family", "config", "normalizer"),
    [("llama2", {"legacy": True}, {}), ("mistral", {}, {}), ("gemma", {}, {"f3": 0})],
)
def test_a_folder_with_only_sentencepieces_model(probe, tmp_path, family, config, normalizer):
    folder = write(write_sentencepiece(tmp_path / "model", **normalizer), tokenizer_config=config)
    reference = Tokenizer.from_str(family_json(family))
    expected = [reference.encode(text).ids for text in SPACED]
    found = probe(folder, prompts=SPACED, ids=[expected[0][1:]], save=tmp_path / "saved")
    assert found["prompts"] == expected
    assert found["texts"] == [reference.decode(expected[0][1:], skip_special_tokens=False)]
    assert (found["bos"], found["end_of_text"]) == (1, 2)
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(SPACED).input_ids == expected


def test_a_tokenizer_that_would_be_misread_is_refused(kiln, tmp_path):
    unigram = write_sentencepiece(tmp_path / "unigram", kind=1)
    rules = write_sentencepiece(tmp_path / "rules", f2=b"rules")
    cut = write_sentencepiece(tmp_path / "cut") / "tokenizer.model"
    cut.write_bytes(cut.read_bytes()[:-2])
    other, empty = (
        write(tmp_path / name, tokenizer_config={"tokenizer_class": "Other"}) for name in "ab"
    )
    for folder in (other, empty):
        Tokenizer.from_str(family_json("gpt2")).model.save(str(folder))
    (empty / "merges.txt").write_text("#version: 0.2\n")
    for path, reason in {
        unigram: "another type than BPE",
        rules: "rules of normalization",
        cut: "is damaged",
        other: 'tokenizer_class "Other"',
        empty: "no merges",
    }.items():
        flags = ["--model", "layers=1,heads=1,channels=8", "--tokenizer", path, "--prompt", "a"]
        assert reason in kiln.run("generate", *flags, status=2).stderr
