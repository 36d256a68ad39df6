"""`kiln train-tokenizer` against the trainer of Hugging Face's tokenizers."""

import json
import random

import pytest
from files import read_shard, write_json_lines
from tokenizer_families import random_text
from tokenizers import Tokenizer, models, pre_tokenizers, trainers


@pytest.fixture
def train(kiln, tmp_path):
    def run(path, vocab, name="new", threads=1):
        env = kiln.env | {"OMP_NUM_THREADS": str(threads)}
        kiln.run("train-tokenizer", path, "--vocab", vocab, "--out", tmp_path / name, env=env)
        return tmp_path / name / "tokenizer.json"

    return run


def test_it_compresses_as_well_as_the_reference(train, tmp_path):
    rng = random.Random(0)
    texts = [random_text(rng, 50) for _ in range(400)]
    path = write_json_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    mine = Tokenizer.from_file(str(train(path, 600)))
    reference = Tokenizer(models.BPE())
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=599, initial_alphabet=alphabet, show_progress=False)
    reference.train_from_iterator(texts, trainer)
    mine.encode_special_tokens = True
    counts = [sum(map(len, one.encode_batch_fast(texts))) for one in (mine, reference)]
    assert mine.get_vocab_size() == 600
    assert counts[0] <= 1.01 * counts[1]


def test_merges_go_by_count_and_never_span_documents(kiln, tmp_path):
    texts = ["aaa", "bc", "bc", "bc"]
    path = write_json_lines(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    done = kiln.run("train-tokenizer", path, "--vocab", 300, "--out", tmp_path / "new")
    assert "260 of the 300 tokens" in done.stderr
    file = json.loads((tmp_path / "new" / "tokenizer.json").read_text())
    assert file["model"]["merges"] == ["b c", "a a", "aa a"]


def test_neither_threads_nor_pieces_change_the_result(train, tmp_path):
    text = random_text(random.Random(1), 3000).replace("\r", "") * 40
    (tmp_path / "long.txt").write_bytes(b"." + text.encode())
    whole = write_json_lines(tmp_path / "long.jsonl", [{"text": "." + text}])
    in_pieces = train(tmp_path / "long.txt", 5000, "pieces", threads=2)
    assert in_pieces.read_bytes() == train(whole, 5000).read_bytes()


@pytest.mark.heavy
def test_its_folder_opens_in_transformers(kiln, train, tmp_path):
    from transformers import AutoTokenizer

    text = "The kiln is hot, and the pots in the kiln glow 红.\n" * 3
    (tmp_path / "a.txt").write_text(text)
    folder = train(tmp_path / "a.txt", 270).parent
    kiln.run("tokenize", tmp_path / "a.txt", "--tokenizer", folder, "--out", tmp_path / "a.bin")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text).input_ids
    assert read_shard(tmp_path / "a.bin") == [269, *ids]
    assert (tokenizer.eos_token_id, tokenizer.decode(ids)) == (269, text)


def test_bad_input_is_refused(kiln, tmp_path):
    def message(name, vocab=300, out=tmp_path / "new"):
        flags = ["--vocab", vocab, "--out", out]
        return kiln.run("train-tokenizer", tmp_path / name, *flags, status=2).stderr

    (tmp_path / "empty.txt").write_text("")
    (tmp_path / "ids.bin").write_bytes(b"\1\0")
    assert "has no text" in message("empty.txt")
    assert "holds tokens" in message("ids.bin")
    assert "--vocab" in message("empty.txt", vocab=256)
    assert "exists already" in message("empty.txt", out=tmp_path)
