"""The prefix cache, on each device."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file
from served import PLAIN, serving
from test_lora import write_base

# Its weights are large, so that each token of a prompt has a say in the answer.
MODEL = "arch=llama,layers=2,heads=2,channels=64,context=1024,mlp=64,initial_deviation=0.3"


def complete(server, prompt, **more):
    """The answer's text, and how many of the prompt's tokens were cached."""
    asked = {"prompt": prompt, "max_tokens": 40, "temperature": 0} | more
    status, answer = server.ask(PLAIN, asked)
    assert status == 200, answer
    return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def letters(seed, count):
    return random.Random(seed).choices(range(97, 123), k=count)


@pytest.mark.parametrize("batch", [1, 4])
def test_cached_and_uncached_answers_are_the_same(kiln, device, batch):
    """The cache holds 1024 tokens, so it must forget, and make sequences wait."""
    stems = [letters(seed, 300) for seed in range(3)]
    prompts = [stems[i // 3 % 3][: 300 - 7 * i] + letters(i, 5 * i) for i in range(18)]
    flags = ["--device", device, "--precision", "fp32", "--batch", batch, "--cache-memory", 1]
    with serving(kiln, MODEL, *flags, "--no-prefix-cache") as server:
        wanted, none = zip(*(complete(server, prompt) for prompt in prompts), strict=True)
    assert not any(none)
    assert len(set(wanted)) == len(prompts)
    with serving(kiln, MODEL, *flags) as server, ThreadPoolExecutor(5) as pool:
        texts, cached = zip(*(complete(server, prompt) for prompt in prompts), strict=True)
        side_by_side = [text for text, _ in pool.map(lambda ids: complete(server, ids), prompts)]
    assert list(texts) == side_by_side == list(wanted)
    assert cached[:3] == (0, 288, 256)


def test_an_answer_is_cached_too_and_a_scored_prompt_is_read_whole(kiln, device):
    only_letters = {str(letter): 100 for letter in range(97, 123)}
    with serving(kiln, MODEL, "--device", device, "--precision", "fp32") as server:
        first = letters(0, 30)
        whole, _ = complete(server, first, max_tokens=90, logit_bias=only_letters)
        longer = first + list(whole[:70].encode())
        assert complete(server, longer, max_tokens=20, logit_bias=only_letters) == (whole[70:], 96)
        assert complete(server, longer, echo=True, logprobs=0)[1] == 0


def test_only_callers_with_one_salt_share_pages(kiln):
    callers = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"user": "a"}]
    callers += [{"safety_identifier": "a"}, {"cache_salt": "a", "user": "a"}]
    with serving(kiln, MODEL, "--device", "cpu") as server:
        for cached in (0, 96):
            found = [complete(server, letters(0, 100), **caller)[1] for caller in callers]
            assert found == [cached] * len(callers)
        assert server.ask(PLAIN, {"prompt": "a", "cache_salt": "a" * 2000})[0] == 400


@pytest.mark.parametrize("flag", ["--allow-origin", "--allow-host"])
def test_strangers_share_no_pages_unless_they_give_a_salt(kiln, flag):
    with serving(kiln, MODEL, "--device", "cpu", flag, "*") as server:
        for caller, cached in (({}, 0), ({"cache_salt": "a"}, 96)):
            found = [complete(server, letters(0, 100), **caller)[1] for _ in range(2)]
            assert found == [0, cached]


@pytest.mark.parametrize("batch", [1, 3])
def test_a_recurrent_model_goes_on_from_its_snapshots(kiln, device, batch, tmp_path):
    """The states decay slowly, so a wrong one shows long after. There is room for four."""
    model = write_base(tmp_path, "qwen3_5", max_position_embeddings=512)
    tensors = load_file(model / "model.safetensors")
    slow = {name: value * 0 - 6 for name, value in tensors.items() if name.endswith("A_log")}
    assert slow
    save_file(tensors | slow, model / "model.safetensors", {"format": "pt"})
    first = letters(0, 110)
    prompts = [first, first, first + letters(1, 70), *(first[:70] + letters(i, 9) for i in (2, 3))]
    prompts += [letters(i, 50) for i in range(4, 8)] + [first, first]

    def answers(server, ask=map):
        def one(prompt):
            asked = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 0}
            answer = server.ask(PLAIN, asked)[1]
            cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            return answer["choices"][0]["logprobs"]["token_logprobs"], cached

        return zip(*ask(one, prompts), strict=True)

    flags = ["--device", device, "--precision", "fp32", "--batch", batch]
    with serving(kiln, model, *flags, "--no-prefix-cache") as server:
        wanted, _ = answers(server)
    with serving(kiln, model, *flags) as server, ThreadPoolExecutor(5) as pool:
        in_turn, cached = answers(server)
        side_by_side, _ = answers(server, pool.map)
    for found, expected in zip(in_turn + side_by_side, wanted * 2, strict=True):
        assert found == pytest.approx(expected, abs=0 if device == "cpu" else 2**-13)
    assert cached == (0, 96, 96, 0, 64, 0, 0, 0, 0, 0, 96)
