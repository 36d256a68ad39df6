"""A model and its tokenizer together, through generating and fine-tuning."""

import json
from pathlib import Path

import oracle
import pytest
import torch
from families import sizes
from tokenizer_families import family_json
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LlamaConfig

WORDS = Path(__file__).parents[1] / "fixtures" / "words.txt"
GREEDY = ["--temperature", 0, "--max-tokens", 12, "--device", "cpu"]


def model_folder(folder, family, added=(), missing_rows=0, **tokenizer_config):
    tokenizer = Tokenizer.from_str(family_json(family))
    tokenizer.add_special_tokens(list(added))
    vocab = {"vocab_size": tokenizer.get_vocab_size() - missing_rows}
    model = oracle.random_model(LlamaConfig(**sizes(2, 1, 32, 48) | vocab))
    # Transformers and kiln decode a run of broken bytes differently, so none is ever likeliest.
    byte_tokens = [id for token, id in tokenizer.get_vocab().items() if token.startswith("<0x")]
    model.lm_head.weight.data[byte_tokens] = 0
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return model, tokenizer


def fine_tune(kiln, folder, *flags):
    flags = ["--data", WORDS, "--seq", 16, "--steps", 1, "--device", "cpu", "--json", *flags]
    done = kiln.run("train", "--model", folder, *flags, "--out", folder / "run")
    return Path(json.loads(done.stdout)["model"]), done.stderr


def test_generation_ends_at_any_stop_token(kiln, tmp_path):
    model_folder(tmp_path, "gpt2")
    flags = ["generate", "--model", tmp_path, "--prompt", "the kiln", "--max-tokens", 12]
    whole = kiln.json(*flags, "--no-stop")["tokens"]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": whole[5:7]}))
    assert kiln.json(*flags)["tokens"] == whole[: min(map(whole.index, whole[5:7])) + 1]


def test_a_fine_tune_keeps_what_the_folder_says(kiln, tmp_path):
    config = {"eos_token": "<END>", "pad_token": "<pad>", "model_max_length": 77}
    config["chat_template"] = "{{ messages[0].content }}"
    _, tokenizer = model_folder(tmp_path, "gpt2", ["<END>", "<pad>"], **config)
    GenerationConfig(do_sample=True, temperature=0.6).save_pretrained(tmp_path)
    saved, _ = fine_tune(kiln, tmp_path)
    reopened = AutoTokenizer.from_pretrained(saved)
    assert {key: getattr(reopened, key) for key in config} == config
    model = AutoModelForCausalLM.from_pretrained(saved)
    end = tokenizer.token_to_id("<END>")
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (end, end)
    assert model.generation_config.temperature == 0.6


@pytest.mark.parametrize(("family", "start"), [("gpt2", []), ("mistral", ["<s>"])])
def test_kiln_and_transformers_prompt_a_fine_tune_as_they_did_its_model(
    kiln, family, start, tmp_path
):
    _, tokenizer = model_folder(tmp_path, family)
    saved, _ = fine_tune(kiln, tmp_path)
    reopened = AutoTokenizer.from_pretrained(saved)
    ids = reopened("the kiln").input_ids
    plain = tokenizer.encode("the kiln", add_special_tokens=False).ids
    assert ids == [*map(tokenizer.token_to_id, start), *plain]
    model = AutoModelForCausalLM.from_pretrained(saved)
    wanted = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[
        0, len(start) :
    ]
    printed = kiln.run("generate", "--model", saved, "--prompt", "the kiln", *GREEDY).stdout
    assert printed == reopened.decode(wanted) + "\n"
    ours = kiln.json("generate", "--model", saved, "--prompt", "the kiln", *GREEDY)["tokens"]
    assert ours == wanted[len(plain) :].tolist()


def test_a_repeated_command_keeps_the_post_processor(kiln, tmp_path):
    model_folder(tmp_path, "gpt2")
    command = ["train", "--model", tmp_path, "--tokenizer", tmp_path, "--data", WORDS, "--resume"]
    for steps in (1, 2):
        saved = kiln.json(*command, "--steps", steps, "--out", tmp_path / "run")["model"]
        assert Tokenizer.from_file(f"{saved}/tokenizer.json").encode("").ids == []


def test_the_embedding_grows_for_a_larger_tokenizer(kiln, tmp_path):
    model, tokenizer = model_folder(tmp_path, "gpt2", ["<a>", "<b>"], missing_rows=2)
    saved, notices = fine_tune(kiln, tmp_path, "--lr", 0)
    assert "embedding grows" in notices
    grown = AutoModelForCausalLM.from_pretrained(saved)
    assert grown.config.vocab_size == tokenizer.get_vocab_size()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        before, after = model.get_parameter(name), grown.get_parameter(name)
        assert torch.equal(after[:-2], before)
        torch.testing.assert_close(after[-2:], before.mean(0).expand(2, -1))
    flags = ["--model", tmp_path, "--resume", "--steps", 2, "--out", tmp_path / "run"]
    assert kiln.json("train", *flags)["steps"] == 2


def test_a_tokenizer_that_is_not_the_models_own_must_be_learned_first(kiln, tmp_path):
    model_folder(tmp_path, "gpt2")
    flags = ["generate", "--model", tmp_path, "--prompt", "a", *GREEDY, "--tokenizer"]
    assert "other ids" not in kiln.run(*flags, tmp_path / "tokenizer.json").stderr
    assert "--tokenizer bytes gives other ids" in kiln.run(*flags, "bytes", status=2).stderr
    (tmp_path / "a.txt").write_text("clay " * 100)
    train = ["train", "--model", tmp_path, "--data", tmp_path / "a.txt", "--seq", 8, "--dry-run"]
    train += ["--tokenizer", "bytes"]
    assert "this run must teach it" in kiln.run(*train).stderr
    assert "this run must teach it" in kiln.run(*train, "--lora", 2, "--train-embeddings").stderr
    assert "--train-embeddings" in kiln.run(*train, "--lora", 2, status=2).stderr
