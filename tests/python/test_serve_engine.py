"""The server's answers and its scheduling, on each device."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from chats import chat
from served import ANSWERS, CHAT, ENDLESS, PLAIN, serving, taught_model
from transformers import AutoModelForCausalLM


@pytest.fixture
def server(kiln, device):
    flags = ["--device", device, "--precision", "fp32", "--batch", 4]
    with serving(kiln, taught_model(kiln), *flags) as running:
        yield running


def test_chats_side_by_side_get_their_answers_whole_or_streamed(kiln, device):
    def answer(question, stream):
        asked = chat(question) | {"temperature": 0, "stream": stream}
        if not stream:
            return server.ask(CHAT, asked)[1]["choices"][0]["message"]["content"]
        with contextlib.closing(server.send(CHAT, asked)) as link:
            *events, done, _ = link.getresponse().read().decode().split("\n\n")
        assert done == "data: [DONE]"
        return "".join(json.loads(event[6:])["choices"][0]["delta"]["content"] for event in events)

    with (
        serving(kiln, taught_model(kiln), "--device", device, "--batch", 4) as server,
        ThreadPoolExecutor(6) as pool,
    ):
        found = list(pool.map(answer, [*ANSWERS] * 2, [False, True] * 3))
    assert found == [*ANSWERS.values()] * 2


def test_echo_gives_transformers_log_probabilities(kiln, server):
    """An evaluation harness sends lists of ids. The long one is read in several parts."""
    prompts = torch.randint(256, (300,), generator=torch.Generator().manual_seed(0)).split(
        [290, 10]
    )
    asked = {"prompt": [ids.tolist() for ids in prompts], "echo": True, "logprobs": 1}
    answer = server.ask(PLAIN, asked | {"max_tokens": 1, "temperature": 0})[1]
    model = AutoModelForCausalLM.from_pretrained(taught_model(kiln))
    for ids, choice in zip(prompts, answer["choices"], strict=True):
        with torch.no_grad():
            logits = model(ids[None]).logits[0]
        rows = logits.double().log_softmax(-1)
        wanted = [*rows[:-1].gather(1, ids[1:, None]).flatten().tolist(), rows[-1].max().item()]
        first, *scores = choice["logprobs"]["token_logprobs"]
        # Each side rounds nine sums of up to 290 terms on the way to a logit.
        limit = 2 * 9 * 290**0.5 * 2**-24 * logits.abs().max().item()
        assert first is None
        assert scores == pytest.approx(wanted, abs=limit)
        likeliest = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
        assert likeliest == pytest.approx(rows.max(-1).values.tolist(), abs=limit)
    echoed = server.ask(PLAIN, {"prompt": "Blå", "echo": True, "max_tokens": 0})[1]
    assert echoed["choices"][0]["text"] == "Blå"


def test_each_seed_has_its_text_whatever_runs_beside_it(server):
    def texts(seed):
        asked = {"prompt": "x" * (1 + seed % 50), "temperature": 3, "seed": seed, "n": 2}
        return [choice["text"] for choice in server.ask(PLAIN, asked)[1]["choices"]]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(texts, range(8)))
    assert together == [texts(seed) for seed in range(8)]
    assert len({text for pair in together for text in pair}) > 8


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(kiln, device, stream):
    endless = {"prompt": "a", "max_tokens": 99999, "temperature": 0, "stream": stream}
    flags = ["--batch", 1, "--queue", 1, "--device", device, "--precision", "fp32"]
    with serving(kiln, ENDLESS, *flags) as server:
        links = [server.send(PLAIN, endless) for _ in range(2)]
        server.await_load(2)
        assert server.ask(PLAIN, {"prompt": "a"})[0] == 503
        for link in links:
            link.close()
        server.await_load(0)
        assert server.ask(PLAIN, {"prompt": "a"})[0] == 200


def test_a_bias_is_added_to_its_logit_and_leaves_the_log_probabilities(server):
    def first_token(**more):
        asked = chat("Fire?") | {"max_tokens": 1, "temperature": 0, "logprobs": True} | more
        return server.ask(CHAT, asked | {"top_logprobs": 2})[1]["choices"][0]["logprobs"][
            "content"
        ][0]

    best, second = first_token()["top_logprobs"]
    gap, [its_id] = best["logprob"] - second["logprob"], second["bytes"]
    assert first_token(logit_bias={its_id: gap - 0.01})["token"] == best["token"]
    lifted = first_token(logit_bias={its_id: gap + 0.01})
    assert (lifted["token"], lifted["logprob"]) == (
        second["token"],
        pytest.approx(second["logprob"]),
    )


def test_penalties_hold_for_sequences_that_give_up_their_pages(kiln, device):
    """The prompts nearly fill the cache. With --no-cache, the host applies the penalties."""
    model = "arch=llama,layers=2,heads=2,channels=64,context=1024,mlp=64,initial_deviation=0.3"
    flags = ["--device", device, "--precision", "fp32", "--tokenizer", "bytes"]

    def settings(i):
        penalties = [
            {},
            {"repetition_penalty": 1.5},
            {"presence_penalty": 1, "frequency_penalty": 0.3},
        ]
        return {"temperature": 0, "max_tokens": 150} | penalties[i % 3]

    def text(i):
        asked = {"prompt": list(range(i, 150 + i)), "logprobs": i % 2 or None} | settings(i)
        return server.ask(PLAIN, asked)[1]["choices"][0]["text"]

    with (
        serving(kiln, model, *flags, "--batch", 6, "--cache-memory", 1) as server,
        ThreadPoolExecutor(9) as pool,
    ):
        found = list(pool.map(text, range(9)))
    for i in (1, 2, 7, 8):
        own = settings(i)
        words = [
            word for name, value in own.items() for word in ("--" + name.replace("_", "-"), value)
        ]
        prompt = ["--prompt-ids", *range(i, 150 + i)]
        wanted = kiln.json("generate", "--model", model, *flags, *prompt, *words, "--no-cache")
        assert found[i] == wanted["text"]
