"""Each family's tokenizer.json, and each option in one, against Hugging Face's tokenizers."""

import json
import os
import random
import unicodedata
from pathlib import Path

import pytest
from files import read_shard, write_json_lines
from huggingface_hub import try_to_load_from_cache
from tokenizer_families import FAMILIES, ask, family_json, random_text, write_family
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers
from tokenizers import pre_tokenizers as pre

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def some_texts(count, seed=0):
    rng = random.Random(seed)
    return [random_text(rng, rng.randrange(1, 40)) for _ in range(count)]


@pytest.fixture
def compare(kiln, tmp_path):
    """Checks ids, whole and cut, and streamed text. Returns how many cuts were made."""

    def run(reference, texts, special=True, decode=True):
        reference.save(str(tmp_path / "mine.json"), pretty=False)
        reference = Tokenizer.from_file(str(tmp_path / "mine.json"))
        reference.encode_special_tokens = not special
        ids = [reference.encode(text, add_special_tokens=False).ids for text in texts]
        prompts = [text for text in texts[:5] if not text.startswith("<s>")]
        # The last id is beyond the vocabulary, as a model's padding is.
        decoded = [[*row, reference.get_vocab_size()] for row in ids]
        request = {"texts": texts, "prompts": prompts, "ids": decoded, "special": special}
        answer = ask(kiln, tmp_path / "mine.json", tmp_path, **request)
        for i, text in enumerate(texts):
            assert answer["ids"][i] == ids[i], ascii(text)
            assert answer["in_pieces"][i]["ids"] == ids[i], ascii(text)
            assert not decode or answer["texts"][i] == reference.decode(decoded[i], not special)
        for text, found in zip(prompts, answer["prompts"], strict=True):
            assert found == (reference.encode(text).ids or [answer["document_start"]])
        return sum(pieces["cuts"] for pieces in answer["in_pieces"])

    return run


def family(name):
    return Tokenizer.from_str(family_json(name))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(compare, name, special):
    assert compare(family(name), some_texts(300), special) > 100


@pytest.fixture(scope="module")
def smollm2(kiln, tmp_path_factory):
    out = tmp_path_factory.mktemp("smollm2") / "out.bin"
    flags = [__file__, "--tokenizer", SMOLLM2, "--out", out]
    done = kiln.run("tokenize", *flags, env={}, status=None)
    if "cannot download" in done.stderr or "HF_HUB_OFFLINE is set" in done.stderr:
        (pytest.fail if "KILN_REQUIRE_DOWNLOADS" in os.environ else pytest.skip)(done.stderr)
    assert done.returncode == 0, done.stderr
    return Path(try_to_load_from_cache(SMOLLM2, "tokenizer.json"))


def test_smollm2s_ids(kiln, smollm2, tmp_path):
    texts = ["x\n\n1. a", "a\x04b", *some_texts(3000)]
    path = write_json_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    flags = ["--tokenizer", smollm2, "--special-tokens", "--out", tmp_path / "out.bin"]
    assert 'no token for "\\x04"' in kiln.run("tokenize", path, *flags).stderr
    rows = Tokenizer.from_file(str(smollm2)).encode_batch_fast(texts)
    expected = []
    for row in rows:
        expected += [2] * (expected[-1:] != [2]) + row.ids
    assert read_shard(tmp_path / "out.bin") == expected


@pytest.mark.heavy
def test_real_files_are_cut_and_decoded_rightly(compare, gpt2, smollm2):
    for path in (gpt2 / "tokenizer.json", smollm2):
        assert compare(Tokenizer.from_file(str(path)), some_texts(1000)) > 1000


BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
O200K_WORDS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{M}]*[\p{Ll}\p{Lo}\p{M}]+(?i:'s|'t)?|[\r\n/]+"
PRETOKENIZERS = {
    **{
        f"{behavior}-{invert}-{kind}": ("gpt2", [pre.Split(pattern, behavior, invert), BYTES])
        for behavior in BEHAVIORS
        for invert in (False, True)
        for kind, pattern in [("space", " "), ("regex", Regex(r"[.'\d]|a*"))]
    },
    **{
        f"metaspace-{scheme}-{split}": ("mistral", [pre.Metaspace("▁", scheme, split)])
        for scheme in ("always", "first", "never")
        for split in (False, True)
    },
    "prefix_space": ("gpt2", [pre.ByteLevel(add_prefix_space=True)]),
    "no_regex": ("gpt2", [pre.ByteLevel(add_prefix_space=True, use_regex=False)]),
    "digit_runs": ("gpt2", [pre.Digits(False), pre.ByteLevel(add_prefix_space=False)]),
    "prefix_after_digits": ("gpt2", [pre.Digits(True), pre.ByteLevel(add_prefix_space=True)]),
    "first_after_digits": ("mistral", [pre.Digits(True), pre.Metaspace("▁", "first")]),
    "literal": ("gpt2", [pre.Split("...", "isolated"), BYTES]),
    "cases": ("gpt2", [pre.Split(Regex(O200K_WORDS), "isolated"), BYTES]),
    "line_ends": ("gpt2", [pre.Split(Regex(r"\s+$|^.{1,7}"), "removed"), BYTES]),
}


@pytest.mark.parametrize("way", PRETOKENIZERS)
def test_pretokenizers(compare, way):
    name, steps = PRETOKENIZERS[way]
    tokenizer = family(name)
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    compare(tokenizer, some_texts(100))


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
@pytest.mark.parametrize("way", ["NFC", "NFD", "NFKC", "NFKD", "Replace"])
def test_normalizers(compare, name, way):
    tokenizer = family(name)
    arguments = [Regex(" {2,}"), " "] if way == "Replace" else []
    tokenizer.normalizer = getattr(normalizers, way)(*arguments)
    compare(tokenizer, ["가\u11a7\u11a7\u11a8", *some_texts(100)])


@pytest.mark.heavy
def test_nfc_of_each_character_of_unicode_3(compare):
    old = unicodedata.ucd_3_2_0
    characters = [c for c in map(chr, range(0x30000)) if old.category(c) not in ("Cn", "Cs", "Co")]
    changed = [c for c in characters if old.decomposition(c) or old.combining(c) or c < "\u1200"]
    texts = [f"e{c}\u0323 가{c}.{old.normalize('NFD', c)}" for c in changed]
    compare(family("qwen"), [" ".join(texts[i::100]) for i in range(100)])


@pytest.mark.parametrize("name", ["qwen", "llama2", "mistral"])
@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("normalized", [False, True])
def test_added_tokens_with_each_option(compare, name, special, normalized):
    tokenizer = family(name)
    options = {
        "Kiln": {"single_word": True},
        "====": {"lstrip": True},
        "...": {"rstrip": True},
        "½": {"lstrip": True, "rstrip": True, "special": True},
        "the the": {},
        "the\n": {},
        "\t ": {},
        "aaaa": {"special": True},
        "aaaaa": {},
        "aa": {},
        "\u212b世": {},
    }
    tokenizer.add_tokens(
        [AddedToken(text, normalized=normalized, **chosen) for text, chosen in options.items()]
    )
    # The reference decodes an added ½ as a byte, and skips no special token that it has normalized.
    decode = name != "qwen" and (special or not normalized)
    compare(tokenizer, ["the the the\n", *some_texts(150)], special, decode)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("lacking", ["fallback", "some_bytes", "unknown"])
def test_characters_with_no_token(compare, fuse, lacking):
    file = json.loads(family_json("mistral"))
    model = file["model"]
    model |= {"fuse_unk": fuse, "byte_fallback": lacking == "some_bytes"}
    model["vocab"]["<unused>"] = model["vocab"].pop("<0xE2>")
    if lacking == "unknown":
        model["unk_token"] = None
    compare(Tokenizer.from_str(json.dumps(file)), some_texts(100))


@pytest.mark.parametrize("scheme", ["always", "never"])
def test_the_metaspace_decoder(compare, scheme):
    tokenizer = family("mistral")
    steps = [decoders.Metaspace("▁", scheme), decoders.ByteFallback()]
    tokenizer.decoder = decoders.Sequence(steps)
    compare(tokenizer, some_texts(100), special=False)


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": steps}


TWO_STARTS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "x"}}, {"Sequence": {"id": "A"}}],
    "special_tokens": {"x": {"ids": [1, 2]}},
}


@pytest.mark.parametrize(
    ("field", "value", "phrase"),
    [
        ("normalizer", {"type": "Precompiled"}, 'normalizer.type is "Precompiled"'),
        ("pre_tokenizer", sequence({"type": "Whitespace"}), 'pre_tokenizer.type is "Whitespace"'),
        ("pre_tokenizer", sequence({"type": "ByteLevel"}, split("a")), "Split after ByteLevel"),
        ("pre_tokenizer", split(r"\w+"), r"pattern has \w"),
        ("pre_tokenizer", split(r"\p{Han}"), r"pattern has \p{Han}"),
        ("pre_tokenizer", split(r"\p{N}{1,3}+"), "pattern has {1,3}+"),
        ("pre_tokenizer", split("[a-z&&[^b]]"), "pattern has &&"),
        ("pre_tokenizer", split("(?m:.)"), "pattern has (?m"),
        ("pre_tokenizer", split("(a"), "cannot compile"),
        ("post_processor", {"type": "Other"}, 'post_processor.type is "Other"'),
        ("post_processor", TWO_STARTS, "several tokens at one end"),
        ("decoder", {"type": "WordPiece"}, 'decoder.type is "WordPiece"'),
        ("model", {"type": "Unigram"}, 'model.type is "Unigram"'),
        ("model", {"dropout": 0.1}, "model.dropout is 0.1"),
        ("model", {"end_of_word_suffix": "</w>"}, "model.end_of_word_suffix"),
    ],
)
def test_what_kiln_does_not_implement_is_refused_by_name(kiln, tmp_path, field, value, phrase):
    path = write_family(tmp_path, "gpt2", **{field: value})
    flags = ["--tokenizer", path, "--out", tmp_path / "out.bin"]
    assert phrase in kiln.run("tokenize", __file__, *flags, status=2).stderr
