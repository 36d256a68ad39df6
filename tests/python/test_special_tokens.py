"""Rendered text, added tokens and plain pairs get the ids that inference gives them."""

import contextlib
import json
import random

import llama_cpp
import pytest
from chats import stock_template, write_tokenizer
from files import read_shard, write_json_lines
from tokenizer_families import write_family
from tokenizers import Tokenizer

SHAPE = "arch=llama,layers=1,heads=2,channels=32,context=64"


@pytest.fixture
def tokenize(kiln, tmp_path):
    def run(texts, tokenizer, *flags, status=0):
        data, out = tmp_path / "a.txt", tmp_path / "out.bin"
        if isinstance(texts, str):
            data.write_text(texts)
        else:
            data = write_json_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts])
        with contextlib.suppress(FileNotFoundError):
            out.unlink()
        done = kiln.run(
            "tokenize", data, "--tokenizer", tokenizer, "--out", out, *flags, status=status
        )
        return done.stderr if status else read_shard(out)

    return run


def encoder(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def test_a_rendered_chat_gets_its_tokens_and_no_second_start_or_end(tokenize, tmp_path):
    folder = write_tokenizer(tmp_path / "t", "mistral", stock_template("mistral").read_text())
    encode, chat = encoder(folder), "[INST] Hi [/INST] Hello"
    whole = encode(f"<s>{chat}</s>")
    assert tokenize([f"<s>{chat}</s>", f"{chat}</s>", f"<s>{chat}", chat], folder) == whole * 4


def test_one_end_of_text_stands_between_documents(tokenize):
    # They fill several of the batches that threads encode apart.
    texts = ["a" * 999 + "<|endoftext|>"] * 999
    assert tokenize(texts, "bytes") == [256, *[*b"a" * 999, 256] * 999]


def test_a_long_file_is_not_cut_within_a_tokens_name(tokenize):
    count = 100_000
    assert tokenize("é<|endoftext|>\n" * count, "bytes") == [256, *[0xC3, 0xA9, 256, 10] * count]


def test_a_mere_mention_is_refused_until_a_flag_decides(tokenize):
    texts = ["Fine.", "GPT-2 has <|endoftext|> as a token."]
    message = tokenize(texts, "bytes", status=2)
    for phrase in ("line 2", "<|endoftext|>", "--special-tokens", "--no-special-tokens"):
        assert phrase in message
    assert tokenize(texts, "bytes", "--special-tokens").count(256) == 3
    assert tokenize(texts[1:], "bytes", "--no-special-tokens") == [256, *texts[1].encode()]
    assert "excludes" in tokenize(
        texts, "bytes", "--special-tokens", "--no-special-tokens", status=2
    )


def test_a_token_that_the_user_added_gets_its_id_anywhere(tokenize, tmp_path):
    path = write_family(tmp_path / "t", "gpt2")
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.add_special_tokens(["<grade_a>"])
    tokenizer.save(str(path))
    text = "It is <grade_a> clay"
    assert tokenize([text], path.parent)[1:] == tokenizer.encode(text).ids


@pytest.mark.parametrize("family", ["gpt2", "llama2", "mistral"])
def test_a_pairs_prompt_has_the_ids_of_generation(kiln, tmp_path, family):
    path = write_family(tmp_path / "t", family)
    tokenizer = Tokenizer.from_file(str(path))
    end = "<|endoftext|>" if family == "gpt2" else "</s>"
    pairs = [("a Ki", "ln"), ("the ", "the"), ("the", " the"), ("1", f"999{end}")]
    joint = tokenizer.encode("the the").ids
    assert joint[: len(tokenizer.encode("the ").ids)] != tokenizer.encode("the ").ids
    data = write_json_lines(
        tmp_path / "a.jsonl", [{"prompt": a, "completion": b} for a, b in pairs]
    )
    flags = ["--model", SHAPE, "--tokenizer", path.parent, "--data", data, "--limit", 9]
    for (prompt, answer), example in zip(
        pairs, kiln.json("inspect", *flags)["examples"], strict=True
    ):
        asked = tokenizer.encode(prompt).ids
        assert example["ids"][: len(asked)] == asked
        assert example["scored"] == [0] * len(asked) + [1] * (len(example["ids"]) - len(asked))
        text = tokenizer.decode(example["ids"], skip_special_tokens=False)
        assert text.removeprefix("<s> ") == prompt + answer.removesuffix(end) + end


def test_exact_match_asks_each_chat_once(kiln, tmp_path):
    folder = write_tokenizer(tmp_path / "t", "qwen", stock_template("qwen3").read_text())
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    data = write_json_lines(tmp_path / "a.jsonl", [{"messages": turns}] * 3)
    flags = ["--model", SHAPE.replace("64", "256"), "--tokenizer", folder, "--data", data]
    assert kiln.json("inspect", *flags)["counts"]["examples"] == 6
    assert kiln.json("eval", *flags, "--exact-match")["examples"] == 3


def test_llama_cpp_gives_mistral_nemos_ids(kiln, tmp_path):
    path, out = write_family(tmp_path / "t", "nemo"), tmp_path / "a.gguf"
    kiln.run("convert", "--model", SHAPE, "--tokenizer", path, "--to", "gguf", "--out", out)
    tokenizer, rng = Tokenizer.from_file(str(path)), random.Random(0)
    # These keep clear of the differences that docs/export.md lists.
    pieces = ["the", "Kiln", "KILN", "naïve", " ", "  ", "\n", "/", ".", "'s", "1999", "世界"]
    with llama_cpp.serving(out) as server:
        for _ in range(50):
            text = "".join(rng.choices(pieces, k=20))
            assert server.ids(text) == tokenizer.encode(text).ids, repr(text)


def test_the_document_mask_never_cuts_a_rendered_chat(kiln, tmp_path):
    folder = write_tokenizer(tmp_path / "t", "qwen", stock_template("qwen3").read_text())
    path = folder / "tokenizer_config.json"
    ends = {"bos_token": None, "eos_token": "<|im_end|>"}
    path.write_text(json.dumps(json.loads(path.read_text()) | ends))
    rendered = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    chats = write_json_lines(tmp_path / "chats.jsonl", [{"text": rendered}] * 40)
    prose = write_json_lines(tmp_path / "prose.jsonl", [{"text": "Clay dries slowly."}] * 40)
    model = ["--model", "k2", "--tokenizer", folder, "--seq", 32, "--device", "cpu"]
    train = ["train", *model, "--dry-run", "--data"]
    for command in (train, ["eval", *model, "--document-mask", "on", "--data"]):
        assert "--document-mask off" in kiln.run(*command, chats, status=2).stderr
        kiln.run(*command, prose)
    kiln.run(*train, chats, "--document-mask", "off")


def test_a_model_tuned_on_pairs_answers_a_plain_prompt_to_its_end(kiln, tmp_path):
    pairs = write_json_lines(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 9)
    (tmp_path / "a.txt").write_text("ab" * 200)
    train = ["train", "--device", "cpu", "--steps", 1, "--sample-tokens", 0]
    shape = ["--model", "layers=1,heads=1,channels=8,context=200", "--tokenizer", "bytes"]
    kiln.run(*train, *shape, "--data", pairs, "--out", tmp_path / "pairs")
    kiln.run(
        *train, "--model", tmp_path / "pairs", "--data", tmp_path / "a.txt", "--out", tmp_path / "b"
    )
    generate = ["generate", "--prompt-ids", 1, "--no-stop", "--device", "cpu", "--model"]
    assert len(kiln.json(*generate, tmp_path / "pairs")["tokens"]) == 200
    assert len(kiln.json(*generate, tmp_path / "b")["tokens"]) == 128


def test_tokenize_keeps_the_tokenizer_of_other_shards_and_leaves_no_folders(kiln, tmp_path):
    base = write_tokenizer(tmp_path / "base", "qwen", None)
    tuned = write_tokenizer(tmp_path / "tuned", "qwen", "{{ messages[0].content }}")
    (tmp_path / "a.txt").write_text("Clay dries slowly.")
    tokenize = ["tokenize", tmp_path / "a.txt", "--tokenizer"]
    for name in ("a.bin", "b.bin"):
        kiln.run(*tokenize, base, "--out", tmp_path / "shards" / name)
    refused = kiln.run(*tokenize, tuned, "--out", tmp_path / "shards" / "c.bin", status=2)
    assert "choose another folder" in refused.stderr
    (tmp_path / "a.txt").write_bytes(b"\xff")
    kiln.run(*tokenize, base, "--out", tmp_path / "new" / "deep" / "a.bin", status=2)
    assert not (tmp_path / "new").exists()
