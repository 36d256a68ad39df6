"""Files of prompts, the sampler's options, the chat in a terminal, and scoring answers."""

import json
import math
import os
import random
import termios
import time

import oracle
import peft
import pytest
import torch
from chats import chat
from families import CONFIGS
from files import write_json_lines
from served import ANSWERS, taught_model
from transformers import AutoModelForCausalLM


def answers(kiln, model, folder, lines, *flags):
    prompts = write_json_lines(folder / "prompts.jsonl", lines)
    done = kiln.run("generate", "--model", model, "--prompts", prompts, *flags)
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "mistral",
        "qwen3",
        "smollm3",
        "granite",
        "phi3",
        "olmo3",
        "qwen3_5",
        "gemma4",
        "gpt_oss",
    ],
)
def test_a_batch_gives_transformers_greedy_text_even_in_a_small_cache(kiln, name, device, tmp_path):
    """Qwen3's cache takes 2 KiB a token, so its sequences must take turns with the pages."""
    model = (
        oracle.make_model(2, 2, 32, 128, 331)
        if name == "gpt2"
        else oracle.random_model(CONFIGS[name])
    )
    model.save_pretrained(tmp_path / "model")
    rng = random.Random(0)
    prompts = ["".join(rng.choices("abcdef ", k=rng.randrange(1, 60))) for _ in range(12)]
    lines = [{"prompt": text, "max_tokens": 67 - i} for i, text in enumerate(prompts)]
    flags = ["--tokenizer", "bytes", "--temperature", 0, "--no-stop", "--cache-memory", 1]
    flags += ["--batch", 11, "--device", device, "--precision", "fp32"]
    for line, answer in zip(
        lines, answers(kiln, tmp_path / "model", tmp_path, lines, *flags), strict=True
    ):
        assert (len(answer["tokens"]), answer["finish_reason"]) == (line["max_tokens"], "length")
        ids = torch.tensor([[*line["prompt"].encode(), *answer["tokens"]]])
        with torch.no_grad():
            logits = model.eval()(ids[:, :-1]).logits[0, -line["max_tokens"] :, :257]
        assert logits.argmax(-1).tolist() == answer["tokens"]


def test_the_cpu_generates_from_bf16_weights_with_the_bits_of_fp32(kiln, tmp_path):
    model = oracle.random_model(CONFIGS["llama-biases"])
    model.save_pretrained(tmp_path / "wide")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 2:
                parameter.copy_(parameter.bfloat16())
    model.save_pretrained(tmp_path / "rounded")
    model.bfloat16().save_pretrained(tmp_path / "narrow")
    lines = [{"prompt": "a"}, {"prompt": "a prompt of more than eight tokens"}]

    def scores(name, *more):
        flags = ["--tokenizer", "bytes", "--max-tokens", 5, "--logprobs", 1, "--device", "cpu"]
        return answers(kiln, tmp_path / name, tmp_path, lines, *flags, *more)

    assert scores("narrow") == scores("narrow", "--precision", "fp32", "--batch", 1)
    assert scores("wide", "--precision", "bf16") == scores("rounded") != scores("wide")
    flags = ["bench", "decode", "--tokens", 1, "--repeats", 1, "--device", "cpu", "--model"]
    assert kiln.json(*flags, tmp_path / "narrow")["weights"] == "bf16"


def test_an_adapter_stays_whole_beside_a_base_in_bf16(kiln, tmp_path):
    base = oracle.random_model(CONFIGS["llama"]).bfloat16()
    base.save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"])
    lora.init_lora_weights = False
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32), lora
    )
    model.save_pretrained(tmp_path / "adapter")
    flags = ["--tokenizer", "bytes", "--max-tokens", 9, "--logprobs", 0, "--no-stop"]
    lines = [{"prompt": "more than eight"}]
    (answer,) = answers(kiln, tmp_path / "adapter", tmp_path, lines, *flags, "--device", "cpu")
    ids = torch.tensor([[*b"more than eight", *answer["tokens"]]])
    with torch.no_grad():
        logits = model.eval()(ids[:, :-1]).logits[0, -9:]
    wanted = logits.double().log_softmax(-1).gather(1, ids[0, -9:, None]).flatten().tolist()
    # Each side rounds nine sums of up to 256 terms on the way to a logit.
    limit = 2 * 9 * 256**0.5 * 2**-24 * logits.abs().max().item()
    assert answer["logprobs"] == pytest.approx(wanted, abs=limit)


def test_penalties_and_min_p_follow_their_definitions(kiln, tmp_path):
    model = oracle.make_model(1, 2, 32, 64, 257)
    model.save_pretrained(tmp_path / "model")
    penalties = {"repetition_penalty": 1.5, "presence_penalty": -1.5, "frequency_penalty": 0.4}
    lines = [{"prompt": "abc", "temperature": 0, **penalties}, {"prompt": "abc", "min_p": 0.5}]
    flags = ["--tokenizer", "bytes", "--no-stop", "--max-tokens", 60, "--device", "cpu"]
    penalised, filtered = answers(kiln, tmp_path / "model", tmp_path, lines, *flags)

    def steps(answer):
        with torch.no_grad():
            rows = model.eval()(torch.tensor([[*b"abc", *answer["tokens"]]])).logits[0, 2:-1]
        return enumerate(zip(rows, answer["tokens"], strict=True))

    for i, (logits, token) in steps(penalised):
        counts = torch.tensor(penalised["tokens"][:i], dtype=torch.long).bincount(minlength=257)
        seen = (counts > 0).index_fill(0, torch.tensor(list(b"abc")), True)
        logits = torch.where(seen, torch.where(logits > 0, logits / 1.5, logits * 1.5), logits)
        assert token == (logits + 1.5 * (counts > 0) - 0.4 * counts).argmax()
    shares = [
        ((logits[token] - logits.max()) / 0.8).exp() for _, (logits, token) in steps(filtered)
    ]
    assert 0.5 <= min(shares) < 0.9


def test_one_seed_gives_one_text_with_or_without_a_stop_text(kiln):
    flags = ["--model", taught_model(kiln), "--prompt", "x", "--temperature", 3, "--samples", 2]
    flags += ["--max-tokens", 20, "--seed", 5, "--device", "cpu"]
    plain, stopped = (
        kiln.json("generate", *flags, *more)["samples"] for more in ([], ["--stop", "never"])
    )
    assert [sample["tokens"] for sample in stopped] == [sample["tokens"] for sample in plain]


def test_a_file_of_chats_is_answered_in_order(kiln, device, tmp_path):
    lines = [
        chat("Glaze?") | {"id": "a"},
        {"prompt": "Clay?", "stop": " STOP"},
        {"prompt": "Fire?"},
    ]
    flags = ["--chat", "--temperature", 0, "--device", device]
    found = answers(kiln, taught_model(kiln), tmp_path, lines, *flags)
    assert [line["text"] for line in found] == [ANSWERS["Glaze?"], "Red.", "At dawn."]
    assert found[0]["id"] == "a"


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ({"text": "a"}, "prompt"),
        (chat("a", "b"), "assistant's"),
        ({"prompt": "a" * 9000}, "context"),
    ],
    ids=range(3),
)
def test_a_bad_prompt_is_named_before_any_is_answered(kiln, tmp_path, line, phrase):
    file = write_json_lines(tmp_path / "p.jsonl", [{"prompt": "a"}, line])
    done = kiln.run("generate", "--model", taught_model(kiln), "--prompts", file, status=2)
    assert "line 2" in done.stderr
    assert phrase in done.stderr
    assert not done.stdout


def test_a_chat_remembers_its_turns_and_a_terminal_edits_them(kiln, tmp_path):
    command = ["chat", "--model", taught_model(kiln), "--temperature", 0, "--device", "cpu"]
    (tmp_path / "turns").write_text("Fire?\r\nClay?\n/clear\nClay?\n/exit\nFire?\n")
    with (tmp_path / "turns").open() as turns:
        assert kiln.run(*command, stdin=turns).stdout == f"At dawn.\nHot.\n{ANSWERS['Clay?']}\n"

    keyboard, screen = os.openpty()
    with kiln.start(
        *command, stdin=screen, stdout=screen, env=kiln.env | {"TERM": "xterm"}
    ) as process:
        try:
            os.close(screen)
            while termios.tcgetattr(keyboard)[3] & termios.ICANON:  # Until the editor takes over.
                assert process.poll() is None
                time.sleep(0.01)
            os.write(keyboard, b"ire?\x01F\r")  # Ctrl-A goes to the start of the line.
            shown = b""
            while shown.count(b"\n") < 2:
                shown += os.read(keyboard, 999)
            assert shown.split(b"\r\n")[1] == b"At dawn."
            os.write(keyboard, b"/exit\r")
            assert process.wait(timeout=60) == 0
        finally:
            process.kill()
            os.close(keyboard)


def test_exact_match_and_bits_per_byte(kiln, tmp_path):
    chats = [
        chat("Fire?", "At dawn."),
        chat("Clay?", "Red."),
        chat("Fire?", "At dawn.", "Clay?", "Hot."),
    ]
    flags = ["eval", "--model", taught_model(kiln), "--device", "cpu", "--data"]
    file = write_json_lines(tmp_path / "chats.jsonl", chats)
    assert kiln.json(*flags, file, "--exact-match") == {
        "accuracy": 2 / 3,
        "correct": 2,
        "examples": 3,
        "interval": pytest.approx([0.2077, 0.9385], abs=1e-4),  # Wilson's, for 2 of 3.
    }
    (tmp_path / "text.txt").write_text("Blå glasyr")
    for data, size in ((file, len("At dawn.Red.At dawn.Hot.")), (tmp_path / "text.txt", 11)):
        result = kiln.json(*flags, data)
        bits = result["loss"] * result["tokens"] / math.log(2)
        assert result["bits_per_byte"] == pytest.approx(bits / size, rel=2**-50)


def test_questions_have_any_number_of_choices_and_one_answer(kiln, tmp_path):
    asked = "<|im_start|>assistant\nAt"
    questions = [
        {"question": asked, "choices": ["qzx", "dawn."], "answer": 1},
        {"question": asked, "choices": ["qzx", "vvv", "jj", "kq", "dawn."], "answer": "E"},
        {
            "query": asked,
            "choices": {"text": ["dawn.", "qq", "zz"], "label": ["1", "2", "3"]},
            "answerKey": "1",
        },
        {"prompt": asked, "options": ["dawn.", "qq", "zz"], "gold": "zz"},
    ]
    flags = ["eval", "--model", taught_model(kiln), "--choices", tmp_path / "q.jsonl"]
    write_json_lines(tmp_path / "q.jsonl", questions)
    assert kiln.json(*flags)["correct"] == 3
    write_json_lines(
        tmp_path / "q.jsonl", [{"question": "1+0", "choices": ["1", "2"], "answer": "1"}]
    )
    assert "could mean 2" in kiln.run(*flags, status=2).stderr
    write_json_lines(tmp_path / "q.jsonl", [questions[0] | {"answer": 1.0}])
    assert kiln.json(*flags)["correct"] == 1
    write_json_lines(tmp_path / "q.jsonl", [questions[0] | {"answer": 0.5}])
    assert "0.5, expected a whole number" in kiln.run(*flags, status=2).stderr
