"""kiln's ids against those of Hugging Face's tokenizers, and text as people save it."""

import gzip
import json
import random
import sys

import numpy as np
import pytest
from files import header, read_shard, write_json_lines, write_shard
from tokenizer_families import family_json, random_text, write_family
from tokenizers import Tokenizer

END = 50256


@pytest.fixture
def tokenize(kiln, tmp_path):
    def run(*args, **options):
        out = tmp_path / "out.bin"
        kiln.run("tokenize", *args, "--out", out, **options)
        ids = read_shard(out)
        out.unlink()
        return ids

    return run


@pytest.fixture
def reference(gpt2):
    tokenizer = Tokenizer.from_file(str(gpt2 / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer


def documents(reference, texts):
    ids = []
    for encoding in reference.encode_batch_fast(texts):
        ids += [END] * (ids[-1:] != [END]) + encoding.ids
    return ids


@pytest.mark.parametrize("special", [False, True])
def test_random_texts_get_the_reference_ids(tokenize, gpt2, reference, tmp_path, special):
    rng = random.Random(1)
    texts = [random_text(rng, rng.randrange(1, 30)) for _ in range(10000)]
    path = write_json_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    reference.encode_special_tokens = not special
    flags = ["--tokenizer", gpt2, "--special-tokens" if special else "--no-special-tokens"]
    assert tokenize(path, *flags) == documents(reference, texts)


@pytest.mark.heavy
def test_every_character_is_in_the_references_class(tokenize, gpt2, reference, tmp_path):
    # A tokenizer that removes unassigned code points shows which characters kiln knows.
    codes = [code for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    path = write_json_lines(tmp_path / "codes.jsonl", [{"text": "".join(map(chr, codes))}])
    steps = [
        {"type": "Split", "pattern": {"Regex": r"[\p{Cn}\p{Co}]+"}, "behavior": "Removed"},
        {"type": "ByteLevel", "add_prefix_space": False},
    ]
    sieve = write_family(
        tmp_path, "gpt2", pre_tokenizer={"type": "Sequence", "pretokenizers": steps}
    )
    kept = tokenize(path, "--tokenizer", sieve)[1:]
    characters = Tokenizer.from_str(family_json("gpt2")).decode(kept)
    assert len(characters) >= 144_697  # As many as Unicode 14 has.
    assert {"\ua7cb", "\U00011f04", "\U0001e5fa"} < set(characters)  # These came later.
    # Before 's, a letter or a number leaves the contraction whole, and anything else takes its '.
    # Between two newlines, only a space keeps them in one word with a third.
    texts = ["".join(f"{c}'s\n\n{c}" for c in characters[i::500]) for i in range(500)]
    path = write_json_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    assert tokenize(path, "--tokenizer", gpt2) == documents(reference, texts)


@pytest.mark.parametrize("special", [False, True])
def test_a_long_text_is_cut_where_no_id_changes(tokenize, gpt2, reference, tmp_path, special):
    text = "." + random_text(random.Random(2), 1_000_000).replace("\r", "")
    (tmp_path / "long.txt").write_bytes(text.encode())
    reference.encode_special_tokens = not special
    flags = ["--tokenizer", gpt2, "--special-tokens" if special else "--no-special-tokens"]
    assert tokenize(tmp_path / "long.txt", *flags) == documents(reference, [text])


@pytest.mark.parametrize("alphabet", ["a", "abcdefghijklmnopqrstuvwxyz", " ", "世界", "a1!"])
def test_a_megabyte_with_no_break(tokenize, gpt2, reference, tmp_path, alphabet):
    text = "".join(random.Random(3).choices(alphabet, k=(1 << 20) // len(alphabet[0].encode())))
    (tmp_path / "word.txt").write_bytes(text.encode())
    assert tokenize(tmp_path / "word.txt", "--tokenizer", gpt2) == documents(reference, [text])


def test_newlines_and_end_of_text(tokenize, gpt2, tmp_path):
    def ids(text, *flags):
        (tmp_path / "text.txt").write_text(text)
        return tokenize(tmp_path / "text.txt", "--tokenizer", gpt2, *flags)[1:]

    assert ids("a\n\n") == [64, 628]
    assert ids("a\n\nb") == [64, 198, 198, 65]
    assert ids("<|endoftext|>", "--no-special-tokens") == [27, 91, 437, 1659, 5239, 91, 29]
    assert ids("a\n<|endoftext|>\nb") == [64, 198, END, 198, 65]


def test_vocab_and_merges_and_added_tokens(tokenize, reference, tmp_path):
    text = random_text(random.Random(4), 3000).replace("\r", "") + " [PAD]glaze[PAD] glazes"
    text = text.replace("<|endoftext|>", "")
    (tmp_path / "text.txt").write_bytes(b"." + text.encode())
    (tmp_path / "old").mkdir()
    reference.model.save(str(tmp_path / "old"))
    for name in ("old", "old/vocab.json"):
        found = tokenize(tmp_path / "text.txt", "--tokenizer", tmp_path / name)
        assert found == documents(reference, ["." + text])
    merges = tmp_path / "old" / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b" \r \r\n"))
    assert tokenize(tmp_path / "text.txt", "--tokenizer", tmp_path / "old") == found
    reference.add_tokens(["[PAD]", "glaze"])
    reference.save(str(tmp_path / "added.json"))
    found = tokenize(tmp_path / "text.txt", "--tokenizer", tmp_path / "added.json")
    assert found == documents(reference, ["." + text])
    assert found.count(END + 1) == 2


def test_raw_bytes_that_are_not_utf8_count_as_punctuation(tokenize, gpt2, reference, tmp_path):
    (tmp_path / "raw.txt").write_bytes(b"caf\xe9's \xe2\x80!\xffa")
    words = ["caf", "é'", "s", "ĠâĢ!ÿ", "a"]  # In the vocabulary's spelling of bytes.
    expected = [token.id for word in words for token in reference.model.tokenize(word)]
    assert tokenize(tmp_path / "raw.txt", "--raw", "--tokenizer", gpt2) == [END, *expected]


def zstd(data):
    return pytest.importorskip("zstandard").compress(data)


def as_bytes(*texts):
    return [id for text in texts for id in (256, *text.encode())]


TEXT = "Grüße 👋\nline two\n" * 40000  # Many blocks, so that characters straddle them.
SAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
    "zstd": lambda text: zstd(text[:99].encode()) + zstd(text[99:].encode()),
    "packed_utf16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("way", SAVED)
def test_text_and_json_lines_as_people_save_them(tokenize, tmp_path, way):
    (tmp_path / "a.md").write_bytes(SAVED[way](TEXT))
    assert tokenize(tmp_path / "a.md", "--tokenizer", "bytes") == as_bytes(TEXT)
    lines = '\n{"text": "a\\r\\nü"}\n \n{"text": ""}\n' + json.dumps({"id": 1, "text": TEXT})
    for name in ("a.jsonl.gz", "unnamed"):
        (tmp_path / name).write_bytes(SAVED[way](lines))
        assert tokenize(tmp_path / name, "--tokenizer", "bytes") == as_bytes("a\r\nü", TEXT)


def test_stdin_folders_globs_and_flags(tokenize, tmp_path):
    notes = tmp_path / "notes"
    notes.mkdir()
    (notes / "b.txt").write_bytes(b"\xef\xbb\xbfb\r\n")
    (notes / "a.jsonl").write_text('{"text": "a", "body": "A"}\n')
    (notes / "photo.png").write_bytes(b"\x89PNG\0")
    flags = ["--tokenizer", "bytes"]
    assert tokenize(notes, *flags) == as_bytes("a", "b\n")
    assert tokenize(notes / "*.jsonl", "--text-field", "body", *flags) == as_bytes("A")
    assert tokenize(notes / "b.txt", "--raw", *flags) == as_bytes("\ufeffb\r\n")
    assert tokenize(notes / "photo.png", "--raw", *flags) == [256, *b"\x89PNG\0"]
    with (notes / "a.jsonl").open() as lines:
        assert tokenize("-", *flags, stdin=lines) == as_bytes("a")
        lines.buffer.raw.seek(0)
        assert len(tokenize("-", "--format", "text", *flags, stdin=lines)) == 28


@pytest.mark.parametrize(
    ("name", "data", "phrase"),
    [
        ("latin1.txt", b"fine\n" * 200000 + b"caf\xe9\n", "latin1.txt, line 200001"),
        ("unmarked.txt", "hello".encode("utf-16-le"), "unmarked.txt, line 1"),
        ("surrogate.txt", "a\nb".encode("utf-16") + b"\0\xdc", "surrogate.txt, line 2"),
        ("bad.jsonl", b'{"text": "a"}\n' * 50000 + b'\n{"text": oops}\n', "bad.jsonl, line 50002"),
        ("array.json", b'[\n"a"\n]', "row 1 (line 2): expected one whole JSON object"),
        ("field.jsonl", b'{"content": "a"}', "--text-field"),
        ("deep.jsonl", b'{"a":' + b"[" * 100000 + b"]" * 100000 + b"}", "nests"),
        ("cut.gz", gzip.compress(b"hello")[:-3], "cut short"),
        ("cut.zst", b"\x28\xb5\x2f\xfd\x20\x02\x11\0\0h", "cut short"),
        ("empty.txt", b"", "has no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_named_and_leaves_nothing(kiln, tmp_path, name, data, phrase):
    (tmp_path / name).write_bytes(data)
    flags = ["--tokenizer", "bytes", "--out", tmp_path / "out.bin", "--shard-tokens", 100000]
    assert phrase in kiln.run("tokenize", tmp_path / name, *flags, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_large_output_is_split_and_nothing_is_overwritten(kiln, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghi")
    flags = [tmp_path / "a.txt", "--tokenizer", "bytes", "--out", tmp_path / "a.bin"]
    files = kiln.json("tokenize", *flags, "--shard-tokens", 5)["files"]
    assert files == [str(tmp_path / f"a_00000{i}.bin") for i in (0, 1)]
    assert [read_shard(tmp_path / file) for file in files] == [as_bytes("abcd"), list(b"efghi")]
    assert "exists already" in kiln.run("tokenize", *flags, status=2).stderr


@pytest.mark.heavy
def test_memory_stays_flat(kiln, gpt2, tmp_path):
    def peak(megabytes):
        path = tmp_path / f"{megabytes}.gz"
        path.write_bytes(gzip.compress(b"Some words, 123\n" * 65536) * megabytes)
        return kiln.peak_bytes("tokenize", path, "--tokenizer", gpt2, "--out", f"{path}.bin")

    # Holding the extra input, or its tokens, would take 100 MiB or more.
    assert peak(160) < peak(60) + (25 << 20)


def test_bare_ids_may_start_like_a_packed_or_marked_file(kiln, tmp_path):
    path = tmp_path / "bare.bin"
    flags = ["--model", "layers=1,heads=1,channels=8,context=8,vocab=65536", "--data", path]
    ids = np.random.default_rng(0).integers(300, size=20).astype(np.uint16).tobytes()
    for opening in (b"\x1f\x8b\x08\0", b"\xef\xbb\xbf\0", b"\xff\xfe\0\0", b"P*M\x18"):
        path.write_bytes(opening + ids)
        assert kiln.json("eval", *flags, "--device", "cpu")["tokens"] == 21
    packed = gzip.compress(ids)
    for data in (packed + b"\0" * (len(packed) % 2), "texts".encode("utf-8-sig")):
        path.write_bytes(data)
        assert "not a token shard" in kiln.run("eval", *flags, status=2).stderr


def test_each_kind_of_shard_gives_the_same_loss(kiln, tmp_path):
    ids = np.random.default_rng(0).integers(300, size=100)
    (tmp_path / "bare.bin").write_bytes(ids.astype(np.uint16).tobytes())
    (tmp_path / "wide.bin").write_bytes(header(20240801, 7, 100) + ids.astype(np.uint32).tobytes())
    write_shard(tmp_path / "narrow.bin", ids)
    model = ["--model", "layers=1,heads=1,channels=8,context=8,vocab=300", "--device", "cpu"]
    results = [kiln.json("eval", *model, "--data", path) for path in tmp_path.glob("*.bin")]
    assert results == [results[0] | {"tokens": 99}] * 3
