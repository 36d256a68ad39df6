"""Generation and HellaSwag against Transformers."""

import copy
import json
import random
from collections import Counter

import oracle
import pytest
import torch
from files import hellaswag_file, metrics_of, write_json_lines
from transformers import AutoTokenizer, GPT2LMHeadModel

CONTEXT = 48


@pytest.fixture(scope="module")
def model():
    model = oracle.make_model(2, 2, 128, CONTEXT, 257).eval()
    with torch.no_grad():  # So that the output depends on the whole window, and does not loop.
        for name, parameter in model.named_parameters():
            parameter *= 5 if "c_" in name else 1
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    return path


@pytest.fixture
def generate(kiln, folder, device):
    common = ["generate", "--model", folder, "--device", device, "--precision", "fp32"]
    return lambda *flags: kiln.json(*common, *flags)


def next_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, -1]


@pytest.mark.parametrize("prompt", ["A", "The glaze had run. " * 4])
def test_greedy_past_the_context_follows_the_stated_rule(generate, model, prompt):
    window, expected = list(prompt.encode())[-CONTEXT:], []
    for _ in range(100):
        expected.append(next_logits(model, window).argmax().item())
        window.append(expected[-1])
        window = window[-CONTEXT // 2 :] if len(window) > CONTEXT else window
    assert len(set(expected)) > 20
    flags = ["--prompt", prompt, "--temperature", 0, "--max-tokens", 100, "--no-stop"]
    for more in ([], ["--no-cache"]):
        assert generate(*flags, *more, "--slide")["tokens"] == expected
        if len(prompt) <= CONTEXT:
            assert generate(*flags, *more)["tokens"] == expected[: CONTEXT + 1 - len(prompt)]


def test_samples_depend_on_the_seed_and_not_on_the_cache_or_their_number(generate):
    def samples(*flags):
        result = generate(
            "--prompt", "Hot", "--max-tokens", 60, "--temperature", 1, "--slide", *flags
        )
        return [sample["tokens"] for sample in result["samples"]]

    three = samples("--samples", 3)
    assert len({tuple(sample) for sample in three}) == 3
    assert samples("--samples", 3, "--no-cache") == three
    assert samples() == three[:1] != samples("--seed", 1)
    penalty = ["--repetition-penalty", 2]
    assert samples(*penalty, "--no-cache") == samples(*penalty) != three[:1]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.3), (20, 0.6)])
def test_tokens_come_with_the_right_probabilities(generate, model, top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = TopKLogitsWarper(top_k or 257)(None, next_logits(model, [65])[None] / 0.5)
    expected = 4096 * TopPLogitsWarper(top_p)(None, logits)[0].softmax(0)
    flags = ["--temperature", 0.5, "--top-k", top_k, "--top-p", top_p, "--samples", 4096]
    result = generate("--prompt", "A", "--max-tokens", 1, *flags)
    counts = Counter(sample["tokens"][0] for sample in result["samples"])
    assert all(expected[token] > 0 for token in counts)
    assert all(abs(counts[token] - e) < 5 * (e + 1) ** 0.5 for token, e in enumerate(expected))


@pytest.mark.heavy
def test_streamed_text_is_the_bytes_as_whole_characters(kiln, folder):
    flags = ["generate", "--model", folder, "--prompt", "é", "--max-tokens", 2000, "--seed", 3]
    flags += ["--temperature", 100, "--device", "cpu", "--slide", "--no-stop"]
    result = kiln.json(*flags)
    spelled = b"".join(b"<|endoftext|>" if id == 256 else bytes([id]) for id in result["tokens"])
    assert result["text"] == spelled.decode(errors="replace")
    assert any(127 < ord(c) < 0xFFFD for c in result["text"])
    done = kiln.run(*flags)
    assert done.stdout == f"é{result['text']}\n".replace("\r\n", "\n").replace("\r", "\n")
    stopped = kiln.json(*flags[:-1])
    assert stopped["tokens"] == result["tokens"][: result["tokens"].index(256) + 1]
    assert stopped["text"] == result["text"].split("<|endoftext|>")[0]


@pytest.mark.parametrize("prompt", ["Dear", "The kiln was hot, and 世界\n\nwaited. She said:"])
@pytest.mark.heavy
def test_gpt2s_greedy_output_is_transformers(kiln, gpt2, prompt):
    tokenizer = AutoTokenizer.from_pretrained(gpt2)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    output = GPT2LMHeadModel.from_pretrained(gpt2).generate(ids, max_new_tokens=24)
    expected = output[0, ids.shape[1] :].tolist()
    flags = ["generate", "--model", gpt2, "--prompt", prompt, "--temperature", 0]
    flags += ["--precision", "fp32"]
    result = kiln.json(*flags, "--max-tokens", 24)
    assert (result["tokens"], result["text"]) == (expected, tokenizer.decode(expected))
    assert kiln.json(*flags, "--max-tokens", 8, "--no-cache")["tokens"] == expected[:8]


def questions(model, count):
    """Two in three are labelled with the model's own answer."""
    rng = random.Random(0)

    def words(most):
        return "".join(rng.choices("abcdefg é", k=rng.randrange(1, most)))

    for index in range(count):
        context, endings = words(50), [words(10) for _ in range(4)]
        tails = [list(f" {ending}".encode()) for ending in endings]
        head = list(context.encode())[max(map(len, tails)) - 1 - CONTEXT :]
        losses = []
        for tail in tails:
            logits = model(torch.tensor([head + tail[:-1]])).logits[0, len(head) - 1 :]
            losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(tail)).item())
        label = (losses.index(min(losses)) + (index % 3 == 0)) % 4
        yield {"ctx": context, "endings": endings, "label": label}, (context.encode(), tails, label)


def test_hellaswag_from_either_file_and_during_training(kiln, model, folder, tmp_path, device):
    as_text, as_ids = zip(*questions(model, 60), strict=True)
    lines = write_json_lines(tmp_path / "val.jsonl", as_text)
    (tmp_path / "val.bin").write_bytes(hellaswag_file(as_ids))
    common = ["--model", folder, "--device", device, "--precision", "fp32"]
    for path, batch in [(lines, 1), (tmp_path / "val.bin", 7)]:
        result = kiln.json("eval", *common, "--hellaswag", path, "--batch", batch)
        assert result.pop("interval") == pytest.approx([0.5406, 0.7727], abs=1e-4)  # Wilson's.
        assert result == {"accuracy": 40 / 60, "correct": 40, "examples": 60}
    flags = ["--data", lines, "--format", "text", "--steps", 1, "--lr", 0, "--hellaswag", lines]
    kiln.run("train", *common, *flags, "--out", tmp_path / "run")
    assert metrics_of(tmp_path / "run")[0]["hellaswag"] == 40 / 60
    lines.write_text(json.dumps(as_text[0]) + "\n" + json.dumps(as_text[1] | {"label": ""}))
    assert "line 2: label" in kiln.run("eval", *common, "--hellaswag", lines, status=2).stderr


@pytest.mark.heavy
def test_fine_tuning_gpt2_leaves_a_model_that_transformers_opens(kiln, gpt2, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "a.md").write_text("Dear potter, the kiln hums in teal. " * 30)
    flags = ["--model", gpt2, "--data", tmp_path / "notes", "--out", tmp_path / "run"]
    result = kiln.json("train", *flags, "--steps", 3, "--batch", 1, "--sample-tokens", 4)
    tokenizer = AutoTokenizer.from_pretrained(result["model"])
    ids = tokenizer("Dear", return_tensors="pt").input_ids
    expected = GPT2LMHeadModel.from_pretrained(result["model"]).generate(ids, max_new_tokens=6)
    flags = ["--prompt", "Dear", "--temperature", 0, "--max-tokens", 6, "--precision", "fp32"]
    found = kiln.json("generate", "--model", tmp_path / "run", *flags)
    assert found["tokens"] == expected[0, ids.shape[1] :].tolist()
    losses = [line["val_loss"] for line in metrics_of(tmp_path / "run")]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("flags", [[], ["--no-cache"], ["--stop", "x"]])
def test_logits_that_overflow_are_an_error_and_no_text(kiln, model, device, flags, tmp_path):
    huge = copy.deepcopy(model)
    with torch.no_grad():
        huge.transformer.ln_f.weight.fill_(3e38)
    huge.save_pretrained(tmp_path)
    done = kiln.run("generate", "--model", tmp_path, "--device", device, "--json", *flags, status=1)
    assert "logits are not finite" in done.stderr
    assert done.stdout == ""
